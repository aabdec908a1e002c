"""Resize. Where its sizes are symbolic, small kernels compute the tables that the definition computes on the host."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Sym
from onnx_opt.rewriter.ir.dtypes import FLOAT32, FLOAT64, INT32, DType
from onnx_opt.rewriter.ops.nn import resize as definition
from onnx_opt.rewriter.ops.nn.resize_tables import CROP, OPSET_10_ROUNDING, Sampling
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.rewriter.ops.shape_rules import normal_axes
from onnx_opt.runtime.cuda.ir.expressions import Scalar
from onnx_opt.runtime.cuda.ir.program import SizeArray
from onnx_opt.runtime.cuda.ir.sizes import is_real
from onnx_opt.runtime.cuda.lowering import operations
from onnx_opt.runtime.cuda.lowering.arrays import Traced
from onnx_opt.runtime.cuda.lowering.host import elements_of, pinned
from onnx_opt.runtime.cuda.lowering.namespace import Tracer
from onnx_opt.runtime.cuda.lowering.registry import lowering
from onnx_opt.runtime.cuda.lowering.sizes import shown

_TAPS = {"linear": 2, "cubic": 4}


@dataclass(frozen=True)
class _Axis:
    """Its scale is the quotient of two numbers, which need not be its lengths."""

    axis: int
    old: Dim
    new: Dim
    numerator: float | Sym
    denominator: float | Sym


@lowering("Resize", "Upsample")
def resize(xp: Tracer, x: Value, *operands: Value, opset: int = 10, **attributes: Any) -> Value:
    x = xp.traced(x)
    if opset < 11:
        operands = (None, operands[0] if operands else np.array(attributes.pop("scales"), FLOAT32))
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": OPSET_10_ROUNDING}
    roi, scales, sizes = (None if each is None or not each.size else each for each in (*operands, None, None, None)[:3])
    sampling = Sampling(**{k: v for k, v in attributes.items() if k not in ("axes", "keep_aspect_ratio_policy")})
    named = normal_axes(attributes.get("axes", range(x.ndim)), x.ndim)
    axes = _changed_axes(xp, x, named, scales, sizes)
    is_symbolic = any(isinstance(size, Sym) for axis in axes for size in vars(axis).values())
    keeps_ratio = sizes is not None and attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    if is_symbolic and not keeps_ratio and _has_device_tables(sampling, x.dtype) and 0 not in x.dims:
        if any(axis.new == 0 for axis in axes):
            lengths = {axis.axis: axis.new for axis in axes}
            return xp.zeros([lengths.get(axis, size) for axis, size in enumerate(x.dims)], x.dtype)
        y = x if sampling.mode == "nearest" else x.astype(FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
        for axis in sorted(axes, key=lambda each: -each.axis):
            y = _resampled(xp, y, axis, sampling)
        return y.astype(x.dtype)
    # The definition's tables need the lengths of the axes that change. It passes over the others.
    fixed = named if keeps_ratio or sampling.coordinate_transformation_mode == CROP else [each.axis for each in axes]
    shape = tuple(xp.env.pin(size) if axis in fixed else size for axis, size in enumerate(x.dims))
    x = Traced(xp, operations.relabelled(xp.builder, x.expr, shape))
    picked = [named.index(axis) for axis in fixed]
    scales, sizes = (None if each is None else pinned(xp.env, _picked(each, picked)) for each in (scales, sizes))
    if not fixed:
        return x
    return definition.resize(xp, x, pinned(xp.env, roi), scales, sizes, opset=11, **(attributes | {"axes": fixed}))


def _picked(values: Value, positions: list[int]) -> Value:
    return SizeArray(values.elements[positions], values.dtype) if isinstance(values, SizeArray) else values[positions]


def _has_device_tables(sampling: Sampling, dtype: DType) -> bool:
    is_plain = not sampling.antialias and sampling.coordinate_transformation_mode != CROP
    return is_plain and (sampling.mode == "nearest" or dtypes.is_float(dtype))


def _changed_axes(xp: Tracer, x: Traced, named: tuple[int, ...], scales: Value, sizes: Value) -> list[_Axis]:
    if (scales is None) == (sizes is None):
        raise ValueError("exactly one of scales and sizes must be given")
    given = elements_of(scales if sizes is None else sizes)
    values = list(shown(xp.env, given))
    if len(set(named)) < len(named):
        raise ValueError("an axis is named twice")
    if sizes is None and (len(given) != len(named) or not all(0 < value < math.inf for value in values)):
        raise ValueError(f"expected {len(named)} positive scales, not {values}")
    if len(given) != len(named) or min(values) < 0:
        raise ValueError(f"expected {len(named)} sizes that are not negative, not {values}")
    found = []
    for axis, number in zip(named, given, strict=True):
        old = x.dims[axis]
        if sizes is not None and number != old:
            new = xp.env.extent(number)
            found.append(_Axis(axis, old, new, new, old))
        elif sizes is None and number != 1:
            found.append(_scaled_axis(xp, axis, old, number))
    return found


def _scaled_axis(xp: Tracer, axis: int, old: Dim, scale: float | Sym) -> _Axis:
    if isinstance(scale, Sym):
        new = xp.env.simplified(dims.computed("scaled", _scaled, (old, scale))) if is_real(scale) else old * scale
        return _Axis(axis, old, xp.env.extent(new), scale, 1)
    ratio = Fraction(scale)
    new = xp.env.extent(old * ratio.numerator // ratio.denominator)
    return _Axis(axis, old, new, float(ratio.numerator), float(ratio.denominator))


def _scaled(length: int, scale: float) -> int:
    return math.floor(length * Fraction(scale))


def _resampled(xp: Tracer, x: Traced, axis: _Axis, sampling: Sampling) -> Traced:
    if sampling.mode == "nearest":
        cells = _nearest(xp, _positions(xp, axis, sampling, FLOAT64), axis, sampling)
        return xp.take(x, xp.in_memory(cells.astype(INT32)), axis.axis, mode="clip")
    positions = _positions(xp, axis, sampling, x.dtype)
    taps = _TAPS[sampling.mode]

    def cells_at(offsets: Value) -> Value:
        return xp.floor(positions) + offsets

    def weights_at(offsets: Value) -> Value:
        cells = cells_at(offsets)
        weights = _weights(xp, abs(cells - positions), sampling)
        return xp.where((cells >= 0) & (cells < axis.old), weights, 0) if sampling.exclude_outside else weights

    offsets = xp.arange(1 - taps // 2, 1 + taps // 2, dtype=x.dtype)[:, None]
    weights = weights_at(offsets)
    if sampling.exclude_outside:
        totals = sum(map(weights_at, range(1 - taps // 2, 1 + taps // 2)))
        weights = weights / xp.where(totals == 0, 1, totals)
    weights = xp.in_memory(weights).reshape(taps, axis.new, *[1] * (x.ndim - 1 - axis.axis))
    cells = xp.take(x, xp.in_memory(cells_at(offsets).astype(INT32)), axis.axis, mode="clip")
    result: Traced = xp.sum(cells * _small(weights), axis=axis.axis)
    return result


def _small(weights: Traced) -> Traced:
    """They are computed from sizes, but lie near 1, so what they weigh can still be stored in 16 bits."""
    weights.expr.may_overflow_fp16 = False
    return weights


def _positions(xp: Tracer, axis: _Axis, sampling: Sampling, dtype: DType) -> Value:
    """Where the output's cells lie in the input, in the arithmetic that the definition uses for this type."""

    def number(value: float | Sym) -> Traced:
        return Traced(xp, Scalar(value, dtype))

    mode = sampling.coordinate_transformation_mode
    cells = xp.arange(axis.new, dtype=dtype)
    old, new, numerator, denominator = map(number, (axis.old, axis.new, axis.numerator, axis.denominator))
    if mode == "align_corners":
        return cells * (old - 1) / xp.maximum(new - 1, 1)
    scale = numerator / denominator
    before = 0 if mode == "asymmetric" else 0.5
    after = 0 if mode in ("asymmetric", "tf_half_pixel_for_nn") else -0.5
    if dtype == FLOAT64 and mode == "half_pixel_symmetric":
        return (cells + (0.5 - new / 2)) * denominator / numerator + (old - 1) / 2
    positions = (cells + before) * denominator / numerator if dtype == FLOAT64 else (cells + before) / scale
    if mode == "half_pixel_symmetric":
        positions = positions + old / 2 * (1 - new / (scale * old))
    return xp.where(new > 1, positions + after, 0) if mode == "pytorch_half_pixel" else positions + after


def _nearest(xp: Tracer, positions: Value, axis: _Axis, sampling: Sampling) -> Value:
    if sampling.nearest_mode == OPSET_10_ROUNDING:
        shrinks = Traced(xp, Scalar(axis.numerator, FLOAT64)) < Traced(xp, Scalar(axis.denominator, FLOAT64))
        return xp.where(shrinks, xp.ceil(positions), xp.floor(positions))
    shifted = positions + {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(sampling.nearest_mode, 0)
    return xp.ceil(shifted) if sampling.nearest_mode in ("ceil", "round_prefer_floor") else xp.floor(shifted)


def _weights(xp: Tracer, distances: Value, sampling: Sampling) -> Value:
    if sampling.mode == "linear":
        return 1 - distances
    a = sampling.cubic_coeff_a
    near = (a + 2) * distances * distances - distances - 1
    return (distances - 1) * xp.where(distances <= 1, near, a * (distances - 2) * (distances - 2))
