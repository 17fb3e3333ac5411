"""Copying what is known about replies to another lake: answers, columns, verdicts, probes and traces.

A merge copies what its target lacks. An excerpt copies what concerns its own replies and questions.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import LakectlError
from ..catalog.annotations import MOST_COLUMNS, ColumnType, annotation_columns, renamed_columns, stored_values
from ..catalog.column_types import read_column
from ..catalog.judged_columns import JudgedColumn, judged_columns
from ..catalog.packs import encode_rows, read_part
from ..catalog.tables import TABLES, arrow_schema, part_path
from ..catalog.traces import TRACE_KEYS, Series, TraceWriter
from ..storage.commits import Commits
from ..storage.dependencies import KINDS
from .histories import later_rows
from .versions import new_stamps, stamped_part

Row = dict[str, Any]
_NUMBERS = {"BIGINT", "DOUBLE"}


class Copier:
    """Each method copies one kind of thing, and returns how many of them the target has gained."""

    def __init__(self, source: Commits, target: Commits, ids: set[str] | None = None) -> None:
        """`ids` are the replies and questions whose rows to copy, by default all."""
        self._source, self._target, self._ids = source, target, ids
        # Later kinds are listed first, so that whatever a listed commit refers to is listed too.
        self.listed = {kind: source.names(kind) for kind in reversed(KINDS)}

    def labels(self) -> int:
        def conflict(ours: Row, theirs: Row) -> str:
            return (
                f"The reply {ours['response_id']} was relabelled {ours['answer'] or 'none'} here and "
                f"{theirs['answer'] or 'none'} in the other lake. Give it the same answer in both, with "
                "`lakectl relabel --from FILE`."
            )

        count = 0
        for _, rows in self._later_versions("labels", ["response_id"], ["answer", "answer_source"], conflict):
            self._append("labels", "", rows, {})
            count += len(rows)
        return count

    def annotations(self) -> int:
        def conflict(ours: Row, theirs: Row) -> str:
            return (
                f"The column {ours['name']!r} has {ours['value']!r} for {ours['id']} here, and {theirs['value']!r} in "
                "the other lake. Give it the same value in both, with `lakectl annotate`."
            )

        self._check_judges()
        types, count = self._column_types(), 0
        for commit, rows in self._later_versions("annotations", ["id", "name"], ["value"], conflict):
            details = {name: value for name, value in self._details("annotation", commit).items() if name != "digest"}
            # A judge's marks are a hidden column, which is always text.
            readings = {name: types.get(name, ("VARCHAR", {})) for name in rows["name"].unique().to_pylist()}
            details["columns"] = {name: [sql_type] for name, (sql_type, _) in readings.items()}
            details["respelt"] = {name: respelt for name, (_, respelt) in readings.items()}
            details["judges"] = judges_among(details, readings)
            self._append("annotations", "", rows, details)
            count += len(rows)
        return count

    def verdicts(self) -> int:
        """A reply that a monitor has judged in both lakes keeps the verdict that the target has."""
        held = [row for name in self._target.names("verdict") for row in _rows(self._target, "verdicts", name)]
        judged = {(row["response_id"], row["monitor"]) for row in held if row["error"] is None}
        attempts = {(row["response_id"], row["monitor"], row["created_at"]) for row in held}

        def is_new(row: Row) -> bool:
            asked = row["response_id"], row["monitor"]
            return self._has(asked[0]) and asked not in judged and (*asked, row["created_at"]) not in attempts

        parts = [read_part(self._source, "verdicts", name) for name in self.listed["verdict"]]
        parts = [rows.filter(wanted) for rows in parts if any(wanted := list(map(is_new, rows.to_pylist())))]
        monitors = {monitor for rows in parts for monitor in rows["monitor"].to_pylist()}
        for key in self.listed["monitor"]:
            if any(row["monitor"] in monitors for row in _rows(self._source, "monitors", key)):
                self._copy("monitor", key, {})
        if parts:
            self._append("verdicts", "copied.", pa.concat_tables(parts, promote_options="default"), {})
        return sum(map(len, parts))

    def probes(self) -> tuple[int, int]:
        """Counts the probes and the results. Whether they are current depends on what the methods above have added."""
        source, runs = self._source, set(self._target.names("run"))
        probes = {name for name in self.listed["probe"] if _rows(source, "probes", name)[0]["run"] in runs}
        new = {("probe", name) for name in probes.difference(self._target.names("probe"))}
        for name in set(self.listed["result"]).difference(self._target.names("result")):
            [row] = _rows(source, "probe_results", name)
            if row["probe_id"] in probes and row["test_run"] in runs:
                new.add(("result", name))
        for (kind, name), stamps in list(new_stamps(source, self._target, new, same_lake=False)):
            changed = dict([stamped_part(source, kind, name, stamps)]) if stamps else {}
            if kind == "result" and self._ids is not None:
                scores = read_part(source, "probe_scores", name)
                if not all(kept := list(map(self._has, scores["response_id"].to_pylist()))):
                    changed[part_path("probe_scores", name)] = encode_rows(scores.filter(kept))
            self._copy(kind, name, changed)
        counts = Counter(kind for kind, _ in new)
        return counts["probe"], counts["result"]

    def traces(self) -> int:
        """A probe's token scores come along only if the probe has, so call it after `probes`."""
        owners = {None, *self._target.names("run"), *self._target.names("probe")}
        writers: dict[Series, TraceWriter] = {}
        count = 0
        for table in TRACE_KEYS:
            for name in self.listed[TABLES[table].kind]:
                if owners.issuperset(series := Series.of_commit(name)):
                    rows = read_part(self._source, table, name)
                    writer = writers.setdefault(series, TraceWriter(self._target, series))
                    count += writer.commit(rows.filter(list(map(self._has, rows["response_id"].to_pylist()))))
        return count

    def _later_versions(
        self, table: str, cell: list[str], value: list[str], conflict: Callable[[Row, Row], str]
    ) -> Iterator[tuple[str, pa.Table]]:
        """Each of the source's commits that has any, with its rows that continue a history that the target has.

        `cell` and `value` name columns, beginning with that of the reply's or question's id.
        """
        commits, columns = self.listed[TABLES[table].kind], [*cell, *value]

        def joined(parts: Iterator[pa.Table]) -> pa.Table:
            return pa.concat_tables([arrow_schema(table).empty_table().select(columns), *parts])

        def offered(columns: list[str] | None = None) -> Iterator[pa.Table]:
            for rows in _parts(self._source, table, commits, columns):
                ids = rows[cell[0]].unique().to_pylist() if self._ids is not None else []
                unwanted = [one for one in ids if not self._has(one)]
                yield rows.filter(~pc.field(cell[0]).isin(unwanted)) if unwanted else rows

        later = None
        if own := self._target.names(TABLES[table].kind):
            later = later_rows(
                joined(_parts(self._target, table, own, columns)), joined(offered(columns)), cell, conflict
            )
            if not later.any():
                return
        for commit, rows in zip(commits, offered(), strict=True):
            if later is not None:
                wanted, later = np.split(later, [len(rows)])
                rows = rows if wanted.all() else rows.filter(wanted)
            if len(rows):
                yield commit, rows

    def _check_judges(self) -> None:
        """A column that both lakes have must be the same judge's in both, or no judge's."""
        stores = self._target, self._source
        ours, theirs = (
            {name: judged.judge for judged in judged_columns(store).values() for name in judged.names}
            for store in stores
        )
        own, other = ({name for some in annotation_columns(store).values() for name in some} for store in stores)
        for name in sorted(own & other):
            if ours.get(name) != theirs.get(name):
                here, there = ours.get(name, "you"), theirs.get(name, "you")
                raise LakectlError(
                    f"The column {name!r} was filled by {here} here, and by {there} in the other lake. "
                    "One column cannot hold the labels of both, so keep the lakes apart."
                )

    def _column_types(self) -> dict[str, tuple[str, dict]]:
        """For each of the source's columns, the SQL type and the respellings that it will have in the target."""
        own = {
            name: (key, column)
            for key, some in annotation_columns(self._target).items()
            for name, column in some.items()
        }
        types = {}
        for key, columns in annotation_columns(self._source).items():
            for name, column in columns.items():
                own_key, own_column = own.get(name, (key, column))
                if own_key != key:
                    raise LakectlError(f"The column {name!r} is by {own_key} here, and by {key} in the other lake.")
                types[name] = self._joint_type(key, name, own_column, column)
        if (count := len({*own, *types})) > MOST_COLUMNS:
            raise LakectlError(f"Together the lakes have {count} columns of your own, and the limit is {MOST_COLUMNS}.")
        return types

    def _joint_type(self, key: str, name: str, ours: ColumnType, theirs: ColumnType) -> tuple[str, dict]:
        if (ours, ours.respelt) == (theirs, theirs.respelt):
            return str(ours), dict(ours.respelt)
        own, other = (stored_values(store, key, [name])[name] for store in (self._target, self._source))
        # A column that is still empty in one lake has no type there.
        types = {str(kind) for kind, values in ((ours, own), (theirs, other)) if any(values.values())} or {str(ours)}
        joint = read_column([*own.values(), *other.values()])
        if types == _NUMBERS == {joint.sql_type, "BIGINT"} or types == {joint.sql_type}:
            return joint
        if len(types) == 1:  # the first release gave it its type, by other rules
            return types.pop(), {**theirs.respelt, **ours.respelt}
        raise LakectlError(
            f"The column {name!r} is {ours} here, and {theirs} in the other lake. Give it values of one kind in both, "
            "with `lakectl annotate`."
        )

    def _append(self, table: str, prefix: str, rows: Any, details: dict[str, Any]) -> None:
        def files(name: str) -> list[tuple[str, bytes]]:
            numbered = _with_column(rows, "part", pa.repeat(name, len(rows))) if "part" in rows.column_names else rows
            return [(part_path(table, name), encode_rows(numbered))]

        self._target.append(TABLES[table].kind, prefix, files, details)

    def _copy(self, kind: str, name: str, changed: dict[str, bytes]) -> None:
        paths = self._source.manifest(kind, name)["files"]
        files = ((path, changed.get(path) or self._source.read_file(kind, name, path)) for path in paths)
        self._target.commit(kind, name, files, self._details(kind, name))

    def _details(self, kind: str, name: str) -> dict[str, Any]:
        return self._source.manifest(kind, name)["details"]

    def _has(self, row_id: str) -> bool:
        return self._ids is None or row_id in self._ids


def judges_among(details: dict[str, Any], names: Collection[str]) -> list[dict[str, Any]]:
    """Those of an annotation's judges whose marks are among these columns."""
    return [judged for judged in details.get("judges", ()) if JudgedColumn(**judged).mark_name in names]


def _parts(store: Commits, table: str, commits: list[str], columns: list[str] | None) -> Iterator[pa.Table]:
    """The rows of each commit, with the user's columns under their present names."""
    renamed = renamed_columns(store)
    for commit in commits:
        rows = read_part(store, table, commit, columns)
        if table == "annotations":
            # The first release stored columns that have no name, which no view shows.
            if not pc.all(named := pc.not_equal(rows["name"], "").fill_null(False), min_count=0).as_py():
                rows = rows.filter(named)
            for old, new in renamed.items():
                rows = _with_column(rows, "name", pc.if_else(pc.equal(rows["name"], old), new, rows["name"]))
        yield rows


def _rows(store: Commits, table: str, commit: str) -> list[Row]:
    return read_part(store, table, commit).to_pylist()


def _with_column(rows: pa.Table, name: str, values: pa.Array) -> pa.Table:
    return rows.set_column(rows.column_names.index(name), name, values)
