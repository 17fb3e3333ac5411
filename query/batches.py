"""The rows of a selection, a few at a time, with their texts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..lake.catalog.packs import decode_part, encode_rows
from ..lake.catalog.reply_parts import PLACE, ReplyParts
from ..lake.catalog.tables import quoted
from ..lake.storage.commits import Commits
from .sql import sql_errors

_LONG = ("prompt", "text", "prompt_ids", "token_ids")
_OF_QUESTION = ("question", "options", "source_id")
_QUESTION_KEY = ("dataset", "question_id")
_STREAMED_ROWS = 2**15
_QUESTIONS_IN_A_SECTION = 1024  # a section is the replies to some neighbouring questions of one run
_BATCH_BYTES = 32 * 2**20
# Roughly what a row's long columns take: for its prompt, and for each token of its reply.
_PROMPT_BYTES, _TOKEN_BYTES = 2048, 8


class Rows:
    """Some replies in the order of their places, with columns of `responses` and of `questions`.

    The query is run once, so a condition that draws at random gives every column the same rows. Its short columns
    are kept compressed, and are sorted only a section at a time. The long ones are read for each batch.
    """

    def __init__(
        self,
        store: Commits,
        connection: duckdb.DuckDBPyConnection,
        replies: duckdb.DuckDBPyRelation,
        columns: Sequence[str],
    ) -> None:
        names = dict.fromkeys([*columns, "response_id", "n_tokens", *_QUESTION_KEY, *PLACE])
        self._short = [name for name in names if name not in (*_LONG, *_OF_QUESTION)]
        self._sections: defaultdict[tuple[str, int], list[bytes]] = defaultdict(list)
        self._count = 0
        self.examples: dict[str, str] = {}  # each run, with the id of one of its replies
        with sql_errors():
            for batch in _stream(replies.select(", ".join(map(quoted, self._short)))):
                self._count += len(batch)
                for (run, number), rows in _by_section(batch):
                    self._sections[run, number].append(encode_rows(rows))
                    self.examples[run] = rows["response_id"][0].as_py()
        self.columns, self._connection, self._parts = list(columns), connection, ReplyParts(store)

    def __len__(self) -> int:
        return self._count

    def whole(self, columns: Sequence[str]) -> pa.Table:
        """Some short columns of all the rows."""
        return pa.concat_tables(self._sorted_sections(columns))

    def batches(self, columns: Sequence[str], added_bytes: int = 0) -> Iterator[pa.Table]:
        """`added_bytes` are what the caller adds to each row."""
        for section in self._sorted_sections(self._short):
            sizes = added_bytes + _PROMPT_BYTES + _TOKEN_BYTES * section["n_tokens"].fill_null(0).to_numpy().astype(int)
            _, starts, counts = np.unique(sizes.cumsum() // _BATCH_BYTES, return_index=True, return_counts=True)
            for start, count in zip(starts, counts, strict=True):
                sources = [short := section.slice(start, count)]
                if long := [name for name in columns if name in _LONG]:
                    sources.append(self._parts.rows(short, long))
                if not set(columns).isdisjoint(_OF_QUESTION):
                    questions, places = self._questions
                    sources.append(questions.take([places[key] for key in _question_keys(short)]))
                found = {name: source[name] for source in sources for name in source.column_names}
                yield pa.table([found[name] for name in columns], list(columns))

    def __iter__(self) -> Iterator[tuple]:
        """The values of `columns`. Python's take many times the room of Arrow's, so few are made at once."""
        for batch in self.batches(self.columns):
            for few in batch.to_batches(256):
                yield from zip(*(column.to_pylist() for column in few.columns), strict=True)

    def _sorted_sections(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        names = list(dict.fromkeys([*columns, *PLACE]))
        for _, pieces in sorted(self._sections.items()):
            rows = pa.concat_tables(decode_part(piece, names) for piece in pieces)
            yield rows.select(columns).take(pc.sort_indices(rows, [(name, "ascending") for name in PLACE[1:]]))

    @cached_property
    def _questions(self) -> tuple[pa.Table, dict[tuple[str, str], int]]:
        """The lake's questions, and the place of each among them."""
        wanted = [name for name in _OF_QUESTION if name in self.columns]
        with sql_errors():
            query = f"SELECT {', '.join([*_QUESTION_KEY, *wanted])} FROM stored.plain_questions"
            questions = self._connection.sql(query).to_arrow_table()
        places = {key: place for place, key in enumerate(_question_keys(questions))}
        return questions.select(wanted).combine_chunks(), places


def _stream(relation: duckdb.DuckDBPyRelation) -> Iterator[pa.RecordBatch]:
    try:
        yield from relation.to_arrow_reader(_STREAMED_ROWS)
    except OSError as error:  # Arrow keeps only the text of an error that comes after the query's first rows
        raise (duckdb.IOException if str(error).startswith("IO Error") else duckdb.Error)(str(error)) from error


def _by_section(batch: pa.RecordBatch) -> Iterator[tuple[tuple[str, int], pa.Table]]:
    rows, numbers = pa.table(batch), pc.divide(batch["question_index"], _QUESTIONS_IN_A_SECTION)
    for run in batch["run"].unique():
        of_run = pc.equal(batch["run"], run)
        for number in numbers.filter(of_run).unique():
            yield (run.as_py(), number.as_py()), rows.filter(pc.and_(of_run, pc.equal(numbers, number)))


def _question_keys(rows: pa.Table) -> Iterator[tuple[str, str]]:
    return zip(rows["dataset"].to_pylist(), rows["question_id"].to_pylist(), strict=True)
