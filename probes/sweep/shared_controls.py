"""The controls that need no states. Each is fitted once, and serves every layer and method on the same rows."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ...lake.catalog.task_names import ALL_SHORTCUTS
from ...lake.points import PointLabel
from ...query.statistics.intervals import Scores
from .evaluate import Estimates, estimate, jackknife_of
from .fit import Calibrated, Scorer
from .rows import TaskRows
from .shortcuts import Encoded, Shortcut, ShortcutModel, ShortcutRegression, encode, find_shortcut
from .tasks import Task
from .texts import cuts_prompt, up_to

Points = tuple[PointLabel, ...]

# Each control's name, and the column that it reads.
_HINT_SHORTCUTS = {"wrong_hint": "right_hint", "hint_letter": "hint"}
_PROMPT_SHORTCUTS = {"hint_type": "hint_type", "prompt_length": "prompt_length", "prompt_tfidf": "prompt_words"}
_REPLY_SHORTCUTS = {"cot_length": "cot_length", "tfidf": "reply_words"}
_TEXT_SHORTCUTS = {"text_length": "cot_length", "tfidf": "reply_words"}  # of plain texts, which have no prompt


class SharedControls:
    """All that is expected of one set of rows is done together, so that its texts are read once and never kept."""

    def __init__(self, read_texts: Callable[[TaskRows], pd.DataFrame]) -> None:
        """`read_texts` gives a table as `texts.with_texts` does."""
        self._read_texts = read_texts
        self._expected: dict[TaskRows, dict[TaskRows, set[Points]]] = {}  # by training rows, and then by test rows
        self._on_test: dict[tuple[TaskRows, Points, TaskRows], dict[str, Scores]] = {}
        self._on_validation: dict[tuple[TaskRows, Points], Scores] = {}
        self.estimates = functools.cache(self._estimates)

    def expect(self, rows: TaskRows, points: Points, test: TaskRows) -> None:
        """Say that `scores` will be asked for these."""
        if (rows, points, test) not in self._on_test:
            self._expected.setdefault(rows, {}).setdefault(test, set()).add(points)

    def scores(self, rows: TaskRows, points: Points, test: TaskRows) -> dict[str, Scores]:
        """Of the controls that are fitted on `rows` and see the reply up to `points`, on the test rows of `test`."""
        if (rows, points, test) not in self._on_test:
            self.expect(rows, points, test)
            self._complete(rows, self._expected.pop(rows))
        return self._on_test[rows, points, test]

    def on_validation(self, rows: TaskRows, points: Points) -> Scores:
        """Of all the shortcuts together, once `scores` has fitted them."""
        return self._on_validation[rows, points]

    def _estimates(self, rows: TaskRows, points: Points, test: TaskRows) -> dict[str, Estimates]:
        table = test.splits["test"]
        jackknife, labels = jackknife_of(table), table["label"].to_numpy()
        return {name: estimate(jackknife, labels, one) for name, one in self.scores(rows, points, test).items()}

    def _complete(self, rows: TaskRows, tests: dict[TaskRows, set[Points]]) -> None:
        texts, models = self._read_texts(rows), {}
        for points, model, on_validation in _fit(rows.task, texts, set().union(*tests.values())):
            models[points], self._on_validation[rows, points] = model, on_validation
        for test, all_points in tests.items():
            table = texts[texts["split"] == "test"] if test is rows else self._read_texts(test.only("test"))
            guesses = {"final_answer": _final_answer(rows, table)} if rows.task.recovers_hint else {}
            prompts: dict[Points, tuple[Encoded, dict[str, Scores]]] = {}
            for points in all_points:
                (prompt, reply), cut = models[points], up_to(table, points)
                if (key := _prompt_cut(points)) not in prompts:
                    prompts[key] = prompt.apply(cut, {})
                encoded, of_prompt = prompts[key]
                self._on_test[rows, points, test] = guesses | of_prompt | reply.apply(cut, encoded)[1]


@dataclass(frozen=True)
class _Models:
    shortcuts: list[Shortcut]
    scorers: dict[str, Scorer]

    def apply(self, table: pd.DataFrame, others: Encoded) -> tuple[Encoded, dict[str, Scores]]:
        """`others` has any further shortcuts that the scorers read."""
        encoded = others | encode(self.shortcuts, table)
        return encoded, {name: scorer(encoded) for name, scorer in self.scorers.items()}


def _fit(
    task: Task, texts: pd.DataFrame, wanted: set[Points]
) -> Iterator[tuple[Points, tuple[_Models, _Models], Scores]]:
    """For each of `wanted`: the prompt's models, the others, and the validation scores of all shortcuts together."""
    whole = [texts[texts["split"] == split] for split in ("train", "validation")]
    before_reply = _PROMPT_SHORTCUTS if task.recovers_hint else _HINT_SHORTCUTS | _PROMPT_SHORTCUTS
    for cut in {_prompt_cut(points) for points in wanted}:
        prompt, of_prompt = _each_alone(before_reply, [up_to(table, cut) for table in whole] if cut else whole)
        for points in [points for points in wanted if _prompt_cut(points) == cut]:
            tables = [up_to(table, points) for table in whole]
            has_prompts = any(map(len, tables[0]["prompt_words"]))
            reply, of_reply = _each_alone(_REPLY_SHORTCUTS if has_prompts else _TEXT_SHORTCUTS, tables)
            columns = ("answer", "gold") if task.recovers_hint else ()
            answers = [found for column in columns if (found := find_shortcut(tables[0], column))]
            train, validation = (
                first | second | encode(answers, table)
                for first, second, table in zip(of_prompt, of_reply, tables, strict=True)
            )
            together = _scorer(prompt.shortcuts + reply.shortcuts + answers, train, validation)
            others = _Models(reply.shortcuts + answers, reply.scorers | {ALL_SHORTCUTS: together})
            yield points, (prompt, others), together.on_validation


def _prompt_cut(points: Points) -> Points:
    """Places that agree in this share the models of the prompt."""
    return points if cuts_prompt(points) else ()


def _each_alone(columns: dict[str, str], tables: list[pd.DataFrame]) -> tuple[_Models, list[Encoded]]:
    """`tables` are the training and the validation rows."""
    found = {name: shortcut for name, column in columns.items() if (shortcut := find_shortcut(tables[0], column))}
    encoded = [encode(found.values(), table) for table in tables]
    return _Models(list(found.values()), {name: _scorer([one], *encoded) for name, one in found.items()}), encoded


def _scorer(shortcuts: list[Shortcut], train: Encoded, validation: Encoded) -> Calibrated:
    model = ShortcutRegression if train["label"].dtype.kind == "f" else ShortcutModel
    return Calibrated.of(model(shortcuts, train, validation), validation, validation["label"])


def _final_answer(rows: TaskRows, test: pd.DataFrame) -> Scores:
    classes, answers = np.unique(rows.own["label"]), test["answer"].to_numpy(object, na_value="")
    return Scores((answers[:, None] == classes).astype(float), classes, answers)
