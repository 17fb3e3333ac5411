"""AUCs, shares and the figures of a regression, with 95% intervals.

The rows of one group are dependent, so whole groups are resampled.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from ...runtime.auc import mean_auc

# In cross-validation each row also trains the probes that score the other folds. Where there is little to learn,
# that doubles the variance that the test rows alone show. `benchmarks/verdicts.py` checks the coverage.
_CROSS_VALIDATION_VARIANCE = 2
# Ranks must be taken again for each part that is left out, so many groups are dealt into this many parts.
_MOST_RANKED_PARTS = 100


@dataclass(frozen=True)
class Scores:
    """What a probe or a control says of some rows."""

    values: np.ndarray  # (row, class)
    classes: np.ndarray  # a binary task has the one class 1, and a numeric target has none
    predictions: np.ndarray

    @classmethod
    def binary(cls, values: np.ndarray, threshold: float = 0) -> Scores:
        return cls(values[:, None], np.array([1]), (values.astype(float) > threshold).astype(int))

    @classmethod
    def numeric(cls, values: np.ndarray) -> Scores:
        return cls(values[:, None], np.array([]), values)

    def __getitem__(self, rows: np.ndarray) -> Scores:
        return Scores(self.values[rows], self.classes, self.predictions[rows])

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """(row, class): whether each row is of each class that is scored."""
        return labels[:, None] == self.classes

    def auc(self, labels: np.ndarray) -> float | None:
        auc = mean_auc(self.targets(labels), self.values)
        return None if np.isnan(auc) else auc


@dataclass(frozen=True)
class Estimate:
    """A statistic and its interval, each NaN where the rows do not give one."""

    value: float
    low: float
    high: float
    without_each: np.ndarray  # the statistic with each group left out in turn

    def __sub__(self, other: Estimate) -> Estimate:
        """The paired difference of two estimates of one `Jackknife`. Its ends combine theirs, by their correlation."""
        difference, without_each = self.value - other.value, self.without_each - other.without_each
        if np.isnan([self.low, other.low]).any():
            return Estimate(difference, np.nan, np.nan, without_each)
        both_vary = np.ptp(self.without_each) > 0 and np.ptp(other.without_each) > 0
        if both_vary and not without_each.any():  # the two agree in every group
            return Estimate(difference, difference, difference, without_each)
        correlation = np.corrcoef(self.without_each, other.without_each)[0, 1] if both_vary else 0

        def reach(own: float, others: float) -> float:
            return np.sqrt(max(own**2 + others**2 - 2 * correlation * own * others, 0))

        low = difference - reach(self.value - self.low, other.high - other.value)
        high = difference + reach(self.high - self.value, other.value - other.low)
        return Estimate(difference, low, high, without_each)

    def columns(self, name: str) -> dict[str, float | None]:
        figures = {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}
        return {column: None if np.isnan(figure) else float(figure) for column, figure in figures.items()}


class Jackknife:
    """Leaves out each group in turn to find a statistic's variance. `groups` has an id for each row.

    For cross-validated scores, `folds` numbers each row's fold from 0. The folds' probes score on different scales,
    so rows are then ranked only against those of their own fold.
    """

    def __init__(self, groups: np.ndarray | pd.Series, folds: np.ndarray | None = None) -> None:
        # `np.unique` would sort every row's text, where this sorts only the distinct ones.
        self._group_of_row, distinct = pd.factorize(groups, sort=True, use_na_sentinel=False)
        self._n_groups = len(distinct)
        self._folds = np.zeros(len(groups), int) if folds is None else folds
        self._widening = 1 if folds is None else _CROSS_VALIDATION_VARIANCE

    def accuracy(self, labels: np.ndarray, scores: Scores) -> Estimate:
        return self.share(scores.predictions == labels, np.ones(len(labels)))

    def share(self, parts: np.ndarray, wholes: np.ndarray) -> Estimate:
        """The sum of the rows' parts over the sum of their wholes."""
        part, whole = self._by_group(parts), self._by_group(wholes)
        n_groups = _effective_number(whole)
        shares = _ratio(_with_and_without(part), _with_and_without(whole))
        return _estimate(shares, n_groups, n_groups, whole.sum(), self._widening)

    def share_and_change(self, after: np.ndarray, before: np.ndarray, wholes: np.ndarray) -> tuple[Estimate, Estimate]:
        """That no group here has changed leaves room for as many others as a share of 0 does."""
        share = self.share(after, wholes)
        change = share - self.share(before, wholes)
        if change.low == change.high:
            unseen = self.share(np.zeros(len(wholes)), wholes).high
            change = replace(change, low=change.value - unseen, high=change.value + unseen)
        return share, change

    def mean(self, values: np.ndarray) -> Estimate:
        sizes = self._by_group(np.ones(len(values)))
        means = _ratio(_with_and_without(self._by_group(values)), _with_and_without(sizes))
        return self._on_scale(means, np.positive, np.positive)

    def r2(self, labels: np.ndarray, scores: Scores) -> Estimate:
        """One less the squared error, as a share of the labels' squared distance from their own mean."""
        centred = labels - labels.mean()
        errors, squares, sums, sizes = (
            _with_and_without(self._by_group(values))
            for values in ((scores.predictions - labels) ** 2, centred**2, centred, np.ones(len(labels)))
        )
        spread = squares - _ratio(sums**2, sizes)
        unexplained = _ratio(errors, np.where(spread > 1e-12 * squares[0], spread, 0))
        return self._on_scale(1 - unexplained, lambda r2: -np.log((1 - r2).clip(1e-12)), lambda z: 1 - np.exp(-z))

    def rank_correlation(self, labels: np.ndarray, scores: Scores) -> Estimate:
        """Spearman's. Scores that are all the same have a correlation of 0."""
        n_parts = min(self._n_groups, _MOST_RANKED_PARTS)
        kept = self._group_of_row % n_parts != np.arange(-1, n_parts)[:, None]  # (all rows, then less each part; row)
        sums = np.zeros((3, n_parts + 1))
        for fold in np.unique(self._folds):
            members = self._folds == fold
            truth, guess = (_centred_ranks(side[members], kept[:, members]) for side in (labels, scores.predictions))
            sums += [(one * other).sum(axis=1) for one, other in ((truth, guess), (truth, truth), (guess, guess))]
        correlations = _ratio(sums[0], np.sqrt(sums[1] * np.where(sums[2] > 0, sums[2], 1)))
        return self._on_scale(correlations, lambda rho: np.arctanh(rho.clip(-1 + 1e-9, 1 - 1e-9)), np.tanh)

    def auc(self, labels: np.ndarray, scores: Scores, strata: np.ndarray | None = None) -> Estimate:
        """With several classes, the mean of each against the rest.

        `strata` numbers the rows from 0, and then only pairs with the same number count.
        """
        strata = self._folds if strata is None else strata * (self._folds.max(initial=0) + 1) + self._folds
        aucs, fewest_trials, most_trials = [], 0.0, 0.0
        group_pairs = np.zeros((2, self._n_groups))  # the pairs of each group's positives, and of its negatives
        for positive, values in zip(scores.targets(labels).T, scores.values.T, strict=True):
            ranks = np.unique(values, return_inverse=True)[1]
            wins, pairs = _wins(positive, ranks, strata)
            if not pairs.any():
                continue
            # A pair inside one group is counted at both of its rows, and must be taken away only once.
            inner_wins, inner_pairs = _wins(positive, ranks, strata * self._n_groups + self._group_of_row)
            counts = [
                np.append(0, self._by_group(inner * positive - every)) + every[positive].sum()
                for every, inner in ((wins, inner_wins), (pairs, inner_pairs))
            ]
            aucs.append(_ratio(*counts))
            sides = [pairs * positive, pairs * ~positive]
            group_pairs += [self._by_group(side) for side in sides]
            most_trials += _auc_trials(*map(_effective_number, sides))
            fewest_trials += _auc_trials(*(_effective_number(self._by_group(side)) for side in sides))
        every_class = np.reshape(aucs, (len(aucs), self._n_groups + 1))
        means = _ratio(np.nansum(every_class, axis=0), (~np.isnan(every_class)).sum(axis=0))
        return _estimate(means, min(map(_effective_number, group_pairs)), fewest_trials, most_trials, self._widening)

    def _on_scale(self, figures: np.ndarray, forth: Callable, back: Callable) -> Estimate:
        """Student's interval on a scale where the statistic is nearly normal. `figures` are as for `_estimate`."""
        value, without_each, scaled = float(figures[0]), figures[1:], forth(figures)
        if np.isnan(figures).any():
            return Estimate(value, np.nan, np.nan, without_each)
        n_parts = min(len(without_each), _effective_number(self._by_group(np.ones(len(self._folds)))))
        variance = self._widening * (len(without_each) - 1) * scaled[1:].var()
        reach = stdtrit(max(n_parts - 1, 1), 0.975) * np.sqrt(variance)
        return Estimate(value, min(back(scaled[0] - reach), value), max(back(scaled[0] + reach), value), without_each)

    def _by_group(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._group_of_row, np.asarray(values, float), self._n_groups)


