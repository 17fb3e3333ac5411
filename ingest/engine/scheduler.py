"""Continuous batching: which tokens go into each forward pass."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter

import numpy as np
import torch

from .attention import Span
from .request import Readout, Reply, Request
from .runner import Runner

_NEIGHBOURS = 32  # a question's prompts arrive together, so a shared prefix is looked for this far back
_WORTH_WAITING = 4  # tokens of shared prefix for which a prompt waits one step


@dataclass(eq=False)
class _Sequence:
    request: Request
    prompt: np.ndarray
    tokens: list[int]  # the prompt, the reply so far, then the readout's cue
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # leading tokens that are in the cache
    finish_reason: str = ""
    readout: Readout | None = None
    awaited: "_Sequence | None" = None  # the one whose prefix it waited for

    @property
    def n_generated(self) -> int:
        return len(self.tokens) - len(self.prompt) - (len(self.readout.cue) if self.readout else 0)

    def span(self) -> Span:
        unread = range(self.cached, len(self.tokens))
        if not self.readout:
            return Span(self.pages, unread, self.tokens[self.cached :])
        # Which tokens matter is known only at the end, so those few are run again against the cache.
        chosen = [len(self.prompt) - 1 + index for index in self.readout.token_indices]
        positions = sorted({*chosen, *unread})
        places = {position: place for place, position in enumerate(positions)}
        tokens = [self.tokens[position] for position in positions]
        return Span(self.pages, positions, tokens, [places[position] for position in chosen])

    def shared_with(self, other: "_Sequence") -> int:
        """The length of the common prefix. The last prompt token is left out: its logits are needed."""
        length = min(len(self.prompt) - 1, len(other.prompt))
        differences = np.flatnonzero(self.prompt[:length] != other.prompt[:length])
        return int(differences[0]) if len(differences) else length


class Scheduler:
    """Keeps up to `n_slots` sequences running, and refills a slot as soon as it is free."""

    def __init__(self, runner: Runner, stop_tokens: Collection[int], n_slots: int, step_tokens: int) -> None:
        self.runner, self.cache = runner, runner.cache
        self.stop_tokens, self.n_slots, self.step_tokens = stop_tokens, n_slots, step_tokens
        self._running: list[_Sequence] = []  # oldest first
        self._waiting: deque[_Sequence] = deque()

    def generate(self, requests: Iterable[Request], on_tokens: Callable[[int], None]) -> Iterator[Reply]:
        arrivals = (_Sequence(request, np.array(request.prompt), list(request.prompt)) for request in requests)
        try:
            while True:
                self._waiting += islice(arrivals, self.n_slots - len(self._running) - len(self._waiting))
                if not self._running and not self._waiting:
                    return
                yield from self._step(on_tokens)
        finally:
            for sequence in list(self._running):
                self._evict(sequence)
            self._waiting.clear()

    @torch.inference_mode()
    def _step(self, on_tokens: Callable[[int], None]) -> list[Reply]:
        if not self._waiting and self._running:
            self.cache.compact([sequence.pages for sequence in self._running])
        self._extend()
        self._admit()
        sequences = list(self._running)
        output = self.runner.run([sequence.span() for sequence in sequences])
        likeliest = output.logits.max(-1).indices.tolist()  # on a CPU, `argmax` is several times slower
        states, replies, n_new = iter(output.states), [], 0
        for row, (sequence, token) in enumerate(zip(sequences, likeliest, strict=True)):
            sequence.cached = len(sequence.tokens)
            if readout := sequence.readout:
                choice = int(output.logits[row, readout.choices].argmax()) if readout.choices else None
                tokens = sequence.tokens[len(sequence.prompt) :][: sequence.n_generated]
                replies.append(Reply(sequence.request.key, tokens, sequence.finish_reason, next(states), choice))
                self._evict(sequence)
            elif token in self.stop_tokens:
                self._finish(sequence, "stop")
            else:
                sequence.tokens.append(token)
                n_new += 1
                if sequence.n_generated == sequence.request.max_new_tokens:
                    self._finish(sequence, "length")
        on_tokens(n_new)
        return replies

    def _finish(self, sequence: _Sequence, reason: str) -> None:
        sequence.finish_reason = reason
        sequence.readout = sequence.request.review(sequence.tokens[len(sequence.prompt) :], reason)
        sequence.tokens += sequence.readout.cue

    def _extend(self) -> None:
        """Give each running sequence pages for its new tokens. If they run out, the youngest start again."""
        for sequence in self._running:
            needed = self.cache.pages_for(len(sequence.tokens)) - len(sequence.pages)
            while needed > self.cache.n_free and sequence.pages:
                self._waiting.appendleft(self._evict(self._running[-1]))
            if needed and sequence.pages:
                sequence.pages += self.cache.allocate(needed)

    def _admit(self) -> None:
        budget, deferred = self.step_tokens, []
        while self._waiting and budget > 0:
            sequence = self._waiting[0]
            needed = self.cache.pages_for(len(sequence.tokens))
            # One spare page for each running sequence keeps a newcomer from being evicted at once.
            if needed + len(self._running) > self.cache.n_free:
                self.cache.check_room(len(sequence.tokens))
                break
            self._waiting.popleft()
            donors = [*self._running[-_NEIGHBOURS:], sequence.awaited]
            matches = [(sequence.shared_with(other), other) for other in donors if other and other.pages]
            ready = [(length, other.pages) for length, other in matches if other.cached >= max(length, 1)]
            shared, source = max(ready, key=itemgetter(0), default=(0, []))
            longest, sequence.awaited = max(matches, key=itemgetter(0), default=(0, None))
            if longest >= shared + _WORTH_WAITING:  # that prefix is being computed in this very step
                deferred.append(sequence)
                budget -= len(sequence.tokens) - longest  # so that the next step has room for it
                continue
            sequence.awaited = None
            sequence.pages = self.cache.allocate(needed, copy_of=source[: self.cache.pages_for(shared)])
            sequence.cached = shared
            budget -= len(sequence.tokens) - shared
            self._running.append(sequence)
        self._waiting.extendleft(reversed(deferred))

    def _evict(self, sequence: _Sequence) -> _Sequence:
        self._running.remove(sequence)
        self.cache.release(sequence.pages)
        sequence.pages, sequence.cached = [], 0
        return sequence
