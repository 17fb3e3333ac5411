"""Planning a revision on a draft of the lake, which reads as the lake will, and then making it."""

import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...errors import DamagedLakeError, LakectlError
from ..catalog.packs import compact, pack_path, read_packs
from ..catalog.stock_file import refresh_catalog_file
from ..catalog.tables import TABLES, part_path
from .commits import COPIES, Commits, Files, manifest_path, stems
from .dependencies import KINDS
from .folder import Folder, ReadableFolder, ReadRange
from .manifests import Manifest, encode_manifest, file_entry
from .revisions import Watch, announce, claim, is_watched, list_revisions, read_record, staging_of
from .store import MARKER, encode_marker, revising_marker

_MOST_ATTEMPTS = 5


class _Overlay(ReadableFolder):
    """A folder as it will be once some files are added and others removed. It writes nothing to the real one."""

    def __init__(self, base: Folder, scratch: Path) -> None:
        self._base, self._scratch = base, scratch
        self.root, self.n_readers, self.piece_bytes = base.root, base.n_readers, base.piece_bytes
        self.added: dict[str, Callable[[], bytes]] = {}  # read late, since the shards of a merge outgrow memory
        self.removed: set[str] = set()
        self._added_in: dict[str, set[str]] = defaultdict(set)

    def add(self, name: str, read: Callable[[], bytes]) -> None:
        directory, _, file = name.rpartition("/")
        self.added[name] = read
        self._added_in[directory].add(file)
        self.removed.discard(name)

    def drop(self, name: str) -> None:
        self.added.pop(name, None)
        self.removed.add(name)

    def exists(self, name: str) -> bool:
        return name not in self.removed and (name in self.added or self._base.exists(name))

    def names(self, directory: str) -> list[str]:
        names = self._added_in[directory].union(self._base.names(directory))
        return sorted(name for name in names if f"{directory}/{name}" not in self.removed)

    def read(self, name: str) -> bytes:
        if name in self.removed:
            raise FileNotFoundError(name)
        return self.added[name]() if name in self.added else self._base.read(name)

    @contextmanager
    def ranges(self, name: str) -> Iterator[ReadRange]:
        data = self.read(name)
        yield lambda offset, length: data[offset : offset + length]

    def local_path(self, name: str) -> Path | None:
        if name not in self.added:
            return self._base.local_path(name)
        copy = self._scratch / f"{uuid.uuid4().hex}.parquet"
        copy.write_bytes(self.read(name))
        return copy


class Draft(Commits):
    """A lake with changes that are only planned. Whatever reads or commits to a lake can be given one."""

    def __init__(self, store: Commits, scratch: Path) -> None:
        self.files, self._scratch = _Overlay(store.folder, scratch), scratch
        super().__init__(self.files)  # type: ignore[arg-type]  # only `commit` writes, and it is replaced below
        self.watch: Watch = []  # the commits that would make the plan wrong if a writer added one meanwhile
        self.deleted: dict[str, Any] = {}  # what commands that are already running must no longer use
        self._packs = read_packs(store)

    def catch_up(self) -> list[str]:
        return []  # a revision that comes between takes this one's number, and the plan is made again

    def commit(self, kind: str, name: str, files: Files, details: Manifest) -> bool:
        if self.has(kind, name):
            return False
        self.put(kind, name, self.add_files(files), details)
        return True

    def put(self, kind: str, name: str, entries: Mapping[str, Any], details: Manifest) -> None:
        """Write a commit's manifests, in place of any that it has. Its files are in `files` already."""
        # A manifest of another lake could name any file here, and would then overwrite it.
        parts = {part_path(table, name) for table in TABLES if TABLES[table].kind == kind}
        own = f"probes/{name}." if kind == "probe" else f"runs/{name.partition('.')[0]}."
        for path in entries:
            self.files.locate(path)
            if path not in parts and not path.startswith(own):
                raise DamagedLakeError(f"The {kind} {name} names {path!r}, which is no file of its own.")
        manifest = {"attempt": uuid.uuid4().hex, "files": dict(entries), "details": details}
        self.add_files((manifest_path(copy, kind, name), encode_manifest(kind, name, manifest)) for copy in COPIES)
        self._manifests[kind, name] = manifest
        self.watch.append((kind, name))

    def rewrite(self, kind: str, name: str, files: Files, details: Manifest | None = None) -> None:
        """Replace some of a commit's files. It keeps its name, and so its place among the others."""
        manifest = self.manifest(kind, name)
        self.put(kind, name, manifest["files"] | self.add_files(files), details or manifest["details"])
        self._unpack(kind, name)

    def remove(self, kind: str, name: str) -> None:
        for path in [*self.manifest(kind, name)["files"], *(manifest_path(copy, kind, name) for copy in COPIES)]:
            self.files.drop(path)
        self._unpack(kind, name)

    def _unpack(self, kind: str, name: str) -> None:
        """Remove the packs that hold a copy of the commit's rows."""
        for table in [table for table in TABLES if TABLES[table].kind == kind]:
            self.watch.append(("pack", f"{table}."))
            for pack, held in self._packs[table].items():
                if name in held:
                    for path in (pack_path(pack), *(manifest_path(copy, "pack", pack) for copy in COPIES)):
                        self.files.drop(path)

    def add_files(self, files: Files) -> dict[str, Any]:
        entries = {}
        for path, data in files:
            self.files.add(path, lambda data=data: data)  # type: ignore[misc]
            entries[path] = file_entry(data)
        return entries

    def add_large_files(self, files: Files) -> dict[str, Any]:
        """As `add_files`, but they wait on the disk."""
        entries = {}
        for path, data in files:
            (copy := self._scratch / uuid.uuid4().hex).write_bytes(data)
            self.files.add(path, copy.read_bytes)
            entries[path] = file_entry(data)
        return entries


