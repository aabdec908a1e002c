"""RNN, GRU and LSTM as one product for all the inputs, and one kernel for all the steps.

The definition's step is traced once, on arrays whose first axis is the time. The states do not vary along that axis:
they are views of memory that the kernel updates.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dtypes import FLOAT32, DType
from onnx_opt.rewriter.ops.nn.recurrent import Layer, State
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.codegen.recurrence import Phase, Recurrence
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import Buffer, Expr, Load, Scalar, snapshot
from onnx_opt.runtime.cuda.ir.sizes import dense_strides, fixed, round_up
from onnx_opt.runtime.cuda.ir.weights import is_weight, repacked
from onnx_opt.runtime.cuda.lowering import operations
from onnx_opt.runtime.cuda.lowering.arrays import Traced
from onnx_opt.runtime.cuda.lowering.builder import Builder
from onnx_opt.runtime.cuda.lowering.operands import operand_type
from onnx_opt.runtime.cuda.schedule import recurrent
from onnx_opt.runtime.cuda.schedule.alignment import chunk_of

if TYPE_CHECKING:
    from onnx_opt.runtime.cuda.lowering.namespace import Tracer


def run(xp: Tracer, layer: Layer) -> State | None:
    """The outputs, as [time, directions, batch, units], and the last states. None if the kernel does not apply."""
    builder = xp.builder
    x = xp.traced(layer.x)
    r = xp.lift(layer.r)
    if not x.size or not r.size:
        return None
    if x.dtype != FLOAT32 or not dims.is_static(r.shape):
        builder.note("a recurrence in float64, or with weights whose sizes change, takes several launches a step")
        return None
    length, batch, _ = x.dims
    directions, lines, units = map(fixed, r.shape)
    dtype = operand_type(builder, r)
    shape = (directions, batch, units)
    initial = [xp.lift(0, FLOAT32) if value is None else xp.lift(value) for value in layer.initial]
    states = [builder.copy(operations.broadcast(builder, state, shape), FLOAT32) for state in initial]
    operands = movement.broadcast(
        _in_chunks(states[0], dtype), (2, directions, batch, round_up(units, chunk_of(dtype)))
    )
    recurrence = Recurrence(
        length=length,
        weights=_weights(builder, r, dtype),
        operands=builder.copy(operands, dtype),
        sums=Buffer(FLOAT32, batch * directions * lines),
        gates=lines // units,
        backwards=tuple(layer.backwards),
        phases=(),
    )
    if not recurrent.fits(recurrence, builder.context.target):
        builder.note("a recurrence whose state does not fit a block takes several launches a step")
        return None
    w = layer.w.reshape(directions * lines, layer.w.shape[2])
    projected = xp.in_memory(xp.matmul(x, w.transpose(1, 0)) + layer.bias[:, :lines].reshape(directions * lines))
    # The next layer reads the directions side by side.
    like = Scalar(0, FLOAT32, (length, *shape))
    outputs = builder.allocate(like, FLOAT32 if builder.sums_may_overflow else dtype, (0, 2, 1, 3))
    phases = tuple(
        _phases(xp, layer, recurrence, index, projected[..., index * lines : (index + 1) * lines], outputs, states)
        for index in range(directions)
    )
    builder.add(recurrent.choice(builder.options, replace(recurrence, phases=phases)))
    return tuple(Traced(xp, view) for view in (outputs, *states))


def _in_chunks(expr: Expr, dtype: DType) -> Expr:
    size = round_up(expr.shape[-1], chunk_of(dtype))
    return expr if size == expr.shape[-1] else movement.padded_axis(expr, len(expr.shape) - 1, size)


def _weights(builder: Builder, r: Expr, dtype: DType) -> Load:
    if isinstance(r, Load) and is_weight(r):
        return repacked(r, "rows", dtype, _in_chunks(r, dtype).shape, lambda values: values)
    return builder.copy(_in_chunks(operations.movable(builder, r), dtype), dtype)


def _phases(
    xp: Tracer, layer: Layer, recurrence: Recurrence, index: int, projected: Traced, outputs: Load, states: list[Load]
) -> tuple[Phase, ...]:
    """Of one direction."""
    units = recurrence.units
    lines = recurrence.gates * units
    shape = (recurrence.length, recurrence.batch, units)
    views = [state.moved(shape, (0, *state.strides[1:]), index * state.strides[0]) for state in states]
    before = [Traced(xp, view) for view in views]
    products: list[tuple[Value, range]] = []

    def sums_of(gates: range) -> Load:
        pitch = dense_strides((recurrence.batch, len(layer.backwards) * lines))[0]
        start = index * lines + gates.start * units
        return Load(recurrence.sums, FLOAT32, (*shape[:2], len(gates) * units), (0, pitch, 1), start)

    def multiply(hidden: Value, columns: slice) -> Traced:
        start, stop, _ = columns.indices(lines)
        products.append((hidden, range(start // units, stop // units)))
        return Traced(xp, sums_of(products[-1][1]))

    after = layer.step(replace(layer.cells[index], multiply=multiply), projected, *before)
    output = after[0]
    if layer.lengths is not None:
        active = xp.in_memory(layer.lengths)[:, None] > xp.arange(projected.shape[0])[:, None, None]
        after = tuple(xp.where(active, new, old) for new, old in zip(after, before, strict=True))
        output = xp.where(active, output, 0)
    copies: dict[Expr, Any] = {}

    def settled(value: Value) -> Expr:
        return snapshot(operations.conformed(xp.builder, xp.lift(value), shape, "the state"), copies)

    row = outputs.moved(shape, (outputs.strides[0], *outputs.strides[2:]), index * outputs.strides[1])
    written = ((settled(output), row),)
    updates = tuple(zip(map(settled, after), views, strict=True))
    operand, gates = products[-1]
    if operand is before[0]:
        return (Phase(tuple(range(recurrence.gates)), updates[0][0], updates, written),)
    kept = [sums_of(range(gate, gate + 1)) for gate in products[0][1]]
    first = Phase(tuple(products[0][1]), settled(operand), tuple((view, view) for view in kept))
    return first, Phase(tuple(gates), updates[0][0], updates, written)
