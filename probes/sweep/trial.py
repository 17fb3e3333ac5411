"""What a probe and its controls say of one test set, and how the folds of a cross-validation are joined into one."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ...lake.catalog.task_names import SHUFFLED
from ...lake.points import PointLabel
from ...query.statistics.intervals import Scores
from .controls import ProbeControls, ReadFeatures
from .evaluate import Estimates, Row, evaluate
from .fit import Calibrated, Method, Scorer, one_a_row
from .leaks import shuffled_auc
from .metrics import validation_figures
from .rows import TaskRows
from .shared_controls import SharedControls


@dataclass(frozen=True)
class Trial:
    fitted_on: TaskRows
    test: pd.DataFrame
    scores: Scores
    controls: dict[str, Scores]
    control_errors: dict[str, str]
    shuffled_auc: float
    columns: Row = field(default_factory=dict)  # further ones of the result
    known: dict[str, Estimates] = field(default_factory=dict)  # of the controls that other trials share

    @classmethod
    def run(
        cls,
        scorer: Scorer,
        controls: ProbeControls,
        test: TaskRows,
        points: tuple[PointLabel, ...],
        read: ReadFeatures,
    ) -> Trial:
        """`read` gives the features of the test rows, at `points`."""
        train, table = controls.rows.splits["train"], test.splits["test"]
        features = read(table.index)
        shuffled = shuffled_auc(train, one_a_row(controls.read(train.index)), table, one_a_row(features))
        guesses, known = controls.scores(test, points, read), controls.shared_estimates(test, points)
        return cls(controls.rows, table, scorer(features), guesses, controls.errors, shuffled, known=known)

    def judged(self) -> tuple[Row, list[Row]]:
        """The columns of the result, and a row for each control."""
        figures, compared = evaluate(self.fitted_on, self.test, self.scores, self.controls, self.known)
        figures["shuffled_auc"] = None if np.isnan(self.shuffled_auc) else self.shuffled_auc
        compared.append({"control": SHUFFLED, "auc": figures["shuffled_auc"]})
        compared += [{"control": name, "error": error} for name, error in self.control_errors.items()]
        return figures | self.columns, compared


def fit_scorer(method: Method, rows: TaskRows, read: ReadFeatures) -> Calibrated:
    train, validation = rows.splits["train"], rows.splits["validation"]
    return method.fit(
        read(train.index), train["label"].to_numpy(), read(validation.index), validation["label"].to_numpy()
    )


def cross_validate(
    rows: TaskRows,
    method: Method,
    shared: SharedControls,
    points: tuple[PointLabel, ...],
    reads: Iterable[ReadFeatures],
) -> Trial:
    """Each fold is scored by a probe and controls that were fitted and tuned without it. `reads` has one for each."""
    trials, merits = [], []
    for fold, read in zip(rows.folds, reads, strict=True):
        scorer, validation = fit_scorer(method, fold, read), fold.splits["validation"]
        figures = validation_figures(validation["label"].to_numpy(), scorer.on_validation)
        merits.append([figures[rows.task.metric], figures["correlation"]])
        trials.append(Trial.run(scorer, ProbeControls(shared, fold, read, method), fold, points, read))
    # A control is missing from a fold in whose training rows its input never varies.
    in_every_fold = [name for name in trials[0].controls if all(name in trial.controls for trial in trials)]
    shuffled = [trial.shuffled_auc for trial in trials if not np.isnan(trial.shuffled_auc)]
    return Trial(
        rows.folds[0],
        pd.concat([trial.test for trial in trials]),
        _joined([trial.scores for trial in trials]),
        {name: _joined([trial.controls[name] for trial in trials]) for name in in_every_fold},
        {name: error for trial in trials for name, error in trial.control_errors.items()},
        float(np.mean(shuffled)) if shuffled else np.nan,
        {"fold_validation": json.dumps(merits)},
    )


def _joined(parts: Sequence[Scores]) -> Scores:
    """A rare class that one fold's probe never met gets that probe's lowest score in all of the fold's rows."""
    classes, values = np.unique(np.concatenate([part.classes for part in parts])), []
    for part in parts:
        if len(part.classes) == len(classes):
            values.append(part.values)
        else:
            values.append(np.full((len(part.values), len(classes)), part.values.min()))
            values[-1][:, np.searchsorted(classes, part.classes)] = part.values
    return Scores(np.vstack(values), classes, np.concatenate([part.predictions for part in parts]))
