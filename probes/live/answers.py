"""`trace --answers`: each option's probability, if the model had to answer at each position of a stored reply.

Each position is a request of its own: the reply up to there, and then a cue. The engine shares prefixes, so the longest
request runs the reply, and the others borrow its cache and run only their cues, on pages of their own.
"""

import logging
from collections.abc import Collection
from typing import NamedTuple

import pandas as pd

from ...errors import LakectlError
from ...ingest.engine import Readout, Reply, Request
from ...ingest.model.checkpoint import run_checkpoint
from ...ingest.model.loaded import EngineChoices, LoadedModel
from ...ingest.model.template import CUE_ROOM, Prompter
from ...ingest.study.labeller import answer_cue
from ...lake.catalog.database import Catalog
from ...lake.catalog.replies import Row
from ...lake.catalog.traces import Series, TraceWriter
from ...lake.points import DEFAULT_POSITIONS, Point, PointLabel, along, choose_points
from ...lake.runs import read_specs
from ...lake.storage.commits import Commits
from ...options.tracing import TraceOptions
from ...query.statistics.answers import settling
from .replay import Chosen, Finding, choose_replies, lacking, replay

logger = logging.getLogger(__name__)


def trace_answers(store: Commits, catalog: Catalog, options: TraceOptions) -> pd.DataFrame:
    """Returns how many of the chosen replies have settled on their answer, by category and position."""
    connection, specs, positions = catalog.connection(), read_specs(store), _positions(options)
    chosen = _with_options(choose_replies(connection, specs, options))
    if options.model and len({specs[run].revision for run in chosen}) > 1:
        raise LakectlError(f"--model names one model. Choose among its runs with --run: {', '.join(chosen)}.")
    writers = {run: TraceWriter(store, Series(run)) for run in chosen}
    left: dict[tuple[str, str, str], dict[str, list[Chosen]]] = {}  # by model, revision and dtype, and then by run
    for run, some in chosen.items():
        if new := lacking(writers[run], some, positions):
            left.setdefault((specs[run].model, specs[run].revision, specs[run].settings.dtype), {})[run] = new
    if not left:
        logger.info("Nothing to do: the lake already holds these probabilities.")
    for (model, revision, dtype), runs in left.items():
        longest = max(reply.length for some in runs.values() for reply in some) + CUE_ROOM
        choices = EngineChoices(dtype, options.device, (), longest)
        loaded = LoadedModel(run_checkpoint(model, revision, options.model), choices)
        for run, some in runs.items():
            asker = _Asker(loaded, loaded.prompter(specs[run].settings), positions, some, writers[run].held())
            replay(loaded, connection, specs[run], some, asker, writers[run])
            if failed := lacking(writers[run], some, positions):
                logger.warning(
                    "%d replies could not be read at some positions: the numbers were not finite, or the context full.",
                    len(failed),
                )
        del loaded, asker  # before the next one takes their memory
    return settling(catalog.connection(), [reply.response_id for some in chosen.values() for reply in some])


class _Stop(NamedTuple):
    """A place at which a reply is cut. In a short reply, several positions are one token."""

    response_id: str
    token_index: int
    positions: list[float]
    is_first: bool


class _Asker:
    def __init__(
        self,
        loaded: LoadedModel,
        prompter: Prompter,
        positions: list[PointLabel],
        replies: list[Chosen],
        held: Collection[tuple],
    ) -> None:
        self._prompter, self._positions, self._held = prompter, positions, held
        self._n_options = {reply.response_id: reply.n_options for reply in replies}
        self._window = loaded.checkpoint.context_window or float("inf")

    def requests(self, replies: list[Row]) -> list[Request]:
        return [request for reply in replies for request in self._stops(reply)]

    def finding(self, key: _Stop, reply: Reply) -> Finding:
        return Finding(key, None if reply.failed else reply.probabilities, key.is_first)

    def rows(self, findings: list[Finding]) -> list[Row]:
        return [
            {"response_id": stop.response_id, "position": at, "token_index": stop.token_index, "probabilities": values}
            for stop, values, _ in sorted(findings, key=lambda finding: finding.key)
            for at in stop.positions
            if values
        ]

    def _stops(self, reply: Row) -> list[Request]:
        response_id, prompt = reply["response_id"], reply["prompt_ids"]
        stops: dict = {}
        for position in self._positions:
            if (response_id, position) not in self._held:
                stops.setdefault(Point(position).token(reply), []).append(position)
        requests: list[Request] = []
        for index in sorted(stops, reverse=True):
            tokens = reply["token_ids"][:index]
            text = self._prompter.decode(tokens)
            cue, choices = answer_cue(self._prompter, reply["prompt"], text, self._n_options[response_id])
            if len(prompt) + index + len(cue) <= self._window:
                stop = _Stop(response_id, index, stops[index], is_first=not requests)
                requests.append(Request.replay(stop, prompt, tokens, Readout(cue=cue, choices=choices)))
        return requests


def _positions(options: TraceOptions) -> list[PointLabel]:
    positions = choose_points(options.positions or DEFAULT_POSITIONS)
    if anchors := along("anchor", positions):
        raise LakectlError(f"--answers reads at fractions of the reply, such as 0,0.5,1, and {anchors[0]} is none.")
    return positions


def _with_options(chosen: dict[str, list[Chosen]]) -> dict[str, list[Chosen]]:
    kept = {run: own for run, some in chosen.items() if (own := [reply for reply in some if reply.n_options > 1])}
    if not kept:
        raise LakectlError(
            "--answers weighs a question's options, and these replies are not to multiple-choice questions. "
            "To trace a probe on them, give --probe ID."
        )
    if n_left_out := sum(map(len, chosen.values())) - sum(map(len, kept.values())):
        logger.info("Left out %s replies that are not to multiple-choice questions.", f"{n_left_out:,}")
    return kept
