"""Running a kernel on as many threads as torch uses."""

import threading
from typing import Any

import numba
import torch

# Division by zero gives infinity, as in torch, where numba would test for it.
serial = numba.njit(error_model="numpy")
parallel = numba.njit(error_model="numpy", parallel=True, nogil=True, cache=True)

# Without OpenMP, as on macOS, numba aborts the process if two threads launch at once.
_launching = threading.Lock()


def launch(kernel: Any, *arguments: Any) -> None:
    """Call `kernel(n_threads, *arguments)`."""
    wanted = torch.get_num_threads()
    n_threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
    if numba.get_num_threads() != n_threads:
        numba.set_num_threads(n_threads)
    if torch.get_num_threads() != wanted:  # numba shares torch's OpenMP threads, and sets their number as it starts
        torch.set_num_threads(wanted)
    with _launching:
        kernel(n_threads, *arguments)
