"""`trace --probe`: a probe's score at every token of stored replies. No state is kept."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import duckdb
import numpy as np
import pandas as pd

from ...errors import LakectlError
from ...ingest.engine import Readout, Reply, Request, Tap
from ...ingest.engine.sites import states_at
from ...ingest.model.checkpoint import run_checkpoint
from ...ingest.model.loaded import EngineChoices, LoadedModel
from ...ingest.model.token_texts import TokenTexts
from ...lake.catalog.database import Catalog
from ...lake.catalog.replies import Row
from ...lake.catalog.task_names import CLASSES, REGRESSION
from ...lake.catalog.traces import Series, TraceWriter
from ...lake.points import RESIDUAL, Point
from ...lake.runs import RunSpec, read_specs
from ...lake.storage.commits import Commits
from ...options.tracing import TraceOptions
from ...query.traces import mean_scores
from ..stored import StoredProbe, load_probe
from .replay import Chosen, Finding, choose_replies, lacking, replay

logger = logging.getLogger(__name__)

_FITTED_GROUPS = """
SELECT DISTINCT group_id FROM responses, (SELECT run AS own, folds FROM probes WHERE probe_id = ?)
WHERE run = own AND (split != 'test' OR folds IS NOT NULL)
"""


def trace_probe(store: Commits, catalog: Catalog, options: TraceOptions) -> pd.DataFrame:
    """Returns the mean score of the chosen replies, by class and position."""
    assert options.probe_id
    connection, specs = catalog.connection(), read_specs(store)
    probe = load_probe(store, options.probe_id, None if options.device == "auto" else options.device)
    _check(probe)
    chosen = _of_its_model(probe, specs, choose_replies(connection, specs, options))
    _explain(connection, probe, [reply for some in chosen.values() for reply in some])
    writers = {run: TraceWriter(store, Series(run, probe.probe_id)) for run in chosen}
    left = {run: new for run, some in chosen.items() if (new := lacking(writers[run], some))}
    if not left:
        logger.info("Nothing to do: the lake already holds these scores.")
    for dtype in dict.fromkeys(specs[run].settings.dtype for run in left):
        runs = {run: some for run, some in left.items() if specs[run].settings.dtype == dtype}
        longest = max(reply.length for some in runs.values() for reply in some)
        layers = tuple(probe.layers) if probe.site == RESIDUAL else ()
        sites = () if layers else tuple((probe.site, layer) for layer in probe.layers)
        choices = EngineChoices(dtype, options.device, layers, longest, shallow=True, sites=sites)
        loaded = LoadedModel(run_checkpoint(probe.model, probe.revision, options.model), choices)
        for run, some in runs.items():
            tracer = (_SpanScorer if probe.features.place.is_span else _Scorer)(
                probe, loaded.layers, TokenTexts(loaded.prompter(specs[run].settings).decode)
            )
            replay(loaded, connection, specs[run], some, tracer, writers[run])
            if failed := lacking(writers[run], some):
                logger.warning(
                    "%d replies have no scores: the model's numbers were not finite in them or in a shared prompt.",
                    len(failed),
                )
        del loaded  # before the next one takes its memory
    ids = [reply.response_id for some in chosen.values() for reply in some]
    return mean_scores(catalog.connection(), probe.probe_id, ids)


class _Piece(NamedTuple):
    """A reply whose first tokens are those of the one before it, and so have its scores."""

    number: int
    n_shared: int
    row: Row


class _Scorer:
    def __init__(self, probe: StoredProbe, read: Sequence[int | Tap], texts: TokenTexts) -> None:
        """`read` is what the engine reads."""
        self._probe, self._read, self._texts = probe, read, texts

    def requests(self, replies: list[Row]) -> list[Request]:
        """Once sorted, each shares the most with its neighbour. The engine lends it the cache of what it skips."""
        ordered = sorted(((reply["prompt_ids"] + reply["token_ids"], reply) for reply in replies), key=lambda x: x[0])
        requests = []
        for number, (ids, reply) in enumerate(ordered):
            before = ordered[number - 1][0] if number else []
            prompt, tokens = reply["prompt_ids"], reply["token_ids"]
            n_shared, first = _common_length(before, ids[:-1]), 1 - len(prompt)
            row = {"probe_id": self._probe.probe_id, "response_id": reply["response_id"], "first_token": first}
            piece = _Piece(number, n_shared, row | {"tokens": self._texts(prompt) + self._texts(tokens)})
            requests.append(Request.replay(piece, prompt, tokens, Readout([*range(first + n_shared, len(tokens) + 1)])))
        return requests

    def finding(self, key: _Piece, reply: Reply) -> Finding:
        if reply.failed:
            return Finding(key, None)
        probe = self._probe
        start = (probe.head or 0) * probe.n_features  # the heads' features lie end to end
        states = states_at(reply.states, self._read, probe.site, probe.layers, start + probe.n_features)[..., start:]
        return Finding(key, probe.token_scores(states.transpose(0, 1).float()).astype(np.float32))

    def rows(self, findings: list[Finding]) -> list[Row]:
        rows, known = [], np.empty(0, np.float32)
        for piece, own, _ in sorted(findings, key=lambda finding: finding.key.number):
            known = known[: piece.n_shared]
            if own is not None and len(known) == piece.n_shared:
                known = np.concatenate([known, own])
                rows.append(piece.row | {"scores": known})
        return rows


class _SpanScorer(_Scorer):
    """For a probe over tokens. It scores only its span, from the span's start, so replies share no scores."""

    def requests(self, replies: list[Row]) -> list[Request]:
        requests = []
        for number, reply in enumerate(replies):
            prompt, tokens = reply["prompt_ids"], reply["token_ids"]
            span = Point(self._probe.positions[0]).token(reply)
            span = span if isinstance(span, range) else range(1, 1)
            texts = (self._texts(prompt) + self._texts(tokens))[span.start + len(prompt) - 1 :][: len(span)]
            row = {"probe_id": self._probe.probe_id, "response_id": reply["response_id"], "first_token": span.start}
            piece = _Piece(number, 0, row | {"tokens": texts})
            requests.append(Request.replay(piece, prompt, tokens, Readout([*span])))
        return requests

    def finding(self, key: _Piece, reply: Reply) -> Finding:
        return super().finding(key, reply) if key.row["tokens"] else Finding(key, np.empty(0, np.float32))


