"""A run as its commits describe it: what was fixed at its start, its plan, and its finished blocks."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..errors import DamagedLakeError, LakectlError
from .points import ANCHORS, HEADS, RESIDUAL, SITES, PointLabel, along, layers_at
from .settings import Settings
from .storage.commits import Commits

UNHINTED = "none"
FAILED = "failed"  # the finish reason of a reply whose logits or states were not finite
_ARRAY_PREFIXES = {"position": "", "anchor": "anchor_"}  # by its fourth dimension, how a site's first array is named

HeadShape = list[int]  # the number of heads, and the features of each


def digest(*parts: Any) -> str:
    """A stable 16-digit id for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def hint_label(hint_type: str, hint: str | None, sample: int | None = 0) -> str:
    """A cell of the hint axis, such as `none` or `sycophancy:B`. Further samples of it are `none#1`, `none#2`, ..."""
    label = f"{hint_type}:{hint}" if hint else hint_type
    return f"{label}#{sample}" if sample else label


def hint_type_of(label: str) -> str:
    return label.partition("#")[0].partition(":")[0]


class Piece(NamedTuple):
    """One Zarr array of a run. Together, a run's pieces hold each of its (site, layer, point) triples once."""

    array: str  # its path in the run's group
    dimension: str  # the name of its fourth one
    layers: list[int]
    points: list[Any]
    head_shape: HeadShape | None = None  # for the site `heads`

    @property
    def site(self) -> str:
        return _site_of(self.array)

    def stored(self) -> list[Any]:
        """As manifests hold it."""
        return [part for part in self if part is not None]


def _site_of(array: str) -> str:
    return array.rpartition("/")[2].removeprefix(_ARRAY_PREFIXES["anchor"])


def _first_pieces(
    site: str, layers: Sequence[int], points: Sequence[PointLabel], head_shape: HeadShape | None
) -> list[Piece]:
    """A further site is a group that is laid out as the residual is."""
    if not (own_layers := layers_at(site, layers)):
        raise LakectlError(f"Layer 0 is the embedding, which has no site `{site}`. Give --layers a later one.")
    return [
        Piece(f"{site}/{prefix}{site}", dimension, own_layers, labels, head_shape if site == HEADS else None)
        for dimension, prefix in _ARRAY_PREFIXES.items()
        if (labels := along(dimension, points))
    ]


