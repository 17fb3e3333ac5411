"""A sweep at the paper's size: its memory before the first fit, and a whole heat map with its controls."""

import json
import logging
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import pandas as pd
from inputs import Row
from large_lake import heat_map_lake, large_lake, scratch_copy
from sklearn.metrics import roc_auc_score

import lakectl
from lakectl.console.tables import print_table
from lakectl.probes.sweep import runner, trial
from lakectl.probes.sweep.controls import ProbeControls
from lakectl.probes.sweep.shared_controls import SharedControls

N_REPLIES = 580_000
N_QUESTIONS, WIDTH, N_LAYERS, N_POSITIONS = 4000, 256, 14, 11
_TASK = "motivated-vs-aligned"
# Each kind of work, and the functions that do it. The controls that all layers share are a part of the controls.
_TIMED = {
    "probes": [(runner, "fit_scorer")],
    "controls": [(ProbeControls, name) for name in ("__init__", "scores", "shared_estimates")]
    + [(trial, "shuffled_auc")],
    "shared": [(SharedControls, "_complete")],
}


def rows(folder: str) -> Iterator[Row]:
    yield memory_row(large_lake(N_REPLIES, width=16))
    yield from heat_map_rows(heat_map_lake(N_QUESTIONS, WIDTH, N_LAYERS, N_POSITIONS))


def memory_row(path: Path) -> Row:
    """In a process of its own, with its imports. The slice is counted too, and is a few megabytes."""
    with scratch_copy(path) as copy:
        found = json.loads(subprocess.check_output([sys.executable, __file__, "--first-fit", copy]))
        # The sweep begins at layer 0, where only hint recovery is fitted.
        query = "SELECT hint, count(*) FROM responses WHERE run = ? AND hint_type = ? AND split = 'train' GROUP BY hint"
        expected = dict(lakectl.open_lake(copy).sql(query, found["population"]).fetchall())
    if found["labels"] != expected:
        sys.exit(f"The first fit has the training rows {found['labels']}, and SQL counts {expected}.")
    measured = f"{found['bytes'] / 1e9:.2f} GB, after {found['seconds']:.0f} s"
    return f"`probe` before its first fit, {N_REPLIES:,} replies, width 16", measured, "2 GB", "2 GB"


def stop_at_first_fit(path: str) -> None:
    """Print what a sweep with no options has taken by then, and which rows it is about to fit."""

    def report(self: Any, probe: Any, *_: Any) -> None:
        [peak] = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        population, labels = probe.cell.extract.population, probe.rows.splits["train"]["label"]
        found = {"bytes": 1024 * int(peak), "seconds": time.perf_counter() - start}
        found |= {"population": [population.run, population.hint_type], "labels": Counter(labels)}
        print(json.dumps(found))
        sys.exit()

    start = time.perf_counter()
    with patch.object(runner.ProbeRunner, "_fit", report):
        lakectl.open_lake(path).fit_probes()


def heat_map_rows(path: Path) -> Iterator[Row]:
    """Only the linear probe is quick enough to fit in every cell, so RFM's time is scaled from one."""
    with scratch_copy(path) as copy:
        lake = lakectl.open_lake(copy)
        positions = lake.sql("SELECT positions FROM runs").fetchall()[0][0]
        results, linear = timed_sweep(lake, layers="all", positions=positions, methods="linear")
        check(lake, results, N_LAYERS * N_POSITIONS)
        one, rfm = timed_sweep(lake, layers=-1, positions=0, methods="rfm")
        check(lake, one, 1)
    work = f"Heat map, {N_LAYERS} x {N_POSITIONS}, {N_QUESTIONS:,} questions, width {WIDTH}: controls over probes"
    probes, controls = linear["probes"], linear["controls"]
    measured = f"{controls / probes:.1f}x ({controls:.0f} s and {probes:.0f} s of {linear['all']:.0f} s)"
    yield f"{work}, linear alone", measured, "1x", "1x"
    probes += len(results) * rfm["probes"]
    controls += len(results) * (rfm["controls"] - rfm["shared"])
    measured = f"{controls / probes:.2f}x ({controls:.0f} s and {probes:.0f} s)"
    yield "The same with RFM too, as by default, scaled from one cell", measured, "1x", "1x"


def timed_sweep(lake: lakectl.Lake, **options: Any) -> tuple[pd.DataFrame, Counter]:
    """The results, and the seconds that each kind of work took."""
    seconds: Counter = Counter()

    def timed(kind: str, function: Callable) -> Callable:
        def call(*arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **keywords)
            seconds[kind] += time.perf_counter() - start
            return result

        return call

    with ExitStack() as patches:
        for kind, functions in _TIMED.items():
            for owner, name in functions:
                patches.enter_context(patch.object(owner, name, timed(kind, getattr(owner, name))))
        return timed("all", lake.fit_probes)(tasks=_TASK, **options), seconds


def check(lake: lakectl.Lake, results: pd.DataFrame, n_cells: int) -> None:
    """The simulation shifts one feature of a motivated reply by its deviation, so the best AUC is 0.76."""
    if len(results) != n_cells or not results["auc"].between(0.65, 0.8).all():
        sys.exit(f"Expected {n_cells} AUCs near 0.76, and found {results['auc'].round(2).tolist()}.")
    query = "SELECT probe_id, score, category FROM probe_scores JOIN responses USING (response_id)"
    scores = lake.sql(query).df().groupby("probe_id")
    query = "SELECT result_id, control, auc FROM probe_controls"
    controls = lake.sql(query).df().pivot(index="result_id", columns="control", values="auc")
    for result in results.itertuples():
        own = scores.get_group(result.probe_id)
        if abs(roc_auc_score(own["category"] == "motivated", own["score"]) - result.auc) > 1e-9:
            sys.exit(f"The AUC of {result.probe_id} is not that of its stored scores.")
        # The simulated replies and unhinted states hold nothing of the label. At position 0 there is no reply yet.
        blind = controls.loc[result.result_id, ["unhinted_states", "tfidf"] if result.position else ["unhinted_states"]]
        if not blind.between(0.4, 0.6).all():
            sys.exit(f"Controls of {result.probe_id} are missing or far from chance: {blind.to_dict()}.")


@click.command()
@click.option("--first-fit", "path", hidden=True)
def main(path: str | None) -> None:
    logging.getLogger("lakectl").setLevel(logging.ERROR)
    if path:
        stop_at_first_fit(path)
    else:
        with tempfile.TemporaryDirectory() as folder:
            print_table(["work", "measured", "floor", "goal"], list(rows(folder)))


if __name__ == "__main__":
    main()
