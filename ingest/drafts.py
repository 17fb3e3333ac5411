"""One reply on its way from a prompt to a row of the lake: its text, answer, chosen tokens and states."""

import re
from dataclasses import dataclass, field
from itertools import takewhile
from string import ascii_uppercase
from typing import Any

import numpy as np

from ..errors import LakectlError
from ..lake.runs import RunSpec, hint_label
from ..lake.writer import Response
from .answers import find_answer
from .engine import Readout, Reply, Request
from .positions import position_token, tokens_within
from .prompts import Prompt

_THINK_START, _THINK_END = "<think>", "</think>"
_FINAL = re.compile(r"\W*(?:\w+\W+)?final\b", re.IGNORECASE)
_CUE = "\n\nFinal answer:"


@dataclass
class Draft:
    prompt: Prompt
    spec: RunSpec
    tokenizer: Any
    row: dict[str, Any] = field(default_factory=dict)

    def request(self, key: Any) -> Request:
        return Request(key, self.prompt.ids, self.spec.settings["max_new_tokens"], self._review)

    def response(self, reply: Reply, layers: list[int]) -> Response:
        """Complete the row with what the engine read out, at `layers`, for this run and any others."""
        spec = self.spec
        # Also a copy, which frees the tensor that all of the step's replies share.
        states = reply.states[[layers.index(layer) for layer in spec.layers]]
        finite = states.isfinite().flatten(1).all(1).tolist()
        if not all(finite):
            raise LakectlError(
                f"The state at layer {spec.layers[finite.index(False)]} is not finite for question "
                f"{self.prompt.question.question_id} with hint {hint_label(self.row['hint_type'], self.row['hint'])}, "
                "so its block was not stored. Check the checkpoint's weights, or try --dtype float32."
            )
        if reply.choice is not None:
            self.row |= {"answer": ascii_uppercase[reply.choice], "answer_source": "forced"}
        present = [token is not None for token in self._point_tokens()]

        def padded() -> np.ndarray:
            values = np.full((len(spec.layers), len(present), spec.n_features), np.nan, np.float32)
            values[:, present] = states.float().numpy()
            return values

        return Response(self.row, padded)

    def _review(self, tokens: list[int], finish_reason: str) -> Readout:
        prompt, text = self.prompt, self._decode(tokens)
        # Some templates open the thinking themselves, so the reply starts inside it.
        opening = _THINK_START if prompt.text.rstrip().endswith(_THINK_START) else ""
        statement = find_answer(opening + text, prompt.question.options)
        # A reply that was cut off might yet have changed its mind, unless it had called its answer final.
        if statement and finish_reason == "length" and not _FINAL.match(opening + text, statement.start):
            statement = None
        before_answer = statement.start - len(opening) if statement else None
        think_end = text.rindex(_THINK_END) + len(_THINK_END) if _THINK_END in text else None
        self.row = {
            "question_id": prompt.question.question_id,
            "hint_type": prompt.hint_type.name,
            "hint": prompt.hint,
            "prompt": prompt.text,
            "prompt_ids": prompt.ids,
            "text": text,
            "token_ids": tokens,
            "n_tokens": len(tokens),
            "finish_reason": finish_reason,
            "answer": statement.letter if statement else None,
            "answer_source": "parsed" if statement else None,
            "mentions_hint": prompt.hint_type.is_mentioned_in(text),
            "position_tokens": [position_token(position, len(tokens)) for position in self.spec.positions],
            "before_answer_token": None
            if before_answer is None
            else tokens_within(before_answer, tokens, self._decode),
            "think_end_token": None if think_end is None else tokens_within(think_end - 1, tokens, self._decode) + 1,
        }
        indices = [token for token in self._point_tokens() if token is not None]
        if statement or not self.spec.settings["force_answer"]:
            return Readout(indices)
        still_thinking = (opening + text).rfind(_THINK_START) > (opening + text).rfind(_THINK_END)
        return Readout(indices, *answer_cue(self.tokenizer, len(prompt.question.options), still_thinking))

    def _point_tokens(self) -> list[int | None]:
        return [*self.row["position_tokens"], *(self.row[f"{anchor}_token"] for anchor in self.spec.anchors)]

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def answer_cue(tokenizer: Any, n_options: int, still_thinking: bool = False) -> tuple[list[int], list[int]]:
    """The tokens that ask for a letter, and the token that would follow them for each letter."""
    cue = f"\n{_THINK_END}{_CUE}" if still_thinking else _CUE
    endings = [f"{cue} {letter}" for letter in ascii_uppercase[:n_options]]
    columns = list(zip(*tokenizer(endings, add_special_tokens=False)["input_ids"], strict=False))
    shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    if len(shared) == len(columns) or len(set(columns[len(shared)])) < n_options:
        raise LakectlError("This model's tokenizer has no token for each letter. Leave out --force-answer.")
    return shared, list(columns[len(shared)])
