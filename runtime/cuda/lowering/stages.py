"""Lowers a run of nodes to the kernels that compute it.

A stage ends at a node that needs on the host a size that the device holds, or whose lowering declines.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from onnx_opt.rewriter import Constant, Node, Tensor
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Shape, Sym
from onnx_opt.rewriter.ir.dtypes import INT8, INT64, DType
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cpu.interpreter import failure_of
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import (
    DEVICE_TYPES,
    NIBBLES,
    Buffer,
    DeclinedError,
    Expr,
    Load,
    pending_view,
)
from onnx_opt.runtime.cuda.ir.guards import PinnedError, ShapeEnv
from onnx_opt.runtime.cuda.ir.program import COUNTS, SizeArray
from onnx_opt.runtime.cuda.ir.sizes import dense_strides
from onnx_opt.runtime.cuda.ir.weights import on_host
from onnx_opt.runtime.cuda.lowering import attention, few_rows, host, operations, registry
from onnx_opt.runtime.cuda.lowering.analysis import DEFAULT, Call, GraphAnalysis, holds_sizes
from onnx_opt.runtime.cuda.lowering.arrays import Traced
from onnx_opt.runtime.cuda.lowering.batches import batched
from onnx_opt.runtime.cuda.lowering.builder import Builder, Context, Task
from onnx_opt.runtime.cuda.lowering.joins import Joins
from onnx_opt.runtime.cuda.lowering.namespace import Tracer
from onnx_opt.runtime.cuda.lowering.padded import branches, rules
from onnx_opt.runtime.cuda.lowering.padded.counts import CountArray, Counts, NeededOnHostError, Padded, is_counted_value
from onnx_opt.runtime.cuda.lowering.requests import Request
from onnx_opt.runtime.cuda.lowering.state import State, bundled, write_back
from onnx_opt.runtime.cuda.schedule.statistics import Statistics

HOST_ELEMENTS = 4096
"""Arithmetic on constants and shapes stays on the host up to this size."""
_GENERATORS = ("Range", "ConstantOfShape", "Expand", "Tile")
_PADDED_OUTPUT_FROM = 1024
_MOST_PASSES = 3


class Mode(Enum):
    RANGED = auto()
    """For every request that passes the guards."""
    PINNED = auto()
    """The same, for one node whose code depends on the value of a size."""
    EXACT = auto()
    """For the very sizes of the request at hand."""
    BOUND = auto()
    """The same, with inputs and results that a binding hands to the caller."""


@dataclass(frozen=True, eq=False)
class Source:
    """A graph to lower. `output_type` gives the type in which a graph output is stored."""

    analysis: GraphAnalysis
    context: Context
    output_type: Callable[[DType], DType]
    state: State = field(default_factory=State)


@dataclass(frozen=True)
class End:
    stop: int
    """The position of the first node that the stage leaves."""
    reason: str = ""
    runs_alone: bool = False
    """Whether that node cannot begin the next stage."""
    needs_pinning: bool = False


@dataclass(frozen=True)
class Stage:
    mode: Mode
    start: int
    end: End
    env: ShapeEnv
    request: Request
    tasks: list[Task]
    statistics: list[Statistics]
    notes: tuple[tuple[str, str], ...]
    inputs: dict[Tensor, Load]
    state: dict[Buffer, Tensor]
    results: dict[Tensor, Load]
    padded: dict[Tensor, dict[int, int]]
    host_results: dict[Tensor, Value]


def lower(source: Source, start: int, values: Mapping[Tensor, Value], mode: Mode) -> Stage:
    """What a pass learns of equal sizes makes the next one's kernels simpler."""
    env = ShapeEnv(may_pin=mode is Mode.PINNED)
    request = Request(source.analysis, env, values, is_symbolic=mode in (Mode.RANGED, Mode.PINNED))
    for _ in range(_MOST_PASSES):
        known = len(env.aliases)
        env.forget_guards()
        with np.errstate(all="ignore"):
            stage = _Pass(source, env, request, mode).run(start)
        if len(env.aliases) == known:
            break
    if stage.end.needs_pinning and stage.end.stop == start:
        return lower(source, start, values, Mode.PINNED)
    return stage


