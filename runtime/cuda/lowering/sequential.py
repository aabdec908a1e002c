"""Sequential operators as expressions: running sums and recurrences."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.rewriter.ops.nn.recurrent import State
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.ir.expressions import DeclinedError, Reduce, Scalar
from onnx_opt.runtime.cuda.lowering import operations
from onnx_opt.runtime.cuda.lowering.arrays import Traced

if TYPE_CHECKING:
    from onnx_opt.runtime.cuda.lowering.namespace import Tracer

Advance = Callable[[int, State], tuple[State, Value]]
# Sums do more work this way. Up to these counts, in all and in one thread, that beats ending a stage.
_MOST_WORK = 2**26
_LONGEST = 2048


def running(xp: Tracer, function: Literal["add", "multiply"], x: Traced, axis: int) -> Traced:
    """Each result combines the elements up to its own."""
    length = x.shape[axis]
    _require_small(x.size, length)
    rows = xp.expand_dims(xp.moveaxis(_repeatable(x), axis, -1), -2)
    positions = xp.arange(length)
    terms = xp.where(positions <= positions[:, None], rows, int(function == "multiply"))
    result: Traced = xp.moveaxis(Traced(xp, Reduce(function, terms.expr, 1, window=True)), -1, axis)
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


def _repeatable(x: Traced) -> Traced:
    return Traced(x.xp, operations.movable(x.xp.builder, x.expr, operations.CHEAP))


def _require_small(results: Any, length: Any) -> None:
    if not results or length > _LONGEST or results * length > _MOST_WORK:
        raise DeclinedError("at this size, a kernel of its own is quicker")
