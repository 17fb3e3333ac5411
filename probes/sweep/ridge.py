"""Ridge regression on sparse features, with a penalty for each feature. The controls are fitted by it."""

import warnings

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

_MOST_ITERATIONS = 200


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
    squares = np.bincount(features.indices, features.data**2, n_features)
    diagonal = ((squares - n_rows * means**2)[:, None] + penalty).ravel()
    by_row, by_feature = _in_torch(features), _in_torch(features.T.tocsr())

    def normal_matrix(flat: np.ndarray) -> np.ndarray:
        weights = flat.reshape(penalty.shape)
        fitted = by_row @ torch.from_numpy(weights)
        return ((by_feature @ (fitted - fitted.mean(dim=0))).numpy() + penalty * weights).ravel()

    shape = (penalty.size, penalty.size)
    solution, _ = cg(
        LinearOperator(shape, normal_matrix, dtype=float),
        np.tile(features.T @ (targets - prevalence), n_settings).ravel(),
        M=LinearOperator(shape, lambda flat: flat / diagonal, dtype=float),
        rtol=1e-4,
        atol=1e-9,
        maxiter=_MOST_ITERATIONS,
    )
    weights = solution.reshape(n_features, n_settings, n_columns)
    return weights, prevalence - np.einsum("f,fsc->sc", means, weights)


def _in_torch(matrix: sparse.csr_array) -> torch.Tensor:
    """It shares the memory. torch multiplies it by a few columns twice as fast as SciPy does, and on every core."""
    starts, columns, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks)")
        return torch.sparse_csr_tensor(starts, columns, values, matrix.shape, device="cpu", check_invariants=False)
