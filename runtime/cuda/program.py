"""Runs a graph as a series of stages, each planned once for its inputs' shapes and then replayed."""

from __future__ import annotations

import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping

from onnx_opt.rewriter import Constant, Graph, Tensor
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.rewriter.ops.registry import Body, Value
from onnx_opt.runtime.cuda import eager, fusion
from onnx_opt.runtime.cuda.device import Device, Memory
from onnx_opt.runtime.cuda.plan import Plan
from onnx_opt.runtime.cuda.stages import HOST_ELEMENTS, Blueprint, Stage, StageTracer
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
            self._arena = self.device.allocate(max(size, int(self._arena.size * _GROWTH) if self._arena else 0))
        return self._arena

    def forget_plans(self) -> None:
        self.plans.clear()
        self._arena = None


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
        self._steering = [tensor for tensor in self._blueprint.steering if not isinstance(tensor, Constant)]
        self._uploaded: dict[Tensor, Value] = {}

    def run(self, inputs: Mapping[Tensor, Value], *, borrow: bool = False) -> list[Value]:
        """The outputs, on the host or the device. With `borrow`, they may lie in the arena until the next run."""
        blueprint, values, position = self._blueprint, dict(inputs), 0
        while position < len(blueprint.nodes):
            blocked = blueprint.is_eager(position)
            if not blocked:
                plan = self._plan(position, values)
                position, blocked = plan.stage.stop, plan.stage.blocked
                self._run_plan(plan, values, copy=not borrow or position < len(blueprint.nodes))
            if blocked:
                self._run_eagerly(position, values)
                position += 1
            if position < len(blueprint.nodes):
                values = {t: value for t, value in values.items() if blueprint.last_read.get(t, -1) >= position}
        return [blueprint.constants[t] if isinstance(t, Constant) else values[t] for t in blueprint.graph.outputs]

    def fixed_plan(self, inputs: Mapping[Tensor, Value]) -> Plan | None:
        """The whole graph as one plan with memory of its own, if its shapes alone decide what it does."""
        blueprint = self._blueprint
        fed = [tensor for tensor, value in inputs.items() if blueprint.describe(tensor, value) != "default"]
        if any(t in blueprint.steering or blueprint.describe(t, inputs[t]) is None for t in fed):
            return None
        if any(map(blueprint.is_eager, range(len(blueprint.nodes)))):
            return None
        stage = self._trace(0, inputs, fixed=True)
        if stage.stop < len(blueprint.nodes) or stage.host_results:
            return None
        return Plan(self._device, stage, self._device.allocate, keep_inputs=True)

    def _plan(self, start: int, values: dict[Tensor, Value]) -> Plan:
        blueprint, plans = self._blueprint, self._workshop.plans
        needed = fusion.host_operands(blueprint.nodes[start])
        for tensor in self._steering:  # here the host learns the sizes that depend on data
            if self._device.holds(value := values.get(tensor)) and (value.size <= HOST_ELEMENTS or tensor in needed):  # type: ignore[union-attr]
                values[tensor] = self._device.read([value])[0]

        def key(reads: tuple[Tensor, ...]) -> Hashable:
            return self, start, reads, *(blueprint.describe(tensor, values[tensor]) for tensor in reads)

        for reads in self._reads[start]:
            if plan := plans.get(found := key(reads)):
                plans.move_to_end(found)
                return plan
        stage = self._trace(start, values, fixed=False)
        if stage.reads not in self._reads[start]:
            self._reads[start].append(stage.reads)
        plan = plans[key(stage.reads)] = Plan(self._device, stage, self._workshop.arena, keep_inputs=False)
        if len(plans) > MOST_PLANS:
            plans.popitem(last=False)
        return plan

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
        plan.run(values)
        if self._workshop.observe:
            self._workshop.observe(plan)
            plan.run(values)
        self._workshop.check_indices |= plan.checks_indices
        values |= plan.stage.host_results
        for tensor, array in plan.results.items():
            if array.dtype not in eager.ARRAY_TYPES:
                values[tensor] = self._device.read([array])[0]
            else:
                values[tensor] = array.copy() if copy else array

    def _run_eagerly(self, position: int, values: dict[Tensor, Value]) -> None:
        blueprint = self._blueprint
        node, operator, keywords = (
            blueprint.nodes[position],
            blueprint.operators[position],
            blueprint.keywords[position],
        )
        bodies = {
            name: Body(graph, functools.partial(self._bodies[graph].run_nested, values))
            for name, graph in node.attrs.items()
            if isinstance(graph, Graph)
        }
        on_host = range(len(node.inputs)) if operator.numpy_only else operator.host
        inputs = [self._operand(tensor, values, at in on_host) for at, tensor in enumerate(node.inputs)]
        results = eager.run_node(self._device, node, operator, inputs, keywords | bodies)
        values.update(zip(node.outputs, results, strict=False))

    def _operand(self, tensor: Tensor, values: Mapping[Tensor, Value], on_host: bool) -> Value:
        if not isinstance(tensor, Constant):
            value = values[tensor] if tensor.name else None
            exchanged = tensor.dtype is not None and getattr(value, "dtype", tensor.dtype) != tensor.dtype
            return value.astype(tensor.dtype) if exchanged and tensor in self._blueprint.graph.inputs else value  # type: ignore[union-attr]
        if on_host:
            return self._blueprint.constants[tensor]
        if tensor not in self._uploaded:
            self._uploaded[tensor] = eager.to_device(self._device, self._blueprint.constants[tensor])
        return self._uploaded[tensor]

    def run_nested(self, outer: Mapping[Tensor, Value], *inputs: Value) -> list[Value]:
        given = {tensor: outer[tensor] for tensor in self._captured}
        given.update(zip(self._blueprint.graph.inputs, inputs, strict=True))
        return [eager.to_device(self._device, value) for value in self.run(given)]
