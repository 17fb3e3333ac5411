"""RFM's matrix M, kept as a low-rank factor, and its update by the average gradient outer product."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .errors import FitError

# Eigenvalues of M below this share of the largest are dropped; float32 resolves little less.
NEGLIGIBLE = 1e-6
# Points closer than this share of a typical norm are duplicates, told apart only by rounding.
COINCIDENT = 1e-5


@dataclass(frozen=True)
class Metric:
    """M = basis diag(scales)^2 basis^T, with the states in that basis. No basis means M = I."""

    coordinates: Tensor  # (n + v, r): the training rows, then the validation rows
    basis: Tensor | None = None  # (d, r), orthonormal
    scales: Tensor | None = None  # (r,), largest first

    def points(self) -> Tensor:
        """(n + v, r), whose Euclidean distances are the states' distances under M."""
        return self.coordinates if self.scales is None else self.coordinates * self.scales

    def factor(self) -> Tensor | None:
        """(d, r), which takes a state to its point."""
        return None if self.basis is None or self.scales is None else self.basis * self.scales


@dataclass(frozen=True)
class Gradients:
    """The predictor's gradients at its centres, up to a constant, in a basis as for `Metric`."""

    values: Tensor  # (m, r)
    coordinates: Tensor  # (n + v, r)
    basis: Tensor | None  # (d, r)

    def next_metric(self, counts: Tensor, center: bool) -> Metric:
        """Their average outer product, divided by its largest entry. Each stands for `counts` (m,) rows."""
        values = self.values - counts @ self.values / counts.sum() if center else self.values
        values = values * counts.sqrt()[:, None]
        largest = values.abs().max().item()
        if not 0 < largest < math.inf:
            raise FitError("The gradients leave no direction to learn. Use fewer iterations or more rows.")
        values = values / largest
        energy, rotation = torch.linalg.eigh(values.T @ values)  # (r,) ascending, (r, r)
        kept = energy > NEGLIGIBLE * energy[-1]
        energy, rotation = energy[kept].flip(0), rotation[:, kept].flip(1)  # (r',), (r, r')
        basis = _compose(self.basis, rotation)  # (d, r')
        diagonal = basis.square() @ energy  # (d,); the largest entry of a PSD matrix is on it
        return Metric(self.coordinates @ rotation, basis, (energy / diagonal.max()).sqrt())


def gradient_weights(kernel: Tensor, distances: Tensor, points: Tensor) -> Tensor:
    """K / distance (m, m), or 0 where points coincide: the kernel's cusp. Overwrites both matrices."""
    floor = COINCIDENT * points.norm(dim=1).median().item()
    return kernel.div_(torch.threshold_(distances, floor, math.inf))


def predictor_gradients(metric: Metric, weights: Tensor, alpha: Tensor, max_rank: int | None) -> Gradients:
    """At x_i the gradient is proportional to M sum_j weights_ij alpha_j (x_j - x_i)."""
    m, column = len(alpha), alpha[:, None]
    totals = weights @ column  # (m, 1)
    coordinates, basis = metric.coordinates, metric.basis

    def differences(points: Tensor) -> Tensor:
        return weights @ (column * points) - totals * points  # (m, r) -> (m, r)

    def span(left: Tensor) -> Tensor:
        """Applies the transpose of the gradients, where `weights` is symmetric. (m, rank) -> (d, rank)."""
        return torch.linalg.qr(coordinates[:m].T @ (column * (weights @ left) - totals * left)).Q

    rank = m if max_rank is None else min(m, max_rank)
    if coordinates.shape[1] > rank:  # only while M = I
        # A randomised sketch finds the gradients' leading subspace without forming them.
        # Drawn on the CPU from a generator of its own: the same on every device, whatever the global seed.
        generator = torch.Generator("cpu").manual_seed(0)
        sketch = torch.randn(m, rank, generator=generator, dtype=alpha.dtype, device="cpu").to(alpha.device)
        subspace = span(differences(coordinates[:m] @ span(sketch)))
        coordinates, basis = coordinates @ subspace, _compose(basis, subspace)
    values = differences(coordinates[:m])  # (m, r)
    return Gradients(values if metric.scales is None else values * metric.scales.square(), coordinates, basis)


def _compose(basis: Tensor | None, rotation: Tensor) -> Tensor:
    return rotation if basis is None else basis @ rotation
