"""Attention for a ragged batch over the paged cache, which transformers calls in place of its own."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import AttentionInterface

from .cache import KVCache

IMPLEMENTATION = "lakectl"
_MASKED = -1e30  # finite, so that a page with no visible token gives zeros rather than NaN
_MOST_GATHERED_PAGES = 256
# Arguments that models hand to every attention function, and that do not change its result.
_INERT_OPTIONS = {"dropout", "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}


class UnsupportedModelError(Exception):
    """The fast path would not give this model's exact results."""


@dataclass(frozen=True)
class Span:
    """Tokens of one sequence. Each attends to the cache up to its own position, so they need not be adjacent."""

    pages: list[int]
    positions: Sequence[int]  # ascending
    tokens: Sequence[int]
    kept: Sequence[int] = ()  # the indices of the tokens whose states are wanted


class RaggedBatch:
    """The spans of one forward pass, laid end to end, and the indices that every layer needs for them."""

    def __init__(self, spans: Sequence[Span], cache: KVCache, device: torch.device) -> None:
        self.cache = cache
        self.windows: list[int | None] = []  # as each layer asked for them
        self.starts = list(accumulate((len(span.tokens) for span in spans), initial=0))
        self.tokens = _indices([token for span in spans for token in span.tokens], device)
        self.positions = _indices([position for span in spans for position in span.positions], device)
        size = cache.page_size
        self._pages = _indices([span.pages[at // size] for span in spans for at in span.positions], device)
        self._offsets = self.positions % size

        placed = sorted(zip(self.starts, spans, strict=False), key=lambda pair: len(pair[1].tokens))
        singles = [pair for pair in placed if len(pair[1].tokens) == 1]
        self._groups: list[_Singles | _Padded] = [_Singles(singles, size, device)] if singles else []
        self._groups += [_Padded(group, size, device) for group in _alike(placed[len(singles) :])]
        self._order = torch.cat([group.token_rows for group in self._groups]).argsort()

    def attend(
        self,
        query: torch.Tensor,  # (1, head, token, head feature)
        key: torch.Tensor,  # (1, kv head, token, head feature)
        value: torch.Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> torch.Tensor:
        keys, values = self.cache.layer(len(self.windows), key, value)
        self.windows.append(window)
        keys[self._pages, :, self._offsets] = key[0].transpose(0, 1)
        values[self._pages, :, self._offsets] = value[0].transpose(0, 1)
        # Query heads that share a kv head are folded into the query axis, so each key is read once.
        queries = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))  # (token, kv head, group, feature)
        outputs = [group.attend(queries, keys, values, scale, window, softcap) for group in self._groups]
        return torch.cat(outputs).index_select(0, self._order).flatten(1, 2)[None]


class _Singles:
    """One token for each sequence: decoding. Every page is read in place, against its owner's query.

    Nothing is gathered or padded, so the cost follows the tokens in the cache, not the longest sequence.
    """

    def __init__(self, placed: list[tuple[int, Span]], page_size: int, device: torch.device) -> None:
        tables = [span.pages for _, span in placed]
        pages = np.fromiter(chain.from_iterable(tables), np.int64)
        counts = np.array([len(table) for table in tables])
        firsts = np.cumsum(counts) - counts
        owners, lags = np.zeros(pages.max() + 1, np.int64), np.full(pages.max() + 1, -1)
        owners[pages] = np.repeat(np.arange(len(tables)), counts)
        positions = np.array([span.positions[0] for _, span in placed])
        lags[pages] = np.repeat(positions + firsts * page_size, counts) - np.arange(len(pages)) * page_size

        self.token_rows = _indices([start for start, _ in placed], device)
        self._pages, self._firsts, self._owners = (_indices(x, device) for x in (pages, firsts, owners))
        self._query_rows = self.token_rows[self._owners]
        distance = _indices(lags, device)[:, None, None, None] - torch.arange(page_size, device=device)
        self._mask = functools.cache(functools.partial(_mask, distance, torch.float32))

    def attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> torch.Tensor:
        used = len(self._owners)
        products = queries.index_select(0, self._query_rows) @ keys[:used].mT  # (page, kv head, group, token)
        scores = _scores(products, scale, softcap, self._mask(window))
        peak = self._over_pages(scores.amax(-1, keepdim=True), "max")
        # On a CPU, `exp` takes a slow path for masked scores, and `exp2` does not.
        weights = scores.sub_(peak.index_select(0, self._owners)).mul_(math.log2(math.e)).exp2_()
        total = self._over_pages(weights.sum(-1, keepdim=True), "sum")
        mixed = self._over_pages((weights.to(values.dtype) @ values[:used]).float(), "sum")
        return mixed.div_(total).to(values.dtype)

    def _over_pages(self, by_page: torch.Tensor, mode: str) -> torch.Tensor:
        """Reduce over each sequence's pages. Unlike `index_add`, this is deterministic on a GPU."""
        reduced = functional.embedding_bag(self._pages, by_page.flatten(1), self._firsts, mode=mode)
        return reduced.unflatten(1, by_page.shape[1:])


class _Padded:
    """Spans of about one length: prefill and readout. Their pages are gathered for the fused kernel."""

    def __init__(self, placed: list[tuple[int, Span]], page_size: int, device: torch.device) -> None:
        lengths = np.array([len(span.tokens) for _, span in placed])
        n_pages = max(len(span.pages) for _, span in placed)
        steps = np.minimum(np.arange(lengths.max()), lengths[:, None] - 1)  # padding repeats the last token
        rows = np.array([start for start, _ in placed])[:, None] + steps
        real = np.flatnonzero(np.arange(lengths.max()) < lengths[:, None])
        positions = np.stack([np.asarray(span.positions)[row] for (_, span), row in zip(placed, steps, strict=True)])
        tables = [span.pages + span.pages[:1] * (n_pages - len(span.pages)) for _, span in placed]

        self.token_rows = _indices(rows.ravel()[real], device)
        self._rows, self._real, self._tables = (_indices(x, device) for x in (rows, real, tables))
        self._n_keys = int(positions.max()) + 1
        distance = _indices(positions, device)[:, None, :, None] - torch.arange(self._n_keys, device=device)
        self._mask = functools.cache(
            lambda dtype, window, group: _mask(distance, dtype, window).repeat_interleave(group, 2)
        )

    def attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> torch.Tensor:
        _, n_heads, group, _ = queries.shape
        heads = self._tables[:, None] * n_heads + torch.arange(n_heads, device=keys.device)[:, None]
        key, value = (  # (span, kv head, key, feature)
            pool.flatten(0, 1)
            .index_select(0, heads.flatten())
            .view(len(heads), n_heads, -1, pool.shape[-1])[:, :, : self._n_keys]
            for pool in (keys, values)
        )
        query = queries.index_select(0, self._rows.flatten()).unflatten(0, self._rows.shape)
        query = query.transpose(1, 2).flatten(2, 3)  # (span, kv head, token x group, feature)
        mask = self._mask(query.dtype, window, group)
        if softcap:
            mixed = _scores(query @ key.mT, scale, softcap, mask).softmax(-1).to(value.dtype) @ value
        else:
            mixed = functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
        return mixed.unflatten(2, (-1, group)).transpose(1, 2).flatten(0, 1).index_select(0, self._real)


def _alike(placed: list[tuple[int, Span]]) -> Iterator[list[tuple[int, Span]]]:
    """Split spans, shortest first, into groups that need little padding and bounded memory."""
    group: list[tuple[int, Span]] = []
    n_pages = 0
    for start, span in placed:
        n_pages = max(n_pages, len(span.pages))
        if group and (
            len(span.tokens) > 1.25 * len(group[0][1].tokens) + 4 or n_pages * (len(group) + 1) > _MOST_GATHERED_PAGES
        ):
            yield group
            group, n_pages = [], len(span.pages)
        group.append((start, span))
    if group:
        yield group


def _mask(distance: torch.Tensor, dtype: torch.dtype, window: int | None) -> torch.Tensor:
    """An additive mask, from how far each key lies behind its query."""
    hidden = (distance < 0) | (distance >= window) if window else distance < 0
    return torch.zeros_like(distance, dtype=dtype).masked_fill_(hidden, _MASKED)


def _scores(products: torch.Tensor, scale: float, softcap: float | None, mask: torch.Tensor) -> torch.Tensor:
    scores = products.float().mul_(scale)
    if softcap:
        scores = scores.div_(softcap).tanh_().mul_(softcap)
    return scores.add_(mask)


def _indices(values: Any, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.asarray(values, np.int64)).to(device)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    ragged_batch: RaggedBatch,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    options["attention_mask"] = attention_mask
    for name, option in options.items():
        if name not in _INERT_OPTIONS and option is not None and option is not False:
            raise UnsupportedModelError(f"its attention takes the option `{name}`")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return ragged_batch.attend(query, key, value, scale, sliding_window, softcap), None


AttentionInterface.register(IMPLEMENTATION, _attention)
