"""The work left in a run: which blocks lack which hint types, and the disk that they need."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import LakectlError
from ..lake.commits import Commits
from ..lake.runs import Plan, RunSpec, committed_hint_types, hint_label, read_plan
from .datasets import Dataset
from .hints import HintType
from .questions import Question

_BYTES_PER_VALUE = {"bfloat16": 1.6, "float32": 3.5}  # after compression


@dataclass(frozen=True)
class Block:
    """The replies that one commit adds."""

    number: int
    questions: list[Question]
    hint_types: list[HintType]

    @cached_property
    def n_replies(self) -> int:
        return sum(len(kind.hints(len(question.options))) for question in self.questions for kind in self.hint_types)


@dataclass(frozen=True)
class RunWork:
    spec: RunSpec
    dataset: Dataset
    hint_types: Sequence[HintType]

    def axes(self, plan: Plan) -> tuple[list[str], dict[str, Any]]:
        """The hint labels and wordings that the plan must have."""
        questions = [
            *self.dataset.chosen,
            *(self.dataset.pool[key] for key in plan.questions if key in self.dataset.pool),
        ]
        n_options = max(len(question.options) for question in questions)
        labels = [hint_label(kind.name, hint) for kind in self.hint_types for hint in kind.hints(n_options)]
        return labels, {kind.name: kind.wording for kind in self.hint_types}

    def blocks(self, store: Commits | None, plan: Plan | None = None) -> list[Block]:
        """What is left to generate. Without `plan`, by the lake's plan as it will be once grown."""
        spec, chosen = self.spec, [question.question_id for question in self.dataset.chosen]
        plan = plan or (read_plan(store, spec) if store else Plan())
        if step := plan.step_towards(chosen, *self.axes(plan)):
            plan = plan.extended(step, spec.block_size)
        done, wanted = committed_hint_types(store, spec.run) if store else {}, set(chosen)
        blocks = []
        for number, ids in enumerate(plan.blocks(spec.block_size)):
            missing = [kind for kind in self.hint_types if kind.name not in done.get(number, ())]
            if missing and wanted.intersection(ids):
                blocks.append(Block(number, [self.dataset.pool[key] for key in ids], missing))
        return blocks

    def n_bytes(self, n_replies: int) -> int:
        spec = self.spec
        values = len(spec.layers) * (len(spec.positions) + len(spec.anchors)) * spec.n_features
        return int(n_replies * values * _BYTES_PER_VALUE[spec.settings["dtype"]])


def check_disk(lake: Path, needed: int) -> None:
    free = shutil.disk_usage(next(path for path in (lake, *lake.parents) if path.exists())).free
    if needed > free:
        raise LakectlError(
            f"This needs about {needed / 1e9:,.1f} GB, and the disk of {lake} has {free / 1e9:,.1f} GB free. "
            "Give --lake a larger disk, or ask for fewer --questions, --layers or --positions."
        )
