"""What `info` prints: a lake's runs."""

from typing import Any

import duckdb

from ..lake.arrays.token_groups import token_bytes, tokens_path
from ..lake.runs import RunSpec, bytes_by_site, read_plan, read_specs
from ..lake.storage.commits import Commits
from .sql import records

# It counts within each split first, since every count of distinct questions needs a hash table of its own.
_RUNS = """
SELECT run, model, dataset, setup,
       coalesce(questions, 0) AS questions, 0 AS questions_planned,
       coalesce(train, 0) AS train, coalesce(validation, 0) AS validation, coalesce(test, 0) AS test,
       coalesce(replies, 0) AS replies, coalesce(cut_off, 0) AS cut_off, coalesce(unparsed, 0) AS unparsed,
       coalesce(forced, 0) AS forced, coalesce(failed, 0) AS failed, coalesce(hint_types, []) AS hint_types,
       layers, positions, anchors, n_features, settings, revision, zarr_path
FROM runs
LEFT JOIN (
    SELECT run, sum(COLUMNS(['questions', 'replies', 'cut_off', 'unparsed', 'forced', 'failed']))::BIGINT,
           max(questions) FILTER (split = 'train') AS train,
           max(questions) FILTER (split = 'validation') AS validation,
           max(questions) FILTER (split = 'test') AS test,
           list_sort(list_distinct(flatten(list(hint_types)))) AS hint_types
    FROM (
        SELECT run, split, count(DISTINCT question_index) AS questions, count(*) AS replies,
               count(*) FILTER (finish_reason = 'length') AS cut_off,
               count(*) FILTER (answer IS NULL AND n_options > 0 AND finish_reason IS DISTINCT FROM 'failed')
                   AS unparsed,
               count(*) FILTER (answer_source = 'forced') AS forced,
               count(*) FILTER (finish_reason = 'failed') AS failed,
               list(DISTINCT hint_type) AS hint_types
        FROM responses GROUP BY run, split
    ) GROUP BY run
) USING (run)
ORDER BY created_at
"""


def describe_runs(store: Commits, connection: duckdb.DuckDBPyConnection) -> list[dict[str, Any]]:
    runs, specs = records(connection.sql(_RUNS)), read_specs(store)
    for run in runs:
        spec = specs[run["run"]]
        run["questions_planned"] = sum(map(bool, read_plan(store, spec).questions))
        sizes = bytes_by_site(store, spec)
        run["bytes"] = sizes.total()
        run["sites"] = {site: _describe_site(spec.of_site(site), sizes[site]) for site in spec.sites}
        run |= {"token_layers": spec.token_layers, "token_bytes": token_bytes(store, spec)}
        run["tokens_path"] = tokens_path(spec.run) if spec.token_layers else None
    return runs


def _describe_site(spec: RunSpec, n_bytes: int) -> dict[str, Any]:
    axes = {name: getattr(spec, name) for name in ("layers", "positions", "anchors")}
    return axes | {"shape": spec.state_sizes(spec.pieces[0]), "bytes": n_bytes}
