"""The KV cache. A slot's keys and values lie in pages from one pool, so it holds only what it has used."""

import heapq
from collections.abc import Iterable

import torch

from ...errors import LakectlError


class KVCache:
    def __init__(self, n_pages: int, page_size: int, like: "KVCache | None" = None) -> None:
        """Without `like`, the shapes are learnt from the first forward pass."""
        self.n_pages, self.page_size = n_pages, page_size
        # Keys and values by layer, each (page, kv head, token, head feature). They are not zeroed, so
        # main memory is taken only as pages come into use.
        self.layers: list[list[torch.Tensor]] = [
            [pool.new_empty(self._shape(pool)) for pool in layer] for layer in (like.layers if like else [])
        ]
        self._free = list(range(n_pages))  # a heap: taking the lowest keeps the pages in use together
        self._fresh: list[int] = []
        self._copies: dict[int, int] = {}  # target -> source

    @property
    def n_free(self) -> int:
        return len(self._free)

    @property
    def token_bytes(self) -> int:
        return sum(pool[0, :, 0].nbytes for pool in self._pools())

    def pages_for(self, n_tokens: int) -> int:
        return -(-n_tokens // self.page_size)

    def check_room(self, n_tokens: int) -> None:
        if self.pages_for(n_tokens) > self.n_pages:
            raise LakectlError(
                f"A sequence of {n_tokens:,} tokens does not fit in the free memory, which holds "
                f"{self.n_pages * self.page_size:,}. Free the device, use a larger one, or lower --max-new-tokens."
            )

    def layer(self, index: int, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        """The pools for a layer's (1, kv head, token, head feature) keys and values."""
        if index == len(self.layers):
            self.layers.append([states.new_zeros(self._shape(states)) for states in (key, value)])
        return self.layers[index]

    def allocate(self, count: int, copy_of: Iterable[int] = ()) -> list[int]:
        """New pages. The first of them become copies of `copy_of` in `prepare`."""
        pages = [heapq.heappop(self._free) for _ in range(count)]
        # A source may itself be a copy that is not made yet.
        self._copies.update(zip(pages, [self._copies.get(page, page) for page in copy_of], strict=False))
        self._fresh += [page for page in pages if page not in self._copies]
        return pages

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            heapq.heappush(self._free, page)

    def prepare(self) -> None:
        """Fill the pages allocated since the last step. Masking alone would not hide a stale NaN."""
        self._copy(self._copies)
        if self._fresh:
            fresh = torch.tensor(self._fresh, device="cpu")
            for pool in self._pools():
                pool.index_fill_(0, fresh.to(pool.device), 0)
        self._fresh, self._copies = [], {}

    def compact(self, tables: list[list[int]]) -> None:
        """Move the pages in `tables` down into gaps once those are many, since decoding reads across them."""
        used = self.n_pages - self.n_free
        if max(map(max, tables), default=0) < 1.15 * used + 4:
            return
        moves = {}
        for table in tables:
            for place, page in enumerate(table):
                if page >= used:
                    table[place] = heapq.heapreplace(self._free, page)
                    moves[table[place]] = page
        self._copy(moves)

    def _copy(self, moves: dict[int, int]) -> None:
        if moves:
            targets, sources = torch.tensor([list(moves), list(moves.values())], device="cpu")
            for pool in self._pools():
                pool.index_copy_(0, targets.to(pool.device), pool.index_select(0, sources.to(pool.device)))

    def _shape(self, states: torch.Tensor) -> tuple[int, ...]:
        return self.n_pages, states.shape[1], self.page_size, states.shape[3]

    def _pools(self) -> list[torch.Tensor]:
        return [pool for layer in self.layers for pool in layer]
