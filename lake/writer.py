"""Writing a run: its start, the steps of its plan, and its blocks. Each is one commit."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from .catalog import refresh_catalog_file
from .commits import Commits
from .final_norm import FinalNorm, encode_final_norm
from .runs import ARRAYS, Plan, RunSpec, block_prefix, digest, hint_label, read_plan, read_specs
from .shards import encode_shard, index_checksum
from .tables import TABLES, encode_part, timestamp
from .zarr_metadata import metadata_files

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Response:
    """A reply's columns, with its states from the same attempt."""

    row: Row
    # Gives float32 (layer, point, feature): the positions, then the anchors, NaN where an anchor is absent.
    # It is called late, so that waiting states can stay in the model's smaller dtype.
    states: Callable[[], np.ndarray]


class RunWriter:
    """Adds to one run. Any number may work on the same run at once, in any processes."""

    def __init__(self, store: Commits, spec: RunSpec, final_norm: FinalNorm | None = None) -> None:
        """Start the run, unless the lake has it. Then the stored `self.spec` counts, not `spec`."""
        self.store = store
        if spec.run not in store.names("run"):
            row = {name: value for name, value in asdict(spec).items() if name in TABLES["runs"].columns}
            row |= {name: json.dumps(row[name]) for name in ("settings", "versions")}
            row |= {"zarr_path": spec.zarr_path, "created_at": timestamp()}
            files = [encode_final_norm(spec.run, final_norm)] if final_norm else []
            store.commit("run", spec.run, [*files, encode_part("runs", spec.run, [row])], asdict(spec))
        self.spec = read_specs(store)[spec.run]
        self.plan = read_plan(store, self.spec)

    def grow(self, questions: Sequence[Row], hints: Callable[[Plan], tuple[list[str], dict[str, Any]]]) -> None:
        """Add what the plan lacks of `questions`, and of the hint labels and wordings that `hints` gives for it."""
        by_id = {question["question_id"]: question for question in questions}
        while step := self.plan.step_towards(list(by_id), *hints(self.plan)):
            grown = self.plan.extended(step, self.spec.block_size)
            first = len(grown.questions) - len(step["questions"])
            rows = [
                {**by_id[question], "run": self.spec.run, "question_index": index}
                for index, question in enumerate(step["questions"], first)
            ]
            name = f"{self.spec.run}.{self.plan.steps:06d}"
            files = [*metadata_files(self.spec, grown), encode_part("questions", name, rows)]
            self.store.commit("plan", name, files, step)
            self.plan = read_plan(self.store, self.spec)
        refresh_catalog_file(self.store)

    def commit_block(self, block: int, responses: Sequence[Response]) -> None:
        """Commit all replies of some hint types to a block's questions, but for types that it already holds."""
        prefix = block_prefix(self.spec.run, block)
        while True:
            earlier = self.store.manifests("block", prefix)
            done = {hint_type for manifest in earlier for hint_type in manifest["details"]["hint_types"]}
            responses = [response for response in responses if response.row["hint_type"] not in done]
            if not responses:
                break
            name = f"{prefix}{len(earlier):04d}"
            checksums: dict[str, int] = {}
            details = {
                "block": block,
                "hint_types": sorted({response.row["hint_type"] for response in responses}),
                "index_checksums": checksums,
            }
            self.store.commit("block", name, self._block_files(name, block, responses, checksums), details)
        refresh_catalog_file(self.store)

    def _block_files(
        self, name: str, block: int, responses: Sequence[Response], checksums: dict[str, int]
    ) -> Iterator[tuple[str, bytes]]:
        """The shards, one in memory at a time, then the rows. Fills `checksums` as it goes."""
        spec = self.spec
        first = block * spec.block_size
        questions = self.plan.questions[first : first + spec.block_size]
        rows: list[Row] = []
        by_hint: dict[int, dict[int, Response]] = {}
        for response in responses:
            question, label = (
                response.row["question_id"],
                hint_label(response.row["hint_type"], response.row["hint"]),
            )
            offset, hint_index = questions.index(question), self.plan.hints.index(label)
            by_hint.setdefault(hint_index, {})[offset] = response
            ids = {"response_id": digest(spec.run, question, label), "run": spec.run}
            rows.append({**response.row, **ids, "question_index": first + offset, "hint_index": hint_index})

        shape = (spec.block_size, len(spec.layers), len(spec.positions) + len(spec.anchors), spec.n_features)
        for hint_index, by_offset in sorted(by_hint.items()):
            states = np.full(shape, np.nan, np.float32)
            for offset, response in by_offset.items():
                states[offset] = response.states()
            for array, values in zip(ARRAYS, np.split(states, [len(spec.positions)], axis=2), strict=True):
                if shard := encode_shard(values, spec.chunk_size):
                    path = spec.shard_path(array, block, hint_index)
                    checksums[path] = index_checksum(shard)
                    yield path, shard
        rows.sort(key=lambda row: (row["question_index"], row["hint_index"]))
        yield encode_part("replies", name, rows)
