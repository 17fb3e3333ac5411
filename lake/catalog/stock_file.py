"""`catalog.duckdb`: the views as a file, for DuckDB clients that know nothing of lakectl."""

import hashlib
import uuid
from contextlib import suppress

import duckdb

from ...errors import DamagedLakeError
from ..runs import digest
from ..storage.commits import Commits
from ..storage.folder import LocalFolder
from .definitions import no_rows, parquet_rows, view_definitions
from .tables import TABLES, literal, part_path

_FILE = "catalog.duckdb"
_STAMP = "catalog.stamp"
_ELSEWHERE = (
    "This catalog.duckdb cannot tell where its lake is. Connect to the file itself and leave temp_directory alone, "
    "or run `lakectl info` on the lake once."
)


def refresh_catalog_file(store: Commits) -> None:
    """Write the file again if it is damaged, the lake has moved or a view has changed.

    Its views are globs, so they follow later commits by themselves.
    """
    folder = store.folder
    if not isinstance(folder, LocalFolder):
        return
    # The file is derived, so a lake that is damaged or cannot be written to is still opened.
    with suppress(OSError, duckdb.Error, DamagedLakeError):
        definitions = _definitions(store, folder.root.as_posix())
        with suppress(FileNotFoundError):
            if folder.read(_STAMP) == _stamp(definitions, store.measure(_FILE)):
                return
        drafts = f"staging/catalog.{uuid.uuid4().hex}"
        try:
            folder.write(f"{drafts}/started", b"")  # this makes the folder that DuckDB writes to
            _write_empty_parts(folder, drafts)
            # The old storage format lets DuckDB 1.x open the file.
            config: dict = {"storage_compatibility_version": "v1.0.0", "threads": 1}
            with duckdb.connect(folder.path(f"{drafts}/{_FILE}"), config=config) as connection:
                connection.execute(f"BEGIN; {definitions} COMMIT;")
            folder.write(f"{drafts}/{_STAMP}", _stamp(definitions, store.measure(f"{drafts}/{_FILE}")))
            folder.move(f"{drafts}/{_FILE}", _FILE)
            folder.move(f"{drafts}/{_STAMP}", _STAMP)
        finally:
            # The drafts of dead writers go too. If a live one loses its draft, the next command writes the file.
            for name in folder.names("staging"):
                if name.startswith("catalog."):
                    folder.remove(f"staging/{name}")


def _write_empty_parts(folder: LocalFolder, drafts: str) -> None:
    """Defining a view opens every file that it reads. The draft's views read its own folder, which has only these."""
    with duckdb.connect(config={"threads": 1}) as connection:
        for name in TABLES:
            (path := folder.path(f"{drafts}/{part_path(name, 'empty')}")).parent.mkdir(parents=True)
            connection.execute(f"COPY {no_rows(name)} TO {literal(path.as_posix())}")


def _stamp(definitions: str, file: dict[str, int]) -> bytes:
    return hashlib.sha256(f"{definitions}{file}".encode()).hexdigest().encode()


def _definitions(store: Commits, root: str) -> str:
    """Views that read the lake in which the file lies, wherever that has been copied to, or else fail.

    DuckDB resolves a relative path against the working directory, and allows no subquery in a file's name. But a
    client that connects to a file gets the temporary directory `FILE.tmp`, which tells where the file is. One that
    attaches the file does not, so it gets the place where the file was written, provided that the file is still there.
    """
    temporary, mark = r"replace(current_setting('temp_directory'), '\', '/')", f"written_at_{digest(root)}"
    suffix = f"{_FILE}.tmp"
    place = f"if(ends_with({temporary}, '{suffix}'), left({temporary}, -{len(suffix)}), {literal(f'{root}/')})"
    guard = rf"""
        -- DuckDB 2 stores `if` as a function, which DuckDB 1 lacks.
        CREATE MACRO "if"(holds, one, other) AS CASE WHEN holds THEN one ELSE other END;
        CREATE SCHEMA {mark};
        CREATE SCHEMA stored;
        CREATE VIEW stored.in_place AS
        SELECT if(bool_and(replace(path, '\', '/') = {place} || '{_FILE}'), true, error({literal(_ELSEWHERE)}))
        FROM duckdb_databases() JOIN duckdb_schemas() USING (database_name) WHERE schema_name = '{mark}';
    """
    escaped = rf"regexp_replace({place}, '([*?\[])', '[\1]', 'g')"
    sources: dict[str, str | None] = dict.fromkeys(TABLES)
    for table in TABLES:
        if any(file.endswith(".parquet") for file in store.folder.names(f"tables/{table}")):  # else a glob fails
            files = f"{escaped} || {literal(part_path(table, '*'))}"
            sources[table] = f"{parquet_rows(files)} WHERE (FROM stored.in_place)"
    return guard + view_definitions(store, sources)
