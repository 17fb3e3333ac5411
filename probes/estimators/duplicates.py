"""Finding the rows whose states are identical."""

from hashlib import sha1

import numpy as np

from .inputs import row_blocks

GLANCED_FEATURES = 16
Distinct = tuple[np.ndarray, np.ndarray, np.ndarray]


def distinct_rows(states: np.ndarray) -> Distinct:
    """The first row of each distinct state, each row's place among those, and how many rows each stands for."""
    # Hashing every row would take as long as a fit on a GPU, and a few features tell most rows apart.
    glance = np.ascontiguousarray(states[:, :: 1 + states.shape[1] // GLANCED_FEATURES])
    _, first_of_look, look = np.unique(
        glance.view(f"V{glance.itemsize * glance.shape[1]}")[:, 0], return_index=True, return_inverse=True
    )
    first = first_of_look[look]
    repeats = np.flatnonzero(first != np.arange(len(states)))
    seen: dict[bytes, int] = {}
    for block in row_blocks(len(repeats), 256):
        rows = repeats[block]
        # Only the rows that the glance took for repeats in error are hashed.
        for row in rows[(states[rows] != states[first[rows]]).any(axis=1)].tolist():
            first[row] = seen.setdefault(sha1(states[row].tobytes(), usedforsecurity=False).digest(), row)
    return np.unique(first, return_inverse=True, return_counts=True)
