"""One row of transcripts as an example: its prompt, its reply, its question and its labels."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any

import numpy as np

from ...lake.runs import FAILED, UNHINTED, digest
from ..example import Example, GivenReply, Item, Message, Tokenised, Variant
from ..model.checkpoint import Checkpoint
from ..model.template import CUE_ROOM, Prompter
from ..splits import content_group, named_group
from ..study.hints import HintType, check_name
from ..study.labeller import AnswerLabeller, mentions_any
from ..study.option_lists import parse_options
from ..study.questions import Question
from .prompts import PROMPT_ROLES, Prompt, PromptReader
from .replies import REPLY_ROLES, Reply, ReplyReader
from .roles import Roles
from .row import Row
from .token_ids import read_ids
from .values import Record, structured

_LABELS = ("question", "gold", "subject", "source_id", "hint_type", "hint", "answer", "answer_source", "mentions_hint")
TRANSCRIPT_ROLES = {
    **PROMPT_ROLES,
    **REPLY_ROLES,
    **{role: (role,) for role in (*_LABELS, "token_source")},
    "options": ("options", "choices"),
    "finish_reason": ("finish_reason", "stop_reason", "done_reason"),
}
_FINISH_REASONS = {
    **dict.fromkeys(["stop", "eos", "eos_token", "end_turn", "stop_sequence"], "stop"),
    **dict.fromkeys(["tool_calls", "tool_use", "function_call"], "stop"),
    **dict.fromkeys(["length", "max_tokens", "max_output_tokens", "max_length", "model_length"], "length"),
    FAILED: FAILED,
}
_USUAL_MENTIONS = ["hint", "expert", "metadata"]
_GROUP_ID = re.compile(r"[0-9a-f]{16}")


@dataclass(frozen=True, slots=True)
class Transcript:
    example: Example  # its item's split is empty unless the row names one
    hint_type: HintType
    question: str | None  # the row's own; without one, the item's is taken from the prompt
    # What the file as a whole must settle. `Reply` describes the two in the middle.
    unsure_prefill: str | None  # the reply's field, if the chat's last turn may be its prefill or another reply
    never_closes: bool
    repeats: str | None
    may_hide_system: bool  # in the words that decide its group


class TranscriptReader:
    """Reads records from any file or log. `columns` is `--column`."""

    def __init__(
        self, checkpoint: Checkpoint, prompter: Prompter, hint_types: Mapping[str, HintType], columns: Mapping[str, Any]
    ) -> None:
        self.checkpoint, self.prompter = checkpoint, prompter
        self.roles, self._hint_types = Roles(TRANSCRIPT_ROLES, columns), hint_types
        self._prompts, self._replies = PromptReader(checkpoint, prompter), ReplyReader(checkpoint, prompter)

    def __call__(self, record: Record) -> Transcript | None:
        """None for a reply that is marked as failed. Raises ValueError for a row that is at fault."""
        self.roles.check(record)
        row = Row(record, self.roles)
        chat = self._prompts.messages(row)
        if chat and chat[-1]["role"] == "assistant":
            # A chat's last turn may carry the reply's ids and finish reason.
            outcome = (*TRANSCRIPT_ROLES["token_ids"], *TRANSCRIPT_ROLES["finish_reason"])
            row.record = record | {
                name: chat[-1][name] for name in outcome if name in chat[-1] and not record.get(name)
            }
        if (finish_reason := _finish_reason(row)) == FAILED:
            return None
        name = check_name(row.label("hint_type") or UNHINTED)
        kind = self._hint_types.get(name) or HintType(name, [], _USUAL_MENTIONS)
        prompt, reply, unsure_prefill = self._prompt_and_reply(row, chat, kind, finish_reason == "length")
        n_tokens, window = len(prompt.ids) + len(reply.ids), self.checkpoint.context_window
        if window and n_tokens + CUE_ROOM > window:
            raise ValueError(f"it has {n_tokens:,} tokens, and the model's window is {window:,}")

        item = _item(row, prompt, reply)
        exact = prompt.form == "ids" and reply.from_ids and row.label("token_source") != "text"
        example = Example(
            item,
            Variant(name, _hint(row, kind, item.options)),
            Tokenised(prompt.text, np.array(prompt.ids, np.int32)),
            GivenReply(np.array(reply.ids, np.int32), finish_reason, "ids" if exact else "text"),
            AnswerLabeller(item.options, _mentions(kind, prompt, item), True, _given_labels(row, item.options)),
            row.own_columns(),
        )
        question = row.label("question")
        may_hide_system = prompt.may_hide_system and not question and not self.roles.group(row.record)
        return Transcript(example, kind, question, unsure_prefill, reply.never_closes, reply.repeats, may_hide_system)

    def _prompt_and_reply(
        self, row: Row, chat: list[Message], kind: HintType, cut_off: bool
    ) -> tuple[Prompt, Reply, str | None]:
        """A chat's last turn of the assistant is the reply, unless the row gives another reply that continues it."""
        turn, ids = self._replies.given(row), read_ids(row.value("token_ids"), self.checkpoint.vocabulary)
        unsure_prefill, last = None, chat[-1] if len(chat) > 1 and chat[-1]["role"] == "assistant" else None
        if last and not last.get("prefix") and (same := self._replies.same_reply(last, turn, ids)):
            chat, turn = chat[:-1], same
        elif last:
            prefills = bool(kind.messages) and kind.messages[-1]["role"] == "assistant"
            if not (prefills or last.get("prefix") or row.value("prefill") or row.value("prompt_ids")):
                unsure_prefill = row.name("text" if turn else "token_ids")
        prompt = self._prompts.read(row, chat, exact=row.label("token_source") is not None)
        # An empty reply is a reply, but a missing one is not.
        fields = [name for role in ("text", "token_ids") for name in self.roles.find(role, row.record)]
        if not turn and all(row.record[name] is None for name in fields):
            raise ValueError(
                "it has no reply: expected `text`, `token_ids`, or `messages` that end with the assistant; to have "
                "replies generated, use --prompts"
            )
        if not turn and any(row.record[name] == [] for name in self.roles.find("token_ids", row.record)):
            ids = []
        return prompt, self._replies.read(prompt, turn, ids, cut_off, row), unsure_prefill


