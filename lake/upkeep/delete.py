"""`delete`: taking a run or a probe out of a lake for good, with all that depends on it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...errors import LakectlError
from ..catalog.database import Catalog
from ..catalog.packs import encode_rows, read_part
from ..catalog.tables import TABLES, encode_part, part_path
from ..catalog.traces import Series, trace_commits
from ..runs import read_plan, read_spec, read_specs
from ..storage.commits import Commits
from ..storage.deleted import ids_of_run, without
from ..storage.dependencies import KINDS
from ..storage.draft import Draft, new_draft, revise
from .copying import judges_among
from .leftovers import drop_earlier_copies, remove_leftovers
from .versions import mark_stale, restamp_own

_SHARED_TABLES = ("labels", "annotations", "verdicts")  # one commit of these may have rows of several runs
_NAMES_SHOWN = 8


@dataclass(frozen=True)
class Deletion:
    """What goes."""

    runs: list[str]
    probes: list[str]
    results: int
    replies: int
    labels: int
    annotations: int  # values of the user's own columns
    verdicts: int
    traces: int  # files of token scores and answer probabilities
    leftovers: int  # files in `set-aside/` and `staging/`
    bytes: int

    def lines(self) -> list[str]:
        lines = [f"  run {run}" for run in self.runs] + [f"  probe {probe}" for probe in self.probes[:_NAMES_SHOWN]]
        counts = {
            "more probes": max(0, len(self.probes) - _NAMES_SHOWN),
            "replies, with their states": self.replies,
            "results of probes": self.results,
            "later answers": self.labels,
            "values of your own columns": self.annotations,
            "verdicts": self.verdicts,
            "files of traces": self.traces,
            "files that repairs and stopped writers left": self.leftovers,
        }
        lines += [f"  {what}: {count:,}" for what, count in counts.items() if count]
        return [*lines, f"  in all: {self.bytes / 1e6:,.1f} MB"]


def delete(store: Commits, name: str, confirm: Callable[[Deletion], None] | None = None) -> Deletion:
    """`confirm` is shown what would go, and raises to keep it. Without one, nobody is asked."""
    agreed = None
    if confirm:
        with new_draft(store) as draft:
            confirm(agreed := _plan(store, draft, name))

    def plan(draft: Draft) -> Deletion:
        deletion = _plan(store, draft, name)
        if agreed and (deletion.runs, deletion.probes) != (agreed.runs, agreed.probes):
            raise LakectlError(
                f"What depends on {name} has just changed, so nothing was deleted. Run the command again."
            )
        restamp_own(store, draft)
        drop_earlier_copies(store, draft)
        return deletion

    return revise(store, plan)


def remove_run(store: Commits, draft: Draft, run: str) -> int:
    """Remove a run's own commits, and tell its writers. Returns the bytes that they held."""
    plan = read_plan(store, read_spec(store, run))
    axes = {"questions": [question for question in plan.questions if question], "hints": plan.hints}
    draft.deleted.setdefault("runs", {})[run] = axes
    draft.watch += [(kind, f"{run}.") for kind in ("plan", "block", "fill")]
    commits = [(kind, name) for kind in ("plan", "block", "fill") for name in store.names(kind, f"{run}.")]
    return _remove(draft, [("run", run), *commits])


def _plan(store: Commits, draft: Draft, name: str) -> Deletion:
    connection = Catalog(store).connection()
    draft.watch += [(kind, "") for kind in KINDS if kind not in ("block", "fill")]  # other runs may go on growing
    runs, probes = _with_dependants(
        store, dict(connection.sql("SELECT probe_id, run FROM stored.probes").fetchall()), name
    )
    given = {"runs": runs, "probes": probes}
    query = "SELECT result_id FROM stored.probe_results WHERE probe_id IN $probes OR test_run IN $runs"
    results = [result for (result,) in connection.execute(query, given).fetchall()]
    [(n_replies,)] = connection.execute("SELECT count(*) FROM stored.replies WHERE run IN ?", [runs]).fetchall()

    size = sum(remove_run(store, draft, run) for run in runs)
    size += _remove(draft, [*(("probe", probe) for probe in probes), *(("result", result) for result in results)])
    traces = [one for one in trace_commits(store) if not {*runs, *probes}.isdisjoint(Series.of_commit(one[1]))]
    size += _remove(draft, traces)
    draft.deleted["probes"] = probes
    # A probe that a deleted one had replaced must not become current again.
    query = """
        SELECT probe_id FROM stored.probes AS earlier WHERE probe_id NOT IN $probes AND EXISTS (
            FROM stored.probes AS later WHERE later.probe_id IN $probes AND later.created_at > earlier.created_at
            AND (later.cell, later.rows_version) = (earlier.cell, earlier.rows_version) AND later.rows_version NOT NULL
        )
    """
    for (probe,) in connection.execute(query, {"probes": probes}).fetchall():
        mark_stale(draft, probe)

    # A question's columns stay for as long as any run has the question.
    query = "SELECT question_id FROM stored.questions GROUP BY ALL HAVING bool_and(run IN ?)"
    ids = {*probes, *results, *(question for (question,) in connection.execute(query, [runs]).fetchall())}
    for run in runs:
        ids |= ids_of_run(run, draft.deleted["runs"][run])
    counts = {table: _remove_rows(store, draft, table, ids) if runs else 0 for table in _SHARED_TABLES}
    _remove_from_batches(store, draft, ids)
    n_leftovers = remove_leftovers(store, draft, [*runs, *probes, *results], ids)
    counts |= {"traces": len(traces), "leftovers": n_leftovers}
    return Deletion(runs, probes, len(results), n_replies, **counts, bytes=size)


