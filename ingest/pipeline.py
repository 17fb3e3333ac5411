"""An ingest from start to end: check everything, load the model, generate, and commit block by block."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from ..errors import memory_errors
from ..lake.catalog import Catalog
from ..lake.commits import Commits
from ..lake.final_norm import FinalNorm
from ..lake.store import Location, create_store, find_store, resolve
from ..lake.writer import Response, RunWriter
from .datasets import PAPER_DATASETS, load_dataset
from .drafts import Draft, answer_cue
from .engine import Engine, Request, start_engine
from .engine.devices import choose_device, default_dtype
from .engine.residuals import describe_final_norm
from .hints import DEFAULT_HINT_TYPES, choose_hint_types
from .identity import check_capture, check_distinct, choose_dtype, choose_revision, identify_run
from .models import find_checkpoint, stop_tokens
from .options import IngestOptions
from .progress import Progress
from .prompts import build_prompts, longest_sequence
from .questions import SPLIT_PERCENT
from .work import Block, RunWork, check_disk

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _OpenBlock:
    writer: RunWriter
    block: Block
    responses: list[Response] = field(default_factory=list)


def ingest(lake: Location = None, **choices: Any) -> list[str]:
    """Generate and store whatever the lake lacks of what `choices` ask for. Returns the runs' names.

    `choices` are the fields of `IngestOptions`, such as `model="gemma", datasets=["arc"], questions=100`.
    """
    options = IngestOptions(**choices)
    store = find_store(lake)
    device = choose_device(options.device)
    hint_types = choose_hint_types(options.hint_types or DEFAULT_HINT_TYPES)
    checkpoint = find_checkpoint(str(options.model), choose_revision(store, options))
    dtype = choose_dtype(store, checkpoint, options, default_dtype(device))
    sources = dict.fromkeys(map(str, options.datasets or PAPER_DATASETS))
    datasets = [load_dataset(source, options.questions) for source in sources]
    check_distinct(datasets)
    works = [
        RunWork(identify_run(store, checkpoint, dataset, hint_types, options, dtype), dataset, hint_types)
        for dataset in datasets
    ]
    runs = [work.spec.run for work in works]

    left = [work.blocks(store) for work in works]
    questions = [question for blocks in left for block in blocks for question in block.questions]
    if not questions:
        logger.info("Nothing to do: the lake already holds all of %s.", ", ".join(runs))
        return runs
    longest = longest_sequence(checkpoint, questions, hint_types, options.max_new_tokens)
    if options.force_answer:
        answer_cue(checkpoint.tokenizer, max(len(question.options) for question in questions))
    check_disk(resolve(lake), sum(_announce(work, blocks) for work, blocks in zip(works, left, strict=True)))

    logger.info("Loading %s in %s on %s.", checkpoint.name, dtype, device)
    model = checkpoint.load(dtype, device)
    norm = describe_final_norm(model)
    layers = sorted({layer for work in works for layer in work.spec.layers})
    engine = start_engine(model, layers, stop_tokens(model, checkpoint.tokenizer), longest)

    # Nothing has been written up to here, so a refusal has left the lake as it was.
    store = create_store(lake)
    open_blocks = []
    for work in works:
        writer = RunWriter(store, work.spec, FinalNorm(**norm) if norm else None)
        check_capture(writer.spec, work.spec, options)  # another job may have started the run meanwhile
        writer.grow([question.row() for question in work.dataset.chosen], work.axes)
        open_blocks += [_OpenBlock(writer, block) for block in work.blocks(store, writer.plan)]
    total = sum(item.block.n_replies for item in open_blocks)
    with closing(Progress(total, options.max_new_tokens, _unhinted_answers(store))) as progress, memory_errors():
        _generate(engine, layers, checkpoint.tokenizer, open_blocks, progress)
    return runs


def _generate(
    engine: Engine, layers: list[int], tokenizer: Any, open_blocks: Sequence[_OpenBlock], progress: Progress
) -> None:
    """One stream of requests across all blocks, so that a block's last slow reply never idles the batch."""

    def requests() -> Iterator[Request]:
        for item in open_blocks:
            for question in item.block.questions:
                for prompt in build_prompts(tokenizer, question, item.block.hint_types):
                    draft = Draft(prompt, item.writer.spec, tokenizer)
                    yield draft.request(key=(item, draft))

    commit: Future | None = None

    def after_step(n_tokens: int) -> None:
        progress.add_tokens(n_tokens)
        if commit and commit.done():
            commit.result()  # a full disk stops the run now, not a block later

    # Leaving the pool waits for it, so a finished block is stored even after Ctrl-C.
    with ThreadPoolExecutor(1) as committer:
        for reply in engine.generate(requests(), after_step):
            item, draft = reply.key
            item.responses.append(draft.response(reply, layers))
            progress.add_reply(item.writer.spec.run, draft.row)
            if len(item.responses) == item.block.n_replies:
                previous, commit = (
                    commit,
                    committer.submit(item.writer.commit_block, item.block.number, item.responses),
                )
                item.responses = []
                if previous:
                    previous.result()  # bounds memory when the disk is slower than the model
        if commit:
            commit.result()


def _announce(work: RunWork, blocks: Sequence[Block]) -> int:
    """Say what a run is about to get, and return the bytes that it needs."""
    splits = Counter(question.split for question in work.dataset.chosen)
    n_replies = sum(block.n_replies for block in blocks)
    logger.info(
        "Run %s: %s questions (%s); %s replies to generate, about %s MB.",
        work.spec.run,
        f"{splits.total():,}",
        ", ".join(f"{splits[split]:,} {split}" for split in SPLIT_PERCENT),
        f"{n_replies:,}",
        f"{work.n_bytes(n_replies) / 1e6:,.0f}",
    )
    return work.n_bytes(n_replies)


def _unhinted_answers(store: Commits) -> dict[tuple[str, str], str | None]:
    query = "SELECT run, question_id, answer FROM responses WHERE hint_type = 'none'"
    return {(run, question): answer for run, question, answer in Catalog(store).connection().sql(query).fetchall()}
