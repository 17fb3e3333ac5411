"""Checks on what a caller passes in: states, labels and settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, is_regressor
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from ...errors import LakectlError
from .errors import FitError

FLOATS = (np.float32, np.float64)


@dataclass(frozen=True)
class LabelledStates:
    states: np.ndarray  # (rows, features)
    labels: np.ndarray  # (rows,)

    def __getitem__(self, mask: np.ndarray) -> "LabelledStates":
        return LabelledStates(self.states[mask], self.labels[mask])

    def targets(self, classes: np.ndarray) -> np.ndarray:
        """(rows, columns) bool, one-vs-rest. Two classes need only the second one's column."""
        return self.labels[:, None] == (classes[1:] if len(classes) == 2 else classes)

    def counts(self) -> dict[Any, int]:
        classes, counts = np.unique(self.labels, return_counts=True)
        return dict(zip(classes.tolist(), counts.tolist(), strict=True))


def row_blocks(rows: int, size: int = 2048) -> Iterator[slice]:
    """Working a block at a time keeps temporary arrays small beside the states."""
    return (slice(start, start + size) for start in range(0, rows, size))


def from_torch(values: Any) -> Any:
    """scikit-learn reads numpy and xarray itself, but not a tensor in bfloat16, on a GPU or in a graph."""
    if not isinstance(values, torch.Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def read_states(estimator: BaseEstimator, X: Any) -> np.ndarray:
    with _as_lakectl_error():
        return validate_data(estimator, from_torch(X), dtype=FLOATS, reset=False)


def read_rows(estimator: BaseEstimator, X: Any, y: Any, *, reset: bool) -> LabelledStates:
    """With `reset` the estimator records the number of features; without, it must match."""
    with _as_lakectl_error():
        states, labels = validate_data(estimator, from_torch(X), from_torch(y), dtype=FLOATS, reset=reset)
        if is_regressor(estimator):
            return LabelledStates(states, labels.astype(np.float64))
        check_classification_targets(labels)
    return LabelledStates(states, labels)


def read_labels(y: Any, n_rows: int) -> np.ndarray:
    if (labels := np.asarray(y)).shape != (n_rows,):
        raise LakectlError(f"The labels have the shape {labels.shape}; expected one for each row, ({n_rows},).")
    with _as_lakectl_error():
        check_classification_targets(labels)
    return labels


def check_learnable(train: LabelledStates) -> None:
    if len(counts := train.counts()) < 2:
        raise FitError(
            f"The training rows hold only one class (rows per class: {counts}); a probe needs at least two. "
            "Add questions or widen the selection."
        )
    check_states_differ(train)


def all_identical(states: np.ndarray) -> bool:
    return all((states[rows] == states[0]).all() for rows in row_blocks(len(states), 64))


def check_states_differ(train: LabelledStates) -> None:
    if all_identical(train.states):
        raise FitError(
            "All training states are identical, so nothing tells the rows apart. "
            "Layer 0 is like this wherever every row has the same token, as at the end of the prompt. "
            "Probe a later layer or another position."
        )


def check_positive(name: str, value: Any) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < np.inf:
        raise LakectlError(f"{name} is {value!r}; expected a finite number above 0.")


def check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise LakectlError(f"{name} is {value!r}; expected a whole number of at least {least}.")


@contextmanager
def _as_lakectl_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise LakectlError(str(error)) from error