class _Pass:
    def __init__(self, source: Source, env: ShapeEnv, request: Request, mode: Mode) -> None:
        self._analysis = source.analysis
        self._output_type = source.output_type
        self._state = source.state
        self._state_buffers: dict[Buffer, Tensor] = {}
        self._float32_tensors = source.context.float32_tensors
        self._env = env
        self._request = request
        self._mode = mode
        self._builder = Builder(source.context, env)
        self._xp = Tracer(self._builder)
        self._counts = Counts(self._xp)
        self._joins = Joins(self._builder, self._analysis.slots)
        self._values: dict[Tensor, Value] = {}
        self._inputs: dict[Tensor, Load] = {}
        self._results: dict[Tensor, Load] = {}
        self._padded: dict[Tensor, Shape] = {}
        self._lineage: dict[Tensor, tuple[str, ...]] = {}

    def run(self, start: int) -> Stage:
        end = self._advance(start)
        host_results = {}
        if not self._state.updates:
            host_results = self._collect(end.stop)
        elif end.stop == len(self._analysis.calls):
            self._update_state()
        padded = self._write_counts()
        written = {*self._state_buffers, *(view.buffer for view in self._results.values())}
        tasks = _needed(self._builder.tasks, written)
        # A step of a few tokens is all launches. Elsewhere, small kernels run side by side on streams.
        tasks = bundled(self._builder, tasks) if self._state.updates else batched(self._builder.context.target, tasks)
        return Stage(
            mode=self._mode,
            start=start,
            end=end,
            env=self._env,
            request=self._request,
            tasks=tasks,
            statistics=self._builder.statistics,
            notes=tuple(self._builder.notes),
            inputs=self._inputs,
            state=self._state_buffers,
            results=self._results,
            padded=padded,
            host_results=host_results,
        )

    def _update_state(self) -> None:
        """The request gives each output's array as that output's value."""
        pairs = []
        for output, source in self._state.updates.items():
            target = self._xp.lift(self._fetch(source)) if source in self._state.resident else self._state_view(output)
            assert isinstance(target, Load)
            pairs.append((self._counts.array(self._fetch(output)).expr, target))
        self._builder.nodes = ("the next state",)
        write_back(self._builder, pairs)

    def _advance(self, start: int) -> End:
        calls = self._analysis.calls
        for position in range(start, len(calls)):
            call = calls[position]
            label = call.node.label
            if call.obstacle:
                return End(position, f"{label} runs by itself: {call.obstacle}", runs_alone=True)
            if self._mode is Mode.PINNED and position > start:
                return End(position, f"{calls[start].node.label} is compiled for each value of a size")
            try:
                self._lower(call)
            except NeededOnHostError:
                return End(position, f"{label} needs on the host a size that the device computes", position == start)
            except PinnedError as declined:
                return End(position, f"{label} gets programs of its own: {declined}", needs_pinning=True)
            except DeclinedError as declined:
                return End(position, f"{label} runs by itself: {declined}", runs_alone=True)
            except (ValueError, IndexError, ZeroDivisionError) as error:  # how definitions refuse their inputs
                raise failure_of(call.node, error) from error
        return End(len(calls))

    def _fetch(self, tensor: Tensor) -> Value:
        if isinstance(tensor, Constant):
            return self._analysis.constants[tensor]
        if tensor.name and tensor not in self._values:
            self._values[tensor] = self._read(tensor)
        return self._values.get(tensor)

    def _read(self, tensor: Tensor) -> Value:
        sizes = self._request.read(tensor)
        value = self._request.values[tensor]
        form = self._request.forms[tensor]
        if form is None:
            raise DeclinedError("kernels cannot read one of its inputs")
        if form is DEFAULT:
            return value
        dtype = tensor.dtype or value.dtype
        if self._analysis.is_keyed(tensor, value):
            elements = np.array(sizes, object).reshape(value.shape) if holds_sizes(value) else value
            return host.holding(elements, dtype)
        if tensor in self._state.resident:
            view = self._state_view(tensor)
            if self._state.is_updated_in_place(tensor):
                self._builder.writable.add(view.buffer)
            return Traced(self._xp, view)
        buffer = Buffer(self._output_type(dtype) if self._mode is Mode.BOUND else value.dtype, dims.volume(sizes))
        self._inputs[tensor] = Load(buffer, dtype, tuple(sizes), dense_strides(sizes))
        return Traced(self._xp, self._inputs[tensor])

    def _state_view(self, tensor: Tensor) -> Load:
        sizes = self._request.read(tensor)
        buffer = Buffer(self._request.values[tensor].dtype, dims.volume(sizes), is_state=True)
        self._state_buffers[buffer] = tensor
        return Load(buffer, tensor.dtype or buffer.dtype, tuple(sizes), dense_strides(sizes))

    def _lower(self, call: Call) -> None:
        node = call.node
        inputs = [self._fetch(tensor) for tensor in node.inputs]
        for index in call.definition.host:
            if index < len(inputs) and isinstance(inputs[index], Traced):
                inputs[index] = on_host(inputs[index].expr)
                if inputs[index] is None:
                    raise NeededOnHostError
        lineage = (name for tensor in node.inputs for name in self._lineage.get(tensor, ()))
        name = node.name or node.outputs[0].name
        self._builder.nodes = tuple(dict.fromkeys([*lineage, name]))
        self._choose_precision(node)
        tasks_before = len(self._builder.tasks)
        results: Sequence[Value] | None
        if call.branches:
            results = self._branch(call, inputs[0])
        elif (results := self._on_host(call, inputs)) is None:
            ordinary = functools.partial(self._on_device, call)
            wanted = self._analysis.wanted_rows.get(node.outputs[0])
            site = rules.Site(self._xp, self._counts, node, call.definition, inputs, call.keywords, ordinary, wanted)
            results = rules.lower(site)
        if len(self._builder.tasks) > tasks_before:  # those kernels have taken over the nodes before this one
            self._builder.nodes = (name,)
        pairs = [(tensor, results[at]) for at, tensor in enumerate(node.outputs) if tensor.is_used]
        if not all(isinstance(result, Traced | Padded | CountArray | SizeArray | np.ndarray) for _, result in pairs):
            raise DeclinedError("a result is no tensor")
        self._values |= {tensor: self._settled(tensor, result) for tensor, result in pairs}

    def _branch(self, call: Call, condition: Value) -> Sequence[Value]:
        def results(taken: bool) -> list[Value]:
            graph, calls = call.branches[taken]
            for inner in calls:
                self._lower(inner)
            return [self._fetch(tensor) for tensor in graph.outputs]

        if isinstance(condition, CountArray):
            return branches.either(self._counts, condition, results)
        rules.require(not isinstance(condition, Padded))
        return results(bool(condition.reshape(())))

    def _choose_precision(self, node: Node) -> None:
        self._take_operands(node.inputs[: 3 if node.is_op("Attention") else 2])
        self._builder.sums_may_overflow = not self._float32_tensors.isdisjoint(node.outputs)

    def _take_operands(self, factors: Sequence[Tensor]) -> None:
        is_narrow = self._float32_tensors.isdisjoint(factors)
        self._builder.narrow = self._builder.context.narrow if is_narrow else None

    def _on_host(self, call: Call, inputs: list[Value]) -> Sequence[Value] | None:
        node = call.node
        if any(isinstance(value, Traced) or is_counted_value(value) for value in inputs):
            return None
        steers = any(tensor in self._analysis.steering for tensor in node.outputs)
        if any(isinstance(value, SizeArray) for value in inputs):
            if node.is_op("Shape", "Size"):
                return None
            return host.compute(self._env, node, call.definition, inputs, call.keywords, steers=steers)
        return call.definition.run(np, inputs, call.keywords) if steers or _is_small(node, inputs) else None

    def _on_device(self, call: Call, inputs: list[Value]) -> Sequence[Value]:
        node = call.node
        xp = self._xp
        begun = node.is_op("Concat") and self._joins.is_begun(node)
        if begun and (joined := self._joins.complete(node, [*map(xp.lift, inputs)])):
            return (Traced(xp, joined),)
        all_on_host = not any(isinstance(value, Traced) for value in inputs)
        for index, value in enumerate(inputs):
            is_lifted = isinstance(value, np.ndarray) and (all_on_host or value.size > HOST_ELEMENTS)
            if index in call.definition.host:
                inputs[index] = value if registry.has_lowering(node) else host.pinned(self._env, value)
            elif isinstance(value, SizeArray) or is_lifted:
                inputs[index] = xp.traced(value)
        return call.lowering.run(xp, inputs, call.keywords)

    def _settled(self, tensor: Tensor, value: Value, *, may_join: bool = True) -> Value:
        """The value as its readers get it: still an expression if they fuse it, and else in memory."""
        if isinstance(value, Padded):
            if tensor in self._state.updates:
                raise DeclinedError("the size of a state depends on data")
            self._padded[tensor] = value.sizes
            return Padded(self._settled(tensor, value.array, may_join=False), value.sizes)
        if not isinstance(value, Traced):
            return value
        expr = value.expr
        if tensor in self._float32_tensors and not isinstance(expr, Load):
            expr.may_overflow_fp16 = True
        cheap = operations.is_cheap(expr)
        self._take_operands([tensor])
        is_staged = tensor in self._analysis.first_factors and few_rows.can_stage(self._builder, expr)
        shared = not cheap and not is_staged and (tensor not in self._analysis.fused or expr.depth > operations.DEEPEST)
        is_result = tensor in self._analysis.outputs and tensor not in self._state.updates
        if is_result and not (cheap and tensor.outputs):
            expr = self._result(tensor, expr)
        elif may_join and (shared or expr.heavy) and (place := self._joins.place(tensor, expr)):
            expr = place
        elif shared and tensor in self._analysis.masks:
            expr = attention.quick_to_read(self._builder, expr)
        elif shared:
            expr = self._builder.realize(expr)
        if not isinstance(expr, Load) or expr.pending:
            self._lineage[tensor] = self._builder.nodes
        return Traced(self._xp, expr)

    def _result(self, tensor: Tensor, expr: Expr) -> Load:
        """`expr` in a dense buffer of its own. What nodes read later keeps its type, unless a binding fixes it."""
        is_bound = self._mode is Mode.BOUND
        exchanged = tensor in self._analysis.outputs and (is_bound or not tensor.outputs)
        dtype = INT8 if expr.dtype in NIBBLES else self._output_type(expr.dtype) if exchanged else expr.dtype
        view = pending_view(expr)
        if view and is_bound and _has_long_rows(view):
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
        analysis = self._analysis
        is_bound = self._mode is Mode.BOUND
        host_results = {}
        wanted = [t for t in self._values if analysis.last_read.get(t, -1) >= stop and t not in self._request.forms]
        for tensor in analysis.graph.outputs if is_bound and stop == len(analysis.calls) else wanted:
            if tensor in self._results:
                continue
            value = self._fetch(tensor)
            self._builder.nodes = self._lineage.get(tensor, (tensor.name,))
            if isinstance(value, Traced) or is_counted_value(value) or (is_bound and value.dtype in DEVICE_TYPES):
                self._result(tensor, self._counts.array(value).expr)
            else:
                host_results[tensor] = value
        return host_results

    def _write_counts(self) -> dict[Tensor, dict[int, int]]:
        """One more result gives the true sizes of those with padding. Returns each counted axis's cell in it."""
        cells: dict[Dim, int] = {}
        padded = {
            tensor: {axis: cells.setdefault(sizes[axis], len(cells)) for axis in self._counts.axes(sizes)}
            for tensor, sizes in self._padded.items()
            if tensor in self._results
        }
        if cells:
            self._builder.nodes = ("the results' sizes",)
            self._result(COUNTS, self._counts.array(self._counts.holding([*cells], INT64)).expr)
        return padded


def _is_small(node: Node, inputs: list[Value]) -> bool:
    sizes = [value.size for value in inputs if value is not None]
    if node.is_op("Gather") and inputs[0].size:  # a few rows of a small table can be many elements
        sizes.append(inputs[0].size // inputs[0].shape[node.attrs.get("axis", 0)] * inputs[1].size)
    return not node.is_op(*_GENERATORS) and max(sizes, default=0) <= HOST_ELEMENTS


def _has_long_rows(view: Load) -> bool:
    if not view.shape or isinstance(view.shape[-1], Sym):
        return False
    return view.shape[-1] > _PADDED_OUTPUT_FROM and movement.memory_order(view) == list(range(len(view.shape)))


def _needed(tasks: list[Task], buffers: set[Buffer]) -> list[Task]:
    kept = []
    for task in reversed(tasks):
        if not buffers.isdisjoint(task.choice.writes):
            buffers.update(task.choice.reads)
            kept.append(task)
    return kept[::-1]
