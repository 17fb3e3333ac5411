"""The stored tables: their columns, and the Parquet parts that commits add to them."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple


class Table(NamedTuple):
    kind: str  # each commit of this kind adds exactly one part
    columns: dict[str, str]  # name -> DuckDB type


def _typed(column_type: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), column_type)


TABLES = {
    "runs": Table(
        "run",
        _typed("VARCHAR", "run model revision dataset setup settings versions zarr_path created_at")
        | {"layers": "INTEGER[]", "positions": "DOUBLE[]", "anchors": "VARCHAR[]"}
        | _typed("INTEGER", "n_layers n_features"),
    ),
    "questions": Table(
        "plan",
        _typed("VARCHAR", "run question_id question gold split subject source_id")
        | {"options": "VARCHAR[]", "question_index": "INTEGER"},
    ),
    "replies": Table(
        "block",
        _typed("VARCHAR", "response_id run question_id hint_type hint prompt text")
        | _typed("VARCHAR", "answer answer_source finish_reason")
        | {"mentions_hint": "BOOLEAN"}
        | _typed("INTEGER", "n_tokens before_answer_token think_end_token question_index hint_index")
        | _typed("INTEGER[]", "position_tokens prompt_ids token_ids"),
    ),
    "probes": Table(
        "probe",
        _typed("VARCHAR", "probe_id cell run task hint_type anchor combine method recipe selection")
        | _typed("VARCHAR", "settings lost error created_at")
        | _typed("INTEGER", "layer n_train n_validation")
        | _typed("DOUBLE", "position validation_auc validation_accuracy threshold")
        | {"layers": "INTEGER[]", "points": "VARCHAR[]"}
        | _typed("BOOLEAN", "balanced with_mentions"),
    ),
    "probe_results": Table(
        "result",
        _typed("VARCHAR", "result_id probe_id test_run test_hint_type test_anchor test_selection")
        | _typed("VARCHAR", "metric class_counts lost control error created_at")
        | _typed("DOUBLE", "test_position auc auc_low auc_high accuracy accuracy_low accuracy_high")
        | _typed("DOUBLE", "balanced_accuracy recall_at_1 recall_at_5 auc_right_hints auc_wrong_hints")
        | _typed("INTEGER", "n_test n_questions n_positive n_negative")
        | {"transfer": "BOOLEAN"},
    ),
    "probe_controls": Table(
        "result",
        _typed("VARCHAR", "result_id control error") | _typed("DOUBLE", "auc accuracy margin margin_low margin_high"),
    ),
    "probe_scores": Table(
        "result",
        _typed("VARCHAR", "result_id probe_id response_id prediction") | {"score": "DOUBLE", "split": "VARCHAR"},
    ),
}


def timestamp() -> str:
    """Now, as text that sorts by time."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


def part_path(table: str, commit: str) -> str:
    return f"tables/{table}/{commit}.parquet"


def encode_part(table: str, commit: str, rows: Sequence[Mapping[str, Any]]) -> tuple[str, bytes]:
    """The path and bytes of a commit's part of `table`. A column that a row leaves out is NULL."""
    import pyarrow as pa  # not at the top: SQL starts faster without it
    import pyarrow.parquet as pq

    columns = TABLES[table].columns
    if unknown := {name for row in rows for name in row} - set(columns):
        raise KeyError(f"{table} has no columns {sorted(unknown)}")
    types = {"VARCHAR": pa.string(), "INTEGER": pa.int32(), "DOUBLE": pa.float64(), "BOOLEAN": pa.bool_()}
    types |= {f"{name}[]": pa.list_(item) for name, item in types.items()}
    schema = pa.schema({name: types[column_type] for name, column_type in columns.items()})
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, schema), sink, compression="zstd", write_page_checksum=True)
    return part_path(table, commit), sink.getvalue().to_pybytes()
