"""Linear layers whose weights are bfloat16, for x86 processors.

A step of decoding has few rows, so a library's product waits for each weight and then works on it. This one fetches the
next weights while it multiplies the last. A processor without bfloat16 runs a model in float32. Most checkpoints hold
bfloat16, so their weights are kept at that size and widened in the registers, which loses nothing.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import nn
from torch.nn import functional

from ....runtime import vectors as v
from ....runtime.threads import launch, parallel, serial
from ....runtime.vectors import LANES, as_array
from .tiles import PANEL, TILE_ROWS, add_in_pairs, add_widened, get, put

_WIDENS = "+avx512bf16" not in v.FEATURES
DTYPE = torch.float32 if _WIDENS else torch.bfloat16  # of the inputs and the outputs
# The kernels are shaped for the registers of AVX2 and of AVX-512 BF16. With AMX, oneDNN is faster.
IS_SUPPORTED = "+avx2" in v.FEATURES and ("+avx512f" if _WIDENS else "+amx-bf16") not in v.FEATURES

_add_tiles = add_widened if _WIDENS else add_in_pairs
_MOST_PAIRS = 768  # of a panel at a time, so that these and the next fit in the second-level cache


def can_pack(weight: torch.Tensor) -> bool:
    """Whether this processor has a kernel for it, and bfloat16 holds each of its values exactly."""
    if not IS_SUPPORTED or weight.dtype != DTYPE:
        return False
    return not _WIDENS or not np.bitwise_or.reduce(_words(weight).view(np.uint32), axis=None) & 0xFFFF


class PanelLinear(nn.Module):
    """A linear layer, or with `gate` the product `silu(gate(x)) * linear(x)`."""

    def __init__(self, linear: nn.Linear, gate: nn.Linear | None = None) -> None:
        super().__init__()
        self.in_features, self.out_features, self._is_gated = linear.in_features, linear.out_features, gate is not None
        parts = [linear] if gate is None else [gate, linear]
        width = PANEL // len(parts)
        n_panels = -(-self.out_features // width)
        # Some models cast their states to the dtype of a layer's weight, so these bits go under the model's.
        self.weight = linear.weight.new_empty(n_panels, self.in_features // 2, 4 * PANEL // DTYPE.itemsize)
        self._panels = _words(self.weight)  # (panel, pair of inputs, output)
        biases = torch.zeros(n_panels, len(parts), width, device="cpu")
        for number, part in enumerate(parts):
            pairs = _words(part.weight).view(np.int64 if _WIDENS else np.int32)
            launch(_pack, self._panels.view(np.int32), pairs, number * width, width)
            if part.bias is not None:
                biases[:, number] = functional.pad(part.bias, (0, -self.out_features % width)).view(-1, width)
        self._biases = biases.detach().flatten(1).numpy()

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if hidden.dtype != DTYPE or hidden.shape[-1] != self.in_features:  # the kernel checks nothing
            raise RuntimeError(f"A layer for {self.in_features} {DTYPE} inputs got {hidden.shape[-1]} {hidden.dtype}.")
        rows = _words(hidden.reshape(-1, self.in_features))
        out = hidden.new_empty(len(rows), self.out_features)
        if len(rows):
            launch(_multiply, as_array(out), rows, self._panels, self._biases, self._is_gated)
        return out.view(*hidden.shape[:-1], self.out_features)


def _words(matrix: torch.Tensor) -> np.ndarray:
    """As float32, each of which holds the bits of two neighbours if they are bfloat16."""
    return as_array(matrix.contiguous()).view(np.float32)


@parallel
def _pack(_: int, panels: Any, weight: Any, first: int, width: int) -> None:
    for panel in prange(len(panels)):
        n_outputs = min(width, len(weight) - panel * width)
        for block in range(0, panels.shape[1], 16):
            for output in range(width):
                for pair in range(block, min(block + 16, panels.shape[1])):
                    bits = weight[panel * width + output, pair] if output < n_outputs else 0
                    if _WIDENS:  # a bfloat16 is the upper half of a float32
                        bits = (bits >> 16 & 0xFFFF) | (bits >> 48 << 16)
                    panels[panel, pair, first + output] = bits


@parallel
def _multiply(n_threads: int, out: Any, rows: Any, panels: Any, biases: Any, is_gated: bool) -> None:
    for thread in prange(n_threads):
        _run_jobs(np.int64(thread), n_threads, out, rows, panels, biases, is_gated)


@serial
def _run_jobs(thread: int, n_threads: int, out: Any, rows: Any, panels: Any, biases: Any, is_gated: bool) -> None:
    """A job is one tile of rows on one panel, and each thread takes an equal run of them."""
    n_panels, n_pairs, _ = panels.shape
    n_tiles = -(-len(rows) // TILE_ROWS)
    first_job, stop_job = thread * n_panels * n_tiles // n_threads, (thread + 1) * n_panels * n_tiles // n_threads
    depth = -(-n_pairs // -(-n_pairs // _MOST_PAIRS))
    sums = np.empty((n_tiles * TILE_ROWS, PANEL), np.float32)
    for panel in range(first_job // n_tiles, -(-stop_job // n_tiles)):
        first_tile, stop_tile = max(0, first_job - panel * n_tiles), min(n_tiles, stop_job - panel * n_tiles)
        for row in range(first_tile * TILE_ROWS, stop_tile * TILE_ROWS):
            put(sums, row, get(biases, panel))
        for first in range(0, n_pairs, depth):
            _add_tiles(sums, rows, range(first_tile, stop_tile), panels[panel, first : first + depth], first)
        for row in range(first_tile * TILE_ROWS, min(len(rows), stop_tile * TILE_ROWS)):
            left, right = get(sums, row)
            at = panel * (LANES if is_gated else PANEL)
            if is_gated:
                gate = v.divide(left, v.add(v.exp2(v.multiply(left, -v.LOG2_E)), 1))
                v.store(out, (row, at), out.shape[1] - at, v.multiply(gate, right))
            else:
                v.store(out, (row, at), out.shape[1] - at, left)
                v.store(out, (row, at + LANES), out.shape[1] - at - LANES, right)
