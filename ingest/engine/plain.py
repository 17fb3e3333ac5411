"""The general path: transformers' own `generate`, one reply at a time, for any architecture."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from .request import Reply, Request
from .residuals import find_blocks, tap_residuals


@torch.inference_mode()
def plain_forward(
    model: Any, layers: Sequence[int], tokens: list[int], kept: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The last token's logits, and the (layer, kept token, feature) states, from one uncached pass."""
    with tap_residuals(find_blocks(model), layers, torch.tensor(kept, device=model.device)) as states:
        logits = model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits
    return logits[0, -1], torch.stack(states).cpu()


class PlainEngine:
    def __init__(self, model: Any, layers: Sequence[int], stop_tokens: Collection[int]) -> None:
        self.model, self.layers, self.stop_tokens = model, layers, stop_tokens
        # Replaced rather than overridden: what a call leaves unset would come from the checkpoint.
        model.generation_config = GenerationConfig(
            do_sample=False, eos_token_id=sorted(stop_tokens), pad_token_id=min(stop_tokens)
        )

    def generate(self, requests: Iterable[Request], on_tokens: Callable[[int], None]) -> Iterator[Reply]:
        for request in requests:
            prompt = torch.tensor([request.prompt], device=self.model.device)
            output = self.model.generate(
                prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=request.max_new_tokens
            )
            tokens = output[0, len(request.prompt) :].tolist()
            tokens, reason = (tokens[:-1], "stop") if tokens[-1] in self.stop_tokens else (tokens, "length")
            on_tokens(len(tokens))
            readout = request.review(tokens, reason)
            kept = [len(request.prompt) - 1 + index for index in readout.token_indices]
            logits, states = plain_forward(self.model, self.layers, request.prompt + tokens + readout.cue, kept)
            choice = int(logits[readout.choices].argmax()) if readout.choices else None
            yield Reply(request.key, tokens, reason, states, choice)
