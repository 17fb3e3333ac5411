"""Merging one run of another lake: its plan, and the blocks and captures that this lake lacks."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any, NamedTuple

import duckdb

from ...errors import LakectlError
from ..arrays.token_groups import lacking_token_layers
from ..catalog.database import Catalog
from ..catalog.packs import encode_rows, read_part
from ..catalog.tables import part_path
from ..runs import (
    RunSpec,
    block_prefix,
    committed_hints,
    committed_shards,
    held_hints,
    lacking_pieces,
    next_fill,
    read_spec,
)
from ..storage.commits import Commits
from ..storage.draft import Draft
from .delete import remove_run
from .token_copies import TokenMerger

# What two lakes must agree on before they can hold parts of one run.
_FIXED = ("model", "revision", "dataset", "setup", "settings", "n_layers", "n_features", "parent", "steering")
_REPLIES = """
SELECT response_id, hash(prompt, text, prompt_ids, token_ids), hash(first.answer, first.answer_source, mentions_hint),
       hash(now.answer), question_index, hint_index
FROM stored.replies AS first JOIN (SELECT response_id, answer FROM stored.labelled) AS now USING (response_id)
WHERE run = ?
"""
_QUESTIONS = "SELECT question_id, hash(question, options, gold, split, group_id) FROM stored.grouped WHERE run = ?"


class _Reply(NamedTuple):
    """Hashes of what a reply says, and its place in its run's arrays."""

    text: int
    first_labels: int
    answer: int
    question_index: int
    hint_index: int


