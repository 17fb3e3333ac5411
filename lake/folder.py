"""The few file operations that a lake needs, each durable when it returns."""

import os
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ..errors import DamagedLakeError


@dataclass(frozen=True)
class Folder:
    """A lake's files, named by paths relative to its root."""

    root: Path

    def path(self, name: str) -> Path:
        # Names come from manifests, which someone else may have written.
        if name.startswith("/") or ".." in name.split("/") or "\\" in name or ":" in name:
            raise DamagedLakeError(f"The lake {self.root} names {name!r}, which is outside its folder.")
        return self.root / name

    def exists(self, name: str) -> bool:
        return self.path(name).exists()

    def names(self, directory: str) -> list[str]:
        try:
            return sorted(entry.name for entry in self.path(directory).iterdir())
        except FileNotFoundError:
            return []

    def open(self, name: str) -> BinaryIO:
        return self.path(name).open("rb")

    def read(self, name: str) -> bytes:
        return self.path(name).read_bytes()

    def write(self, name: str, data: bytes) -> None:
        """Write a file that no one else knows of yet."""
        path = self._with_parent(name)
        with path.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def create(self, name: str, data: bytes) -> None:
        """Create a file whole, or leave it alone if it exists. Of several callers, exactly one wins."""
        draft = f"staging/{uuid.uuid4().hex}"
        try:
            self.write(draft, data)
            with suppress(FileExistsError):
                os.link(self.path(draft), self._with_parent(name))
        finally:
            self.path(draft).unlink(missing_ok=True)
        self.sync_parents([name])

    def move(self, source: str, target: str) -> None:
        """Move a file, unless someone already has. Durable after `sync_parents`."""
        with suppress(FileNotFoundError):
            self.path(source).replace(self._with_parent(target))

    def remove(self, directory: str) -> None:
        shutil.rmtree(self.path(directory), ignore_errors=True)

    def sync_parents(self, names: list[str]) -> None:
        """Make the names themselves survive a power cut, with every directory on the way to them."""
        if os.name == "nt":  # Windows cannot open a directory
            return
        for directory in {parent for name in names for parent in Path(name).parents}:
            descriptor = os.open(self.root / directory, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _with_parent(self, name: str) -> Path:
        path = self.path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
