"""The engine's one primitive: run ragged new tokens against the cache, and keep the chosen tokens' states."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .attention import RaggedBatch, Span
from .cache import KVCache
from .residuals import find_blocks, tap_residuals


class Output(NamedTuple):
    logits: torch.Tensor  # (span, vocabulary), after each span's last token
    states: Sequence[torch.Tensor]  # for each span that keeps any: (layer, kept token, feature), on the CPU
    windows: list[int | None]  # each layer's sliding window


class Runner:
    def __init__(self, model: Any, layers: Sequence[int], cache: KVCache) -> None:
        self.model, self.layers, self.cache = model, layers, cache
        self._blocks = find_blocks(model)
        self._device = model.device

    def run(self, spans: Sequence[Span]) -> Output:
        self.cache.prepare()
        batch = RaggedBatch(spans, self.cache, self._device)
        kept = [start + index for start, span in zip(batch.starts, spans, strict=False) for index in span.kept]
        layers = self.layers if kept else ()
        with tap_residuals(self._blocks, layers, torch.tensor(kept, device=self._device)) as states:
            logits = self.model(
                input_ids=batch.tokens[None],
                position_ids=batch.positions[None],
                use_cache=False,
                logits_to_keep=torch.tensor(batch.starts[1:], device=self._device) - 1,
                ragged_batch=batch,
            ).logits[0]
        sizes = [len(span.kept) for span in spans if span.kept]
        return Output(logits, torch.stack(states).cpu().split(sizes, 1) if kept else (), batch.windows)
