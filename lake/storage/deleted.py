"""What a revision has deleted, and how to tell whether a row or a commit refers to any of it."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from ..catalog.packs import decode_part
from ..runs import response_id
from .commits import Commits
from .revisions import RevisedError, read_record

# In any table, these columns name the run, reply, question or probe that a row is about.
_ID_COLUMNS = ("run", "test_run", "parent", "response_id", "id", "probe_id", "result_id")


def ids_of_run(run: str, axes: Mapping[str, list[str]]) -> frozenset[str]:
    """The run's name and the id of every reply that it plans, since an ingest stores a reply's columns before it."""
    return _ids(run, tuple(axes["questions"]), tuple(axes["hints"]))


@functools.lru_cache(maxsize=16)  # a command that was running at a deletion asks again at each commit
def _ids(run: str, questions: tuple[str, ...], hints: tuple[str, ...]) -> frozenset[str]:
    return frozenset([run, *(response_id(run, question, label) for question in questions for label in hints)])


def without(rows: Any, ids: set[str]) -> Any:
    """The rows of an Arrow table that refer to none of these ids, in their order."""
    import pyarrow as pa
    import pyarrow.compute as pc

    for name in [name for name in _ID_COLUMNS if name in rows.column_names]:
        if found := ids.intersection(rows[name].unique().to_pylist()):
            rows = rows.filter(pc.invert(pc.is_in(rows[name], pa.array(list(found)))))
    return rows


def check_not_deleted(store: Commits, names: Iterable[str], parts: Iterable[bytes] = (), own: str = "") -> None:
    """Raise if these names, or the rows of these parts, refer to what was deleted since the store was opened.

    `own` is the name of a run or a probe that is being made, which may be that of a deleted one.
    """
    gone: set[str] = set()
    for number in store.revisions_since_opening():
        deleted = (read_record(store.folder, number) or {}).get("details", {})
        gone.update(probe for probe in deleted.get("probes", ()) if not store.has("probe", probe))
        for run, axes in deleted.get("runs", {}).items():
            # A run that has been made again is another run, unless the caller has since read the lake afresh.
            if number not in store.read_afresh_at or not store.has("run", run):
                gone |= ids_of_run(run, axes)
    gone.discard(own)
    if gone and (
        gone.intersection(names) or any(len(without(rows, gone)) < len(rows) for rows in map(decode_part, parts))
    ):
        raise RevisedError(
            f"A run or a probe that this command was using has just been deleted from {store.folder.root}, or replaced "
            "by a merge. Run the command again."
        )
