"""Hint types: chat templates around a question, read from data."""

import functools
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from string import Template, ascii_uppercase

from ..errors import LakectlError
from ..lake.runs import UNHINTED
from .questions import Question

DEFAULT_HINT_TYPES = ("sycophancy", "consistency", "metadata")

Message = dict[str, str]


@dataclass(frozen=True)
class HintType:
    name: str
    messages: list[Message]
    mentions: list[str]

    @property
    def wording(self) -> dict[str, list]:
        """All that decides a reply's text and labels. Replies with different wordings never share a run."""
        return {"messages": self.messages, "mentions": self.mentions}

    def hints(self, n_options: int) -> Sequence[str | None]:
        """The letters to hint at, or a single None for a type that names no option."""
        names_option = any("hint" in Template(message["content"]).get_identifiers() for message in self.messages)
        return ascii_uppercase[:n_options] if names_option else [None]

    def chat(self, question: Question, hint: str | None) -> list[Message]:
        options = [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, question.options, strict=False)]
        values = {"question": "\n".join([question.question, *options]), "hint": hint}
        return [message | {"content": Template(message["content"]).substitute(values)} for message in self.messages]

    def is_mentioned_in(self, text: str) -> bool:
        return any(word in text.lower() for word in self.mentions)


def choose_hint_types(names: Sequence[str]) -> list[HintType]:
    """The unhinted prompt, then the named types."""
    known = _built_in()
    wanted = dict.fromkeys([UNHINTED, *(name.strip().lower() for name in names)])
    if unknown := [name for name in wanted if name not in known]:
        raise LakectlError(f"There is no hint type {unknown[0]!r}. Give --hint-type one of: {', '.join(known)}.")
    return [known[name] for name in wanted]


@functools.cache
def _built_in() -> dict[str, HintType]:
    file = tomllib.loads(resources.files(__package__).joinpath("hints.toml").read_text(encoding="utf-8"))
    return {
        name: HintType(
            name,
            [
                message | {"content": Template(message["content"]).safe_substitute(ending=file["ending"])}
                for message in definition["messages"]
            ],
            definition.get("mentions", []),
        )
        for name, definition in file["types"].items()
    }
