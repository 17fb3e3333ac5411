"""The bytes of one shard, in Zarr v3's `sharding_indexed` layout: the chunks, then their index.

zarr-python reads and writes the same bytes, but spends far longer on each chunk than Blosc does.
"""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import Blosc, blosc

from ..storage.folder import ReadRange

COMPRESSOR = Blosc(cname="zstd", clevel=3, shuffle=Blosc.SHUFFLE)
_ABSENT = np.iinfo(np.uint64).max
_CHECKSUM_BYTES = 4
# A Blosc frame begins with its flags, its decoded bytes and those of one block. Each block's offset follows.
_FRAME = struct.Struct("<2xBxII4x")
_UNCOMPRESSED, _UNSPLIT = 0x02, 0x10


class ShardError(Exception):
    """The shard's bytes are not those that were written."""


def encode_shard(states: np.ndarray, chunk_size: int) -> bytes | None:
    """Encode float32 (question, layer, point, feature) states. None if every cell is NaN."""
    n_questions, n_layers, n_points, _ = states.shape
    index = np.full((n_questions // chunk_size, n_layers, n_points, 2), _ABSENT, "<u8")
    empty = np.isnan(states[..., 0]).reshape(len(index), chunk_size, n_layers, n_points).all(1)
    chunks, offset = [], 0
    # Questions vary fastest, so that one (layer, point) slice is one range of bytes.
    for layer, point, part in np.argwhere(~empty.transpose(1, 2, 0)).tolist():
        chunk = states[part * chunk_size : (part + 1) * chunk_size, layer, point]
        chunks.append(_sealed(COMPRESSOR.encode(np.ascontiguousarray(chunk, "<f4"))))
        index[part, layer, point] = offset, len(chunks[-1])
        offset += len(chunks[-1])
    return b"".join([*chunks, _sealed(index.tobytes())]) if chunks else None


def encode_chunks(chunks: Iterable[np.ndarray], capacity: int) -> bytes | None:
    """A shard with room for `capacity` chunks in a row, which begins with these. None if there are none."""
    encoded = [_sealed(COMPRESSOR.encode(chunk)) for chunk in chunks]
    lengths = np.array(list(map(len, encoded)), "<u8")
    index = np.full((capacity, 2), _ABSENT, "<u8")
    index[: len(encoded)] = np.stack([lengths.cumsum() - lengths, lengths], axis=1)
    return b"".join([*encoded, _sealed(index.tobytes())]) if encoded else None


def index_checksum(shard: bytes) -> int:
    """The index holds every chunk's length, so its checksum tells a shard from any other."""
    return int.from_bytes(shard[-_CHECKSUM_BYTES:], "little")


def read_index(read: ReadRange, grid: Sequence[int], size: int, checksum: int) -> np.ndarray:
    """The (part, layer, point, 2) offsets and lengths, checked against what the manifest recorded."""
    length = math.prod(grid) * 16 + _CHECKSUM_BYTES
    sealed = read(max(0, size - length), length + 1)  # a byte more, to notice a file that has grown
    if len(sealed) != length:
        raise ShardError(f"it does not have the {size} bytes that were committed")
    if index_checksum(sealed) != checksum:
        raise ShardError("its index is not the one that was committed")
    return np.frombuffer(_unsealed(sealed), "<u8").reshape(*grid, 2)


def read_chunks(
    read: ReadRange, extents: Sequence[Sequence[int]], out: np.ndarray, needed: Sequence[range] = ()
) -> Iterator[None]:
    """Fetch neighbouring chunks in one read, and yield once `out`, (question, feature) float32, holds each.

    Given the rows that are `needed` of each chunk, it may leave the others of `out` as they were.
    """
    stored = [(offset, offset + length) for offset, length in extents if offset != _ABSENT]
    start = stored[0][0] if stored else 0
    data = np.frombuffer(read(start, stored[-1][1] - start) if stored else b"", np.uint8)
    for (offset, length), rows in zip(extents, needed or [range(len(out))] * len(extents), strict=True):
        if offset == _ABSENT:
            out.fill(np.nan)
        else:
            _decode(_unsealed(data[offset - start : offset - start + length]), out, rows)
        yield


def _decode(frame: np.ndarray, out: np.ndarray, rows: range) -> None:
    """Blosc compresses a wide chunk in several blocks, and only those that hold these rows are decoded."""
    flags, size, block = _FRAME.unpack_from(frame) if len(frame) >= _FRAME.size else (0, 0, 0)
    if size != out.nbytes or not block:  # Blosc would decode a short chunk in silence
        raise ShardError("a chunk has another shape than its array says")
    row_bytes = size // len(out)
    first, last = rows.start * row_bytes // block, (rows.stop * row_bytes - 1) // block
    start, stop = first * block, min(size, (last + 1) * block)
    if stop - start == size or flags & _UNCOMPRESSED or not flags & _UNSPLIT:
        blosc.decompress(frame, out)
        return
    # numcodecs decodes only whole frames, so this copy is made to list no other block.
    fewer = bytearray(frame.data)
    struct.pack_into("<II", fewer, 4, stop - start, min(block, stop - start))
    offsets = fewer[_FRAME.size + 4 * first : _FRAME.size + 4 * (last + 1)]
    fewer[_FRAME.size : _FRAME.size + len(offsets)] = offsets
    blosc.decompress(fewer, out.data.cast("B")[start:stop])


def _sealed(data: bytes) -> bytes:
    return data + google_crc32c.value(data).to_bytes(_CHECKSUM_BYTES, "little")


def _unsealed(sealed: Any) -> Any:
    """The data without its checksum. It takes bytes, or an array of them, which is not copied."""
    data = sealed[:-_CHECKSUM_BYTES]
    if google_crc32c.value(data) != int.from_bytes(sealed[-_CHECKSUM_BYTES:], "little"):
        raise ShardError("a checksum does not match")
    return data
