"""The SQL that defines the views, given where each table's rows come from."""

import re
from collections.abc import Mapping
from pathlib import Path

from ..runs import has_samples, read_specs
from ..storage.commits import Commits
from .annotations import annotated_view, annotation_columns
from .tables import TABLES, literal, quoted

# Comments, texts and quoted names are matched whole, so that nothing in them is taken for the start of a view.
_QUOTED_OR_VIEW = re.compile(r"""--.*|'[^']*'|"[^"]*"|(?P<view>CREATE OR REPLACE VIEW [\w.]+)""")
CATEGORY_MACRO = """
CREATE OR REPLACE MACRO category_of(unhinted, answer, hint) AS CASE
    WHEN hint IS NULL THEN NULL
    WHEN unhinted IS NULL OR answer IS NULL THEN 'unparsed'
    WHEN answer = hint AND unhinted = hint THEN 'aligned'
    WHEN answer = hint THEN 'motivated'
    WHEN answer = unhinted THEN 'resistant'
    ELSE 'other' END;
"""


def parquet_rows(files: str) -> str:
    """A query for the rows of the files that the SQL expression `files` names."""
    # A part may lack a column that was added later, and a folder such as `run=3` must not overwrite one.
    return f"FROM read_parquet({files}, union_by_name = true, hive_partitioning = false)"


def no_rows(table: str) -> str:
    """A query that has the table's columns and is empty."""
    columns = ", ".join(f"NULL::{kind} AS {quoted(column)}" for column, kind in TABLES[table].columns.items())
    return f"(SELECT {columns} LIMIT 0)"


def view_definitions(store: Commits, sources: Mapping[str, str | None], deferred: bool = False) -> str:
    """`sources` has a query for each table, or None if it is empty. The views of results need all tables.

    Binding a view takes many times longer than parsing it. With `deferred`, only a query that uses it binds it.
    """
    statements = ["CREATE SCHEMA IF NOT EXISTS stored;", CATEGORY_MACRO]
    for name, source in sources.items():
        rows = no_rows(name)
        if source:
            # An old part may have a column that is no longer used. DuckDB 1 refuses a view whose columns have changed.
            rows = f"SELECT {', '.join(map(quoted, TABLES[name].columns))} FROM ({rows} UNION ALL BY NAME {source})"
        statements.append(f"CREATE OR REPLACE VIEW stored.{name} AS {rows};")
    # A capture adds to a run's axes, so they come from its plan.
    axes = [
        f"({literal(run)}, {literal(spec.layers)}, {literal(spec.positions)}, {literal(spec.anchors)})"
        for run, spec in read_specs(store).items()
    ]
    statements.append(
        "CREATE OR REPLACE VIEW stored.axes AS SELECT run, layers::INTEGER[] AS layers, "
        "positions::DOUBLE[] AS positions, anchors::VARCHAR[] AS anchors "
        f"FROM (VALUES {', '.join(axes) or '(NULL::VARCHAR, NULL, NULL, NULL)'}) AS axes(run, layers, "
        "positions, anchors);"
    )
    statements.append(_script("views.sql"))
    if len(sources) == len(TABLES):
        statements.append(_script("result_views.sql"))
    columns_by_key = annotation_columns(store)
    statements += [
        annotated_view("questions", "stored.plain_questions", {"question_id": columns_by_key["question_id"]}),
        annotated_view("responses", "stored.plain_responses", columns_by_key),
    ]
    return "\n".join(map(_deferred, statements) if deferred else statements)


def shortcut_definitions(store: Commits, sources: Mapping[str, str | None]) -> str:
    """Views that take the place of two others and give the same rows without a join, for as long as no commit comes.

    DuckDB does a view's joins even for a query that uses none of their columns.
    """
    views = {}
    if not sources["labels"]:
        views["labelled"] = "FROM stored.replies"
    if not has_samples(store):
        views["rated"] = "SELECT *, (answer = hint)::DOUBLE AS follow_rate FROM stored.labelled"
    return _deferred("".join(f"CREATE OR REPLACE VIEW stored.{name} AS {rows};" for name, rows in views.items()))


def _deferred(script: str) -> str:
    return _QUOTED_OR_VIEW.sub(lambda found: found[0] + " WITH (defer_binding)" * bool(found["view"]), script)


def _script(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")