@contextmanager
def new_draft(store: Commits) -> Iterator[Draft]:
    with tempfile.TemporaryDirectory() as scratch:
        yield Draft(store, Path(scratch))


def revise[Outcome](store: Commits, plan: Callable[[Draft], Outcome]) -> Outcome:
    """Make the changes that `plan` makes to a draft, all at once. It is called again if a writer gets in its way."""
    for _ in range(_MOST_ATTEMPTS):
        number, claimed = f"{max(map(int, store.catch_up()), default=-1) + 1:06d}", _claims(store)
        store.recover()
        with new_draft(store) as draft:
            try:
                outcome = plan(draft)
            except LakectlError:
                if number in list_revisions(store.folder):  # the lake changed under the plan
                    continue
                raise
            if not (draft.files.added or draft.files.removed):
                return outcome
            if _make(store, draft, number, claimed):
                break
    else:
        raise LakectlError(
            f"Another command keeps writing to {store.folder.root}, so nothing was changed. Try again after it."
        )
    for kind in KINDS:
        compact(store, kind)
    refresh_catalog_file(store)
    return outcome


def _make(store: Commits, draft: Draft, number: str, claimed: set[tuple[str, str]]) -> bool:
    """False if a writer or another reviser came first."""
    folder, attempt = store.folder, uuid.uuid4().hex
    staging, watch = staging_of(number, attempt), sorted(set(draft.watch))
    # While the steps are carried out, the marker names a format that earlier versions of lakectl refuse to read.
    files = [(MARKER, revising_marker), *draft.files.added.items(), (MARKER, encode_marker)]
    try:
        folder.write_all((f"{staging}/{index}", read()) for index, (_, read) in enumerate(files))
        moves = [(str(index), path) for index, (path, _) in enumerate(files)]
        removals = sorted(draft.files.removed, key=lambda path: not path.startswith(("packs/", "tables/")))
        announce(folder, number, attempt, {"watch": watch, "removals": removals, "moves": moves})
        if not any(is_watched(watch, *commit) for commit in _claims(store) - claimed):
            claim(folder, number, attempt, draft.deleted)
    except OSError:
        # A winner removes the losers' folders while they write, and the error depends on the moment.
        if (read_record(folder, number) or {"attempt": attempt})["attempt"] == attempt:
            raise
    finally:
        if not (won := (read_record(folder, number) or {}).get("attempt") == attempt):
            folder.remove(staging)
    store.catch_up()
    return won


def _claims(store: Commits) -> set[tuple[str, str]]:
    return {(kind, name) for kind in KINDS for name in stems(store.folder.names(f"claims/{kind}"), ".json")}
