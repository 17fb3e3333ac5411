"""Opening and creating a lake, and its format version."""

import json
import os
from pathlib import Path

from ..errors import DamagedLakeError, LakectlError
from .commits import Commits
from .folder import Folder

FORMAT_VERSION = 1
DEFAULT_LOCATION = "activations.lake"
LOCATION_VARIABLE = "ACTIVATION_LAKE"
_MARKER = "lake.json"

Location = str | os.PathLike[str] | None


def find_store(location: Location) -> Commits | None:
    """The lake at `location`, or None where one could be created. Writes nothing."""
    folder = Folder(resolve(location))
    # Listed before the marker is looked for, since another job may be creating the lake right now.
    occupied = folder.root.is_file() or any(
        name not in ("staging", "lost+found") and not name.startswith(".") for name in folder.names(".")
    )
    if folder.exists(_MARKER):
        _check_version(folder)
        return Commits(folder)
    if occupied:
        raise LakectlError(
            f"{folder.root} exists but is not a lake: it has no {_MARKER}. "
            "Point --lake at a lake, or at a new or empty folder."
        )
    return None


def open_store(location: Location) -> Commits:
    if store := find_store(location):
        return store
    raise LakectlError(
        f"There is no lake at {resolve(location)}. Name one with --lake or {LOCATION_VARIABLE}, "
        "or make one with `lakectl ingest --model MODEL` or `lakectl demo`."
    )


def create_store(location: Location) -> Commits:
    """Open the lake for writing, creating it if need be."""
    if not find_store(location):
        Folder(resolve(location)).create(_MARKER, json.dumps({"format": FORMAT_VERSION}).encode())
    store = open_store(location)
    store.finish_claimed()
    return store


def resolve(location: Location) -> Path:
    text = os.fspath(location or os.environ.get(LOCATION_VARIABLE) or DEFAULT_LOCATION)
    if "://" in text:
        raise LakectlError(f"A lake must be a folder, not a {text.split(':')[0]}:// URL. Give a local path.")
    return Path(text).expanduser().resolve()


def _check_version(folder: Folder) -> None:
    try:
        version = json.loads(folder.read(_MARKER))["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedLakeError(f"{folder.path(_MARKER)} names no format. Restore it from a copy.") from error
    if version != FORMAT_VERSION:
        raise LakectlError(
            f"The lake {folder.root} has format {version}, and this lakectl reads format {FORMAT_VERSION}. "
            "Upgrade lakectl."
        )
