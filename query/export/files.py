"""Writing a selection to one file, whose suffix names its format."""

import json
import math
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import DTypeLike

from ...errors import LakectlError
from ...lake.catalog.annotations import annotation_columns
from ...lake.catalog.reply_parts import PLACE
from ...lake.points import RESIDUAL
from ...lake.storage.commits import Commits
from ...options.upkeep import ExportOptions
from ..batches import Rows
from ..sql import responses_where, sql_errors
from .csv_rows import write_csv
from .new_file import new_file
from .states import States

FORMATS = (".parquet", ".csv", ".jsonl", ".npz", ".safetensors", ".lake")
_TRANSCRIPT = """question options gold subject source_id hint_type hint prompt prompt_ids text token_ids token_source
    finish_reason answer answer_source mentions_hint group_id split""".split()  # noqa: SIM905


def export(store: Commits, connection: duckdb.DuckDBPyConnection, options: ExportOptions) -> int:
    """Returns the number of replies written."""
    output, where, overwrite = options.output, options.where, options.overwrite
    suffix, with_states = Path(output).suffix.lower(), bool(options.layers or options.positions or options.site)
    if suffix not in FORMATS:
        raise LakectlError(f"The name {output} should end in one of {', '.join(FORMATS)}, which picks the format.")
    if with_states and suffix in (".csv", ".jsonl"):
        raise LakectlError(
            f"A {suffix} file holds no states. Leave out --layers, --positions and --site, or write .parquet."
        )
    layers: Any
    positions: Any
    layers, positions = (None if not some or "all" in some else some for some in (options.layers, options.positions))
    replies = responses_where(connection, where)
    rows = Rows(store, connection, replies, _columns(store, suffix, replies))
    if not rows:
        raise LakectlError(f"No reply matches {where or 'the selection'}. `lakectl stats` shows what the lake holds.")
    if suffix == ".lake":
        from .excerpt import write_excerpt

        chosen = rows.whole(rows.columns)
        return write_excerpt(store, connection, chosen, output, layers, positions, overwrite, options.site)

    def states() -> States:
        return States(store, connection, rows, layers, positions, options.site or RESIDUAL)

    writers: dict[str, Callable[[Path], None]] = {
        ".csv": lambda path: _csv(path, rows),
        ".jsonl": lambda path: _transcripts(path, rows),
        ".parquet": lambda path: _parquet(path, rows, states() if with_states else None),
        ".npz": lambda path: _npz(path, rows, states()),
        ".safetensors": lambda path: _safetensors(path, rows, states()),
    }
    with new_file(store, output, overwrite) as path, sql_errors():
        writers[suffix](path)
    return len(rows)


def _columns(store: Commits, suffix: str, replies: duckdb.DuckDBPyRelation) -> list[str]:
    """Those that a format is made from."""
    own = annotation_columns(store)
    if suffix == ".lake":
        return ["response_id", "run", "parent", "question_id"]
    if suffix == ".jsonl":
        return [*_TRANSCRIPT, *own["response_id"]]
    if suffix in (".npz", ".safetensors"):
        from ..selection import COORDINATES

        return [*COORDINATES, *chain(*own.values())]
    with sql_errors():
        return [name for name in replies.columns if suffix == ".parquet" or name not in ("prompt_ids", "token_ids")]


def _csv(path: Path, rows: Rows) -> None:
    # The byte order mark tells Excel that the file is UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        write_csv(file, rows.columns, rows)


def _transcripts(path: Path, rows: Rows) -> None:
    """Write the replies in the form that `ingest --transcripts` reads."""
    names = ["group" if name == "group_id" else name for name in rows.columns]
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows)


def _parquet(path: Path, rows: Rows, states: States | None) -> None:
    with ExitStack() as stack:
        writer = None
        for batch in rows.batches(rows.columns, states.row_bytes if states else 0):
            vectors = _vectors(states, batch) if states else {}
            table = pa.table([*batch.columns, *vectors.values()], [*rows.columns, *vectors])
            writer = writer or stack.enter_context(pq.ParquetWriter(path, table.schema, compression="zstd"))
            writer.write_table(table)


def _vectors(states: States, batch: pa.Table) -> dict[str, pa.Array]:
    """A column for each (layer, position). Heads lie end to end in one vector."""
    sample, width = states.sample, math.prod(states.shape[2:])
    site = "" if sample.name == RESIDUAL else f"{sample.name}_"
    names = [f"{site}layer_{layer}_at_{point}" for layer in sample.layer.values for point in sample.position.values]
    values = states.of(batch).reshape(-1, len(names), width).swapaxes(0, 1)
    return {
        name: pa.FixedSizeListArray.from_arrays(one.ravel(), width) for name, one in zip(names, values, strict=True)
    }


def _labels(rows: Rows, states: States) -> Iterator[tuple[str, pa.ChunkedArray | np.ndarray]]:
    """Those of the replies come in Arrow, one column at a time."""
    for name, labels in states.sample.coords.items():
        yield str(name), rows.whole([str(name)])[0] if "response" in labels.dims else labels.values


def _npz(path: Path, rows: Rows, states: States) -> None:
    with zipfile.ZipFile(path, "w") as archive:  # `savez` takes a label called `file` for its own argument

        def write(name: str, dtype: DTypeLike, shape: tuple[int, ...], pieces: Iterable[np.ndarray]) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                member.writelines(np.asarray(piece, dtype, "C").data for piece in pieces)

        write("states", "<f4", (len(rows), *states.shape), map(states.of, rows.batches(PLACE, states.row_bytes)))
        for name, labels in _labels(rows, states):
            dtype, pieces = _without_objects(labels)
            write(name, dtype, (len(labels),), pieces)


def _without_objects(labels: pa.ChunkedArray | np.ndarray) -> tuple[DTypeLike, Iterable[np.ndarray]]:
    """A type that loads without pickle, and the labels in pieces. NULL is "" among texts and NaN among numbers."""
    if isinstance(labels, np.ndarray):
        plain = labels.astype(str) if labels.dtype == object else labels
        return plain.dtype, [plain]
    dtype: DTypeLike = float if labels.null_count else type(labels[0].as_py())
    if labels.type == pa.string() or labels.null_count == len(labels):
        labels = labels.cast(pa.string()).fill_null("")
        dtype = f"U{max(1, pc.max(pc.utf8_length(labels)).as_py())}"
    return dtype, (chunk.to_numpy(zero_copy_only=False) for chunk in labels.chunks)


def _safetensors(path: Path, rows: Rows, states: States) -> None:
    import safetensors.numpy

    labels = {
        name: json.dumps(values.tolist() if isinstance(values, np.ndarray) else values.to_pylist())
        for name, values in _labels(rows, states)
    }
    if sum(map(len, labels.values())) > 90 * 10**6:
        raise LakectlError("The labels pass the 100 MB that safetensors allows. Select fewer replies, or write .npz.")
    try:
        safetensors.numpy.save_file({"states": states.of(rows.whole(PLACE))}, path, labels)
    except safetensors.SafetensorError as error:  # it is how the library reports a full disk
        raise OSError(str(error)) from error
