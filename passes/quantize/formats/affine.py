"""The eight-bit format of an activation."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

SMALLEST_SCALE = 1e-12


@dataclass(frozen=True)
class Affine:
    """real = scale * (integer - zero_point)"""

    scale: np.float32
    zero_point: np.generic

    @staticmethod
    def covering(low: float, high: float, *, symmetric: bool) -> Affine:
        """int8 around zero, or uint8 with a zero point. A tensor that was always zero gets the range of 1."""
        low, high = min(low, 0), max(high, 0) if high or low else 1
        if symmetric:
            return Affine(np.float32(max(-low / 127, high / 127, SMALLEST_SCALE)), np.int8(0))
        scale = max((high - low) / 255, SMALLEST_SCALE)
        return Affine(np.float32(scale), np.uint8(round(-low / scale)))
