"""The few file operations that a lake needs, each durable when it returns, and their local form."""

import hashlib
import os
import shutil
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

import platformdirs

from ...errors import DamagedLakeError
from ...runtime.cpus import usable_cpus

ReadRange = Callable[[int, int], bytes]  # offset, length; fewer bytes at the end of the file

_WRITES_AT_ONCE = 8  # each waits for the disk or the network, and holds its bytes meanwhile


class ReadableFolder(ABC):
    """A lake's files, named by paths relative to its root."""

    root: Any
    n_readers: int  # how many reads are worth running at once
    piece_bytes: int  # how much of a large file is worth reading at once

    def locate(self, name: str) -> str:
        # Names come from manifests, which someone else may have written.
        if name.startswith("/") or ".." in name.split("/") or "\\" in name or ":" in name:
            raise DamagedLakeError(f"The lake {self.root} names {name!r}, which is outside its folder.")
        return f"{self.root}/{name}"

    def each(self, read: Callable[[Any], Any], items: list) -> list:
        """`read` for each item, as many at once as the storage is good for."""
        if len(items) < 2:
            return list(map(read, items))
        pool = ThreadPoolExecutor(self.n_readers)
        try:
            return list(pool.map(read, items))
        finally:
            pool.shutdown(cancel_futures=True)

    @property
    def cache(self) -> Path:
        """Where this machine keeps copies of the tables of a lake that is not on its own disks."""
        return platformdirs.user_cache_path("lakectl") / "tables" / hashlib.sha256(str(self.root).encode()).hexdigest()

    def scratch(self) -> Path:
        """A local folder for large temporary files. The system's own is often small, or in memory."""
        folder = self.local_path("staging") or platformdirs.user_cache_path("lakectl")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def local_path(self, name: str) -> Path | None:
        """The file's path on this machine, if it has one."""
        return None

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def names(self, directory: str) -> list[str]:
        """The directory's entries in sorted order, or none if there is no such directory."""

    @abstractmethod
    def read(self, name: str) -> bytes: ...

    @abstractmethod
    def ranges(self, name: str) -> AbstractContextManager[ReadRange]: ...


class Folder(ReadableFolder):
    """A lake's files, which can also be changed."""

    def replace(self, name: str, data: bytes) -> None:
        """Write a file whole, in place of any that has its name. Only repairs need this."""
        drafts = f"staging/draft.{uuid.uuid4().hex}"
        self.write(f"{drafts}/0", data)
        self.move(f"{drafts}/0", name)
        self.sync_parents([name])
        self.remove(drafts)

    def write_all(self, files: Iterable[tuple[str, bytes]]) -> None:
        """As `write` for each, in no fixed order. It takes only a few of `files` ahead."""
        with ThreadPoolExecutor(_WRITES_AT_ONCE) as pool:
            list(pool.map(lambda file: self.write(*file), files, buffersize=_WRITES_AT_ONCE))

    @abstractmethod
    def walk(self, directory: str) -> list[str]:
        """The files at any depth under a directory, named from the root."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Write a file that no one else knows of yet."""

    @abstractmethod
    def create(self, name: str, data: bytes, draft: str) -> None:
        """Create a file whole, or leave it alone if it exists. Of several callers, exactly one wins."""

    @abstractmethod
    def move(self, source: str, target: str) -> None:
        """Move a file, unless someone already has. Durable after `sync_parents`."""

    @abstractmethod
    def remove(self, directory: str) -> None: ...

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete one file, unless someone already has. Durable after `sync_parents`."""

    @abstractmethod
    def sync_parents(self, names: list[str]) -> None:
        """Make the names themselves survive a power cut, with every directory on the way to them."""


@dataclass(frozen=True)
class LocalFolder(Folder):
    root: Path
    n_readers: int = min(16, usable_cpus())
    piece_bytes: int = 2**20

    def path(self, name: str) -> Path:
        return Path(self.locate(name))

    def local_path(self, name: str) -> Path:
        return self.path(name)

    def exists(self, name: str) -> bool:
        # `Path.exists` takes a failing disk or a refusal of access for the file's absence.
        with suppress(FileNotFoundError, NotADirectoryError):
            return bool(self.path(name).stat())
        return False

    def names(self, directory: str) -> list[str]:
        try:
            return sorted(os.listdir(self.locate(directory)))  # noqa: PTH208, since a Path for each entry is slow
        except FileNotFoundError:
            return []

    def walk(self, directory: str) -> list[str]:
        return [path.relative_to(self.root).as_posix() for path in self.path(directory).rglob("*") if path.is_file()]

    def read(self, name: str) -> bytes:
        with self._open(name) as file:
            return file.readall()

    @contextmanager
    def ranges(self, name: str) -> Iterator[ReadRange]:
        with self._open(name) as file:

            def read(offset: int, length: int) -> bytes:
                try:
                    if sys.platform != "win32":  # at each call to the system, a thread must wait for its turn again
                        return os.pread(file.fileno(), length, offset)
                    file.seek(offset)
                    return file.read(length)
                except OSError as error:  # a bad sector's error does not say which file it is in
                    error.filename = self.locate(name)
                    raise

            yield read

    def write(self, name: str, data: bytes) -> None:
        with self._with_parent(name).open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def create(self, name: str, data: bytes, draft: str) -> None:
        self.write(draft, data)
        target = self._with_parent(name)
        with suppress(FileExistsError):
            os.link(self.path(draft), target)
        self.sync_parents([name])

    def move(self, source: str, target: str) -> None:
        with suppress(FileNotFoundError):
            self._inside(source).replace(self._with_parent(target))

    def remove(self, directory: str) -> None:
        shutil.rmtree(self._inside(directory), ignore_errors=True)

    def delete(self, name: str) -> None:
        self._inside(name).unlink(missing_ok=True)
        # A run's folders and an attempt's go with their last file. Others stay, since writers may be using them.
        for parent in reversed(_parents(name)):
            if parent.startswith(("runs/", "staging/")):
                with suppress(OSError):
                    self.path(parent).rmdir()

    def sync_parents(self, names: list[str]) -> None:
        if os.name == "nt":  # Windows cannot open a directory
            return
        for directory in {parent for name in names for parent in (".", *_parents(name))}:
            try:
                descriptor = os.open(f"{self.root}/{directory}", os.O_RDONLY)
            except FileNotFoundError:  # it went with its last file, which syncing its own parent makes durable
                continue
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _open(self, name: str) -> FileIO:
        return FileIO(self.locate(name))  # making a Path takes longer than opening the file

    def _inside(self, name: str) -> Path:
        """The path of a file to change. Only reads may follow a link out, since a manifest checks them."""
        path = self.path(name)
        # Resolving a path is slow, and only one that has a link in it can lead out.
        linked = any(os.path.islink(f"{self.root}/{parent}") for parent in _parents(name))  # noqa: PTH114
        if linked and not path.parent.resolve().is_relative_to(self.root):
            raise DamagedLakeError(
                f"{path.parent} is a link that leads outside the lake, and lakectl changes nothing there. "
                "Replace the link with the folder itself."
            )
        return path

    def _with_parent(self, name: str) -> Path:
        path = self._inside(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _parents(name: str) -> list[str]:
    """For `a/b/c`, the directories `a` and `a/b`."""
    parts = name.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts))]
