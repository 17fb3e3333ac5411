"""Rows as CSV in which no text can run as a spreadsheet formula."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, TextIO

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@](?!\d*\.?\d+\Z)")  # but a signed number is harmless


def write_csv(file: TextIO, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, list | dict):
            return json.dumps(value, default=str)
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    # A spreadsheet would start a new cell at a bare semicolon, tab or return, so such a row is quoted.
    writer = csv.writer(file, lineterminator="\n")
    careful = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for values in chain([columns], rows):
        row = list(map(cell, values))
        texts = "".join(value for value in row if isinstance(value, str))
        risky = any(mark in texts for mark in ";\t\r")
        (careful if risky else writer).writerow(row)
