"""Traces a run of nodes, for given shapes, into launches.

A stage ends where a size depends on data that the device holds, or at an operator that cannot be traced.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnx_opt.rewriter import Constant, Graph, Node, Tensor, Variable
from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.rewriter.inference import BAD_ARGUMENTS
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda import fusion
from onnx_opt.runtime.cuda.overrides import OVERRIDES
from onnx_opt.runtime.cuda.trace import movement, operations
from onnx_opt.runtime.cuda.trace.arrays import Traced
from onnx_opt.runtime.cuda.trace.builder import Builder, Context, Step, pending_view
from onnx_opt.runtime.cuda.trace.expressions import DEVICE_TYPES, Buffer, Expr, Load, Scalar, UntraceableError
from onnx_opt.runtime.cuda.trace.namespace import Tracer
from onnx_opt.runtime.cuda.trace.sizes import Sizes, Varying, dense_strides, marked
from onnx_opt.runtime.cuda.trace.weights import on_host
from onnx_opt.runtime.schedule import operator_of

HOST_ELEMENTS = 4096
"""Arithmetic on constants and shapes stays on the host up to this size."""
_GENERATORS = ("Range", "ConstantOfShape", "Expand", "Tile")
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_PADDED_OUTPUT_FROM = 1024


class Blueprint:
    """A graph with all that is known of it before any feed."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, graph.nodes
        self.fused, self.slots = fusion.fused_tensors(graph), fusion.concat_slots(graph)
        self.steering = fusion.steering_tensors(graph)
        self.operators = [operator_of(node) for node in self.nodes]
        self.keywords = [
            each.arguments(node, each.compute) for node, each in zip(self.nodes, self.operators, strict=True)
        ]
        self.traced = [
            dataclasses.replace(operator, compute=OVERRIDES[node.op]) if node.is_op(*OVERRIDES) else operator
            for node, operator in zip(self.nodes, self.operators, strict=True)
        ]
        self.last_read = {tensor: number for number, node in enumerate(self.nodes) for tensor in node.reads()}
        self.last_read |= dict.fromkeys(graph.outputs, len(self.nodes))
        self.constants = {tensor: tensor.values for tensor in self.last_read if isinstance(tensor, Constant)}
        self.defaults = {t: t.default.values for t in graph.inputs if isinstance(t, Variable) and t.default}

    def is_eager(self, position: int) -> bool:
        operator = self.operators[position]
        return operator.numpy_only or operator.random or any(self.nodes[position].subgraphs())

    def describe(self, tensor: Tensor, value: Value) -> Hashable:
        """All that a stage depends on in one of its inputs."""
        if value is self.defaults.get(tensor, ()):
            return "default"
        if getattr(value, "dtype", None) not in DEVICE_TYPES:
            return None
        if tensor in self.steering and isinstance(value, np.ndarray):
            return value.dtype, value.shape, value.tobytes()
        return value.dtype, value.shape


@dataclass
class Stage:
    stop: int
    """The position of the first node that it leaves."""
    blocked: bool
    """Whether that node must run by itself."""
    steps: list[Step]
    reads: tuple[Tensor, ...]
    inputs: dict[Tensor, Load]
    results: dict[Tensor, Load] = field(default_factory=dict)
    host_results: dict[Tensor, Value] = field(default_factory=dict)
    tuned: bool = False


