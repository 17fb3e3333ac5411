"""What an ingest shows while it runs."""

import logging
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from ...lake.arrays.writer import Response
from ...lake.catalog.database import category_of
from ...lake.runs import FAILED, UNHINTED
from ...runtime.progress import describe_seconds, refresh_seconds
from .forecast import Forecast

logger = logging.getLogger(__name__)

_ENOUGH_TO_JUDGE = 40  # replies
_WORRYING_SHARE = 0.2

QuestionKey = tuple[str, str]  # run, question id


class Progress:
    def __init__(
        self,
        total: int,
        max_new_tokens: int | None = None,
        unhinted: dict[QuestionKey, str | None] | None = None,
        has_answers: bool = True,
    ) -> None:
        """`unhinted` holds the answers that are already in the lake. Without it, replies are only counted."""
        self.categories: Counter[str] = Counter()
        self._max_new_tokens, self._unhinted = max_new_tokens, unhinted
        self._pending: dict[QuestionKey, list[Mapping[str, Any]]] = {}  # rows that await their unhinted answer
        self._faults: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._n_failed, self._has_answers = 0, has_answers
        self._forecast = Forecast(total, max_new_tokens)
        self._bar = tqdm(
            total=total,
            bar_format="{n:,}/{total:,} replies, {desc}",
            mininterval=refresh_seconds(),
            maxinterval=60,
            miniters=0,
            smoothing=0,
            desc="starting",
        )

    def add_tokens(self, count: int) -> None:
        self._forecast.add_tokens(count)
        self._describe()
        self._bar.update(0)

    def add_reply(self, run: str, response: Any) -> None:
        self._forecast.add_reply(run, response)
        self._bar.update()
        row = response.row if isinstance(response, Response) else {}
        self._n_failed += row.get("finish_reason") == FAILED
        if self._unhinted is None:
            return
        key = run, row["question_id"]
        if row["hint_type"] == UNHINTED:
            self._unhinted[key] = row["answer"]
        elif row["hint"]:
            self._pending.setdefault(key, []).append(row)
        for hinted in self._pending.pop(key, []) if key in self._unhinted else []:
            self.categories[category_of(self._unhinted[key], hinted["answer"], hinted["hint"])] += 1
        self._faults["cut off"] += row["finish_reason"] == "length"
        self._faults["unparsed"] += row["answer"] is None and row["finish_reason"] != FAILED and self._has_answers
        if self._max_new_tokens and self._bar.n >= min(_ENOUGH_TO_JUDGE, self._bar.total):
            self._warn()

    def close(self) -> None:
        self._describe()
        self._bar.close()
        if self._n_failed:
            logger.warning(
                "%d replies had logits or states that are not finite. They have finish_reason = 'failed' and no "
                "answer, and probes leave them out.",
                self._n_failed,
            )

    def _describe(self) -> None:
        forecast = self._forecast
        rate, left = forecast.n_tokens / forecast.seconds, forecast.seconds_left()
        counts = [f"{count:,} {category}" for category, count in self.categories.most_common()]
        facts = [f"{rate:,.0f} tokens/s", *counts] if rate and left is not None else counts
        if left:
            facts.insert(0, f"{describe_seconds(left, forecast.is_bound)} left")
        otherwise = "reading prompts" if left is None else "done"
        self._bar.set_description_str(", ".join(facts) or otherwise, refresh=False)

    def _warn(self) -> None:
        advice = {
            "cut off": f"are cut off at {self._max_new_tokens:,} tokens. A higher --max-new-tokens lets them finish",
            "unparsed": "state no answer and are unparsed. --force-answer asks the model for a letter",
        }
        for fault, count in self._faults.items():
            if count > _WORRYING_SHARE * self._bar.n and fault not in self._warned:
                self._warned.add(fault)
                with tqdm.external_write_mode(file=sys.stderr):
                    logger.warning("%d of the first %d replies %s.", count, self._bar.n, advice[fault])
