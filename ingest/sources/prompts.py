"""A prompt as a user's file gives it: token ids, chat messages or text, with a system prompt and tools."""

import json
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, NamedTuple

from ..example import Message
from ..model.checkpoint import Checkpoint
from ..model.markers import thinking_fields
from ..model.template import Prompter
from .messages import holds, holds_messages, read_messages, said_in
from .roles import Roles
from .row import Row
from .token_ids import check_spelling, padding_tokens, read_ids
from .values import Record, json_value

PROMPT_ROLES = {
    "prompt_ids": ("prompt_ids", "prompt_token_ids"),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt",),
    "raw_prompt": ("raw_prompt",),
    "system": ("system", "system_prompt", "system_message"),
    "tools": ("tools",),
    "prefill": ("prefill",),
}


class Prompt(NamedTuple):
    text: str  # as the model reads it
    ids: list[int]
    form: str  # "ids" or "text" if it came ready for the model, or "chat" if the template has written it
    users_words: str  # the user's turns without the system prompt, or the whole text if it shows no turns
    content: Any  # what the user gave, in one form for all synonyms and all models; an id is a hash of it
    may_hide_system: bool  # whether `users_words` may begin with a system prompt all the same


@dataclass(frozen=True)
class PromptReader:
    """Its methods raise ValueError for a row that is at fault."""

    checkpoint: Checkpoint
    prompter: Prompter

    def read_record(self, record: Record) -> Prompt:
        """The prompt of a record that has the usual field names and no reply."""
        row = Row(record, Roles(PROMPT_ROLES, {}))
        return self.read(row, self.messages(row))

    def messages(self, row: Row) -> list[Message]:
        """The row's chat as it stands, which may end with a reply. Empty if the row has none."""
        given = [value] if (value := row.value("messages")) is not None else []
        if isinstance(prompt := row.value("prompt"), list) or holds_messages(prompt):
            given.append(prompt)
        chats = list(map(read_messages, given))
        if len(chats) == 2 and chats[1] not in (chats[0], chats[0][:-1]):
            raise row.conflict("messages", "prompt")
        return chats[0] if chats else []

    def read(self, row: Row, chat: list[Message], exact: bool = False) -> Prompt:
        """`chat` is the row's `messages` without any reply. With `exact`, no token is taken for padding."""
        value = row.value("prompt")
        text = None if isinstance(value, list) or holds_messages(value) else row.text("prompt")
        text = text if text and text.strip() else None
        system, tools, prefill = row.text("system"), _tools(row), row.text("prefill")
        row.used -= set(row.roles.find("system", row.record))  # it stays a column too, for SQL to tell pairs apart
        turns = chat or ([{"role": "user", "content": text}] if text else [])
        if raw := _raw_prompt(row, turns):
            turns = turns or [{"role": "user", "content": raw}]
        if ids := read_ids(row.value("prompt_ids"), self.checkpoint.vocabulary):
            ids = ids if exact else self._unpadded(ids)
            for turn in turns:
                if turn["role"] in ("system", "user"):
                    check_spelling(self.prompter, ids, turn["content"], "prompt")
            form, whole = "ids", self.prompter.decode(ids)
        elif raw:
            form, whole, ids = "text", raw, self._raw_ids(raw)
        elif not turns:
            raise ValueError(
                "it has no prompt: expected `prompt`, `messages` or `prompt_ids`; for plain texts, use --texts"
            )
        elif chat or not self._is_rendered(text or ""):
            form, whole = "chat", self._rendered(_completed(row, turns, system, prefill), tools)
            ids = self.prompter.encode([whole])[0]
        else:
            form, whole = "text", text or ""
            ids = self._tokenised(whole)

        if chat and text and not self._agrees(text, whole):
            raise row.conflict("messages", "prompt")
        if form != "chat":
            tool = _tool_name(tools[0]) if tools else None
            self._check_nothing_is_left_out(row, whole, {"system": system, "prefill": prefill, "tools": tool})
        given = [(turn["role"], said_in(turn)) for turn in _completed(row, turns, system, prefill)]
        content = [raw, tools] if raw else [given or ids, tools]
        words, may_hide_system = self._users_words(turns, whole, form, system)
        return Prompt(whole, ids, form, words, content, may_hide_system)

    def _users_words(self, turns: list[Message], whole: str, form: str, system: str | None) -> tuple[str, bool]:
        said, is_merged = [turn["content"] for turn in turns if turn["role"] == "user"], False
        if form != "chat" and (not said or (len(turns) == 1 and self._is_rendered(said[0]))):
            said, is_merged = self.prompter.turns.users_words(whole), self.prompter.turns.merges_system
        words = "\n".join(said).strip()
        if is_merged and system:
            words = words.removeprefix(system.strip()).strip()
        return words or whole, is_merged and not system

    def _check_nothing_is_left_out(self, row: Row, whole: str, parts: dict[str, str | None]) -> None:
        """A prompt that is ready for the model cannot take further parts, so it must hold them already."""
        for role, part in parts.items():
            if part and not holds(whole, part):
                raise ValueError(
                    f"the prompt is read as it stands, and does not hold {row.name(role)}; "
                    f"put that in, or leave it out with --column {role}=none"
                )

    def _rendered(self, chat: list[Message], tools: list | None) -> str:
        """The template's text for a chat. Some templates pass over what they do not know, which is refused here."""
        text = self._render(chat, tools)
        if tools and text == self._render(chat, None):
            raise ValueError("this model's chat template has no place for tools; give --column tools=none to drop them")
        for number, turn in enumerate(chat):
            changes: dict[str, Message] = {}
            if turn["content"].strip() not in text:
                changes[f"a turn of the {turn['role']}"] = turn | {"content": "?"}
            if calls := turn.get("tool_calls"):
                renamed = calls[-1] | {"function": calls[-1]["function"] | {"name": "?"}}
                changes["a tool call"] = turn | {"tool_calls": [*calls[:-1], renamed]}
            for part, changed in changes.items():
                if text == self._render([*chat[:number], changed, *chat[number + 1 :]], tools):
                    raise ValueError(f"this model's chat template leaves out {part}; give the prompt as it was read")
        return text

    def _render(self, chat: list[Message], tools: list | None) -> str:
        try:
            return self.prompter.render_given(for_template(chat), tools)
        except ValueError:
            if not any("tool_calls" in turn for turn in chat):
                raise
            return self.prompter.render_given(for_template(chat, arguments_as_text=True), tools)

    def _is_rendered(self, text: str) -> bool:
        """Text that holds a special token or the template's turns is for the model as it is, as is a base model's."""
        tokenizer, turns = self.prompter.tokenizer, self.prompter.turns
        return not tokenizer.chat_template or self._has_special_token(text) or bool(turns.users_words(text))

    def _has_special_token(self, text: str) -> bool:
        return any(token in text for token in self.prompter.special_tokens)

    def _tokenised(self, text: str) -> list[int]:
        if self.prompter.tokenizer.chat_template or self._has_special_token(text):
            return self.prompter.encode([text])[0]
        return self.prompter.tokenizer(text, verbose=False)["input_ids"]  # with the BOS token that no template wrote

    def _raw_ids(self, text: str) -> list[int]:
        """With the BOS token that the tokenizer adds to any text, unless a template has written it already."""
        tokenizer, system = self.prompter.tokenizer, self.prompter.system_prompt
        if system and not holds(text, system):
            raise ValueError("the prompt is read as it stands, and does not hold --system-prompt; leave that out")
        has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        return tokenizer(text, add_special_tokens=not has_bos, verbose=False)["input_ids"]

    def _agrees(self, text: str, whole: str) -> bool:
        """Whether a `prompt` beside `messages` only repeats them: a user's turn, or the very text of the template."""
        if self._is_rendered(text):
            return whole.strip().endswith(text.strip())
        return holds(whole, text)

    def _unpadded(self, ids: list[int]) -> list[int]:
        """Without the padding that a batch puts on the left, which the model never attended to."""
        padding = padding_tokens(self.checkpoint) - {self.prompter.tokenizer.bos_token_id}
        return list(dropwhile(padding.__contains__, ids)) or ids


