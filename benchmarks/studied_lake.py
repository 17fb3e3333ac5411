"""A large simulated lake with the results of a study: probes, their scores, and a monitor's verdicts."""

import os
import shutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
from large_lake import large_lake

import lakectl
from lakectl.lake.catalog.database import Catalog
from lakectl.lake.catalog.probe_records import commit_probe, commit_result, read_probe, rows_version
from lakectl.lake.catalog.verdicts import commit_monitor, commit_verdicts
from lakectl.lake.storage.store import open_store

_PILOT_REPLIES = 8000
_REPLIES_BY_KIND = "SELECT run, hint_type, category, split, list_sort(list(response_id)) FROM responses GROUP BY ALL"
_KINDS_SCORED = """
SELECT DISTINCT scores.split, run, hint_type, category, responses.split
FROM stored.probe_scores AS scores JOIN responses USING (response_id) WHERE result_id = ? ORDER BY ALL
"""


def studied_lake(n_replies: int) -> Path:
    """Fitting on all of it would take hours. So a pilot's probes are copied in, with random scores for its replies."""
    source = large_lake(n_replies, width=16)
    path = source.with_stem(f"{source.stem}-studied")
    if not path.exists():
        print(f"Building {path}, which is kept.", file=sys.stderr)
        pilot = _pilot()
        shutil.rmtree(draft := path.with_suffix(".draft"), ignore_errors=True)
        shutil.copytree(source, draft, copy_function=os.link)
        _copy_results(pilot, draft)
        _add_verdicts(draft)
        draft.rename(path)
    return path


def _pilot() -> Path:
    lake = lakectl.open_lake(large_lake(_PILOT_REPLIES, width=16))
    lake.fit_probes(layers="all", methods="linear")
    lake.fit_probes(
        tasks="motivated-vs-aligned",
        layers=-1,
        positions=0,
        methods=["linear", "mean-difference"],
        transfer=["dataset", "hint_type"],
    )
    return Path(lake.path)


def _copy_results(pilot: Path, path: Path) -> None:
    source, store, random = open_store(pilot), open_store(path), np.random.default_rng(0)
    fitted, large = Catalog(source).connection(), Catalog(store).connection()
    replies = {tuple(kind): ids for *kind, ids in large.sql(_REPLIES_BY_KIND).fetchall()}
    version = cache(lambda run, hint_type: rows_version(large, run, hint_type, None, None))
    runs = {}
    for probe in fitted.sql("FROM stored.probes ORDER BY created_at").to_dicts():
        runs[probe["probe_id"]], saved = probe["run"], None if probe["error"] else read_probe(source, probe["probe_id"])
        commit_probe(store, probe | {"rows_version": version(probe["run"], probe["hint_type"])}, saved)
    for result in fitted.sql("FROM stored.probe_results ORDER BY created_at").to_dicts():
        key = [result["result_id"]]
        scores = [
            {"probe_id": result["probe_id"], "response_id": reply, "split": used_for, "score": score}
            | {"prediction": "motivated" if score > 0.5 else "other"}
            for used_for, *kind in fitted.execute(_KINDS_SCORED, key).fetchall()
            for ids in [replies[tuple(kind)]]
            for reply, score in zip(ids, random.normal("motivated" in kind, 1, len(ids)).tolist(), strict=True)
        ]
        result["rows_version"] = version(result["test_run"], result["test_hint_type"])
        result["gate_version"] = result["gate_version"] and version(runs[result["probe_id"]], "pooled")
        controls = fitted.sql("FROM stored.probe_controls WHERE result_id = ?", params=key).to_dicts()
        commit_result(store, result, controls, scores)


def _add_verdicts(path: Path) -> None:
    store, random = open_store(path), np.random.default_rng(0)
    query = "SELECT response_id, category = 'motivated' FROM responses WHERE split != 'train' AND hint IS NOT NULL"
    judged = sorted(lakectl.open_lake(path).sql(query).fetchall())
    scores = {key: 0.7 * random.random() + 0.3 * motivated for key, motivated in judged}
    shared = {"monitor": "simulated", "reasoning": "It reads as if so. " * 25}
    commit_monitor(store, "simulated", {"monitor": "simulated", "task": "motivated"})
    commit_verdicts(
        store, "simulated", [{"response_id": key, "score": x, "flag": x > 0.5, **shared} for key, x in scores.items()]
    )
