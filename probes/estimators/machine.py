"""A fitted RFM: plain arrays, and how they score new states."""

from dataclasses import dataclass

import numpy as np
import torch

from .device import full_precision, to_tensor
from .kernel import laplace_kernel, pairwise_distances
from .scaling import Scaling

BLOCK_ROWS = 256


@dataclass(frozen=True)
class Predictor:
    """One class against the rest: intercept + sum_i alpha_i exp(-|x factor - center_i| / bandwidth)."""

    factor: np.ndarray | None  # (d, r) with M = factor factor^T, leading direction first; None for M = I
    centers: np.ndarray  # (n, r)
    alpha: np.ndarray  # (n,)
    bandwidth: float
    intercept: float

    def scores(self, states: torch.Tensor) -> torch.Tensor:
        """(m,) for scaled states (m, d). Blocks bound the memory."""
        centers, alpha = to_tensor(self.centers, states.device), to_tensor(self.alpha, states.device)
        factor = None if self.factor is None else to_tensor(self.factor, states.device)
        scores = []
        for block in states.split(BLOCK_ROWS):
            # BLAS rounds differently for each shape. With one shape, a score does not depend on its batch.
            padded = torch.nn.functional.pad(block, (0, 0, 0, BLOCK_ROWS - len(block)))
            points = padded if factor is None else padded @ factor  # (BLOCK_ROWS, r)
            kernel = laplace_kernel(pairwise_distances(points, centers)[: len(block)], self.bandwidth)
            scores.append(kernel_scores(kernel, alpha, self.intercept))
        return torch.cat(scores)


@dataclass(frozen=True)
class Machine:
    scaling: Scaling
    predictors: tuple[Predictor, ...]

    def scores(self, states: np.ndarray, device: torch.device) -> np.ndarray:
        """(m, columns) for raw states (m, d)."""
        scaled = to_tensor(self.scaling.apply(states), device)
        with full_precision(device):
            return torch.stack([each.scores(scaled) for each in self.predictors], dim=1).numpy(force=True)


def kernel_scores(kernel: torch.Tensor, alpha: torch.Tensor, intercept: float) -> torch.Tensor:
    # The terms nearly cancel; torch's cascaded sum loses less than BLAS, and rounds every row alike.
    return (kernel * alpha).sum(dim=1) + intercept  # (m, n) -> (m,)
