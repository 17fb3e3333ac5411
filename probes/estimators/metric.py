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
    """The predictor's gradients at the training rows, up to a constant, in a basis as for `Metric`."""

    values: Tensor  # (n, r)
    coordinates: Tensor  # (n + v, r)
    basis: Tensor | None  # (d, r)

    def next_metric(self, center: bool) -> Metric:
        """Their average outer product, divided by its largest entry."""
        values = self.values - self.values.mean(dim=0) if center else self.values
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
    """K / distance (n, n), written over `kernel`. It is 0 where points coincide: the kernel's cusp."""
    floor = COINCIDENT * points.norm(dim=1).median().item()
    return kernel.div_(torch.threshold(distances, floor, math.inf))


def predictor_gradients(metric: Metric, weights: Tensor, alpha: Tensor, max_rank: int | None) -> Gradients:
    """At x_i the gradient is proportional to M sum_j weights_ij alpha_j (x_j - x_i)."""
    n = len(alpha)
    operator = weights * alpha  # (n, n)
    operator.diagonal().sub_(operator.sum(dim=1))
    coordinates, basis = metric.coordinates, metric.basis
    rank = n if max_rank is None else min(n, max_rank)
    if coordinates.shape[1] > rank:  # only while M = I
        subspace = _leading_subspace(operator, coordinates[:n], rank)  # (d, rank)
        coordinates, basis = coordinates @ subspace, _compose(basis, subspace)
    values = operator @ coordinates[:n]  # (n, r)
    return Gradients(values if metric.scales is None else values * metric.scales.square(), coordinates, basis)


def _leading_subspace(operator: Tensor, states: Tensor, rank: int) -> Tensor:
    """The top right singular subspace of operator @ states, by a randomised sketch that never forms it."""
    # Drawn on the CPU from a generator of its own: the same on every device, whatever the global seed.
    generator = torch.Generator("cpu").manual_seed(0)
    sketch = torch.randn(len(states), rank, generator=generator, dtype=states.dtype, device="cpu")

    def span(left: Tensor) -> Tensor:
        return torch.linalg.qr(states.T @ (operator.T @ left)).Q  # (n, rank) -> (d, rank)

    return span(operator @ (states @ span(sketch.to(states.device))))


def _compose(basis: Tensor | None, rotation: Tensor) -> Tensor:
    return rotation if basis is None else basis @ rotation
