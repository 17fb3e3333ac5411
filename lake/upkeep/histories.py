"""Comparing the values that cells have had in two lakes. A table has a row for each value, the oldest first."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import LakectlError
from ..catalog.cells import differ

Row = dict[str, Any]


def later_rows(
    ours: pa.Table, theirs: pa.Table, cell: Sequence[str], conflict: Callable[[Row, Row], str]
) -> np.ndarray:
    """Whether each of their rows continues the history that we have. The columns that name no `cell` hold its value.

    Where both lakes have changed a cell in their own ways and ended with different values, neither is the later one.
    That is refused, with the message that `conflict` gives for our last row and theirs.
    """
    if not len(ours) or not len(theirs):
        return np.ones(len(theirs), bool)
    numbers = _cell_numbers(pa.concat_tables([ours.select(cell), theirs.select(cell)]))
    our_cells, cells = np.split(numbers, [len(ours)])
    own, other = (_Histories(some, numbers.max() + 1) for some in (our_cells, cells))

    def unlike(our_rows: np.ndarray, their_rows: np.ndarray) -> np.ndarray:
        places = pa.chunked_array([our_rows])
        values = [name for name in ours.column_names if name not in cell]
        return np.any([differ(theirs[name].take(their_rows), ours[name], places).to_numpy() for name in values], axis=0)

    versions = other.versions()
    is_known = versions < own.lengths[cells]
    known = np.flatnonzero(is_known)
    forked = np.unique(cells[known][unlike(own.rows(cells[known], versions[known]), known)])
    ends = [side.rows(forked, side.lengths[forked] - 1) for side in (own, other)]
    if len(clashes := np.flatnonzero(unlike(*ends))):
        raise LakectlError(
            conflict(
                *(rows.take(last[clashes[:1]]).to_pylist()[0] for rows, last in zip((ours, theirs), ends, strict=True))
            )
        )
    return ~is_known & ~np.isin(cells, forked)


class _Histories:
    """Where the versions of each cell lie among one lake's rows. They are numbered from 0."""

    def __init__(self, cells: np.ndarray, n_cells: int) -> None:
        self.lengths = np.bincount(cells, minlength=n_cells)
        self._order, self._starts = np.argsort(cells, kind="stable"), self.lengths.cumsum() - self.lengths

    def rows(self, cells: np.ndarray, versions: np.ndarray) -> np.ndarray:
        return self._order[self._starts[cells] + versions]

    def versions(self) -> np.ndarray:
        versions = np.empty_like(self._order)
        versions[self._order] = np.arange(len(versions)) - self._starts.repeat(self.lengths)
        return versions


def _cell_numbers(cells: pa.Table) -> np.ndarray:
    numbers = np.zeros(len(cells), np.int64)
    for column in cells.columns:
        distinct = column.unique()
        numbers *= len(distinct)
        numbers += pc.index_in(column, distinct).to_numpy()
    # Columns that few rows have would leave most of the numbers unused.
    return np.unique(numbers, return_inverse=True)[1] if numbers.max() > len(numbers) else numbers
