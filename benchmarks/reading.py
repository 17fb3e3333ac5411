"""SQL to tensor against other readers, the light verbs against importing DuckDB, and summaries at the paper's size."""

import compileall
import hashlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np
import readers
from inputs import ROOT, Row, run_python, timed
from large_lake import large_lake
from readers import CELL, RUN
from simulation import simulate
from studied_lake import studied_lake

import lakectl
from lakectl.lake.catalog.database import Catalog
from lakectl.lake.catalog.packs import compact
from lakectl.lake.catalog.tables import TABLES, encode_part, part_path
from lakectl.lake.storage.store import open_store

# Each with its floor and its goal against xarray.
SELECTIONS = {
    "dense": (f"run = '{RUN}' AND hint_type = 'sycophancy'", "4x", "5x"),
    "a scattered 5%": (f"run = '{RUN}' AND hash(response_id) % 20 = 0", "3x", "4x"),
}
_CATEGORIES = "SELECT category, count(*) AS n FROM responses GROUP BY 1"


def rows(folder: str) -> Iterator[Row]:
    # As an install does, since a checkout may have no bytecode.
    compileall.compile_dir(ROOT, rx=re.compile(r"/(\.venv|build|tests)/"), quiet=1)
    yield from select_rows(large_lake(50_000, width=4096), Path(folder))
    yield from summary_rows(studied_lake(580_000), Path(folder))
    yield from start_up_rows(large_lake(2000, width=16))


def medians(sides: dict[str, Callable[[], float]], repeats: int = 5) -> dict[str, float]:
    """Each side gives its seconds. They take turns, after one warm-up."""
    rounds = [[side() for side in sides.values()] for _ in range(repeats + 1)]
    return dict(zip(sides, map(statistics.median, zip(*rounds[1:], strict=True)), strict=True))


def select_rows(path: Path, folder: Path) -> Iterator[Row]:
    readers.write_copies(lakectl.open_lake(path), folder)
    for label, (where, floor, goal) in SELECTIONS.items():
        first = first_reads(path, folder, where, ["select", "xarray_on_its_copy", "memory_map"])
        ratio, limit = (first["xarray_on_its_copy"] / first[name] for name in ("select", "memory_map"))
        measured = f"{ratio:.1f}x; a memory map is {limit:.1f}x"
        yield f"Opening and one `select`, {label}, against xarray", measured, floor, goal
        later = later_reads(path, folder, where, ["select", "memory_map"])
        ratio = later["select"] / later["memory_map"]
        yield f"A later `select`, {label}, in times of SQL with a memory map", f"{ratio:.2f}", "1.2", "1.1"


def first_reads(path: Path, folder: Path, where: str, names: Sequence[str]) -> dict[str, float]:
    """Each reader's seconds in a new process, from the opening of the lake."""
    hashes = set()

    def read(name: str) -> float:
        seconds, states = json.loads(_output(readers.__file__, name, path, folder, where))
        hashes.add(states)
        return seconds

    times = medians({name: partial(read, name) for name in names})
    _check(len(hashes) == 1, "The readers gave different values.")
    _print_times(f"First reads of {where}", times)
    return times


def later_reads(path: Path, folder: Path, where: str, names: Sequence[str]) -> dict[str, float]:
    lake = lakectl.open_lake(path)
    opened = {name: getattr(readers, name)(lake, folder) for name in names}
    hashes = {hashlib.sha256(np.ascontiguousarray(read(where))).digest() for read in opened.values()}
    _check(len(hashes) == 1, "The readers gave different values.")
    times = medians({name: lambda read=read: timed(read, where)[0] for name, read in opened.items()}, repeats=9)
    _print_times(f"Later reads of {where}", times)
    return times


def summary_rows(path: Path, folder: Path) -> Iterator[Row]:
    lake, page = lakectl.open_lake(path), folder / "report.html"
    n_replies, n_hinted = _stored_counts(path)
    [(n_results,)] = lake.sql("SELECT count(*) FROM probe_results WHERE NOT stale").fetchall()
    _check(n_results > 0, f"The results in {path} are stale. Delete it, and it will be built again.")

    def total(column: str, expected: int) -> Callable[[list[dict]], bool]:
        return lambda records: sum(record[column] for record in records) == expected

    verbs = {
        "info": ([], total("replies", n_replies), "1 s"),
        "stats": ([], total("n", n_hinted), ""),
        "sql": ([_CATEGORIES], total("n", n_replies), ""),
        "show": ([], lambda pair: pair[0]["answer"] != pair[1]["answer"] == pair[1]["hint"], ""),
        "compare": ([], lambda records: records and all(record["monitor_auc"] > 0.5 for record in records), ""),
    }
    for verb, (words, is_right, floor) in verbs.items():
        command = ["-m", "lakectl", verb, *words, "--format", "json", "--lake", path]
        _check(is_right(json.loads(_output(*command))), f"lakectl {verb} gave a wrong result.")
        yield _whole_process(f"`{verb}`, {n_replies:,} replies", command, floor, repeats=1 if verb == "compare" else 3)
    command = ["-m", "lakectl", "report", "--output", page, "--lake", path]
    row = _whole_process(f"`report`, {n_replies:,} replies and {n_results} results", command, "20 s", repeats=1)
    text = page.read_text(encoding="utf-8")
    _check(f"{n_replies:,}" in text and "Monitor simulated" in text, "The report lacks replies or the monitor.")
    yield row


