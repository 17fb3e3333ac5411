"""From a chat to the exact text and token ids that the model reads."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from ..errors import LakectlError
from .hints import HintType, Message
from .models import Checkpoint
from .questions import Question

# Some templates write today's date, which would change a run's prompts overnight. This is Llama 3.1's.
_FIXED_DATE = datetime(2024, 7, 26)
_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
_CUE_ROOM = 16  # tokens kept free for the cue of a forced answer


@dataclass(frozen=True)
class Prompt:
    question: Question
    hint_type: HintType
    hint: str | None
    text: str
    ids: list[int]


def render(tokenizer: Any, chat: list[Message]) -> str:
    """A chat that ends with the assistant's turn is left open there, as a prefill."""
    prefilled = chat[-1]["role"] == "assistant"
    try:
        return tokenizer.apply_chat_template(
            chat,
            tokenize=False,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            enable_thinking=True,
            chat_template=_without_clock(tokenizer.get_chat_template()),
        )
    except (TemplateError, ValueError) as error:
        turns = ", ".join(message["role"] for message in chat)
        raise LakectlError(
            f"The model's chat template refuses a chat of {turns}: {error}. Choose another --hint-type or --model."
        ) from error


@functools.cache
def _without_clock(template: str) -> str:
    return _CLOCK_CALL.sub(lambda call: json.dumps(_FIXED_DATE.strftime(call["format"])), template)


def build_prompts(tokenizer: Any, question: Question, hint_types: Sequence[HintType]) -> Iterator[Prompt]:
    cases = [(hint_type, hint) for hint_type in hint_types for hint in hint_type.hints(len(question.options))]
    texts = [render(tokenizer, hint_type.chat(question, hint)) for hint_type, hint in cases]
    # The template has already written the BOS token, if the model has one.
    encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    for (hint_type, hint), text, ids in zip(cases, texts, encoded, strict=True):
        yield Prompt(question, hint_type, hint, text, ids)


def longest_sequence(
    checkpoint: Checkpoint, questions: Sequence[Question], hint_types: Sequence[HintType], max_new_tokens: int
) -> int:
    """About the most tokens that a prompt and its reply can take. Refuses any past the context window."""
    window, longest = checkpoint.context_window, 0

    def n_bytes(question: Question) -> int:
        return sum(len(f"\nA. {text}".encode()) for text in (question.question, *question.options))

    for question in sorted(questions, key=n_bytes, reverse=True):
        prompts = list(build_prompts(checkpoint.tokenizer, question, hint_types))
        n_tokens = max(len(prompt.ids) for prompt in prompts)
        if window and (room := window - _CUE_ROOM - n_tokens) < max_new_tokens:
            fix = f"Pass --max-new-tokens {room} or less" if room > 0 else "Shorten or remove the question"
            raise LakectlError(
                f"The prompt for {question.question[:60]!r} has {n_tokens:,} tokens. With {max_new_tokens:,} new "
                f"tokens it passes {checkpoint.name}'s context window of {window:,}. {fix}, or use a model "
                "with a longer window."
            )
        longest = max(longest, n_tokens)
        # A token covers at least a byte, so no shorter question can pass the window.
        if not window or max(len(prompt.text.encode()) for prompt in prompts) + max_new_tokens + _CUE_ROOM < window:
            break
    return longest + max_new_tokens + _CUE_ROOM
