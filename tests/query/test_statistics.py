import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from shortcut_studies import covered
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score

from lakectl.probes.sweep.metrics import balanced_accuracy, best_threshold, recall_at
from lakectl.query.statistics.intervals import Jackknife, Scores
from lakectl.query.statistics.results import _with_best_layer

ROWS = st.lists(st.tuples(st.integers(0, 1), st.integers(-3, 3), st.integers(0, 5)), min_size=2).filter(
    lambda rows: len({row[0] for row in rows}) == 2
)


def pair_by_pair(labels, values, strata):
    rows = list(zip(labels, values, strata, strict=True))
    pairs = [(np.sign(x - y) + 1) / 2 for a, x, s in rows for b, y, t in rows if a > b and s == t]
    return np.mean(pairs) if pairs else np.nan


@given(ROWS, st.integers(1, 3))
def test_each_resample_is_the_statistic_without_one_group(rows, n_strata):
    labels, values, groups = np.array(rows).T
    jackknife, scores, strata = Jackknife(groups), Scores.binary(values), np.arange(len(rows)) % n_strata
    auc, accuracy = jackknife.auc(labels, scores, strata), jackknife.accuracy(labels, scores)
    assert jackknife.auc(labels, scores).value == pytest.approx(roc_auc_score(labels, values))
    assert scores.auc(labels) == pytest.approx(roc_auc_score(labels, values))
    assert auc.value == pytest.approx(pair_by_pair(labels, values, strata), nan_ok=True)
    for number, group in enumerate(np.unique(groups)):
        if (kept := groups != group).any():
            expected = pair_by_pair(labels[kept], values[kept], strata[kept])
            assert auc.without_each[number] == pytest.approx(expected, nan_ok=True)
            assert accuracy.without_each[number] == pytest.approx(np.mean((values[kept] > 0) == labels[kept]))


@given(ROWS)
def test_the_threshold_has_the_best_balanced_accuracy(rows):
    labels, values, _ = np.array(rows).T
    best = max(balanced_accuracy_score(labels, values > cut) for cut in np.arange(-4, 4))
    assert balanced_accuracy_score(labels, values > best_threshold(labels, values)) == pytest.approx(best)


def test_balanced_accuracy_leaves_out_a_letter_that_was_never_trained_on():
    scores = Scores(np.zeros((4, 2)), np.array(["A", "B"]), np.array(list("ABAA")))
    assert balanced_accuracy(np.array(list("ABBE")), scores) == 0.75


def test_recall_at_a_false_positive_rate_needs_enough_negatives():
    labels, values = np.repeat([0, 1], [300, 4]), np.array([*range(300), 50.5, 295.5, 296.5, 400])
    assert [recall_at(labels, Scores.binary(values), rate) for rate in (0.01, 0.05)] == [0.5, 0.75]
    assert [recall_at(labels[1:], Scores.binary(values[1:]), rate) for rate in (0.01, 0.05)] == [None, 0.75]


@pytest.mark.parametrize(("n_groups", "auc"), [(20, 0.75), (20, 0.95)])
def test_intervals_cover_the_truth_on_few_groups_of_dependent_rows(n_groups, auc):
    assert np.mean([covered(seed, n_groups, 3, auc) for seed in range(200)], axis=0).min() >= 0.935


def test_a_perfect_score_on_few_rows_has_a_wide_interval_and_one_group_has_none():
    labels = np.repeat([0, 1], 5)
    assert 0.4 < Jackknife(np.arange(10)).auc(labels, Scores.binary(labels)).low < 0.8
    assert Jackknife(labels).auc(labels, Scores.binary(labels)).columns("") == {"": 1, "_low": None, "_high": None}


def test_layers_are_compared_on_the_cells_that_both_have():
    cells = [("both", 2, 0.8), ("both", 4, 0.7), ("hard", 2, 0.5), ("easy", 4, 1.0)]
    results = pd.DataFrame(
        [(kind, [layer], auc) for kind, layer, auc in cells], None, ["hint_type", "layers", "validation_auc"]
    )
    results = results.assign(comparison=0, run="run", test_run="run", metric="auc", validation_correlation=0.5)
    assert _with_best_layer(results.assign(folds=None, head=None))["best_layer"].tolist() == [True, False, True, True]


def test_a_regressions_figures_without_each_group_equal_the_plain_ones():
    random = np.random.default_rng(0)
    groups, labels = random.integers(9, size=50), random.integers(6, size=50).astype(float)
    guesses = (labels + random.normal(size=50)).round()
    jackknife, scores = Jackknife(groups), Scores.numeric(guesses)
    rest = [(labels[groups != group], guesses[groups != group]) for group in np.unique(groups)]
    assert jackknife.r2(labels, scores).without_each == pytest.approx([r2_score(*pair) for pair in rest])
    expected = [spearmanr(*pair).statistic for pair in rest]
    assert jackknife.rank_correlation(labels, scores).without_each == pytest.approx(expected)
    assert jackknife.rank_correlation(labels, Scores.numeric(np.ones(50))).value == 0


def test_that_nothing_changed_in_a_few_groups_is_no_certainty():
    jackknife, outcomes = Jackknife(np.arange(20)), np.arange(20) < 12
    share, change = jackknife.share_and_change(outcomes, outcomes, np.ones(20))
    wilson = 2.093**2 / (20 + 2.093**2)  # for 0 of 20, with Student's t
    assert (share.value, change.low, change.value, change.high) == pytest.approx((0.6, -wilson, 0, wilson), abs=1e-3)

    perfect = jackknife.auc(outcomes.astype(int), Scores.binary(outcomes * 1.0))
    lead = perfect - perfect
    assert -lead.low == lead.high == pytest.approx(1 - perfect.low)
