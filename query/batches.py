"""The rows of a selection, a few at a time, with their texts."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..lake.catalog.reply_parts import PLACE, ReplyParts
from ..lake.catalog.tables import quoted
from ..lake.storage.commits import Commits
from .sql import sql_errors

_LONG = ("prompt", "text", "prompt_ids", "token_ids")
_OF_QUESTION = ("question", "options", "source_id")
_QUESTION_KEY = ("dataset", "question_id")
_BATCH_BYTES = 32 * 2**20
# Roughly what a row's long columns take: for its prompt, and for each token of its reply.
_PROMPT_BYTES, _TOKEN_BYTES = 2048, 8


class Rows:
    """Some replies in the order of their places, with columns of `responses` and of `questions`.

    The query is run once, so a condition that draws at random gives every column the same rows. Only the `short`
    columns are sorted and kept. The long ones are read for each batch.
    """

    def __init__(
        self,
        store: Commits,
        connection: duckdb.DuckDBPyConnection,
        replies: duckdb.DuckDBPyRelation,
        columns: Sequence[str],
    ) -> None:
        names = dict.fromkeys([*columns, "response_id", "n_tokens", *_QUESTION_KEY, *PLACE])
        short = ", ".join(quoted(name) for name in names if name not in (*_LONG, *_OF_QUESTION))
        with sql_errors():
            self.short = replies.select(short).order(", ".join(PLACE)).to_arrow_table(2**16)
        self.columns, self._connection, self._parts = list(columns), connection, ReplyParts(store)

    def __len__(self) -> int:
        return len(self.short)

    def batches(self, columns: Sequence[str], added_bytes: int = 0) -> Iterator[pa.Table]:
        """`added_bytes` are what the caller adds to each row."""
        n_tokens = self.short["n_tokens"].fill_null(0).to_numpy().astype(np.int64)
        sizes = added_bytes + _PROMPT_BYTES + _TOKEN_BYTES * n_tokens
        _, starts, counts = np.unique(sizes.cumsum() // _BATCH_BYTES, return_index=True, return_counts=True)
        for start, count in zip(starts, counts, strict=True):
            sources = [short := self.short.slice(start, count)]
            if long := [name for name in columns if name in _LONG]:
                sources.append(self._parts.rows(short, long))
            if not set(columns).isdisjoint(_OF_QUESTION):
                questions, places = self._questions
                sources.append(questions.take(places[start : start + count]))
            found = {name: source[name] for source in sources for name in source.column_names}
            yield pa.table([found[name] for name in columns], list(columns))

    def __iter__(self) -> Iterator[tuple]:
        """The values of `columns`. Python's take many times the room of Arrow's, so few are made at once."""
        for batch in self.batches(self.columns):
            for few in batch.to_batches(256):
                yield from zip(*(column.to_pylist() for column in few.columns), strict=True)

    @cached_property
    def _questions(self) -> tuple[pa.Table, pa.ChunkedArray]:
        """The lake's questions, and the place among them of each reply's."""
        wanted = [name for name in _OF_QUESTION if name in self.columns]
        with sql_errors():
            query = f"SELECT {', '.join([*_QUESTION_KEY, *wanted])} FROM stored.plain_questions"
            questions = self._connection.sql(query).to_arrow_table()
        keys = (
            pc.binary_join_element_wise(*rows.select(_QUESTION_KEY).columns, " ") for rows in (self.short, questions)
        )
        return questions.select(wanted).combine_chunks(), pc.index_in(*keys)
