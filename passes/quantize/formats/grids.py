"""The values that a quantized weight can take. Weights are [groups, inputs, outputs] throughout, on either device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Self

import ml_dtypes
import numpy as np

from onnx_opt.passes.quantize.formats.affine import SMALLEST_SCALE
from onnx_opt.rewriter.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, Array, DType
from onnx_opt.rewriter.ops.registry import XP

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
INT4 = np.dtype(ml_dtypes.int4)
UINT4 = np.dtype(ml_dtypes.uint4)
FP8_MAX = 448.0
_FP8_MANTISSA_BITS = 3
_FP8_SMALLEST_NORMAL = 2.0**-6
# x86 CPUs without VNNI add two neighbouring products of a uint8 and an int8 in 16 bits, and saturate.
# No pair of weights whose sum stays within this limit can reach that: 255 * 128 < 2**15.
PAIR_LIMIT = 128
_BLOCK_SHRINKS = (1.0, 0.95, 0.9, 0.85)


@dataclass(frozen=True)
class Demands:
    """What a grid must respect, beyond the outputs that it is fitted to."""

    peak: float = 0.0
    """The largest magnitude in the whole weight."""
    least_scale: Array | None = None
    """[groups, outputs]"""
    importance: Array | None = None
    """[groups, inputs]: how much each input's rounding errors matter."""
    scale_type: DType = FLOAT32
    """What the scales of blocks are stored as."""


@dataclass(frozen=True)
class Grid:
    """Rounds to levels, which are held as floats: a weight is its level times its step."""

    scale: Array
    """[groups, blocks or 1, outputs or 1]"""
    zero_point: Array | None = None
    name: ClassVar[str]
    dtype: ClassVar[DType]
    bits: ClassVar[float] = 8
    """For each weight, with its share of a block's scale and zero point."""
    block: ClassVar[int] = 0
    """How many inputs share a scale; 0 for all."""
    has_one_scale: ClassVar[bool] = False

    @classmethod
    def fit(cls, weight: Array, demands: Demands, xp: XP) -> Self:
        raise NotImplementedError

    def steps(self) -> Array:
        """The steps, in a shape that broadcasts to the weight's."""
        return self.scale.repeat(self.block, 1) if self.block else self.scale

    def round(self, scaled: Array) -> Array:
        """The nearest levels to a whole weight that was divided by its steps."""
        raise NotImplementedError

    def round_row(self, row: int, values: Array, levels: Array) -> Array:
        """Set one row of `levels`, whose other rows are set or zero, and return the weights that it stands for."""
        levels[:, row] = self.round(values / self.scale[:, 0])
        weights: Array = levels[:, row] * self.scale[:, 0]
        return weights

    def codes(self, levels: Array) -> Array:
        """Levels as the numbers that are stored, still in float32."""
        return levels if self.zero_point is None else levels + self.zero_point.repeat(self.block, 1)


class Int8Grid(Grid):
    """Symmetric, with a scale for each output."""

    name = "int8"
    dtype = INT8

    @classmethod
    def fit(cls, weight: Array, demands: Demands, xp: XP) -> Self:
        scale = np.maximum(cls.peaks(weight) / 127, SMALLEST_SCALE)
        if demands.least_scale is not None:
            scale = np.maximum(scale, demands.least_scale)
        return cls(scale.astype(FLOAT32)[:, None])

    @staticmethod
    def peaks(weight: Array) -> Array:
        """What must fit in 127 steps, for each output."""
        peaks: Array = np.maximum(weight.max(1), -weight.min(1))
        return peaks

    def round(self, scaled: Array) -> Array:
        return _between(np.rint(scaled), -127, 127)


class PairedInt8Grid(Int8Grid):
    """As Int8Grid, but inputs 2i and 2i + 1 never sum past PAIR_LIMIT. That costs half a bit, not a whole one."""

    @staticmethod
    def peaks(weight: Array) -> Array:
        peaks = Int8Grid.peaks(weight)
        if paired := weight.shape[1] // 2 * 2:
            peaks = np.maximum(peaks, Int8Grid.peaks(weight[:, :paired:2] + weight[:, 1:paired:2]))
        return peaks

    def round_row(self, row: int, values: Array, levels: Array) -> Array:
        level = self.round(values / self.scale[:, 0])
        if row ^ 1 < levels.shape[1]:
            partner = levels[:, row ^ 1]
            level = _between(level, -PAIR_LIMIT - partner, PAIR_LIMIT - partner)
        levels[:, row] = level
        weights: Array = level * self.scale[:, 0]
        return weights


