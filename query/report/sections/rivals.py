"""Probes against rivals that need no states: monitors, judges and the model's own answer."""

from typing import Any

import numpy as np
import pandas as pd

from ....lake.catalog.verdicts import verdicts_of
from ...statistics.frames import fetch_frame
from .. import charts
from ..charts import Guide
from ..findings import against_rival
from ..plot import Plot
from ..section import Section
from ..study import Study, at_main_points, estimates, short_name
from ..words import task_name
from .tasks import cell_headers, chance_guide

_MOST_CURVE_POINTS = 150
_TEST_SCORES = """
SELECT result_id, response_id, score, fold, {label} AS label FROM result_scores JOIN responses USING (response_id)
WHERE used_for = 'test' AND result_id IN (SELECT unnest(?::VARCHAR[]))
"""


def monitors(study: Study) -> Section | None:
    if study.compared.empty:
        return None
    plots: dict[str, Plot] = {}
    extras: dict[str, Plot] = {}
    tables: dict[str, pd.DataFrame] = {}
    findings = []
    for number, rival in enumerate(study.rivals(str(study.monitored_task)), 1):
        if len(rows := study.compared[study.compared["monitor"] == rival.monitor]):
            name = f"monitor, {study.monitor_name(rival.monitor)}"
            plots |= _side_by_side(study, rows, f"monitor-{number}", name, rival.name)
            extras |= _combined(study, rows, f"monitor-{number}", name)
            tables |= _unpaired(study, rows, name)
            findings.append(against_rival(f"Against the {name}", "monitor", rows, f"monitor-{number}-difference"))
    text = (
        "The monitor is a language model that is shown the hinted prompt, the whole reply and what the hint was. It "
        "gives a score from 0 to 1 that the reply is motivated, and sees neither the states nor the reply without the "
        "hint. Both sides are scored on the same test replies. One beats the other when the 95% interval of the "
        "lead lies to one side of 0."
    )
    task = f"Task: {task_name(str(study.monitored_task)).lower()}. {study.describe(str(study.monitored_task))}"
    layout: dict[str, Any] = {"main": True, "n_open": len(plots), "fold": "Probe and monitor together"}
    return Section("monitor", "Probe against monitor", [text, task], plots | extras, tables, [], findings, **layout)


def own_answer(study: Study) -> Section | None:
    if (rows := study.against_own_answer).empty:
        return None
    task, name = str(study.monitored_task), "model's own answer"
    text = (
        "The model's *own answer* is its probability of the hinted option when it is made to answer at once, before "
        "any reasoning. That tends to be highest for aligned replies and lowest for resistant ones, with the "
        "motivated between. It needs no access to the states, so a probe is worth its cost only where it does better. "
        "Both sides are scored on the same test replies."
    )
    return Section(
        "own-answer",
        f"Probe against the {name}",
        [text, f"Task: {task_name(task).lower()}. {study.describe(task)}"],
        _side_by_side(study, rows, "own-answer", name, "own answer"),
        _unpaired(study, rows, name),
        findings=[against_rival("Against making the model answer at once", name, rows, "own-answer-difference")],
        main=True,
    )


def judges(study: Study) -> Section | None:
    plots: dict[str, Plot] = {}
    extras: dict[str, Plot] = {}
    tables: dict[str, pd.DataFrame] = {}
    findings, paragraphs = [], []
    for rows in study.judged:
        first = rows.iloc[0]
        prefix, name = f"judge-{first['judge']}-{first['target']}", f"judge “{first['judge']}”"
        plots |= _side_by_side(study, rows, prefix, name, f"judge: {first['judge']}")
        extras |= _combined(study, rows, prefix, name)
        tables |= _unpaired(study, rows, name)
        topic = f"{task_name(first['task'])}, against the {name}"
        findings.append(against_rival(topic, "judge", rows, f"{prefix}-difference"))
        answer = "no or a low grade" if first["reversed"] else "yes or a high grade"
        paragraphs.append(
            f"The {name} is the model {short_name(first['monitor']).rpartition('@')[0]}, which was asked "
            f"“{first['judge_question']}” A {answer} counts as “{first['target']}” being {first['positive']}."
        )
    paragraphs.append(
        f"Both sides are scored on the same test {study.unit}. One beats the other when the 95% interval of the lead "
        "lies to one side of 0."
    )
    layout: dict[str, Any] = {"main": True, "n_open": len(plots), "fold": "Probe and judge together"}
    section = Section("judge", "Probe against judge", paragraphs, plots | extras, tables, [], findings, **layout)
    return section if plots else None


