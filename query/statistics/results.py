"""Stored probe results as a table, with the best layer marked."""

import functools
from collections.abc import Sequence
from typing import Any

import duckdb
import numpy as np
import pandas as pd

from ...lake.catalog.task_names import METRIC_NAMES, POOLED

LEAKING_AUC = 0.6  # a mean over 100 shuffles stays well below this by chance, even on a dozen test groups
# The results of one comparison differ only in their layers, heads and cells, so one may be chosen among them.
# A target's layer is chosen within its own run.
_RESULTS = f"""
SELECT *, hash(setup, task, site, head IS NULL, points, method, recipe, selection, balanced, with_mentions, combine,
               folds, hint_type = '{POOLED}', if(target IS NULL, NULL, run)) AS comparison
FROM probe_results
"""


def results_table(connection: duckdb.DuckDBPyConnection, result_ids: Sequence[str]) -> pd.DataFrame:
    """The rows of `probe_results` with these ids, in their order, and a column `best_layer`."""
    query = f"{_RESULTS} WHERE result_id IN (SELECT unnest(?::VARCHAR[]))"
    found = connection.execute(query, [list(result_ids)]).df().set_index("result_id", drop=False)
    return _with_best_layer(found.loc[list(result_ids)].reset_index(drop=True))


def current_results(connection: duckdb.DuckDBPyConnection) -> pd.DataFrame:
    """All results that are not stale, except those of steered runs."""
    query = f"""{_RESULTS}
        WHERE NOT stale AND run NOT IN (SELECT run FROM runs WHERE parent IS NOT NULL)
        ORDER BY model, task, dataset, hint_type, site, layers, head, position NULLS LAST, anchor,
                 method DESC, result_id
    """
    return _with_best_layer(connection.sql(query).df())


def headline(results: pd.DataFrame) -> pd.DataFrame:
    """With each result's own metric as `value`, `low` and `high`, and its test rows as `n`."""
    is_metric = [(results["metric"] == metric).to_numpy(bool) for metric in METRIC_NAMES]
    figures = {
        name: np.select(is_metric, [results[metric + end].astype(float) for metric in METRIC_NAMES], np.nan)
        for name, end in (("value", ""), ("low", "_low"), ("high", "_high"))
    }
    return results.assign(**figures, n=results["n_test"])


def _with_best_layer(results: pd.DataFrame) -> pd.DataFrame:
    """Only validation rows choose it. In a built-in task one layer serves all of a model's cells, as in the paper.

    Among probes of single heads, it is one head of one layer.
    """
    # Comparison -> layers -> cell -> the validation figure that decides, and the one that breaks ties.
    figures: dict[int, dict[tuple, dict[tuple, tuple[float, float]]]] = {}
    places = []
    for row in results.itertuples():
        layers, cell = _layers_and_head(row), (row.run, row.hint_type)
        places.append((row.comparison, layers, cell))
        by_cell = figures.setdefault(row.comparison, {}).setdefault(layers, {})
        score = getattr(row, f"validation_{row.metric}")
        if not np.isnan(score):
            by_cell[cell] = score, row.validation_correlation

    probed: dict[tuple, list[tuple]] = {}
    for comparison, layers, cell in dict.fromkeys(places):
        probed.setdefault((comparison, cell), []).append(layers)

    @functools.cache
    def chosen(comparison: int, cell: tuple, by_own_run: bool) -> tuple:
        def usable(by_cell: dict) -> dict:
            return {key: figure for key, figure in by_cell.items() if not by_own_run or key[0] == cell[0]}

        return _best_layers({layers: usable(figures[comparison][layers]) for layers in probed[comparison, cell]})

    # A transfer to another run scores that run's validation rows, so those must have no say in its layer.
    rows = zip(places, (results["test_run"] != results["run"]).tolist(), strict=True)
    best = np.array([layers == chosen(comparison, cell, leaves) for (comparison, layers, cell), leaves in rows], bool)
    results = results.assign(best_layer=best)
    for _, cell in results[results["folds"].notna()].groupby(["comparison", "run", "hint_type"]):
        results.loc[cell.index, "best_layer"] = _best_cross_validated(cell)
    return results.drop(columns="comparison")


def _layers_and_head(row: Any) -> tuple:
    return tuple(row.layers) if pd.isna(row.head) else (*row.layers, int(row.head))


def _best_cross_validated(cell: pd.DataFrame) -> pd.Series:
    """The result whose folds each chose among the most layers, with the transfers of its probe.

    Without such a result the last layer stands, since any figure that could choose one has seen the test rows.
    """

    def merit(row: Any) -> tuple:
        return pd.isna(row.error), len(row.layer_choices) if np.ndim(row.layer_choices) else 0, _layers_and_head(row)

    best = max(cell[~cell["transfer"]].itertuples(), key=merit, default=None)
    if best is None:  # the probe's own result is stale, and a transfer's is not
        return pd.Series(False, cell.index)
    return (cell["result_id"] == best.result_id) | (cell["transfer"] & (cell["probe_id"] == best.probe_id))


def _best_layers(candidates: dict[tuple, dict[tuple, tuple[float, float]]]) -> tuple:
    """Of the layers that were fitted in the most cells, the best on the cells that all of them have.

    Small validation sets tie often, at 1.0 above all. Then the layer whose scores separate the classes most
    cleanly wins, and after that the later one.
    """
    most = max(map(len, candidates.values()))
    widest = {layers: by_cell for layers, by_cell in candidates.items() if len(by_cell) == most}
    shared = sorted(set.intersection(*map(set, widest.values())))

    def merit(layers: tuple) -> tuple:
        totals = np.reshape([widest[layers][cell] for cell in shared], (-1, 2)).sum(axis=0)
        return *totals.round(9), layers

    return max(widest, key=merit)
