"""Traces a run of nodes, for given shapes, into launches.

A stage ends where a size depends on data that the device holds, or at an operator that cannot be traced.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_opt.rewriter import Constant, Node, Tensor
from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.rewriter.inference import BAD_ARGUMENTS
from onnx_opt.rewriter.ir.dtypes import INT8, INT64, Array, DType
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.blueprint import DEFAULT, Blueprint, Call
from onnx_opt.runtime.cuda.joins import Joins
from onnx_opt.runtime.cuda.layers import Layer, Repeater, name_of
from onnx_opt.runtime.cuda.products import attention
from onnx_opt.runtime.cuda.trace import movement, operations
from onnx_opt.runtime.cuda.trace.arrays import Traced
from onnx_opt.runtime.cuda.trace.builder import Builder, Context, Step, pending_view
from onnx_opt.runtime.cuda.trace.expressions import (
    DEVICE_TYPES,
    NIBBLES,
    Buffer,
    Expr,
    Iota,
    Load,
    Scalar,
    UntraceableError,
)
from onnx_opt.runtime.cuda.trace.namespace import Tracer
from onnx_opt.runtime.cuda.trace.sizes import Sizes, Varying, dense_strides, marked
from onnx_opt.runtime.cuda.trace.weights import on_host

HOST_ELEMENTS = 4096
"""Arithmetic on constants and shapes stays on the host up to this size."""
_GENERATORS = ("Range", "ConstantOfShape", "Expand", "Tile")
_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_PADDED_OUTPUT_FROM = 1024
_LARGEST_SIZE = 2**30


@dataclass
class Stage:
    stop: int
    """The position of the first node that it leaves."""
    obstacle: str
    """Why that node must run by itself, if it must."""
    steps: list[Step]
    reads: tuple[Tensor, ...]
    inputs: dict[Tensor, Load]
    results: dict[Tensor, Load]
    host_results: dict[Tensor, Value]
    tuned: bool = False

    @property
    def blocked(self) -> bool:
        return bool(self.obstacle)


class _NeededOnHostError(Exception):
    """A node needs on the host what this stage computes on the device."""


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
        self._xp, self._joins = Tracer(self._builder), Joins(self._builder, blueprint.slots)
        self._repeater = Repeater(self._builder, blueprint.constants)
        self._values: dict[Tensor, Value] = {}
        self._reads: dict[Tensor, None] = {}
        self._inputs: dict[Tensor, Load] = {}
        self._lineage: dict[Tensor, tuple[str, ...]] = {}
        self._results: dict[Tensor, Load] = {}

    def trace(self, start: int) -> Stage:
        with np.errstate(all="ignore"):
            stop, obstacle = self._advance(start)
            host_results = self._collect(stop)
        steps = _needed(self._builder.steps, {view.buffer for view in self._results.values()})
        return Stage(stop, obstacle, steps, tuple(self._reads), self._inputs, self._results, host_results)

    def _advance(self, start: int) -> tuple[int, str]:
        calls, position, layer = self._blueprint.calls, start, None
        while position < len(calls):
            if calls[position].is_eager:
                return position, "it is never traced"
            layer = (begun := self._blueprint.layers.get(position)) or layer
            try:
                if begun and self._repeats(begun):
                    position = begun.stop
                    continue
                self._trace_node(calls[position])
            except _NeededOnHostError:
                return position, "a size inside it depends on data" * (position == start)
            except OnnxOptError:
                raise
            # A user's operator may use anything of NumPy. A real fault in the inputs is reported when the node runs.
            except (UntraceableError, AttributeError, KeyError, *BAD_ARGUMENTS) as error:
                return position, repr(error)
            position += 1
            if layer and position == layer.stop:
                self._repeater.record(layer, [self._values[tensor] for tensor in layer.results])
        return position, ""

    def _repeats(self, layer: Layer) -> bool:
        views = self._repeater.repeat(layer, [self._values.get(tensor) for tensor in layer.operands])
        if views is not None:
            self._values |= {tensor: Traced(self._xp, view) for tensor, view in zip(layer.results, views, strict=True)}
        return views is not None

    def _fetch(self, tensor: Tensor) -> Value:
        if isinstance(tensor, Constant):
            return self._blueprint.constants[tensor]
        if not tensor.name:
            return None
        if tensor not in self._values:
            value, self._reads[tensor] = self._given[tensor], None
            kind = self._blueprint.describe(tensor, value)
            if kind is None:
                raise UntraceableError("kernels cannot read such a value")
            if kind == DEFAULT:
                self._values[tensor] = value
            elif tensor in self._blueprint.keyed and isinstance(value, np.ndarray):
                self._values[tensor] = np.array(value, tensor.dtype or value.dtype)
            else:
                self._values[tensor] = Traced(self._xp, self._new_input(tensor, value))
        return self._values[tensor]

    def _new_input(self, tensor: Tensor, value: Value) -> Load:
        shape, dtype = marked(value.shape, tensor.shape), tensor.dtype or value.dtype
        buffer = Buffer(self._output_type(dtype) if self._fixed else value.dtype, math.prod(shape))
        self._inputs[tensor] = Load(buffer, dtype, shape, dense_strides(shape))
        return self._inputs[tensor]

    def _trace_node(self, call: Call) -> None:
        node, inputs = call.node, [self._fetch(tensor) for tensor in call.node.inputs]
        for index in call.operator.host:
            if index < len(inputs) and isinstance(inputs[index], Traced):
                inputs[index] = on_host(inputs[index].expr)
                if inputs[index] is None:
                    raise _NeededOnHostError
        lineage = (name for tensor in node.inputs for name in self._lineage.get(tensor, ()))
        self._builder.nodes = tuple(dict.fromkeys([*lineage, name_of(node)]))
        results: Sequence[Value]
        if call.branches:
            graph, calls = call.branches[bool(inputs[0].reshape(()))]
            for inner in calls:
                self._trace_node(inner)
            results = [self._fetch(tensor) for tensor in graph.outputs]
        elif self._stays_on_host(node, inputs):
            results = call.operator.run(np, inputs, call.keywords)
        else:
            results = self._run_traced(call, inputs)
        pairs = [(tensor, results[at]) for at, tensor in enumerate(node.outputs) if tensor.is_used]
        if not all(isinstance(result, Traced | np.ndarray) for _, result in pairs):
            raise UntraceableError("a result is no tensor")
        self._values |= {tensor: self._settled(tensor, result) for tensor, result in pairs}

    def _stays_on_host(self, node: Node, inputs: list[Value]) -> bool:
        if any(isinstance(value, Traced) for value in inputs):
            return False
        if any(tensor in self._blueprint.steering for tensor in node.outputs):
            return True
        sizes = [value.size for value in inputs if value is not None]
        if node.is_op("Gather") and inputs[0].size:  # a few rows of a small table can be many elements
            sizes.append(inputs[0].size // inputs[0].shape[node.attrs.get("axis", 0)] * inputs[1].size)
        return not node.is_op(*_GENERATORS) and max(sizes, default=0) <= HOST_ELEMENTS

    def _run_traced(self, call: Call, inputs: list[Value]) -> tuple[Value, ...]:
        node, xp = call.node, self._xp
        begun = node.is_op("Concat") and self._joins.is_begun(node)
        if begun and (joined := self._joins.complete(node, [*map(xp.lift, inputs)])):
            return (Traced(xp, joined),)
        all_on_host = not any(isinstance(value, Traced) for value in inputs)
        for index, (tensor, value) in enumerate(zip(node.inputs, inputs, strict=True)):
            if not isinstance(value, np.ndarray) or index in call.traced.host:
                continue
            if not isinstance(tensor, Constant) and _is_size(value):
                inputs[index] = Traced(xp, Scalar(Varying(value.item()), INT64, value.shape))
            elif all_on_host or value.size > HOST_ELEMENTS:
                inputs[index] = xp.traced(value)
        if node.is_op(*_RESHAPES):  # the target is found on a stand-in, so that its sizes can be marked
            stand_in = np.broadcast_to(False, inputs[0].shape)
            shape = call.traced.run(np, [stand_in, *inputs[1:]], call.keywords)[0].shape
            return (inputs[0].reshape(marked(shape, node.outputs[0].shape)),)
        results = call.traced.run(xp, inputs, call.keywords)
        if (
            node.is_op("Range")
            and not isinstance(node.inputs[0], Constant)
            and isinstance(steps := results[0].expr, Iota)
        ):
            return (Traced(xp, Iota(steps.shape, steps.strides, Varying(steps.offset))),)
        return results

    def _settled(self, tensor: Tensor, value: Value) -> Value:
        """The value as its readers get it: still an expression if they fuse it, and else in memory."""
        if not isinstance(value, Traced):
            return value
        expr = _with_marks(value.expr, marked(value.shape, tensor.shape))
        cheap = operations.is_cheap(expr)
        shared = not cheap and (tensor not in self._blueprint.fused or expr.depth > operations.DEEPEST)
        if tensor in self._blueprint.outputs and not (cheap and tensor.outputs):
            expr = self._result(tensor, expr)
        elif (shared or expr.heavy) and (place := self._joins.place(tensor, expr)):
            expr = place
        elif shared and tensor in self._blueprint.masks:
            expr = attention.quick_to_read(self._builder, expr)
        elif shared:
            expr = self._builder.realize(expr)
        if not isinstance(expr, Load) or expr.pending:
            self._lineage[tensor] = self._builder.nodes
        return Traced(self._xp, expr)

    def _result(self, tensor: Tensor, expr: Expr) -> Load:
        """`expr` in a dense buffer of its own. What nodes read later keeps its type, unless a binding fixes it."""
        exchanged = tensor in self._blueprint.outputs and (self._fixed or not tensor.outputs)
        dtype = INT8 if expr.dtype in NIBBLES else self._output_type(expr.dtype) if exchanged else expr.dtype
        view = pending_view(expr)
        rows_in_order = view is not None and movement.memory_order(view) == list(range(len(view.shape)))
        if view and rows_in_order and self._fixed and expr.shape[-1:] > (_PADDED_OUTPUT_FROM,):
            out = Load(Buffer(dtype, view.buffer.size, owns_gaps=True), expr.dtype, expr.shape, view.strides)
        else:
            out = self._builder.allocate(expr, dtype)
        if isinstance(expr, Load) and self._is_whole_buffer(expr, out):
            out = expr
        else:
            self._builder.write(expr, out)
            expr.stored = out if expr.heavy else None
        self._results[tensor] = out
        return out

    def _is_whole_buffer(self, view: Load, like: Load) -> bool:
        if view.pending or view.buffer.contents:
            return False
        if any(other.buffer is view.buffer for other in (*self._inputs.values(), *self._results.values())):
            return False
        return (view.buffer.dtype, view.strides, view.offset) == (like.buffer.dtype, like.strides, 0)

    def _collect(self, stop: int) -> dict[Tensor, Value]:
        """Write what is needed after the stage, and return the part of it that the host has."""
        blueprint, host_results = self._blueprint, {}
        wanted = [t for t in self._values if blueprint.last_read.get(t, -1) >= stop and t not in self._reads]
        for tensor in blueprint.graph.outputs if self._fixed and stop == len(blueprint.calls) else wanted:
            if tensor in self._results:
                continue
            value, self._builder.nodes = self._fetch(tensor), self._lineage.get(tensor, ())
            if isinstance(value, Traced) or (self._fixed and value.dtype in DEVICE_TYPES):
                self._result(tensor, self._xp.lift(value))
            else:
                host_results[tensor] = value
        return host_results


def _is_size(value: Array) -> bool:
    """Whether it looks like the length of a cache, which kernels must take as an argument."""
    return value.size == 1 and value.dtype == INT64 and abs(value.item()) < _LARGEST_SIZE


def _with_marks(expr: Expr, shape: Sizes) -> Expr:
    """Arithmetic on the host forgets which sizes vary; inference still knows."""
    if all(type(have) is type(want) for have, want in zip(expr.shape, shape, strict=True)):
        return expr
    return movement.remap(expr, shape, movement.identity(len(shape)))


def _needed(steps: list[Step], buffers: set[Buffer]) -> list[Step]:
    kept = []
    for step in reversed(steps):
        if not buffers.isdisjoint(step.launch.writes):
            buffers.update(step.launch.reads)
            kept.append(step)
    return kept[::-1]
