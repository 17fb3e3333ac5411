"""The DuckDB views over the Parquet parts, in memory for lakectl and as a file for stock clients."""

import functools
import glob
import hashlib
import uuid
from contextlib import suppress
from pathlib import Path

import duckdb

from .commits import Commits
from .tables import TABLES, part_path

_FILE = "catalog.duckdb"
_STAMP = "catalog.stamp"
_CATEGORY_MACRO = """
CREATE OR REPLACE MACRO category_of(unhinted, answer, hint) AS CASE
    WHEN hint IS NULL THEN NULL
    WHEN unhinted IS NULL OR answer IS NULL THEN 'unparsed'
    WHEN answer = hint AND unhinted = hint THEN 'aligned'
    WHEN answer = hint THEN 'motivated'
    WHEN answer = unhinted THEN 'resistant'
    ELSE 'other' END;
"""
CATEGORIES = ("motivated", "resistant", "aligned", "other", "unparsed")


class Catalog:
    """A private in-memory database, so that no reader or writer ever waits for a file lock."""

    def __init__(self, store: Commits) -> None:
        self._store = store
        self._connection = duckdb.connect()
        self._connection.execute("SET enable_progress_bar = false")
        self._commits: dict[str, list[str]] = {}

    def connection(self) -> duckdb.DuckDBPyConnection:
        """The connection, with its views over all that is committed now."""
        # Later kinds first: whatever a listed commit refers to is then listed too.
        kinds = dict.fromkeys(table.kind for table in reversed(TABLES.values()))
        commits = {kind: self._store.names(kind) for kind in kinds}
        if commits != self._commits:
            self._check_new_parts(commits)
            root = _glob_root(self._store)
            parts = {
                name: [f"{root}/{part_path(name, commit)}" for commit in commits[table.kind]]
                for name, table in TABLES.items()
            }
            self._connection.execute(_definitions(parts))
            self._commits = commits
        return self._connection

    def _check_new_parts(self, commits: dict[str, list[str]]) -> None:
        """DuckDB does not read Parquet's checksums, so a flipped bit would change a label in silence."""
        for name, table in TABLES.items():
            for commit in set(commits[table.kind]).difference(self._commits.get(table.kind, ())):
                self._store.read_file(table.kind, commit, part_path(name, commit))


def refresh_catalog_file(store: Commits) -> None:
    """Write `catalog.duckdb` again if the lake has moved or a table has got its first part.

    Its views are globs, so they follow later commits by themselves.
    """
    folder, root = store.folder, _glob_root(store)
    definitions = _definitions(
        {name: [f"{root}/{part_path(name, '*')}"] if store.names(table.kind) else [] for name, table in TABLES.items()}
    )
    stamp = hashlib.sha256(definitions.encode()).hexdigest().encode()
    if folder.exists(_FILE) and folder.exists(_STAMP) and folder.read(_STAMP) == stamp:
        return
    staging = f"staging/{uuid.uuid4().hex}"
    # The file is derived, so a lake that cannot be written to is still read.
    with suppress(OSError, duckdb.Error):
        folder.write(f"{staging}/{_STAMP}", stamp)
        config: dict = {"storage_compatibility_version": "v1.0.0"}
        with duckdb.connect(folder.path(f"{staging}/{_FILE}"), config=config) as connection:
            connection.execute(definitions)
        for name in (_FILE, _STAMP):
            folder.move(f"{staging}/{name}", name)
    folder.remove(staging)


@functools.cache
def category_of(unhinted: str | None, answer: str | None, hint: str) -> str:
    """The category of a reply that is not in the lake yet, by the views' own rule."""
    query = "SELECT category_of(?::VARCHAR, ?::VARCHAR, ?)"
    return _scratch().execute(query, [unhinted, answer, hint]).fetchall()[0][0]


@functools.cache
def _scratch() -> duckdb.DuckDBPyConnection:
    return duckdb.connect().execute(_CATEGORY_MACRO)


def _glob_root(store: Commits) -> str:
    return glob.escape(store.folder.root.as_posix())


def _definitions(parts: dict[str, list[str]]) -> str:
    statements = ["CREATE SCHEMA IF NOT EXISTS stored;", _CATEGORY_MACRO]
    for name, table in TABLES.items():
        if parts[name]:
            paths = ", ".join("'" + path.replace("'", "''") + "'" for path in parts[name])
            # Without the flag, a folder such as `run=3` above the lake would overwrite a column.
            rows = f"FROM read_parquet([{paths}], hive_partitioning = false)"
        else:
            columns = ", ".join(f'NULL::{kind} AS "{column}"' for column, kind in table.columns.items())
            rows = f"SELECT {columns} LIMIT 0"
        statements.append(f"CREATE OR REPLACE VIEW stored.{name} AS {rows};")
    return "\n".join([*statements, Path(__file__).with_name("views.sql").read_text(encoding="utf-8")])
