"""The object that users hold. It joins the packages, and imports each only when it is needed."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .lake.catalog import Catalog, refresh_catalog_file
from .lake.runs import read_specs
from .lake.store import Location, open_store
from .query.labels import Point, find_run
from .query.sql import sql_errors
from .query.stats import category_stats
from .query.summaries import describe_runs, reply_pair

if TYPE_CHECKING:
    import duckdb
    import pandas as pd
    import xarray as xr

    from .probes.stored import StoredProbe


def open_lake(location: Location = None) -> Lake:
    """Open the lake at `location`, else at $ACTIVATION_LAKE, else at ./activations.lake."""
    return Lake(location)


class Lake:
    """A lake. Each call sees all that has been committed by then, also while an ingest is running."""

    def __init__(self, location: Location = None) -> None:
        self._store = open_store(location)
        self._catalog = Catalog(self._store)
        refresh_catalog_file(self._store)

    def __repr__(self) -> str:
        return f"<Lake {self.path}: {', '.join(self.runs) or 'no runs'}>"

    @property
    def path(self) -> Path:
        return self._store.folder.root

    @property
    def runs(self) -> list[str]:
        return self._store.names("run")

    def sql(self, query: str, params: Any = None) -> duckdb.DuckDBPyRelation:
        """Run DuckDB SQL over the views. `params` fill its `?` or `$name` placeholders."""
        with sql_errors():
            return self._catalog.connection().sql(query, params=params)

    def stats(self, by: str | Sequence[str] = (), where: str | None = None) -> duckdb.DuckDBPyRelation:
        """Counts and shares of the categories, by model, data set and hint type or by columns of `responses`."""
        return category_stats(self._catalog.connection(), [by] if isinstance(by, str) else by, where)

    def info(self) -> list[dict[str, Any]]:
        """For each run, its settings, counts and size."""
        return describe_runs(self._store, self._catalog.connection())

    def show(self, response_id: str) -> list[dict[str, Any]]:
        """The rows of a question's unhinted reply and of the named reply."""
        return reply_pair(self._catalog.connection(), response_id)

    def activations(self, run: str | None = None, array: str = "residual") -> xr.DataArray:
        """A run's states, lazily: (question, hint, layer, position, feature), NaN where there is no reply.

        With `array="anchor_residual"`, the fourth dimension is `anchor`.
        """
        from .query.lazy import run_array

        return run_array(self._store, find_run(read_specs(self._store), run), array)

    def select(
        self,
        where: str | duckdb.DuckDBPyRelation | None = None,
        layer: int | Sequence[int] | None = None,
        position: Point | Sequence[Point] | None = None,
        lazy: bool = False,
    ) -> xr.DataArray:
        """The states of the replies that match `where`: (response, feature), with their labels as coordinates.

        `where` is a condition on `responses`, or a result of `sql` with a `response_id` column, whose order
        is kept. A list, or leaving `layer` or `position` out, adds that dimension. A position may be an
        anchor's name; a reply that lacks the anchor is NaN.
        """
        from .query.selection import select

        return select(self._store, self._catalog.connection(), where, layer, position, lazy)

    def fit_probes(self, **choices: Any) -> pd.DataFrame:
        """Fit and store what the lake lacks of the probes that `choices` ask for, and return their results.

        `choices` are the fields of `lakectl.probes.SweepOptions`.
        """
        from .probes.options import SweepOptions
        from .probes.sweep import run_sweep

        return run_sweep(self._store, self._catalog, SweepOptions(**choices))

    def probe(self, probe_id: str) -> StoredProbe:
        """A stored probe, as an estimator that takes states as `select` gives them."""
        from .probes.stored import load_probe

        return load_probe(self._store, probe_id)
