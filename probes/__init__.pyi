from .estimators import FitError as FitError
from .estimators import LinearProbe as LinearProbe
from .estimators import MeanDifferenceProbe as MeanDifferenceProbe
from .estimators import RFMClassifier as RFMClassifier
from .estimators import RFMClassifierCV as RFMClassifierCV
from .options import SweepOptions as SweepOptions
from .stored import StoredProbe as StoredProbe
