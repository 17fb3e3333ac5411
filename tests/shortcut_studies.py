"""Made-up hinted studies whose states hold just what they are told to, judged by the sweep's own code in memory."""

import numpy as np
import pandas as pd
from scipy.stats import norm

from lakectl.lake.catalog.task_names import ALIGNED
from lakectl.probes.sweep.controls import ProbeControls
from lakectl.probes.sweep.evaluate import evaluate
from lakectl.probes.sweep.fit import Method
from lakectl.probes.sweep.rows import TaskRows
from lakectl.probes.sweep.shared_controls import SharedControls
from lakectl.probes.sweep.tasks import TASKS
from lakectl.query.statistics.intervals import Jackknife, Scores

# Each study's name, and the shortcuts that its labels depend on and its states hold.
STUDIES = {
    "the letter alone": ["letter"],
    "the wrong hint alone": ["wrong"],
    "the letter and the wrong hint, with their interaction": ["letter", "wrong", "interaction"],
    "the hint type, pooled": ["type"],
    "a word of the prompt": ["word"],
    "a word of the prompt that is the label": ["decisive word"],
    "all together": ["letter", "wrong", "interaction", "type", "word", "length", "difficulty"],
}
WIDTH = 16


def judged(seed, shortcuts, n_questions, signal=0.0, method="linear"):
    """The result of a probe on one study, with the deciding control's AUC, and whether the probe `beats` it."""
    rows, states = study(seed, shortcuts, n_questions, signal)
    train, validation, test = rows.splits.values()
    fitting = Method(method, "default", "cpu")
    probe = fitting.fit(*(part for t in (train, validation) for part in (states[t.index], t["label"].to_numpy())))
    controls = ProbeControls(SharedControls(lambda rows: rows.table), rows, states.__getitem__, fitting)
    guesses = controls.scores(rows, (1.0,), states.__getitem__)
    result, compared = evaluate(rows, test, probe(states[test.index]), guesses)
    [deciding] = [control for control in compared if control["control"] == result["control"]]
    return result | {"control_auc": deciding["auc"], "beats": (deciding["margin_low"] or 0) > result["margin_needed"]}


def study(seed, shortcuts, n_questions, signal):
    """Each question has four hints of each type, and the model follows 60% of them. `signal` is the label's own."""
    random, n_types = np.random.default_rng(seed), 2 if "type" in shortcuts else 1
    question, kind, letter = np.indices((n_questions, n_types, 4)).reshape(3, -1)
    question, kind, letter = np.stack([question, kind, letter])[:, random.random(len(letter)) < 0.6]
    wrong = letter != random.integers(4, size=n_questions)[question]
    has_word, difficulty = random.random(n_questions) < 0.5, random.standard_normal(n_questions)
    prompts = [np.append(words(random, 10, 30), [0] if has else []).astype(int) for has in has_word]
    replies = [words(random, 5, 40) for _ in question]
    lengths = np.array([len(reply) for reply in replies])
    effects = {
        "letter": np.array([-1.2, 0.0, 0.4, 0.8])[letter],
        "wrong": 2.0 * wrong - 1.5,
        "interaction": 1.5 * wrong * (letter == 1) - 0.3,
        "type": 2.0 * kind - 1,
        "word": 2.0 * has_word[question] - 1,
        "decisive word": 200.0 * has_word[question] - 100,
        "length": (lengths - 22) / 15,
        "difficulty": 0.7 * difficulty[question],
    }
    held = np.column_stack([effects[name] for name in shortcuts])
    labels = held.sum(axis=1) + random.logistic(size=len(question)) + random.normal(0, 0.5, n_questions)[question] > 0

    # The shortcuts are written cleanly, which makes the probe as hard to match as it can be.
    states = random.standard_normal((len(question) + n_questions, WIDTH))
    states[: len(question), : len(shortcuts)] = held + 0.01 * random.standard_normal(held.shape)
    states[: len(question), -1] += signal * labels
    if "difficulty" in shortcuts:
        states[len(question) :, 0] = difficulty
    table = pd.DataFrame(
        {
            "label": labels.astype(int),
            "group_id": question,
            "split": random.choice(["train", "validation", "test"], n_questions, p=[0.64, 0.16, 0.2])[question],
            "hint": np.array(list("ABCD"))[letter],
            "right_hint": np.where(wrong, "wrong", "right"),
            "hint_type": np.array(["one", "two"])[kind],
            "has_unhinted": True,
            "unhinted_row": len(question) + question,
            "prompt_words": [prompts[number] for number in question],
            "prompt_length": [len(prompts[number]) for number in question],
            "reply_words": replies,
            "n_tokens": lengths,
            "before_answer_token": None,
            "think_end_token": None,
            "user_end_token": None,
            "hint_token": None,
        }
    )
    return TaskRows(TASKS[ALIGNED], table, table[["label", "split"]], {}), states.astype(np.float32)


def words(random, fewest, most):
    """From 1 to 2,000, with a few that are common and many that are rare."""
    return (2000 ** random.random(random.integers(fewest, most))).astype(int)


def covered(seed, n_groups, rows_per_group, auc):
    """Whether the intervals of an AUC, and of its lead over a weaker score, hold the truth.

    Most of a group's rows share a label, and 64% of the variance of their scores.
    """
    random, labels = np.random.default_rng(seed), np.zeros(0, int)
    while min(labels.sum(), (1 - labels).sum()) < 5:  # the fewest test rows that a sweep accepts
        groups = np.repeat(np.arange(n_groups), random.integers(1, 2 * rows_per_group, n_groups))
        labels = (random.random(len(groups)) < random.choice([0.1, 0.7], n_groups)[groups]).astype(int)
    noise, other = 0.8 * random.standard_normal((2, n_groups))[:, groups] + random.normal(0, 0.6, (2, len(groups)))
    jackknife = Jackknife(groups)
    own, weaker = (
        jackknife.auc(labels, Scores.binary(labels * 2**0.5 * norm.ppf(truth) + errors))
        for truth, errors in ((auc, noise), (auc - 0.1, 0.6 * noise + 0.8 * other))
    )
    lead = own - weaker
    return own.low <= auc <= own.high, lead.low <= 0.1 <= lead.high
