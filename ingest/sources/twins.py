"""Finding one request under two system prompts, where a template has put the system prompt into the user's turn."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate

from ...errors import LakectlError

_BREAK = "\n\n"  # what such templates put between the two


def refuse_hidden_twins(texts: Iterable[str], origin: str) -> None:
    """`texts` are the users' words of the rows that may hold a system prompt, and that nothing else puts in a group.

    Twins show as an ending that has several beginnings, one of which also has other endings. A question before a
    common instruction, or after one, has no such pattern.
    """
    beginnings: dict[int, set[int]] = defaultdict(set)  # of each ending
    endings: dict[int, dict[int, str]] = defaultdict(dict)  # of each beginning, with the whole text
    for text in dict.fromkeys(texts):
        parts = text.split(_BREAK)
        heads, tails = (list(accumulate(some, _joined, initial=0)) for some in (parts, reversed(parts)))
        for head, tail in zip(heads[:-1], reversed(tails[1:]), strict=True):
            beginnings[tail].add(head)
            endings[head][tail] = text
    for head, own in endings.items():
        twins = [text for tail, text in own.items() if len(beginnings[tail]) > 1]
        if head and len(twins) > 1:
            raise LakectlError(
                f"{origin} seems to hold the same requests under several system prompts, such as {twins[0][:80]!r}. "
                "This model's template puts a system prompt into the user's turn, so lakectl cannot tell where it "
                "ends, and such twins would fall on both sides of the test. Add a `system` column or a `group` "
                "column, or name one with --column group=NAME."
            )


def _joined(earlier: int, part: str) -> int:
    return hash((earlier, part))
