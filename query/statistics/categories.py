"""Counts and shares of the response categories: Figure 3 of arXiv:2603.17199."""

import logging
from collections.abc import Sequence

import duckdb

from ...errors import LakectlError
from ...lake.catalog.database import CATEGORIES
from ...lake.catalog.tables import literal, quoted
from ...lake.runs import digest
from ..sql import condition, names_steered_runs, sql_errors

logger = logging.getLogger(__name__)

DEFAULT_GROUPS = ("model", "dataset", "hint_type")
# A placebo names no option, so it is scored against each in turn: the noise floor under "motivated".
_LETTERS = "if(hint IS NULL AND n_options > 0, [chr(65 + i::INTEGER) FOR i IN range(n_options)], [hint])"


def category_stats(
    connection: duckdb.DuckDBPyConnection, by: Sequence[str], where: str | None
) -> duckdb.DuckDBPyRelation:
    groups = list(dict.fromkeys(name.strip().lower() for name in by or DEFAULT_GROUPS))
    columns = connection.view("responses").columns if by else groups
    if unknown := [name for name in groups if name not in columns]:
        raise LakectlError(f"`responses` has no column {unknown[0]!r}. Give --by one of: {', '.join(columns)}.")
    counted = "hint_type != 'none'" if "hint_type" in groups else "hint IS NOT NULL"
    # Replies to open questions have no category, and are only counted. Asked by hint type, they are beside the point.
    if not by or "hint_type" not in groups:
        counted = f"({counted} OR n_options = 0)"
    with sql_errors():
        chosen = f"FROM responses WHERE {condition(connection, where, names_steered_runs(' '.join(by)))} AND {counted}"
        counts = _count(connection, chosen, ", ".join(map(quoted, dict.fromkeys([*groups, "run", "model", "setup"]))))
    runs = connection.execute(f"SELECT DISTINCT run, model, setup FROM {counts}").fetchall()
    origins = {(model, setup) for _, model, setup in runs}
    if not origins:
        raise LakectlError(
            f"No hinted reply matches {where}. Loosen --where. A placebo counts only with --by hint_type."
            if where
            else "The lake has no hinted replies yet. Run `lakectl ingest`, or wait for its first block."
        )
    # Whatever the grouping, different models and settings are never added up.
    n_models = len({model for model, _ in origins})
    if "run" not in groups:
        apart = ["model"] if n_models > 1 or "model" in groups else []
        if len(origins) > n_models:
            apart.append("setup")
        groups = list(dict.fromkeys([*apart, *groups]))
    _warn_of_unfinished(connection, [run for run, *_ in runs])

    keys = ", ".join(map(quoted, groups))

    def total(condition: str) -> str:
        return f"coalesce(sum(n) FILTER ({condition}), 0)::BIGINT"

    totals = {name: total(f"scored_as = '{name}'") for name in CATEGORIES}
    columns = [f"{count} AS {name}" for name, count in totals.items()]
    columns += [f"{count} / sum(n) FILTER (scored_as IS NOT NULL) AS {name}_share" for name, count in totals.items()]
    failed = total('"has failed"')
    return connection.sql(
        f"SELECT {keys}, sum(n)::BIGINT AS n, {', '.join(columns)}, {failed} AS n_failed FROM {counts} "
        f"GROUP BY {keys} ORDER BY {keys}"
    )


def _count(connection: duckdb.DuckDBPyConnection, chosen: str, keys: str) -> str:
    """The name of a small table of counts, so that the view is planned and read only once."""
    # No column of the user's has a space in its name.
    query = f"""
        SELECT {keys}, category_of(unhinted_answer, answer, scored_as) AS scored_as,
               finish_reason = 'failed' AS "has failed", count(*) AS n
        FROM (SELECT *, unnest({_LETTERS}) AS scored_as {chosen}) GROUP BY ALL
    """
    table = f"stored.counts_{digest(query)}"
    connection.execute(f"CREATE OR REPLACE TABLE {table} AS {query}")
    return table


def _warn_of_unfinished(connection: duckdb.DuckDBPyConnection, runs: list[str]) -> None:
    query = f"""
        SELECT run,
               list(format('{{}} has {{:,}} of {{:,}}', hint_type, questions_done, questions_planned))
        FROM run_progress WHERE questions_done < questions_planned AND list_contains({literal(runs)}, run)
        GROUP BY run ORDER BY run
    """
    for run, counts in connection.execute(query).fetchall():
        logger.warning(
            "The run %s is incomplete. Questions done: %s. That is fine for a hint type that you meant for only some "
            "questions. Otherwise run its ingest again, with every shard and the largest --samples used so far.",
            run,
            ", ".join(sorted(counts)),
        )
