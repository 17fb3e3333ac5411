"""Which layers and which tokens of a reply are stored."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from ..errors import LakectlError
from ..lake.runs import absolute_layer

DEFAULT_POSITIONS = [tenth / 10 for tenth in range(11)]
MOST_POSITIONS = 1001


def choose_layers(wanted: Sequence[int] | str | None, n_layers: int) -> list[int]:
    """By default, ten evenly spaced layers with the first three and the last three."""
    every = list(range(n_layers + 1))
    if wanted is None:
        return sorted({*np.linspace(0, n_layers, 10).round().astype(int).tolist(), *every[:3], *every[-3:]})
    if wanted == "all":
        return every
    if isinstance(wanted, str) or not wanted or any(absolute_layer(layer, n_layers) not in every for layer in wanted):
        raise LakectlError(
            f"Layers {wanted} are out of range: this model has 0 (the embedding) to {n_layers}. "
            "Give --layers numbers in that range, -1 for the last, or `all`."
        )
    return sorted({absolute_layer(layer, n_layers) for layer in wanted})


def choose_positions(wanted: Sequence[float] | None) -> list[float]:
    if wanted is None:
        return DEFAULT_POSITIONS
    if not 0 < len(wanted) <= MOST_POSITIONS or not all(not isinstance(t, str) and 0 <= t <= 1 for t in wanted):
        raise LakectlError(
            f"Give --positions up to {MOST_POSITIONS} numbers from 0 (before the reply) to 1 (its last token), "
            f"not {list(wanted)[:12]}."
        )
    return sorted({abs(float(position)) for position in wanted})


def position_token(position: float, n_tokens: int) -> int:
    """floor(position * n_tokens), on the decimal as it was typed: in floats, 0.7 * 90 is below 63."""
    return int(Fraction(str(position)) * n_tokens)


def tokens_within(n_characters: int, tokens: list[int], decode: Callable[[list[int]], str]) -> int:
    """How many leading tokens lie wholly in the text's first characters.

    Found by decoding, since encoding the text again need not give the same tokens.
    """
    return bisect_right(range(1, len(tokens) + 1), n_characters, key=lambda count: len(decode(tokens[:count])))
