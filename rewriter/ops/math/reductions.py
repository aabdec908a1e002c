"""Reductions along axes."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Shape
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.rewriter.ir.info import Info, ints
from onnx_opt.rewriter.ops.math.arithmetic import divide
from onnx_opt.rewriter.ops.registry import XP, ShapeRule, Value, operator
from onnx_opt.rewriter.ops.shape_rules import normal_axes, normal_axis
from onnx_opt.rewriter.ops.tensor.casts import as_type

Axes = tuple[int, ...]
Reducer = Callable[[XP, Value, Axes], Value]


def extreme(dtype: DType, *, highest: bool) -> float:
    """The value that a minimum (`highest`) or a maximum starts from."""
    if dtypes.is_float(dtype):
        return math.inf if highest else -math.inf
    if dtype == dtypes.BOOL:
        return highest
    return np.iinfo(dtype).max if highest else np.iinfo(dtype).min


def _chosen_axes(axes: Sequence[int], rank: int, noop_with_empty_axes: int) -> Axes:
    if not axes and not noop_with_empty_axes:
        return tuple(range(rank))
    return tuple(sorted(set(normal_axes(axes, rank))))


def _reduced(shape: Shape, axes: Axes, keepdims: int) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keepdims or axis not in axes)


def _reduce_shape(
    x: Info, axes: Info | Sequence[int] = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Info:
    if isinstance(axes, Info) and not axes.is_constant and keepdims:
        return Info.of_rank(x.dtype, x.rank)
    return x.reshaped(_reduced(x.dims, _chosen_axes(ints(axes), x.rank, noop_with_empty_axes), keepdims))


def _product_shape(x: Info, axes: Info | Sequence[int] = (), **attributes: int) -> Info:
    """The product of a shape's elements is how exporters count a tensor's."""
    y = _reduce_shape(x, axes, **attributes)
    if x.value is None or x.is_constant or x.dtype is None or dims.volume(y.dims) != 1:
        return y
    return Info.holding(np.full((1,) * y.rank, dims.volume(x.elements), object), x.dtype)


def _has_elements(x: Info, *_: Info, **__: object) -> bool:
    """Runtimes disagree on what some reductions give for no elements."""
    return 0 not in x.dims


def _reduction(name: str, shape: ShapeRule = _reduce_shape) -> Callable[[Reducer], Reducer]:
    """Define an operator from a function that reduces some axes, or none, and keeps them."""

    def define(reducer: Reducer) -> Reducer:
        @operator(name, shape=shape, host=["axes"], widen=True, foldable=_has_elements)
        def compute(xp: XP, x: Value, axes: Value = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
            chosen = _chosen_axes(np.asarray(axes).ravel().tolist(), x.ndim, noop_with_empty_axes)
            return as_type(reducer(xp, x, chosen), x.dtype).reshape(_reduced(x.shape, chosen, keepdims))

        return reducer

    return define


def _along(function: Callable[..., Value], x: Value, axes: Axes) -> Value:
    return function(x, axis=axes, keepdims=True) if axes else x


def _as_float(x: Value) -> Value:
    return x if dtypes.is_float(x.dtype) else x.astype(dtypes.FLOAT64)


def _count(x: Value, axes: Axes) -> int:
    count: int = math.prod(x.shape[axis] for axis in axes)
    return count


@_reduction("ReduceSum")
def _sum(xp: XP, x: Value, axes: Axes) -> Value:
    return _along(xp.sum, x, axes)


@_reduction("ReduceProd", _product_shape)
def _product(xp: XP, x: Value, axes: Axes) -> Value:
    return _along(xp.prod, x, axes)


@_reduction("ReduceMean")
def _mean(xp: XP, x: Value, axes: Axes) -> Value:
    if xp is np and x.dtype.kind == "f":  # the same as np.mean, which takes longer to begin than a small sum takes
        return np.add.reduce(x, axes, keepdims=True) / _count(x, axes)
    if dtypes.is_float(x.dtype):
        return _along(xp.mean, x, axes) if _count(x, axes) else _sum(xp, x, axes) * math.nan
    total = _sum(xp, x, axes)
    return divide(xp, total, xp.full((), max(_count(x, axes), 1), dtype=total.dtype))


@_reduction("ReduceMax")
def _max(xp: XP, x: Value, axes: Axes) -> Value:
    if not _count(x, axes):
        return xp.full(_reduced(x.shape, axes, 1), extreme(x.dtype, highest=False), dtype=x.dtype)
    return _along(xp.max, x, axes)


@_reduction("ReduceMin")
def _min(xp: XP, x: Value, axes: Axes) -> Value:
    if not _count(x, axes):
        return xp.full(_reduced(x.shape, axes, 1), extreme(x.dtype, highest=True), dtype=x.dtype)
    return _along(xp.min, x, axes)


@_reduction("ReduceL1")
def _l1(xp: XP, x: Value, axes: Axes) -> Value:
    return _sum(xp, xp.abs(x), axes)


@_reduction("ReduceSumSquare")
def _sum_of_squares(xp: XP, x: Value, axes: Axes) -> Value:
    return _sum(xp, x * x, axes)


@_reduction("ReduceL2")
def _l2(xp: XP, x: Value, axes: Axes) -> Value:
    return xp.sqrt(_sum_of_squares(xp, _as_float(x), axes))


@_reduction("ReduceLogSum")
def _log_sum(xp: XP, x: Value, axes: Axes) -> Value:
    return xp.log(_sum(xp, _as_float(x), axes))


@_reduction("ReduceLogSumExp")
def _log_sum_exp(xp: XP, x: Value, axes: Axes) -> Value:
    x = _as_float(x)
    peak = _max(xp, x, axes)
    peak = xp.where(xp.isinf(peak), 0, peak)
    return _log_sum(xp, xp.exp(x - peak), axes) + peak


def _position_shape(x: Info, *, axis: int = 0, keepdims: int = 1, **_: object) -> Info:
    return Info(dtypes.INT64, _reduced(x.dims, (normal_axis(axis, x.rank),), keepdims))


def _define_position(name: str, function: str) -> None:
    @operator(name, shape=_position_shape, widen=True)
    def compute(xp: XP, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        axis = normal_axis(axis, x.ndim)
        search = getattr(xp, function)
        if select_last_index:
            backwards = x[(slice(None),) * axis + (slice(None, None, -1),)]
            found = x.shape[axis] - 1 - search(backwards, axis=axis)
        else:
            found = search(x, axis=axis)
        return as_type(found, dtypes.INT64).reshape(_reduced(x.shape, (axis,), keepdims))


_define_position("ArgMax", "argmax")
_define_position("ArgMin", "argmin")
