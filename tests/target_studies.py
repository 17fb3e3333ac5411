"""Small made-up studies of a user's own column, judged by the sweep's own code in memory."""

import functools

import numpy as np
import pandas as pd
from scipy.stats import spearmanr
from shortcut_studies import words
from sklearn.metrics import r2_score, roc_auc_score

from lakectl.probes.sweep.controls import ProbeControls
from lakectl.probes.sweep.fit import Method
from lakectl.probes.sweep.rows import TaskRows
from lakectl.probes.sweep.shared_controls import SharedControls
from lakectl.probes.sweep.tasks import Task
from lakectl.probes.sweep.trial import Trial, cross_validate, fit_scorer

WIDTH = 16


def judged(seed, n_groups, rows_per_group, numeric, folds, shortcut=None, signal=0.0):
    """A linear probe's result, with its metric as `value`, and whether it `beats` its controls."""
    rows, states = study(seed, n_groups, rows_per_group, numeric, shortcut, signal)
    method, shared, read = (
        Method("linear", "default", "cpu"),
        SharedControls(lambda rows: rows.table),
        states.__getitem__,
    )
    if folds:
        trial = cross_validate(TaskRows.cross_validated(rows, folds), method, shared, (1.0,), [read] * folds)
    else:
        trial = Trial.run(fit_scorer(method, rows, read), ProbeControls(shared, rows, read, method), rows, (1.0,), read)
    result, compared = trial.judged()
    [deciding] = [control for control in compared if control["control"] == result["control"]]
    headline = {
        name: result[rows.task.metric + end]
        for name, end in (("value", ""), ("value_low", "_low"), ("value_high", "_high"))
    }
    return result | headline | {"beats": (deciding["margin_low"] or 0) > result["margin_needed"]}


def true_figures(seed, n_groups, rows_per_group, numeric, folds, shortcut, signal):
    """What the study's probe, or its folds' probes on average, score on a great many new rows."""
    rows, states = study(seed, n_groups, rows_per_group, numeric, shortcut, signal)
    fresh, fresh_states = study(10**6, 20_000, 1, numeric, shortcut, signal)
    labels, figures = fresh.table["label"].to_numpy(), []
    for some in TaskRows.cross_validated(rows, folds).folds if folds else [rows]:
        scores = fit_scorer(Method("linear", "default", "cpu"), some, states.__getitem__)(fresh_states).values[:, 0]
        if numeric:
            figures.append({"value": spearmanr(labels, scores).statistic, "r2": r2_score(labels, scores)})
        else:
            figures.append({"value": roc_auc_score(labels, scores)})
    return pd.DataFrame(figures).mean()


@functools.lru_cache(maxsize=2)
def study(seed, n_groups, rows_per_group, numeric, shortcut, signal):
    """A group's rows share their prompt and half of their noise. The states hold the shortcut cleanly."""
    random, group = np.random.default_rng(seed), np.repeat(np.arange(n_groups), rows_per_group)

    def noise(*shape):
        return (
            random.standard_normal((n_groups, *shape))[group] + random.standard_normal((len(group), *shape))
        ) / 2**0.5

    has_word = random.random(n_groups) < 0.5
    prompts = [np.append(words(random, 10, 30), [0] if has else []).astype(int) for has in has_word]
    replies = [words(random, 5, 40) for _ in group]
    lengths = np.array([len(reply) for reply in replies])
    effect = {None: 0 * group, "word": 1.4 * has_word[group] - 0.7, "length": (lengths - 22) / 14}[shortcut]
    own, states = noise(), noise(WIDTH)
    if shortcut:
        states[:, 0] = effect + 0.01 * noise()
    states[:, -1] += signal * own
    table = pd.DataFrame(
        {
            "label": effect + own if numeric else (effect + own > 0).astype(int),
            "group_id": group,
            "split": np.array(["train", "train", "train", "validation", "test"])[group % 5],
            "hint": None,
            "right_hint": "unknown",
            "hint_type": "none",
            "has_unhinted": False,
            "prompt_words": [prompts[number] for number in group],
            "prompt_length": [len(prompts[number]) for number in group],
            "reply_words": replies,
            "n_tokens": lengths,
            "before_answer_token": None,
            "think_end_token": None,
            "user_end_token": None,
            "hint_token": None,
        }
    )
    task = (
        Task("regression:y", (), (), target="y") if numeric else Task("target:y", ("0",), (), positive="1", target="y")
    )
    return TaskRows(task, table, table[["label", "split"]], {}), states.astype(np.float32)