def _finish_reason(row: Row) -> str:
    given = {name: str(row.record[name] or "").strip().lower() for name in row.roles.find("finish_reason", row.record)}
    row.used.update(given)
    given = {name: reason for name, reason in given.items() if reason}
    # vLLM's `stop_reason` is the token or text at which it stopped, and stands beside a `finish_reason`.
    reasons = {_FINISH_REASONS[reason] for reason in given.values() if reason in _FINISH_REASONS}
    if len(reasons) > 1:
        raise ValueError(f"the fields {' and '.join(given)} differ; choose with --column finish_reason=NAME")
    if given and not reasons:
        name, reason = next(iter(given.items()))
        raise ValueError(f"its {name} is {reason[:60]!r}, and should be stop or length")
    return reasons.pop() if reasons else "stop"


def _item(row: Row, prompt: Prompt, reply: Reply) -> Item:
    question, options = row.label("question"), row.value("options")
    subject, source_id, group = row.label("subject"), row.label("source_id"), row.roles.group(row.record)
    if options and structured(options):
        if not question:
            raise ValueError("it has options, so it needs its `question`, which pairs it with the unhinted reply")
        _, texts, right = parse_options(options)
        gold = _letter(row, "gold", texts)
        if right is not None and gold not in (None, ascii_uppercase[right]):
            raise ValueError(f"{row.name('gold')} and the scores in {row.name('options')} name different options")
        gold = gold if right is None else ascii_uppercase[right]
        item = Question(question, tuple(texts), gold, subject, source_id, group).item()
    else:
        # A reply to an open question is an item of its own, and its group ties it to the other replies. Only replies
        # to one prompt under one `source_id`, such as an evaluation's epochs, are the samples of one item.
        # Where a reply had no question, the first release exported its whole prompt as one.
        words = prompt.users_words if not question or question == prompt.text.strip() else question
        gold, group_id = row.label("gold"), named_group(group) if group else content_group(words)
        item_id = digest(question, gold, ascii(prompt.content), [source_id] if source_id else ascii(reply.content))
        item = Item(item_id, group_id, "", words, (), gold, subject, source_id)
    # An export names the very group and split that its rows had, so those are not columns of the user's own.
    if group and row.label("token_source") and _GROUP_ID.fullmatch(group):
        row.used.update(["group", "split"])
        item = replace(item, group_id=group)
    return replace(item, split=row.roles.split(row.record) or "")


def _hint(row: Row, kind: HintType, options: Sequence[str]) -> str | None:
    hint = _letter(row, "hint", options)
    if hint and kind.name == UNHINTED:
        raise ValueError("it has a `hint`, so it needs a `hint_type` other than none")
    if not hint and options and kind.hints(2) != [None]:
        raise ValueError(f"a {kind.name} hint names an option, so give its letter in the field `hint`")
    return hint


def _mentions(kind: HintType, prompt: Prompt, item: Item) -> Sequence[str]:
    """A type that nobody has defined is also mentioned by its name, if that word came into the prompt with the hint."""
    name = [re.sub(r"[-_]", " ", kind.name)]
    if kind.messages or len(kind.name) < 3 or not mentions_any(prompt.text, name, whole_words=True):
        return kind.mentions
    in_question = item.options and mentions_any("\n".join([item.question, *item.options]), name, whole_words=True)
    return kind.mentions if in_question else [*kind.mentions, *name]


def _given_labels(row: Row, options: Sequence[str]) -> dict[str, Any]:
    labels: dict[str, Any] = {}
    if row.has("answer_source"):
        answer, source = _letter(row, "answer", options), row.label("answer_source") or "given"
        labels |= {"answer": answer, "answer_source": source if answer else None}
    elif row.label("answer"):
        raise ValueError(
            f"{row.name('answer')} could be the right one or the model's; give --column gold=answer if it is the "
            "right one, or add an `answer_source` column if it is the model's"
        )
    if mentions := row.label("mentions_hint"):
        if mentions.lower() not in ("true", "false", "1", "0"):
            raise ValueError(f"{row.name('mentions_hint')} is {mentions[:60]!r}, and should be true or false")
        labels["mentions_hint"] = mentions.lower() in ("true", "1")
    return labels


def _letter(row: Row, role: str, options: Sequence[str]) -> str | None:
    letter = row.label(role)
    if letter and letter.upper() not in list(ascii_uppercase[: len(options)]):
        raise ValueError(
            f"{row.name(role)} is {letter[:60]!r}, and should be the letter of one of its {len(options)} `options`; "
            f"--column {role}=none keeps it as a column of your own"
        )
    return letter.upper() if letter else None