class RunMerger:
    def __init__(self, store: Commits, other: Commits, draft: Draft, blocks: list[str]) -> None:
        """`blocks` are the other lake's block commits as they were when the merge began."""
        self._store, self._other, self._draft, self._blocks = store, other, draft, blocks
        self.n_replies = 0

    def merge(self, run: str) -> bool:
        """Returns whether the lake gains anything of the run."""
        draft, n_files = self._draft, len(self._draft.files.added)
        draft.watch += [(kind, f"{run}.") for kind in ("block", "fill")]
        if self._store.has("run", run) and not self._reconcile(run):
            return False
        self._copy_states(read_spec(self._other, run))
        for kind, names in (("run", [run]), ("plan", self._other.names("plan", f"{run}."))):
            for name in [name for name in names if not draft.folder.exists(f"commits/{kind}/{name}.json")]:
                manifest = self._other.manifest(kind, name)
                for path in manifest["files"]:  # of the Zarr metadata, the last step's replaces the others'
                    draft.files.add(path, partial(self._other.read_file, kind, name, path))
                draft.put(kind, name, manifest["files"], manifest["details"])
        return len(draft.files.added) > n_files

    def _reconcile(self, run: str) -> bool:
        """Refuse a run that the two lakes disagree on. Returns whether the other's may have something to add."""
        ours, theirs = read_spec(self._store, run), read_spec(self._other, run)
        if differing := [name for name in _FIXED if getattr(ours, name) != getattr(theirs, name)]:
            raise _conflict(run, f"its `{differing[0]}` differs")
        own_questions, their_questions = (dict(one.execute(_QUESTIONS, [run]).fetchall()) for one in self._connections)
        if changed := [key for key, facts in their_questions.items() if own_questions.get(key, facts) != facts]:
            raise _conflict(
                run, f"{len(changed):,} of its questions differ in gold, split or group, such as {changed[0]}"
            )
        own, other = (
            {key: _Reply(*rest) for key, *rest in one.execute(_REPLIES, [run]).fetchall()} for one in self._connections
        )
        # An excerpt stores its replies with the answers that they had when it was exported, not with their first.
        compared = ["text"] if theirs.excerpt else ["text", "answer" if ours.excerpt else "first_labels"]
        shared = sorted(own.keys() & other.keys())
        for field in compared:
            if changed := [key for key in shared if getattr(own[key], field) != getattr(other[key], field)]:
                what = "text" if field == "text" else "answers"
                raise _conflict(run, f"{len(changed):,} of its replies differ in their {what}, such as {changed[0]}")

        if not (cause := self._layout_conflict(ours, theirs)):
            held = committed_hints(self._store, f"{run}.")
            new = [reply for key, reply in other.items() if key not in own]
            if not any(reply.hint_index in held.get(reply.question_index // ours.block_size, ()) for reply in new):
                return True
            cause = "one of its blocks holds other replies in each"
        # Their shards cannot stand side by side. One of the two runs may still hold all that the other does.
        if other.keys() <= own.keys() and _has_states_of(ours, theirs):
            return False
        is_whole = not lacking_pieces(self._other, theirs) and not lacking_token_layers(self._other, theirs)
        can_replace = (ours.excerpt or not theirs.excerpt) and is_whole
        if can_replace and own.keys() <= other.keys() and _has_states_of(theirs, ours):
            remove_run(self._store, self._draft, run)
            self.n_replies -= len(own)
            return True
        raise _conflict(run, f"{cause}, and neither holds all of the other's replies and states")

    def _layout_conflict(self, ours: RunSpec, theirs: RunSpec) -> str | None:
        if (ours.excerpt, ours.block_size, ours.chunk_size) != (theirs.excerpt, theirs.block_size, theirs.chunk_size):
            return "one is an excerpt, or has blocks of another size"
        begun = [store.manifest("run", ours.run)["details"].get("pieces") for store in (self._store, self._other)]
        if ours.pieces[:2] != theirs.pieces[:2] or begun[0] != begun[1]:
            return "they began with other sites, layers or positions"
        steps = (store.details("plan", f"{ours.run}.") for store in (self._store, self._other))
        if any(own != other for own, other in zip(*steps, strict=False)):
            return "they have grown by other questions, hint types or captures"
        return None

    def _copy_states(self, spec: RunSpec) -> None:
        """Shards keep their bytes and their paths. Commits are numbered anew, since both lakes count from 0."""
        other, draft, run = self._other, self._draft, spec.run
        lacking, shards = lacking_pieces(other, spec), committed_shards(other, spec)

        def copy_shards(block: int, hints: Iterable[int], arrays: list[str]) -> tuple[dict, dict[str, Any]]:
            paths = [
                path for hint in hints for array in arrays if (path := spec.shard_path(array, block, hint)) in shards
            ]
            for path in paths:
                draft.files.add(path, partial(other.read_file, *shards[path][:2], path))
            entries = {path: other.manifest(*shards[path][:2])["files"][path] for path in paths}
            checksums = {path: shards[path].index_checksum for path in paths}
            return entries, {"block": block, "arrays": arrays, "index_checksums": checksums}

        own_blocks, held = draft.manifests("block", f"{run}."), committed_hints(draft, f"{run}.")
        own_lacking = lacking_pieces(draft, spec) if own_blocks else {}
        own_lacking_layers, tokens = lacking_token_layers(draft, spec), TokenMerger(other, draft, spec)
        n_commits = Counter(manifest["details"]["block"] for manifest in own_blocks.values())
        filled: dict[tuple[int, int], list[str]] = {}  # a block and a hint -> the arrays that the other lake has of it
        for name in [name for name in self._blocks if name.startswith(f"{run}.")]:
            details = other.manifest("block", name)["details"]
            block, arrays = (
                details["block"],
                [piece.array for piece in spec.pieces if piece not in lacking.get(name, ())],
            )
            filled |= {(block, hint): arrays for hint in held_hints(details)}
            if not (hints := sorted(held_hints(details) - held.get(block, set()))):
                continue
            own_name = f"{block_prefix(run, block)}{n_commits[block]:04d}"
            rows, part = self._copy_part(name, own_name, hints)
            entries, details = copy_shards(block, hints, arrays)
            details |= {"hint_types": sorted(set(rows["hint_type"].to_pylist())), "hints": hints}
            tokens.copy(own_name, hints, spec.token_layers, entries, details)
            draft.put("block", own_name, entries | part, details)
            n_commits[block] += 1
            self.n_replies += len(rows)
        for name in sorted({*own_lacking, *own_lacking_layers}):
            pieces = own_lacking.get(name, [])
            block, hints = own_blocks[name]["details"]["block"], sorted(held_hints(own_blocks[name]["details"]))
            arrays = [one.array for one in pieces if all(one.array in filled.get((block, hint), ()) for hint in hints)]
            entries, details = copy_shards(block, hints, arrays)
            tokens.copy(name, hints, own_lacking_layers.get(name, []), entries, details)
            if arrays or "tokens" in details:
                draft.put("fill", next_fill(draft, name), entries, details)

    def _copy_part(self, commit: str, own_name: str, hints: list[int]) -> tuple[Any, dict[str, Any]]:
        """The rows that are copied, with at least their `hint_type`, and the entry of their part for a manifest."""
        other, theirs, ours = self._other, part_path("replies", commit), part_path("replies", own_name)
        rows = read_part(other, "replies", commit, ["hint_index", "hint_type"])
        if all(wanted := [hint in hints for hint in rows["hint_index"].to_pylist()]):
            self._draft.files.add(ours, partial(other.read_file, "block", commit, theirs))
            return rows, {ours: other.manifest("block", commit)["files"][theirs]}
        rows = read_part(other, "replies", commit).filter(wanted)
        return rows, self._draft.add_large_files([(ours, encode_rows(rows))])

    @cached_property
    def _connections(self) -> list[duckdb.DuckDBPyConnection]:
        return [Catalog(store).connection("FROM responses") for store in (self._store, self._other)]


def _has_states_of(spec: RunSpec, other: RunSpec) -> bool:
    return spec.holds(other) and set(other.token_layers) <= set(spec.token_layers)


def _conflict(run: str, cause: str) -> LakectlError:
    return LakectlError(f"Both lakes have the run {run}, but {cause}. Delete the run from one of them.")
