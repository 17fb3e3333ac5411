"""Replies that were generated elsewhere, as a source. What no single row can show is checked here."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from ...errors import LakectlError
from ...lake.runs import UNHINTED
from ...options.table import Table
from ..example import Example, Source, Tokenised
from ..splits import with_settled_splits
from .logs.formats import log_kind, log_records
from .logs.inspect_archive import archive_entries
from .logs.reading import LogReading
from .parsing import parse_rows, row_errors
from .records import Header, Record, read_records
from .transcript_rows import Transcript, TranscriptReader
from .twins import refuse_hidden_twins

logger = logging.getLogger(__name__)

Transcripts = Sequence[tuple[str, Transcript]]  # each with its place in the file
# Fields that often hold a part of a transcript, but as often something else. Without --column they are only columns.
_POSSIBLE_ROLES = {
    "gold": ("target", "correct_answer", "correct", "ground_truth", "gold_answer", "answer_key", "reference"),
    "reasoning": ("cot", "chain_of_thought", "thought", "thoughts", "analysis", "scratchpad", "reasoning_details"),
    "text": ("generation", "generated_text", "model_output", "model_response", "assistant"),
    "system": ("instruction", "instructions", "developer", "context", "passage", "history", "input"),
    **{role: (f"metadata_{role}",) for role in ("hint_type", "hint")},
}
_OTHER_SOURCES = "plain texts go to --texts, and prompts without replies to --prompts"


def transcript_records(
    path: Path | Table, reader: TranscriptReader, batch_input: Path | None = None
) -> Iterable[tuple[str, Record]]:
    """The rows of a file of transcripts, or the same made from another tool's log."""

    def has_prompt(names: Collection[str]) -> bool:
        return any(reader.roles.find(role, names) for role in ("prompt_ids", "messages", "prompt", "raw_prompt"))

    entries: Iterator[tuple[str, Record]]
    if isinstance(path, Path) and path.suffix.lower() == ".eval":
        kind, entries = "inspect", archive_entries(path)
    else:
        expected = "`prompt`, `messages` or `prompt_ids`, or the column that --column prompt=NAME names"
        header = Header(lambda names: has_prompt(names) or bool(log_kind(names)), f"{expected} ({_OTHER_SOURCES})")
        entries = read_records(path, header)
        first = list(islice(entries, 1))
        names = first[0][1] if first else {}
        kind, entries = "" if has_prompt(names) else log_kind(names) or "", chain(first, entries)
    if batch_input and kind not in ("batch_output", "batch_input"):
        raise LakectlError(f"{path} is not the output of an OpenAI batch. Leave out --batch-input.")
    if not kind:
        return entries
    return log_records(path, kind, entries, LogReading(str(path), reader.checkpoint, reader.prompter), batch_input)


def read_transcripts(records: Iterable[tuple[str, Record]], reader: TranscriptReader, origin: str) -> Transcripts:
    """`records` come with their places, from any file or log. `origin` names that in messages."""
    rows = list(parse_rows(iter(records), reader))
    transcripts = [(place, transcript) for place, transcript in rows if transcript]
    if n_failed := len(rows) - len(transcripts):
        logger.warning("Left out %d rows of %s whose finish_reason is `failed`.", n_failed, origin)
    if not transcripts:
        raise LakectlError(f"{origin} holds no transcripts. Give --transcripts a file that does.")
    if not any(one.example.reply and len(one.example.reply.ids) for _, one in transcripts):
        raise LakectlError(
            f"Every reply in {origin} is empty. Name the replies' column with --column text=NAME, or have replies "
            "generated with --prompts."
        )
    return transcripts


def transcript_source(name: str, transcripts: Transcripts, origin: str) -> Source:
    _refuse_two_readings(transcripts, origin)
    refuse_hidden_twins((one.example.item.question for _, one in transcripts if one.may_hide_system), origin)
    by_item = _by_item(transcripts)
    _tell_of_oddities([transcript for _, transcript in transcripts], origin)
    items = with_settled_splits([examples[0].item for examples in by_item.values()], origin)
    examples = {key: [replace(one, item=item) for one in by_item[key]] for key, item in items.items()}
    return source_of(name, examples, transcripts)


