"""If, Loop and Scan."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_opt.rewriter.io.declarations import declared_info
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.graph import Graph
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ir.tensors import Tensor
from onnx_opt.rewriter.ops.registry import XP, Body, Value, operator
from onnx_opt.rewriter.ops.shape_rules import normal_axis


def _if_shape(condition: Info, *, then_branch: Graph, else_branch: Graph) -> list[Info]:
    return [_either(a.info, b.info) for a, b in zip(then_branch.outputs, else_branch.outputs, strict=True)]


@operator("If", shape=_if_shape, host=["condition"])
def branch(xp: XP, condition: Value, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    return tuple((then_branch if bool(condition.reshape(())) else else_branch)())


def _loop_body_inputs(*inputs: Info | None, body: Graph) -> list[Info]:
    """A carried value may change its shape on each trip, so only its type is known."""
    carried = [Info(x.dtype if x else None) for x in inputs[2:]]
    return [Info(dtypes.INT64, counter_shape_of(body.inputs[0])), Info(dtypes.BOOL), *carried]


def _loop_shape(
    limit: Info | None = None, condition: Info | None = None, *initial: Info | None, body: Graph
) -> list[Info]:
    results = [tensor.info for tensor in body.outputs[1:]]
    trips: dims.Dim = dims.unknown()
    starts = condition is None or is_true(condition)
    if limit and limit.value is not None and starts and never_stops(body):
        trips = dims.maximum(limit.elements[0], 0)
    carried = [_either(start or Info(), end) for start, end in zip(initial, results, strict=False)]
    return carried + [_stacked_info(info, trips, 0) for info in results[len(initial) :]]


@operator("Loop", shape=_loop_shape, body_inputs=_loop_body_inputs, host=["limit", "condition"])
def loop(xp: XP, limit: Value = None, condition: Value = None, *initial: Value, body: Body) -> tuple[Value, ...]:
    """As in ONNX Runtime, the body's condition can end the loop even if the node has no such input."""
    counter, flag, *slots = body.graph.inputs
    carried = [*initial, *[None] * (len(slots) - len(initial))]  # empty optionals at the end were dropped
    scanned = body.graph.outputs[1 + len(slots) :]
    rows: list[list[Value]] = [[] for _ in scanned]
    going = condition is None or bool(condition.reshape(()))
    endless = never_stops(body.graph)
    counter_shape = counter_shape_of(counter)
    rank = len(counter_shape)
    true = xp.ones(counter_shape_of(flag), dtypes.BOOL)
    for trip in itertools.count() if limit is None else range(int(limit.reshape(()))):
        if not going:
            break
        number = np.array(trip, dtypes.INT64, ndmin=rank) if xp is np else xp.full(counter_shape, trip, dtypes.INT64)
        proceed, *results = body(number, true, *carried)
        carried = results[: len(slots)]
        for collected, row in zip(rows, results[len(slots) :], strict=True):
            collected.append(row)
        going = endless or bool(proceed.reshape(()))
    return (*carried, *(_stack(xp, collected, tensor, 0) for collected, tensor in zip(rows, scanned, strict=True)))


def _scan_body_inputs(*inputs: Info, num_scan_inputs: int, scan_input_axes: Sequence[int] = (), **_: Any) -> list[Info]:
    states = len(inputs) - num_scan_inputs
    infos = [Info(x.dtype, x.shape) for x in inputs[:states]]
    for x, axis in zip(inputs[states:], scan_input_axes or itertools.repeat(0), strict=False):
        shape = list(x.shape or ())
        if x.shape is not None:
            del shape[normal_axis(axis, x.rank)]
        infos.append(Info(x.dtype) if x.shape is None else x.reshaped(shape))
    return infos


def _scan_shape(
    *inputs: Info,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    **_: Any,
) -> list[Info]:
    states = len(inputs) - num_scan_inputs
    first = inputs[states]
    steps = dims.unknown() if first.shape is None else first.shape[scan_input_axes[0] if scan_input_axes else 0]
    scanned = zip(body.outputs[states:], scan_output_axes or itertools.repeat(0), strict=False)
    return [Info(x.dtype, x.shape) for x in inputs[:states]] + [_stacked_info(t.info, steps, a) for t, a in scanned]


