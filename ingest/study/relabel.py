"""New answers for stored replies: parsed again, corrected from a file, or extracted by an LLM. No model is loaded."""

import os
from collections.abc import Iterator
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import duckdb

from ...errors import LakectlError
from ...lake.catalog.answers import commit_labels, extracted_answers
from ...lake.catalog.database import Catalog
from ...lake.runs import read_specs
from ...lake.storage.commits import Commits
from ...query.batches import Rows
from ...query.sql import records, responses_where
from ..model.thinking import Thinking
from ..sources.columns import read_keyed_table
from ..sources.records import row_errors
from .labeller import stated_answer

Change = dict[str, Any]
_COLUMNS = "response_id, run, answer, answer_source"
_NOT_FAILED = "finish_reason IS DISTINCT FROM 'failed'"


def relabel(
    store: Commits,
    catalog: Catalog,
    corrections: str | os.PathLike | None = None,
    extract: bool = False,
    where: str | None = None,
    dry_run: bool = False,
    model: str | None = None,
    base_url: str | None = None,
    api_key_env: str | None = None,
) -> list[Change]:
    """The answers that change. `model`, `base_url` and `api_key_env` choose the LLM for `extract`."""
    given = {"model": model, "base_url": base_url, "api_key_env": api_key_env}
    judge = {name: value for name, value in given.items() if value is not None}
    if corrections and (extract or where):
        raise LakectlError("--from names its own replies and answers. Leave out --extract and --where.")
    if judge and not extract:
        raise LakectlError("--model, --base-url and --api-key-env are for --extract. Add it, or leave them out.")
    if corrections:
        found = _corrected(catalog.connection(), Path(corrections).expanduser())
    elif extract:
        found = _extracted(store, catalog, where, dry_run, judge)
    else:
        found = _parsed_again(store, catalog.connection(f"FROM responses WHERE {where or 'true'}"), where)
    changes = [
        {
            "response_id": row["response_id"],
            "run": row["run"],
            "was": row["answer"],
            "answer": answer,
            "answer_source": source,
        }
        for row, answer, source in found
        if (answer, source) != (row["answer"], row["answer_source"])
    ]
    if changes and not dry_run:
        commit_labels(store, [{name: value for name, value in row.items() if name != "was"} for row in changes])
    return changes


def _parsed_again(store: Commits, connection: duckdb.DuckDBPyConnection, where: str | None) -> Iterator[tuple]:
    """An answer that the user gave is kept. A forced or extracted one gives way only to one that the reply states."""
    replies = responses_where(connection, where, steered=True).filter(f"n_options > 0 AND {_NOT_FAILED}")
    replies = replies.filter("coalesce(answer_source, 'parsed') IN ('parsed', 'forced', 'extracted')")
    specs, columns = read_specs(store), [*_COLUMNS.split(", "), "prompt", "text", "options", "finish_reason"]
    for values in Rows(store, connection, replies, columns):
        reply = dict(zip(columns, values, strict=True))
        markers = Thinking.of_stored(specs[reply["run"]].thinking_markers, reply["prompt"], reply["text"])
        if statement := stated_answer(reply, reply["options"], markers):
            yield reply, statement.letter, "parsed"
        elif reply["answer_source"] == "parsed":
            yield reply, None, None


def _corrected(connection: duckdb.DuckDBPyConnection, path: Path) -> Iterator[tuple]:
    def known(key: str) -> Any:
        return connection.sql(f"SELECT {key} FROM stored.replies").to_arrow_table()[key]

    table = read_keyed_table(path, ["response_id"], known, lambda name: name in ("answer", "answer_source"))
    places, given = table.rows.as_dict(), {name: cells.as_dict() for name, cells in table.columns.items()}
    named, ids = "WHERE response_id IN (SELECT unnest(?::VARCHAR[]))", [list(places)]
    query = f"SELECT {_COLUMNS}, n_options, finish_reason FROM responses {named}"
    replies = {row["response_id"]: row for row in records(connection.sql(query, params=ids))}
    query = f"SELECT response_id, answer, answer_source FROM answer_history {named}"
    history = set(connection.sql(query, params=ids).fetchall())
    for response_id, place in places.items():
        row = replies[response_id]
        values = {name: cells[response_id] for name, cells in given.items() if response_id in cells}
        with row_errors(f"{path}, {place}"):
            if "answer" not in values:
                raise ValueError("expected a column `answer`, with a letter, or `none` for no answer")
            answer = (values["answer"] or "").upper()
            if answer not in ("", "NONE", *ascii_uppercase[: row["n_options"]]):
                raise ValueError(f"the answer is {values['answer']!r}, and the question has {row['n_options']} options")
            if row["finish_reason"] == "failed" and answer not in ("", "NONE"):
                raise ValueError("that reply failed, since its states were not finite, so it can have no answer")
        # A row of an export that was left as it was changes nothing, even if the reply was relabelled since.
        untouched = (response_id, answer, values.get("answer_source")) in history
        if answer and answer != (row["answer"] or "NONE") and not untouched:
            yield row, None if answer == "NONE" else answer, "corrected"


def _extracted(store: Commits, catalog: Catalog, where: str | None, dry_run: bool, judge: dict) -> Iterator[tuple]:
    from ..judge import MonitorOptions, run_monitor

    options = MonitorOptions(task="answer", where=where, dry_run=dry_run, **judge)
    name = run_monitor(store, catalog, options).monitor
    connection = catalog.connection()
    letters = extracted_answers(connection, name)
    unparsed = responses_where(connection, where, steered=True).filter("answer IS NULL AND answer_source IS NULL")
    for row in records(unparsed.filter(_NOT_FAILED).select(_COLUMNS)):
        if letter := letters.get(row["response_id"]):
            yield row, letter, "extracted"
