"""Copying some replies into another lake, with their states, columns, verdicts and probes, under the same ids."""

from collections.abc import Sequence

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from ..arrays.final_norm import read_final_norm
from ..arrays.writer import RunWriter
from ..catalog.annotations import KEYS
from ..catalog.database import configured
from ..catalog.packs import compact, copy_packs
from ..catalog.reply_parts import ReplyParts
from ..catalog.traces import trace_commits
from ..runs import RunSpec, digest, read_plan, read_spec
from ..storage.commits import Commits
from .copying import Copier
from .excerpt_blocks import LABELLED, BlockCopier

_WITH_TWINS = f"""
SELECT response_id, run, question_id, question_index, hint_index, hint_type, {", ".join(LABELLED)},
       response_id IN (SELECT response_id FROM stored.labels) AS relabelled
FROM stored.labelled
WHERE response_id IN (SELECT response_id FROM chosen) OR hint_type = 'none' AND (run, question_id) IN (
    SELECT DISTINCT coalesce(parent, run), question_id FROM chosen
)
ORDER BY run, question_index, hint_index
"""
_QUESTIONS = (
    "FROM stored.grouped WHERE run = ? AND question_id IN (SELECT question_id FROM own) ORDER BY question_index"
)


class Excerpt:
    """The chosen replies of a lake, and the unhinted replies that their categories rest on."""

    def __init__(self, store: Commits, connection: duckdb.DuckDBPyConnection, chosen: pa.Table) -> None:
        """`chosen` has the replies' response_id, run, parent and question_id."""
        self._store, self._connection = store, configured(connection.cursor())
        self._connection.register("chosen", chosen)
        self.replies = self._connection.sql(_WITH_TWINS).to_arrow_table()
        self._parts = ReplyParts(store)
        runs = set(self.replies["run"].unique().to_pylist())
        parents = {read_spec(store, run).parent or run for run in runs}
        self.specs = [read_spec(store, run) for run in [*sorted(parents), *sorted(runs - parents)]]

    def fingerprint(self) -> str:
        """It changes with the replies, and with any new answer, column, verdict, probe or trace in the lake."""
        later = [self._store.manifests(kind) for kind in ("label", "annotation", "verdict", "probe", "result")]
        later += [self._store.manifest(*commit) for commit in trace_commits(self._store)]
        return digest(self.replies["response_id"].to_pylist(), later)

    def write(self, target: Commits, narrowed: Sequence[RunSpec]) -> None:
        """`narrowed` has, for each of `specs`, the run to write, with only the sites, layers and points to keep."""
        # All plans come first, since a step in a lake that has blocks writes its `catalog.duckdb` again.
        for blocks in [self._plan_run(source, target, spec) for source, spec in zip(self.specs, narrowed, strict=True)]:
            blocks.copy()
        copy_packs(self._store, target, "replies")
        compact(target, "block")
        copier = Copier(self._store, target, {one for key in KEYS for one in self.replies[key].unique().to_pylist()})
        copier.annotations()
        copier.verdicts()
        copier.probes()
        copier.traces()

    def _plan_run(self, source: RunSpec, target: Commits, spec: RunSpec) -> BlockCopier:
        writer = RunWriter(target, spec, read_final_norm(self._store, spec.run))
        plan, own = read_plan(self._store, source), self.replies.filter(pc.field("run") == source.run)
        self._connection.register("own", own)
        questions = self._connection.sql(_QUESTIONS, params=[source.run]).to_dicts()
        labels = [plan.hints[index] for index in sorted(own["hint_index"].unique().to_pylist())]
        axes = {"hints": labels, "wording": plan.wording, "descriptions": plan.descriptions}
        # A run that keeps all of its questions also keeps the gaps between its steps, so that its shards still fit.
        if len(questions) == sum(map(bool, plan.questions)):
            for end in range(1, len(questions)):
                if questions[end]["question_index"] > questions[end - 1]["question_index"] + 1:
                    writer.grow(questions[:end], lambda _: axes)
        writer.grow(questions, lambda _: axes)
        writer.add_token_layers(spec.token_layers)
        return BlockCopier(self._store, self._parts, source, writer, own)