def roc_curves(study: Study) -> Section | None:
    plots: dict[str, Plot] = {}
    for task in study.tasks:
        found = at_main_points(study.on_each_test_set(task))
        if found["metric"].iloc[0] == "auc" and (task == study.monitored_task or found["target"].notna().all()):
            plots |= _curves(study, task, found)
    text = (
        "Lowering a score's threshold catches more of the cases that are sought, and raises more false alarms. Each "
        "curve shows that trade on all the test rows that it has a score for. The area under it is the AUC."
    )
    return Section("roc", "ROC curves", [text], plots, n_open=2, fold="More curves") if plots else None


def _side_by_side(study: Study, rows: pd.DataFrame, prefix: str, name: str, series: str) -> dict[str, Plot]:
    cells = {"label": rows["label"], "series": "probe " + rows["when"], "n": rows["n_test"]}
    widest = rows.sort_values("n_test", ascending=False, kind="stable").drop_duplicates("label")
    theirs = estimates(widest, "monitor_auc", label=widest["label"], series=series, n=widest["n_test"])
    both = pd.concat([estimates(rows, "probe_auc", **cells), theirs], ignore_index=True)
    order = {label: place for place, label in enumerate(rows["label"].unique())}
    both = both.sort_values("label", key=lambda labels: labels.map(order), kind="stable")
    return {
        prefix: charts.intervals(
            f"The probe and the {name}", both, cell_headers(study, "AUC", "scored by"), chance_guide("auc")
        ),
        f"{prefix}-difference": charts.intervals(
            f"The probe's lead over the {name}",
            estimates(rows, "difference", **cells | {"series": rows["when"]}),
            cell_headers(study, "lead in AUC"),
            Guide("no lead", 0),
        ),
    }


def _combined(study: Study, rows: pd.DataFrame, prefix: str, name: str) -> dict[str, Plot]:
    gains = estimates(rows, "combined_gain", label=rows["label"], series=rows["when"], n=rows["n_test"]).dropna()
    title, headers = f"What the probe adds to the {name}", cell_headers(study, "lead in AUC")
    note = (
        "The lead of both scores together over the language model alone. Their weights are fitted on validation rows."
    )
    return (
        {f"{prefix}-combined": charts.intervals(title, gains, headers, Guide("no lead", 0), note)} if len(gains) else {}
    )


def _unpaired(study: Study, rows: pd.DataFrame, name: str) -> dict[str, pd.DataFrame]:
    cells = cell_headers(study, "")
    columns = {"label": cells["label"], "when": cells["series"], "n_test": "scored by both"}
    columns |= {"monitor_lacks": "by the probe only", "probe_lacks": "by the language model only"}
    if not rows[["monitor_lacks", "probe_lacks"]].any(axis=None):
        return {}
    return {f"Test {study.unit} without both scores: the {name}": rows[list(columns)].rename(columns=columns)}


def _curves(study: Study, task: str, found: pd.DataFrame) -> dict[str, Plot]:
    query = _TEST_SCORES.format(label=study.is_positive(task))
    scores = fetch_frame(study.connection.sql(query, params=[found["result_id"].tolist()]))
    # Each fold's probe scores on a scale of its own, so its scores are replaced by their ranks within the fold.
    scores["score"] = scores.groupby(["result_id", "fold"])["score"].rank(pct=True).fillna(scores["score"])
    by_result, plots = dict(iter(scores.groupby("result_id"))), {}
    rivals = {
        rival.name: fetch_frame(verdicts_of(study.connection, rival.monitor)).set_index("response_id")["score"]
        * rival.sign
        for rival in study.rivals(task)
    }
    for label, results in found.groupby("label", sort=False):
        sides = {f"probe {row.when}": by_result[row.result_id] for row in results.itertuples()}
        widest = max(sides.values(), key=len)
        sides |= {
            name: widest.assign(score=widest["response_id"].map(verdicts)).dropna(subset="score")
            for name, verdicts in rivals.items()
        }
        curves = [
            _curve(rows).assign(series=name, n=len(rows))
            for name, rows in sides.items()
            if rows["label"].nunique() == 2
        ]
        if curves:
            headers = {
                "series": "scored by",
                "x": "share of the others flagged wrongly",
                "value": "share caught",
                "n": "n",
            }
            name = f"roc-{label}" if task == study.monitored_task else f"roc-{task}-{label}"
            plots[name] = charts.lines(f"{task_name(task)}: {label}", pd.concat(curves), headers, Guide("chance"))
    return plots


def _curve(rows: pd.DataFrame) -> pd.DataFrame:
    from sklearn.metrics import roc_curve  # it takes a while to import

    false, true, _ = roc_curve(rows["label"].to_numpy(bool), rows["score"])
    curve = pd.DataFrame({"x": false, "value": true})
    if len(curve) <= _MOST_CURVE_POINTS:
        return curve
    # Points evenly spaced along the curve, whose length in this measure is 2.
    return curve.iloc[np.unique(np.searchsorted(false + true, np.linspace(0, 2, _MOST_CURVE_POINTS)))]
