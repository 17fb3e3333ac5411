"""lakectl: an activation data lake for probing language models."""

import lazy_loader

# Lazy, so that the engine and the estimators import without the lake's libraries.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
