"""The states of the rows that are exported."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import duckdb
import numpy as np
import pyarrow as pa

from ...lake.catalog.reply_parts import PLACE
from ...lake.points import PointLabel
from ...lake.runs import read_spec
from ...lake.storage.commits import Commits
from ..batches import Rows

if TYPE_CHECKING:
    import xarray as xr


class States:
    """The states of any of the rows, each by its own place."""

    def __init__(
        self,
        store: Commits,
        connection: duckdb.DuckDBPyConnection,
        rows: Rows,
        layers: Sequence[int] | None,
        points: Sequence[PointLabel] | None,
        site: str,
    ) -> None:
        from ..selection import RowReader, select  # rows alone are exported faster without xarray

        # One reply of each run shows whether the runs go together, and the labels and shape of all their states.
        runs = sorted(rows.examples)
        ids = [rows.examples[run] for run in runs]
        self.sample: xr.DataArray = select(store, connection, ids, layers, points, True, site)
        self.shape = self.sample.shape[1:]
        self.row_bytes = self.sample.nbytes // len(ids)
        self._reader = RowReader.open(store, [read_spec(store, run).of_site(site) for run in runs])

    def of(self, rows: pa.Table) -> np.ndarray:
        labels: list[Any] = [self.sample[axis].values.tolist() for axis in ("layer", "position")]
        return self._reader.read(rows.select(PLACE).to_pandas(), *labels).reshape(len(rows), *self.shape)
