"""From SQL to a tensor whose rows carry their labels."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import Any

import duckdb
import numpy as np
import pandas as pd
import xarray as xr

from ..errors import LakectlError
from ..lake.arrays.reader import StateReader
from ..lake.catalog.annotations import annotation_columns
from ..lake.catalog.database import responses_for
from ..lake.catalog.tables import quoted
from ..lake.points import RESIDUAL, PointLabel
from ..lake.runs import RunSpec, read_specs
from ..lake.storage.commits import Commits
from ..lake.storage.deleted import check_not_deleted
from ..runtime.memory import free_memory
from .labels import find_layer, find_point
from .sql import condition, sql_errors

COORDINATES = [
    *("response_id", "run", "model", "dataset", "question_id", "group_id", "split", "subject", "hint_type", "hint"),
    *("answer", "unhinted_answer", "gold", "category", "mentions_hint", "n_tokens", "finish_reason"),
]
LOCATION = ["run", "question_index", "hint_index"]
_LAZY_CHUNK_BYTES = 32 * 2**20  # of all layers and positions together
_LEAST_LAZY_ROWS = 128


@dataclass(frozen=True)
class RowReader:
    """Reads the states of rows of `responses`, each by its own place in its run's arrays."""

    readers: dict[str, StateReader]

    @classmethod
    def open(cls, store: Commits, specs: Sequence[RunSpec]) -> RowReader:
        """Open it after the rows are fetched, so that it knows every block that they came from."""
        return cls({spec.run: StateReader.open(store, spec) for spec in specs})

    def width(self, rows: pd.DataFrame) -> int:
        return self.readers[rows["run"].iloc[0]].spec.n_features

    def read(self, rows: pd.DataFrame, layers: Sequence[int], points: Sequence[PointLabel]) -> np.ndarray:
        """float32 (row, layer, point, feature), for rows that have the columns of `LOCATION`."""
        shape = (len(rows), len(layers), len(points), self.width(rows))
        if (needed := 4 * math.prod(shape)) > (free := free_memory()):
            raise LakectlError(
                f"The states of this selection, {shape}, take {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of "
                "memory are free. Name fewer rows, layers or positions, or pass lazy=True to `select`."
            )
        states = np.empty(shape, np.float32)
        cells = np.stack([rows[name].to_numpy(np.int64) for name in LOCATION[1:]], axis=1)
        codes, runs = pd.factorize(rows["run"].array, use_na_sentinel=False)  # quicker than `groupby`
        for code, run in enumerate(runs):
            members = np.flatnonzero(codes == code)
            self.readers[run].read_into(states, members, cells[members], layers, points)
        return states


def select(
    store: Commits,
    connection: duckdb.DuckDBPyConnection,
    where: Any,
    layer: int | Sequence[int] | None,
    position: PointLabel | Sequence[PointLabel] | None,
    lazy: bool,
    site: str = RESIDUAL,
) -> xr.DataArray:
    rows, labels, runs = selected_replies(store, connection, where)
    specs = [spec.of_site(site) for spec in runs]
    layers = _labels(specs, layer, "layers", find_layer)
    points = _labels(specs, position, "positions", find_point)
    reader = RowReader.open(store, specs)
    states = _lazily(reader, rows, layers, points) if lazy else reader.read(rows, layers, points)

    coordinates: dict[str, Any] = {name: xr.Variable("response", _plain(rows[name]), fastpath=True) for name in labels}
    anchored = any(isinstance(point, str) for point in points)
    coordinates |= {"layer": layers, "position": np.array(points, object if anchored else float)}
    dimensions = ["response", "layer", "position", "feature"]
    if head_shape := specs[0].head_shape:
        states, coordinates["head"] = states.reshape(*states.shape[:3], *head_shape), range(head_shape[0])
        dimensions.insert(3, "head")
    # Through a Dataset, since DataArray's constructor deep-copies every label, which takes longer than the read.
    array = xr.Dataset({"states": (dimensions, states)}, coordinates)["states"]
    array.name = site
    scalars = {"layer": layer, "position": position}
    return array.isel({name: 0 for name, label in scalars.items() if label is not None and _is_one(label)})


def selected_replies(
    store: Commits, connection: duckdb.DuckDBPyConnection, where: Any
) -> tuple[pd.DataFrame, list[str], list[RunSpec]]:
    """The rows with their `LOCATION`, the names of their labels, and their runs, which share one setup."""
    labels = [*COORDINATES, *(name for columns in annotation_columns(store).values() for name in columns)]
    rows = _rows(connection, where, labels)
    stored = read_specs(store)
    check_not_deleted(store, runs := rows["run"].unique())
    specs = [stored[run] for run in runs]
    if len({spec.setup for spec in specs}) > 1:
        listing = "".join(f"\n  {spec.run}: {spec.model}, {spec.settings.stored()}" for spec in specs)
        raise LakectlError(
            f"The selection mixes different models or settings:{listing}\n"
            f"Narrow it, for example with run = '{specs[0].run}'."
        )
    return rows, labels, specs


