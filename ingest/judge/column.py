"""`judge`: getting the verdicts on a user's question, and keeping them as a column of `responses`."""

from collections import Counter
from dataclasses import dataclass

import duckdb

from ...errors import LakectlError
from ...lake.catalog.annotations import RESERVED, check_judged_column, commit_judged, stored_values
from ...lake.catalog.database import Catalog, after_commit
from ...lake.catalog.judged_columns import JudgedColumn
from ...lake.catalog.tables import quoted
from ...lake.catalog.verdicts import verdicts_of
from ...lake.storage.commits import Commits
from ...options.judging import JudgeOptions
from ..model.thinking import TAG
from .judging import choose_judge, get_verdicts
from .question import QuestionTask
from .selection import MonitorSummary, Selection
from .tasks import Case

_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")  # in which an ingest keeps a row's system prompt
Answers = dict[str, tuple[bool | None, float]]  # by reply: the yes or no, if any, and the score or grade


@dataclass(frozen=True, kw_only=True)
class JudgeSummary(MonitorSummary):
    column: str
    source: str = "model-labelled"
    model: str
    question: str
    hide: str | None
    answers: dict[str, int]  # how often the judge said yes, no or each grade, to the nearest whole one
    corrected: int  # the replies for which the column has a user's value in place of the judge's
    example: str  # the first reply, as the judge sees it


def run_judge(store: Commits, catalog: Catalog, options: JudgeOptions) -> JudgeSummary:
    _check_name(catalog.connection(), options.column)
    task = QuestionTask.asked(options)
    selection = Selection(store, catalog, task, options.where)
    judge = choose_judge(selection, task.instructions, options)
    judged = JudgedColumn(options.column, judge.name, judge.model, **task.recorded)
    check_judged_column(store, judged)
    if options.hide == "system":
        _check_system_is_hidden(store, selection.by_ids(selection.ids))
    try:
        summary = get_verdicts(store, selection, judge, options)
    finally:  # a command that fails or is stopped still shows what it has paid for
        selected = set(selection.ids)
        verdicts = verdicts_of(catalog.connection(), judge.name).fetchall()
        answers: Answers = {row_id: (flag, score) for row_id, flag, score in verdicts if row_id in selected}
        if not options.dry_run:
            _fill_column(store, judged, answers)
    return JudgeSummary(
        **vars(summary),
        column=judged.column,
        model=judge.model,
        question=task.question,
        hide=task.hide,
        answers=_counts(answers),
        corrected=0 if options.dry_run else _n_corrected(catalog.connection(), judged, answers),
        example=task.material(selection.by_ids(selection.ids[:1])[0]) if options.dry_run else "",
    )


def _check_name(connection: duckdb.DuckDBPyConnection, name: str) -> None:
    """A column called `true` or `order` would not be what a --where means by that word."""
    query = "FROM duckdb_keywords() WHERE keyword_name = ? AND keyword_category IN ('reserved', 'type_function')"
    if name in RESERVED or connection.execute(query, [name]).fetchall():
        raise LakectlError(f"The lake or SQL already uses the name {name!r}. Give --as another, such as {name}_judged.")


def _check_system_is_hidden(store: Commits, cases: list[Case]) -> None:
    """A prompt that came ready for the model may show no turns, or have its system prompt inside the user's turn."""
    columns = stored_values(store, "response_id", _SYSTEM_COLUMNS).values()
    for case in cases:
        words, systems = case["question"].strip(), (column.get(case["response_id"]) for column in columns)
        is_whole = not case["options"] and words == (case["prompt"] or "").strip()
        if case["prompt"] and (is_whole or any(words.startswith(system.strip()) for system in systems if system)):
            raise LakectlError(
                f"The prompt of the reply {case['response_id']} does not keep the user's words apart, so a system "
                "prompt cannot be taken out of it. Give --hide prompt, or leave out --hide."
            )
    asked = [case for case in cases if case["prompt"] and not case["options"]]
    if any("\n\n" in case["question"] for case in asked) and all(map(_begins_with_the_user, asked)):
        raise LakectlError(
            "No prompt has a system prompt before the user's words, so --hide system would show the judge one that is "
            "among those words, as Gemma 3's template puts it. Give --hide prompt, or leave out --hide."
        )


def _begins_with_the_user(case: Case) -> bool:
    """Before the user's words stand only the template's markers and the name of the role."""
    before = case["prompt"].partition(case["question"].strip().partition("\n")[0])[0]
    return len(TAG.sub(" ", before).split()) <= 1


def _fill_column(store: Commits, judged: JudgedColumn, answers: Answers) -> None:
    def texts(flag: bool | None, score: float) -> list[str]:
        return [repr(score).removesuffix(".0")] if judged.scale else [str(flag).lower(), repr(score)]

    values = {row_id: dict(zip(judged.names, texts(*answer), strict=True)) for row_id, answer in answers.items()}
    before = store.names("annotation")
    commit_judged(store, judged, values)
    if store.names("annotation") != before:
        after_commit(store, "annotation")


def _counts(answers: Answers) -> dict[str, int]:
    counts = Counter(round(score) if flag is None else ("yes" if flag else "no") for flag, score in answers.values())
    return {str(answer): count for answer, count in sorted(counts.items())}


def _n_corrected(connection: duckdb.DuckDBPyConnection, judged: JudgedColumn, answers: Answers) -> int:
    if not answers:
        return 0
    value = f"try_cast({quoted(judged.column)} AS {'DOUBLE' if judged.scale else 'BOOLEAN'})"
    values = dict(connection.sql(f"SELECT response_id, {value} FROM responses").fetchall())
    return sum(values[row_id] != (score if judged.scale else flag) for row_id, (flag, score) in answers.items())
