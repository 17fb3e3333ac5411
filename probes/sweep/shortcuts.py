"""A model of the label from shortcuts that need no states: facts about the hint, lengths and words.

The same model serves for one shortcut alone and for all of them together, where it also has their interactions.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from .ridge import sparse_ridge
from .texts import Tfidf

_LENGTH_QUANTILES = np.linspace(0, 1, 9)
_MOST_TELLING_TERMS = 100  # of one text, for one set of facts
_MAIN_RIDGE = (1.0, 1.0, 1.0)
_INTERACTION_RIDGES = (2.0, 20.0, 200.0)
_TEXT_RIDGES = (0.5, 5.0, 100.0)


@dataclass(frozen=True)
class Fact:
    """A column with a few values, such as the hinted letter."""

    column: str
    levels: pd.Index

    def __call__(self, table: pd.DataFrame) -> np.ndarray:
        """Each row's level, from 1. A value that no training row had is 0."""
        return self.levels.get_indexer(table[self.column].astype(object).fillna("")) + 1


@dataclass(frozen=True)
class Length:
    column: str
    knots: np.ndarray  # quantiles of the training rows

    def __call__(self, table: pd.DataFrame) -> np.ndarray:
        """(row, ramp): each ramp rises from 0 to 1 between two knots, so their weighted sum can follow a curve."""
        return np.clip((table[self.column].to_numpy(float)[:, None] - self.knots[:-1]) / np.diff(self.knots), 0, 1)


@dataclass
class Words:
    column: str
    tfidf: Tfidf
    ridges: tuple[float, ...] = _TEXT_RIDGES  # the first model to be fitted on it settles these

    def __call__(self, table: pd.DataFrame) -> sparse.csr_array:
        return self.tfidf(table[self.column].tolist())


Shortcut = Fact | Length | Words
Encoded = dict[str, Any]  # of some rows: their `label` and `group_id`, and what each shortcut makes of its column


def encode(shortcuts: Iterable[Shortcut], table: pd.DataFrame) -> Encoded:
    """It is done apart from the models, since many of them read the same text."""
    known = {"label": table["label"].to_numpy(), "group_id": pd.factorize(table["group_id"])[0]}
    return known | {shortcut.column: shortcut(table) for shortcut in shortcuts}


def find_shortcut(train: pd.DataFrame, column: str) -> Shortcut | None:
    """The column's kind follows from its name. None if it is the same in all training rows."""
    if column.endswith("_words"):
        tfidf = Tfidf(train[column].tolist())
        return Words(column, tfidf) if len(tfidf) else None
    if column.endswith("_length"):
        knots = np.unique(np.quantile(train[column].to_numpy(float), _LENGTH_QUANTILES))
        return Length(column, knots) if len(knots) > 1 else None
    levels = pd.Index(train[column].astype(object).fillna("").unique(), dtype=object)
    return Fact(column, levels) if len(levels) > 1 else None


