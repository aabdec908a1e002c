"""Runs a graph as a series of stages, each planned once for its inputs' shapes and then replayed."""

from __future__ import annotations

import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping

from onnx_opt.rewriter import Constant, Graph, Tensor
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.ir.dtypes import FLOAT32, DType
from onnx_opt.rewriter.ops.registry import Body, Value
from onnx_opt.runtime.cuda import eager, fusion
from onnx_opt.runtime.cuda.blueprint import DEFAULT, Blueprint, Call
from onnx_opt.runtime.cuda.collector import collector_paused
from onnx_opt.runtime.cuda.device import Device, Memory
from onnx_opt.runtime.cuda.plan import Plan
from onnx_opt.runtime.cuda.stages import HOST_ELEMENTS, Stage, StageTracer
from onnx_opt.runtime.cuda.trace.builder import Context

MOST_PLANS = 256
_GROWTH = 1.5


class Workshop:
    """What the programs of one Session share: the device, the cache of plans and the arena that they take turns in."""

    def __init__(self, device: Device, context: Context) -> None:
        self.device, self.context = device, context
        self.plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self.check_indices = False
        """Whether a plan that has run since this was cleared can meet an index out of range."""
        self.observe: Callable[[Plan], None] | None = None
        self._arena: Memory | None = None

    def arena(self, size: int) -> Memory:
        """Plans keep the arena that they were captured in, so it grows in steps that bound the sum of them all."""
        if self._arena is None or self._arena.size < size:
            try:
                self._arena = self.device.allocate(max(size, int(self._arena.size * _GROWTH) if self._arena else 0))
            except MemoryError:
                self.forget_plans()
                self._arena = self.device.allocate(size)
        return self._arena

    def forget_plans(self) -> None:
        self.plans.clear()
        self._arena = None

    def finish(self) -> None:
        """Let the next work use any stream, and raise if a plan has met an index out of range."""
        check, self.check_indices = self.check_indices, False
        if self.device.finish(check_indices=check):
            raise InputError(
                "an index is out of range, such as a token id past the vocabulary; check the feed's values"
            )


