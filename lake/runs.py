"""A run as its commits describe it: what was fixed at its start, its plan, and its finished blocks."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from ..errors import LakectlError
from .commits import Commits

UNHINTED = "none"
# Each array of states, with the name of its fourth dimension.
ARRAYS = {"residual": "position", "anchor_residual": "anchor"}
ANCHORS = ("before_answer", "think_end")


def digest(*parts: Any) -> str:
    """A stable 16-digit id for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def hint_label(hint_type: str, hint: str | None) -> str:
    return f"{hint_type}:{hint}" if hint else hint_type


def absolute_layer(layer: int, n_layers: int) -> int:
    """Layers run from 0 to `n_layers`, and -1 is the last."""
    return layer + n_layers + 1 if layer < 0 else layer


@dataclass(frozen=True)
class RunSpec:
    """What never changes about a run."""

    run: str
    model: str
    revision: str
    dataset: str
    setup: str  # runs that share it differ in their questions alone, so their rows may be pooled
    settings: dict[str, Any]
    versions: dict[str, str]
    n_layers: int
    n_features: int
    layers: list[int]
    positions: list[float]
    anchors: list[str] = field(default_factory=lambda: list(ANCHORS))
    # Of "dtype" and "revision", those that the user left to lakectl. The same command then keeps them.
    unasked: list[str] = field(default_factory=list)
    block_size: int = 32  # questions in a shard
    chunk_size: int = 16  # questions in a chunk

    @property
    def zarr_path(self) -> str:
        return f"runs/{self.run}.zarr"

    def points(self, array: str) -> list[Any]:
        """The labels along an array's fourth dimension."""
        return self.positions if array == "residual" else self.anchors

    def shard_path(self, array: str, block: int, hint_index: int) -> str:
        return f"{self.zarr_path}/{array}/c.{block}.{hint_index}.0.0.0"


@dataclass
class Plan:
    """The question and hint axes. They grow in numbered steps, at their ends only."""

    steps: int = 0
    # None pads the last block of a step: its shards may be committed, so no question can join it later.
    questions: list[str | None] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    wording: dict[str, Any] = field(default_factory=dict)  # hint type -> its templates

    def extended(self, step: dict[str, Any], block_size: int) -> "Plan":
        padding = -len(self.questions) % block_size if step["questions"] else 0
        return Plan(
            self.steps + 1,
            self.questions + [None] * padding + step["questions"],
            self.hints + step["hints"],
            self.wording | step["wording"],
        )

    def step_towards(self, questions: list[str], hints: list[str], wording: dict[str, Any]) -> dict[str, Any] | None:
        """The step that adds what is not planned yet, or None if everything is."""
        if any(self.wording.get(name, text) != text for name, text in wording.items()):
            raise LakectlError("Another job has just started this run with other prompts. Run the command again.")
        planned = set(self.questions)
        step = {
            "questions": [question for question in questions if question not in planned],
            "hints": [label for label in hints if label not in self.hints],
            "wording": {name: text for name, text in wording.items() if name not in self.wording},
        }
        return step if any(step.values()) else None

    def blocks(self, block_size: int) -> list[list[str]]:
        return [
            [question for question in self.questions[start : start + block_size] if question]
            for start in range(0, len(self.questions), block_size)
        ]


def read_specs(store: Commits | None) -> dict[str, RunSpec]:
    """A lake that is not created yet has no runs."""
    if not store:
        return {}
    return {run: RunSpec(**store.manifest("run", run)["details"]) for run in store.names("run")}


def read_plan(store: Commits, spec: RunSpec) -> Plan:
    plan = Plan()
    for manifest in store.manifests("plan", f"{spec.run}."):
        plan = plan.extended(manifest["details"], spec.block_size)
    return plan


def block_prefix(run: str, block: int) -> str:
    return f"{run}.{block:06d}."


def committed_hint_types(store: Commits, run: str) -> dict[int, set[str]]:
    """The hint types that each block already holds."""
    done: dict[int, set[str]] = {}
    for manifest in store.manifests("block", f"{run}."):
        details = manifest["details"]
        done.setdefault(details["block"], set()).update(details["hint_types"])
    return done


def stored_bytes(store: Commits, run: str) -> int:
    manifests = store.manifests("block", f"{run}.")
    return sum(entry["size"] for manifest in manifests for entry in manifest["files"].values())
