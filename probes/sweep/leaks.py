"""The check for leaks between training and test rows. It never decides a verdict."""

import functools

import numpy as np
import pandas as pd

from ...runtime.auc import mean_auc

N_PERMUTATIONS = 100


def shuffled_auc(
    train: pd.DataFrame, train_features: np.ndarray, test: pd.DataFrame, test_features: np.ndarray
) -> float:
    """The mean test AUC of a difference of means, over many shuffles of two labels among the groups.

    Each group keeps one label on both sides, so this is 0.5 unless the states give away a group that is on both.
    Shuffling rows, or only the training labels, would give 0.5 whatever had leaked.
    """
    group_of_row, groups = pd.factorize(pd.concat([train["group_id"], test["group_id"]]))
    labels = _shuffles(len(groups))
    signs = labels.take(group_of_row[: len(train)], axis=1).astype(np.float32)  # (permutation, row)
    signs -= signs.mean(axis=1, keepdims=True)
    mean = train_features.mean(axis=0)
    centred = train_features - mean
    variance = np.square(centred).mean(axis=0)
    directions = signs @ centred / np.where(variance > 0, variance, 1)
    return mean_auc(labels.take(group_of_row[len(train) :], axis=1).T, (directions @ (test_features - mean).T).T)


@functools.lru_cache(maxsize=16)
def _shuffles(n_groups: int) -> np.ndarray:
    """(permutation, group). They are the same at every layer and position."""
    halves = np.tile(np.arange(n_groups) % 2 == 1, (N_PERMUTATIONS, 1))
    return np.random.default_rng(0).permuted(halves, axis=1)
