"""Reductions. Where there are few long ones, a first kernel reduces pieces of them, so that the GPU is filled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ops.math.reductions import extreme
from onnx_opt.runtime.cuda.codegen.emitter import vector_width
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import Expr, Reduce
from onnx_opt.runtime.cuda.lowering import operations
from onnx_opt.runtime.cuda.lowering.builder import Builder

# A block reads this many elements in the time of one more launch.
_LONG = 32768
_FEW_BLOCKS = 100
_SHORTEST_SPLIT = 1024
_MOST_SHORT_PIECES = 128


def reducible(builder: Builder, expr: Expr) -> Expr:
    return expr if operations.is_row_statistic(expr) else operations.movable(builder, expr)


def reduce(builder: Builder, function: Any, expr: Expr, axes: Sequence[int]) -> Expr:
    """Combine a `reducible` expression along `axes`, which are dropped."""
    kept = [axis for axis in range(len(expr.shape)) if axis not in axes]
    reduced = [axis for axis in movement.memory_order(expr) if axis in axes and expr.shape[axis] != 1]
    order = kept + reduced
    shape = tuple(expr.shape[axis] for axis in kept)
    source = movement.remap(expr, tuple(expr.shape[axis] for axis in order), [(axis, 1) for axis in order])
    if not reduced:
        return source
    length = dims.volume(source.shape[len(kept) :])
    source = movement.reshape(source, (*shape, length)) or source
    if _is_too_few(builder, source, len(kept)):
        result = _by_pieces(builder, function, source, len(kept))
        result.half |= source.half
        return result
    result = Reduce(function, source, len(source.shape) - len(kept))
    return builder.realize(result) if result.size == 1 and result.by_team and len(reduced) > 1 else result


def leaves_idle(blocks: int, elements: int) -> bool:
    """Whether so many blocks, which read so many elements each, leave much of the GPU idle for long."""
    return blocks < _FEW_BLOCKS and elements > _LONG


def fastest_axis(expr: Expr) -> int:
    return next((axis for axis in reversed(movement.memory_order(expr)) if expr.shape[axis] != 1), 0)


def piece_length(builder: Builder, lines: Expr) -> int:
    """For a last axis that is to be cut. Where neighbours in memory lie along another, a team takes several lines."""
    short, long = (1024, 8192) if fastest_axis(lines) == len(lines.shape) - 1 else (256, 512)
    return short if builder.env.hint(lines.shape[-1]) <= short * _MOST_SHORT_PIECES else long


def in_pieces(lines: Expr, length: int, fill: float = 0) -> Expr:
    """With the last axis cut into [pieces, length]. `fill` completes the last piece."""
    *others, size = lines.shape
    count = dims.ceil_div(size, length)
    whole = movement.padded(lines, [0] * len(lines.shape), (*others, count * length), fill)
    last = len(others)
    return movement.remap(whole, (*others, count, length), [*movement.identity(last), (last, length), (last, 1)])


def _is_too_few(builder: Builder, source: Expr, kept: int) -> bool:
    """Either way is right for all sizes, so the request at hand decides, without a guard."""
    sizes = [*map(builder.env.hint, source.shape)]
    fastest = fastest_axis(source)
    width = vector_width(source, fastest) if fastest < kept else 1
    blocks = math.prod(sizes[:kept]) // width
    return max(sizes[kept:]) > _SHORTEST_SPLIT and leaves_idle(blocks, math.prod(sizes[kept:]) * width)


def _by_pieces(builder: Builder, function: Any, source: Expr, kept: int) -> Expr:
    rank = len(source.shape)
    longest = max(range(kept, rank), key=lambda axis: builder.env.hint(source.shape[axis]))
    lines = movement.transpose(source, [*(axis for axis in range(rank) if axis != longest), longest])
    neutral = {"add": 0, "multiply": 1}.get(function, extreme(source.dtype, highest=function == "minimum"))
    partial = Reduce(function, in_pieces(lines, piece_length(builder, lines), neutral), 1)
    # Not narrowed, since ArgMax looks for the very value again.
    stored = builder.copy(partial, partial.dtype, movement.memory_order(partial))
    return reduce(builder, function, stored, range(kept, rank))
