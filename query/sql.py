"""Running a user's SQL, with errors that name the fix."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import duckdb

from ..errors import LakectlError

VIEWS = "runs, questions, responses, probes, probe_results, probe_controls, probe_scores, result_scores"


@contextmanager
def sql_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.InterruptException:
        raise KeyboardInterrupt from None
    except duckdb.Error as error:
        raise LakectlError(
            f"{error}\nThe views are {VIEWS}; `DESCRIBE responses` lists a view's columns. "
            "Text goes in single quotes, as in category = 'motivated'."
        ) from error


def responses_where(connection: duckdb.DuckDBPyConnection, where: str | None) -> duckdb.DuckDBPyRelation:
    """`where` is parsed as one expression, so it cannot carry a second statement."""
    with sql_errors():
        responses = connection.view("responses")
        return responses.filter(duckdb.SQLExpression(where)) if where else responses


def stream_rows(relation: duckdb.DuckDBPyRelation | None) -> tuple[list[str], Iterator[tuple]]:
    """The columns and rows of a query. The first row is fetched now, so most errors come before any output."""
    if relation is None:
        raise LakectlError("That statement gives no rows. Give a query, such as `SELECT * FROM runs`.")

    def fetch() -> Iterator[tuple]:
        with sql_errors():
            yield from relation.iter_rows()

    rows = fetch()
    return relation.columns, chain(list(islice(rows, 1)), rows)


def records(relation: duckdb.DuckDBPyRelation) -> list[dict[str, Any]]:
    with sql_errors():
        return relation.to_dicts()


def quoted(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'
