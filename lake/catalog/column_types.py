"""What a column of the user's texts means as a whole: booleans, numbers or text."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

# The types that are narrower than text, the narrowest first.
NARROW_TYPES = ("BOOLEAN", "BIGINT", "DOUBLE")
# How R, pandas, spreadsheets and people write a missing value. Among other words these are words too.
_MISSING = frozenset(["na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", "-", "\u2013", "\u2014"])
_MISSING |= {"#div/0!", "#value!", "#num!", "#ref!"}
# Other characters that numbers are written with (a decimal comma, a typeset minus, wide digits), and the plain ones.
NUMBER_CHARACTERS = (",\u2212\uff0d\uff0e" + "".join(map(chr, range(0xFF10, 0xFF1A))), ".--.0123456789")
_PLAIN = str.maketrans(*NUMBER_CHARACTERS)
_TRUTHS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], "true"),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0"], "false"),
}
_PAIRS = ({"yes", "no"}, {"y", "n"}, {"t", "f"})
# `007` is text, and so is a number with more digits than its type holds.
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})")
_DECIMAL = re.compile(r"[-+]?((0|[1-9][0-9]{0,14})(\.[0-9]+)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_INFINITY = re.compile(r"(?ai)-?inf(inity)?")
_THOUSANDS = re.compile(r"[-+\u2212]?[1-9][0-9]{0,2}([,. '\u00a0\u202f])[0-9]{3}(\1[0-9]{3})*((?!\1)[.,][0-9]+)?")
# Texts whose first match is the same one of these patterns are read alike, so one of them can stand for millions.
ALIKE = (
    r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$",  # the point could mark thousands
    r"^-?(0|[1-9][0-9]{0,14})\.([1-9]|[0-9]{2,})$",
    r"^-?[1-9][0-9]{1,14}$",
    r"(?s)^.{9,}[a-df-zA-DF-Z]|[a-df-zA-DF-Z].{9}",  # no number, and too long for any word that means more than itself
)


class Reading(NamedTuple):
    """A column's SQL type, and the texts that stand for another text or, with None, for no value."""

    sql_type: str
    respelt: dict[str, str | None]


def read_column(texts: Iterable[str | None]) -> Reading:
    """The narrowest type that loses none of the values. They may come counted, as a Counter."""
    counts = Counter({text: count for text, count in Counter(texts).items() if text is not None})
    missing: dict[str, str | None] = {text: None for text in counts if text.lower() in _MISSING}
    present = [text for text, _ in counts.most_common() if text not in missing]
    words = {text.lower() for text in present}
    if not present:
        return Reading("VARCHAR", {})
    if words <= set(_TRUTHS) and words & {"true", "false"}:
        return Reading("BOOLEAN", missing | {text: _TRUTHS[text.lower()] for text in present})
    if any(words <= pair for pair in _PAIRS):
        # Yes and no stay text, each in its commonest spelling, since users' queries compare them with text.
        commonest = {text.lower(): text for text in reversed(present)}
        return Reading("VARCHAR", missing | {text: commonest[text.lower()] for text in present})
    if all(_INTEGER.fullmatch(text.translate(_PLAIN)) for text in present):
        return Reading("BIGINT", missing)
    # The first release let 1,234 in as text. It stays text unless another value shows that commas are decimal.
    if all(map(_is_decimal, present)) and not any("," in text for text in ambiguous_numbers(present)):
        return Reading("DOUBLE", missing)
    return Reading("VARCHAR", {})


def is_numeric(texts: Iterable[str | None]) -> bool:
    """Whether every value that is there is a number in some country's spelling."""
    return all(_is_decimal(text) or _THOUSANDS.fullmatch(text) for text in _present(texts))


def ambiguous_numbers(texts: Iterable[str | None]) -> list[str]:
    """In a column of numbers, those that may have a separator of thousands, such as 1,234."""
    present = _present(texts)
    if not is_numeric(present):
        return []
    # A number such as 0,5 shows which mark is the decimal one. Without any, it is the point.
    marks = {mark for text in present if not _THOUSANDS.fullmatch(text) for mark in ".," if mark in text} or {"."}
    return [
        text
        for text in present
        if (grouped := _THOUSANDS.fullmatch(text)) and not (_is_decimal(text) and grouped[1] in marks)
    ]


def _present(texts: Iterable[str | None]) -> list[str]:
    return [text for text in dict.fromkeys(texts) if text is not None and text.lower() not in _MISSING]


def _is_decimal(text: str) -> bool:
    plain = text.translate(_PLAIN)
    return bool(_INFINITY.fullmatch(plain) or (_DECIMAL.fullmatch(plain) and math.isfinite(float(plain))))
