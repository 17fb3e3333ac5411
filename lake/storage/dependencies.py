"""Which commits rest on which. A commit is of no use without those that it was made from."""

from collections import defaultdict
from collections.abc import Iterator

from ...errors import DamagedLakeError
from ..arrays.token_groups import token_layers_in
from ..catalog.packs import read_part
from ..catalog.tables import TABLES
from ..runs import Plan, RunSpec, read_plan, read_specs
from .commits import Commits, predecessor

Commit = tuple[str, str]  # its kind and its name
# A commit rests only on earlier ones of its own kind, and on kinds before its own in this order.
KINDS = (
    "run",
    "plan",
    "block",
    "fill",
    "monitor",
    "batch",
    "verdict",
    "label",
    "annotation",
    "probe",
    "result",
    "trace",
    "answer_trace",
    "pack",
)


def check_plans(store: Commits) -> None:
    """Raise if a plan has no run or a block has no plan, as in a copy taken during an ingest. It reads no part."""
    # Later kinds are listed first, so that a writer at work cannot make a commit seem to lack another.
    blocks, steps, specs = store.names("block"), store.names("plan"), read_specs(store)
    slots = {run: len(read_plan(store, spec).questions) for run, spec in specs.items()}
    ahead = [("run", run) for run, spec in specs.items() if spec.parent and spec.parent not in specs]
    ahead += [("plan", name) for name in steps if name.rpartition(".")[0] not in specs]
    for name in blocks:
        run, _, block = name.rpartition(".")[0].rpartition(".")
        if run not in specs or not block.isdecimal() or int(block) * specs[run].block_size >= slots[run]:
            ahead.append(("block", name))
    if ahead:
        raise DamagedLakeError(
            f"The {' '.join(ahead[0])} of {store.folder.root} rests on a commit that is missing. "
            "Copy the lake again, or run `lakectl verify --repair`."
        )


def with_dependants(store: Commits, removed: set[Commit]) -> list[Commit]:
    """These commits, and all that cannot stand without them or without a commit that the lake never had.

    Each comes before those that it rests on, which is the order in which to remove them.
    """
    survey = _Survey(store)
    for kind in KINDS:
        for name in survey.listed[kind]:
            if (kind, name) in removed or not survey.stands(kind, name):
                survey.remove(kind, name)
    return [*(commit for commit in removed if commit[0] not in KINDS), *reversed(survey.gone)]


