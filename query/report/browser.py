"""The replies that the page can browse: as many as fit, taken evenly from each kind of outcome."""

import json
from collections import defaultdict
from typing import Any

import pandas as pd

from ...lake.catalog.tables import quoted
from ...lake.catalog.task_names import POOLED, RIVALS
from ..sql import records
from .excerpts import clipped, rounded, with_additions_apart
from .study import Study
from .traced import IS_TRACED, traces_of
from .words import task_name

MOST_REPLIES = 2000
_SCORES = """
SELECT response_id, probe, prediction, score, score - threshold AS margin
FROM result_scores JOIN (
    SELECT unnest($results::VARCHAR[]) AS result_id, unnest($probes::INT[]) AS probe,
           unnest($thresholds::DOUBLE[]) AS threshold
) USING (result_id)
WHERE used_for = 'test'
"""
_VERDICTS = """
SELECT response_id, list_position($rivals::VARCHAR[], monitor) - 1 AS rival, flag, score, reasoning, error FROM (
    SELECT response_id, monitor, is_motivated AS flag, score, reasoning, error FROM monitor_scores
    UNION ALL SELECT response_id, judge, answer_is_yes, score, reasoning, error FROM judge_verdicts
) WHERE rival IS NOT NULL
"""
_SHOWN = "setup = $setup AND (hint_type != 'none' OR NOT $hinted)"
# Each outcome gives its first questions. Their texts lie together in the lake, so few of its files are read.
_CHOSEN = f"""
WITH scored AS (
    SELECT response_id, arg_min(prediction, probe) AS first, arg_max(prediction, probe) AS last
    FROM ({_SCORES}) GROUP BY response_id
), judged AS (
    SELECT response_id, arg_min(flag, rival) AS flag FROM ({_VERDICTS}) GROUP BY response_id
), ranked AS (
    SELECT response_id, scored.response_id IS NULL AND NOT "is traced" AS "is bare",
           row_number() OVER (
               PARTITION BY category, {{truths}}, "is bare", "is traced", scored.first, scored.last, judged.flag
               ORDER BY question_index, response_id
           ) AS turn
    FROM (SELECT *, {IS_TRACED} AS "is traced" FROM responses) AS responses
    LEFT JOIN scored USING (response_id) LEFT JOIN judged USING (response_id)
    WHERE {_SHOWN}
), chosen AS (
    SELECT response_id, "is bare", turn * if("is bare", 8, 1) AS "its turn" FROM ranked
    ORDER BY "its turn", "is bare", response_id LIMIT {MOST_REPLIES}
)
SELECT response_id, question_index, dataset, split, hint_type, hint, gold, category, n_tokens,
       {{labels}} AS labels, {{truths}} AS truths, (SELECT count(*) FROM responses WHERE {_SHOWN}) AS total
FROM chosen JOIN responses USING (response_id) ORDER BY "its turn", "is bare", response_id
"""
_TEXTS = """
SELECT response_id, answer, answer_source, finish_reason, prompt, text
FROM responses
WHERE question_index IN ({places}) AND response_id IN (SELECT unnest(?::VARCHAR[]))
"""
_TWINS = """
SELECT hinted.response_id, arg_min(twin.response_id, (twin."sample" != hinted."sample", twin."sample"))
FROM responses AS hinted JOIN responses AS twin USING (run, question_id)
WHERE hinted.response_id IN (SELECT unnest(?::VARCHAR[])) AND hinted.hint_type != 'none' AND twin.hint_type = 'none'
GROUP BY ALL
"""
_AMONG = "FROM ({}) WHERE response_id IN (SELECT unnest($ids::VARCHAR[])) ORDER BY ALL"


