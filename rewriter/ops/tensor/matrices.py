"""OneHot, EyeLike, Det, ReverseSequence and BitCast."""

from __future__ import annotations

import numpy as np

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import like_first, normal_axis, retyped
from onnx_opt.rewriter.ops.tensor.indices import below


def _one_hot_shape(indices: Info, depth: Info, values: Info, *, axis: int = -1) -> Info:
    size = dims.unknown() if depth.value is None else depth.elements[0]
    axis = normal_axis(axis, indices.rank + 1)
    return values.reshaped([*indices.dims[:axis], int(size) if isinstance(size, float) else size, *indices.dims[axis:]])


def _counts_from_the_back(indices: Info, *_: Info, opset: int, axis: int = -1) -> bool:
    """Before opset 11 a negative index sets nothing, but ONNX Runtime counts it from the back."""
    return opset >= 11 or bool((indices.array >= 0).all())


@operator("OneHot", shape=_one_hot_shape, host=["depth"], foldable=_counts_from_the_back)
def one_hot(xp: XP, indices: Value, depth: Value, values: Value, *, opset: int, axis: int = -1) -> Value:
    size = int(depth.item())
    axis = normal_axis(axis, indices.ndim + 1)
    if size < 0 or values.shape != (2,):
        raise ValueError(f"it needs a depth of 0 or more and two values, not {size} and {values.shape}")
    indices = xp.expand_dims(indices.astype(dtypes.INT64), axis)
    if opset >= 11:
        indices = xp.where(indices < 0, indices + size, indices)
    classes = xp.arange(size, dtype=dtypes.INT64).reshape(size, *[1] * (indices.ndim - axis - 1))
    return xp.where(indices == classes, values[1:], values[:1])


@operator("EyeLike", shape=retyped)
def eye_like(xp: XP, x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = x.shape
    diagonal = xp.arange(columns, dtype=dtypes.INT64) - xp.arange(rows, dtype=dtypes.INT64)[:, None] == k
    return diagonal.astype(dtypes.from_onnx(dtype) if dtype else x.dtype)


def _det_shape(x: Info) -> Info:
    return x.reshaped(x.dims[:-2])


@operator("Det", shape=_det_shape, widen=True, numpy_only=True)
def determinant(xp: XP, x: Value) -> Value:
    return np.linalg.det(x)


@operator("ReverseSequence", shape=like_first)
def reverse_sequence(xp: XP, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1} or lengths.shape != (x.shape[batch_axis],):
        raise ValueError(f"lengths {lengths.shape} do not fit axis {batch_axis} of {x.shape}")
    steps = x.shape[time_axis]
    time = xp.arange(steps, dtype=dtypes.INT64)[:, None]
    ends = below(xp, lengths, steps + 1)
    sources = xp.where(time < ends, ends - 1 - time, time)
    sources = xp.swapaxes(sources, 0, time_axis).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
    return xp.take_along_axis(x, xp.broadcast_to(sources, x.shape), time_axis)


def _bit_cast_shape(x: Info, *, to: int) -> Info:
    return retyped(x, dtype=to)


@operator("BitCast", shape=_bit_cast_shape)
def bit_cast(xp: XP, x: Value, *, to: int) -> Value:
    target = dtypes.from_onnx(to)
    if dtypes.STRING in (target, x.dtype) or dtypes.bits(target) != dtypes.bits(x.dtype):
        raise ValueError(f"the bits of {x.dtype} cannot be read as {target}")
    return x.view(target)