@operator("Scan", since=9, shape=_scan_shape, body_inputs=_scan_body_inputs)
def scan(
    xp: XP,
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    count = len(inputs) - num_scan_inputs
    states = inputs[:count]
    scanned = body.graph.outputs[count:]
    layouts = scan_layouts(num_scan_inputs, scan_input_axes, scan_input_directions)
    sources = [xp.moveaxis(x, axis, 0)[::step] for x, (axis, step) in zip(inputs[count:], layouts, strict=True)]
    if len({len(source) for source in sources}) != 1:
        raise ValueError(f"the scanned inputs have the lengths {[len(source) for source in sources]}")
    steps: list[list[Value]] = []
    for step in range(len(sources[0])):
        results = body(*states, *(source[step, ...] for source in sources))
        if any(new.shape != old.shape for new, old in zip(results, states, strict=False)):
            raise ValueError("a state changes its shape from one step to the next")
        states = tuple(results[:count])
        steps.append(results[count:])
    layouts = scan_layouts(len(scanned), scan_output_axes, scan_output_directions)
    stacked = [
        _stack(xp, [results[index] for results in steps[::step]], scanned[index], axis)
        for index, (axis, step) in enumerate(layouts)
    ]
    return (*states, *stacked)


@operator("Scan", since=8, host=["lengths"])
def batched_scan(
    xp: XP, lengths: Value, *inputs: Value, body: Body, num_scan_inputs: int, directions: Sequence[int] = ()
) -> tuple[Value, ...]:
    """Every input starts with a batch axis, and sequences shorter than the longest are padded with zeros."""
    count = len(inputs) - num_scan_inputs
    batch, longest = inputs[-1].shape[:2]
    samples = []
    for sample in range(batch):
        length = longest if lengths is None else int(lengths[sample])
        operands = [x[sample, ...] for x in inputs[:count]] + [x[sample, :length] for x in inputs[count:]]
        results = scan(xp, *operands, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        padded = [xp.pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[count:]]
        samples.append((*results[:count], *padded))
    return tuple(xp.stack(outputs) for outputs in zip(*samples, strict=True))


def scan_layouts(count: int, axes: Sequence[int], directions: Sequence[int]) -> list[tuple[int, int]]:
    """The axis and the step of each scanned input or output."""
    return [(axes[i] if axes else 0, -1 if directions and directions[i] else 1) for i in range(count)]


def counter_shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Exporters declare a body's trip number and condition as scalars or as vectors of one element."""
    return (1,) if tensor.declared and len(tensor.declared.type.tensor_type.shape.dim) == 1 else ()


def is_true(info: Info) -> bool:
    return info.is_constant and bool(info.array.all())


def never_stops(body: Graph) -> bool:
    condition = body.outputs[0]
    while condition.producer and condition.producer.is_op("Identity"):
        condition = condition.producer.inputs[0]
    return condition is body.inputs[1] or is_true(condition.info)


def _either(a: Info, b: Info) -> Info:
    """What holds for a value that is one of the two."""
    dtype = b.dtype if a.dtype is None else a.dtype
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Info(dtype)
    return Info(dtype, tuple(x if x == y else dims.unknown() for x, y in zip(a.shape, b.shape, strict=True)))


def _stacked_info(row: Info, count: dims.Dim, axis: int) -> Info:
    """Where there may be no row, only fixed sizes hold: see `_stack`."""
    if row.shape is None:
        return Info(row.dtype)
    shape = [dim if isinstance(dim, int) or dims.at_most(1, count) else dims.unknown() for dim in row.shape]
    shape.insert(normal_axis(axis, len(shape) + 1), count)
    return row.reshaped(shape)


def _stack(xp: XP, rows: Sequence[Value], tensor: Tensor, axis: int) -> Value:
    """The values that `tensor` had on each trip. Without any, its sizes that are not fixed are 0."""
    if rows and xp is np and axis == 0 and rows[0].dtype.kind != "O":
        return np.array(rows)  # np.stack spends a microsecond on each row
    if rows:
        return xp.stack(rows, axis)
    known = declared_info(tensor.declared.type).shape if tensor.shape is None and tensor.declared else tensor.shape
    shape = [dim if isinstance(dim, int) else 0 for dim in known or ()]
    shape.insert(axis % (len(shape) + 1), 0)
    return xp.zeros(tuple(shape), dtypes.FLOAT32 if tensor.dtype is None else tensor.dtype)
