"""Probes for residual-stream states, as scikit-learn estimators that know nothing of lakes."""

from .errors import FitError
from .linear import LinearProbe, MeanDifferenceProbe
from .rfm import RFMClassifier, RFMClassifierCV
from .storage import export_probe, import_probe

__all__ = [
    "FitError",
    "LinearProbe",
    "MeanDifferenceProbe",
    "RFMClassifier",
    "RFMClassifierCV",
    "export_probe",
    "import_probe",
]
