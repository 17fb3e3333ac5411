"""Reading the states that a sweep's probes need, once for all probes that share a run and a place."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ...lake.points import HINT, HINT_STAND_INS
from ...lake.storage.commits import Commits
from ...query.selection import RowReader
from .identity import PlannedProbe, PlannedTest
from .plan import Place
from .rows import TaskRows
from .token_slice import TokenSlice

SliceKey = tuple[str, Place]  # a run, and where its states are read


@dataclass(frozen=True)
class Slice:
    rows: pd.Index  # numbers of rows of the run
    states: np.ndarray  # (row, layer, point, feature)
    n_heads: int = 1  # whose features lie end to end

    def at_head(self, head: int | None) -> Slice:
        """A view of one head's features, or for None, of all."""
        return self if head is None else Slice(self.rows, np.split(self.states, self.n_heads, axis=-1)[head])

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.states[self.rows.get_indexer_for(rows)]


AnySlice = Slice | TokenSlice


class SliceReader:
    def __init__(self, store: Commits, readers: Mapping[str, RowReader], locations: Mapping[str, pd.DataFrame]) -> None:
        """`readers` are by site. `locations` says, for each run, where each of its rows lies in its arrays."""
        self._store, self._readers, self._locations = store, readers, locations
        # A transfer to another run or position reads that slice's test rows alone, and many probes share them.
        self._test_rows = functools.lru_cache(maxsize=64)(self._read_test_rows)

    def own(self, key: SliceKey, probes: Iterable[PlannedProbe]) -> AnySlice | None:
        """All that these probes need of their own slice, with the test sets of other hint types. None if nothing."""
        wanted: set[TaskRows] = set()
        tested: set[TaskRows] = set()
        tables = []
        for probe in probes:
            if not probe.problem:
                wanted.add(probe.rows)
                tested.update(test.rows for test in probe.tests if test.extract.key == key)
            if probe.gate_rows is not None:
                tables.append(probe.gate_rows)
        tables += [rows.columns("unhinted_row") for rows in (*wanted, *(rows.only("test") for rows in tested - wanted))]
        return self.read(key, tables) if tables else None

    def for_test(self, probe: PlannedProbe, own: AnySlice, test: PlannedTest) -> AnySlice:
        if test.extract.key == probe.cell.extract.key:
            return own
        return self._test_rows(test.extract.key, test.rows).at_head(test.extract.place.head)

    def _read_test_rows(self, key: SliceKey, rows: TaskRows) -> AnySlice:
        return self.read(key, [rows.only("test").columns("unhinted_row")])

    def read(self, key: SliceKey, tables: Iterable[pd.DataFrame]) -> AnySlice:
        """The rows of `tables`, and their unhinted twins."""
        run, place = key
        reader = self._readers[place.site]
        spec = reader.readers[run].spec
        place = place.stored_in(spec)
        rows = np.unique(np.concatenate([part for table in tables for part in (table.index, table["unhinted_row"])]))
        locations = self._locations[run].loc[rows]
        if place.is_span:
            return TokenSlice.open(self._store, spec, place, locations)
        states = reader.read(locations, place.layers, place.points)
        stand_ins = [point for point in HINT_STAND_INS if point in spec.points]
        if HINT in place.points and stand_ins:
            at_hint = states[:, :, place.points.index(HINT)]
            if (lacking := np.isnan(at_hint[:, 0, 0])).any():
                at_hint[lacking] = reader.read(locations[lacking], place.layers, stand_ins[:1])[:, :, 0]
        return Slice(pd.Index(rows), states, spec.head_shape[0] if spec.head_shape else 1).at_head(place.head)
