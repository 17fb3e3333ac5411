"""Attention on a CPU. Each job is one kv head of one tile, and reads that head's pages once, where they lie.

Within a page the keys are kept (feature, token). Then scoring and mixing are the same small product, in which a vector
runs along the output and nothing is summed across its lanes.
"""

from typing import Any

import numpy as np
import torch
from numba import prange

from ....runtime import vectors as v
from ....runtime.threads import launch, parallel, serial
from ....runtime.vectors import LANES, LOG2_E, as_array
from ..attention.contract import Rows, Rule, Tiles, Writes

_TILE_ROWS = 16

_NO_SINKS = np.empty(0, np.float32)


class CpuKernel:
    name = "numba attention"

    def plan(self, rows: Rows, page_size: int) -> Tiles:
        return rows.tiles(_TILE_ROWS)

    def store(self, pools: list[torch.Tensor], key: torch.Tensor, value: torch.Tensor, writes: Writes) -> None:
        new = [as_array(states.contiguous()) for states in (key, value)]
        launch(_store, *_pages(pools), *new, *(indices.numpy() for indices in writes))

    def attend(self, query: torch.Tensor, pools: list[torch.Tensor], plan: Tiles, rule: Rule) -> torch.Tensor:
        mixed = query.new_empty(*query.shape[:2], pools[1].shape[3])
        sinks = _NO_SINKS if rule.sinks is None else rule.sinks.detach().float().numpy() * np.float32(LOG2_E)
        # Scores are in base 2.
        numbers = float(rule.scale * LOG2_E), int(rule.window or 2**62), float((rule.softcap or 0) * LOG2_E)
        arrays = as_array(mixed), as_array(query.contiguous()), *_pages(pools)
        launch(_attend, *arrays, *(indices.numpy() for indices in plan), *numbers, sinks)
        return mixed


def _pages(pools: list[torch.Tensor]) -> tuple[np.ndarray, np.ndarray]:
    keys, values = map(as_array, pools)
    return keys.reshape(*keys.shape[:2], keys.shape[3], keys.shape[2]), values


@parallel
def _store(_: int, keys: Any, values: Any, key: Any, value: Any, rows: Any, pages: Any, offsets: Any) -> None:
    for number in prange(len(rows)):
        row, page, offset = rows[number], pages[number], offsets[number]
        for head in range(key.shape[1]):
            for feature in range(key.shape[2]):
                keys[page, head, feature, offset] = key[row, head, feature]
            for feature in range(value.shape[2]):
                values[page, head, offset, feature] = value[row, head, feature]


@parallel
def _attend(
    n_threads: int,
    mixed: Any,
    query: Any,
    keys: Any,
    values: Any,
    positions: Any,
    tables: Any,
    spans: Any,
    starts: Any,
    stops: Any,
    scale: float,
    window: int,
    softcap: float,
    sinks: Any,
) -> None:
    for thread in prange(n_threads):
        tiles = positions, tables, spans, starts, stops
        _run_jobs(np.int64(thread), n_threads, mixed, query, keys, values, tiles, scale, window, softcap, sinks)


