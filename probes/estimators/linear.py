"""The linear probe of arXiv:2603.17199, appendix B.1."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...errors import LakectlError
from .base import BOUNDARY
from .device import Device, resolve_device, to_tensor
from .errors import FitError
from .inputs import check_positive
from .tuning import Search, TunedProbe

# Eigenvalues below this share of the largest are float64's rounding of zero.
NULL_EIGENVALUE = 1e-15


class LinearProbe(TunedProbe):
    """Ridge regression on 0/1 labels with an unpenalised intercept, tuned by validation AUC.

    Minimises |y - Xw - b|^2 + ridge |w|^2 on the states as given. After `fit`, the scores are
    `X @ coef_.T + intercept_`.
    """

    def __init__(
        self,
        ridges: Sequence[float] = (1e-3, 1e-2, 1e-1, 1, 10),
        device: Device = None,
        random_state: Any = 0,
    ) -> None:
        self.ridges = ridges
        self.device = device
        self.random_state = random_state

    def _tune(self, states: np.ndarray, targets: np.ndarray, held_out: np.ndarray, search: Search) -> None:
        if np.ndim(self.ridges) != 1 or len(self.ridges) == 0:
            raise LakectlError(f"ridges is {self.ridges!r}; expected one or more numbers, such as (0.1, 1).")
        for ridge in self.ridges:
            check_positive("A ridge", ridge)

        # A Gram matrix squares the ratio of huge to ordinary coordinates, which float32 cannot hold.
        # So this works in float64, and an accelerator that may lack it leaves the work to the CPU.
        device = resolve_device(self.device)
        device = device if device.type == "cuda" else torch.device("cpu")
        mean, prevalence = states.mean(axis=0, dtype=np.float64), targets.mean(axis=0)
        path = ridge_path(
            to_tensor(states - mean, device), to_tensor(targets - prevalence, device), self.ridges
        )
        for ridge, coef in zip(self.ridges, path, strict=True):
            model = coef, prevalence - coef @ mean - BOUNDARY
            try:
                search.offer({"ridge": float(ridge)}, model, _affine(held_out, *model))
            except FitError as error:
                search.fail(error)
        self.coef_, self.intercept_ = search.best().model

    def _scores(self, states: np.ndarray) -> np.ndarray:
        return _affine(states, self.coef_, self.intercept_)


def ridge_path(x: torch.Tensor, y: torch.Tensor, ridges: Sequence[float]) -> Iterator[np.ndarray]:
    """Weights (columns, d) for each ridge from one eigendecomposition. x (n, d) and y are centred."""
    primal = x.shape[0] > x.shape[1]
    values, vectors = torch.linalg.eigh(x.T @ x if primal else x @ x.T)  # (m,), (m, m); m = min(n, d)
    # Duplicate rows leave null directions, whose rounding error a small ridge would magnify.
    kept = values > NULL_EIGENVALUE * values[-1]
    values, vectors = values[kept], vectors[:, kept]
    rotated = vectors.T @ (x.T @ y if primal else y)  # (m, columns)
    for ridge in ridges:
        solution = vectors @ (rotated / (values + ridge)[:, None])  # (m, columns)
        yield (solution.T if primal else solution.T @ x).numpy(force=True)


def _affine(states: np.ndarray, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
    # Unlike BLAS, einsum rounds every row alike, so identical states tie exactly.
    return np.einsum("nd,cd->nc", states, coef) + intercept
