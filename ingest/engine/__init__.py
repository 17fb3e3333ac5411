"""Generation with states. It needs torch and transformers, and knows nothing of lakes or questions."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

from .attention import UnsupportedModelError
from .cache import KVCache
from .devices import cache_budget, pack_weights
from .exactness import switch_to_fast_path
from .plain import PlainEngine
from .request import Engine, Readout, Reply, Request
from .runner import Runner
from .scheduler import Scheduler

__all__ = ["Engine", "Readout", "Reply", "Request", "start_engine"]

logger = logging.getLogger(__name__)

_PAGE_SIZE = 64
# The most sequences at once, and the most prompt tokens in a step. Those for GPUs are not measured.
_LIMITS = {"cpu": (256, 1024), "mps": (256, 2048), "cuda": (512, 4096)}


def start_engine(model: Any, layers: Sequence[int], stop_tokens: Collection[int], longest: int) -> Engine:
    """Take over `model`, for sequences of up to about `longest` tokens. It is not a stock model afterwards."""
    try:
        trial = switch_to_fast_path(model, longest)
    except UnsupportedModelError as reason:
        logger.warning("%s takes the general path, which is exact but much slower: %s.", type(model).__name__, reason)
        return PlainEngine(model, layers, stop_tokens)
    n_slots, step_tokens = _LIMITS[model.device.type]
    pack_weights(model, n_slots)
    n_pages = min(cache_budget(model.device) // trial.token_bytes, n_slots * (longest + 2 * _PAGE_SIZE)) // _PAGE_SIZE
    cache = KVCache(n_pages, _PAGE_SIZE, like=trial)
    cache.check_room(longest)
    return Scheduler(Runner(model, layers, cache), stop_tokens, n_slots, step_tokens)
