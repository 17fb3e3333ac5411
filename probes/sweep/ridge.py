"""Ridge regression on sparse features, with a penalty for each feature. The controls are fitted by it."""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

_MOST_ITERATIONS = 200
_HEAVY = 10  # a feature's sum of squares, in times its penalty
_MOST_HEAVY = 512


def sparse_ridge(
    features: sparse.csr_array, targets: np.ndarray, penalties: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Weights (feature, setting, column) and unpenalised intercepts (setting, column).

    `targets` are (row, column) and `penalties` (feature, setting). All settings are solved as one system, so
    each pass over the features serves them all.
    """
    (n_rows, n_features), n_settings, n_columns = features.shape, penalties.shape[1], targets.shape[1]
    means, prevalence = features.sum(axis=0) / n_rows, targets.mean(axis=0)
    penalty = np.repeat(penalties, n_columns, axis=1)  # (feature, setting * column)
    transposed = features.T.tocsr()
    by_row, by_feature = _in_torch(features), _in_torch(transposed)

    def normal_matrix(flat: np.ndarray) -> np.ndarray:
        weights = flat.reshape(penalty.shape)
        fitted = by_row @ torch.from_numpy(weights)
        return ((by_feature @ (fitted - fitted.mean(dim=0))).numpy() + penalty * weights).ravel()

    shape = (penalty.size, penalty.size)
    solution, _ = cg(
        LinearOperator(shape, normal_matrix, dtype=float),
        np.tile(features.T @ (targets - prevalence), n_settings).ravel(),
        M=LinearOperator(shape, _preconditioner(transposed, means, penalties), dtype=float),
        rtol=1e-4,
        atol=1e-9,
        maxiter=_MOST_ITERATIONS,
    )
    weights = solution.reshape(n_features, n_settings, n_columns)
    return weights, prevalence - np.einsum("f,fsc->sc", means, weights)


def _preconditioner(transposed: sparse.csr_array, means: np.ndarray, penalties: np.ndarray) -> Callable:
    """A rough inverse of the normal matrix: exact among the features that outweigh their penalties, else diagonal.

    Those are the facts and lengths with their interactions. They are few but nearly collinear, so with the diagonal
    alone they would cost a hundred passes over all the words beside them.
    """
    n_rows = transposed.shape[1]
    squares = transposed.power(2).sum(axis=1) - n_rows * means**2
    diagonal, weight = (squares[:, None] + penalties)[:, :, None], squares / penalties.min(axis=1)
    heavy = np.flatnonzero(weight > _HEAVY)
    heavy = heavy[np.argsort(-weight[heavy], kind="stable")[:_MOST_HEAVY]]
    gram = (transposed[heavy] @ transposed[heavy].T).toarray() - n_rows * np.outer(means[heavy], means[heavy])
    inverses = np.linalg.inv([gram + np.diag(setting) for setting in penalties[heavy].T])

    def solve(flat: np.ndarray) -> np.ndarray:
        residual = flat.reshape(*penalties.shape, -1)  # (feature, setting, column)
        step = residual / diagonal
        step[heavy] = (inverses @ residual[heavy].swapaxes(0, 1)).swapaxes(0, 1)
        return step.ravel()

    return solve


def _in_torch(matrix: sparse.csr_array) -> torch.Tensor:
    """It shares the memory. torch multiplies it by a few columns twice as fast as SciPy does, and on every core."""
    starts, columns, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks)")
        return torch.sparse_csr_tensor(starts, columns, values, matrix.shape, device="cpu", check_invariants=False)
