"""A selection's rows and states, a few at a time."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import duckdb
import numpy as np
import pyarrow as pa

from ...lake.catalog.reply_parts import PLACE, ReplyParts
from ...lake.catalog.tables import quoted
from ...lake.points import PointLabel
from ...lake.runs import read_spec
from ...lake.storage.commits import Commits

if TYPE_CHECKING:
    import xarray as xr

_LONG_COLUMNS = ("prompt", "text", "prompt_ids", "token_ids")
_BATCH_BYTES = 32 * 2**20
# Roughly what a row's long columns take: for its prompt, and for each token of its reply.
_PROMPT_BYTES, _TOKEN_BYTES = 2048, 8


class Rows:
    """The query is run once, so a condition that draws at random gives every column the same rows.

    Only the short columns are sorted and kept. The long ones are read for each batch.
    """

    def __init__(self, store: Commits, replies: duckdb.DuckDBPyRelation, columns: Sequence[str]) -> None:
        short = [
            name for name in dict.fromkeys([*columns, "response_id", "n_tokens", *PLACE]) if name not in _LONG_COLUMNS
        ]
        self.short = replies.select(", ".join(map(quoted, short))).order(", ".join(PLACE)).to_arrow_table()
        self._parts = ReplyParts(store)

    def batches(self, columns: Sequence[str], state_bytes: int = 0) -> Iterator[pa.Table]:
        """`state_bytes` are what the caller adds to each row."""
        long = [name for name in columns if name in _LONG_COLUMNS]
        n_tokens = self.short["n_tokens"].fill_null(0).to_numpy().astype(np.int64)
        sizes = state_bytes + _PROMPT_BYTES + _TOKEN_BYTES * n_tokens
        _, starts, counts = np.unique(sizes.cumsum() // _BATCH_BYTES, return_index=True, return_counts=True)
        for start, count in zip(starts, counts, strict=True):
            short = self.short.slice(start, count)
            stored = self._parts.rows(short, long) if long else short
            yield pa.table({name: (stored if name in long else short)[name] for name in columns})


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
        from ..selection import RowReader, select

        # One reply of each run shows whether the runs go together, and the labels and shape of all their states.
        firsts = rows.short.group_by("run", use_threads=False).aggregate([("response_id", "first")])
        ids = firsts["response_id_first"].to_pylist()
        self.sample: xr.DataArray = select(store, connection, ids, layers, points, True, site)
        self.shape = self.sample.shape[1:]
        self.row_bytes = self.sample.nbytes // len(ids)
        self._reader = RowReader.open(store, [read_spec(store, run).of_site(site) for run in firsts["run"].to_pylist()])

    def of(self, rows: pa.Table) -> np.ndarray:
        labels: list[Any] = [self.sample[axis].values.tolist() for axis in ("layer", "position")]
        return self._reader.read(rows.select(PLACE).to_pandas(), *labels).reshape(len(rows), *self.shape)
