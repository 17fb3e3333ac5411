"""Small lakes to delete from and to merge, and stopping those two verbs at every write."""

import json
import os
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from faults import before_each_change
from simulation import make_spec, planted, simulate

import lakectl
from lakectl.lake.catalog.annotations import commit_annotations
from lakectl.lake.catalog.answers import commit_labels
from lakectl.lake.catalog.verdicts import commit_monitor, commit_verdicts
from lakectl.lake.storage import folder
from lakectl.lake.storage.store import open_store

SECRET = "pilot-secret"
PROBE = {"tasks": "motivated-vs-rest", "layers": 2, "methods": "linear"}
VIEWS = (
    "SELECT * EXCLUDE (created_at) FROM runs",
    "FROM responses",
    "FROM questions",
    "SELECT * EXCLUDE (created_at) FROM answer_history",
    "FROM monitor_scores",
    "SELECT probe_id, stale FROM probes",
    "SELECT result_id, auc, stale FROM probe_results",
    "FROM result_scores",
)


def add_run(path, run, n_questions, **how):
    """The run `pilot` has the secret in its questions and its replies."""
    secret = {"topic": SECRET, "edit": lambda row: {"text": f"{SECRET} reply"}} if run == "pilot" else {"topic": run}
    spec = make_spec(run, dataset=run, block_size=24, chunk_size=24, positions=[0.0], layers=[2])
    return simulate(path, n_questions, spec=spec, states=planted("motivated"), **secret | how)


def add_labels(path):
    """Answers, columns and verdicts for every run, in commits that the runs share. The later answer must win."""
    store, lake = open_store(path), lakectl.open_lake(path)
    query = (
        "SELECT min(response_id), run, min(question_id) FROM responses WHERE hint IS NOT NULL GROUP BY run ORDER BY 1"
    )
    replies = lake.sql(query).fetchall()
    notes = {run: SECRET if run == "pilot" else "fine" for _, run, _ in replies}
    for answer in "AB":
        rows = [
            {"response_id": key, "run": run, "answer": answer, "answer_source": "corrected"} for key, run, _ in replies
        ]
        commit_labels(store, rows)
    commit_annotations(store, "response_id", {key: {"note": notes[run], f"of_{run}": "1"} for key, run, _ in replies})
    commit_annotations(store, "question_id", {question: {"topic": notes[run]} for _, run, question in replies})
    commit_monitor(store, "abcdef", {"monitor": "judge@abcdef", "task": "motivated"})
    verdict = {"monitor": "judge@abcdef", "score": 0.5, "flag": True}
    commit_verdicts(
        store, "abcdef", [verdict | {"response_id": key, "reasoning": notes[run]} for key, run, _ in replies]
    )
    return path


def everything(path):
    """All that a user can read of a lake, in a form that compares."""
    lake = lakectl.open_lake(path)
    tables = [lake.sql(query).to_dicts() for query in VIEWS]
    rows = [sorted(repr(sorted(row.items())) for row in table) for table in tables]
    return rows, {run: np.nan_to_num(lake.select(f"run = '{run}'").values).tobytes() for run in lake.runs}


def holds(data, text):
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        return text in str(pq.ParquetFile(pa.BufferReader(data)).read().to_pydict())
    return text.encode() in data


def files_with(folder, text):
    return [file for file in Path(folder).rglob("*") if file.is_file() and holds(file.read_bytes(), text)]


def committed(path):
    """The parts and the manifests of all commits but packs, which are derived."""
    files = [*path.glob("tables/*/*"), *path.glob("commits/*/*")]
    return {file.relative_to(path): file.read_bytes() for file in files if file.parent.name != "pack"}


def kill_at_every_write(path, act, scratch, every=1):
    """Counts the moments, the different disks that were checked, and those that held the old lake and the new one.

    A kill leaves the disk as it is at that moment, so one run gives a copy of what each kill would leave. Each copy
    must be whole once it has been opened, and the same command must finish the last one that holds the old lake.
    """
    old, at_first, moments, copies = everything(path), committed(path), count(), {}

    def keep_a_copy():
        if next(moments) % every == 0:
            files = (os.path.join(parent, name) for parent, _, names in os.walk(path) for name in names)  # noqa: PTH118
            disk = frozenset((file, os.stat(file).st_ino, os.stat(file).st_size) for file in files)  # noqa: PTH116
            if disk not in copies:  # a sync, for one, leaves the same files
                copies[disk] = shutil.copytree(path, scratch / str(len(copies)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(open_store(path).folder), "each", lambda _, do, items: list(map(do, items)))
        patch.setattr(folder, "_WRITES_AT_ONCE", 1)  # the disk must hold still while it is copied
        before_each_change(patch, keep_a_copy)
        act(path)
    new, found, checked = everything(path), [], {}
    assert new != old
    for copy in copies.values():
        # An earlier lakectl cannot finish the change, so it must refuse a lake that is in the middle of it.
        assert json.loads((copy / "lake.json").read_text())["format"] == 2 or committed(copy) in (
            at_first,
            committed(path),
        )
        open_store(copy)
        files = [file for file in copy.rglob("*") if file.is_file() and file.relative_to(copy).parts[0] != "staging"]
        content = frozenset((file.relative_to(copy), file.read_bytes()) for file in files)
        if content not in checked:  # two lakes with the same bytes read the same
            checked[content] = [old, new].index(everything(copy))
            assert lakectl.open_lake(copy).verify()["ok"]
        found.append(checked[content])
        assert not (found[-1] and list(copy.glob("staging/revision*/*")))
    assert found == sorted(found)
    last_old = list(copies.values())[found.count(0) - 1]
    act(last_old)
    assert (everything(last_old), list(last_old.glob("staging/revision*"))) == (new, [])
    return next(moments), len(found), found.count(0), found.count(1)
