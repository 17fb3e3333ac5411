"""Deciding whether the fast path gives a model's exact results, by its config and by trying it."""

from typing import Any

import torch

from .attention import IMPLEMENTATION, Span, UnsupportedModelError
from .cache import KVCache
from .plain import plain_forward
from .residuals import find_blocks
from .runner import Runner

_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # of the state's norm


def switch_to_fast_path(model: Any, longest: int) -> KVCache:
    """Install our attention and return a small cache in the model's shapes, or leave the model as it was."""
    config = model.config.get_text_config()
    _check_config(model, config, longest)
    stock = model.config._attn_implementation
    # An early layer, since bfloat16's rounding grows with depth and would be taken for a fault.
    layers = [min(4, len(find_blocks(model)))]
    texts = [[(start + 7 * step) % config.vocab_size for step in range(8)] for start in (300, 1000)]
    expected = torch.cat([plain_forward(model, layers, text, [1, 7])[1] for text in texts], 1).float()
    model.set_attn_implementation(IMPLEMENTATION)
    try:
        runner = Runner(model, layers, KVCache(n_pages=2, page_size=8))
        with torch.inference_mode():
            first = runner.run([Span([page], range(7), text[:7], [1]) for page, text in enumerate(texts)])
            second = runner.run([Span([page], [7], text[7:], [0]) for page, text in enumerate(texts)])
        pairs = zip(first.states, second.states, strict=True)
        found = torch.cat([state for pair in pairs for state in pair], 1).float()
        if first.windows != _windows(config):
            raise UnsupportedModelError("its layers do not all attend as its config says")
        if ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).mean() > _TOLERANCE[model.dtype]:
            raise UnsupportedModelError("its states on a trial batch differ from the stock model's")
    except Exception as error:  # whatever an unknown architecture raises, the stock one still works
        model.set_attn_implementation(stock)
        raise UnsupportedModelError(str(error)) from error
    return runner.cache


def _check_config(model: Any, config: Any, longest: int) -> None:
    """Refuse what a short trial would not reveal."""
    if not model.is_backend_compatible():
        raise UnsupportedModelError("it does not use the standard attention interface")
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise UnsupportedModelError(f"it has layers of type {', '.join(sorted(others))}")
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and longest > rope["original_max_position_embeddings"]:
        raise UnsupportedModelError("its rotary embedding changes with the longest sequence in a batch")


def _windows(config: Any) -> list[int | None]:
    """Some models apply their window through the mask alone, which our attention is not given."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]