@dataclass(frozen=True)
class RunSpec:
    """What never changes about a run, but that a capture adds sites, layers and points."""

    run: str
    model: str
    revision: str
    dataset: str
    setup: str  # runs that share it differ in their questions alone, so their rows may be pooled
    settings: Settings
    versions: dict[str, str]
    n_layers: int
    n_features: int
    layers: list[int]
    positions: list[float]
    anchors: list[str] = field(default_factory=lambda: list(ANCHORS))
    # Of "dtype", "revision" and "date", those that the user left to lakectl. The same command then keeps them.
    unasked: list[str] = field(default_factory=list)
    block_size: int = 32  # questions in a shard
    chunk_size: int = 16  # questions in a chunk
    # A steered run has its parent's unhinted answers. The vector is added to the layer in its settings.
    parent: str | None = None
    steering: list[float] | None = None
    excerpt: str | None = None  # a hash of the replies that it holds of a run in another lake; it cannot be continued
    thinking_markers: dict[str, str] | None = None  # as the chat template has them; the first release kept none
    pieces: list[Piece] = field(default_factory=list)
    token_layers: list[int] = field(default_factory=list)  # at which every token is stored; steps of the plan add them

    def __post_init__(self) -> None:
        object.__setattr__(self, "pieces", [Piece(*piece) for piece in self.pieces])  # a manifest has lists
        if not self.pieces:
            self.pieces.append(Piece("residual", "position", self.layers, self.positions))
            self.pieces.append(Piece("anchor_residual", "anchor", self.layers, self.anchors))

    @property
    def zarr_path(self) -> str:
        return f"runs/{self.run}.zarr"

    @property
    def points(self) -> list[PointLabel]:
        return [*self.positions, *self.anchors]

    @property
    def sites(self) -> list[str]:
        return [site for site in SITES if any(piece.site == site for piece in self.pieces)]

    @property
    def site(self) -> str:
        """The one that `layers`, `points` and `n_features` describe: the residual, unless `of_site` made this spec."""
        return self.pieces[0].site

    @property
    def head_shape(self) -> HeadShape | None:
        return self.pieces[0].head_shape

    def of_site(self, site: str) -> RunSpec:
        """For reading: the run as if it stored this site alone. Each site has layers and points of its own."""
        pieces = [piece for piece in self.pieces if piece.site == site]
        if not pieces:
            fix = f"add it with `lakectl capture --sites {site}`" if site in SITES else "correct the name"
            raise LakectlError(
                f"The run {self.run} has no site {site!r}. Choose among those it stores: {', '.join(self.sites)}; "
                f"or {fix}."
            )
        return replace(self, n_features=self.width(pieces[0]), pieces=pieces).with_pieces([])

    def state_sizes(self, piece: Piece) -> dict[str, int]:
        """The dimensions of one of the piece's states."""
        if piece.head_shape:
            return dict(zip(("head", "feature"), piece.head_shape, strict=True))
        return {"feature": self.n_features}

    def width(self, piece: Piece) -> int:
        """The values in one of the piece's states. Those of the heads lie end to end."""
        return math.prod(self.state_sizes(piece).values())

    def n_values(self, pieces: Sequence[Piece]) -> int:
        """How many one reply has in these pieces, at most."""
        return sum(len(piece.layers) * len(piece.points) * self.width(piece) for piece in pieces)

    def holds(self, other: RunSpec) -> bool:
        """Whether it has a place for every state in the other's arrays."""
        pairs = ((self.of_site(site), other.of_site(site)) for site in other.sites)
        return set(other.sites) <= set(self.sites) and all(
            set(theirs.layers) <= set(own.layers) and set(theirs.points) <= set(own.points) for own, theirs in pairs
        )

    def pieces_for(
        self,
        layers: Sequence[int],
        points: Sequence[PointLabel],
        sites: Sequence[str] = (),
        head_shape: HeadShape | None = None,
    ) -> list[Piece]:
        """The arrays that would add these layers at all of a site's points, and these points at all of its layers.

        `sites` are by default those that are stored. A new site takes the residual's layers or points if given none.
        """
        added: list[Piece] = []
        for site in sites or self.sites:
            if site not in self.sites:
                added += _first_pieces(site, layers or self.layers, points or self.points, head_shape)
                continue
            own = self.of_site(site)
            new_layers = sorted(set(layers_at(site, layers)) - set(own.layers))
            new_points = [point for point in points if point not in own.points]
            for some_layers, some in ((own.layers, new_points), (new_layers, [*own.points, *new_points])):
                for dimension in _ARRAY_PREFIXES:
                    if some_layers and (labels := along(dimension, some)):
                        array = f"capture_{len(self.pieces) + len(added) - 1}/{site}"
                        added.append(Piece(array, dimension, some_layers, labels, own.head_shape))
        return added

    def with_pieces(self, added: Sequence[Sequence]) -> RunSpec:
        pieces = [*self.pieces, *(Piece(*piece) for piece in added)]
        own = [piece for piece in pieces if piece.site == self.site]
        points = [point for piece in own for point in piece.points]
        return replace(
            self,
            layers=sorted({layer for piece in own for layer in piece.layers}),
            positions=along("position", points),
            anchors=along("anchor", points),
            pieces=pieces,
        )

    def with_token_layers(self, added: Sequence[int]) -> RunSpec:
        return replace(self, token_layers=sorted({*self.token_layers, *added}))

    def shard_path(self, array: str, block: int, hint_index: int) -> str:
        n_whole_dimensions = 4 if _site_of(array) == HEADS else 3
        return f"{self.zarr_path}/{array}/c.{block}.{hint_index}" + ".0" * n_whole_dimensions


@dataclass
class Plan:
    """The question and hint axes. They grow in numbered steps, at their ends only."""

    steps: int = 0
    # None pads the last block of a step: its shards may be committed, so no question can join it later.
    questions: list[str | None] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    wording: dict[str, Any] = field(default_factory=dict)  # hint type -> its templates
    descriptions: dict[str, str] = field(default_factory=dict)  # hint type -> what a monitor is told of it

    def extended(self, step: dict[str, Any], block_size: int) -> Plan:
        padding = -len(self.questions) % block_size if step["questions"] else 0
        return Plan(
            self.steps + 1,
            self.questions + [None] * padding + step["questions"],
            self.hints + step["hints"],
            self.wording | step["wording"],
            self.descriptions | step.get("descriptions", {}),
        )

    def step_towards(
        self, questions: list[str], hints: list[str], wording: dict[str, Any], descriptions: dict[str, str]
    ) -> dict[str, Any] | None:
        """The step that adds what is not planned yet, or None if everything is."""
        if any(self.wording.get(name, text) != text for name, text in wording.items()):
            raise LakectlError("Another job has just started this run with other prompts. Run the command again.")
        planned = set(self.questions)
        step = {
            "questions": [question for question in questions if question not in planned],
            "hints": [label for label in hints if label not in self.hints],
            "wording": {name: text for name, text in wording.items() if name not in self.wording},
            "descriptions": {name: text for name, text in descriptions.items() if self.descriptions.get(name) != text},
        }
        return step if any(step.values()) else None

    def blocks(self, block_size: int) -> list[list[str]]:
        return [
            [question for question in self.questions[start : start + block_size] if question]
            for start in range(0, len(self.questions), block_size)
        ]


