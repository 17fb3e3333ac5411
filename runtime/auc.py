"""The AUC: the share of (positive, negative) pairs of rows that scores put in the right order, with ties as halves.

It is here because the estimators and the statistics both need it, and neither may import the other.
"""

import numpy as np


def outranked(values: np.ndarray, rivals: np.ndarray) -> np.ndarray:
    """For each value, how many of the rivals lie below it. An equal one counts half."""
    rivals = np.sort(rivals)
    return (np.searchsorted(rivals, values, "left") + np.searchsorted(rivals, values, "right")) / 2


def mean_auc(targets: np.ndarray, scores: np.ndarray) -> float:
    """Both are (row, class). The mean is over the classes that have rows on both sides, and NaN if none has."""
    aucs = [
        outranked(np.sort(column[inside]), column[~inside]).mean() / (~inside).sum()  # sorted ones are found sooner
        for inside, column in zip(targets.T, scores.T, strict=True)
        if inside.any() and not inside.all()
    ]
    return float(np.mean(aucs)) if aucs else np.nan
