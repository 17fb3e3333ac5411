"""Reading states: only the chunks that are needed, on threads, checked against the manifests."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...errors import DamagedLakeError, LakectlError
from ..points import PointLabel
from ..runs import Piece, RunSpec, committed_shards, held_hints, lacking_pieces
from ..storage.commits import Commits
from ..storage.deleted import check_not_deleted
from ..storage.folder import Folder
from ..storage.revisions import RevisedError, list_revisions
from .shards import ShardError, read_chunks, read_index

Cell = tuple[int, int, int, int]  # a layer's and a point's index in a piece, then in the output


class _Taken(NamedTuple):
    """The rows that are taken from one chunk."""

    part: int  # the chunk's place on its shard's question axis
    span: range  # of the chunk's rows, from the first that is taken to the last
    sources: list[int] | slice
    targets: list[int] | slice


@dataclass(frozen=True)
class StateReader:
    """A run's states at one site, as committed at one moment. It pickles, so dask workers can use it."""

    folder: Folder
    spec: RunSpec
    shards: dict[str, tuple[int, int]]  # path -> size, index checksum
    uncaptured: frozenset[str]  # shards of replies that a capture has yet to reach
    revisions: list[str]  # those that the lake had had by then

    @classmethod
    def open(cls, store: Commits, spec: RunSpec) -> StateReader:
        """It reads the residual, unless the spec is from `of_site`."""
        spec = spec.of_site(spec.site)
        revisions = store.catch_up()  # before the shards are listed, so that any later one explains a missing shard
        # Ask what is uncaptured before listing the shards, so that a capture that has just ended is in the list.
        lacking = lacking_pieces(store, spec)
        uncaptured: set[str] = set()
        for name, pieces in lacking.items():
            details = store.manifest("block", name)["details"]
            uncaptured.update(
                spec.shard_path(piece.array, details["block"], hint) for piece in pieces for hint in held_hints(details)
            )
        shards = {path: (shard.size, shard.index_checksum) for path, shard in committed_shards(store, spec).items()}
        check_not_deleted(store, [spec.run])  # a deleted run has no shards, and would read as NaN
        return cls(store.folder, spec, shards, frozenset(uncaptured), revisions)

    def read_into(
        self, out: np.ndarray, rows: np.ndarray, places: np.ndarray, layers: Sequence[int], points: Sequence[PointLabel]
    ) -> None:
        """Fill `out[rows]`, which is (row, layer, point, feature), with NaN where nothing is stored.

        `places` is (row, 2): each row's index on the question axis and on the hint axis.
        `layers` and `points` are labels; a point is a position, or the name of an anchor.
        """
        if not len(rows):
            return
        wanted = [
            (piece, cells)
            for piece in self.spec.pieces
            if (
                cells := [
                    (piece.layers.index(layer), piece.points.index(point), place, column)
                    for place, layer in enumerate(layers)
                    for column, point in enumerate(points)
                    if layer in piece.layers and point in piece.points
                ]
            )
        ]
        assert sum(len(cells) for _, cells in wanted) == len(layers) * len(points)
        groups = list(self._by_shard(rows, places).items())

        def read_groups(some: list[tuple[tuple[int, int], list[_Taken]]]) -> None:
            chunk = np.empty((self.spec.chunk_size, self.spec.n_features), "<f4")
            for (block, hint), taken in some:
                for piece, cells in wanted:
                    path = self.spec.shard_path(piece.array, block, hint)
                    try:
                        self._read_shard(path, piece, cells, out, taken, chunk)
                    except (ShardError, FileNotFoundError) as error:
                        self._check_unrevised()
                        reason = error if isinstance(error, ShardError) else "it is missing"
                        raise DamagedLakeError(
                            f"The shard {self.folder.locate(path)} is damaged: {reason}. Restore it from a copy, "
                            "or capture it again with `lakectl verify --repair`."
                        ) from error

        size = -(-len(groups) // (4 * self.folder.n_readers))
        self.folder.each(read_groups, [groups[start : start + size] for start in range(0, len(groups), size)])

    def _by_shard(self, rows: np.ndarray, places: np.ndarray) -> dict[tuple[int, int], list[_Taken]]:
        """By block and hint. It is worked out for all rows at once, since the threads take turns at any Python."""
        order = np.lexsort((places[:, 0], places[:, 1], places[:, 0] // self.spec.block_size))
        rows, (questions, hints) = rows[order], places[order].T
        chunks, within = np.divmod(questions, self.spec.chunk_size)
        bounds = [0, *(np.flatnonzero(np.diff(chunks) | np.diff(hints)) + 1).tolist(), len(rows)]
        sources, targets = within.tolist(), rows.tolist()
        shards: dict[tuple[int, int], list[_Taken]] = {}
        for start, stop in pairwise(bounds):
            block, part = divmod(chunks.item(start), self.spec.block_size // self.spec.chunk_size)
            span = range(sources[start], sources[stop - 1] + 1)
            taken = _Taken(part, span, _as_index(sources[start:stop]), _as_index(targets[start:stop]))
            shards.setdefault((block, hints.item(start)), []).append(taken)
        return shards

    def _check_unrevised(self) -> None:
        if list_revisions(self.folder) != self.revisions:
            raise RevisedError(
                f"A `delete` or `merge` has changed {self.folder.root} since these states of {self.spec.run} were "
                "selected, and they are gone. Select them again."
            )

    def _read_shard(
        self, path: str, piece: Piece, cells: list[Cell], out: np.ndarray, taken: list[_Taken], chunk: np.ndarray
    ) -> None:
        if path in self.uncaptured:
            raise LakectlError(
                f"Some of these replies of {self.spec.run} have no states yet at the site {piece.site}, layers "
                f"{piece.layers} and positions {piece.points}. Finish them with "
                f"`lakectl capture --run {self.spec.run}`."
            )
        if path not in self.shards:
            for *_, place, column in cells:
                for one in taken:
                    out[one.targets, place, column] = np.nan
            return
        grid = (self.spec.block_size // self.spec.chunk_size, len(piece.layers), len(piece.points))
        spans = [one.span for one in taken]
        with self.folder.ranges(path) as read:
            index = read_index(read, grid, *self.shards[path])
            for layer, point, place, column in cells:
                extents = index[:, layer, point].tolist()
                decoded = read_chunks(read, [extents[one.part] for one in taken], chunk, spans)
                for one, _ in zip(taken, decoded, strict=True):
                    out[one.targets, place, column] = chunk[one.sources]


def _as_index(rows: list[int]) -> list[int] | slice:
    """A slice if they rise in even steps, since a list as an index makes a copy."""
    step = rows[1] - rows[0] if len(rows) > 1 else 1
    even = step > 0 and (len(rows) < 3 or rows == list(range(rows[0], rows[-1] + 1, step)))
    return slice(rows[0], rows[-1] + 1, step) if even else rows