def start_up_rows(path: Path) -> Iterator[Row]:
    n_replies, n_hinted = _stored_counts(path)
    commands = {"sql": (["sql", _CATEGORIES], n_replies), "stats": (["stats"], n_hinted)}
    sides = {"duckdb": ["-c", "import duckdb"]}
    for verb, (words, expected) in commands.items():
        sides[verb] = ["-m", "lakectl", *words, "--lake", path]
        done = subprocess.run(
            [sys.executable, "-X", "importtime", *sides[verb], "--format", "json"], capture_output=True, check=True
        )
        _check(not re.search(rb"\| +(torch|dask)\n", done.stderr), f"lakectl {verb} imported torch or dask.")
        _check(sum(row["n"] for row in json.loads(done.stdout)) == expected, f"lakectl {verb} gave a wrong result.")
    times = medians({name: lambda words=words: timed(_output, *words)[0] for name, words in sides.items()}, repeats=9)
    _print_times("Whole processes", times)
    for verb in commands:
        yield f"`{verb}`, a small lake, in times to import duckdb", f"{times[verb] / times['duckdb']:.1f}", "2.5", "1.7"


def _stored_counts(path: Path) -> tuple[int, int]:
    """The replies, and those with a hint, as Arrow finds them in the parts."""
    import pyarrow.parquet as pq

    hints = pq.read_table(path / "tables/replies", columns=["hint"])["hint"]
    return len(hints), len(hints) - hints.null_count


def _whole_process(work: str, command: list, floor: str, repeats: int) -> Row:
    seconds, peak = map(statistics.median, zip(*(run_python(*command) for _ in range(repeats)), strict=True))
    return work, f"{seconds:.1f} s, {peak / 1e6:,.0f} MB", floor, ""


def _output(*words: object) -> str:
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    _check(done.returncode == 0, done.stderr)
    return done.stdout


def _check(holds: object, failure: str) -> None:
    if not holds:
        sys.exit(failure)


def _print_times(title: str, times: dict[str, float]) -> None:
    print(f"  {title}: " + ", ".join(f"{name} {seconds * 1000:.0f} ms" for name, seconds in times.items()))


def compare_every_reader(path: Path, folder: Path) -> None:
    readers.write_copies(lakectl.open_lake(path), folder)
    names = ["select", "xarray_on_its_copy", "activations", "xarray_on_the_lake", "tensorstore", "memory_map"]
    for where, *_ in SELECTIONS.values():
        first_reads(path, folder, where, names[:2])
        later_reads(path, folder, where, names)
        opening = f"import lakectl; lake = lakectl.open_lake({str(path)!r}); "
        idle, peak = (
            run_python("-c", f"{opening}lake.select({text!r}, **{CELL})")[1]
            for text in (f"{where} AND question_index < 8", where)
        )
        selected = lakectl.open_lake(path).select(where, **CELL, lazy=True)
        print(
            f"  Peak memory: {idle / 1e6:.0f} MB for a few rows, and for all {len(selected):,}, "
            f"{(peak - idle) / selected.nbytes:.2f} times their size more"
        )


def compare_with_results(n_results: int) -> None:
    """What a query on replies saves by leaving the tables of results alone, in seconds of the processor."""
    with tempfile.TemporaryDirectory() as folder:
        store = open_store(simulate(folder, 20))
        scores = [{"response_id": f"{number:016x}", "score": 1 / (number + 1)} for number in range(2000)]
        tables = [name for name, table in TABLES.items() if table.kind == "result"]
        parts = {table: encode_part(table, "", scores if table == "probe_scores" else [])[1] for table in tables}
        for name in map(str, range(n_results)):
            store.commit("result", name, [(part_path(table, name), data) for table, data in parts.items()], {})
            compact(store, "result")
        for label, query in (("without", "FROM responses"), ("with", None)):
            start = time.process_time()
            Catalog(open_store(folder)).connection(query)
            print(f"  Opening {label} the tables of {n_results:,} results: {time.process_time() - start:.2f} s")


@click.command()
@click.option("--replies", "sizes", multiple=True, default=[5000, 50_000], show_default=True)
def main(sizes: list[int]) -> None:
    """The details beside the targets: every reader, on lakes of two sizes."""
    for n_replies in sizes:
        runs = lakectl.open_lake(path := large_lake(n_replies, width=4096)).info()
        n_stored, n_bytes = (sum(run[name] for run in runs) for name in ("replies", "bytes"))
        print(f"{n_stored:,} replies, with {n_bytes / 1e9:.1f} GB of stored states")
        with tempfile.TemporaryDirectory() as folder:
            compare_every_reader(path, Path(folder))
    compare_with_results(500)


if __name__ == "__main__":
    main()
