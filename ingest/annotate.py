"""Joining the user's own columns to replies or questions."""

import logging
from collections.abc import Mapping
from typing import Any

from ..errors import LakectlError
from ..lake.catalog.annotations import (
    MOST_COLUMNS,
    RESERVED,
    Values,
    annotation_columns,
    by_column,
    commit_columns,
    free_name,
    renamed_columns,
    stored_values,
)
from ..lake.catalog.cells import Cells
from ..lake.catalog.column_types import ambiguous_numbers, is_numeric
from ..lake.catalog.database import Catalog, after_commit
from ..lake.storage.commits import Commits
from ..options.base import FileOrTable
from ..options.table import as_input
from .sources.columns import read_keyed_table

logger = logging.getLogger(__name__)


def annotate(store: Commits, catalog: Catalog, file: FileOrTable) -> dict[str, str]:
    """Returns the columns that the file has set, with their SQL types."""

    def known(key: str) -> Any:
        table = "stored.replies" if key == "response_id" else "stored.questions"
        return catalog.connection("FROM responses").sql(f"SELECT {key} FROM {table}").to_arrow_table()[key]

    # A file that began as an export still has the lake's columns, and a renamed column under its present name.
    file, renamed = as_input(file), renamed_columns(store)
    key, rows, names, given = read_keyed_table(
        file, ["response_id", "question_id"], known, lambda name: name in renamed or name not in RESERVED
    )
    renamed = {old: new for old, new in renamed.items() if new not in names}
    own = {name: renamed.get(name, name) for name in names if name in renamed or name not in RESERVED}
    if built_in := [name for name in names if name not in own]:
        advice = f"The lake's own columns are left as they are: {', '.join(built_in)}. Rename one to keep it."
        if not own:
            raise LakectlError(f"{file} has no new column. {advice} `lakectl relabel --from FILE` corrects answers.")
        logger.warning("%s", advice)
    if not own:
        raise LakectlError(f"{file} has no column beside {key}. Add one for each label.")
    columns = {new: given[name] for name, new in own.items()}
    check_columns(store, key, columns)
    commit_columns(store, key, columns)
    after_commit(store, "annotation")
    logger.info("Set %s for %d %ss.", ", ".join(own.values()), len(rows.ids), key.removesuffix("_id"))
    return {name: str(kind) for name, kind in annotation_columns(store)[key].items() if name in own.values()}


def further_columns(store: Commits | None, key: str, values: Values) -> Values:
    """The columns that came along in a file of questions or transcripts. A name that is taken gets a prefix."""
    existing = annotation_columns(store)
    taken = RESERVED.union(*(names for other, names in existing.items() if other != key))
    given = {name for row in values.values() for name in row if name}
    names = {name: free_name(name, key, taken | given) if name in taken else name for name in given}
    # An empty column adds nothing, but it does empty a column that the lake has.
    filled = {name for row in values.values() for name, value in row.items() if value is not None}
    kept = {name: new for name, new in names.items() if name in filled or new in existing[key]}
    renamed = {
        row_id: {kept[name]: value for name, value in row.items() if name in kept} for row_id, row in values.items()
    }
    check_columns(store, key, by_column(renamed))
    return renamed


def check_columns(store: Commits | None, key: str, given: Mapping[str, Cells]) -> None:
    """Refuses columns that the lake cannot take, before anything is written."""
    names, existing = set(given), annotation_columns(store)
    for other, columns in existing.items():
        if other != key and (clashes := sorted(names & set(columns))):
            raise LakectlError(f"The lake has the column {clashes[0]!r} by {other}, and this is by {key}. Rename it.")
    if (count := len(names.union(*existing.values()))) > MOST_COLUMNS:
        raise LakectlError(f"That would make {count} columns of your own, and the limit is {MOST_COLUMNS}. Drop some.")
    for name in sorted(names):
        if ambiguous_numbers(given[name].telling):
            _check_numbers(store, key, name, given[name].as_dict())


def _check_numbers(store: Commits | None, key: str, name: str, given: dict[str, str | None]) -> None:
    """Only the file itself can show what its commas mean. What the lake already holds is not refused again."""
    ambiguous, stored = set(ambiguous_numbers(given.values())), stored_values(store, key, [name])[name]
    if not is_numeric((stored | given).values()):
        return
    for row_id, text in given.items():
        if text in ambiguous and text != stored.get(row_id):
            raise LakectlError(
                f"The column {name!r} has {text!r} for {key} {row_id}, and its separator could mark thousands or "
                "decimals. Write the column's numbers as 1234.5, with a decimal point and no other separator."
            )
