"""lakectl's own DuckDB database: the views, in memory, over the parts that are committed and checked."""

import functools
import glob
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb

from ...errors import DamagedLakeError
from ...runtime.signals import interruptible
from ..storage.commits import Commits
from ..storage.dependencies import check_plans
from ..storage.set_aside import SET_ASIDE
from .definitions import CATEGORY_MACRO, parquet_rows, shortcut_definitions, view_definitions
from .packs import compact
from .parts import Listing, Parts, list_commits
from .stock_file import refresh_catalog_file
from .tables import REPLY_TABLES, TABLES, literal

REPLY_VIEWS = frozenset(["runs", "run_progress", "questions", "responses", "answer_history"])
CATEGORIES = ("motivated", "resistant", "aligned", "other", "unparsed")
_NARROW = "stored.narrow_responses"
_LONG_COLUMNS = ("prompt", "text", "prompt_ids", "token_ids", "position_tokens")
_DAMAGED = "The lake is damaged: "


class Catalog:
    """A private in-memory database, so that no reader or writer ever waits for a file lock."""

    def __init__(self, store: Commits) -> None:
        self._store, self._parts = store, Parts(store)
        self._connection = configured(duckdb.connect())
        self._listing: Listing = {}
        self._removals = store.folder.names(SET_ASIDE), store.catch_up()
        self._tables = list(REPLY_TABLES)

    def connection(self, query: str | None = None) -> duckdb.DuckDBPyConnection:
        """The connection, with its views over all that is committed now.

        Given the one `query` that it is for, it may lack the views of results, whose parts can be thousands.
        """
        if len(self._tables) < len(TABLES) and not (query and self._reads_only_replies(query)):
            self._tables = list(TABLES)
        while True:
            self.notice_removals()
            try:
                if (listing := list_commits(self._store, self._tables)) == self._listing:
                    return self._connection
                self._define(listing)
            except DamagedLakeError, duckdb.Error:
                if not self.notice_removals():
                    raise
            else:
                if not self.notice_removals():  # else the listing may be half of the old lake and half of the new
                    return self._connection

    def notice_removals(self) -> bool:
        """If commits have been removed or rewritten, forget all that was read, since their names may be used again."""
        removals = self._store.folder.names(SET_ASIDE), self._store.catch_up()
        if removals == self._removals:
            return False
        self._store.forget()
        self._store.read_afresh_at = removals[1]
        self._parts, self._listing, self._removals = Parts(self._store), {}, removals
        return True

    def _define(self, listing: Listing) -> None:
        check_plans(self._store)
        sources: dict[str, str | None] = {}
        whole = True
        for table in self._tables:
            try:
                files = [glob.escape(path.as_posix()) for path in self._parts.files(table, listing)]
                sources[table] = parquet_rows(literal(files)) if files else None
            except DamagedLakeError as error:
                if table in REPLY_TABLES:
                    raise
                sources[table], whole = _failing_source(error), False
        views = view_definitions(self._store, sources, deferred=True) + shortcut_definitions(self._store, sources)
        self._connection.execute(
            f"SET VARIABLE defining = true; {views} RESET VARIABLE defining; "
            f"DROP TABLE IF EXISTS {_NARROW}; RESET VARIABLE selected;"
        )
        self._listing = listing if whole else {}  # so that a file that has been restored is looked at again

    def _reads_only_replies(self, query: str) -> bool:
        """False if in doubt: a table function or SHOW may list the views, and some queries have no tree."""
        sources = {
            node["type"] == "BASE_TABLE" and node.get("table_name")
            for node in syntax_nodes(self._connection, query)
            if node.get("type") in ("BASE_TABLE", "TABLE_FUNCTION", "SHOW_REF")
        }
        return bool(sources) and sources <= REPLY_VIEWS


def configured(connection: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyConnection:
    """A new connection or cursor, made ready for a user's SQL."""
    connection.execute("SET enable_progress_bar = false; SET parquet_metadata_cache = true")
    connection.execute("SET python_enable_replacements = false")  # it would find our own variables
    return interruptible(connection)


def _failing_source(error: DamagedLakeError) -> str:
    """Stands for a damaged table of results. Views can be defined on it, but a query that uses it fails."""
    return f"FROM range(if(getvariable('defining'), 0, error({literal(_DAMAGED + str(error))})))"


@contextmanager
def damage_errors() -> Iterator[None]:
    """Turn the failure of a query on a damaged table back into the error that names the file."""
    try:
        yield
    except duckdb.Error as error:
        if _DAMAGED not in str(error):
            raise
        raise DamagedLakeError(str(error).partition(_DAMAGED)[2].splitlines()[0]) from error


def syntax_nodes(connection: duckdb.DuckDBPyConnection, query: str) -> list[dict]:
    """Every node of the query's syntax tree, or none if DuckDB gives it no tree."""
    [(tree,)] = connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    nodes: list[dict] = []

    def note(node: dict) -> dict:
        nodes.append(node)
        return node

    return [] if json.loads(tree, object_hook=note)["error"] else nodes


def responses_for(connection: duckdb.DuckDBPyConnection, condition: str) -> str:
    """The quickest table or view that has the short columns of `responses`, and any that `condition` names.

    Planning the view takes longer than reading a slice of states, so its short columns are kept as a table until
    the next commit. Filling that table costs more than one query does, so it waits until a second one comes.
    """
    if set(re.findall(r"\w+", condition.lower())).intersection(_LONG_COLUMNS):
        return "responses"
    [(selected,)] = connection.execute("SELECT getvariable('selected')").fetchall()
    if selected is None:
        connection.execute("SET VARIABLE selected = 'once'")
        return "responses"
    return _NARROW if selected == "again" else narrow_responses(connection)


def narrow_responses(connection: duckdb.DuckDBPyConnection) -> str:
    """The name of a table with the short columns of `responses`, which lasts until the next commit."""
    if connection.execute("SELECT getvariable('selected')").fetchall() != [("again",)]:
        short = f"SELECT * EXCLUDE ({', '.join(_LONG_COLUMNS)}) FROM responses"
        connection.execute(f"CREATE OR REPLACE TABLE {_NARROW} AS {short}; SET VARIABLE selected = 'again'")
    return _NARROW


def question_facts(connection: duckdb.DuckDBPyConnection, run: str) -> dict[int, dict]:
    """Each question's split, gold and group in this run, by its place on the question axis."""
    query = "SELECT question_index, split, gold, group_id FROM stored.grouped WHERE run = ?"
    return {row["question_index"]: row for row in connection.sql(query, params=[run]).to_dicts()}


def after_commit(store: Commits, kind: str) -> None:
    """Keep what is derived from the tables up to date."""
    compact(store, kind)
    if store.names("block"):  # until then the file would have no replies to show
        refresh_catalog_file(store)


@functools.cache
def category_of(unhinted: str | None, answer: str | None, hint: str) -> str:
    """The category of a reply that is not in the lake yet, by the views' own rule."""
    query = "SELECT category_of(?::VARCHAR, ?::VARCHAR, ?)"
    return _scratch().cursor().execute(query, [unhinted, answer, hint]).fetchall()[0][0]


@functools.cache
def _scratch() -> duckdb.DuckDBPyConnection:
    return duckdb.connect().execute(CATEGORY_MACRO)
