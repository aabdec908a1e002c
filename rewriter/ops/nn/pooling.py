"""Pooling."""

import functools
import math
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np

from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.math.reductions import extreme
from onnx_opt.rewriter.ops.nn.windows import WindowAttributes, Windows
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.tensor.casts import as_type


class PoolAttributes(WindowAttributes, total=False):
    ceil_mode: int


def pool_shape(x: Info, **attributes: Any) -> Info:
    return x.reshaped((*x.dims[:2], *Windows.of(x.dims[2:], **attributes).output))


def _max_pool_shape(x: Info, **attributes: Any) -> tuple[Info, Info]:
    y = pool_shape(x, **attributes)
    return y, Info(dtypes.INT64, y.shape)


def _is_padded_alike(x: Info, *, auto_pad: str = "NOTSET", ceil_mode: int = 0, **_: object) -> bool:
    """Runtimes disagree on corners of automatic padding, and on the cells that `ceil_mode` adds."""
    return auto_pad == "NOTSET" and not ceil_mode


@operator("MaxPool", shape=_max_pool_shape, widen=True, foldable=_is_padded_alike)
def max_pool(xp: XP, x: Value, *, outputs: int, storage_order: int = 0, **window: Unpack[PoolAttributes]) -> Value:
    windows = Windows.of(x.shape[2:], **window)
    padded = windows.padded(xp, x, extreme(x.dtype, highest=False))
    y = _combine(padded, windows, xp.maximum)
    return y if outputs == 1 else (y, _first_positions(xp, padded, y, windows, storage_order))


@operator("AveragePool", shape=pool_shape, widen=True, foldable=_is_padded_alike)
def average_pool(xp: XP, x: Value, *, count_include_pad: int = 0, **window: Unpack[PoolAttributes]) -> Value:
    windows = Windows.of(x.shape[2:], **window)
    sums = _combine(windows.padded(xp, x), windows, xp.add)
    return sums / xp.asarray(cell_counts(windows, with_padding=bool(count_include_pad)).astype(x.dtype))


@operator("LpPool", since=2, shape=pool_shape, widen=True, foldable=_is_padded_alike)
def lp_pool(xp: XP, x: Value, *, p: int = 2, **window: Unpack[PoolAttributes]) -> Value:
    windows = Windows.of(x.shape[2:], **window)
    return _combine(windows.padded(xp, xp.abs(x) ** p), windows, xp.add) ** (1 / p)


def cell_counts(windows: Windows, *, with_padding: bool) -> dtypes.Array:
    """How many cells each window averages.

    ONNX's text leaves open whether the cells that `ceil_mode` adds are padding. PyTorch and ONNX Runtime do not
    count them, and exported models rely on that. For dilated windows, ONNX's own releases contradict each other.
    """
    if with_padding and max(windows.dilations) > 1 and any(windows.overhang):
        raise UnsupportedError(
            "a dilated AveragePool with ceil_mode and count_include_pad has no agreed result; give it explicit pads"
        )
    counts = []
    for axis, size in enumerate(windows.sizes):
        lengths: Any = [windows.before[axis], size, windows.after[axis], windows.overhang[axis]]
        counted = np.repeat([with_padding, 1, with_padding, 0], lengths)
        counts.append(np.sum([counted[tap] for tap in windows.axis_taps(axis)], axis=0))
    return np.asarray(functools.reduce(np.multiply.outer, counts))


def global_shape(x: Info, **_: object) -> Info:
    return x.reshaped((*x.dims[:2], *(1,) * (x.rank - 2)))


@operator("GlobalAveragePool", shape=global_shape, widen=True)
def global_average_pool(xp: XP, x: Value) -> Value:
    return xp.mean(x, axis=tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalMaxPool", shape=global_shape, widen=True)
def global_max_pool(xp: XP, x: Value) -> Value:
    return xp.max(x, axis=tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalLpPool", since=2, shape=global_shape, widen=True)
def global_lp_pool(xp: XP, x: Value, *, p: int = 2) -> Value:
    return as_type(xp.sum(xp.abs(x) ** p, axis=tuple(range(2, x.ndim)), keepdims=True) ** (1 / p), x.dtype)


def _combine(padded: Value, windows: Windows, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce one axis after another, which costs the sum of the kernel's sides and not their product."""
    for axis in range(len(windows.kernel)):
        leading = (slice(None),) * (axis + 2)
        padded = functools.reduce(combine, [padded[(*leading, tap)] for tap in windows.axis_taps(axis)])
    return padded


def _first_positions(xp: XP, padded: Value, y: Value, windows: Windows, column_major: int) -> Value:
    """The flat index in the unpadded input of each window's first maximum."""
    sizes: Any = windows.sizes
    cells = math.prod(sizes)
    within = np.arange(cells, dtype=dtypes.INT64).reshape(sizes, order="F" if column_major else "C")
    positions = windows.padded(xp, xp.asarray(np.ascontiguousarray(within)), -1)
    found = xp.full(y.shape, -1, dtype=dtypes.INT64)
    for values, position in zip(windows.taps(padded), windows.taps(positions), strict=True):
        found = xp.where((found < 0) & ((values == y) | (values != values)), position, found)
    planes = xp.arange(y.shape[0] * y.shape[1], dtype=dtypes.INT64).reshape(*y.shape[:2], *(1,) * len(sizes))
    return found + planes * cells