class StageTracer:
    """`output_type` gives the type in which a graph output is stored. With `fixed`, results go to a binding."""

    def __init__(
        self,
        blueprint: Blueprint,
        context: Context,
        given: Mapping[Tensor, Value],
        output_type: Callable[[DType], DType],
        *,
        fixed: bool = False,
    ) -> None:
        self._blueprint, self._given, self._output_type, self._fixed = blueprint, given, output_type, fixed
        self._builder = Builder(context)
        self._xp = Tracer(self._builder)
        self._values: dict[Tensor, Value] = {}
        self._reads: dict[Tensor, None] = {}
        self._inputs: dict[Tensor, Load] = {}
        self._lineage: dict[Tensor, tuple[str, ...]] = {}
        self._wholes: dict[Tensor, Load] = {}
        self._placed: set[Tensor] = set()
        self._results: dict[Tensor, Load] = {}

    def trace(self, start: int) -> Stage:
        blueprint, position, blocked = self._blueprint, start, False
        with np.errstate(all="ignore"):
            while position < len(blueprint.nodes):
                blocked = blueprint.is_eager(position)
                try:
                    if blocked or not self._trace_node(position):
                        blocked |= position == start
                        break
                except OnnxOptError:
                    raise
                except (UntraceableError, AttributeError, *BAD_ARGUMENTS) as error:
                    blocked, self.obstacle = True, error  # a real fault in the inputs is reported when the node runs
                    break
                position += 1
            stage = Stage(position, blocked, [], (), {})
            self._collect(stage, whole=start == 0 and position == len(blueprint.nodes))
        return stage

    def _fetch(self, tensor: Tensor) -> Value:
        if not tensor.name and not isinstance(tensor, Constant):
            return None
        if isinstance(tensor, Constant):
            return self._blueprint.constants[tensor]
        if tensor not in self._values:
            value, self._reads[tensor] = self._given[tensor], None
            kind = self._blueprint.describe(tensor, value)
            if kind is None:
                raise UntraceableError("kernels cannot read such a value")
            if kind == "default":
                self._values[tensor] = value
            elif tensor in self._blueprint.steering and isinstance(value, np.ndarray):
                self._values[tensor] = np.array(value, tensor.dtype or value.dtype)
            else:
                self._values[tensor] = Traced(self._xp, self._new_input(tensor, value))
        return self._values[tensor]

    def _new_input(self, tensor: Tensor, value: Value) -> Load:
        shape, dtype = marked(value.shape, tensor.shape), tensor.dtype or value.dtype
        buffer = Buffer(self._output_type(dtype) if self._fixed else value.dtype, math.prod(shape))
        self._inputs[tensor] = Load(buffer, dtype, shape, dense_strides(shape))
        return self._inputs[tensor]

    def _trace_node(self, position: int) -> bool:
        """False if the node needs on the host what this stage computes on the device."""
        blueprint = self._blueprint
        node, operator, keywords = (
            blueprint.nodes[position],
            blueprint.operators[position],
            blueprint.keywords[position],
        )
        inputs = [self._fetch(tensor) for tensor in node.inputs]
        for index in operator.host:
            if index < len(inputs) and isinstance(inputs[index], Traced):
                inputs[index] = on_host(inputs[index].expr)
                if inputs[index] is None:
                    return False
        lineage = (name for tensor in node.inputs for name in self._lineage.get(tensor, ()))
        self._builder.nodes = tuple(dict.fromkeys([*lineage, node.name or node.outputs[0].name]))
        if self._stays_on_host(node, inputs):
            results = operator.run(np, inputs, keywords)
        else:
            results = self._run_traced(position, inputs)
        pairs = [(tensor, result) for tensor, result in zip(node.outputs, results, strict=False) if tensor.is_used]
        if not all(isinstance(result, Traced | np.ndarray) for _, result in pairs):
            raise UntraceableError("a result is no tensor")
        self._values |= {tensor: self._settled(tensor, result) for tensor, result in pairs}
        return True

    def _stays_on_host(self, node: Node, inputs: list[Value]) -> bool:
        if any(isinstance(value, Traced) for value in inputs):
            return False
        if any(tensor in self._blueprint.steering for tensor in node.outputs):
            return True
        sizes = [value.size for value in inputs if value is not None]
        return not node.is_op(*_GENERATORS) and max(sizes, default=0) <= HOST_ELEMENTS

    def _run_traced(self, position: int, inputs: list[Value]) -> tuple[Value, ...]:
        blueprint = self._blueprint
        node, operator, keywords = blueprint.nodes[position], blueprint.traced[position], blueprint.keywords[position]
        if node.is_op("Concat") and (joined := self._joined(node, inputs)):
            return (Traced(self._xp, joined),)
        all_on_host = not any(isinstance(value, Traced) for value in inputs)
        for index, value in enumerate(inputs):
            if (
                isinstance(value, np.ndarray)
                and index not in operator.host
                and (all_on_host or value.size > HOST_ELEMENTS)
            ):
                inputs[index] = self._xp.traced(value)
        if node.is_op(*_RESHAPES):  # the target is found on a stand-in, so that its sizes can be marked
            stand_in = np.broadcast_to(False, inputs[0].shape)
            shape = operator.run(np, [stand_in, *inputs[1:]], keywords)[0].shape
            return (inputs[0].reshape(marked(shape, node.outputs[0].shape)),)
        return operator.run(self._xp, inputs, keywords)

    def _settled(self, tensor: Tensor, value: Value) -> Value:
        """The value as its readers get it: still an expression if they fuse it, and else in memory."""
        if not isinstance(value, Traced):
            return value
        expr = _with_marks(value.expr, marked(value.shape, tensor.shape))
        shared = tensor not in self._blueprint.fused and not operations.is_cheap(expr)
        if tensor.is_output and (not operations.is_cheap(expr) or not tensor.outputs):
            expr = self._result(tensor, expr)
        elif (shared or expr.heavy) and (slot := self._slot(tensor, expr)):
            self._builder.write(expr, slot)
            self._placed.add(tensor)
            expr = slot
        elif shared:
            expr = self._builder.realize(expr)
        if not isinstance(expr, Load) or expr.pending:
            self._lineage[tensor] = self._builder.nodes
        return Traced(self._xp, expr)

    def _slot(self, tensor: Tensor, expr: Expr) -> Load | None:
        if (slot := self._blueprint.slots.get(tensor)) is None:
            return None
        if slot.whole not in self._wholes:
            like = Scalar(0, expr.dtype, (*expr.shape[: slot.axis], slot.length, *expr.shape[slot.axis + 1 :]))
            like.half, like.wide = expr.half, expr.wide
            self._wholes[slot.whole] = self._builder.allocate(like, order=movement.memory_order(expr))
        place = movement.narrow(self._wholes[slot.whole], slot.axis, slot.start, expr.shape[slot.axis])
        return place if place.shape == expr.shape and (place.wide or not expr.wide) else None

    def _joined(self, node: Node, inputs: list[Value]) -> Load | None:
        """Complete the buffer that some of a Concat's parts were written into."""
        slots = [self._blueprint.slots.get(tensor) for tensor in node.inputs]
        first, start = slots[0], slots[0].start if slots[0] else 0
        if first is None or first.whole not in self._wholes or first.axis != node.attrs["axis"] % inputs[0].ndim:
            return None
        parts = []
        for tensor, slot, value in zip(node.inputs, slots, inputs, strict=True):
            expr = self._xp.lift(value)
            place = self._slot(tensor, expr) if slot and (slot.whole, slot.start) == (first.whole, start) else None
            if place is None:
                return None
            parts.append((tensor, expr, place))
            start += expr.shape[first.axis]
        for tensor, expr, place in parts:
            if tensor not in self._placed:
                self._builder.write(expr, place)
                self._placed.add(tensor)
        if node.outputs[0] in self._blueprint.slots and self._blueprint.slots[node.outputs[0]].whole is first.whole:
            self._placed.add(node.outputs[0])
        return movement.narrow(self._wholes[first.whole], first.axis, first.start, start - first.start)

    def _result(self, tensor: Tensor, expr: Expr) -> Load:
        """`expr` in a dense buffer of its own."""
        dtype = self._output_type(expr.dtype) if tensor.is_output and not self._is_read_later(tensor) else expr.dtype
        if dtype not in DEVICE_TYPES:
            raise UntraceableError(f"arrays on the device have no type {dtype}")
        view = pending_view(expr)
        rows_in_order = view is not None and movement.memory_order(view) == list(range(len(view.shape)))
        if view and rows_in_order and self._fixed and expr.shape[-1:] > (_PADDED_OUTPUT_FROM,):
            out = Load(Buffer(dtype, view.buffer.size, owns_gaps=True), expr.dtype, expr.shape, view.strides)
        else:
            out = self._builder.allocate(expr, dtype)
        if not self._is_whole_buffer(expr, out):
            self._builder.write(expr, out)
            expr.stored = out if expr.heavy else None
            expr = out
        assert isinstance(expr, Load)
        self._results[tensor] = expr
        return expr

    def _is_whole_buffer(self, expr: Expr, like: Load) -> bool:
        if not isinstance(expr, Load) or expr.pending or expr.buffer.contents:
            return False
        if any(view.buffer is expr.buffer for view in (*self._inputs.values(), *self._results.values())):
            return False
        return (expr.buffer.dtype, expr.strides, expr.offset) == (like.buffer.dtype, like.strides, 0)

    def _is_read_later(self, tensor: Tensor) -> bool:
        """Operators that run by themselves need the declared type. A binding's one stage has none."""
        return bool(tensor.outputs) and not self._fixed

    def _collect(self, stage: Stage, *, whole: bool) -> None:
        blueprint = self._blueprint
        wanted = [t for t in self._values if blueprint.last_read.get(t, -1) >= stage.stop and t not in self._reads]
        for tensor in blueprint.graph.outputs if whole and self._fixed else wanted:
            value = self._fetch(tensor)
            self._builder.nodes = self._lineage.get(tensor, ())
            if tensor in self._results:
                continue
            if isinstance(value, Traced) and value.dtype not in DEVICE_TYPES:
                stage.host_results[tensor] = on_host(value.expr)
            elif isinstance(value, Traced) or (self._fixed and value.dtype in DEVICE_TYPES):
                self._result(tensor, self._xp.lift(value))
            else:
                stage.host_results[tensor] = value
        stage.reads, stage.inputs, stage.results = tuple(self._reads), self._inputs, self._results
        stage.steps = _needed(self._builder.steps, {view.buffer for view in self._results.values()})


def _with_marks(expr: Expr, shape: Sizes) -> Expr:
    """Arithmetic on the host forgets which sizes vary; inference still knows."""
    if all(
        isinstance(have, Varying) == isinstance(want, Varying) for have, want in zip(expr.shape, shape, strict=True)
    ):
        return expr
    return movement.remap(expr, shape, movement.identity(len(shape)))


def _needed(steps: list[Step], buffers: set[Any]) -> list[Step]:
    kept = []
    for step in reversed(steps):
        if not buffers.isdisjoint(step.launch.writes):
            buffers.update(step.launch.reads)
            kept.append(step)
    return kept[::-1]
