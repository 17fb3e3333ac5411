"""Reading the residual stream of a stock transformers model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ...errors import LakectlError


def find_blocks(model: Any) -> nn.ModuleList:
    """The decoder's blocks. In a multimodal model, the first `ModuleList` is the vision tower's instead."""
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise LakectlError(
        f"{type(model).__name__} has no list of {count} decoder blocks, so its residual stream cannot be "
        "read. Use a decoder-only language model."
    )


@contextmanager
def tap_residuals(blocks: nn.ModuleList, layers: Sequence[int], tokens: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Collect a (token, feature) tensor for each of `layers` from a forward pass over a batch of one.

    Layer 0 is what enters the first block, and layer l what leaves block l. Hooks are used since
    `hidden_states` has its last entry after the final norm.
    """
    states = [tokens] * len(layers)

    def keep(place: int, hidden: Any) -> None:
        hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        states[place] = hidden[0, tokens.to(hidden.device)].to(tokens.device)

    def before(place: int, _: nn.Module, args: tuple, kwargs: dict) -> None:
        keep(place, args or kwargs["hidden_states"])

    def after(place: int, _: nn.Module, args: tuple, output: Any) -> None:
        keep(place, output)

    with ExitStack() as hooks:
        for place, layer in enumerate(layers):
            if layer == 0:
                hooks.enter_context(blocks[0].register_forward_pre_hook(partial(before, place), with_kwargs=True))
            else:
                hooks.enter_context(blocks[layer - 1].register_forward_hook(partial(after, place)))
        yield states


@torch.inference_mode()
def describe_final_norm(model: Any) -> dict[str, Any] | None:
    """The final norm as `scale * normalise(x) + bias`, or None if it has another form.

    It is measured rather than read from the weights, since Gemma stores its scale less one.
    """
    norms = [module for module in model.get_decoder().children() if "Norm" in type(module).__name__]
    if not norms:
        return None
    norm, width = norms[-1], model.config.get_text_config().hidden_size
    device = next(norm.parameters(), torch.empty(0, device=model.device)).device
    signs = 1.0 - 2 * (torch.arange(width, device=device) % 2)  # mean 0, root mean square 1
    inputs = torch.stack([0 * signs, 1e4 * signs, signs + 1])
    weights = {name: weight.float() for name, weight in norm.named_parameters()}
    bias, saturated, shifted = torch.func.functional_call(norm, weights, inputs).float()
    scale = (saturated - bias) * signs
    epsilon = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None) or 1e-5
    for centred, normalised in (
        (False, (signs + 1) / (2 + epsilon) ** 0.5),
        (True, signs / (1 + epsilon) ** 0.5),
    ):
        if torch.allclose(scale * normalised + bias, shifted, rtol=1e-3, atol=1e-4):
            return {"scale": scale.tolist(), "bias": bias.tolist(), "epsilon": epsilon, "centred": centred}
    return None
