"""The coefficients of a kernel ridge regression: exact, or on a subset of centres."""

import torch
from torch import Tensor

from .errors import FitError

# Conjugate gradients stop once the squared error has shrunk by this factor, or after this many steps.
TOLERANCE = 1e-6
MAX_STEPS = 40


def solve_ridge(kernel: Tensor, targets: Tensor, counts: Tensor, ridge: float, scratch: Tensor) -> Tensor:
    """The alpha (m, columns) that minimises sum_i counts_i (K_i alpha - targets_i)^2 + ridge |f|^2.

    `kernel` is (n, m), and its first m rows are the centres. Overwrites its diagonal and `scratch` (m, m).
    """
    solve = _solve_exactly if kernel.shape[0] == kernel.shape[1] else _solve_on_centers
    alpha = solve(kernel, targets, counts, ridge, scratch)
    if alpha is None or not alpha.isfinite().all():
        raise FitError(
            f"The kernel system has no solution in float32 with ridge {ridge:g}. "
            "Use a larger ridge, a smaller bandwidth, or the default recipe."
        )
    return alpha


def _solve_exactly(kernel: Tensor, targets: Tensor, counts: Tensor, ridge: float, scratch: Tensor) -> Tensor | None:
    kernel.diagonal().add_(ridge / counts)
    if (lower := _cholesky(kernel, scratch)) is not None:
        return _substitute(lower, targets)
    # Rounding can leave a nearly flat kernel slightly indefinite, which LU tolerates.
    alpha, failed = torch.linalg.solve_ex(kernel, targets)
    return None if failed else alpha


def _solve_on_centers(kernel: Tensor, targets: Tensor, counts: Tensor, ridge: float, scratch: Tensor) -> Tensor | None:
    """Conjugate gradients on (K^T counts K + ridge K_mm) alpha = K^T counts targets.

    The centres are a random sample of the rows, so the square of their own system is a good preconditioner.
    """
    m = kernel.shape[1]
    among_centers, weights = kernel[:m], counts[:, None]
    shifted = among_centers.clone()
    shifted.diagonal().add_(ridge * m / counts.sum() + m * torch.finfo(kernel.dtype).eps)
    if (lower := _cholesky(shifted, scratch)) is None:
        return None
    tiny = torch.finfo(kernel.dtype).tiny
    alpha, residual = targets.new_zeros(m, targets.shape[1]), targets.clone()
    direction, errors = torch.zeros_like(alpha), []
    for _ in range(MAX_STEPS):
        # Taken afresh from the rows' residuals, which float32 holds better than the squared system's.
        descent = ((weights * residual).T @ kernel).T - ridge * (among_centers @ alpha)  # (m, columns)
        halfway = _substitute(lower, descent)
        errors.append(halfway.square().sum(dim=0).clamp_(min=tiny))  # (columns,)
        if (errors[-1] <= TOLERANCE * errors[0] + tiny).all():
            break
        direction = _substitute(lower, halfway) + direction * errors[-1] / errors[-2:][0]
        change = kernel @ direction  # (n, columns)
        curvature = (weights * change.square()).sum(dim=0) + ridge * (direction * change[:m]).sum(dim=0)
        step = (descent * direction).sum(dim=0) / curvature.clamp_(min=tiny)
        alpha += step * direction
        residual -= step * change
    return alpha


def _cholesky(matrix: Tensor, scratch: Tensor) -> Tensor | None:
    # The matrix is symmetric, and a transpose is already in LAPACK's column order.
    lower, failed = torch.linalg.cholesky_ex(matrix.T, out=(scratch.T, matrix.new_empty((), dtype=torch.int32)))
    return None if failed else lower


def _substitute(lower: Tensor, right: Tensor) -> Tensor:
    """Unlike `torch.cholesky_solve`, this does not copy the factor."""
    halfway = torch.linalg.solve_triangular(lower, right, upper=False)
    return torch.linalg.solve_triangular(lower.T, halfway, upper=True)
