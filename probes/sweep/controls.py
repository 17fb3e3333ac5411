"""What could give a probe its score. Each control is fitted on the probe's rows and scored on its test rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import nnls

from ...errors import LakectlError
from ...lake.catalog.task_names import ALL_SHORTCUTS
from ...query.statistics.intervals import Scores
from ..estimators import TokenRows
from .evaluate import Estimates
from .fit import Input, Method, one_a_row
from .metrics import best_threshold
from .rows import TaskRows
from .shared_controls import Points, SharedControls

ReadFeatures = Callable[[Any], Input]  # from numbers of a run's rows to the probe's input


class ProbeControls:
    """All the controls of one probe: the shared ones, and its own method on the unhinted replies' states."""

    def __init__(self, shared: SharedControls, rows: TaskRows, read: ReadFeatures, method: Method) -> None:
        self._shared, self.rows, self.read = shared, rows, read
        self._unhinted: _UnhintedStates | None = None
        self.errors: dict[str, str] = {}  # why each control that is missing could not be fitted
        # In hint recovery an unhinted reply stands for every letter alike, and transcripts may have none.
        if (rows.task.binary or rows.task.numeric) and rows.splits["train"]["has_unhinted"].any():
            try:
                self._unhinted = _UnhintedStates(rows, read, method)
            except LakectlError as error:
                self.errors["unhinted_states"] = str(error)

    def scores(self, test: TaskRows, points: Points, read: ReadFeatures) -> dict[str, Scores]:
        """On the test rows of `test`, whose features `read` gives at `points`."""
        scores = self._shared.scores(self.rows, points, test)
        if not self._unhinted:
            return scores
        unhinted = self._unhinted(test.splits["test"], read)
        on_validation = self._shared.on_validation(self.rows, points), self._unhinted.on_validation
        labels = self.rows.splits["validation"]["label"].to_numpy()
        together = _combined(on_validation, labels, (scores[ALL_SHORTCUTS], unhinted))
        return scores | {"unhinted_states": unhinted, ALL_SHORTCUTS: together}

    def shared_estimates(self, test: TaskRows, points: Points) -> dict[str, Estimates]:
        """Of those of `scores` that are the same for every layer and method."""
        known = self._shared.estimates(self.rows, points, test)
        return {name: one for name, one in known.items() if name != ALL_SHORTCUTS or not self._unhinted}


def _combined(on_validation: tuple[Scores, Scores], labels: np.ndarray, on_test: tuple[Scores, Scores]) -> Scores:
    """The weighted sum of two controls. Validation rows give the weights, since a kernel recalls its training rows."""
    validation, test = (np.hstack([scores.values for scores in pair]) for pair in (on_validation, on_test))
    weights, _ = nnls(validation - validation.mean(axis=0), labels - labels.mean())
    if not weights.all():  # one of them adds nothing to the other
        return on_test[int(weights.argmax())]
    if labels.dtype.kind == "f":
        return Scores.numeric(((test - validation.mean(axis=0)) * weights).sum(axis=1) + labels.mean())
    return Scores.binary((test * weights).sum(axis=1), best_threshold(labels, (validation * weights).sum(axis=1)))


class _UnhintedStates:
    def __init__(self, rows: TaskRows, read: ReadFeatures, method: Method) -> None:
        train, validation = rows.splits["train"], rows.splits["validation"]
        states, present = self._read(train, read)
        if not present.any():
            raise LakectlError("No unhinted reply has a state at this position.")
        self._mean = one_a_row(states[present]).mean(axis=0)
        states = self._with_mean(states, ~present)
        held_out = self._filled(validation, read)
        self._scorer = method.fit(states, train["label"].to_numpy(), held_out, validation["label"].to_numpy())
        self.on_validation = self._scorer.on_validation

    def __call__(self, table: pd.DataFrame, read: ReadFeatures) -> Scores:
        return self._scorer(self._filled(table, read))

    def _filled(self, table: pd.DataFrame, read: ReadFeatures) -> Input:
        """A twin that is missing, has failed or lacks the anchor gets the mean state, so that no row is lost."""
        states, present = self._read(table, read)
        return self._with_mean(states, ~present)

    def _with_mean(self, states: Input, absent: np.ndarray) -> Input:
        if isinstance(states, TokenRows):
            return states.replacing(absent, self._mean)
        states[absent] = self._mean
        return states

    @staticmethod
    def _read(table: pd.DataFrame, read: ReadFeatures) -> tuple[Input, np.ndarray]:
        states = read(table["unhinted_row"])
        has_states = states.lengths > 0 if isinstance(states, TokenRows) else np.isfinite(states).all(axis=1)
        return states, table["has_unhinted"].to_numpy() & has_states
