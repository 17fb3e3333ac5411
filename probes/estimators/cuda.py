"""RFM's passes over its large matrices on a CUDA device, by Triton: one read of each, and no wait for the device."""

import torch
from torch import Tensor
from triton import cdiv

from . import cuda_programs as programs
from .kernel import CANCELLED, LEAST_EXPONENT
from .passes import Passes

_ROW_PART = 512
_BLOCK = 2048
_TILE = 128


class TritonPasses(Passes):
    def distances(self, points: Tensor, m: int, out: Tensor) -> Tensor:
        a = points.contiguous()
        b = a[:m]
        torch.mm(a, b.T, out=out)
        norms = a.square().sum(dim=1), b.square().sum(dim=1)
        with torch.cuda.device_of(out):  # Triton launches on the current device, wherever the tensors are
            programs.finish_distances[len(a), cdiv(len(b), _ROW_PART)](
                out, a, b, *norms, len(b), a.shape[1], CANCELLED, _ROW_PART, num_warps=1
            )
        return out

    def kernel_and_weights(
        self, distances: Tensor, bandwidth: float, floor: float, kernel: Tensor, weights: Tensor
    ) -> None:
        with torch.cuda.device_of(kernel):
            programs.kernel_and_weights[(cdiv(kernel.numel(), _BLOCK),)](
                distances,
                kernel,
                weights,
                kernel.numel(),
                weights.numel(),
                -1 / bandwidth,
                floor,
                LEAST_EXPONENT,
                _BLOCK,
            )

    def products(self, kernels: Tensor, vectors: Tensor, wanted: Tensor) -> Tensor:
        n_kernels, n_columns, n = vectors.shape
        tiles = cdiv(n, _TILE)
        parts = vectors.new_empty(n_kernels, n_columns, tiles, n)
        with torch.cuda.device_of(kernels):
            programs.symmetric_products[tiles, tiles, n_kernels * n_columns](
                kernels, vectors.contiguous(), wanted, parts, kernels.stride(0), n, n_columns, _TILE, num_warps=8
            )
        return parts.sum(dim=2)
