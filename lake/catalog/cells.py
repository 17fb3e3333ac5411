"""The texts of one of the user's columns, held in Arrow so that millions of them are quick to compare and store."""

import io
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .column_types import ALIKE
from .tables import arrow_schema

TEXT = pa.large_string()
_PIECE_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Cells:
    """A value, which may be NULL, for each of some ids."""

    ids: pa.ChunkedArray
    values: pa.ChunkedArray

    @classmethod
    def of(cls, values: Mapping[str, str | None]) -> Cells:
        return cls(pa.chunked_array([list(values)], TEXT), pa.chunked_array([list(values.values())], TEXT))

    @cached_property
    def telling(self) -> Counter[str]:
        """They serve both to check the values and to give them a type."""
        return telling_texts(self.values)

    def where(self, kept: Any) -> Cells:
        return self if pc.all(kept).as_py() else Cells(self.ids.filter(kept), self.values.filter(kept))

    def as_dict(self) -> dict[str, str | None]:
        return dict(zip(self.ids.to_numpy(), self.values.to_numpy(), strict=True))


class History:
    """Every value that a column's cells have had, oldest first."""

    def __init__(self) -> None:
        self._ids: list[pa.Array] = []
        self._values: list[pa.Array] = []
        self._from_ingest: list[pa.Array] = []

    def add(self, rows: pa.RecordBatch, from_ingest: bool | None) -> None:
        """`from_ingest` is None for the first release, which did not record it."""
        self._ids.append(rows["id"].cast(TEXT))
        self._values.append(rows["value"].cast(TEXT))
        self._from_ingest.append(pa.repeat(pa.scalar(from_ingest, pa.bool_()), len(rows)))

    def newest(self) -> Cells:
        return self._all().where(self._is_newest())

    def replaced_by(self, given: Cells, from_ingest: bool) -> tuple[Cells, bool]:
        """Those of `given` that are to be stored, and whether any of them changes what its cell shows."""
        if not self._ids and not from_ingest:
            return given, given.values.null_count < len(given.values)
        is_newest, every = self._is_newest(), self._all()
        newest, origins = every.where(is_newest), pa.chunked_array(self._from_ingest, pa.bool_())
        places = pc.index_in(given.ids, newest.ids)
        differs = differ(given.values, newest.values, places)
        if from_ingest:
            # An ingest follows its own earlier value. One that was set since gives way only to a value that is new.
            was_ingested = pc.is_in(_pairs(given), _pairs(every.where(origins.fill_null(True))))
            is_new = pc.and_not(given.values.is_valid(), was_ingested)
            stored = pc.if_else(origins.filter(is_newest).take(places).fill_null(False), differs, is_new)
        else:
            stored = pc.or_(places.is_null(), differs)
        return given.where(stored), bool(pc.any(pc.and_(stored, differs)).as_py())

    def texts_with(self, new: Cells) -> Counter[str]:
        """As `telling_texts`, of the whole column once it has these values."""
        if not self._ids:
            return new.telling
        newest = self.newest()
        return newest.where(pc.invert(pc.is_in(newest.ids, new.ids))).telling + new.telling

    def _all(self) -> Cells:
        return Cells(pa.chunked_array(self._ids, TEXT), pa.chunked_array(self._values, TEXT))

    def _is_newest(self) -> pa.Array:
        backwards = self._all().ids.combine_chunks()[::-1]
        return pa.array((pc.index_in(backwards, backwards).to_numpy() == np.arange(len(backwards)))[::-1])


def differ(values: pa.ChunkedArray, others: pa.ChunkedArray, places: pa.ChunkedArray) -> pa.ChunkedArray:
    """Whether each value differs from the one at its place among `others`. A missing place counts as NULL."""
    whole, found = others.combine_chunks(), []
    for rows in _pieces(values, others):
        own, other = values[rows].combine_chunks(), whole.take(places[rows].combine_chunks())
        found.append(pc.coalesce(pc.not_equal(own, other), pc.xor(own.is_null(), other.is_null())))
    return pa.chunked_array(found, pa.bool_())


def telling_texts(column: pa.ChunkedArray) -> Counter[str]:
    """Counted texts that give the type that all of these do. Of those that are read alike, one stands for the rest."""
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for rows in _pieces(column):
        found = pc.value_counts(column[rows].drop_null())
        for pattern in ALIKE:
            alike = pc.match_substring_regex(found.field("values"), pattern)
            if (first := pc.index(alike, True).as_py()) >= 0:
                examples.setdefault(pattern, found.field("values")[first].as_py())
                found = found.filter(pc.invert(alike))
        counts.update(dict(zip(found.field("values").to_pylist(), found.field("counts").to_pylist(), strict=True)))
    return Counter(examples.values()) + counts


def encode_cells(key: str, columns: Mapping[str, Cells], commit: str) -> bytes:
    """A part of the table `annotations`, written a piece at a time."""
    sink, schema = io.BytesIO(), arrow_schema("annotations")
    same = ["key", "name", "part"]
    for column in same:  # so that the writer need not look up one text millions of times
        schema = schema.set(schema.get_field_index(column), pa.field(column, pa.dictionary(pa.int8(), pa.string())))
    with pq.ParquetWriter(
        sink,
        schema,
        compression="zstd",
        write_page_checksum=True,
        store_schema=False,  # readers then get plain texts
        use_dictionary=[*same, "value"],
        write_statistics=same,
    ) as writer:
        for name, cells in columns.items():
            for rows in _pieces(cells.ids, cells.values):
                piece = {"id": cells.ids[rows], "value": cells.values[rows]}
                zeros = np.zeros(len(piece["id"]), np.int8)
                for column, text in zip(same, (key, name, commit), strict=True):
                    piece[column] = pa.DictionaryArray.from_arrays(zeros, [text])
                writer.write_table(pa.table(piece, schema))
    return sink.getvalue()


def _pieces(*columns: pa.ChunkedArray) -> list[slice]:
    """Runs of the columns' rows that are small enough to copy."""
    length, size = len(columns[0]), sum(column.nbytes for column in columns)
    step = max(1, _PIECE_BYTES * length // max(1, size))
    return [slice(start, start + step) for start in range(0, length, step)]


def _pairs(cells: Cells) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(cells.ids, cells.values, pa.scalar(" ", TEXT))
