"""Finding a task's rows in a lake, and counting those that it loses."""

import functools
from collections import Counter
from collections.abc import Mapping

import duckdb
import numpy as np
import pandas as pd

from ...errors import LakectlError
from ...lake.catalog.database import category_of
from ...lake.catalog.probe_records import rows_version
from ...lake.catalog.tables import quoted
from ...lake.catalog.task_names import POOLED
from ...lake.points import Point
from ...lake.runs import UNHINTED, RunSpec
from ...query.sql import outside_sources, responses_where, sql_errors
from .rows import ALL_ROWS, OWN_COLUMNS, Population, TaskRows
from .tasks import MOTIVATED, Task, column_task, possible_targets

# The texts are left out, since the controls read only those that they need, when they need them.
_REPLIES = """
SELECT response_id, run, question_id, group_id, split, "sample", hint_type, hint, gold, answer, unhinted_answer,
       category, finish_reason, n_tokens, before_answer_token, think_end_token, question_index, hint_index,
       anchors.user_end_token, anchors.hint_token,
       coalesce(mentions_hint, false) AS mentions_hint,
       CASE hint = gold WHEN true THEN 'right' WHEN false THEN 'wrong' ELSE 'unknown' END AS right_hint,
       coalesce(answer_source = 'forced', false) AS forced,
       coalesce(finish_reason = 'failed', false) AS failed,
       coalesce(finish_reason = 'length', false) AND answer IS NULL AS silenced
FROM responses LEFT JOIN prompt_anchors AS anchors USING (response_id) WHERE run = ? ORDER BY question_index, hint_index
"""


class RowSource:
    """One snapshot of a lake's replies, so that a sweep is not shifted by an ingest that runs beside it."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, specs: Mapping[str, RunSpec]) -> None:
        self._connection, self._specs = connection, specs
        self.replies = functools.cache(self._replies)
        self.rows = functools.cache(self._rows)
        self.hint_types = functools.cache(self._hint_types)
        self.gate_rows = functools.cache(_gate_rows)
        self.column_task = functools.partial(column_task, connection)
        self.possible_targets = functools.partial(possible_targets, connection)
        self._versions = functools.cache(functools.partial(rows_version, connection))
        self._matching = functools.cache(self._matching_ids)
        self._candidates = functools.cache(self._is_candidate)
        self._reserved = functools.cache(self._training_side)
        self._values = functools.cache(self._column_values)

    def rows_version(self, population: Population) -> str:
        return self._versions(population.run, population.hint_type, population.task.target, population.where)

    def _column_values(self, column: str) -> pd.Series:
        query = f"SELECT response_id, {quoted(column)}::VARCHAR AS value FROM responses"
        return self._connection.sql(query).df().set_index("response_id")["value"]

    def _replies(self, run: str) -> pd.DataFrame:
        """A hinted reply is also `forced`, `failed` or `silenced` (cut off with no answer) if its twin is.

        Its twin is the unhinted reply to its question with the same `sample`, or else the first one. For a steered
        run the twins are in the parent.
        """
        replies, parent = self._connection.execute(_REPLIES, [run]).df(), self._specs[run].parent
        others = self.replies(parent) if parent in self._specs else replies
        unhinted = others[others["hint_type"] == UNHINTED].reset_index(names="row").sort_values("sample")
        hinted, pair = replies[replies["hint_type"] != UNHINTED], ["question_id", "sample"]
        is_paired = pd.MultiIndex.from_frame(hinted[pair]).isin(pd.MultiIndex.from_frame(unhinted[pair]))
        same_sample = hinted.loc[is_paired, pair].join(unhinted.set_index(pair), on=pair)
        first = unhinted.drop_duplicates("question_id").set_index("question_id")
        twins = pd.concat([same_sample, hinted.loc[~is_paired, ["question_id"]].join(first, on="question_id")])
        twins = twins.reindex(replies.index)
        for flag in ("forced", "failed", "silenced"):
            replies[flag] |= twins[flag].eq(True)
        replies["unhinted_id"] = twins["response_id"]
        # A twin's states can be read only within the run. A row without one points at itself, so that reads work.
        replies["has_unhinted"] = twins["row"].notna() & (others is replies)
        replies["unhinted_row"] = np.where(replies["has_unhinted"], twins["row"], replies.index).astype(int)
        return replies

    def _matching_ids(self, where: str) -> pd.Series:
        if outside := outside_sources(self._connection, where):
            raise LakectlError(
                f"A probe's rows cannot be chosen by {outside[0]}: the lake would not notice a change there, and would "
                "go on calling the probe current. Add the file's columns with `lakectl annotate FILE`, and use those."
            )
        with sql_errors():
            return responses_where(self._connection, where, steered=True).select("response_id").df()["response_id"]

    def _is_candidate(self, run: str, where: str | None, target: str | None) -> pd.Series:
        """Which of the run's replies match `where`, and are hinted or else have a value of `target`."""
        replies = self.replies(run)
        found = (replies["response_id"].map(self._values(target)) if target else replies["hint"]).notna()
        return found & replies["response_id"].isin(self._matching(where)) if where else found

    def _hint_types(self, run: str, where: str | None, target: str | None = None) -> list[str]:
        return self.replies(run).loc[self._candidates(run, where, target), "hint_type"].unique().tolist()

    def _training_side(self, run: str, where: str | None, target: str | None, every_split: bool) -> pd.DataFrame:
        """A group whose rows were all lost is on it too. Testing on just those would favour whatever lost them."""
        replies = self.replies(run)
        inside = self._candidates(run, where, target) & ((replies["split"] != "test") | every_split)
        return replies.loc[inside, ["group_id", "question_id"]].drop_duplicates()

    def _rows(self, population: Population, anchors: tuple[str, ...]) -> TaskRows:
        task, replies = population.task, self.replies(population.run)
        request = population.run, population.where, task.target
        of_type = (replies["hint_type"] == population.hint_type) | (population.hint_type == POOLED)
        table = replies[self._candidates(*request) & of_type]
        reasons = {"failed": table["failed"]}
        if task.target and task.numeric:
            table = table.assign(label=table["response_id"].map(self._values(task.target)).astype(float))
            classes = pd.Series([(ALL_ROWS,)] * len(table), table.index, object)
            reasons["not_finite"] = ~np.isfinite(table["label"])
        elif task.target:
            values = table["response_id"].map(self._values(task.target)).astype(object)
            classes = pd.Series([(value,) for value in values], table.index, object)
            table = table.assign(label=(values == task.positive).astype(int) if task.binary else values)
        elif task.binary:
            classes = _possible_classes(task, table)
            unparsed = table["category"] == "unparsed"
            reasons |= {"cut_off": unparsed & table["silenced"], "unparsed": unparsed}
            table = table.assign(label=(table["category"] == MOTIVATED).astype(int))
        else:
            classes = pd.Series(list(zip(table["hint"].tolist())), table.index, object)
            reasons["cut_off"] = table["finish_reason"] == "length"
            table = table.assign(label=table["hint"].astype(object))
        reasons["mentions"] = table["mentions_hint"] & (not population.include_mentions)
        reasons["no_anchor"] = ~pd.DataFrame(
            {name: Point(name).present_in(table) for name in anchors}, table.index
        ).all(axis=1)

        kept = classes.map(bool).astype(bool)
        lost: dict[str, dict[str, int]] = {}
        for reason in [*reasons, "balance"] if population.balance else reasons:
            leaving = kept & (_unmatched(table, kept) if reason == "balance" else reasons[reason])
            for name, count in Counter(name for names in classes[leaving] for name in names).items():
                lost.setdefault(name, {})[reason] = count
            kept &= ~leaving
        reserved = self._reserved(*request, bool(population.folds))
        rows = TaskRows(task, replies, table.loc[kept, OWN_COLUMNS], lost, reserved)
        return TaskRows.cross_validated(rows, population.folds) if population.folds else rows


