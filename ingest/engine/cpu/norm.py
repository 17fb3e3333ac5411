"""An RMS norm in one pass over its rows. On a CPU, torch's takes six."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import nn

from ....runtime import vectors as v
from ....runtime.threads import launch, parallel
from ....runtime.vectors import LANES, as_array


class Norm(nn.Module):
    def __init__(self, weight: torch.Tensor, epsilon: float, less_one: bool) -> None:
        """The scale is `weight`, or with `less_one` is one more than that."""
        super().__init__()
        self.weight, self.eps = weight, epsilon
        self._scale = (weight.detach().float() + less_one).numpy()

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        rows = hidden.contiguous().view(hidden.shape[:-1].numel(), len(self._scale))
        normed = torch.empty_like(rows)
        launch(_rms_norm, as_array(normed), as_array(rows), self._scale, self.eps)
        return normed.view(hidden.shape)


@parallel
def _rms_norm(_: int, normed: Any, rows: Any, scale: Any, epsilon: float) -> None:
    width = rows.shape[1]
    for number in prange(len(rows)):
        row, squares = np.int64(number), v.fill(0)
        for at in range(0, width, LANES):
            some = v.load(rows, (row, at), width - at)
            squares = v.fma(some, some, squares)
        factor = 1 / np.sqrt(v.total(squares) / width + epsilon)
        for at in range(0, width, LANES):
            some = v.multiply(v.load(rows, (row, at), width - at), factor)
            v.store(normed, (row, at), width - at, v.multiply(some, v.load(scale, (at,), width - at)))
