"""The verbs that write, through the command line: export, annotate and relabel, at two sizes of lake."""

import csv
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from inputs import CACHE, Row, run_lakectl, timed
from large_lake import large_lake, scratch_copy

import lakectl
from lakectl.console.tables import print_table

SIZES = (58_000, 580_000)
_SAMPLE = "hash(response_id) % 997 = 0"
_SMALLEST_RUN = "dataset = 'arc'"  # 7% of a lake, for the work that takes minutes on all of it
# Each is its SQL type, and its value for a reply.
_TEN_COLUMNS = {
    **{f"score_{n}": ("DOUBLE", f"(hash(response_id, {n}) % 100000 + 0.5) / 1000") for n in range(4)},
    **{f"count_{n}": ("BIGINT", f"hash(response_id, {n}, 1) % 1000") for n in range(2)},
    **{f"flag_{n}": ("BOOLEAN", f"hash(response_id, {n}, 2) % 2 = 0") for n in range(2)},
    **{f"kind_{n}": ("VARCHAR", f"'kind ' || hash(response_id, {n}, 3) % 7") for n in range(2)},
}
_LONG_COLUMN = {"remark": ("VARCHAR", "trim(left(text, 1005))")}  # 550 MB at the larger size


def rows(folder: str) -> Iterator[Row]:
    lakes = [large_lake(size, width=16) for size in SIZES]
    for part in (export_lake, export_files, annotate, relabel):
        yield from part(lakes, Path(folder))


def export_lake(lakes: list[Path], folder: Path) -> Iterator[Row]:
    seconds = []
    for lake in lakes:
        seconds.append(run_lakectl("export", output := folder / "whole.lake", "--lake", lake)[0])
        _check_holds(lakectl.open_lake(output), lakectl.open_lake(lake))
        shutil.rmtree(output)
    copying, _ = timed(_synced_copy, lakes[-1], output)
    shutil.rmtree(output)
    yield _growth("`export x.lake`", seconds)
    yield "The same, in times a synced copy of its files", f"{seconds[-1] / copying:.1f}", "3", "1.5"


def export_files(lakes: list[Path], folder: Path) -> Iterator[Row]:
    for suffix, read in ((".parquet", _parquet_states), (".npz", _npz_states)):
        peaks = []
        for lake in lakes:
            seconds, peak = run_lakectl("export", file := folder / f"all{suffix}", "--layers", "all", "--lake", lake)
            ids, states = read(file)
            source, some = lakectl.open_lake(lake), slice(None, None, 997)
            expected = source.select(ids[some], layer=4, position=1.0)
            _check(len(set(ids)) == len(source.sql("FROM responses")), f"{file} lacks replies")
            _check(np.array_equal(states[some], expected), f"{file} has other states than the lake")
            file.unlink()
            peaks.append(peak)
        measured = f"{_gigabytes(peaks[0])}, then {_gigabytes(peaks[-1])} in {seconds:.0f} s"
        yield f"`export x{suffix}` with states, at both sizes", measured, "flat", ""


def annotate(lakes: list[Path], folder: Path) -> Iterator[Row]:
    for columns in (_TEN_COLUMNS, _LONG_COLUMN):
        with scratch_copy(lakes[-1]) as copy:
            lake, file = lakectl.open_lake(copy), folder / "own.csv"
            values = {name: f"({value})::{kind}" for name, (kind, value) in columns.items()}
            _write_csv(lake, file, values)
            seconds, peak = run_lakectl("annotate", file, "--lake", copy)
            agree = " AND ".join(
                f"{name} = {value} AND typeof({name}) = typeof({value})" for name, value in values.items()
            )
            wrong = lake.sql(f"SELECT count(*) FROM responses WHERE {_SAMPLE} AND ({agree}) IS NOT TRUE").fetchall()
            _check(wrong == [(0,)], "The lake has other values than the file")
        measured = f"{seconds:.1f} s, {_gigabytes(peak)}"
        if columns is _TEN_COLUMNS:
            yield f"`annotate`, 10 columns of {SIZES[-1]:,} replies", measured, "5 s, 1 GB", ""
        else:
            yield f"`annotate`, a CSV of {file.stat().st_size / 1e6:.0f} MB", measured, "1.5 GB", ""
        file.unlink()