def _rows(connection: duckdb.DuckDBPyConnection, where: Any, labels: list[str]) -> pd.DataFrame:
    columns = ", ".join(map(quoted, dict.fromkeys(labels + LOCATION)))
    with sql_errors():
        source = responses_for(connection, where if isinstance(where, str) else "")
        table = f"SELECT {columns} FROM {source} AS responses"
        if where is not None and not isinstance(where, str):
            ids = _response_ids(where)
            texts = [one for one in ids if isinstance(one, str)]
            rows = _frame(connection.execute(f"{table} WHERE response_id IN (SELECT unnest(?::VARCHAR[]))", [texts]))
            places = pd.Index(rows["response_id"], object).get_indexer(ids if len(texts) == len(ids) else ids.map(str))
            if len(unknown := ids[places < 0]):
                raise LakectlError(f"No reply has the id {unknown.iloc[0]!r}. Take ids from `responses`.")
            rows = rows.take(places).reset_index(drop=True)
        else:
            order = ", ".join(LOCATION)
            rows = _frame(connection.execute(f"{table} WHERE {condition(connection, where)} ORDER BY {order}"))
    if rows.empty:
        raise LakectlError(
            f"No reply matches {where if isinstance(where, str) else 'the selection'}. "
            "`lakectl stats` shows what the lake holds."
        )
    return rows


def _frame(result: duckdb.DuckDBPyConnection) -> pd.DataFrame:
    """With texts as Python's own. `df` would convert them to Arrow's, and xarray needs them converted back."""

    def column(values: Any) -> pd.Series:
        if np.ma.is_masked(values):
            missing = pd.NA if values.dtype == bool else np.nan
            values = np.where(values.mask, missing, values.data)
        return pd.Series(np.asarray(values), dtype=values.dtype, copy=False)

    return pd.DataFrame({name: column(values) for name, values in result.fetchnumpy().items()}, copy=False)


def _response_ids(given: Any) -> pd.Series:
    """From a table that has them as a column, or from a list."""
    # Arrow tables and Hugging Face data sets have `column_names`; DuckDB's and pandas' have `columns`.
    columns = given.columns if isinstance(given, pd.DataFrame) else getattr(given, "column_names", None)
    if isinstance(given, duckdb.DuckDBPyRelation):
        columns = given.columns
    if columns is not None:
        if "response_id" not in columns:
            raise LakectlError(f"The table has the columns {list(columns)}. Add response_id to them.")
        given = (given.df() if isinstance(given, duckdb.DuckDBPyRelation) else given)["response_id"]
    if isinstance(given, Set | Mapping) or not isinstance(given, Iterable):
        raise LakectlError(
            f"`select` cannot take a {type(given).__name__}. Give a condition in SQL, a table with a response_id "
            "column, or a list of ids."
        )
    if hasattr(given, "to_pylist"):
        given = given.to_pylist()
    return pd.Series(np.asarray(given).tolist() if hasattr(given, "__array__") else list(given), dtype=object)


def _labels(specs: list[RunSpec], wanted: Any, axis: str, find: Any) -> list:
    """The labels to read, which every run must store. Left out, they are all that the runs share."""
    if wanted is None:
        wanted = [label for label in getattr(specs[0], axis) if all(label in getattr(spec, axis) for spec in specs)]
    labels = [wanted] if _is_one(wanted) else list(wanted)
    if not labels:
        raise LakectlError(f"There are no {axis} to read. Name some that each selected run stores.")
    found = [[find(spec, label) for label in labels] for spec in specs]  # raises for a run that lacks one
    return found[0]


def _plain(labels: pd.Series) -> np.ndarray:
    return np.require(labels.to_numpy(), requirements="W")


def _is_one(label: Any) -> bool:
    return np.ndim(label) == 0


def _lazily(reader: RowReader, rows: pd.DataFrame, layers: list[int], points: list[PointLabel]) -> Any:
    from .lazy import lazy_array  # dask takes a while to import

    width = reader.width(rows)
    return lazy_array(
        partial(_read_part, reader, rows[LOCATION], layers, points),  # no closure, so that it pickles for any worker
        shape=(len(rows), len(layers), len(points), width),
        chunks=(max(_LEAST_LAZY_ROWS, _LAZY_CHUNK_BYTES // (4 * width * len(layers) * len(points))), 1, 1),
    )


def _read_part(
    reader: RowReader, rows: pd.DataFrame, layers: list[int], points: list[PointLabel], *part: slice
) -> np.ndarray:
    return reader.read(rows.iloc[part[0]], layers[part[1]], points[part[2]])
