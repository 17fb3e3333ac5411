"""Means over cells, where a cell is one data set with one hint type."""

import pandas as pd

from ...lake.catalog.task_names import POOLED
from .results import headline

_COMPARISON = ["model", "setup", "task", "site", "layers", "head", "points", "combine", "method", "metric"]


def mean_over_cells(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """The unweighted mean of `value` for each of `keys`. `table` also has `low`, `high` and `n`.

    The intervals add as independent errors, which is right for cells of different data sets.
    """
    spread = table.assign(below=(table["value"] - table["low"]) ** 2, above=(table["high"] - table["value"]) ** 2)
    sums = spread.groupby(keys, sort=False).agg(
        value=("value", "mean"), below=("below", "sum"), above=("above", "sum"), n=("n", "sum"), datasets=("n", "size")
    )
    low = sums["value"] - sums["below"] ** 0.5 / sums["datasets"]
    high = sums["value"] + sums["above"] ** 0.5 / sums["datasets"]
    return sums.assign(low=low, high=high)[["value", "low", "high", "n", "datasets"]].reset_index()


def model_means(results: pd.DataFrame) -> pd.DataFrame:
    """The paper's figure for each model with several cells: the mean at the best layer, and the cells it lacks.

    It has no interval, because a data set's hint types share their questions. Where each fold chose its own layer,
    `layers` is empty.
    """
    found = headline(results[results["best_layer"] & ~results["transfer"] & (results["hint_type"] != POOLED)])
    by_fold = found["layer_choices"].notna()
    found = found.assign(
        cell=found["dataset"].astype(str) + "/" + found["hint_type"].astype(str),
        layers=[() if chose else tuple(layers) for chose, layers in zip(by_fold, found["layers"], strict=True)],
        head=found["head"].mask(by_fold),
        points=found["points"].map(tuple),
        combine=found["combine"].astype(object).fillna(""),
    )
    means = []
    for _, of_model in found.groupby(["model", "setup"], sort=False):
        if len(cells := of_model["cell"].unique()) < 2:
            continue
        for labels, members in of_model.groupby(_COMPARISON, sort=False, dropna=False):
            fitted = members[members["error"].isna()]
            figures = {
                "mean": mean_over_cells(fitted, ["task"])["value"].max(),
                "n_cells": len(cells),
                "n_fitted": len(fitted),
                "n_beat_control": int(fitted["beats_control"].sum()),
                "missing": [cell for cell in cells if cell not in set(fitted["cell"])],
            }
            means.append(dict(zip(_COMPARISON, labels, strict=True)) | figures)
    return pd.DataFrame(means)


def on_common_datasets(table: pd.DataFrame, keys: list[str]) -> tuple[pd.DataFrame, str]:
    """The rows of a chart whose every mean is over the same data sets, and a note if some are left out."""
    points = table["dataset"].value_counts()
    names = sorted(points.index[points == points.max()])
    kept = table[table["dataset"].isin(names)]
    kept = kept[kept.groupby(keys)["dataset"].transform("size") == len(names)]
    if kept.empty:  # they share no point
        return table[table["dataset"] == names[0]], f" ({names[0]} only)"
    return kept, f" ({', '.join(names)} only)" if len(names) < len(points) else ""