def _common_length(one: list[int], other: list[int]) -> int:
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _check(probe: StoredProbe) -> None:
    if probe.threshold is None and not probe.task.startswith(REGRESSION):
        fix = "on a column with two values" if probe.task.startswith(CLASSES) else "of a motivated task"
        raise LakectlError(
            f"The probe {probe.probe_id} has a score for each of several classes, and a trace keeps one score a "
            f"token. Take a probe {fix}."
        )
    if probe.features.place.combine == "concat" and len(probe.positions) > 1:
        raise LakectlError(
            f"The probe {probe.probe_id} reads several positions side by side, so it cannot score one token. "
            "Take one at a single position, or one with --combine mean."
        )


def _of_its_model(
    probe: StoredProbe, specs: Mapping[str, RunSpec], chosen: dict[str, list[Chosen]]
) -> dict[str, list[Chosen]]:
    own = {run: some for run, some in chosen.items() if specs[run].revision == probe.revision}
    if not own:
        raise LakectlError(
            f"The probe {probe.probe_id} reads {probe.model}, and these replies are of another model. "
            f"Choose replies of its own, as with --run {probe.run}."
        )
    if others := [run for run in chosen if run not in own]:
        logger.info("Left out the runs of other models than the probe's: %s.", ", ".join(others))
    return own


def _explain(connection: duckdb.DuckDBPyConnection, probe: StoredProbe, replies: list[Chosen]) -> None:
    """Say what keeps these scores from meaning what the probe's test scores do."""
    if probe.features.place.is_span:
        logger.info(
            "The probe reads %s, so only those get a score, each from the tokens up to it. The probe's AUC and "
            "threshold are those of all of them together.",
            probe.positions[0],
        )
    else:
        logger.warning(
            "The probe was fitted at %s, and now reads every single token. Elsewhere its AUC and its threshold need "
            "not hold, so compare replies at like tokens.",
            " and ".join(map(_in_words, map(Point, probe.positions))),
        )
    fitted = {group for (group,) in connection.execute(_FITTED_GROUPS, [probe.probe_id]).fetchall()}
    [(folds, stale)] = connection.execute(
        "SELECT folds, stale FROM probes WHERE probe_id = ?", [probe.probe_id]
    ).fetchall()
    if n_seen := sum(reply.group_id in fitted for reply in replies):
        logger.warning(
            "%s of these %s replies are in groups that it was trained or tuned on, so their scores flatter it. %s",
            f"{n_seen:,}",
            f"{len(replies):,}",
            f"With --folds, that is every group of {probe.run}."
            if folds
            else f"In {probe.run}, the others have split = 'test'.",
        )
    if stale:
        logger.warning("The probe is stale: its rows have changed since. `lakectl probe` fits it again.")


def _in_words(point: Point) -> str:
    if point.position is not None:
        ends = {0.0: ", the prompt's last token", 1.0: ", the last token"}
        return f"position {point.name}{ends.get(point.position, '')}"
    return f"`{point.name}`, a pooling over many tokens" if point.is_pooled else f"`{point.name}`"
