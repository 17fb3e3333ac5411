"""The blocks of one run of an excerpt. A file that would hold just what the source's does is copied as it is."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..arrays.reader import StateReader
from ..arrays.shards import encode_shard, index_checksum
from ..arrays.token_groups import committed_groups, group_path
from ..arrays.token_writer import TokenSource, TokenStates, group_files
from ..arrays.writer import RunWriter
from ..catalog.packs import encode_rows
from ..catalog.reply_parts import PLACE, ReplyParts
from ..catalog.tables import TABLES, part_path
from ..runs import Piece, RunSpec, Shard, block_prefix, committed_shards, read_plan
from ..storage.commits import Commits
from .token_copies import stored_token_states

# The columns that a later answer changes. An excerpt stores them as they are now.
LABELLED = ["answer", "answer_source", "finish_reason", "before_answer_token"]
_MOVED = {"question_index": "new_question_index", "hint_index": "new_hint_index"}

Files = Iterator[tuple[str, bytes]]


class BlockCopier:
    def __init__(
        self, store: Commits, parts: ReplyParts, source: RunSpec, writer: RunWriter, replies: pa.Table
    ) -> None:
        """`replies` are in the order of their places, and the writer's plan has them all."""
        self._store, self._parts, self._source = store, parts, source
        self._target, self._spec = writer.store, writer.spec
        self._readers = {site: StateReader.open(store, source.of_site(site)) for site in self._spec.sites}
        self._shards, self._groups = committed_shards(store, source), committed_groups(store, source)
        labels = pa.array(read_plan(store, source).hints, pa.string()).take(replies["hint_index"])
        questions = pc.index_in(replies["question_id"], pa.array(writer.plan.questions, pa.string()))
        hints = pc.index_in(labels, pa.array(writer.plan.hints, pa.string()))
        self._replies = replies.append_column("new_question_index", questions).append_column("new_hint_index", hints)

    def copy(self) -> None:
        blocks = self._replies["new_question_index"].to_numpy() // self._spec.block_size
        for block, start, count in np.transpose(np.unique(blocks, return_index=True, return_counts=True)).tolist():
            for number, (replies, commit) in enumerate(self._commits(self._replies.slice(start, count))):
                name = f"{block_prefix(self._spec.run, block)}{number:04d}"
                details = {"block": block, "arrays": [piece.array for piece in self._spec.pieces]}
                details |= {"hint_types": sorted(replies["hint_type"].unique().to_pylist())}
                details |= {"hints": sorted(replies["new_hint_index"].unique().to_pylist()), "index_checksums": {}}
                self._target.commit("block", name, self._files(name, replies, commit, details), details)

    def _commits(self, replies: pa.Table) -> list[tuple[pa.Table, str | None]]:
        """A block's replies. If they keep their places in their shards, they are divided as in the source's commits."""
        shifts = np.unique(replies["question_index"].to_numpy() - replies["new_question_index"].to_numpy())
        if len(shifts) > 1 or shifts[0] % self._spec.block_size:
            return [(replies, None)]
        commits = pa.array(self._parts.commits_of(replies))
        return [(replies.filter(pc.equal(commits, one)), one) for one in sorted(commits.unique().to_pylist())]

    def _files(self, name: str, replies: pa.Table, commit: str | None, details: dict[str, Any]) -> Files:
        """Fills `details` as it goes."""
        data, stored, has_known_columns = b"", Counter[int](), False
        if commit:
            part = pq.ParquetFile(pa.BufferReader(data := self._store.read_file("block", commit, _part(commit))))
            stored.update(part.read(["hint_index"], use_threads=False)["hint_index"].to_pylist())
            has_known_columns = TABLES["replies"].columns.keys() >= set(part.schema_arrow.names)
        yield from self._shard_files(replies, stored, details)
        whole = commit if len(replies) == stored.total() else None
        for layer in self._spec.token_layers:
            checksums = details.setdefault("tokens", {}).setdefault(str(layer), {})
            yield from self._token_files(group_path(name, layer), replies, whole, layer, checksums)
        stay = all(replies[old].equals(replies[new]) for old, new in _MOVED.items())
        if not (whole and has_known_columns and stay and not pc.any(replies["relabelled"]).as_py()):
            data = encode_rows(self._rows(replies))
        yield _part(name), data

    def _rows(self, replies: pa.Table) -> pa.Table:
        rows = self._parts.rows(replies, list(TABLES["replies"].columns))
        for column in [*LABELLED, *_MOVED]:
            rows = rows.set_column(rows.column_names.index(column), column, replies[_MOVED.get(column, column)])
        return rows

    def _shard_files(self, replies: pa.Table, stored: Counter[int], details: dict[str, Any]) -> Files:
        """`stored` counts the replies of each of the source's shards that these could fill."""
        spec = self._spec
        places, new = (np.transpose([replies[name].to_numpy() for name in some]) for some in (_MOVED, _MOVED.values()))
        for hint_index in details["hints"]:
            own = new[:, 1] == hint_index
            question, hint = places[own][0].tolist()
            for piece in spec.pieces:
                data: bytes | None
                if own.sum() == stored[hint] and (same := self._same_shard(piece, question // spec.block_size, hint)):
                    path, shard = same
                    data = self._store.read_file(shard.kind, shard.commit, path)
                else:
                    shape = spec.block_size, len(piece.layers), len(piece.points), spec.width(piece)
                    states, offsets = np.full(shape, np.nan, "f4"), new[own, 0] % spec.block_size
                    self._readers[piece.site].read_into(states, offsets, places[own], piece.layers, piece.points)
                    data = encode_shard(states, spec.chunk_size)
                if data:
                    path = spec.shard_path(piece.array, details["block"], hint_index)
                    details["index_checksums"][path] = index_checksum(data)
                    yield path, data

    def _same_shard(self, piece: Piece, block: int, hint_index: int) -> tuple[str, Shard] | None:
        """The source's shard that has just this piece's layers and points, if there is one."""
        for own in self._source.pieces:
            if (own.site, own.layers, own.points) == (piece.site, piece.layers, piece.points):
                path = self._source.shard_path(own.array, block, hint_index)
                return (path, self._shards[path]) if path in self._shards else None
        return None

    def _token_files(self, path: str, replies: pa.Table, whole: str | None, layer: int, checksums: dict) -> Files:
        """`whole` is the source's commit that has just these replies, if there is one."""
        if group := self._groups.get((whole or "", layer)):
            checksums |= group.index_checksums
            for name in group.files:
                yield f"{path}/{name}", self._store.read_file(group.kind, group.commit, f"{group.path}/{name}")
            return
        sources = [
            TokenSource(row["response_id"], row["prompt_ids"], row["token_ids"], states)
            for row in self._parts.rows(replies, ["response_id", "prompt_ids", "token_ids"]).to_pylist()
            if (states := self._token_states.get(row["response_id"]))
        ]
        yield from group_files(path, layer, self._spec.n_features, sources, checksums)

    @cached_property
    def _token_states(self) -> dict[str, TokenStates]:
        rows = self._replies.select(["response_id", *PLACE, "finish_reason"]).to_pylist()
        return stored_token_states(self._store, self._source, rows, self._spec.token_layers)


def _part(commit: str) -> str:
    return part_path("replies", commit)
