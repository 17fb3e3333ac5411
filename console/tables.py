"""Printing rows as a table, CSV or JSON. Text from users and models stays text in each."""

import csv
import json
import math
import re
import sys
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from ..errors import LakectlError

FORMATS = ("table", "csv", "json")
MOST_TABLE_ROWS = 500
_MOST_LIST_ITEMS = 20
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_FORMULA = re.compile(r"[=+\-@\t\r](?!\d*\.?\d+\Z)")  # but a signed number is harmless


def print_rows(columns: Sequence[str], rows: Iterable[Sequence[Any]], output_format: str) -> None:
    {"table": print_table, "csv": _print_csv, "json": _print_json}[output_format](columns, rows)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]], most: int | None = MOST_TABLE_ROWS) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = iter(rows)
    shown = list(islice(rows, most))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for place, name in enumerate(columns):
        numeric = any(type(row[place]) in (int, float) for row in shown)
        table.add_column(Text(printable(name)), justify="right" if numeric else "left", max_width=80, overflow="fold")
    for row in shown:
        table.add_row(*(Text(printable(_cell(value))) for value in row))
    # Wider than any terminal, so that no number or id is ever cut to fit.
    console = Console(width=10_000)
    with console.capture() as capture:
        console.print(table)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))
    if next(rows, None) is not None:
        print(f"These are the first {most} rows. --format csv or json prints all.", file=sys.stderr)


def printable(text: str) -> str:
    """Without the characters that would drive a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def _cell(value: Any) -> str:
    if isinstance(value, list):
        more = f", ... {len(value)} in all" if len(value) > _MOST_LIST_ITEMS else ""
        return f"[{', '.join(map(_cell, value[:_MOST_LIST_ITEMS]))}{more}]"
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1e5 else repr(value)
    return "NULL" if value is None else str(value)


def _print_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, list | dict):
            return json.dumps(value, default=str)
        return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value

    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(cell, columns))
    writer.writerows(map(cell, row) for row in rows)


def _print_json(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    if repeated := [name for name in columns if columns.count(name) > 1]:
        raise LakectlError(f"Two columns are called {repeated[0]!r}, and JSON would keep one. Rename one with AS.")
    sys.stdout.write("[")
    for number, row in enumerate(rows):
        values = (None if isinstance(value, float) and not math.isfinite(value) else value for value in row)
        record = json.dumps(dict(zip(columns, values, strict=True)), default=_plain)
        sys.stdout.write(f"{',' if number else ''}\n{record}")
    sys.stdout.write("\n]\n")


def _plain(value: Any) -> Any:
    return float(value) if hasattr(value, "as_integer_ratio") else str(value)  # DECIMAL stays a number
