"""The inner loops of `linear.py`, which keep the sums of a tile of rows in the registers.

Their `weights` are (pair of inputs, output), a stretch of a panel that begins at pair `first`. The weights that come
next lie right behind them, and each tile fetches its share of those while it works.
"""

from typing import Any

import numpy as np

from ....runtime import vectors as v
from ....runtime.threads import serial
from ....runtime.vectors import LANES

# The sums of 6 rows and a panel fill 24 of AVX-512's 32 registers. Those of half a panel fill 12 of AVX2's 16.
TILE_ROWS, PANEL = 6, 2 * LANES


@serial
def add_in_pairs(sums: Any, rows: Any, tiles: range, weights: Any, first: int) -> None:
    """For rows of bfloat16, with AVX-512 BF16."""
    n_pairs, last = len(weights), len(rows) - 1  # rows past the end repeat the last
    pace = min(16, -(-PANEL // max(1, len(tiles))))
    for number, tile in enumerate(tiles):
        row, ahead = tile * TILE_ROWS, number * n_pairs * pace
        a, b, c = get(sums, row), get(sums, row + 1), get(sums, row + 2)
        d, e, f = get(sums, row + 3), get(sums, row + 4), get(sums, row + 5)
        for step in range(n_pairs):
            v.prefetch(weights, (n_pairs, ahead + step * pace))
            pairs, at = get(weights, step), first + step
            a = _add_pairs(a, v.broadcast(rows, (row, at)), pairs)
            b = _add_pairs(b, v.broadcast(rows, (min(row + 1, last), at)), pairs)
            c = _add_pairs(c, v.broadcast(rows, (min(row + 2, last), at)), pairs)
            d = _add_pairs(d, v.broadcast(rows, (min(row + 3, last), at)), pairs)
            e = _add_pairs(e, v.broadcast(rows, (min(row + 4, last), at)), pairs)
            f = _add_pairs(f, v.broadcast(rows, (min(row + 5, last), at)), pairs)
        for below, halves in enumerate((a, b, c, d, e, f)):
            put(sums, row + below, halves)


@serial
def add_widened(sums: Any, rows: Any, tiles: range, weights: Any, first: int) -> None:
    """For rows of float32. Half of the panel at a time is widened, once for all the tiles."""
    n_pairs, last = len(weights), len(rows) - 1
    wide = np.empty((2 * n_pairs, LANES), np.float32)
    share = LANES // 2  # of the next weights, to fetch for each row of `wide`
    pace = -(-share // max(1, len(tiles)))
    for half in (0, LANES):
        for pair in range(n_pairs):
            pairs = v.load(weights, (pair, half), LANES)
            v.store(wide, (2 * pair, 0), LANES, v.first_of_pairs(pairs))
            v.store(wide, (2 * pair + 1, 0), LANES, v.second_of_pairs(pairs))
        for number, tile in enumerate(tiles):
            row, ahead = tile * TILE_ROWS, (half // 2 + min(number * pace, share)) * len(wide)
            a, b = v.load(sums, (row, half), LANES), v.load(sums, (row + 1, half), LANES)
            c, d = v.load(sums, (row + 2, half), LANES), v.load(sums, (row + 3, half), LANES)
            e, f = v.load(sums, (row + 4, half), LANES), v.load(sums, (row + 5, half), LANES)
            for step in range(len(wide)):
                v.prefetch(weights, (n_pairs, ahead + step * pace))
                some, at = v.load(wide, (step, 0), LANES), 2 * first + step
                a = v.fma(v.broadcast(rows, (row, at)), some, a)
                b = v.fma(v.broadcast(rows, (min(row + 1, last), at)), some, b)
                c = v.fma(v.broadcast(rows, (min(row + 2, last), at)), some, c)
                d = v.fma(v.broadcast(rows, (min(row + 3, last), at)), some, d)
                e = v.fma(v.broadcast(rows, (min(row + 4, last), at)), some, e)
                f = v.fma(v.broadcast(rows, (min(row + 5, last), at)), some, f)
            for below, total in enumerate((a, b, c, d, e, f)):
                v.store(sums, (row + below, half), LANES, total)


@serial
def get(sums: Any, row: int) -> Any:
    return v.load(sums, (row, 0), LANES), v.load(sums, (row, LANES), LANES)


@serial
def put(sums: Any, row: int, halves: Any) -> None:
    v.store(sums, (row, 0), LANES, halves[0])
    v.store(sums, (row, LANES), LANES, halves[1])


@serial
def _add_pairs(sums: Any, inputs: Any, weights: Any) -> Any:
    return v.dot_pairs(inputs, weights[0], sums[0]), v.dot_pairs(inputs, weights[1], sums[1])
