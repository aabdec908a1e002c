"""Shape rules and axis arithmetic that several operators share."""

from collections.abc import Sequence

from onnx_opt.rewriter.ir.dims import broadcast_shapes
from onnx_opt.rewriter.ir.dtypes import BOOL
from onnx_opt.rewriter.ir.info import Info


def like_first(x: Info, *_: Info | None, **__: object) -> Info:
    return Info(x.dtype, x.shape)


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
