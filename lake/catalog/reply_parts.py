"""Replies' rows, straight from the parts of their blocks, so that reading some costs the same in a lake of any size."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ..runs import held_hints, read_specs
from ..storage.commits import Commits
from ..storage.revisions import RevisedError
from .packs import joined_parts, read_part

PLACE = ["run", "question_index", "hint_index"]


class ReplyParts:
    """Open it after the replies are chosen, so that it knows every block that they came from.

    A table of replies has their `response_id` and their `PLACE`.
    """

    def __init__(self, store: Commits) -> None:
        self._store = store
        self._commits = {
            (name.rsplit(".", 2)[0], manifest["details"]["block"], hint_index): name
            for name, manifest in store.manifests("block").items()
            for hint_index in held_hints(manifest["details"])
        }
        self._block_sizes = {run: spec.block_size for run, spec in read_specs(store).items()}
        self._last = "", pa.table({})  # the next replies often begin in the part where these end

    def commits_of(self, replies: pa.Table) -> list[str]:
        """The block commit of each reply."""
        places = zip(*(replies[name].to_pylist() for name in PLACE), strict=True)
        try:
            return [self._commits[run, question // self._block_sizes[run], hint] for run, question, hint in places]
        except KeyError:
            raise self._gone() from None

    def rows(self, replies: pa.Table, columns: Sequence[str]) -> pa.Table:
        """As they were first stored, in the order of `replies`."""
        ids, found = replies["response_id"].combine_chunks(), []
        for commit in sorted(set(self.commits_of(replies))):
            if commit != self._last[0]:
                self._last = commit, read_part(self._store, "replies", commit)
            part = self._last[1]
            wanted = pc.is_in(part["response_id"], ids)
            found.append(part if pc.all(wanted).as_py() else part.filter(wanted))
        rows = joined_parts("replies", found)
        if (order := pc.index_in(ids, rows["response_id"])).null_count:
            raise self._gone()
        return rows.select(columns).take(order)

    def _gone(self) -> RevisedError:
        return RevisedError(f"A `delete` or `merge` has just changed {self._store.folder.root}. Run the command again.")
