"""What an engine is asked, and what it gives back."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch


@dataclass(frozen=True)
class Readout:
    """What to read from a reply once it is finished, and its length is known."""

    # The state after this many of the reply's tokens: 0 is the prompt's last token.
    token_indices: list[int]
    # Tokens to append to the reply, after which the likeliest of the `choices` is reported.
    cue: list[int] = field(default_factory=list)
    choices: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Request:
    key: Any
    prompt: list[int]
    max_new_tokens: int
    # Called once, with the reply's tokens and its finish reason.
    review: Callable[[list[int], str], Readout]


@dataclass(frozen=True)
class Reply:
    key: Any
    tokens: list[int]  # without the stop token
    finish_reason: str  # "stop" or "length"
    states: torch.Tensor  # (layer, token index, feature), on the CPU, in the model's dtype
    choice: int | None  # an index into the readout's choices


class Engine(Protocol):
    def generate(self, requests: Iterable[Request], on_tokens: Callable[[int], None]) -> Iterator[Reply]:
        """Decode greedily, and yield replies as they finish. `on_tokens` hears how many each step made."""
        ...
