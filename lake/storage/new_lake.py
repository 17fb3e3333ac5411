"""Writing a whole lake at once, so that no reader takes a part of it for the whole."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..catalog.stock_file import refresh_catalog_file
from .commits import COPIES, Commits, Files, manifest_path
from .folder import Folder, LocalFolder
from .manifests import Manifest, encode_manifest, file_entry
from .revisions import REVISIONS
from .set_aside import DATA_FOLDERS, SET_ASIDE
from .store import MARKER, encode_marker, read_marker

# What lakectl writes at the top of a lake. Anything else there is the user's.
_OWN_NAMES = {MARKER, *DATA_FOLDERS, *COPIES, REVISIONS, SET_ASIDE, "staging", "catalog.duckdb", "catalog.stamp"}


class _UnfinishedLake(Commits):
    """It has one writer, and counts for nothing until it is whole, so files go straight to their place."""

    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        self.written: list[str] = []

    def commit(self, kind: str, name: str, files: Files, details: Manifest) -> bool:
        if kind == "plan" or self.has(kind, name):  # a step of a plan replaces files
            return super().commit(kind, name, files, details)
        entries: dict[str, dict[str, int]] = {}

        def with_manifests() -> Files:
            for path, data in files:
                entries[path] = file_entry(data)
                yield path, data
            manifest = encode_manifest(kind, name, {"attempt": uuid.uuid4().hex, "files": entries, "details": details})
            yield from ((path, manifest) for path in manifests)

        manifests = [manifest_path(copy, kind, name) for copy in COPIES]
        self.folder.write_all(with_manifests())
        self.written += [*entries, *manifests]
        return True


def is_unfinished(folder: Folder) -> bool:
    with suppress(NotADirectoryError):
        return bool((read_marker(folder) or {}).get("unfinished"))
    return False


@contextmanager
def new_lake(folder: Folder) -> Iterator[Commits]:
    """An empty lake to fill. It takes the place of any lake at `folder`, and cannot be opened until it is whole.

    Whatever else the user keeps in that folder stays there.
    """
    if not isinstance(folder, LocalFolder):  # S3 cannot rename a folder, so the lake is written in its place
        with _marked_unfinished(folder) as store:
            yield store
        return
    draft, earlier = (folder.root.with_name(f".{folder.root.name}.{uuid.uuid4().hex}") for _ in range(2))
    try:
        with _marked_unfinished(LocalFolder(draft)) as store:
            yield store
        with suppress(FileNotFoundError):
            folder.root.rename(earlier)
        draft.rename(folder.root)
        LocalFolder(folder.root.parent).sync_parents([folder.root.name])
    finally:
        if earlier.exists() and not folder.root.exists():
            earlier.rename(folder.root)
        for name in set(LocalFolder(earlier).names(".")) - _OWN_NAMES:
            (earlier / name).rename(folder.root / name)
        for leftover in (draft, earlier):
            shutil.rmtree(leftover, ignore_errors=True)
    refresh_catalog_file(Commits(folder))


@contextmanager
def _marked_unfinished(folder: Folder) -> Iterator[Commits]:
    folder.replace(MARKER, encode_marker(unfinished=True))
    for name in folder.names("."):
        if name in _OWN_NAMES and name != MARKER:
            folder.remove(name)
    yield (store := _UnfinishedLake(folder))
    folder.sync_parents(store.written)
    folder.replace(MARKER, encode_marker())