@serial
def _run_jobs(
    thread: int,
    n_threads: int,
    mixed: Any,
    query: Any,
    keys: Any,
    values: Any,
    tiles: Any,
    scale: float,
    window: int,
    softcap: float,
    sinks: Any,
) -> None:
    """Threads take the jobs by turns, which balances them, since neighbouring jobs cost about the same."""
    positions, tables, spans, starts, stops = tiles
    _, n_kv_heads, key_size, page_size = keys.shape
    group, value_size = query.shape[1] // n_kv_heads, values.shape[3]
    # A line is one query head of one row. These are padded, so that they are always read in whole vectors.
    most_lines = _TILE_ROWS * group + 3
    scaled = np.empty((most_lines, key_size + LANES), np.float32)
    scores = np.empty((most_lines, tables.shape[1] * page_size + LANES + 16), np.float32)
    sums = np.empty((most_lines, value_size + LANES), np.float32)
    masses = np.empty(most_lines, np.float32)

    for job in range(thread, len(spans) * n_kv_heads, n_threads):
        tile, kv_head = divmod(job, n_kv_heads)
        span, start = spans[tile], starts[tile]
        n_lines = (stops[tile] - start) * group
        first_key, n_keys = max(0, positions[start] + 1 - window), positions[stops[tile] - 1] + 1
        first_place, last_place = first_key // page_size, (n_keys - 1) // page_size

        for line in range(n_lines + -n_lines % 4):  # the lines that pad the last four repeat the last real one
            row, member = divmod(min(line, n_lines - 1), group)
            for at in range(0, key_size, LANES):
                features = v.load(query, (start + row, kv_head * group + member, at), key_size - at)
                v.store(scaled, (line, at), LANES, v.multiply(features, scale))
            _clear(scores, line, first_place * page_size, (last_place + 1) * page_size)
            _clear(sums, line, 0, value_size)

        for place in range(first_place, last_place + 1):
            pages = tables[span, place], tables[span, min(place + 1, last_place)]
            _add_product(scores, place * page_size, scaled, 0, n_lines, keys, pages, kv_head, 0, key_size)

        for line in range(n_lines):
            row, member = divmod(line, group)
            stop = positions[start + row] + 1
            first = max(0, stop - window)
            sink = sinks[kv_head * group + member] if len(sinks) else np.float32(-np.inf)
            masses[line] = _weigh(scores, line, first, stop, softcap, sink)
            _clear(scores, line, first_key, first)
            _clear(scores, line, stop, n_keys)

        for place in range(first_place, last_place + 1):
            pages, at = (tables[span, place], tables[span, min(place + 1, last_place)]), place * page_size
            live = max(0, first_key - at), min(page_size, n_keys - at)
            _add_product(sums, 0, scores, at, n_lines, values, pages, kv_head, live[0], live[1])

        for line in range(n_lines):
            row, member = divmod(line, group)
            for at in range(0, value_size, LANES):
                features = v.multiply(v.load(sums, (line, at), LANES), 1 / masses[line])
                v.store(mixed, (start + row, kv_head * group + member, at), value_size - at, features)


@serial
def _add_product(
    out: Any,
    out_at: int,
    left: Any,
    left_at: int,
    n_lines: int,
    pool: Any,
    pages: Any,
    head: int,
    first: int,
    stop: int,
) -> None:
    """Add `left[:, left_at:][:, first:stop] @ pool[page, head, first:stop]` to `out[:, out_at:]`."""
    page, next_page = pages
    width = pool.shape[3]
    for line in range(0, n_lines, 4):
        for at in range(0, width, LANES):
            a, b = v.load(out, (line, out_at + at), LANES), v.load(out, (line + 1, out_at + at), LANES)
            c, d = v.load(out, (line + 2, out_at + at), LANES), v.load(out, (line + 3, out_at + at), LANES)
            for inner in range(first, stop):
                v.prefetch(pool, (next_page, head, inner, at))  # the processor cannot guess where that page lies
                right = v.load(pool, (page, head, inner, at), width - at)
                a = v.fma(v.broadcast(left, (line, left_at + inner)), right, a)
                b = v.fma(v.broadcast(left, (line + 1, left_at + inner)), right, b)
                c = v.fma(v.broadcast(left, (line + 2, left_at + inner)), right, c)
                d = v.fma(v.broadcast(left, (line + 3, left_at + inner)), right, d)
            v.store(out, (line, out_at + at), LANES, a)
            v.store(out, (line + 1, out_at + at), LANES, b)
            v.store(out, (line + 2, out_at + at), LANES, c)
            v.store(out, (line + 3, out_at + at), LANES, d)


@serial
def _weigh(scores: Any, line: int, first: int, stop: int, softcap: float, sink: float) -> float:
    """Turn a line's scores into a softmax's numerators, and return its denominator."""
    peaks = v.fill(sink)
    for at in range(first, stop, LANES):
        some = v.load(scores, (line, at), LANES)
        if softcap:  # tanh(x) is 1 - 2 / (exp(2x) + 1)
            some = v.add(v.divide(-2 * softcap, v.add(v.exp2(v.multiply(some, 2 * LOG2_E / softcap)), 1)), softcap)
            v.store(scores, (line, at), LANES, some)
        peaks = v.maximum(v.first_lanes(some, stop - at, -np.inf), peaks)
    peak = v.largest(peaks)
    masses = v.first_lanes(v.exp2(sink - peak), 1, 0)
    for at in range(first, stop, LANES):
        weights = v.exp2(v.first_lanes(v.add(v.load(scores, (line, at), LANES), -peak), stop - at, -np.inf))
        v.store(scores, (line, at), LANES, weights)
        masses = v.add(masses, weights)
    return v.total(masses)


@serial
def _clear(lines: Any, line: int, first: int, stop: int) -> None:
    for at in range(first, stop, LANES):
        v.store(lines, (line, at), stop - at, v.fill(0))
