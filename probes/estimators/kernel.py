"""Distances and the Laplace kernel, in float32."""

import math

import torch
from torch import Tensor

from .blocks import inner_products
from .errors import FitError

# A squared distance below this share of the squared norm has lost about half its digits to cancellation.
CANCELLED = 1e-3
# How many values to gather at a time when such distances are recomputed.
GATHERED = 1 << 20
# exp(-60) is as good as 0, and smaller values lead to denormals, which are very slow on a CPU.
LEAST_EXPONENT = -60.0
# Kernel values below this leave a float32 score hardly any digits beside its intercept.
VANISHED = 1e-5
# Points closer than this share of a typical norm are duplicates, told apart only by rounding.
COINCIDENT = 1e-5
SAMPLED_ROWS = 256
# Several passes over this many rows of distances stay in the CPU's cache.
CACHED_ROWS = 512


def pairwise_distances(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Euclidean distances (m, n) between centred rows (m, r) and (n, r); exactly 0 for equal rows."""
    out = a.new_empty(len(a), len(b)) if out is None else out
    b_norms = b.norm(dim=1).square_()  # with no copy of b, which is large beside a block of rows to score
    for block, squared in zip(a.split(CACHED_ROWS), out.split(CACHED_ROWS), strict=True):
        norms = block.square().sum(dim=1, keepdim=True)  # (rows, 1)
        torch.add(b_norms, inner_products(block, b), alpha=-2, out=squared).add_(norms)  # (rows, n)
        close = (squared <= CANCELLED * norms).nonzero()  # (pairs, 2)
        for pairs in close.split(max(1, GATHERED // a.shape[1])):
            i, j = pairs.unbind(dim=1)
            squared[i, j] = block.index_select(0, i).sub_(b.index_select(0, j)).square_().sum(dim=1)
        squared.sqrt_()
    return out


def laplace_kernel(distances: Tensor, bandwidth: float, out: Tensor | None = None) -> Tensor:
    return torch.mul(distances, -1 / bandwidth, out=out).clamp_(min=LEAST_EXPONENT).exp_()


def gradient_weights(kernel: Tensor, distances: Tensor, floor: float) -> Tensor:
    """K / distance, written over the distances. It is 0 up to the `floor`, where the kernel has its cusp."""
    return torch.div(kernel, torch.threshold_(distances, floor, math.inf), out=distances)


def coincident_distance(points: Tensor) -> Tensor:
    return COINCIDENT * points.norm(dim=1).median()


def median_distance(distances: Tensor) -> Tensor:
    return _sample_distinct(distances, math.nan).nanmedian()


def nearest_distance(distances: Tensor) -> Tensor:
    """How far a typical row is from its nearest neighbour."""
    return _sample_distinct(distances, math.inf).amin(dim=1).median()


def check_reach(nearest: float, bandwidth: float) -> None:
    """Refuse a kernel under which a typical row has no neighbour among the training rows."""
    if not math.exp(-nearest / bandwidth) >= VANISHED:
        raise FitError(
            "The kernel vanishes off its diagonal, so new rows would all get the same score: a typical "
            f"state is {nearest:.3g} from its nearest neighbour, and the bandwidth is {bandwidth:.3g}. "
            "Use the default recipe, whose bandwidth follows the states, or normalise the states."
        )


def _sample_distinct(distances: Tensor, fill: float) -> Tensor:
    """Evenly spaced rows, with `fill` for the diagonal and for duplicates, which say nothing of scale."""
    sample = distances[:: 1 + len(distances) // SAMPLED_ROWS]
    return sample.masked_fill(sample == 0, fill)
