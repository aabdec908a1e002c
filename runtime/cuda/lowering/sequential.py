"""Sequential operators as expressions: running sums and recurrences."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.rewriter.ir.dtypes import FLOAT32
from onnx_opt.rewriter.ops.nn.recurrent import State
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import HALVES, Expr, Reduce, Scalar
from onnx_opt.runtime.cuda.lowering import operations, reductions
from onnx_opt.runtime.cuda.lowering.arrays import Traced

if TYPE_CHECKING:
    from onnx_opt.runtime.cuda.lowering.namespace import Tracer

Advance = Callable[[int, State], tuple[State, Value]]
# A result that combines all its own terms takes one launch. That pays up to these counts, in all and in one thread.
_MOST_WORK = 2**26
_LONGEST = 2048
_PIECE = 32
_NEUTRAL = {"add": 0, "multiply": 1}


def running(xp: Tracer, function: Literal["add", "multiply"], x: Traced, axis: int) -> Traced:
    """Each result combines the elements up to its own."""
    if not x.size:
        return x
    lines = xp.moveaxis(Traced(xp, operations.movable(xp.builder, x.expr, operations.CHEAP)), axis, -1)
    length = x.shape[axis]
    is_small = length <= _LONGEST and (x.size * length <= _MOST_WORK or length <= _PIECE)
    result: Traced = xp.moveaxis((_directly if is_small else _by_pieces)(xp, function, lines), -1, axis)
    return result


def _directly(xp: Tracer, function: Literal["add", "multiply"], lines: Traced) -> Traced:
    positions = xp.arange(lines.shape[-1])
    terms = xp.where(positions <= positions[:, None], xp.expand_dims(lines, -2), _NEUTRAL[function])
    return Traced(xp, Reduce(function, terms.expr, 1, window=True))


def _by_pieces(xp: Tracer, function: Literal["add", "multiply"], lines: Traced) -> Traced:
    """Each piece runs on from the running result of the pieces before it."""
    working = lines.astype(FLOAT32) if lines.dtype in HALVES else lines
    pieces = Traced(xp, reductions.in_pieces(working.expr, _PIECE, _NEUTRAL[function]))

    def stored(expr: Expr) -> Traced:
        return Traced(xp, xp.builder.copy(expr, expr.dtype, movement.memory_order(expr)))

    ends = stored(running(xp, function, stored(Reduce(function, pieces.expr, 1)), -1).expr)
    starts = xp.pad(ends, [*[(0, 0)] * (ends.ndim - 1), (1, -1)], constant_values=_NEUTRAL[function])
    joined = xp.ufunc(function, starts[..., None], _directly(xp, function, pieces))
    joined.expr.may_overflow_fp16 = True
    whole = joined.astype(lines.dtype).reshape(*lines.shape[:-1], pieces.shape[-2] * _PIECE)
    result: Traced = whole[..., : lines.shape[-1]]
    return result


def recurrence(xp: Tracer, advance: Advance, length: Dim, state: State, *, backward: bool) -> State:
    """The stacked outputs and the last state of a layer that the `recurrent` kernel cannot run.

    Each step is written before the next, and its output in its place.
    """
    stack = None
    for time in range(xp.env.pin(length))[:: -1 if backward else 1]:
        state, output = advance(time, state)
        memories = [xp.in_memory(part) for part in state[1:]]
        row = xp.lift(output)
        if stack is None:
            like = Scalar(0, row.dtype, (length, *row.shape))
            like.half = row.half
            stack = xp.builder.allocate(like)
        row = operations.conformed(xp.builder, row, stack.shape[1:], "the state")
        place = stack.moved(row.shape, stack.strides[1:], time * stack.strides[0])
        xp.builder.write(row, place)
        state = (Traced(xp, place) if state[0] is output else xp.in_memory(state[0]), *memories)
    assert stack is not None
    return Traced(xp, stack), *state
