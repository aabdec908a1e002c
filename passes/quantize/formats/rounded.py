"""A weight after rounding."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnx_opt.passes.quantize.formats.grids import Grid
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array


@dataclass(frozen=True, eq=False)
class Rounded:
    """As [groups, inputs, outputs], in the types that are stored."""

    grid: type[Grid]
    codes: Array
    scale: Array
    zero_point: Array | None
    mean_error: Array
    """What each output loses on average, which its bias makes up for."""

    def sample(self, columns: slice = slice(None)) -> Array:
        """Some outputs' weights as real numbers."""
        levels = self.codes[..., columns].astype(FLOAT32)
        scale = (self.scale if self.grid.has_one_scale else self.scale[..., columns]).astype(FLOAT32)
        if self.zero_point is not None:
            levels -= self.zero_point[..., columns].astype(FLOAT32).repeat(self.grid.block, 1)
        return np.asarray(levels * (scale.repeat(self.grid.block, 1) if self.grid.block else scale))