def for_template(chat: list[Message], arguments_as_text: bool = False) -> list[Message]:
    """Templates differ in what they call a message's reasoning, and a few want a call's arguments as JSON text."""

    def written(call: Record) -> Record:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    turns = [turn | thinking_fields(turn["reasoning"]) if "reasoning" in turn else dict(turn) for turn in chat]
    for turn in turns:
        if arguments_as_text and "tool_calls" in turn:
            turn["tool_calls"] = list(map(written, turn["tool_calls"]))
    return turns


def _completed(row: Row, chat: list[Message], system: str | None, prefill: str | None) -> list[Message]:
    """The chat with the system prompt and the prefill that the row gives beside it, each once."""
    for role, speaker, text, place in (("system", "system", system, 0), ("prefill", "assistant", prefill, -1)):
        if not chat or not text or not text.strip():
            continue
        if chat[place]["role"] != speaker:
            turn = {"role": speaker, "content": text}
            chat = [turn, *chat] if place == 0 else [*chat, turn]
        elif chat[place]["content"].strip() != text.strip():
            raise ValueError(
                f"{row.name(role)} differs from the {speaker}'s turn in the messages; "
                f"leave it out with --column {role}=none"
            )
    return chat


def _raw_prompt(row: Row, turns: list[Message]) -> str | None:
    """A text that the model read as it stands. Any other prompt beside it must be a part of it."""
    raw = row.text("raw_prompt")
    if raw and not all(holds(raw, turn["content"]) for turn in turns):
        raise row.conflict("raw_prompt", "messages" if row.value("messages") else "prompt")
    return raw


def _tools(row: Row) -> list | None:
    advice = f"{row.name('tools')} should be a list of tools' JSON schemas; if it is not, give --column tools=none"
    try:
        tools = json_value(row.value("tools"))
    except ValueError:
        raise ValueError(advice) from None
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError(advice)
    return tools or None


def _tool_name(tool: Record) -> str:
    function = tool.get("function")
    return str((function if isinstance(function, dict) else tool).get("name", ""))
