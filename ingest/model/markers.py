"""A chat template's markers, found by having it write small chats. No model is known by name."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from ..example import Message
from .thinking import TAG, WELL_KNOWN, Thinking

# Writes a chat, with or without the opening of the next reply. It gives "" for one that the template refuses.
Write = Callable[[list[Message], bool], str]

_ASKED, _THOUGHT, _SAID, _ASKED_AGAIN = "Qqqq", "Tttt", "Ssss", "Rrrr"
_USER = {"role": "user", "content": _ASKED}
_REPLY = {"role": "assistant", "content": _SAID}
_CALL = {"id": "c" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
_PIECE = re.compile(rf"{TAG.pattern}|.", re.DOTALL)


def thinking_fields(text: str) -> Message:
    """A message's thinking under each of the names that templates look for."""
    return dict.fromkeys(["reasoning_content", "reasoning", "thinking"], text)


@dataclass(frozen=True)
class Turns:
    """What a template writes around the turns of a chat. Each is empty if the template does not show it."""

    user_start: str = ""
    user_end: str = ""
    reply_end: str = ""
    merges_system: bool = False  # it writes a system prompt at the start of the user's first turn

    def users_words(self, prompt: str) -> list[str]:
        """The user's turns in a prompt that the template has written."""
        if not (self.user_start and self.user_end):
            return []
        return [turn.partition(self.user_end)[0] for turn in prompt.split(self.user_start)[1:]]

    def end_of_users_last(self, prompt: str) -> int | None:
        """The offset just after the marker that ends the user's last turn."""
        if not (self.user_end and self.user_start in prompt):
            return None
        # The same marker may end a part of a prefilled reply, so the search goes forward from the turn's start.
        start = prompt.rindex(self.user_start) if self.user_start else max(prompt.rfind(self.user_end), 0)
        found = prompt.find(self.user_end, start)
        return found + len(self.user_end) if found >= 0 else None


def find_turns(write: Write) -> Turns:
    before, _, after = write([_USER], True).partition(_ASKED)
    chat = write([_USER, _REPLY, {"role": "user", "content": _ASKED_AGAIN}], True)
    between = chat.partition(_SAID)[2].partition(_ASKED_AGAIN)[0]
    user_start = "".join(reversed(_shared(_PIECE.findall(before)[::-1], _PIECE.findall(between)[::-1])))
    # The turn before the first one may be the template's own system turn, whose end is no part of the user's start.
    user_start = user_start.removeprefix(_first_tag(after)).strip()
    turns = Turns(user_start, _first_tag(after), _first_tag(write([_USER, _REPLY], False).partition(_SAID)[2]))
    said = turns.users_words(write([{"role": "system", "content": _SAID}, _USER], True))
    return replace(turns, merges_system=any(_SAID in turn for turn in said))


def find_thinking(write: Write, source: str, added_tokens: Iterable[str]) -> Thinking:
    """If the template writes no message's thinking, its `source` or the tokenizer's added tokens may name markers."""
    turn = write([_USER], True).partition(_ASKED)[2]
    thinking = _written_thinking(write, turn) or _named_in(source) or _named_in(" ".join(added_tokens)) or Thinking()
    turn = turn.partition(thinking.start)[0].partition(thinking.end)[0]
    plain = _between(write([_USER, _REPLY], False), _ASKED + turn, _SAID)
    chooses = TAG.search(plain) and thinking.end.endswith(plain.strip()) and plain.strip() != thinking.end
    return replace(thinking, turn=turn if turn.strip() else "", skipping=plain if chooses else "")


def _written_thinking(write: Write, turn: str) -> Thinking | None:
    """The markers that the template puts round the thinking of a message."""
    parts = [{"type": "thinking", "thinking": _THOUGHT}, {"type": "text", "text": _SAID}]
    fields = thinking_fields(_THOUGHT)
    for reply in (_REPLY | fields, _REPLY | {"content": parts}, _REPLY | fields | {"tool_calls": [_CALL]}):
        text = write([_USER, reply], False)
        head, closing = _PIECE.findall(_between(text, _ASKED, _THOUGHT)), _between(text, _THOUGHT, _SAID)
        opening = "".join(head[len(_shared(head, _PIECE.findall(turn))) :])
        if not opening.strip() and (tags := [n for n, piece in enumerate(head) if TAG.fullmatch(piece)]):
            opening = "".join(head[tags[-1] :])  # the template opens the thinking of every reply itself
        if "tool_calls" in reply and (tag := TAG.search(closing)):
            closing = closing[: tag.end()]  # the call comes next
        if TAG.search(opening) and TAG.search(closing):
            return Thinking(opening, closing)
    return None


def _named_in(text: str) -> Thinking | None:
    """A well-known pair of markers, or one with the word "think" whose second is its first with a slash."""
    tags = set(TAG.findall(text))
    pairs = [Thinking(tag, f"{tag[0]}/{tag[1:]}") for tag in sorted(tags) if "think" in tag.lower()]
    named = (one for one in (Thinking(), *WELL_KNOWN, *pairs) if set(TAG.findall(one.start + one.end)) <= tags)
    return next(named, None)


def _between(text: str, first: str, second: str) -> str:
    inside, found, _ = text.partition(first)[2].partition(second)
    return inside if found else ""


def _shared(first: Sequence[str], second: Sequence[str]) -> list[str]:
    """The pieces that both begin with."""
    return [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def _first_tag(text: str) -> str:
    tag = TAG.search(text)
    return tag[0] if tag else ""
