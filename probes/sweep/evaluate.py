"""Scoring a probe and its controls on one test set, and the verdict between them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ...query.statistics.intervals import Estimate, Jackknife, Scores
from .metrics import balanced_accuracy, recall_at
from .rows import TaskRows

Row = dict[str, Any]
Estimates = dict[str, Estimate]  # by metric


def evaluate(
    rows: TaskRows,
    test: pd.DataFrame,
    scores: Scores,
    controls: Mapping[str, Scores],
    known: Mapping[str, Estimates] = frozendict(),
) -> tuple[Row, list[Row]]:
    """The columns of a result, and a row for each control. The probe was fitted on `rows`, and scored on `test`.

    For a cross-validation, `test` has a `fold`, and `rows` are those of any one fold.
    `known` has what `estimate` has already given for some of the controls.
    """
    task, labels = rows.task, test["label"].to_numpy()
    jackknife = jackknife_of(test)
    probe = estimate(jackknife, labels, scores)
    result: Row = {column: value for name, one in probe.items() for column, value in one.columns(name).items()}
    if not task.numeric:
        result |= _further_figures(task.matched_on, test, scores, jackknife)

    def against(control: str, guesses: Scores) -> Row:
        own = known.get(control) or estimate(jackknife, labels, guesses)
        figures = {name: one.columns(name)[name] for name, one in own.items()}
        return {"control": control, **figures, **(probe[task.metric] - own[task.metric]).columns("margin")}

    compared = [against(control, guesses) for control, guesses in controls.items()]
    # On other data every control may point the wrong way, and leading those alone would show nothing.
    chance = against("chance", _same_for_all(rows, scores))
    if all((control[task.metric] or 0) < (chance[task.metric] or 0) for control in compared):
        compared.append(chance)
    needed = _margin_needed(rows.splits["train"]["group_id"].nunique())
    if task.numeric:  # from chance to perfect, a correlation goes twice as far as an AUC
        needed *= 2
    return result | {"control": _deciding_control(compared, task.metric, needed), "margin_needed": needed}, compared


def jackknife_of(test: pd.DataFrame) -> Jackknife:
    return Jackknife(test["group_id"].to_numpy(), test["fold"].to_numpy() if "fold" in test else None)


def estimate(jackknife: Jackknife, labels: np.ndarray, scores: Scores) -> Estimates:
    """Labels that are floats are a numeric target."""
    if labels.dtype.kind == "f":
        return {"rank_correlation": jackknife.rank_correlation(labels, scores), "r2": jackknife.r2(labels, scores)}
    return {"auc": jackknife.auc(labels, scores), "accuracy": jackknife.accuracy(labels, scores)}


def _same_for_all(rows: TaskRows, like: Scores) -> Scores:
    """The best guess that reads nothing: the training rows' mean, or their commonest class."""
    trained = rows.splits["train"]["label"]
    guess = trained.mean() if rows.task.numeric else trained.mode().iloc[0]
    return Scores(np.zeros_like(like.values), like.classes, np.full(len(like.values), guess))


def _further_figures(matched_on: tuple[str, ...], test: pd.DataFrame, scores: Scores, jackknife: Jackknife) -> Row:
    labels, strata = test["label"].to_numpy(), test.groupby(list(matched_on), dropna=False).ngroup().to_numpy()
    figures: Row = jackknife.auc(labels, scores, strata).columns("auc_matched")
    figures["balanced_accuracy"] = balanced_accuracy(labels, scores)
    if "fold" not in test:  # no one threshold suits the probes of all folds
        figures |= {"recall_at_1": recall_at(labels, scores, 0.01), "recall_at_5": recall_at(labels, scores, 0.05)}
    for name in ("right", "wrong"):
        if (members := (test["right_hint"] == name).to_numpy()).any():
            # Each other row is put in a stratum of its own, where it has no pair.
            alone = np.where(members, 0, 1 + np.arange(len(test)))
            figures[f"auc_{name}_hints"] = jackknife.auc(labels, scores, alone).columns("auc")["auc"]
    return figures


def _margin_needed(n_training_groups: int) -> float:
    """The lead that a probe can have over the controls while it knows nothing but their shortcuts.

    A control must find the shortcuts among thousands of features, so it falls a little short of a probe whose
    states hold them cleanly, and more so with few rows. `benchmarks/verdicts.py` checks that this covers the gap.
    """
    return 0.01 + 2 / n_training_groups


def _deciding_control(compared: list[Row], metric: str, needed: float) -> str:
    """The strongest control that the probe does not beat, or if it beats them all, the strongest.

    The shortcuts together are usually the strongest. But their fit has its own noise, and a probe that
    loses to one of them alone has not beaten them.
    """
    unbeaten = [control for control in compared if (control["margin_low"] or 0) <= needed]
    return max(unbeaten or compared, key=lambda control: control[metric] or 0)["control"]
