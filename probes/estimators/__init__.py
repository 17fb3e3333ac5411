"""Probes for residual-stream states, as scikit-learn estimators that know nothing of lakes."""

from .errors import FitError
from .linear import LinearProbe
from .rfm import RFMClassifier, RFMClassifierCV

__all__ = ["FitError", "LinearProbe", "RFMClassifier", "RFMClassifierCV"]
