"""Where a probe is computed, and at what precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from ...errors import LakectlError

Device = str | torch.device | None


def resolve_device(device: Device) -> torch.device:
    """None means CUDA when there is one, else the CPU; torch's default device plays no part."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise LakectlError(
            f"Cannot compute on device {device!r}: {error}. Use 'cpu', or None for the best available."
        ) from error


def to_tensor(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Share the array's memory where torch can: it takes neither read-only nor reversed arrays."""
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Suspend the caller's TF32 and autocast settings, whose short mantissas ruin distances."""
    # From torch 2.9 each backend has its own switch, and the global one is unreadable once they disagree.
    switches = [getattr(backend, "matmul", None) for backend in (torch.backends.cuda, torch.backends.mkldnn)]
    saved = [(s, s.fp32_precision) for s in switches if s is not None and hasattr(s, "fp32_precision")]
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:
        precision = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_float32_matmul_precision(precision)
        for switch, value in saved:
            switch.fp32_precision = value