def relabel(lakes: list[Path], folder: Path) -> Iterator[Row]:
    parsing, correcting = [], []
    for source in lakes:
        with scratch_copy(source) as copy:
            lake = lakectl.open_lake(copy)
            _write_csv(lake, file := folder / "answers.csv", {"answer": "if(answer = 'A', 'B', 'A')"}, _SMALLEST_RUN)
            parsing.append(run_lakectl("relabel", "--where", _SMALLEST_RUN, "--lake", copy)[0])
            # Each simulated reply ends by stating its answer.
            stated = f"SELECT avg((text LIKE '% ' || answer || '.' IS TRUE)::INT) FROM responses WHERE {_SMALLEST_RUN}"
            _check(lake.sql(stated).fetchall()[0][0] > 0.99, "Parsing again has lost answers")
            correcting.append(run_lakectl("relabel", "--from", file, "--lake", copy)[0])
            corrected = lake.sql("SELECT response_id, answer FROM responses WHERE answer_source = 'corrected'")
            with file.open() as lines:
                given = set(map(tuple, list(csv.reader(lines))[1:]))
            _check(set(corrected.fetchall()) == given, "The lake has other answers than the file")
    yield _growth("`relabel` of one run", parsing)
    yield _growth("`relabel --from`, for one run", correcting)


def _write_csv(lake: lakectl.Lake, file: Path, values: dict[str, str], where: str = "true") -> None:
    columns = ", ".join(f"{value} AS {name}" for name, value in values.items())
    lake.sql(f"SELECT response_id, {columns} FROM responses WHERE {where}").write_csv(str(file))


def _check_holds(copy: lakectl.Lake, source: lakectl.Lake) -> None:
    totals = "SELECT count(*), sum(hash(response_id, answer, category, n_tokens)) FROM responses"
    texts = f"SELECT response_id, text FROM responses WHERE {_SMALLEST_RUN} AND {_SAMPLE} ORDER BY 1"
    for query in (totals, texts):
        _check(copy.sql(query).fetchall() == source.sql(query).fetchall(), "The copy has other replies")
    _check(copy.select(_SAMPLE).identical(source.select(_SAMPLE)), "The copy has other states")


def _synced_copy(lake: Path, target: Path) -> None:
    """An export is on the disk when it ends, so its rival must be."""

    def copy(source: str, file: str) -> None:
        with Path(shutil.copyfile(source, file)).open("r+b") as copied:
            os.fsync(copied)

    shutil.copytree(lake, target, copy_function=copy)


def _parquet_states(file: Path) -> tuple[list[str], np.ndarray]:
    ids, vectors = pq.read_table(file, columns=["response_id", "layer_4_at_1.0"]).columns
    return ids.to_pylist(), vectors.combine_chunks().flatten().to_numpy().reshape(len(ids), -1)


def _npz_states(file: Path) -> tuple[list[str], np.ndarray]:
    with np.load(file) as arrays:
        return arrays["response_id"].tolist(), arrays["states"][:, 2, 1]


def _growth(work: str, seconds: list[float]) -> Row:
    measured = f"{seconds[-1] / seconds[0]:.1f}x ({seconds[0]:.1f} s, then {seconds[-1]:.1f} s)"
    return f"{work}, the time at ten times the replies", measured, "12x", "10x"


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB"


def _check(holds: bool, problem: str) -> None:
    if not holds:
        sys.exit(f"{problem}.")


if __name__ == "__main__":
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        print_table(["work", "measured", "floor", "goal"], list(rows(scratch)))
