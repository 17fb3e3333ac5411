"""What every probe does once it is fitted."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from .inputs import read_states

# Probes regress on labels of 0 and 1, and scikit-learn puts the boundary at a score of 0.
BOUNDARY = 0.5


class Probe(ClassifierMixin, BaseEstimator, ABC):
    """A one-vs-rest classifier. What it learns is kept in numpy, so its pickle loads without a GPU."""

    classes_: np.ndarray

    @abstractmethod
    def _scores(self, states: np.ndarray) -> np.ndarray:
        """(rows, columns), with the columns of `Rows.targets`."""

    def decision_function(self, X: Any) -> np.ndarray:
        """(rows,) for two classes, where positive means `classes_[1]`; otherwise (rows, classes)."""
        check_is_fitted(self, "classes_")
        scores = self._scores(read_states(self, X))
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)]
