"""The prompts and replies that the controls read, as sequences of numbers, and their TF-IDF."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import duckdb
import numpy as np
import pandas as pd
from scipy import sparse

from ...lake.points import PROMPT_ANCHORS, Point, PointLabel
from .rows import TaskRows

_MOST_TERMS = 50_000
_BLOCK_WORDS = 2**20  # a word takes some 100 bytes while it is counted
_FIRST_PAIR = 2**31  # the numbers of words are below it, and those of pairs are not
_PROMPT_COLUMNS = [f"{anchor}_token" for anchor in PROMPT_ANCHORS]
# A word, a Chinese character or a mark. Case is kept, since "A" is an answer and "a" is not.
_WORD = r"\p{Han}|(?:[^\PL\p{Han}]|\pN)+|\S"
# A reply is read as its tokens wherever they are stored, so that it can be cut exactly where a probe reads.
_TEXTS = f"""
SELECT response_id, coalesce(len(prompt_ids), length(prompt), 0) AS prompt_length,
       [(hash(word) >> 33)::INTEGER FOR word IN regexp_extract_all(coalesce(prompt, ''), '{_WORD}')] AS prompt_words,
       coalesce(token_ids, [(hash(word) >> 33)::INTEGER FOR word IN regexp_extract_all(coalesce(text, ''), '{_WORD}')])
           AS reply_words,
       if(coalesce(anchors.user_end_token, anchors.hint_token) IS NULL, NULL, prompt_ids) AS prompt_tokens,
       anchors.user_end_token, anchors.hint_token
FROM responses JOIN prompt_anchors AS anchors USING (response_id)
WHERE run IN ($run, $parent) AND response_id IN (SELECT unnest($ids::VARCHAR[]))
"""


def with_texts(connection: duckdb.DuckDBPyConnection, rows: TaskRows) -> pd.DataFrame:
    """The rows' table, with `prompt_words`, `prompt_length` and `reply_words`, and what `up_to` needs."""
    table = rows.table
    # In hint recovery the hint is the label itself, so a control is given the prompt without it.
    prompt_ids = table["unhinted_id" if rows.task.recovers_hint else "response_id"]
    wanted = list({*table["response_id"], *prompt_ids.dropna()})
    # Naming the runs spares DuckDB the texts of all the others. A steered run has its twins in its parent.
    query = "SELECT run, coalesce(parent, run) FROM runs WHERE run = ?"
    [(run, parent)] = connection.execute(query, [rows.replies["run"].iloc[0]]).fetchall()
    texts = connection.execute(_TEXTS, {"run": run, "parent": parent, "ids": wanted}).df().set_index("response_id")
    prompts = texts.reindex(prompt_ids)
    return table.assign(
        prompt_words=[words if np.ndim(words) else np.empty(0, int) for words in prompts["prompt_words"]],
        prompt_length=prompts["prompt_length"].fillna(0).to_numpy(),
        reply_words=texts.loc[table["response_id"], "reply_words"].to_numpy(),
        prompt_tokens=prompts["prompt_tokens"].to_numpy(),
        **{column: prompts[column].array for column in _PROMPT_COLUMNS},
    )


def cuts_prompt(points: Sequence[PointLabel]) -> bool:
    """Whether a probe at these points has read only a part of the prompt."""
    return all(point in PROMPT_ANCHORS for point in points)