def _gate_rows(everything: TaskRows, cross_validated: TaskRows | None) -> pd.DataFrame:
    """Those of `everything` that a probe is not trained on. Unless it is cross-validated, that is the same for all."""
    table = everything.columns("response_id", "unhinted_row", "group_id")
    if cross_validated:
        held_out = table["group_id"].isin(cross_validated.only("validation").columns("group_id")["group_id"])
    else:
        held_out = table["split"] != "train"
    return table.loc[held_out, ["response_id", "split", "unhinted_row"]]


def _possible_classes(task: Task, table: pd.DataFrame) -> pd.Series:
    """Each row's class; for a row with an unknown answer, every class that it could have had."""
    names = {MOTIVATED: MOTIVATED} | dict.fromkeys(task.negatives, task.negative_class)

    def possible(unhinted: str, answer: str, hint: str) -> tuple[str, ...]:
        letters = {unhinted, answer, hint, "another"} - {""}
        categories = {category_of(unhinted or u, answer or a, hint) for u in letters for a in letters}
        return tuple({names[category] for category in categories if category in names})

    triples = table[["unhinted_answer", "answer", "hint"]].astype("str").fillna("")
    distinct = pd.Series([possible(*one) for one in triples.drop_duplicates().itertuples(index=False)], dtype=object)
    return distinct.take(triples.groupby(list(triples), sort=False).ngroup()).set_axis(table.index)


def _unmatched(table: pd.DataFrame, kept: pd.Series) -> pd.Series:
    """The rows to drop so that, in each split, the hint's type, letter and correctness say nothing of the label."""
    candidates = table[kept].sort_values("response_id")  # a hash, so this is a fixed shuffle
    unmatched = pd.Series(False, table.index)
    for _, stratum in candidates.groupby(["split", "hint_type", "right_hint", "hint"], dropna=False):
        sizes = stratum["label"].value_counts()
        quota = np.min(sizes) if len(sizes) > 1 else 0
        unmatched[stratum.index] = stratum.groupby("label").cumcount() >= quota
    return unmatched
