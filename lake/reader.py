"""Reading states: only the chunks that are needed, on threads, checked against the manifests."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from ..errors import DamagedLakeError
from .commits import Commits
from .folder import Folder
from .runs import RunSpec
from .shards import ShardError, read_chunk, read_index

_THREADS = min(16, os.cpu_count() or 1)


@dataclass(frozen=True)
class StateReader:
    """A run's states as committed at one moment. It pickles, so dask workers can use it."""

    folder: Folder
    spec: RunSpec
    shards: dict[str, tuple[int, int]]  # path -> size, index checksum

    @classmethod
    def open(cls, store: Commits, spec: RunSpec) -> "StateReader":
        shards = {
            path: (manifest["files"][path]["size"], checksum)
            for manifest in store.manifests("block", f"{spec.run}.")
            for path, checksum in manifest["details"]["index_checksums"].items()
        }
        return cls(store.folder, spec, shards)

    def read_into(
        self,
        out: np.ndarray,
        rows: np.ndarray,
        cells: np.ndarray,
        layers: Sequence[int],
        points: Sequence[float | str],
    ) -> None:
        """Fill `out[rows]`, which is (row, layer, point, feature), with NaN where nothing is stored.

        `cells` is (row, 2): each row's index on the question axis and on the hint axis.
        `layers` and `points` are labels; a point is a position, or the name of an anchor.
        """
        if not len(rows):
            return
        arrays: dict[str, list[tuple[int, int]]] = {}
        for column, point in enumerate(points):
            array = "anchor_residual" if isinstance(point, str) else "residual"
            arrays.setdefault(array, []).append((column, self.spec.points(array).index(point)))
        layer_indices = [self.spec.layers.index(layer) for layer in layers]

        blocks, offsets = np.divmod(cells[:, 0], self.spec.block_size)
        order = np.lexsort((cells[:, 1], blocks))
        starts = np.flatnonzero(np.diff(blocks[order]) | np.diff(cells[order, 1])) + 1

        def read_group(members: np.ndarray) -> None:
            for array, columns in arrays.items():
                path = self.spec.shard_path(array, blocks[members[0]], cells[members[0], 1])
                try:
                    self._read_shard(path, array, out, rows[members], offsets[members], layer_indices, columns)
                except (ShardError, FileNotFoundError) as error:
                    reason = error if isinstance(error, ShardError) else "it is missing"
                    raise DamagedLakeError(
                        f"The shard {self.folder.path(path)} is damaged: {reason}. Restore it from a copy."
                    ) from error

        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(read_group, np.split(order, starts)))

    def _read_shard(
        self,
        path: str,
        array: str,
        out: np.ndarray,
        rows: np.ndarray,
        offsets: np.ndarray,
        layers: list[int],
        columns: list[tuple[int, int]],
    ) -> None:
        if path not in self.shards:
            for column, _ in columns:
                out[rows, :, column] = np.nan
            return
        spec = self.spec
        grid = (spec.block_size // spec.chunk_size, len(spec.layers), len(spec.points(array)))
        parts, within = np.divmod(offsets, spec.chunk_size)
        chunk = np.empty((spec.chunk_size, spec.n_features), "<f4")
        with self.folder.open(path) as file:
            index = read_index(file, grid, *self.shards[path])
            for part in set(parts.tolist()):
                targets, sources = rows[parts == part], within[parts == part]
                for place, layer in enumerate(layers):
                    for column, point in columns:
                        offset, length = index[part, layer, point].tolist()
                        read_chunk(file, offset, length, chunk)
                        out[targets, place, column] = chunk[sources]
