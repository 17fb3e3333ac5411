"""Compaction. A pack is a copy of many small parts of a table in one file, which SQL reads in their place.

A pack leaves its parts where they are and packs never overlap, so it is safe beside any reader or writer.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from ...errors import DamagedLakeError
from ..storage.commits import Commits
from ..storage.revisions import RevisedError
from .tables import TABLES, arrow_schema, part_path

PARTS_IN_A_PACK = 64
_MOST_PACK_BYTES = 128 * 2**20
_ROW_GROUP = 8192


def pack_path(name: str) -> str:
    return f"packs/{name}.parquet"


def decode_part(data: bytes, columns: Sequence[str] | None = None) -> Any:
    """The Arrow table that a part or a pack holds."""
    import pyarrow as pa  # imported late, because SQL starts faster without it
    import pyarrow.parquet as pq

    return pq.ParquetFile(pa.BufferReader(data)).read(columns, use_threads=False)


def encode_rows(rows: Any) -> bytes:
    """A part that holds this Arrow table with the columns that it has, which may be those of another version."""
    import pyarrow.parquet as pq

    sink = io.BytesIO()
    pq.write_table(rows, sink, compression="zstd", write_page_checksum=True)
    return sink.getvalue()


def read_part(store: Commits, table: str, commit: str, columns: Sequence[str] | None = None) -> Any:
    """The rows that a commit added to a table, checked against its manifest."""
    return decode_part(store.read_file(TABLES[table].kind, commit, part_path(table, commit)), columns)


def joined_parts(table: str, parts: list[Any]) -> Any:
    """With the table's own columns. An old part may lack one that was added since, or have one that is not used now."""
    import pyarrow as pa

    schema = arrow_schema(table)
    return pa.concat_tables([schema.empty_table(), *parts], promote_options="default").select(schema.names)


def read_packs(store: Commits) -> dict[str, dict[str, list[str]]]:
    """Table -> pack -> the commits whose parts it holds. A pack whose manifests are lost is left out."""
    packs: dict[str, dict[str, list[str]]] = {table: {} for table in TABLES}
    for name, manifest in store.sound_manifests("pack").items():
        packs.setdefault(name.partition(".")[0], {})[name] = manifest["details"]["commits"]
    return packs


def compact(store: Commits, kind: str) -> None:
    """Pack the tables that commits of this kind add to, if they have enough loose parts."""
    commits = store.names(kind)
    if len(commits) < PARTS_IN_A_PACK:
        return
    for table in [name for name in TABLES if TABLES[name].kind == kind]:
        # A part that is damaged, or has just been deleted, keeps its table from being packed and stops nothing else.
        with suppress(DamagedLakeError, RevisedError):
            _compact_table(store, table, commits)


def copy_packs(source: Commits, target: Commits, table: str) -> None:
    """Give a new lake those of a table's packs whose parts it has, byte for byte and under the same names."""
    kind = TABLES[table].kind
    ours, theirs = (
        {name: manifest["files"][part_path(table, name)] for name, manifest in store.manifests(kind).items()}
        for store in (target, source)
    )
    loose = {name for name, entry in ours.items() if entry == theirs.get(name)}
    for pack, held in read_packs(source)[table].items():
        if loose.issuperset(held):
            with suppress(DamagedLakeError):  # its parts are then packed anew
                target.commit(
                    "pack",
                    pack,
                    [(pack_path(pack), source.read_file("pack", pack, pack_path(pack)))],
                    {"commits": held},
                )
                loose.difference_update(held)


def _compact_table(store: Commits, table: str, commits: list[str]) -> None:
    while True:
        # The number is taken before the packs are read, so two compactors collide, and the loser looks again.
        taken = [name.partition(".")[2] for name in store.names("pack", f"{table}.")]
        number = max((int(one) for one in taken if one.isdecimal()), default=-1) + 1
        loose = sorted(set(commits).difference(*read_packs(store)[table].values()))
        if len(loose) < PARTS_IN_A_PACK:
            return
        _commit_pack(store, table, f"{table}.{number:06d}", loose)


def _commit_pack(store: Commits, table: str, name: str, commits: list[str]) -> None:
    details: dict[str, list[str]] = {}

    def files() -> Iterator[tuple[str, bytes]]:
        # The parts are read once the commit has begun, so that it notices a revision that changes them.
        details["commits"], data = _merged(store, table, commits)
        yield pack_path(name), data

    store.commit("pack", name, files(), details)


def _merged(store: Commits, table: str, commits: list[str]) -> tuple[list[str], bytes]:
    import pyarrow.parquet as pq

    sink, chosen, waiting = io.BytesIO(), [], []
    with pq.ParquetWriter(sink, arrow_schema(table), compression="zstd") as writer:
        for commit in commits:
            waiting.append(read_part(store, table, commit))
            chosen.append(commit)
            if commit == commits[-1] or sum(map(len, waiting)) >= _ROW_GROUP:
                writer.write_table(joined_parts(table, waiting))
                waiting = []
                if sink.tell() > _MOST_PACK_BYTES:
                    break
    return chosen, sink.getvalue()
