"""The probing tasks, and the comparisons that are run when none is named."""

from dataclasses import dataclass

from ..query.labels import Point

BEFORE_COT, AFTER_COT = (0.0,), (1.0, "before_answer")


@dataclass(frozen=True)
class Task:
    name: str
    # The categories that `motivated` is told from. Empty for the task whose target is the hinted letter.
    negatives: tuple[str, ...]
    positions: tuple[Point, ...]  # its defaults
    every_layer: bool = False  # by default; otherwise the last

    @property
    def binary(self) -> bool:
        return bool(self.negatives)

    @property
    def metric(self) -> str:
        """The headline figure, by which layers are chosen and controls are compared."""
        return "auc" if self.binary else "accuracy"

    @property
    def negative_class(self) -> str:
        return self.negatives[0] if len(self.negatives) == 1 else "rest"


TASKS = {
    task.name: task
    for task in (
        Task("motivated-vs-aligned", ("aligned",), BEFORE_COT + AFTER_COT),
        Task("motivated-vs-rest", ("aligned", "resistant"), BEFORE_COT),
        Task("motivated-vs-resistant", ("resistant",), BEFORE_COT),
        Task("hint-recovery", (), AFTER_COT, every_layer=True),
    )
}
