"""Operators that pick elements by their values."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import normal_axis

# Sorting a whole row is as quick as partitioning it first, unless this many times more are dropped than kept.
_WORTH_PARTITIONING = 8


def _non_zero_shape(x: Info) -> Info:
    rank = dims.unknown() if not x.shape else x.rank
    return Info(dtypes.INT64, (rank, dims.unknown()))


def _is_not_scalar(x: Info) -> bool:
    """For a scalar, ONNX Runtime gives one row and the specification none."""
    return x.rank > 0


@operator("NonZero", shape=_non_zero_shape, foldable=_is_not_scalar)
def non_zero(xp: XP, x: Value) -> Value:
    if not x.ndim:
        return xp.zeros((0, int(bool(x))), dtypes.INT64)
    return xp.stack(xp.nonzero(x)).astype(dtypes.INT64, copy=False)


def _top_k_shape(x: Info, k: Info | int, *, axis: int = -1, **_: Any) -> list[Info]:
    count: dims.Dim
    if isinstance(k, int):
        count = k
    elif k.value is None:
        count = dims.unknown()
    else:
        count = k.elements[0]
    shape = None if x.shape is None else _with_size(x, axis, count)
    return [Info(x.dtype, shape), Info(dtypes.INT64, shape)]


def _is_sorted(*_: Info, sorted: int = 1, **__: Any) -> bool:
    return bool(sorted)


@operator("TopK", shape=_top_k_shape, host=["k"], widen=True, foldable=_is_sorted)
def top_k(xp: XP, x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    """Of equal elements, the one with the lower index comes first. NaN is the largest value."""
    rows = xp.moveaxis(x, axis, -1)
    count = int(np.asarray(k).item())
    size = rows.shape[-1]
    if not 0 <= count <= size:
        raise ValueError(f"k is {count}, but the axis has {size} elements")
    if xp is np and 0 < count * _WORTH_PARTITIONING < size and rows.size and not np.isnan(rows).any():
        chosen = _partition(rows, count, bool(largest))
        order = np.take_along_axis(chosen, _ranking(np, np.take_along_axis(rows, chosen, -1), bool(largest)), -1)
    else:
        order = _ranking(xp, rows, bool(largest))[..., :count]
    values = xp.take_along_axis(rows, order, -1)
    return xp.moveaxis(values, -1, axis), xp.moveaxis(order.astype(dtypes.INT64), -1, axis)


def _ranking(xp: XP, rows: Value, descending: bool) -> Value:
    if not descending:
        return xp.argsort(rows, axis=-1, kind="stable")
    return rows.shape[-1] - 1 - xp.argsort(rows[..., ::-1], axis=-1, kind="stable")[..., ::-1]


def _partition(rows: Value, count: int, largest: bool) -> Value:
    """The indices of each row's best elements, in ascending order."""
    cut = rows.shape[-1] - count if largest else count - 1
    worst = np.partition(rows, cut, axis=-1)[..., cut, None]
    kept = rows >= worst if largest else rows <= worst
    if (surplus := kept.sum(-1, keepdims=True) - count).any():
        tied = rows == worst
        kept &= ~tied | (np.cumsum(tied, -1) <= tied.sum(-1, keepdims=True) - surplus)
    return (np.flatnonzero(kept) % rows.shape[-1]).reshape(*rows.shape[:-1], count)


def _selected_shape(x: Info, *_: Info, axis: int | None = None) -> Info:
    if axis is None:
        return x.reshaped([dims.unknown()])
    return Info(x.dtype, None if x.shape is None else _with_size(x, axis, dims.unknown()))


@operator("Compress", shape=_selected_shape)
def compress(xp: XP, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normal_axis(axis, x.ndim))
    return xp.take(x, xp.flatnonzero(condition[: x.shape[axis]]), axis=axis)


def _unique_shape(x: Info, *, axis: int | None = None, sorted: int = 1) -> list[Info]:
    values = _selected_shape(x, axis=axis)
    each = Info(dtypes.INT64, (values.dims[axis or 0],))
    return [values, each, Info(dtypes.INT64, (dims.volume(x.dims) if axis is None else x.dims[axis],)), each]


@operator("Unique", shape=_unique_shape, widen=True, numpy_only=True)
def unique(xp: XP, x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normal_axis(axis, x.ndim))
    codes = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # unlike strings, codes can be compared as rows
    if x.ndim > 1:
        codes = np.moveaxis(codes, axis, 0)
        codes = codes.reshape(len(codes), math.prod(codes.shape[1:]))
    _, first, inverse, counts = np.unique(codes, return_index=True, return_inverse=True, return_counts=True, axis=0)
    if not sorted:
        order = np.argsort(first)
        first = first[order]
        inverse = np.argsort(order)[inverse]
        counts = counts[order]
    return np.take(x, first, axis), *(y.reshape(-1).astype(dtypes.INT64) for y in (first, inverse, counts))


def _with_size(x: Info, axis: int, size: dims.Dim) -> dims.Shape:
    axis = normal_axis(axis, x.rank)
    return (*x.dims[:axis], size, *x.dims[axis + 1 :])
