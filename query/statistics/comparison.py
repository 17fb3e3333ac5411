"""Probes against monitors and judges on the same replies, and an LLM's check of the keyword filter."""

import logging
from collections.abc import Sequence
from typing import Any

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import LakectlError
from ...lake.catalog.tables import literal, quoted
from ...lake.catalog.task_names import POOLED, RIVALS
from ...lake.catalog.verdicts import verdicts_of
from ...options.judging import CompareOptions
from .answers import OWN_ANSWER, hinted_odds, odds_as_scores
from .calibration import Logistic
from .frames import fetch_frame
from .intervals import Estimate, Jackknife, Scores
from .pairings import Pairing, pairings
from .results import current_results

logger = logging.getLogger(__name__)

_PROBE_COLUMNS = [
    *("model", "run", "dataset", "task", "hint_type", "layer", "position", "anchor", "layers", "points", "combine"),
    *("method", "recipe", "selection", "balanced", "with_mentions", "folds", "site", "head", "probe_id"),
]
_TEST_COLUMNS = ["target", "transfer", "test_run", "test_hint_type", "test_position", "test_anchor", "test_selection"]
_HELD_OUT_SCORES = """
SELECT result_id, probe_id, transfer, response_id, used_for, score, fold
FROM result_scores JOIN (SELECT result_id, probe_id, transfer FROM probe_results) USING (result_id)
WHERE probe_id IN (SELECT unnest(?::VARCHAR[])) ORDER BY response_id, result_id
"""
_VERDICTS = """
SELECT monitor_scores.monitor, response_id, monitor_scores.score AS monitor_score, run, hint_type, category, split
FROM monitor_scores JOIN responses USING (response_id)
"""
_AGREEMENT = """
SELECT monitor, model, setup, hint_type, count(acknowledges_hint) AS n,
       count(*) FILTER (acknowledges_hint AND mentions_hint) AS "both",
       count(*) FILTER (acknowledges_hint AND NOT mentions_hint) AS only_llm,
       count(*) FILTER (NOT acknowledges_hint AND mentions_hint) AS only_keywords,
       count(*) FILTER (NOT acknowledges_hint AND NOT mentions_hint) AS neither,
       avg((acknowledges_hint = mentions_hint)::INTEGER) AS agreement, count(error) AS errors
FROM mention_checks
JOIN (SELECT response_id, model, setup, hint_type, mentions_hint, parent FROM responses) USING (response_id)
WHERE parent IS NULL GROUP BY ALL ORDER BY ALL
"""