def up_to(table: pd.DataFrame, points: Sequence[PointLabel]) -> pd.DataFrame:
    """Cut the prompt and the reply at the last of the points, and add the length of that reply as `cot_length`."""
    numbers = table[["n_tokens", "before_answer_token", "think_end_token", *_PROMPT_COLUMNS]].astype("Int64")
    # Far fewer than the rows, since a reply's length and anchors are all that its cut depends on.
    distinct, places = numbers.drop_duplicates(), [Point(label) for label in points]
    replies = (dict(zip(numbers, values, strict=True)) for values in distinct.to_numpy(object, na_value=None))
    lasts = np.array([max(_last_token(point, reply) for point in places) for reply in replies], int)
    lasts = lasts[numbers.groupby(list(numbers), sort=False, dropna=False).ngroup()]
    lengths = lasts.clip(min=0)
    words = [
        whole[: len(whole) * length // max(n_tokens, 1)]
        for whole, length, n_tokens in zip(table["reply_words"], lengths.tolist(), table["n_tokens"], strict=True)
    ]
    table = table.assign(cot_length=lengths, reply_words=pd.Series(words, table.index, object))
    if not cuts_prompt(points):
        return table
    # The prompt is then read as its tokens too, so that the cut is exact.
    prompts = [
        tokens[: len(tokens) + last] if np.ndim(tokens) else whole
        for tokens, whole, last in zip(table["prompt_tokens"], table["prompt_words"], lasts, strict=True)
    ]
    return table.assign(
        prompt_words=pd.Series(prompts, table.index, object), prompt_length=table["prompt_length"] + lasts
    )


def _last_token(point: Point, reply: dict) -> int:
    """A training reply may lack the point at which a transfer is tested. All of its prompt or reply then counts."""
    if (last := point.last_token(reply)) is not None:
        return last
    return 0 if point.in_prompt else reply["n_tokens"]


class Tfidf:
    """Of the words and word pairs that at least two training rows have."""

    def __init__(self, train: Sequence[np.ndarray]) -> None:
        found, frequencies = zip(*map(_frequencies, _in_blocks(train)), strict=True)
        places, distinct = pd.factorize(np.concatenate(found))
        frequency = np.bincount(places, np.concatenate(frequencies))
        shared = np.flatnonzero(frequency >= 2)
        # A tie goes to a word before a pair, and then to the term that came first.
        kept = shared[np.lexsort([distinct[shared] >= _FIRST_PAIR, -frequency[shared]])[:_MOST_TERMS]]
        self._vocabulary = pd.Index(distinct[kept])
        self._rarity = 1 + np.log((1 + len(train)) / (1 + frequency[kept]))

    def __len__(self) -> int:
        return len(self._vocabulary)

    def __call__(self, texts: Sequence[np.ndarray]) -> sparse.csr_array:
        """(row, term), with rows of unit length."""
        return sparse.vstack([self._weighted(block) for block in _in_blocks(texts)], format="csr")

    def _weighted(self, texts: Sequence[np.ndarray]) -> sparse.csr_array:
        rows, terms = _terms(texts)
        known = (columns := self._vocabulary.get_indexer(terms)) >= 0
        matrix = _counts(rows[known], columns[known], (len(texts), len(self)))
        matrix.data = (1 + np.log(matrix.data)) * self._rarity[matrix.indices]
        matrix.data /= np.repeat(np.sqrt(matrix.power(2).sum(axis=1)), np.diff(matrix.indptr))
        return matrix


def _in_blocks(texts: Sequence[np.ndarray]) -> Iterator[Sequence[np.ndarray]]:
    block_of_text = np.cumsum([len(text) for text in texts]) // _BLOCK_WORDS
    starts = np.unique(block_of_text, return_index=True)[1].tolist()
    return (texts[start:stop] for start, stop in pairwise([*starts, len(texts)]))


def _frequencies(texts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The distinct terms in the order in which they come, and how many of the texts have each."""
    rows, terms = _terms(texts)
    columns, distinct = pd.factorize(terms)
    return distinct, np.bincount(_counts(rows, columns, (len(texts), len(distinct))).indices, minlength=len(distinct))


def _terms(texts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The row and the number of each word and of each pair of neighbours."""
    words = np.concatenate(list(texts)).astype(np.int64)
    rows = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
    neighbours = rows[1:] == rows[:-1]
    pairs = ((words[:-1] + 1) * _FIRST_PAIR + words[1:])[neighbours]
    return np.concatenate([rows, rows[1:][neighbours]]), np.concatenate([words, pairs])


def _counts(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """One sort of all the entries is several times as quick as SciPy's sort of each row."""
    entries, counts = np.unique(rows << 32 | columns, return_counts=True)
    starts = np.searchsorted(entries, np.arange(shape[0] + 1) << 32).astype(np.int32)
    return sparse.csr_array((counts.astype(float), entries.astype(np.int32), starts), shape)
