"""The values that a quantized weight can take. Weights are [groups, inputs, outputs] throughout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import ml_dtypes
import numpy as np

from onnx_opt.passes.quantize.formats.affine import SMALLEST_SCALE
from onnx_opt.rewriter.ir.dtypes import FLOAT16, FLOAT32, INT8, Array, DType

FP8, UINT4 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.uint4)
FP8_MAX = 448.0
BLOCK = 32
# x86 CPUs without VNNI add two neighbouring products of a uint8 and an int8 in 16 bits, and saturate.
# No pair of weights whose sum stays within this limit can reach that: 255 * 128 < 2**15.
PAIR_LIMIT = 128
_BLOCK_SHRINKS = (1.0, 0.95, 0.9)


@dataclass(frozen=True)
class Grid:
    """Rounds to levels, which are held as floats: a weight is its level times its step."""

    scale: Array
    """[groups, blocks or 1, outputs or 1]"""
    name: ClassVar[str]
    dtype: ClassVar[DType]

    def steps(self) -> Array:
        """The steps, in a shape that broadcasts to the weight's."""
        return self.scale

    def round(self, scaled: Array) -> Array:
        """The nearest levels to a whole weight that was divided by its steps."""
        raise NotImplementedError

    def round_row(self, row: int, values: Array, levels: Array) -> Array:
        """Set one row of `levels`, whose other rows are set or zero, and return the weights that it stands for."""
        levels[:, row] = self.round(values / self.scale[:, 0])
        return np.asarray(levels[:, row] * self.scale[:, 0])

    def codes(self, levels: Array) -> Array:
        """Levels as they are stored."""
        return levels.astype(self.dtype)


class Int8Grid(Grid):
    """Symmetric, with a scale for each output."""

    name, dtype = "int8", INT8

    @classmethod
    def fit(cls, weight: Array, least_scale: Array | float = 0.0) -> Int8Grid:
        scale = np.maximum(cls.peaks(weight) / 127, np.maximum(least_scale, SMALLEST_SCALE))
        return cls(scale.astype(FLOAT32)[:, None])

    @staticmethod
    def peaks(weight: Array) -> Array:
        """What must fit in 127 steps, for each output."""
        return np.asarray(np.maximum(weight.max(1), -weight.min(1)))

    def round(self, scaled: Array) -> Array:
        return np.asarray(np.maximum(np.minimum(np.rint(scaled), 127), -127))


class PairedInt8Grid(Int8Grid):
    """As Int8Grid, but inputs 2i and 2i + 1 never sum past PAIR_LIMIT. That costs half a bit, not a whole one."""

    @staticmethod
    def peaks(weight: Array) -> Array:
        single, paired = Int8Grid.peaks(weight), weight.shape[1] // 2 * 2
        if not paired:
            return single
        return np.asarray(np.maximum(single, Int8Grid.peaks(weight[:, :paired:2] + weight[:, 1:paired:2])))

    def round_row(self, row: int, values: Array, levels: Array) -> Array:
        level = self.round(values / self.scale[:, 0])
        if row ^ 1 < levels.shape[1]:
            partner = levels[:, row ^ 1]
            level = np.maximum(np.minimum(level, PAIR_LIMIT - partner), -PAIR_LIMIT - partner)
        levels[:, row] = level
        return np.asarray(level * self.scale[:, 0])


class Fp8Grid(Grid):
    """E4M3 with one scale; its exponent does what a scale for each output would."""

    name, dtype = "fp8", FP8

    @classmethod
    def fit(cls, peak: float) -> Fp8Grid:
        return cls(np.full((1, 1, 1), max(peak / FP8_MAX, SMALLEST_SCALE), FLOAT32))

    def round(self, scaled: Array) -> Array:
        return np.asarray(scaled.clip(-FP8_MAX, FP8_MAX).astype(FP8).astype(FLOAT32))


@dataclass(frozen=True)
class Int4Grid(Grid):
    """Sixteen levels, with a scale and a zero point for each BLOCK inputs of each output."""

    zero_point: Array
    name, dtype = "int4", UINT4

    @classmethod
    def fit(cls, weight: Array, importance: Array, scale_type: DType) -> Int4Grid:
        """Each block takes the range with the least squared error, weighted by the `importance` of its inputs."""
        blocks = weight.reshape(len(weight), -1, BLOCK, weight.shape[2])
        weights = importance.astype(FLOAT32).reshape(len(weight), -1, 1, BLOCK)
        low, high = np.minimum(blocks.min(2), 0), np.maximum(blocks.max(2), 0)
        smallest = float(np.finfo(FLOAT16).smallest_subnormal) if scale_type == FLOAT16 else SMALLEST_SCALE
        candidates = []
        for shrink in _BLOCK_SHRINKS:
            scale = np.maximum((high - low) * (shrink / 15), smallest).astype(scale_type).astype(FLOAT32)
            zero_point = np.rint(7.5 - (low + high) / (2 * scale)).clip(0, 15)
            scaled = blocks / scale[:, :, None]
            scaled -= np.rint(scaled).clip(-zero_point[:, :, None], 15 - zero_point[:, :, None])
            candidates.append((scale, zero_point, (weights @ np.square(scaled, out=scaled))[:, :, 0] * scale**2))
        scales, zero_points, errors = map(np.stack, zip(*candidates, strict=True))
        best = errors.argmin(0)[None]
        return cls(np.take_along_axis(scales, best, 0)[0], np.take_along_axis(zero_points, best, 0)[0])

    def steps(self) -> Array:
        return self.scale.repeat(BLOCK, 1)

    def round(self, scaled: Array) -> Array:
        zero_point = self.zero_point.repeat(BLOCK, 1)
        return np.asarray(np.rint(scaled).clip(-zero_point, 15 - zero_point))

    def round_row(self, row: int, values: Array, levels: Array) -> Array:
        scale, zero_point = self.scale[:, row // BLOCK], self.zero_point[:, row // BLOCK]
        levels[:, row] = np.maximum(np.minimum(np.rint(values / scale), 15 - zero_point), -zero_point)
        return np.asarray(levels[:, row] * scale)

    def codes(self, levels: Array) -> Array:
        codes: Array = (levels + self.zero_point.repeat(BLOCK, 1)).astype(np.uint8).view(UINT4)
        return codes
