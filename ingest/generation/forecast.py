"""How long the rest of an ingest will take.

Replies are written side by side and end in waves, so the count of finished ones says little. Tokens come steadily,
but for the steps that also read new prompts, so those are costed apart.
"""

import time
from collections.abc import Callable
from typing import Any

from ...lake.arrays.writer import Response

_ENOUGH_ENDED = 0.1  # as a share of the replies that are written at once
_LEAST_GROWTH = 0.25  # a reply that is already longer than most is expected to grow by this share of its length


class Forecast:
    def __init__(self, total: int, limit: int | None, clock: Callable[[], float] = time.monotonic) -> None:
        """For `total` replies. `limit` is the most tokens of one, or None if they are only read."""
        self.total, self.n_replies, self.n_tokens = total, 0, 0
        self._limit, self._clock, self._start = limit, clock, clock()
        self._finished_tokens = self._in_flight = self._n_going_on = 0
        self._last_step = self._writing_seconds = 0.0
        self._writing_tokens = 0  # from the steps that began no reply

    def add_tokens(self, count: int) -> None:
        """A step gives one token to each reply that is being written."""
        now = self.seconds
        if 0 < count <= self._n_going_on:
            self._writing_seconds += now - self._last_step
            self._writing_tokens += count
        self.n_tokens += count
        self._in_flight, self._n_going_on, self._last_step = count or self._in_flight, count, now

    def add_reply(self, run: str, response: Any) -> None:
        self.n_replies += 1
        self._n_going_on -= 1
        if isinstance(response, Response):
            self._finished_tokens += response.row["n_tokens"]

    @property
    def seconds(self) -> float:
        return self._clock() - self._start

    @property
    def is_bound(self) -> bool:
        """The first replies to end are the shortest. Until enough have, the forecast lets each run to the limit."""
        return self.n_replies <= _ENOUGH_ENDED * self._in_flight

    def seconds_left(self) -> float | None:
        """None while the first prompts are being read, whose pace says nothing of the rest."""
        unfinished, seconds = self.total - self.n_replies, self.seconds
        if not self._limit or not self.n_tokens:
            return seconds * unfinished / self.n_replies if self.n_replies else None
        if not self.n_replies and not self._writing_tokens:
            return None
        unfinished_tokens = self.n_tokens - self._finished_tokens
        # The general path reports a whole reply's tokens at once, and then none is in flight.
        in_flight = min(self._in_flight, unfinished) if unfinished_tokens > 0 else 0
        age = unfinished_tokens / in_flight if in_flight else 0
        if self.is_bound:
            length = running_length = float(self._limit)
        else:
            running_length = min(self._limit, max(self._finished_tokens / self.n_replies, age * (1 + _LEAST_GROWTH)))
            length = (self._finished_tokens + in_flight * running_length) / (self.n_replies + in_flight)
        tokens_left = in_flight * max(0, running_length - age) + (unfinished - in_flight) * length
        per_token = seconds / self.n_tokens
        if self._writing_tokens:
            per_token = min(per_token, self._writing_seconds / self._writing_tokens)
        per_prompt = (seconds - per_token * self.n_tokens) / (self.n_replies + in_flight)
        return per_token * tokens_left + per_prompt * (unfinished - in_flight)