class Program:
    """`output_type` gives the type in which outputs are stored."""

    def __init__(
        self, graph: Graph, workshop: Workshop, output_type: Callable[[DType], DType] = lambda dtype: dtype
    ) -> None:
        self._workshop, self._device, self._output_type = workshop, workshop.device, output_type
        self._blueprint = Blueprint(graph)
        self._reads: dict[int, list[tuple[Tensor, ...]]] = defaultdict(list)
        self._tuned: set[tuple[int, bool]] = set()
        self._captured = [tensor for tensor in graph.captures() if not isinstance(tensor, Constant)]
        self._bodies = {inner: Program(inner, workshop) for inner in graph.subgraphs()}
        self._keyed = [tensor for tensor in self._blueprint.keyed if not isinstance(tensor, Constant)]
        workshop.context.weights.adopt([*self._blueprint.constants.values(), *self._blueprint.defaults.values()])
        self._uploaded: dict[Tensor, Value] = {}

    def run(self, inputs: Mapping[Tensor, Value], *, borrow: bool = False) -> list[Value]:
        """The outputs, on the host or the device. With `borrow`, they may lie in the arena until the next run."""
        blueprint, values, position = self._blueprint, dict(inputs), 0
        calls = blueprint.calls
        while position < len(calls):
            blocked = calls[position].is_eager
            if not blocked:
                plan = self._plan(position, values)
                position, blocked = plan.stage.stop, plan.stage.blocked
                self._run_plan(plan, values, copy=not borrow or position < len(calls))
            if blocked:
                self._run_eagerly(calls[position], values)
                position += 1
            if position < len(calls):
                values = {t: value for t, value in values.items() if blueprint.last_read.get(t, -1) >= position}
        return [blueprint.constants[t] if isinstance(t, Constant) else values[t] for t in blueprint.graph.outputs]

    def fixed_plan(self, inputs: Mapping[Tensor, Value]) -> Plan | None:
        """The whole graph as one plan with memory of its own, if its shapes alone decide what it does."""
        blueprint = self._blueprint
        fed = [tensor for tensor, value in inputs.items() if blueprint.describe(tensor, value) != DEFAULT]
        if any(tensor in blueprint.keyed or not eager.fits_device(inputs[tensor]) for tensor in fed):
            return None
        if any(call.is_eager for call in blueprint.calls):
            return None
        stage = self._trace(0, inputs, fixed=True)
        results = stage.results.values()
        if stage.stop < len(blueprint.calls) or stage.host_results or not all(map(eager.fits_device, results)):
            return None
        return Plan(self._device, stage, self._device.allocate, keep_inputs=True)

    def _plan(self, start: int, values: dict[Tensor, Value]) -> Plan:
        blueprint, plans = self._blueprint, self._workshop.plans
        if self._keyed:
            self._learn_sizes(blueprint.calls[start], values)

        def key(reads: tuple[Tensor, ...]) -> Hashable:
            return self, start, reads, *(blueprint.describe(tensor, values[tensor]) for tensor in reads)

        for reads in self._reads[start]:
            if (plan := plans.get(found := key(reads))) and not self._workshop.observe:
                plans.move_to_end(found)
                return plan
        with collector_paused():  # collections would age short-lived objects, and bring on a long one
            stage = self._trace(start, values, fixed=False)
            plan = plans[key(stage.reads)] = Plan(self._device, stage, self._workshop.arena, keep_inputs=False)
            if not stage.tuned and not self._workshop.observe:
                plan.forget_launches()
        if stage.reads not in self._reads[start]:
            self._reads[start].append(stage.reads)
        if len(plans) > MOST_PLANS:
            plans.popitem(last=False)
        return plan

    def _learn_sizes(self, first: Call, values: dict[Tensor, Value]) -> None:
        """Bring to the host the values that decide what the next stage does."""
        wanted = [
            tensor
            for tensor in self._keyed
            if self._device.holds(values.get(tensor))
            and (values[tensor].size <= HOST_ELEMENTS or tensor in fusion.host_operands(first.node))
        ]
        if wanted:
            values.update(zip(wanted, self._device.read([values[tensor] for tensor in wanted]), strict=True))

    def _trace(self, start: int, values: Mapping[Tensor, Value], *, fixed: bool) -> Stage:
        """Only the first shapes are tuned, so that a new shape costs milliseconds."""
        context = self._workshop.context
        context.tuner.exploring = (start, fixed) not in self._tuned
        try:
            while True:
                stage = StageTracer(self._blueprint, context, values, self._output_type, fixed=fixed).trace(start)
                if not context.tuner.run_trials():
                    stage.tuned = (start, fixed) not in self._tuned
                    self._tuned.add((start, fixed))
                    return stage
        finally:
            context.tuner.stop_exploring()

    def _run_plan(self, plan: Plan, values: dict[Tensor, Value], *, copy: bool) -> None:
        self._workshop.check_indices |= plan.checks_indices
        plan.run(values)
        if self._workshop.observe:
            self._workshop.observe(plan)
            plan.run(values)
        values |= plan.stage.host_results
        for tensor, array in plan.results.items():
            if (view := plan.stage.results[tensor]).dtype in eager.ARRAY_TYPES:
                values[tensor] = array.copy() if copy else array
            else:
                values[tensor] = self._device.read([array])[0].astype(view.dtype, copy=False)

    def _run_eagerly(self, call: Call, values: dict[Tensor, Value]) -> None:
        node, operator = call.node, call.operator
        bodies = {
            name: Body(graph, functools.partial(self._bodies[graph].run_nested, values))
            for name, graph in node.attrs.items()
            if isinstance(graph, Graph)
        }
        on_host = range(len(node.inputs)) if operator.numpy_only else operator.host
        inputs = [self._operand(tensor, values, at in on_host) for at, tensor in enumerate(node.inputs)]
        results = eager.run_node(self._device, node, operator, inputs, {**call.keywords, **bodies})
        values.update(zip(node.outputs, results, strict=False))

    def _operand(self, tensor: Tensor, values: Mapping[Tensor, Value], on_host: bool) -> Value:
        if isinstance(tensor, Constant):
            value = self._blueprint.constants[tensor]
        elif not tensor.name:
            return None
        elif (value := values[tensor]) is not self._blueprint.defaults.get(tensor, ()):
            return _as_declared(tensor, value)
        if not on_host and tensor not in self._uploaded:
            self._uploaded[tensor] = eager.to_device(self._device, value)
        return value if on_host else self._uploaded[tensor]

    def run_nested(self, outer: Mapping[Tensor, Value], *inputs: Value) -> list[Value]:
        given = {tensor: _as_declared(tensor, outer[tensor]) for tensor in self._captured}
        given.update(zip(self._blueprint.graph.inputs, inputs, strict=True))
        return [eager.to_device(self._device, value) for value in self.run(given)]


def _as_declared(tensor: Tensor, value: Value) -> Value:
    """Inputs and outputs may be exchanged in 16 bits."""
    narrowed = tensor.dtype == FLOAT32 and getattr(value, "dtype", FLOAT32) != FLOAT32
    return value.astype(FLOAT32) if narrowed else value