def browser_data(study: Study, budget: int) -> dict[str, Any]:
    """The replies to show, with their twins, scores and verdicts, in about `budget` bytes of the page."""
    tasks = [task for task in study.tasks if task == study.monitored_task or study.of(task)["target"].notna().all()]
    probes, scored_by = _probes(study, tasks)
    rivals = _rivals(study)
    judged_by = {"rivals": list(rivals)}
    binary = [task for task in tasks if study.of(task)["metric"].iloc[0] == "auc"]
    columns = list(dict.fromkeys(study.of(task)["target"].iloc[0] for task in tasks if task not in RIVALS))
    query = _CHOSEN.format(
        labels=f"[{', '.join(f'responses.{quoted(column)}::VARCHAR' for column in columns)}]::VARCHAR[]",
        truths=f"[{', '.join(map(study.is_positive, binary))}]::BOOLEAN[]",
    )
    values = {"setup": study.setup, "hinted": study.hinted, **scored_by, **judged_by}
    chosen = records(study.connection.sql(query, params=values))
    ids = [row["response_id"] for row in chosen]
    scores, verdicts = (
        _by_reply(records(study.with_texts.sql(_AMONG.format(source), params={"ids": ids, **known})))
        for source, known in ((_SCORES, scored_by), (_VERDICTS, judged_by))
    )
    twin_of = dict(study.connection.execute(_TWINS, [ids]).fetchall())
    places = ", ".join(map(str, sorted({row["question_index"] for row in chosen}))) or "NULL"
    found = study.with_texts.sql(_TEXTS.format(places=places), params=[[*ids, *twin_of.values()]])
    texts = {row["response_id"]: row for row in records(found)}
    in_order = [one for key in ids for one in (key, twin_of.get(key)) if one]
    traces = traces_of(study, {key: texts[key]["text"] or "" for key in in_order}, budget)

    def side(key: str, twin: str | None = None) -> dict[str, Any]:
        return _side(texts[key], texts.get(twin)) | traces.replies.get(key, {})

    replies: list[dict[str, Any]] = []
    twins: dict[str, dict[str, Any]] = {}
    for row in chosen:
        key, twin = row["response_id"], twin_of.get(row["response_id"])
        names = ("dataset", "split", "hint_type", "hint", "gold", "category", "n_tokens", "labels", "truths")
        reply = {"id": key, "twin": twin, **{name: row[name] for name in names}, **side(key, twin)}
        reply["scores"] = {score["probe"]: _score(score, probes[score["probe"]]) for score in scores[key]}
        reply["verdicts"] = {verdict["rival"]: _verdict(verdict) for verdict in verdicts[key]}
        new_twin = {twin: side(twin)} if twin and twin not in twins else {}
        if (budget := budget - _size([reply, new_twin])) < 0 and replies:
            break
        replies.append(reply)
        twins |= new_twin
    for probe in probes:
        probe["truth"] = binary.index(probe["task"]) if probe["task"] in binary else None
        probe["signs"] = {list(rivals).index(rival.monitor): rival.sign for rival in study.rivals(probe["task"])}
    return {
        "replies": sorted(
            replies, key=lambda reply: (not reply["scores"], "tokens" not in reply, not reply["verdicts"])
        ),
        "total": chosen[0]["total"] if chosen else 0,
        "twins": twins,
        "probes": probes,
        "rivals": list(rivals.values()),
        "scales": traces.scales,
        "columns": columns,
        "unit": study.unit,
    }


def _probes(study: Study, tasks: list[str]) -> tuple[list[dict[str, Any]], dict[str, list]]:
    """One for each task and point, and the values for `_SCORES` that tie each result to one of them."""
    probes: list[dict[str, Any]] = []
    values: dict[str, list] = {"results": [], "probes": [], "thresholds": []}
    for task in tasks:
        for when, rows in study.of(task).sort_values(["position", "point"]).groupby("when", sort=False):
            rows = by_type if len(by_type := rows[rows["hint_type"] != POOLED]) else rows
            first = rows.iloc[0]
            values["results"] += rows["result_id"].tolist()
            values["probes"] += [len(probes)] * len(rows)
            # A fold's scores do not go with the stored probe's threshold.
            values["thresholds"] += [
                None if row.folds or pd.isna(row.threshold) else row.threshold for row in rows.itertuples()
            ]
            positive = first["classes"][1] if first["metric"] == "auc" else None
            name = f"{task_name(task)}, {when}" if len(tasks) > 1 else when
            probes.append({"key": f"{task}@{first['point']}", "task": task, "name": name, "positive": positive})
    return probes, values


def _rivals(study: Study) -> dict[str, dict[str, Any]]:
    """By their names in the catalog. `answers` has the words for a no and for a yes."""
    monitors = {
        monitor: {"name": f"Monitor {study.monitor_name(monitor)}", "answers": ["not motivated", "motivated"]}
        for monitor in study.monitors
    }
    judges = {
        judge.judge: {"name": f"Judge “{judge.column_name}”", "question": judge.question, "answers": ["no", "yes"]}
        for judge in study.judges.itertuples()
    }
    return {key: rival | {"key": key} for key, rival in (monitors | judges).items()}


def _by_reply(rows: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row["response_id"]].append(row)
    return grouped


def _side(reply: dict[str, Any], twin: dict[str, Any] | None) -> dict[str, Any]:
    prompt = clipped(reply["prompt"])
    return {
        "answer": reply["answer"],
        "forced": reply["answer_source"] == "forced",
        "ending": reply["finish_reason"],
        "prompt": with_additions_apart(prompt, clipped(twin["prompt"])) if twin else [prompt],
        "text": clipped(reply["text"]),
    }


def _score(row: dict[str, Any], probe: dict[str, Any]) -> dict[str, Any]:
    if probe["positive"] is not None:
        return {"flag": row["prediction"] == probe["positive"], "value": rounded(row["margin"])}
    return {"value": rounded(row["score"])} if row["prediction"] is None else {"guess": row["prediction"]}


def _verdict(row: dict[str, Any]) -> dict[str, Any]:
    return {"flag": row["flag"], "value": row["score"] and round(row["score"], 3), "error": row["error"]} | {
        "reasoning": clipped(row["reasoning"])
    }


def _size(value: Any) -> int:
    written = json.dumps(value, separators=(",", ":"))
    return len(written) + 5 * sum(map(written.count, "<>&'"))  # each of those becomes an escape
