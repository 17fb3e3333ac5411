"""Doing a little of an ingest and storing none of it, to see how long all of it would take."""

import random
from contextlib import suppress
from functools import partial
from itertools import starmap
from typing import Any

from ..model.loaded import LoadedModel
from ..model.server import server_writer
from ..plan import IngestPlan
from ..planning.blocks import Block, RunWork
from .drafts import Draft
from .forecast import Forecast
from .stream import Batch, requests_for, stream


class _TimeIsUpError(Exception):
    pass


class _Stopwatch(Forecast):
    most_seconds = 0.0

    def add_tokens(self, count: int) -> None:
        super().add_tokens(count)
        if self.seconds > self.most_seconds and self.seconds_left() is not None:
            raise _TimeIsUpError


def run_trial(plan: IngestPlan, seconds: float) -> dict[str, Any]:
    """The `seconds` and `replies` of the trial, and an `estimate` in seconds that may be `at_most`."""
    blocks = [(work, block) for work, blocks in zip(plan.works, plan.left, strict=True) for block in blocks]
    random.Random(0).shuffle(blocks)  # so that every data set has its share
    with server_writer(plan.options.base_url, plan.options.api_key_env, plan.checkpoint) as write:
        loaded = LoadedModel(plan.checkpoint, plan.engine_choices())
        respond = partial(Draft.response, read_layers=loaded.layers)

        def batch(work: RunWork, block: Block) -> Batch:
            requests = partial(requests_for, loaded, work.spec, work.source.wording, block.examples, write)
            return Batch(work.spec.run, requests, respond, lambda _: None)

        watch = _Stopwatch(sum(len(block.examples) for _, block in blocks), plan.settings.max_new_tokens)
        watch.most_seconds = seconds
        with suppress(_TimeIsUpError):
            stream(loaded.engine, starmap(batch, blocks), watch)
    estimate = watch.seconds + (watch.seconds_left() or 0)
    return {"seconds": watch.seconds, "replies": watch.n_replies, "estimate": estimate, "at_most": watch.is_bound}
