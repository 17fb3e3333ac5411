"""Storing probes and their results. A probe is JSON and safetensors, so loading one runs no code."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import duckdb
import numpy as np
import safetensors.numpy

from ...errors import LakectlError
from ..storage.commits import Commits
from .database import after_commit
from .packs import encode_rows
from .tables import arrow_schema, encode_part, part_path, timestamp

if TYPE_CHECKING:
    import pandas as pd

Row = Mapping[str, Any]
Saved = tuple[dict[str, Any], dict[str, np.ndarray]]  # a description, and arrays


def commit_probe(store: Commits, row: Row, saved: Saved | None) -> None:
    """`saved` is None for a fit that failed."""
    name, files = row["probe_id"], []
    if saved:
        description, arrays = saved
        weights = safetensors.numpy.save({key: np.asarray(array, order="C") for key, array in arrays.items()})
        files = list(zip(_paths(name), (json.dumps(description, indent=1).encode(), weights), strict=True))
    part = encode_part("probes", name, [{**row, "created_at": timestamp()}])
    store.commit("probe", name, [*files, part], {"error": row.get("error")})
    after_commit(store, "probe")


def commit_result(store: Commits, row: Row, controls: Sequence[Row] = (), scores: Sequence[pd.DataFrame] = ()) -> None:
    """A column that a table of `scores` leaves out is NULL."""
    import pyarrow as pa  # not at the top, since few of this module's users write

    name, schema = row["result_id"], arrow_schema("probe_scores")
    tables = [pa.table(dict(table.assign(result_id=name))) for table in scores]
    tables = [table.cast(pa.schema(map(schema.field, table.column_names))) for table in tables]
    scored = pa.concat_tables([schema.empty_table(), *tables], promote_options="default")
    files = [
        (part_path("probe_scores", name), encode_rows(scored)),
        encode_part("probe_controls", name, [{**control, "result_id": name} for control in controls]),
        encode_part("probe_results", name, [{**row, "created_at": timestamp()}]),
    ]
    store.commit("result", name, files, {})
    after_commit(store, "result")


def rows_version(
    connection: duckdb.DuckDBPyConnection, run: str, hint_type: str, target: str | None, where: str | None
) -> str:
    """It changes whenever the rows of this request may have. What was stored with another version is stale."""
    query = "SELECT rows_version_of(?::VARCHAR, ?::VARCHAR, ?::VARCHAR, ?::VARCHAR)"
    return connection.execute(query, [run, hint_type, target, where]).fetchall()[0][0]


def probe_failure(store: Commits, probe_id: str) -> str | None:
    """Why a stored probe could not be fitted, or None if it was."""
    return store.manifest("probe", probe_id)["details"]["error"]


def read_probe(store: Commits, probe_id: str) -> Saved:
    if not (probe_id.isalnum() and store.has("probe", probe_id)):
        raise LakectlError(
            f"The lake has no probe {probe_id!r}. `SELECT probe_id, task, layer FROM probes` lists those it has."
        )
    if failure := probe_failure(store, probe_id):
        raise LakectlError(f"The probe {probe_id} was never fitted. {failure}")
    description, weights = (store.read_file("probe", probe_id, path) for path in _paths(probe_id))
    return json.loads(description), safetensors.numpy.load(weights)


def _paths(probe_id: str) -> tuple[str, str]:
    return f"probes/{probe_id}.json", f"probes/{probe_id}.safetensors"
