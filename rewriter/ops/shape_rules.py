"""Shape rules and axis arithmetic that several operators share."""

from collections.abc import Sequence

import numpy as np

from onnx_opt.rewriter.ir.dims import Dim, Shape, broadcast_shapes
from onnx_opt.rewriter.ir.dtypes import BOOL, INT64, Array, from_onnx
from onnx_opt.rewriter.ir.info import TRACKED_ELEMENTS, Info


def like_first(x: Info, *_: Info | None, **__: object) -> Info:
    return Info(x.dtype, x.shape)


def retyped(x: Info, *, dtype: int | None = None, **_: object) -> Info:
    """The input's shape, with the element type that the attribute `dtype` names, if any."""
    return Info(from_onnx(dtype) if dtype else x.dtype, x.shape)


def broadcasting(*inputs: Info | None, **_: object) -> Info:
    """The first input's type, in the shape that all inputs broadcast to."""
    given = [x for x in inputs if x is not None]
    if any(x.shape is None for x in given):
        return Info(given[0].dtype)
    return Info(given[0].dtype, broadcast_shapes(*(x.dims for x in given)))


def predicate(*inputs: Info, **_: object) -> Info:
    return Info(BOOL, broadcasting(*inputs).shape)


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normal_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(normal_axis(int(axis), rank) for axis in axes)


def as_sizes(elements: Sequence[Dim]) -> Shape:
    """Elements that an operator takes as sizes, so that none is negative in a run that succeeds."""
    if any(isinstance(element, int) and element < 0 for element in elements):
        raise ValueError(f"the sizes {list(elements)} include a negative one")
    return tuple(elements)


def tracked(x: Info) -> Array | None:
    """The elements of a small tensor. Those of an integer vector that are not known are new unknowns."""
    if x.value is not None or x.dtype != INT64 or x.shape is None or x.rank != 1 or not isinstance(x.shape[0], int):
        return x.value
    return np.array(x.elements, object) if x.shape[0] <= TRACKED_ELEMENTS else None


def carrying(x: Info, value: Array) -> Info:
    """A tensor of the same type whose elements, symbolic or not, were taken from those of `x`."""
    return Info.holding(value, INT64 if x.dtype is None else x.dtype) if value.dtype == object else Info.of(value)
