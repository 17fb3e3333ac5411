"""The rows on which settings are compared."""

from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from ...errors import LakectlError
from .errors import FitError
from .inputs import LabelledStates, all_identical, from_torch

HELD_OUT_SHARE = 0.2


def hold_out(
    rows: LabelledStates, groups: Any, random_state: Any, *, by_class: bool = True
) -> tuple[LabelledStates, LabelledStates]:
    """Split into training and validation rows, keeping each group whole."""
    groups = np.arange(len(rows.labels)) if groups is None else np.asarray(from_torch(groups))
    if groups.shape != rows.labels.shape:
        raise LakectlError(f"groups has shape {groups.shape}; expected one per row, {rows.labels.shape}.")
    names, group_of_row = np.unique(groups, return_inverse=True)
    classes = rows.labels if by_class else np.zeros(len(groups))
    _, class_of_row, counts = np.unique(classes, return_inverse=True, return_counts=True)

    # Stratifying the groups by their rarest class puts that class on both sides whenever it can be.
    stratum = np.empty(len(names), dtype=int)
    for index in np.argsort(-counts, kind="stable"):
        stratum[group_of_row[class_of_row == index]] = index

    random = check_random_state(random_state)
    held = np.zeros(len(names), dtype=bool)
    for index in np.unique(stratum):
        members = random.permutation(np.flatnonzero(stratum == index))
        if len(members) > 1:
            held[members[: max(1, round(HELD_OUT_SHARE * len(members)))]] = True
    return rows[~held[group_of_row]], rows[held[group_of_row]]


def check_split(train: LabelledStates, validation: LabelledStates) -> None:
    trained, validated = train.counts(), validation.counts()
    if len(validated) < 2 or not validated.keys() <= trained.keys():
        raise FitError(
            f"Too few rows to validate on. Rows per class: {trained} in training, {validated} in validation. "
            "Validation needs at least two classes, and training needs every class. "
            "Add questions or widen the selection."
        )
    if all_identical(validation.states):
        raise FitError(
            "All validation states are identical and would get the same score, "
            "so an AUC would mean nothing. Probe another layer or position."
        )
