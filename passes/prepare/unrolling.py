"""Writes out a Loop or Scan whose trips are known, so that the GPU runs it as part of one program."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx_opt.rewriter import Graph, Node, Pass, Rewriter, Tensor, Variable
from onnx_opt.rewriter.ir.dtypes import BOOL, INT64
from onnx_opt.rewriter.ops.control.control_flow import counter_shape_of, is_true, never_stops, scan_layouts
from onnx_opt.rewriter.ops.registry import definition

MOST_NODES = 2048
"""That one Loop or Scan may become. A longer one keeps its body, which is planned once and launched for each trip."""
_OPSET = 13
_SCAN_WITHOUT_BATCH = 9


class UnrollLoops(Pass):
    name = "unroll-loops"
    description = "Replace a short Loop or Scan with a fixed number of trips by copies of its body."

    def run(self, rw: Rewriter) -> None:
        for node in rw.nodes():
            results = None
            if node.is_op("Loop") and (trips := _loop_trips(node)) and _can_unroll(node, trips):
                results = _unrolled_loop(rw, node, trips)
            elif node.is_op("Scan") and (trips := _scan_trips(node)) and _can_unroll(node, trips):
                results = _unrolled_scan(rw, node, trips)
            for old, new in zip(list(node.outputs), results or (), strict=False):
                if old.is_used:
                    rw.replace(old, new)


def _loop_trips(node: Node) -> int:
    """0 unless they are known."""
    limit = node.input(0)
    condition = node.input(1)
    if limit is None or not limit.info.is_constant or limit.info.array.size != 1:
        return 0
    body = node.attrs["body"]
    goes_on = (condition is None or is_true(condition.info)) and never_stops(body)
    return max(int(limit.info.array.item()), 0) if goes_on and len(body.inputs) == max(len(node.inputs), 2) else 0


def _scan_trips(node: Node) -> int:
    """0 unless they are known, and the states keep their shapes as they must."""
    body = node.attrs["body"]
    if node.opset < _SCAN_WITHOUT_BATCH or len(body.inputs) != len(node.inputs):
        return 0
    states = len(node.inputs) - node.attrs["num_scan_inputs"]
    if any(old.shape != new.shape for old, new in zip(node.inputs[:states], body.outputs, strict=False)):
        return 0
    axes = (axis for axis, _ in _layouts(node, "input", len(node.inputs) - states))
    lengths = {x.shape[axis] if x.shape else None for x, axis in zip(node.inputs[states:], axes, strict=True)}
    length = lengths.pop()
    return length if isinstance(length, int) and not lengths else 0


def _can_unroll(node: Node, trips: int) -> bool:
    """Copies of a seeded random operator would all draw the same numbers."""
    body: Graph = node.attrs["body"]
    carried = node.inputs[2:] if node.is_op("Loop") else node.inputs
    if trips * (len(body.nodes) + len(body.outputs)) > MOST_NODES or not all(x.name for x in carried):
        return False
    return not any(body.subgraphs()) and all(each and not each.random for each in map(definition, body.nodes))


def _unrolled_loop(rw: Rewriter, node: Node, trips: int) -> list[Tensor]:
    body: Graph = node.attrs["body"]
    counter, flag = body.inputs[:2]
    going = rw.constant(np.ones(counter_shape_of(flag), BOOL))
    carried = list(node.inputs[2:])
    rows = []
    for trip in range(trips):
        number = rw.constant(np.full(counter_shape_of(counter), trip, INT64))
        _, *results = _copied(rw, body, [number, going, *carried], trip)
        rows.append(results[len(carried) :])
        carried = results[: len(carried)]
    return [*carried, *(_stacked(rw, each, 0) for each in zip(*rows, strict=True))]


def _unrolled_scan(rw: Rewriter, node: Node, trips: int) -> list[Tensor]:
    count = len(node.inputs) - node.attrs["num_scan_inputs"]
    states = list(node.inputs[:count])
    sources = list(zip(node.inputs[count:], _layouts(node, "input", len(node.inputs) - count), strict=True))
    rows = []
    for trip in range(trips):
        items = [rw.op("Gather", x, np.int64(range(trips)[::step][trip]), axis=axis) for x, (axis, step) in sources]
        results = _copied(rw, node.attrs["body"], [*states, *items], trip)
        states = results[:count]
        rows.append(results[count:])
    scanned = zip(zip(*rows, strict=True), _layouts(node, "output", len(rows[0])), strict=True)
    return [*states, *(_stacked(rw, each[::step], axis) for each, (axis, step) in scanned)]


def _layouts(node: Node, side: str, count: int) -> list[tuple[int, int]]:
    return scan_layouts(count, node.attrs.get(f"scan_{side}_axes", ()), node.attrs.get(f"scan_{side}_directions", ()))


def _copied(rw: Rewriter, body: Graph, inputs: Sequence[Tensor], trip: int) -> list[Tensor]:
    """Inserts the body's nodes, and returns what they give for these inputs."""
    twins: dict[Tensor, Tensor] = dict(zip(body.inputs, inputs, strict=True))
    for node in body.nodes:
        reads = [twins.get(tensor, tensor) for tensor in node.inputs]
        writes = [Variable(tensor.name and f"{tensor.name}/{trip}") for tensor in node.outputs]
        twins.update(zip(node.outputs, writes, strict=True))
        name = node.name and f"{node.name}/{trip}"
        rw.insert([Node(node.op, name, dict(node.attrs), reads, writes, node.domain, opset=node.opset)])
    return [twins.get(tensor, tensor) for tensor in body.outputs]


def _stacked(rw: Rewriter, rows: Sequence[Tensor], axis: int) -> Tensor:
    return rw.op("Concat", *(rw.op("Unsqueeze", row, [axis], opset=_OPSET) for row in rows), axis=axis, opset=_OPSET)


unroll_loops = UnrollLoops()
