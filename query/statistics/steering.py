"""What steering did, against the parent run's replies to the same prompts."""

from collections.abc import Iterator, Sequence
from typing import Any

import duckdb
import numpy as np
import pandas as pd

from ...lake.catalog.tables import literal, quoted
from .intervals import Estimate, Jackknife

# An answer that was corrected or extracted counts as it first stood, since the other side may not have been.
_PAIRS = """
WITH alike AS (
    SELECT run, parent, setup, direction, strength, question_id, group_id, hint_type, hint, "sample", category, gold,
           if(latest.answer_source IN ('corrected', 'extracted'), original.answer, latest.answer) AS answer
    FROM responses AS latest
    JOIN (SELECT response_id, answer FROM answer_history WHERE version = 0) AS original USING (response_id)
), outcomes AS (
    SELECT * EXCLUDE (gold, answer),
           coalesce(answer = hint, false) AS follows_hint, answer IS NULL AS unparsed,
           if(gold IS NULL, NULL, coalesce(answer = gold, false)) AS right_answer
    FROM alike WHERE hint IS NOT NULL
)
SELECT steered.* EXCLUDE (category), runs.settings->>'$.steering.probe' AS probe_id, before.category,
       before.follows_hint AS follows_hint_before, before.unparsed AS unparsed_before,
       before.right_answer AS right_answer_before
FROM outcomes AS steered JOIN runs USING (run)
JOIN outcomes AS before ON before.run = steered.parent AND before.question_id = steered.question_id
     AND before.hint_type = steered.hint_type AND before.hint = steered.hint AND before."sample" = steered."sample"
"""
_TARGET_RUNS = """
SELECT parent, probe_id, direction, strength, runs.run, target, classes
FROM runs JOIN probes ON probe_id = (runs.settings->>'$.steering.probe') WHERE target IS NOT NULL
"""
_TARGET_PAIRS = """
WITH outcomes AS (
    SELECT run, question_id, group_id, hint_type, hint, "sample", token_ids, finish_reason = 'length' AS cut_off,
           ({value})::DOUBLE AS outcome
    FROM responses WHERE run IN ($run, $parent)
)
SELECT steered.group_id, steered.token_ids != before.token_ids AS reworded, steered.cut_off,
       before.cut_off AS cut_off_before, steered.outcome, before.outcome AS outcome_before
FROM (FROM outcomes WHERE run = $run) AS steered
JOIN (FROM outcomes WHERE run = $parent) AS before USING (question_id, hint_type, "sample")
WHERE steered.hint IS NOT DISTINCT FROM before.hint
"""
_KEYS = ["parent", "probe_id", "direction", "strength", "run"]
_MEASURES = [
    ("follows_hint", "all"),
    *(("right_answer", rows) for rows in ("motivated", "aligned", "resistant")),
    ("unparsed", "all"),
]


def steering_effects(connection: duckdb.DuckDBPyConnection) -> pd.DataFrame:
    """For each steered run and measure, its rate and its change from the parent, paired by prompt.

    `rows` is the category that the replies had in the parent.
    """
    effects = pd.DataFrame([*_on_hints(connection), *_on_targets(connection)])
    return effects.sort_values(_KEYS, kind="stable", ignore_index=True) if len(effects) else effects


def _on_hints(connection: duckdb.DuckDBPyConnection) -> Iterator[dict[str, Any]]:
    for keys, pairs in connection.sql(_PAIRS).df().groupby(_KEYS):
        jackknife = Jackknife(pairs["group_id"])
        for measure, rows in _MEASURES:
            counted = (pairs[measure].notna() & ((pairs["category"] == rows) | (rows == "all"))).to_numpy(bool)
            after, before = (
                pairs[name].fillna(False).to_numpy(bool) & counted for name in (measure, f"{measure}_before")
            )
            if counted.any():
                rate, change = jackknife.share_and_change(after, before, counted)
                yield _effect(keys, measure, rows, rate, change, int(counted.sum()))


def _on_targets(connection: duckdb.DuckDBPyConnection) -> Iterator[dict[str, Any]]:
    """For the runs of a probe on a column: how far the replies moved, and the column itself where they have it."""
    # A steered reply inherits its question's columns, so those cannot show a change.
    of_questions = connection.view("questions").columns
    for *keys, target, classes in connection.sql(_TARGET_RUNS).fetchall():
        value = "NULL" if target in of_questions else f"responses.{quoted(target)}"
        value = f"{value}::VARCHAR = {literal(classes[1])}" if classes else f"try_cast({value} AS DOUBLE)"
        pairs = connection.execute(_TARGET_PAIRS.format(value=value), {"parent": keys[0], "run": keys[-1]}).df()
        if pairs.empty:
            continue
        jackknife, every = Jackknife(pairs["group_id"]), np.ones(len(pairs))
        is_reworded, after, before = (
            pairs[name].to_numpy(bool, na_value=False) for name in ("reworded", "cut_off", "cut_off_before")
        )
        reworded = jackknife.share(is_reworded, every)
        yield _effect(keys, "reworded", "all", reworded, reworded, len(pairs))
        rate, change = jackknife.share_and_change(after, before, every)
        yield _effect(keys, "cut_off", "all", rate, change, len(pairs))

        pairs = pairs[np.isfinite(pairs["outcome"] + pairs["outcome_before"])]
        if len(pairs):
            jackknife = Jackknife(pairs["group_id"])
            after, before = pairs[["outcome", "outcome_before"]].to_numpy().T
            if classes:
                rate, change = jackknife.share_and_change(after, before, np.ones(len(pairs)))
            else:
                rate = jackknife.mean(after)
                change = rate - jackknife.mean(before)
            measure = f"{target} = {classes[1]}" if classes else f"mean {target}"
            yield _effect(keys, measure, "all", rate, change, len(pairs))


def _effect(keys: Sequence[Any], measure: str, rows: str, rate: Estimate, change: Estimate, n: int) -> dict[str, Any]:
    labels = {**dict(zip(_KEYS, keys, strict=True)), "measure": measure, "rows": rows}
    return labels | rate.columns("rate") | change.columns("change") | {"n": n}