def _estimate(
    figures: np.ndarray, n_groups: float, fewest_trials: float, most_trials: float, widening: float
) -> Estimate:
    """Wilson's interval, for as many independent trials as would give the jackknife's variance.

    `figures` is the statistic on all rows, then without each group. With few groups the variance is itself
    uncertain, so Student's t takes the place of the normal. A statistic of 0 or 1 shows no variance, and is
    given `fewest_trials`. One close to them shows too little, and is never given more than `most_trials`.
    `widening` multiplies the variance.
    """
    value, without_each = float(figures[0]), figures[1:]
    if np.isnan(figures).any():  # it rests on one group, or on none
        return Estimate(value, np.nan, np.nan, without_each)
    variance = (len(without_each) - 1) * without_each.var()
    if value in (0, 1):
        trials = fewest_trials
    elif variance > 1e-20:
        trials = min(value * (1 - value) / variance, most_trials)
    else:
        return Estimate(value, value, value, without_each)
    pull = stdtrit(max(n_groups - 1, 1), 0.975) ** 2 * widening / trials
    centre, reach = value + pull / 2, np.sqrt(pull * value * (1 - value) + pull**2 / 4)
    low, high = (centre - reach) / (1 + pull), (centre + reach) / (1 + pull)
    return Estimate(value, np.clip(low, 0, value), np.clip(high, value, 1), without_each)