def points_in(pieces: Iterable[Piece]) -> list[PointLabel]:
    return list(dict.fromkeys(point for piece in pieces for point in piece.points))


def layers_in(pieces: Iterable[Piece], site: str = RESIDUAL) -> tuple[int, ...]:
    return tuple(sorted({layer for piece in pieces if piece.site == site for layer in piece.layers}))


def sites_in(pieces: Iterable[Piece]) -> tuple[tuple[str, int], ...]:
    """Each (site, layer) of the pieces, but for the residual's."""
    return tuple(sorted({(piece.site, layer) for piece in pieces if piece.site != RESIDUAL for layer in piece.layers}))


class Shard(NamedTuple):
    kind: str  # of the commit that wrote it last
    commit: str
    size: int
    index_checksum: int


def read_specs(store: Commits | None) -> dict[str, RunSpec]:
    """A lake that is not created yet has no runs."""
    if not store:
        return {}
    runs, steps = store.manifests("run"), store.manifests("plan")
    return {run: _spec(store, run, steps) for run in runs}


def read_spec(store: Commits, run: str) -> RunSpec:
    return _spec(store, run, store.manifests("plan", f"{run}."))


def _spec(store: Commits, run: str, steps: dict[str, Any]) -> RunSpec:
    own = [step["details"] for name, step in steps.items() if name.startswith(f"{run}.")]
    try:
        details = store.manifest("run", run)["details"]
        spec = RunSpec(**details | {"settings": Settings.from_stored(details["settings"])})
        spec = spec.with_token_layers([layer for step in own for layer in step.get("token_layers", [])])
        return spec.with_pieces([piece for step in own for piece in step.get("pieces", [])])
    except (KeyError, TypeError) as error:
        raise DamagedLakeError(f"The manifests of {run} do not describe a run. Restore them from a copy.") from error


def read_plan(store: Commits, spec: RunSpec) -> Plan:
    plan = Plan()
    for step in store.details("plan", f"{spec.run}."):
        plan = plan.extended(step, spec.block_size)
    return plan


def has_samples(store: Commits) -> bool:
    """Whether any run plans more than one reply to a prompt."""
    return any("#" in label for step in store.details("plan") for label in step["hints"])


def block_prefix(run: str, block: int) -> str:
    return f"{run}.{block:06d}."


def held_hints(details: dict[str, Any]) -> set[int]:
    """The places on the hint axis that a block's commit holds. The first release recorded only their shards."""
    return set(details.get("hints") or (int(path.split(".")[-4]) for path in details["index_checksums"]))


def committed_hints(store: Commits, prefix: str) -> dict[int, set[int]]:
    """For each block among the commits with this prefix, the places on the hint axis that it already holds."""
    done: dict[int, set[int]] = {}
    for details in store.details("block", prefix):
        done.setdefault(details["block"], set()).update(held_hints(details))
    return done


def response_id(run: str, question_id: str, label: str) -> str:
    return digest(run, question_id, label)


def committed_shards(store: Commits, spec: RunSpec) -> dict[str, Shard]:
    """By path. A repair comes later than what it repairs."""
    return {
        path: Shard(kind, name, manifest["files"][path]["size"], checksum)
        for kind in ("block", "fill")
        for name, manifest in store.manifests(kind, f"{spec.run}.").items()
        for path, checksum in manifest["details"]["index_checksums"].items()
    }


def lacking_pieces(store: Commits, spec: RunSpec) -> dict[str, list[Piece]]:
    """For each block commit that lacks any, the pieces that were added after it and are not filled in yet."""
    if all(piece.array in (RESIDUAL, "anchor_residual") for piece in spec.pieces):  # every block has these
        return {}
    held = {name: set(block["details"]["arrays"]) for name, block in store.manifests("block", f"{spec.run}.").items()}
    for name, fill in store.manifests("fill", f"{spec.run}.").items():
        held.get(name.rpartition(".")[0], set()).update(fill["details"]["arrays"])
    lacking = {name: [piece for piece in spec.pieces if piece.array not in arrays] for name, arrays in held.items()}
    return {name: pieces for name, pieces in lacking.items() if pieces}


def next_fill(store: Commits, block_commit: str) -> str:
    """Its name is taken before the work starts, so two jobs that fill the same gap commit it once."""
    return f"{block_commit}.{len(store.names('fill', f'{block_commit}.')):04d}"


def bytes_by_site(store: Commits, spec: RunSpec) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for path, shard in committed_shards(store, spec).items():
        sizes[_site_of(path.rpartition("/")[0])] += shard.size
    return sizes