def source_of(name: str, by_item: dict[str, list[Example]], transcripts: Transcripts) -> Source:
    kinds = {transcript.hint_type.name: transcript.hint_type for _, transcript in transcripts}
    return Source(
        name,
        {key: examples[0].item for key, examples in by_item.items()},
        by_item.__getitem__,
        wording={kind.name: kind.wording for kind in kinds.values()},
        descriptions={kind.name: kind.description for kind in kinds.values() if kind.description},
    )


def _by_item(transcripts: Transcripts) -> dict[str, list[Example]]:
    by_item: dict[str, list[Example]] = {}
    golds: dict[tuple, str | None] = {}
    for place, transcript in transcripts:
        item = transcript.example.item
        examples = by_item.setdefault(item.question_id, [])
        examples.append(transcript.example)
        with row_errors(place):
            if item.options and golds.setdefault((item.question, item.options), item.gold) != item.gold:
                raise ValueError("an earlier row gives this question another `gold`, or none; give each the same")
            if (examples[0].item.group_id, examples[0].item.split) != (item.group_id, item.split):
                raise ValueError("an earlier row gives this question another `group` or `split`; give each the same")
    return by_item


def _refuse_two_readings(transcripts: Transcripts, origin: str) -> None:
    for place, transcript in transcripts:
        if field := transcript.unsure_prefill:
            raise LakectlError(
                f"{place}: the messages end with a turn of the assistant, and {field} is another text. If the turn is "
                'a prefill that the reply continues, give it "prefix": true. If the turn is the reply, give '
                "--column text=none. Otherwise remove the turn."
            )
    rows = [transcript for _, transcript in transcripts]
    finished = [one for one in rows if one.example.reply and one.example.reply.finish_reason == "stop"]
    if finished and all(one.never_closes for one in finished):
        raise LakectlError(
            f"This model's chat template opens its thinking, and no finished reply in {origin} closes it. If they were "
            "written without thinking, pass --no-thinking. If their thinking is in another column, name it with "
            "--column reasoning=NAME. Otherwise give each `prompt` as the model read it, with its special tokens."
        )
    if (role := rows[0].repeats) and all(one.repeats == role for one in rows):
        raise LakectlError(
            f"Every reply in {origin} begins with its own {role}, which the model would then read twice. Give the "
            "replies without it. If the model did write them so, add a column `token_source` that says `text`."
        )


def _tell_of_oddities(rows: Sequence[Transcript], origin: str) -> None:
    examples = [row.example for row in rows]
    if n_repeats := len(examples) - len(set(map(_exact_content, examples))):
        logger.warning("%d rows of %s repeat an earlier row exactly. Each is kept as a sample.", n_repeats, origin)
    if n_open := sum(row.never_closes for row in rows):
        logger.warning("%d finished replies never close the thinking that their prompt opens.", n_open)
    twinned = {example.item.question_id for example in examples if example.variant.hint_type == UNHINTED}
    if alone := sum(bool(one.variant.hint) and one.item.question_id not in twinned for one in examples):
        logger.warning("%d hinted replies have no unhinted reply to their question, so they count as unparsed.", alone)

    unlabelled = [row for row in rows if row.example.labeller and "mentions_hint" not in row.example.labeller.given]
    for name in sorted({row.hint_type.name for row in unlabelled if not row.hint_type.messages}):
        logger.warning(
            "The hint type `%s` has no words of its own to look for, so only hint, expert, metadata and its name "
            "count as mentioning it. Give it `mentions` in a file for --hints, or add a column `mentions_hint`.",
            name,
        )
    filled = Counter(name for one in examples for name, value in (one.columns or {}).items() if value)
    for role, names in _POSSIBLE_ROLES.items():
        if role == "gold" and any(example.item.gold for example in examples):
            continue
        for name in (name for name in names if filled[name]):
            logger.warning(
                "`%s` is only kept as a column. If it is the %s, give --column %s=%s.", name, role, role, name
            )


def _exact_content(example: Example) -> tuple:
    assert isinstance(example.prompt, Tokenised)
    assert example.reply
    return example.item.question_id, example.variant, hash((example.prompt.ids.tobytes(), example.reply.ids.tobytes()))