class Fp8Grid(Grid):
    """E4M3 with one scale; its exponent does what a scale for each output would."""

    name = "fp8"
    dtype = FP8
    has_one_scale = True

    @classmethod
    def fit(cls, weight: Array, demands: Demands, xp: XP) -> Self:
        return cls(xp.full_like(weight[:1, :1, :1], max(demands.peak / FP8_MAX, SMALLEST_SCALE)))

    def round(self, scaled: Array) -> Array:
        """In arithmetic, because CuPy has no such type."""
        scaled = _between(scaled, -FP8_MAX, FP8_MAX)
        exponent = np.floor(np.log2(np.maximum(np.abs(scaled), _FP8_SMALLEST_NORMAL)))
        step = np.exp2(exponent - _FP8_MANTISSA_BITS)
        levels: Array = np.rint(scaled / step) * step
        return levels


class Int4Grid(Grid):
    """Sixteen levels, with a scale and a zero point for each block of inputs of each output."""

    name = "int4"
    dtype = UINT4
    block = 32
    bits = 4 + (16 + 4) / block

    @classmethod
    def fit(cls, weight: Array, demands: Demands, xp: XP) -> Self:
        """Each block takes the range with the least squared error, weighted by the importance of its inputs."""
        blocks = weight.reshape(len(weight), -1, cls.block, weight.shape[2])
        importance = xp.ones_like(weight[..., 0]) if demands.importance is None else demands.importance
        importance = importance.reshape(len(weight), -1, 1, cls.block)
        low, high = np.minimum(blocks.min(2), 0), np.maximum(blocks.max(2), 0)
        best: list[Array] = []
        for shrink in _BLOCK_SHRINKS:
            scale = _storable(cls._covering(low, high) * shrink, demands.scale_type)
            zero_point = cls._zero_point(low, high, scale, xp)
            scaled = blocks / scale[:, :, None]
            scaled -= _between(np.rint(scaled), -zero_point[:, :, None], 15 - zero_point[:, :, None])
            found = [(importance @ np.square(scaled, out=scaled))[:, :, 0] * scale**2, scale, zero_point]
            best = [xp.where(found[0] < best[0], *pair) for pair in zip(found, best, strict=True)] if best else found
        return cls._of(*best[1:])

    @classmethod
    def _of(cls, scale: Array, zero_point: Array) -> Self:
        return cls(scale, zero_point)

    @staticmethod
    def _covering(low: Array, high: Array) -> Array:
        scale: Array = (high - low) / 15
        return scale

    @staticmethod
    def _zero_point(low: Array, high: Array, scale: Array, xp: XP) -> Array:
        return _between(np.rint(7.5 - (low + high) / (2 * scale)), 0, 15)

    def round(self, scaled: Array) -> Array:
        below = 8 if self.zero_point is None else self.zero_point.repeat(self.block, 1)
        return _between(np.rint(scaled), -below, 15 - below)

    def round_row(self, row: int, values: Array, levels: Array) -> Array:
        scale = self.scale[:, row // self.block]
        below = 8 if self.zero_point is None else self.zero_point[:, row // self.block]
        levels[:, row] = _between(np.rint(values / scale), -below, 15 - below)
        weights: Array = levels[:, row] * scale
        return weights


class SignedInt4Grid(Int4Grid):
    """The levels -8 to 7 with a positive scale and no zero point, in the smaller of TensorRT's two block sizes."""

    dtype = INT4
    block = 64
    bits = 4 + 16 / block

    @classmethod
    def _of(cls, scale: Array, zero_point: Array) -> Self:
        return cls(scale)

    @staticmethod
    def _covering(low: Array, high: Array) -> Array:
        scale: Array = np.maximum(high / 7, low / -8)
        return scale

    @staticmethod
    def _zero_point(low: Array, high: Array, scale: Array, xp: XP) -> Array:
        middle: Array = xp.full_like(scale, 8)
        return middle


def _between(values: Array, low: Array | float, high: Array | float) -> Array:
    """Faster than `clip` on short rows."""
    clipped: Array = np.maximum(np.minimum(values, high), low)
    return clipped


def _storable(scale: Array, dtype: DType) -> Array:
    """Positive scales that `dtype` holds exactly."""
    smallest = float(np.finfo(FLOAT16).smallest_subnormal) if dtype == FLOAT16 else SMALLEST_SCALE
    scale = np.maximum(scale, smallest)
    if dtype == BFLOAT16:  # the upper half of a float32
        bits: Array = (scale.view(np.uint32) + 0x8000) >> 16 << 16
        return bits.view(FLOAT32)
    return scale.astype(dtype).astype(FLOAT32)
