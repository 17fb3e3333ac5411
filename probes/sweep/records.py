"""The rows that a probe, its results and its scores add to the catalog."""

import json

import numpy as np
import pandas as pd

from ...lake.points import Point
from ...query.statistics.intervals import Scores
from .evaluate import Row
from .fit import Calibrated
from .identity import PlannedProbe, PlannedTest
from .metrics import validation_figures


def probe_row(probe: PlannedProbe) -> Row:
    population, place, splits = probe.cell.extract.population, probe.cell.extract.place, probe.rows.splits
    task = population.task
    return {
        "probe_id": probe.probe_id,
        "cell": probe.cell_id,
        "run": population.run,
        "task": task.name,
        "target": task.target,
        "rows_version": probe.rows_version,
        "hint_type": population.hint_type,
        "selection": population.where,
        "balanced": population.balance,
        "with_mentions": population.include_mentions,
        **place.columns(),
        "layers": place.layers,
        "points": [Point(label).name for label in place.points],
        "combine": place.combine,
        "method": probe.cell.method,
        "recipe": probe.cell.recipe,
        "folds": population.folds,
        "classes": [task.negative_class, task.positive] if task.binary else None,
        "n_train": len(splits["train"]),
        "n_train_forced": int(splits["train"]["forced"].sum()),
        "n_validation": len(splits["validation"]),
        "lost": json.dumps(probe.rows.lost),
    }


def validation_columns(scorer: Calibrated, labels: np.ndarray) -> Row:
    return {
        "settings": json.dumps(scorer.estimator.best_params_),
        "threshold": scorer.threshold,
        **{f"validation_{name}": figure for name, figure in validation_figures(labels, scorer.on_validation).items()},
    }


def result_row(probe: PlannedProbe, test: PlannedTest) -> Row:
    """All that is known of a result before it is scored."""
    population, place, table = test.extract.population, test.extract.place.columns(), test.rows.splits["test"]
    row = {
        "result_id": test.result_id,
        "probe_id": probe.probe_id,
        "transfer": test.transfer,
        "test_run": population.run,
        "rows_version": test.rows_version,
        "test_hint_type": population.hint_type,
        "test_selection": population.where,
        "test_position": place["position"],
        "test_anchor": place["anchor"],
        "layer_choices": test.layer_choices,
        "fold_layers": test.fold_layers,
        "fold_heads": test.fold_heads,
        "metric": population.task.metric,
        "n_test": len(table),
        "n_questions": table["question_id"].nunique(),
        "n_groups": table["group_id"].nunique(),
        "n_forced": int(table["forced"].sum()),
        "class_counts": json.dumps(test.rows.counts),
        "lost": json.dumps(test.rows.lost),
    }
    if population.task.binary:
        row["n_positive"], row["n_negative"] = test.rows.counts["test"].values()
    return row


def score_rows(probe: PlannedProbe, table: pd.DataFrame, scores: Scores) -> pd.DataFrame:
    """A reply's score is that of the class that it is given, if there are several, or the predicted number."""
    task, values, predictions = probe.rows.task, scores.values.max(axis=1), scores.predictions
    if task.binary:
        predictions = np.where(predictions, task.positive, task.negative_class)
    scored = table.filter(["response_id", "split", "fold"]).assign(probe_id=probe.probe_id, score=values)
    if not task.numeric:
        scored["prediction"] = predictions
    return scored
