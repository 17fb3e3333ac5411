"""Bringing states to where float32 distances are accurate."""

from dataclasses import dataclass

import numpy as np

MEDIAN_ROWS = 512
# Standardising stops at this share of the typical deviation, or it would inflate rounding noise.
DEVIATION_FLOOR = 0.1


@dataclass(frozen=True)
class Scaling:
    origin: np.ndarray  # (features,)
    gain: np.ndarray  # (features,)

    @classmethod
    def fit(cls, states: np.ndarray, standardize: bool) -> "Scaling":
        # The median, since a few rows with a huge coordinate would pull the mean away from all the others.
        origin = np.median(states[:: 1 + len(states) // MEDIAN_ROWS], axis=0)
        gain = np.ones_like(origin)
        if standardize:
            deviation = (states - origin).std(axis=0, dtype=np.float64)
            varies = deviation > 0
            gain[~varies] = 0
            if varies.any():
                gain[varies] = 1 / deviation[varies].clip(min=DEVIATION_FLOOR * np.median(deviation[varies]))
        return cls(origin, gain)

    def apply(self, states: np.ndarray) -> np.ndarray:
        """Rounds to float32 last, so that a large offset costs float64 states no precision."""
        return ((states - self.origin) * self.gain).astype(np.float32, copy=False)