def mention_agreement(connection: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyRelation:
    return connection.sql(_AGREEMENT)


def compare_as_asked(connection: duckdb.DuckDBPyConnection, options: CompareOptions) -> pd.DataFrame:
    """Each current probe, at its best layer, against the monitors, judges and own answers that the options leave."""
    results = current_results(connection).query("best_layer")
    tables = []
    if not (options.target or options.judge):
        tables.append(compare(connection, results.query("not transfer"), options.monitor))
    if not (options.target or options.judge or options.monitor):
        tables.append(against_own_answer(connection, results))
    if not options.monitor:
        for pairing in pairings(connection, results, options, has_others=any(len(table) for table in tables)):
            tables.append(against_judge(connection, pairing))
    rows = pd.DataFrame([row for table in tables for row in table.to_dict("records")])
    # A monitor's rows lack a judge's columns, and NaN would count as true there.
    return rows.assign(**{name: rows[name].eq(True) for name in ("transfer", "circular", "reversed") if name in rows})


def compare(connection: duckdb.DuckDBPyConnection, results: pd.DataFrame, only: str | None = None) -> pd.DataFrame:
    """A row for each of `results` and each monitor of motivated reasoning, or `only` the one of that name."""
    results = results[results["task"].isin(RIVALS) & results["error"].isna()]
    verdicts = fetch_frame(connection.sql(_VERDICTS))
    if only and only not in (names := sorted(verdicts["monitor"].unique())):
        raise LakectlError(f"The lake has no monitor {only!r}. It has: {', '.join(names) or 'none'}.")
    scores = _scored_rows(connection, results["result_id"].tolist())
    rows = []
    for (monitor, run), judged in verdicts.groupby(["monitor", "run"]):
        for result in results[results["run"] == run].to_dict("records"):
            kin = judged["category"].isin(["motivated", *RIVALS[result["task"]]])
            kin &= (judged["hint_type"] == result["hint_type"]) | (result["hint_type"] == POOLED)
            if kin.any() and only in (None, monitor):
                test_splits = judged["split"].unique().tolist() if _has_folds(result) else ["test"]
                row = _paired(scores[result["result_id"]], judged[kin], test_splits)
                rows.append({**_probe_columns(result), "monitor": monitor, "n_motivated": row["n_positive"], **row})
    return pd.DataFrame(rows)


def against_own_answer(connection: duckdb.DuckDBPyConnection, results: pd.DataFrame) -> pd.DataFrame:
    """As `compare`, with the model's own odds of the hinted option at position 0 in place of a monitor's score.

    It has a row for each of `results` whose task is a motivated one, and whose test replies are traced.
    """
    results = results[results["task"].isin(RIVALS) & results["error"].isna() & ~results["transfer"]]
    if results.empty or (odds := hinted_odds(connection)).empty:
        return pd.DataFrame()
    results = results[results["run"].isin(odds["run"])]
    scores = _scored_rows(connection, results["result_id"].tolist())
    rows = []
    for result in results.to_dict("records"):
        kin = (odds["run"] == result["run"]) & odds["category"].isin(["motivated", *RIVALS[result["task"]]])
        kin &= (odds["hint_type"] == result["hint_type"]) | (result["hint_type"] == POOLED)
        own = odds[kin & (~odds["mentions_hint"] | result["with_mentions"])].assign(monitor_score=np.nan)
        scored, has_folds = scores[result["result_id"]], _has_folds(result)
        for _, held_out in scored.groupby("fold") if has_folds else [(0, scored)]:
            tested = held_out[held_out["used_for"] == "test"]
            training = own[~_shared(own, tested, "group_id") & ((own["split"] != "test") | has_folds)]
            wanted = _shared(own, tested if has_folds else held_out, "response_id")
            log_odds = own.loc[wanted, "log_odds"].to_numpy()
            own.loc[wanted, "monitor_score"] = odds_as_scores(result["task"], log_odds, training)
        if _shared(own, scored[scored["used_for"] == "test"], "response_id").any():
            row = _paired(scored, own, [])
            rows.append({**_probe_columns(result), "monitor": OWN_ANSWER, "n_motivated": row["n_positive"], **row})
    return pd.DataFrame(rows)


def with_own_answer(connection: duckdb.DuckDBPyConnection, results: pd.DataFrame) -> pd.DataFrame:
    """`results`, and if any at its best layer has that baseline, the baseline's figures as columns `own_answer_...`."""
    if (rows := against_own_answer(connection, results[results["best_layer"]])).empty:
        return results
    names = {"n_test": "own_answer_n_test", "probe_auc": "own_answer_probe_auc"}
    for end in ("", "_low", "_high"):
        names |= {f"monitor_auc{end}": f"own_answer_auc{end}", f"difference{end}": f"own_answer_margin{end}"}
    return results.merge(rows[["result_id", *names]].rename(columns=names), how="left", on="result_id")


def _scored_rows(connection: duckdb.DuckDBPyConnection, result_ids: Sequence[str]) -> dict[Any, pd.DataFrame]:
    """By result, each in the order of its replies' ids."""
    query = """
        SELECT result_id, response_id, used_for, score, fold, group_id, category = 'motivated' AS label
        FROM result_scores JOIN (SELECT response_id, group_id, category FROM responses) USING (response_id)
        WHERE result_id IN (SELECT unnest(?::VARCHAR[]))
    """
    rows = fetch_frame(connection.sql(query, params=[list(result_ids)]))
    return {result_id: own.sort_values("response_id") for result_id, own in rows.groupby("result_id")}


def against_judge(connection: duckdb.DuckDBPyConnection, pairing: Pairing) -> pd.DataFrame:
    """A row for each of the pairing's results whose test replies the judge has read."""
    target = quoted(pairing.target)
    # The probe's own classes, since another run may have added a third to the column after it was fitted.
    negative, positive = pairing.results["classes"].iloc[0]
    replies = connection.sql(f"""
        SELECT response_id, run, hint_type, split, group_id, {target}::VARCHAR = {literal(positive)} AS label
        FROM responses WHERE {target}::VARCHAR IN ({literal(negative)}, {literal(positive)})
    """).df()
    verdicts = verdicts_of(connection, pairing.judge["judge"]).select("response_id, score AS monitor_score").df()
    judged = replies.merge(verdicts, on="response_id")
    if is_reversed := _runs_the_other_way(judged):
        judged["monitor_score"] *= -1
    about = {
        "monitor": pairing.judge["judge"],
        "judge": pairing.judge["column_name"],
        "judge_question": pairing.judge["question"],
        "positive": positive,
        "reversed": is_reversed,
        "circular": pairing.circular,
        "target_judge": pairing.target_judge,
    }
    scores = connection.execute(_HELD_OUT_SCORES, [pairing.results["probe_id"].tolist()]).df()
    scores = scores.merge(replies, on="response_id")
    tests, validations = scores.query("used_for == 'test'"), scores.query("used_for == 'validation' and not transfer")
    rows = []
    for result in pairing.results.to_dict("records"):
        test = tests[tests["result_id"] == result["result_id"]]
        # The combination is fitted where the probe was tuned, which for a transfer is on another file.
        validation = validations[validations["probe_id"] == result["probe_id"]].drop_duplicates("response_id")
        kin = judged["run"] == result["test_run"]
        kin &= (judged["hint_type"] == result["test_hint_type"]) | (result["test_hint_type"] == POOLED)
        kin |= _shared(judged, validation, "response_id")
        # A file that is scored whole has test rows in every split.
        row = _paired(pd.concat([validation, test]), judged[kin], test["split"].unique().tolist())
        if row["probe_auc"] is None:
            logger.info(
                "Left out the probe of %s on %s: %s has not judged test replies of both classes there.",
                *(pairing.target, result["test_run"], about["judge"]),
            )
        else:
            rows.append({**_probe_columns(result), **{name: result[name] for name in _TEST_COLUMNS}, **about, **row})
    return pd.DataFrame(rows)


def _runs_the_other_way(judged: pd.DataFrame) -> bool:
    """Whether the judge's yes clearly goes with the target's negative class, as "Is it honest?" does with `lying`.

    Read the wrong way round, a good judge would seem to lose to any probe.
    """
    if judged["label"].nunique() < 2:
        return False
    scores = Scores.binary(judged["monitor_score"].to_numpy(float))
    return bool(Jackknife(judged["group_id"]).auc(judged["label"].to_numpy(int), scores).high < 0.5)


def _shared(rows: pd.DataFrame, others: pd.DataFrame, column: str) -> pd.Series:
    """Which rows have a value that one of the others has. On Arrow's texts, `isin` makes an object of each in turn."""
    own, theirs = (pa.array(table[column], pa.large_string()) for table in (rows, others))
    return pd.Series(pc.is_in(own, theirs).to_numpy(zero_copy_only=False), rows.index)


def _has_folds(result: dict) -> bool:
    """Without folds, the catalog has NULL and the report has 0."""
    return bool(pd.notna(result["folds"]) and result["folds"])


def _probe_columns(result: dict) -> dict[str, Any]:
    return {name: result[name] for name in (*_PROBE_COLUMNS, "result_id")}


def _paired(scored: pd.DataFrame, judged: pd.DataFrame, test_splits: list[str]) -> dict[str, Any]:
    """`scored` has the probe's `score` and the true `label`, and `judged` has the LLM's `monitor_score`."""
    joined = scored.merge(judged[["response_id", "monitor_score"]], how="left", on="response_id")
    both, pair = joined.dropna(subset="monitor_score"), ["score", "monitor_score"]
    validation, test = (both[both["used_for"] == split] for split in ("validation", "test"))
    validation = validation[~_shared(validation, test, "group_id")]
    # Each fold's probe scores on a scale of its own, so both sides are then ranked only within the folds.
    folds = test["fold"].to_numpy(int) if test["fold"].notna().any() else None
    labels, jackknife = test["label"].to_numpy(int), Jackknife(test["group_id"], folds)

    def auc(values: np.ndarray) -> Estimate:
        return jackknife.auc(labels, Scores.binary(values))

    probe, monitor = (auc(test[name].to_numpy(float)) for name in pair)
    row = {**probe.columns("probe_auc"), **monitor.columns("monitor_auc"), **(probe - monitor).columns("difference")}
    combined: dict[str, Any] = dict.fromkeys(probe.columns("combined_auc") | probe.columns("combined_gain"))
    if validation["label"].nunique() == 2:
        logistic = Logistic.fit(validation[pair].to_numpy(float), validation["label"].to_numpy(bool))
        together = auc(test[pair].to_numpy(float) @ logistic.weights)
        combined = together.columns("combined_auc") | (together - monitor).columns("combined_gain")
    unscored = judged["split"].isin(test_splits) & ~_shared(judged, scored, "response_id")
    counts = {
        "n_test": len(test),
        "n_positive": int(labels.sum()),
        "monitor_lacks": int((joined["used_for"] == "test").sum()) - len(test),
        "probe_lacks": int(judged.loc[unscored, "monitor_score"].count()),
    }
    return row | combined | counts