def _wins(positive: np.ndarray, ranks: np.ndarray, strata: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, how many of its pairs within its stratum are in the right order, and how many it has."""
    # Each stratum has its own stretch of one scale, on which tied rows share a step.
    steps, step = np.unique(strata * len(ranks) + ranks, return_inverse=True)
    stratum = (np.diff(steps // max(len(ranks), 1), prepend=0) > 0).cumsum()[step]

    def below_and_all(rivals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        on_step, in_stratum = np.bincount(step, rivals), np.bincount(stratum, rivals)
        below = (on_step.cumsum() - on_step / 2)[step] - (in_stratum.cumsum() - in_stratum)[stratum]
        return below, in_stratum[stratum]

    (negatives_below, negatives), (positives_below, positives) = below_and_all(~positive), below_and_all(positive)
    return np.where(positive, negatives_below, positives - positives_below), np.where(positive, negatives, positives)


def _centred_ranks(values: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """(subset, row): each kept row's rank among the kept rows, from -0.5 to 0.5. A row that is not kept has 0."""
    order = np.argsort(values)
    below = np.pad(kept[:, order].cumsum(axis=1), ((0, 0), (1, 0)))
    ranks = sum(below[:, np.searchsorted(values[order], values, side)] for side in ("left", "right")) / 2
    return kept * (ranks / below[:, -1:].clip(1) - 0.5)


def _auc_trials(positives: float, negatives: float) -> float:
    """An AUC near 1 on that many independent rows varies like a share of this many trials."""
    return 4 * positives * negatives / (positives + negatives)


def _effective_number(weights: np.ndarray) -> float:
    """How many equal weights would be as evenly spread as these."""
    return float(weights.sum() ** 2 / np.square(weights).sum()) if weights.any() else 0


def _with_and_without(by_group: np.ndarray) -> np.ndarray:
    return by_group.sum() - np.append(0, by_group)


def _ratio(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    return np.divide(parts, wholes, out=np.full(len(parts), np.nan), where=wholes > 0)