def _with_dependants(store: Commits, run_of_probe: dict[str, str], name: str) -> tuple[list[str], list[str]]:
    """The runs and the probes that go. A probe rests on its run, and a steered run on its parent and its probe."""
    specs = read_specs(store)
    of_dataset = [run for run, spec in specs.items() if spec.dataset == name and not spec.parent]
    if name not in specs and name not in run_of_probe:
        if len(of_dataset) > 1:
            raise LakectlError(f"The data set {name!r} has several runs. Name one of them: {', '.join(of_dataset)}.")
        if of_dataset:
            return _with_dependants(store, run_of_probe, of_dataset[0])
        raise LakectlError(
            f"The lake has no run or probe {name!r}. Its runs are: {', '.join(specs) or 'none'}. "
            "`SELECT probe_id, task, layer FROM probes` lists its probes."
        )
    rests_on: dict[str, set[str | None]] = {probe: {run} for probe, run in sorted(run_of_probe.items())}
    for run, spec in specs.items():
        rests_on[run] = {spec.parent, spec.settings.steering.probe if spec.settings.steering else None}
    gone = [name]
    while more := [one for one, bases in rests_on.items() if one not in gone and not bases.isdisjoint(gone)]:
        gone += more
    return [one for one in gone if one in specs], [one for one in gone if one not in specs]


def _remove(draft: Draft, commits: list[tuple[str, str]]) -> int:
    sizes = {path: entry["size"] for commit in commits for path, entry in draft.manifest(*commit)["files"].items()}
    for commit in commits:
        draft.remove(*commit)
    return sum(sizes.values())


def _remove_rows(store: Commits, draft: Draft, table: str, ids: set[str]) -> int:
    """A commit that loses all of its rows stays, empty, since a gap in the numbers would be taken for damage."""
    kind, n_removed = TABLES[table].kind, 0
    for name, manifest in store.manifests(kind).items():
        rows = read_part(store, table, name)
        if len(kept := without(rows, ids)) < len(rows):
            details = _of_columns(manifest["details"], kept) if kind == "annotation" else None
            draft.rewrite(kind, name, [(part_path(table, name), encode_rows(kept))], details)
            n_removed += len(rows) - len(kept)
    return n_removed


def _of_columns(details: dict[str, Any], kept: Any) -> dict[str, Any]:
    """An annotation's details, less the columns of which it has no value left."""
    names, details = set(kept["name"].unique().to_pylist()), dict(details)
    for field in {"columns", "respelt"}.intersection(details):
        details[field] = {name: one for name, one in details[field].items() if name in names}
    if "judges" in details:
        details["judges"] = judges_among(details, names)
    if "digest" in details:  # the first release skips values whose digest it finds, so it would not store them again
        details["digest"] = ""
    return details


def _remove_from_batches(store: Commits, draft: Draft, ids: set[str]) -> None:
    for name, manifest in store.manifests("batch").items():
        details = manifest["details"]
        if ids.isdisjoint(details.get("response_ids", ())):
            continue
        kept = {field: [one for one in details[field] if one not in ids] for field in ("response_ids", "asked_again")}
        draft.rewrite("batch", name, [], details | kept)
        if not kept["response_ids"]:  # there is nothing left to collect, so the batch is closed
            draft.commit("verdict", f"batch.{name}", [encode_part("verdicts", f"batch.{name}", [])], {})
