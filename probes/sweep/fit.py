"""Fitting one estimator on training rows, with its settings and its threshold chosen on validation rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...options.probing import ATTENTION, ROLLING_MAX
from ...query.statistics.intervals import Scores
from ..estimators import (
    AttentionProbe,
    LinearProbe,
    LinearRegressionProbe,
    LogisticProbe,
    MeanDifferenceProbe,
    RFMClassifierCV,
    RFMRegressorCV,
    RollingMaxProbe,
    TokenRows,
)
from .metrics import best_threshold

Input = np.ndarray | TokenRows  # of an estimator: (row, feature), or the tokens of each row


def one_a_row(states: Input) -> np.ndarray:
    """(row, feature). The mean of a row's tokens stands for them."""
    return states.means() if isinstance(states, TokenRows) else states


@dataclass(frozen=True)
class Scorer:
    """A fitted estimator. A binary one flags a score above `threshold`."""

    estimator: Any
    threshold: float | None

    def __call__(self, features: Any) -> Scores:
        if not hasattr(self.estimator, "classes_"):
            return Scores.numeric(self.estimator.predict(features))
        values, classes = self.estimator.decision_function(features), self.estimator.classes_
        if self.threshold is not None:
            return Scores.binary(values, self.threshold)
        if values.ndim == 1:  # questions with two options
            values = np.stack([-values, values], axis=1)
        return Scores(values, classes, classes[values.argmax(axis=1)])


@dataclass(frozen=True)
class Calibrated(Scorer):
    on_validation: Scores

    @classmethod
    def of(cls, estimator: Any, validation: Any, labels: np.ndarray) -> Calibrated:
        """With the threshold that suits the validation rows. Only a binary task, whose labels are 0 and 1, has one."""
        if labels.dtype.kind != "i":
            return cls(estimator, None, Scorer(estimator, None)(validation))
        values = estimator.decision_function(validation)
        threshold = best_threshold(labels, values)
        return cls(estimator, threshold, Scores.binary(values, threshold))


@dataclass(frozen=True)
class Method:
    name: str
    recipe: str
    device: str | None

    def fit(self, train: Input, labels: np.ndarray, validation: Input, validation_labels: np.ndarray) -> Calibrated:
        """Labels that are floats are a numeric target."""
        if labels.dtype.kind == "f":
            regressor = {"rfm": RFMRegressorCV, "linear": LinearRegressionProbe}[self.name](self.recipe, self.device)
            regressor.fit(train, labels, validation, validation_labels)
            return Calibrated.of(regressor, validation, validation_labels)
        estimator: Any = {
            "rfm": lambda: RFMClassifierCV(recipe=self.recipe, device=self.device),
            "linear": lambda: LinearProbe(recipe=self.recipe, device=self.device),
            "logistic": lambda: LogisticProbe(device=self.device),
            "mean-difference": MeanDifferenceProbe,
            ATTENTION: lambda: AttentionProbe(device=self.device),
            ROLLING_MAX: lambda: RollingMaxProbe(device=self.device),
        }[self.name]()
        known = np.isin(validation_labels, labels)  # a rare fifth option may be missing from the training rows
        estimator.fit(train, labels, X_val=validation[known], y_val=validation_labels[known])
        return Calibrated.of(estimator, validation, validation_labels)
