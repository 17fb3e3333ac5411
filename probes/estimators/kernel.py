"""Kernel ridge regression with the Laplace kernel, in float32."""

import math

import torch
from torch import Tensor

from .errors import FitError

# A squared distance below this share of the squared norm has lost about half its digits to cancellation.
CANCELLED = 1e-3
# How many values to gather at a time when such distances are recomputed.
GATHERED = 1 << 20
# exp(-60) is as good as 0, and smaller values lead to denormals, which are very slow on a CPU.
LEAST_EXPONENT = -60.0
# Kernel values below this leave a float32 score hardly any digits beside its intercept.
VANISHED = 1e-5
SAMPLED_ROWS = 256


def pairwise_distances(a: Tensor, b: Tensor) -> Tensor:
    """Euclidean distances (m, n) between centred rows (m, r) and (n, r); exactly 0 for equal rows."""
    norms = a.square().sum(dim=1, keepdim=True)  # (m, 1)
    squared = torch.addmm(b.square().sum(dim=1), a, b.T, alpha=-2).add_(norms)  # (m, n)
    close = (squared <= CANCELLED * norms).nonzero()  # (pairs, 2)
    for pairs in close.split(max(1, GATHERED // a.shape[1])):
        i, j = pairs.unbind(dim=1)
        squared[i, j] = a.index_select(0, i).sub_(b.index_select(0, j)).square_().sum(dim=1)
    return squared.sqrt_()


def laplace_kernel(distances: Tensor, bandwidth: float) -> Tensor:
    return (distances * (-1 / bandwidth)).clamp_(min=LEAST_EXPONENT).exp_()


def median_distance(distances: Tensor) -> float:
    return _sample_distinct(distances, math.nan).nanmedian().item()


def check_reach(distances: Tensor, bandwidth: float) -> None:
    """Refuse a kernel under which a typical row has no neighbour among the training rows."""
    nearest = _sample_distinct(distances, math.inf).amin(dim=1).median().item()
    if not math.exp(-nearest / bandwidth) >= VANISHED:
        raise FitError(
            "The kernel vanishes off its diagonal, so new rows would all get the same score: a typical "
            f"state is {nearest:.3g} from its nearest neighbour, and the bandwidth is {bandwidth:.3g}. "
            "Use the default recipe, whose bandwidth follows the states, or normalise the states."
        )


def solve_ridge(kernel: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """Dual coefficients (n, columns). Adds the ridge to the diagonal of `kernel` (n, n) in place."""
    kernel.diagonal().add_(ridge)
    # The kernel is symmetric, and its transpose is already in LAPACK's column order.
    lower, failed = torch.linalg.cholesky_ex(kernel.T)
    if failed:
        # Rounding can leave a nearly flat kernel slightly indefinite, which LU tolerates.
        alpha, failed = torch.linalg.solve_ex(kernel, targets)
    else:
        halfway = torch.linalg.solve_triangular(lower, targets, upper=False)
        alpha = torch.linalg.solve_triangular(lower.T, halfway, upper=True)
    if failed or not alpha.isfinite().all():
        raise FitError(
            f"The kernel system has no solution in float32 with ridge {ridge:g}. "
            "Use a larger ridge, a smaller bandwidth, or the default recipe."
        )
    return alpha


def _sample_distinct(distances: Tensor, fill: float) -> Tensor:
    """Evenly spaced rows, with `fill` for the diagonal and for duplicates, which say nothing of scale."""
    sample = distances[:: 1 + len(distances) // SAMPLED_ROWS]
    return sample.masked_fill(sample == 0, fill)
