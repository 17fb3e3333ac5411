"""Commits: how a set of files becomes part of the lake, all at once or not at all.

1. The writer stages its files under a name of its own.
2. It claims the commit's name by creating the manifest under `claims/`. One writer wins.
3. Anyone moves the winner's files into place, so a winner that dies here loses nothing.
4. The manifest appears under `commits/`, which is all that readers look at.
"""

import json
import uuid
from collections.abc import Iterable
from typing import Any

import google_crc32c

from ..errors import DamagedLakeError
from .folder import Folder

Manifest = dict[str, Any]


def _entry(data: bytes) -> dict[str, int]:
    return {"size": len(data), "crc32c": google_crc32c.value(data)}


class Commits:
    """The commits of one lake. A commit is known by its kind and its name."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._manifests: dict[tuple[str, str], Manifest] = {}

    def names(self, kind: str, prefix: str = "") -> list[str]:
        return self._listed("commits", kind, prefix)

    def manifest(self, kind: str, name: str) -> Manifest:
        if (kind, name) not in self._manifests:
            self._manifests[kind, name] = self._read(f"commits/{kind}/{name}.json")
        return self._manifests[kind, name]

    def manifests(self, kind: str, prefix: str) -> list[Manifest]:
        return [self.manifest(kind, name) for name in self.names(kind, prefix)]

    def read_file(self, kind: str, name: str, path: str) -> bytes:
        """A whole file of a commit, checked against its manifest."""
        data = self.folder.read(path) if self.folder.exists(path) else b""
        if _entry(data) != self.manifest(kind, name)["files"][path]:
            raise DamagedLakeError(f"{self.folder.path(path)} is missing or changed. Restore it from a copy.")
        return data

    def commit(self, kind: str, name: str, files: Iterable[tuple[str, bytes]], details: Manifest) -> bool:
        """Commit `files`, which appear in the order given. False if another writer took the name first.

        Either way the commit of that name is visible on return. `details` is read after `files` is spent.
        """
        attempt = uuid.uuid4().hex
        claim = f"claims/{kind}/{name}.json"
        try:
            entries = {}
            for number, (path, data) in enumerate(files):
                self.folder.write(f"staging/{attempt}/{number}", data)
                entries[path] = _entry(data)
            self.folder.sync_parents([f"staging/{attempt}/0"])
            manifest = {"attempt": attempt, "files": entries, "details": details}
            self.folder.create(claim, json.dumps(manifest).encode())
        finally:
            won = self.folder.exists(claim) and self._read(claim)["attempt"] == attempt
            if not won:
                self.folder.remove(f"staging/{attempt}")
        self._finish(kind, name)
        return won

    def finish_claimed(self) -> None:
        """Finish the commits of writers that died after their claim."""
        for kind in self.folder.names("claims"):
            for name in sorted(set(self._listed("claims", kind)) - set(self.names(kind))):
                self._finish(kind, name)

    def _finish(self, kind: str, name: str) -> None:
        claim, commit = f"claims/{kind}/{name}.json", f"commits/{kind}/{name}.json"
        manifest = self._read(claim)
        staging = f"staging/{manifest['attempt']}"
        for number, path in enumerate(manifest["files"]):
            self.folder.move(f"{staging}/{number}", path)
            if not self.folder.exists(path):
                raise DamagedLakeError(
                    f"{self.folder.path(claim)} claims {path}, which is gone. "
                    f"Restore {self.folder.path(staging)} from a copy of the lake."
                )
        self.folder.sync_parents(list(manifest["files"]))
        self.folder.create(commit, self.folder.read(claim))
        self.folder.remove(staging)

    def _listed(self, stage: str, kind: str, prefix: str = "") -> list[str]:
        return [
            name.removesuffix(".json")
            for name in self.folder.names(f"{stage}/{kind}")
            if name.endswith(".json") and name.startswith(prefix) and not name.startswith(".")
        ]

    def _read(self, path: str) -> Manifest:
        try:
            return json.loads(self.folder.read(path))
        except (FileNotFoundError, ValueError) as error:
            raise DamagedLakeError(
                f"The manifest {self.folder.path(path)} cannot be read ({error}). Restore it from a copy."
            ) from error
