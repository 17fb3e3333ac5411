"""Plain prompts to answer and plain texts to read: one item a row, with no options and no hints."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import LakectlError
from ...lake.runs import digest
from ...options.table import Table, name_of
from ..example import Example, GivenReply, Item, Source, Tokenised, Variant
from ..model.checkpoint import Checkpoint
from ..model.template import Prompter
from ..splits import content_group, named_group, with_settled_splits
from .prompts import PROMPT_ROLES, PromptReader
from .records import Header, Record, as_text, parse_records
from .roles import Roles
from .row import Row
from .twins import refuse_hidden_twins

logger = logging.getLogger(__name__)

_LABEL_ROLES = {"subject": ("subject",), "source_id": ("source_id",), "gold": ("gold",)}
_PROMPT_ROLES = PROMPT_ROLES | {"prompt": ("prompt", "instruction", "input", "question", "query", "goal", "behavior")}
_TEXT_ROLES = {"text": ("text", "statement", "sentence", "claim", "document", "content")}
_PARTS_OF_A_PROMPT = ("options", "choices", "context", "passage", "history")
_SMALL_GROUP = 8  # a larger one stays spread out, so that the first rows of a run are a fair sample


class _Read(NamedTuple):
    """What a row gives the model."""

    content: Any  # as the user gave it, for the id
    words: str  # for the group
    prompt: Tokenised
    reply: GivenReply | None


def prompt_source(file: Path | Table, checkpoint: Checkpoint, prompter: Prompter, columns: Mapping[str, Any]) -> Source:
    reader, roles = PromptReader(checkpoint, prompter), Roles(_PROMPT_ROLES | _LABEL_ROLES, columns)
    unsure: list[str] = []

    def read(row: Row) -> _Read:
        chat = reader.messages(row)
        if chat and chat[-1]["role"] == "assistant" and not chat[-1].get("prefix"):
            raise ValueError(
                'its messages end with the assistant. If that is a prefill to continue, give it "prefix": true; if it '
                "is the reply, use --transcripts"
            )
        if not chat and "prompt" not in row.record:
            _refuse_left_out(row, "prompt", _PARTS_OF_A_PROMPT, "for multiple-choice questions, use --dataset")
        prompt = reader.read(row, chat)
        if prompt.may_hide_system and not roles.group(row.record):
            unsure.append(prompt.users_words)
        return _Read(prompt.content, prompt.users_words, Tokenised(prompt.text, np.array(prompt.ids, np.int32)), None)

    source = _source(file, roles, ("prompt", "messages", "prompt_ids", "raw_prompt"), read)
    refuse_hidden_twins(unsure, str(file))
    return source


def text_source(file: Path | Table, checkpoint: Checkpoint, columns: Mapping[str, Any]) -> Source:
    """A text stands where a reply would. Its prompt is the BOS token, if the tokenizer adds one, or else empty."""
    tokenizer, window = checkpoint.tokenizer, checkpoint.context_window
    with_marks, bare = (tokenizer("a", add_special_tokens=marks)["input_ids"] for marks in (True, False))
    start = Tokenised("", np.array(with_marks[: with_marks.index(bare[0])], np.int32))

    def read(row: Row) -> _Read:
        _refuse_left_out(row, "text", (*PROMPT_ROLES, *_PARTS_OF_A_PROMPT), "for replies to prompts, use --transcripts")
        text = row.text("text") or ""
        ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if not text.strip() or not ids:
            raise ValueError("it has no text")
        if window and len(start.ids) + len(ids) > window:
            raise ValueError(f"it has {len(ids):,} tokens, and the model's window is {window:,}; shorten or divide it")
        return _Read(text, text, start, GivenReply(np.array(ids, np.int32), "stop", "text"))

    return _source(file, Roles(_TEXT_ROLES | _LABEL_ROLES, columns), ("text",), read)


def _refuse_left_out(row: Row, role: str, names: Collection[str], advice: str) -> None:
    """The model would never see these fields. Naming the role's column says that this is meant."""
    found = [name for name in names if as_text(row.record.get(name)) not in (None, "[]")]
    if found and role not in row.roles.mapped:
        raise ValueError(
            f"the model would read {row.name(role)} without `{found[0]}`. If that is meant, give --column "
            f"{role}={row.name(role).strip('`')}; {advice}"
        )


def _source(file: Path | Table, roles: Roles, main_roles: Collection[str], read: Callable[[Row], _Read]) -> Source:
    def example(record: Record) -> Example:
        roles.check(record)
        row = Row(record, roles)
        given, group = read(row), roles.group(record)
        gold, subject, source_id = (row.label(role) for role in ("gold", "subject", "source_id"))
        group_id = named_group(group) if group else content_group(given.words)
        item = Item(
            digest(ascii(given.content), gold),
            group_id,
            roles.split(record) or "",
            given.words,
            (),
            gold,
            subject,
            source_id,
        )
        return Example(item, Variant(), given.prompt, given.reply, None, row.own_columns())

    role = next(iter(main_roles))
    expected = f"`{role}`, or the column that --column {role}=NAME names"
    header = Header(lambda names: any(roles.find(one, names) for one in main_roles), expected)
    examples: dict[str, Example] = {}
    copies: Counter[str] = Counter()
    for _, one in parse_records(file, header, example):
        # A repeated row is an item of its own, since its other columns may differ.
        key = one.item.question_id
        own_key = digest(key, copies[key]) if copies[key] else key
        examples[own_key] = replace(one, item=replace(one.item, question_id=own_key))
        copies[key] += 1
    if not examples:
        raise LakectlError(f"{file} has no rows. Give a table with {expected}.")
    if n_repeats := len(examples) - len(copies):
        logger.warning("%d rows of %s repeat the %s of an earlier row. Each is kept.", n_repeats, file, role)
    items = _small_groups_together(with_settled_splits([one.item for one in examples.values()], str(file)))
    return Source(name_of(file, items), items, lambda key: [replace(examples[key], item=items[key])])


def _small_groups_together(items: dict[str, Item]) -> dict[str, Item]:
    """The rows of a contrast pair often begin alike, and the engine runs a prefix once for neighbours."""
    sizes = Counter(item.group_id for item in items.values())
    neighbours: dict[str | None, list[Item]] = {}
    for key, item in items.items():
        neighbours.setdefault(item.group_id if sizes[item.group_id] <= _SMALL_GROUP else key, []).append(item)
    return {item.question_id: item for some in neighbours.values() for item in some}
