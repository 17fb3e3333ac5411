"""Probes on the residual stream: the estimators, and the study that fits them on a lake."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