class _Survey:
    """Goes through the commits in the order in which they rest on each other, and notes what still stands."""

    def __init__(self, store: Commits) -> None:
        self._store = store
        self.listed = {kind: store.names(kind) for kind in reversed(KINDS)}
        # A steered run rests on its parent, so it and its blocks are looked at after all others.
        steered = {run for run, manifest in store.sound_manifests("run").items() if manifest["details"].get("parent")}
        self.listed["run"].sort(key=lambda run: run in steered)
        self.listed["block"].sort(key=lambda name: name.rsplit(".", 2)[0] in steered)
        self.gone: dict[Commit, None] = {}
        self._standing = {kind: set(names) for kind, names in self.listed.items()}
        self._specs: dict[str, RunSpec] = {}
        self._plans: dict[str, Plan] = defaultdict(Plan)
        self._replies: set[str] = set()
        self._unhinted: set[tuple[str, str]] = set()  # each run and question that has its unhinted reply
        self._monitors: set[str] = set()
        self._shrunk_runs: set[str] = set()
        self._relabelled = False

    def remove(self, kind: str, name: str) -> None:
        self.gone[kind, name] = None
        self._standing[kind].discard(name)
        # A file such as `000001 (copy).parquet` leaves a trace too, but no probe was ever fitted on it.
        self._relabelled |= kind in ("label", "annotation") and name.isdecimal()
        if kind == "block":
            self._shrunk_runs.add(name.rsplit(".", 2)[0])

    def stands(self, kind: str, name: str) -> bool:
        earlier = predecessor(kind, name)
        if earlier and earlier not in self._standing[kind]:
            return False
        # Each kind has a method of its name, which also notes what the commit gives to those that rest on it.
        return getattr(self, f"_{kind}")(name, self._store.manifest(kind, name)["details"])

    def _run(self, name: str, details: dict) -> bool:
        self._specs[name] = RunSpec(**details)
        return not details.get("parent") or details["parent"] in self._standing["run"]

    def _plan(self, name: str, step: dict) -> bool:
        run = name.rpartition(".")[0]
        if run not in self._standing["run"]:
            return False
        self._specs[run] = self._specs[run].with_pieces(step.get("pieces", []))
        self._specs[run] = self._specs[run].with_token_layers(step.get("token_layers", []))
        self._plans[run] = self._plans[run].extended(step, self._specs[run].block_size)
        return True

    def _block(self, name: str, details: dict) -> bool:
        run = name.rsplit(".", 2)[0]
        if not self._is_planned(run, details):
            return False
        plan, parent = self._plans[run], self._specs[run].parent
        rows = list(self._rows("replies", name, "response_id", "question_id", "hint_type", "hint_index"))
        if any(hint_index >= len(plan.hints) for *_, hint_index in rows):
            return False
        if parent in self._shrunk_runs and any((parent, question) not in self._unhinted for _, question, *_ in rows):
            return False
        self._replies.update(response_id for response_id, *_ in rows)
        self._unhinted.update((run, question) for _, question, hint_type, _ in rows if hint_type == "none")
        return True

    def _fill(self, name: str, details: dict) -> bool:
        return name.rpartition(".")[0] in self._standing["block"] and self._is_planned(name.rsplit(".", 3)[0], details)

    def _monitor(self, name: str, details: dict) -> bool:
        self._monitors.update(monitor for (monitor,) in self._rows("monitors", name, "monitor"))
        return True

    def _batch(self, name: str, details: dict) -> bool:
        if name.startswith("sent."):
            return name.removeprefix("sent.") in self._standing["batch"]
        return name.partition(".")[0] in self._standing["monitor"] and self._replies.issuperset(details["response_ids"])

    def _verdict(self, name: str, details: dict) -> bool:
        rows = self._rows("verdicts", name, "response_id", "monitor")
        return ("batch", name.removeprefix("batch.")) not in self.gone and all(
            response_id in self._replies and monitor in self._monitors for response_id, monitor in rows
        )

    def _label(self, name: str, details: dict) -> bool:
        return all(response_id in self._replies for (response_id,) in self._rows("labels", name, "response_id"))

    def _annotation(self, name: str, details: dict) -> bool:
        # An ingest may store its rows' columns before the rows, so a reply that is absent need not have been lost.
        if details["key"] != "response_id" or not self._shrunk_runs:
            return True
        return all(response_id in self._replies for (response_id,) in self._rows("annotations", name, "id"))

    def _probe(self, name: str, details: dict) -> bool:
        return all(self._is_unchanged(run) for (run,) in self._rows("probes", name, "run"))

    def _result(self, name: str, details: dict) -> bool:
        tests, scores = (
            self._rows("probe_results", name, "probe_id", "test_run"),
            self._rows("probe_scores", name, "response_id"),
        )
        has_replies = all(response_id in self._replies for (response_id,) in scores)
        return has_replies and all(probe in self._standing["probe"] and self._is_unchanged(run) for probe, run in tests)

    def _trace(self, name: str, details: dict) -> bool:
        rows = self._rows("token_scores", name, "probe_id", "response_id")
        return all(probe in self._standing["probe"] and response_id in self._replies for probe, response_id in rows)

    def _answer_trace(self, name: str, details: dict) -> bool:
        return all(one in self._replies for (one,) in self._rows("answer_probabilities", name, "response_id"))

    def _pack(self, name: str, details: dict) -> bool:
        table = TABLES.get(name.partition(".")[0])
        return not table or self._standing[table.kind].issuperset(details["commits"])

    def _is_planned(self, run: str, details: dict) -> bool:
        if run not in self._standing["run"]:
            return False
        spec = self._specs[run]
        has_questions = details["block"] * spec.block_size < len(self._plans[run].questions)
        has_token_layers = set(token_layers_in(details)) <= set(spec.token_layers)
        return has_questions and has_token_layers and set(details["arrays"]) <= {piece.array for piece in spec.pieces}

    def _is_unchanged(self, run: str) -> bool:
        """Whether all that a probe may have used of a run is still there. A lost label may have been of any run."""
        return run in self._standing["run"] and run not in self._shrunk_runs and not self._relabelled

    def _rows(self, table: str, commit: str, *columns: str) -> Iterator[tuple]:
        part = read_part(self._store, table, commit, columns)
        return zip(*(part[column].to_pylist() for column in columns), strict=True)
