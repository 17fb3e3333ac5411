"""RFM's passes over its large matrices on a CPU, by numba. Torch would read each matrix ten times over."""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from ...runtime import vectors as v
from ...runtime.threads import launch, parallel, serial
from ...runtime.vectors import LANES, LOG2_E, as_array
from .blocks import inner_products
from .kernel import CACHED_ROWS, CANCELLED, LEAST_EXPONENT
from .passes import Passes

# From this many features on, copying half of the distances across the diagonal is quicker than computing them.
_MIRRORED_FEATURES = 64
# A product's rows are dealt into this many stripes, so that its rounding does not depend on the number of threads.
_STRIPES = 16


class NumbaPasses(Passes):
    def distances(self, points: Tensor, m: int, out: Tensor) -> Tensor:
        points, is_mirrored = points.contiguous(), points.shape[1] >= _MIRRORED_FEATURES
        norms = points.square().sum(dim=1)
        for start in range(0, len(points), CACHED_ROWS):
            rows = points[start : start + CACHED_ROWS]
            products = inner_products(rows, points[: min(m, start + len(rows)) if is_mirrored else m])
            launch(_finish_distances, *map(as_array, (out, products, points, norms)), start)
        if is_mirrored:
            launch(_mirror, as_array(out))
        return out

    def kernel_and_weights(
        self, distances: Tensor, bandwidth: float, floor: float, kernel: Tensor, weights: Tensor
    ) -> None:
        launch(_kernel_and_weights, *map(as_array, (distances, kernel, weights)), float(bandwidth), float(floor))

    def products(self, kernels: Tensor, vectors: Tensor, wanted: Tensor) -> Tensor:
        parts = vectors.new_zeros(*vectors.shape[:2], _STRIPES, vectors.shape[2])
        for slot, column, _ in wanted.nonzero().tolist():
            arrays = kernels[slot], vectors[slot, column].contiguous(), parts[slot, column]
            launch(_symmetric_product, *map(as_array, arrays))
        return parts.sum(dim=2)


@parallel
def _finish_distances(_: int, out: Any, products: Any, points: Any, norms: Any, start: int) -> None:
    width = products.shape[1]
    for number in prange(len(products)):
        own = np.int64(number)
        row = start + own
        limit = np.float32(CANCELLED) * norms[row]
        for at in range(0, width, LANES):
            both = v.add(v.load(norms, (at,), width - at), norms[row])
            squared = v.fma(v.load(products, (own, at), width - at), -2, both)
            v.store(out, (row, at), width - at, v.sqrt(squared))
            if v.any_below(squared, limit):
                for other in range(at, min(at + LANES, width)):
                    if norms[row] + norms[other] - 2 * products[own, other] <= 2 * limit:
                        out[row, other] = _exact_distance(points, row, other)


@serial
def _exact_distance(points: Any, one: int, other: int) -> float:
    squares, width = v.fill(0), points.shape[1]
    for at in range(0, width, LANES):
        gap = v.fma(v.load(points, (one, at), width - at), -1, v.load(points, (other, at), width - at))
        squares = v.fma(gap, gap, squares)
    return np.sqrt(v.total(squares))


@parallel
def _mirror(n_threads: int, out: Any) -> None:
    """Fill the upper triangle of the top square from the lower, a cache line of columns at a time."""
    m = out.shape[1]
    for thread in prange(n_threads):
        for first in range(16 * thread, m, 16 * n_threads):
            for column in range(first + 1, m):
                for row in range(first, min(first + 16, column)):
                    out[row, column] = out[column, row]


@parallel
def _kernel_and_weights(_: int, distances: Any, kernel: Any, weights: Any, bandwidth: float, floor: float) -> None:
    m = len(weights)
    for number in prange(len(distances)):
        row = np.int64(number)
        for at in range(0, m, LANES):
            some = v.load(distances, (row, at), m - at)
            values = v.exp2(v.maximum(LEAST_EXPONENT * LOG2_E, v.multiply(some, -LOG2_E / bandwidth)))
            v.store(kernel, (row, at), m - at, values)
            if row < m:
                v.store(weights, (row, at), m - at, v.where_above(some, floor, v.divide(values, some)))


@parallel
def _symmetric_product(_: int, kernel: Any, vector: Any, parts: Any) -> None:
    """It reads only the lower triangle, since memory is what it waits for. The product is the sum of `parts`."""
    for number in prange(len(parts)):
        stripe = np.int64(number)
        for row in range(stripe, len(vector), len(parts)):
            sums, factor = v.fill(0), vector[row]
            for at in range(0, row, LANES):
                some = v.load(kernel, (row, at), row - at)
                sums = v.fma(some, v.load(vector, (at,), row - at), sums)
                v.store(parts, (stripe, at), row - at, v.fma(some, factor, v.load(parts, (stripe, at), row - at)))
            parts[stripe, row] += v.total(sums) + kernel[row, row] * factor