class ShortcutModel:
    """Ridge regression on the training rows, with the penalties that have the least squared validation error."""

    def __init__(self, shortcuts: Sequence[Shortcut], train: Encoded, validation: Encoded) -> None:
        self._facts = [shortcut for shortcut in shortcuts if isinstance(shortcut, Fact)]
        self._lengths = [shortcut for shortcut in shortcuts if isinstance(shortcut, Length)]
        self._texts = [shortcut for shortcut in shortcuts if isinstance(shortcut, Words)]
        self._telling: dict[tuple, np.ndarray] = {}  # a text and some facts -> the terms that tell within them
        self._learn_labels(train["label"])

        blocks = self._blocks(train, self._targets(train))
        penalties = np.vstack([np.tile(ridges, (block.shape[1], 1)) for block, ridges in blocks])
        weights, intercepts = sparse_ridge(_side_by_side(blocks), self._targets(train), penalties)
        features = _side_by_side(self._blocks(validation))
        scores = [features @ weights[:, setting] + intercept for setting, intercept in enumerate(intercepts)]
        best = int(np.argmin([np.square(some - self._targets(validation)).sum() for some in scores]))
        self._weights, self._intercept = weights[:, best].copy(), intercepts[best]
        for text in self._texts:
            text.ridges = (text.ridges[best],) * len(text.ridges)

    def _learn_labels(self, labels: np.ndarray) -> None:
        self.classes_ = np.unique(labels)

    def _fitted(self, rows: Encoded) -> np.ndarray:
        return _side_by_side(self._blocks(rows)) @ self._weights + self._intercept

    def decision_function(self, rows: Encoded) -> np.ndarray:
        """As a probe's: (row,) and centred on 0 for two classes, else (row, class)."""
        scores = self._fitted(rows)
        return scores[:, 0] - 0.5 if len(self.classes_) == 2 else scores

    def _targets(self, rows: Encoded) -> np.ndarray:
        classes = self.classes_[1:] if len(self.classes_) == 2 else self.classes_
        return (rows["label"][:, None] == classes).astype(float)

    def _blocks(self, rows: Encoded, targets: np.ndarray | None = None) -> list[tuple[sparse.csr_array, tuple]]:
        """The features, in blocks that share their penalties. With `targets`, it first finds the telling terms."""
        cells, ones = self._cells(rows), sparse.csr_array(np.ones((len(rows["label"]), 1)))
        blocks: list[tuple[sparse.csr_array, tuple]] = [
            (_within(ones, *cell), _MAIN_RIDGE if len(facts) < 2 else _INTERACTION_RIDGES)
            for facts, cell in cells.items()
        ]
        if ramps := [rows[length.column] for length in self._lengths]:
            blocks.append((sparse.csr_array(np.hstack(ramps)), _INTERACTION_RIDGES))
            trends = [2 * some.mean(axis=1) - 1 for some in ramps]
            trends += [first * second for first, second in combinations(trends, 2)]
            slopes = sparse.csr_array(np.column_stack(trends))
            blocks += [
                (_within(slopes, *cell), _INTERACTION_RIDGES if facts else _MAIN_RIDGE) for facts, cell in cells.items()
            ]
        # TF-IDF spreads its weight over thousands of terms, so it would lose to a probe that reads one decisive
        # word. The terms that stand out, alone or together with some facts, therefore get features of their own.
        if self._texts and targets is not None:
            finest = list(cells.values())[-1][0]
            residuals = targets - pd.DataFrame(targets).groupby(finest).transform("mean").to_numpy()
        for text in self._texts:
            tfidf = rows[text.column]
            blocks.append((tfidf, text.ridges))
            for facts, cell in cells.items():
                if targets is not None and len(facts) in (0, 1, len(self._facts)):
                    presence = _within(tfidf.sign(), *cell)
                    self._telling[text.column, facts] = _telling_columns(presence, residuals, rows["group_id"])
                if len(columns := self._telling.get((text.column, facts), np.empty(0))):
                    blocks.append((_presence(tfidf, cell[0], columns), _INTERACTION_RIDGES if facts else _MAIN_RIDGE))
        return blocks

    def _cells(self, rows: Encoded) -> dict[tuple[str, ...], tuple[np.ndarray, int]]:
        """For each set of facts, from none to all: the number of each row's combination, and how many there are."""
        cells: dict[tuple[str, ...], tuple[np.ndarray, int]] = {(): (np.zeros(len(rows["label"]), int), 1)}
        for fact in self._facts:
            levels, n_levels = rows[fact.column], len(fact.levels) + 1
            for facts, (cell, n_cells) in list(cells.items()):
                cells[*facts, fact.column] = cell * n_levels + levels, n_cells * n_levels
        return cells


class ShortcutRegression(ShortcutModel):
    """The same model for a numeric target, which is standardised so that no tolerance depends on its units."""

    def _learn_labels(self, labels: np.ndarray) -> None:
        self._mean, self._scale = labels.mean(), labels.std()

    def _targets(self, rows: Encoded) -> np.ndarray:
        return (rows["label"][:, None] - self._mean) / self._scale

    def predict(self, rows: Encoded) -> np.ndarray:
        return self._fitted(rows)[:, 0] * self._scale + self._mean


def _within(features: sparse.csr_array, cell: np.ndarray, n_cells: int) -> sparse.csr_array:
    """A copy of the columns for each cell, with each row's values in the copy of its own cell."""
    n_rows, width = features.shape
    columns = features.indices + width * np.repeat(cell, np.diff(features.indptr))
    within = sparse.csr_array((features.data, columns, features.indptr), (n_rows, width * n_cells))
    # One block with long indices would make those of all the blocks beside it long.
    if width * n_cells < 2**31:
        within.indices, within.indptr = sparse.safely_cast_index_arrays(within)
    return within


def _presence(tfidf: sparse.csr_array, cell: np.ndarray, columns: np.ndarray) -> sparse.csr_array:
    """These columns of `_within(tfidf.sign(), ...)`, without making the others."""
    cells, terms = np.divmod(columns, tfidf.shape[1])
    return sparse.csr_array(tfidf[:, terms].sign().multiply(cell[:, None] == cells))


def _telling_columns(features: sparse.csr_array, residuals: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Those that go with the residuals more closely than the best of as many unrelated columns would."""
    evidence = np.zeros(features.shape[1])
    for residual in residuals.T:
        # Summed by group first, since a question's words would otherwise count once for each of its replies.
        by_group = sparse.csr_array((residual, (groups, np.arange(len(groups))))) @ features
        total, spread = (np.bincount(by_group.indices, by_group.data**power, len(evidence)) for power in (1, 2))
        evidence = np.maximum(evidence, total**2 / (spread + 1e-9))  # a squared z score
    telling = np.flatnonzero(evidence > 2 * np.log(2 + np.count_nonzero(evidence)))
    return telling[np.argsort(-evidence[telling], kind="stable")[:_MOST_TELLING_TERMS]]


def _side_by_side(blocks: list[tuple[sparse.csr_array, tuple]]) -> sparse.csr_array:
    return sparse.hstack([block for block, _ in blocks], format="csr")
