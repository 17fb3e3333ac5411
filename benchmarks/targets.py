"""Every speed target in one table. The details come first."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator

import click
import gpu
import numpy as np
import reading
import rfm
import sweep
import torch
import writing
from inputs import CACHE, Row, smollm
from real_states import DEPTHS, MORE_QUESTIONS, cached_states, load_slice

import ingest
from lakectl.console.tables import print_table
from lakectl.lake.arrays import shards

_CHUNK = 16


def ingest_rows(folder: str) -> Iterator[Row]:
    ingest.check(folder, smollm("135M"))
    ratio = ingest.compare(folder, "135M", "arc", limit=192, questions=6, batch_sizes=(13, 26))
    yield "Ingest, CPU", f"{ratio:.1f}x", "5x", "7x"
    measured = "no GPU here"
    if torch.cuda.is_available():
        measured = ", ".join(f"{ratio:.1f}x" for ratio in gpu.main([]))
    yield "Ingest, GPU, the shapes of Gemma-3-4B and Qwen3-8B", measured, "8x", "12x"


def storage_rows(_: str) -> Iterator[Row]:
    data = np.load(cached_states("135M", MORE_QUESTIONS))
    # As in a lake, a chunk holds different questions.
    states = np.stack([data[f"depth_{depth:g}"][data["hint"] == ""] for depth in DEPTHS], axis=1)[:, :, None]
    yield "Storage of bfloat16 states", f"{bytes_a_value(states):.2f} bytes a value", "1.5", "1.4"


def bytes_a_value(states: np.ndarray) -> float:
    """Of real states in whole chunks, rounded as a bfloat16 model leaves them."""
    values = torch.from_numpy(states[: len(states) // _CHUNK * _CHUNK]).bfloat16().float().numpy()
    shard, chunk = shards.encode_shard(values, _CHUNK), np.empty_like(values[:_CHUNK, 0, 0])
    grid = (len(values) // _CHUNK, *values.shape[1:3])

    def read(offset: int, length: int) -> bytes:
        return shard[offset : offset + length]

    index = shards.read_index(read, grid, len(shard), shards.index_checksum(shard))
    for part, layer, point in np.ndindex(grid):
        next(shards.read_chunks(read, [index[part, layer, point].tolist()], chunk))
        if not np.array_equal(chunk, values[part * _CHUNK : (part + 1) * _CHUNK, layer, point]):
            sys.exit("The states changed in storage.")
    return len(shard) / values.size


def rfm_rows(_: str) -> Iterator[Row]:
    data = load_slice("135M", None, rfm.TARGET, 8000)
    rfm.warm_up(data)
    paper, default = (f"{ratio:.1f}x, AUC {gain:+.3f}" for ratio, gain in rfm.compare(data, sample=1).values())
    yield "RFM, the paper's grid", paper, "20x, AUC within 0.01", "40x"
    yield "RFM, the default recipe", default, "100x, AUC no lower", "200x, AUC +0.03"


PARTS = {
    "ingest": ingest_rows,
    "rfm": rfm_rows,
    "storage": storage_rows,
    "reading": reading.rows,
    "writing": writing.rows,
    "sweep": sweep.rows,
}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
def main(parts: tuple[str, ...]) -> None:
    logging.getLogger("lakectl").setLevel(logging.ERROR)
    print(f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}")
    CACHE.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in parts or PARTS:
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            for row in PARTS[name](folder):
                print(*row[:2], sep=": ", flush=True)  # in case a later part is stopped
                rows.append(row)
    print()
    print_table(["work", "measured", "floor", "goal"], rows)


if __name__ == "__main__":
    main()
