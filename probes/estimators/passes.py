"""The three passes over a matrix of rows by rows, in which RFM spends most of its time."""

import functools
import logging

import torch
from torch import Tensor

from ...errors import is_out_of_memory
from .blocks import cached_rows
from .kernel import gradient_weights, laplace_kernel, pairwise_distances

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-3


class Passes:
    """In plain torch, for any device. `cpu.py` and `cuda.py` have faster ones."""

    def distances(self, points: Tensor, m: int, out: Tensor) -> Tensor:
        """From each of the points to the first `m`."""
        return pairwise_distances(points, points[:m], out)

    def kernel_and_weights(
        self, distances: Tensor, bandwidth: float, floor: float, kernel: Tensor, weights: Tensor
    ) -> None:
        """Fill `kernel` (rows, m), which may be `distances` itself, and the gradient `weights` (m, m) of its top."""
        m, size = len(weights), cached_rows(weights)
        for some, values, divided in zip(*(part[:m].split(size) for part in (distances, kernel, weights)), strict=True):
            divided.copy_(some)
            gradient_weights(laplace_kernel(some, bandwidth, out=values), divided, floor)
        laplace_kernel(distances[m:], bandwidth, out=kernel[m:])

    def products(self, kernels: Tensor, vectors: Tensor, wanted: Tensor) -> Tensor:
        """Symmetric kernels (kernel, n, n) times their vectors (kernel, column, n).

        Where `wanted` (kernel, column, 1) is false, the result may be anything.
        """
        return vectors @ kernels


@functools.cache
def passes_for(device: torch.device) -> Passes:
    """numba's on a CPU. Triton's if they work on this GPU and match the plain ones there."""
    if device.type == "cpu":
        from .cpu import NumbaPasses  # numba takes half a second to import

        return NumbaPasses()
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return Passes()
    try:
        from .cuda import TritonPasses  # Triton comes only with torch's CUDA builds for Linux

        check_passes(TritonPasses(), device)
    except Exception as error:  # Triton, its compilers and the driver each have errors of their own
        if is_out_of_memory(error):
            raise
        cause = str(error).strip().partition("\n")[0]
        logger.warning("RFM will be slower on this GPU, because Triton failed: %s: %s", type(error).__name__, cause)
        return Passes()
    return TritonPasses()


def check_passes(passes: Passes, device: torch.device, m: int = 592, extra: int = 20, width: int = 70) -> None:
    """Raise AssertionError unless they match the plain ones, with ragged tiles, duplicates and near-duplicates."""
    generator = torch.Generator("cpu").manual_seed(0)
    points, vectors = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)
        for shape in [(m + 2 * extra, width), (2, 2, m)]
    )
    points[-extra:] = points[:extra]
    points[m - extra : m] = points[:extra] + 1e-3 * points[m - extra : m]
    wanted = torch.ones(2, 2, 1, dtype=torch.bool, device=device)

    def results(passes: Passes) -> list[Tensor]:
        kernels, weights = points.new_full((2, len(points), m), torch.nan), points.new_full((2, m, m), torch.nan)
        distances = passes.distances(points, m, kernels[1]).clone()
        for slot, bandwidth in enumerate([3.0, 100.0]):
            passes.kernel_and_weights(kernels[1], bandwidth, 1e-4, kernels[slot], weights[slot])
        return [distances, kernels, weights, passes.products(kernels[:, :m], vectors.abs(), wanted)]

    for own, plain in zip(results(passes), results(Passes()), strict=True):
        if not torch.allclose(own, plain, rtol=_TOLERANCE, atol=0):
            raise AssertionError("its results differ from torch's")
