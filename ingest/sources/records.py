"""The rows of a CSV, TSV, JSON, JSON Lines, Parquet or xlsx file, or of a table, each with its place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...errors import LakectlError
from ...options.table import Table
from .formats.delimited import delimited_cells, delimited_rows
from .formats.header import Header, Placed, table_cells
from .formats.json_lines import json_rows
from .formats.limits import Limits
from .formats.parquet import parquet_rows
from .formats.workbook import workbook_rows
from .parsing import parse_rows, row_errors
from .values import Record, Reformatted, as_text, column_name, fields, structured

__all__ = [
    "ABSENT", "SUFFIXES", "Header", "Record", "Reformatted", "as_text", "check_file", "column_name", "fields",
    "file_errors", "limits", "parse_records", "read_batches", "read_records", "row_errors", "structured",
]  # fmt: skip

_READERS = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], delimited_rows),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], json_rows),
    ".parquet": parquet_rows,
    ".xlsx": workbook_rows,
}
SUFFIXES = tuple(_READERS)
ABSENT = object()
_ROWS_IN_A_BATCH = 1024
MOST_BYTES = 4 * 2**30
MOST_ROWS = 2_000_000
MOST_CELL_CHARACTERS = 2**22


def limits() -> Limits:
    return Limits(MOST_BYTES, MOST_ROWS, MOST_CELL_CHARACTERS)


def read_records(path: Path | Table, header: Header) -> Iterator[tuple[str, Record]]:
    """Each row's place, such as "quiz.csv, line 3", and its fields under lower-case names."""
    with file_errors(path):
        for count, (place, raw) in enumerate(_rows(path, header), 1):
            limits().check_rows(path, count)
            with row_errors(f"{path}, {place}"):
                record = fields(raw)
            yield f"{path}, {place}", record


def read_batches(path: Path | Table, header: Header) -> Iterator[tuple[Sequence[str], dict[str, Sequence[Any]]]]:
    """The places of some rows, such as "line 3", and their fields by name, with `ABSENT` where a row has none."""
    if isinstance(path, Table) or _READERS.get(path.suffix.lower()) is not delimited_rows:
        for places, records in _batches(read_records(path, header)):
            names = dict.fromkeys(chain.from_iterable(records))
            own_places = [place.removeprefix(f"{path}, ") for place in places]
            yield own_places, {name: [record.get(name, ABSENT) for record in records] for name in names}
        return
    # All rows of such a file have the same fields, so none needs a record of its own.
    with file_errors(path):
        check_file(path)
        columns, rows = table_cells(path, delimited_cells(path, header, limits()), header)
        for places, cells in _batches(rows):
            yield places, {name: some for name, some in zip(columns, zip(*cells, strict=False), strict=False) if name}


def _batches(rows: Iterator[tuple[str, Any]]) -> Iterator[tuple[tuple, ...]]:
    while batch := list(islice(rows, _ROWS_IN_A_BATCH)):
        yield tuple(zip(*batch, strict=True))


def parse_records[Parsed](
    path: Path | Table, header: Header, parse: Callable[[Record], Parsed], malformed: list[str] | None = None
) -> Iterator[tuple[str, Parsed]]:
    """As `parse_rows`, for the rows of a file."""
    return parse_rows(read_records(path, header), parse, malformed)


def _rows(path: Path | Table, header: Header) -> Iterator[Placed]:
    if isinstance(path, Table):
        return ((f"row {number}", row) for number, row in enumerate(path.rows(), 1))
    if path.suffix.lower() not in _READERS:
        raise LakectlError(f"{path} is not a kind of file that lakectl reads: expected {', '.join(SUFFIXES)}.")
    check_file(path)
    return _READERS[path.suffix.lower()](path, header, limits())


def check_file(path: Path) -> None:
    if not path.is_file():
        raise LakectlError(f"There is no file {path}. Check its spelling.")
    limits().check_size(path, path.stat().st_size)


@contextmanager
def file_errors(path: Path | Table) -> Iterator[None]:
    try:
        yield
    except LakectlError:
        raise
    except RecursionError as error:
        raise LakectlError(f"{path} is nested hundreds of levels deep. Give one flat object for each row.") from error
    except Exception as error:  # the libraries raise errors of a dozen kinds for a damaged file
        kind = "a table" if isinstance(path, Table) else path.suffix
        raise LakectlError(f"{path} cannot be read as {kind}: {error}. Mend the file.") from error
