"""The eight-bit format of an activation."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnx_opt.rewriter.ir.dtypes import Array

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


@dataclass(frozen=True, eq=False)
class Activation:
    """How a tensor between convolutions is stored: each channel divided by its own scale, then all on one grid."""

    affine: Affine
    channel_scales: Array | None = None
    loss: float = 0.0
    """The estimated error that this adds to the model's output."""
    relative_noise: float = 0.0
    """The power of its error, over its variance."""
