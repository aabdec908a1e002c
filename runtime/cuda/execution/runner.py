"""Runs a graph as a series of stages, and the nodes between them by themselves."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

import numpy as np

from onnx_opt.rewriter import Constant, Graph, Tensor
from onnx_opt.rewriter.ir.dtypes import FLOAT32, DType
from onnx_opt.rewriter.ops.registry import Body, Value
from onnx_opt.runtime.cuda.driver.device import ARRAY_TYPES
from onnx_opt.runtime.cuda.execution import eager
from onnx_opt.runtime.cuda.execution.executable import Executable, Invocation
from onnx_opt.runtime.cuda.execution.plans import PlanCache
from onnx_opt.runtime.cuda.ir.program import COUNTS
from onnx_opt.runtime.cuda.lowering import fusion
from onnx_opt.runtime.cuda.lowering.analysis import DEFAULT, Call, GraphAnalysis
from onnx_opt.runtime.cuda.lowering.builder import Context
from onnx_opt.runtime.cuda.lowering.stages import HOST_ELEMENTS, Mode, Source, lower
from onnx_opt.runtime.cuda.lowering.state import State
from onnx_opt.runtime.engine import HalfGraph

_MOST_PADDED_BYTES = 512 << 10
"""Copying this much padding to the host takes about as long as a second wait."""


class Runner:
    """`output_type` gives the type in which outputs are stored."""

    def __init__(
        self,
        graph: Graph,
        plans: PlanCache,
        context: Context,
        output_type: Callable[[DType], DType] = lambda same: same,
    ) -> None:
        self._plans = plans
        self._device = plans.device
        self._analysis = analysis = GraphAnalysis(graph)
        self._source = Source(analysis, context, output_type)
        self._sources: dict[Hashable, Source] = {}
        self._captured = [tensor for tensor in graph.captures() if not isinstance(tensor, Constant)]
        self._bodies = {inner: Runner(inner, plans, context) for inner in graph.subgraphs()}
        self._keyed = [tensor for tensor in analysis.keyed if not isinstance(tensor, Constant)]
        self._uploaded: dict[Tensor, Value] = {}
        context.weights.adopt([*analysis.constants.values(), *analysis.defaults.values()])

    def of_twins(self, half: HalfGraph) -> Runner:
        """One for that graph, with the same weights, arena and precision."""
        context = self._source.context
        wide = frozenset(half.twins[tensor] for tensor in context.float32_tensors if tensor in half.twins)
        return Runner(half.graph, self._plans, replace(context, float32_tensors=wide), self._source.output_type)

    def run(self, inputs: Mapping[Tensor, Value], *, borrow: bool = False, for_host: bool = False) -> list[Value]:
        """The outputs, on the host or the device. With `borrow`, they may lie in the arena until the next run.

        `for_host` says that the caller will read them, so they may come along with their sizes.
        """
        analysis = self._analysis
        calls = analysis.calls
        values = dict(inputs)
        position = 0
        while position < len(calls):
            self._learn_sizes(calls[position], values)
            invocation = self._plans.invocation(self._source, position, values)
            program = invocation.executable.program
            position = program.stop
            is_last = position == len(calls)
            self._launch(invocation, values, copy=not borrow or not is_last, for_host=for_host and is_last)
            if program.next_runs_alone:
                self._run_eagerly(calls[position], values)
                position += 1
            if position < len(calls):
                values = {t: value for t, value in values.items() if analysis.last_read.get(t, -1) >= position}
        return [analysis.constants[t] if isinstance(t, Constant) else values[t] for t in analysis.graph.outputs]

    def specialize(self, inputs: Mapping[Tensor, Value]) -> bool:
        """Give the first stage a program for these very sizes, if the one that it has is for any."""
        values = dict(inputs)
        if self._analysis.calls:
            self._learn_sizes(self._analysis.calls[0], values)
        return self._plans.specialize(self._source, values)

    def forget_programs(self) -> None:
        self._plans.forget_programs(self._source)

    def bound(self, inputs: Mapping[Tensor, Value], state: State | None = None) -> Invocation | None:
        """The whole graph as one program with memory of its own, if its shapes alone decide what it does."""
        analysis = self._analysis
        fed = [tensor for tensor, value in inputs.items() if analysis.describe(tensor, value) != DEFAULT]
        if any(tensor in analysis.keyed or not eager.fits_device(inputs[tensor]) for tensor in fed):
            return None
        if any(call.obstacle for call in analysis.calls):
            return None
        source = self._with_state(state) if state else self._source
        stage = lower(source, 0, inputs, Mode.BOUND)
        is_whole = stage.end.stop == len(analysis.calls) and not stage.host_results and not stage.padded
        if not is_whole or not all(map(eager.fits_device, stage.results.values())):
            return None
        return self._plans.bound(source, stage, inputs)

    def run_on_state(self, values: Mapping[Tensor, Value], state: State, executables: list[Executable]) -> bool:
        """One run that updates the state in place, unless the graph is not one program."""
        if invocation := self._plans.on_state(self._with_state(state), values, executables):
            self._launch(invocation, dict(values), copy=False)
        return invocation is not None

    def _with_state(self, state: State) -> Source:
        key = state.resident, frozenset(state.updates.items())
        return self._sources.setdefault(key, replace(self._source, state=state))

    def run_nested(self, outer: Mapping[Tensor, Value], *inputs: Value) -> list[Value]:
        given = {tensor: _as_declared(tensor, outer[tensor]) for tensor in self._captured}
        given.update(zip(self._analysis.graph.inputs, inputs, strict=True))
        return [eager.to_device(self._device, value) for value in self.run(given)]

    def _learn_sizes(self, first: Call, values: dict[Tensor, Value]) -> None:
        """Bring to the host the values that decide what the next stage does."""
        if not self._keyed or first.obstacle:
            return
        wanted = [
            tensor
            for tensor in self._keyed
            if self._device.holds(values.get(tensor))
            and (values[tensor].size <= HOST_ELEMENTS or tensor in fusion.host_operands(first.node))
        ]
        if wanted:
            values.update(zip(wanted, self._device.read([values[tensor] for tensor in wanted]), strict=True))

    def _launch(
        self, invocation: Invocation, values: dict[Tensor, Value], *, copy: bool, for_host: bool = False
    ) -> None:
        self._plans.check_indices |= invocation.executable.checks_indices
        if self._plans.observe:  # it overwrites the inputs, on which the work of some kernels depends
            self._write_inputs(invocation, values)
            self._plans.observe(invocation)
        self._write_inputs(invocation, values)
        invocation.launch()
        values |= invocation.host_results
        program = invocation.executable.program
        results = self._trimmed(invocation, for_host=for_host) if program.padded else invocation.results
        for tensor, array in results.items():
            dtype = program.results[tensor].dtype
            if dtype in ARRAY_TYPES:
                values[tensor] = array.copy() if copy else array
            else:
                (array,) = [array] if isinstance(array, np.ndarray) else self._device.read([array])
                values[tensor] = array.astype(dtype, copy=False)

    def _write_inputs(self, invocation: Invocation, values: Mapping[Tensor, Value]) -> None:
        for tensor, array in invocation.inputs.items():
            self._device.write(array, values[tensor])

    def _trimmed(self, invocation: Invocation, *, for_host: bool) -> dict[Tensor, Value]:
        """The results without their padding. This waits for the device."""
        program = invocation.executable.program
        results = dict(invocation.results)
        padded_bytes = sum(math.prod(results[t].shape) * results[t].dtype.itemsize for t in program.padded)
        foreign = [tensor for tensor in program.padded if program.results[tensor].dtype not in ARRAY_TYPES]
        read = list(results) if for_host and padded_bytes <= _MOST_PADDED_BYTES else [COUNTS, *foreign]
        results.update(zip(read, self._device.read([results[tensor] for tensor in read]), strict=True))
        counts = results.pop(COUNTS).tolist()
        for tensor, cells in program.padded.items():
            array = results[tensor]
            ends = [counts[cells[axis]] if axis in cells else None for axis in range(array.ndim)]
            results[tensor] = array[tuple(map(slice, ends))]
        return results

    def _run_eagerly(self, call: Call, values: dict[Tensor, Value]) -> None:
        node = call.node
        bodies = {
            name: Body(graph, functools.partial(self._bodies[graph].run_nested, values))
            for name, graph in node.attrs.items()
            if isinstance(graph, Graph)
        }
        on_host = range(len(node.inputs)) if call.definition.numpy_only else call.definition.host
        inputs = [self._operand(tensor, values, at in on_host) for at, tensor in enumerate(node.inputs)]
        results = eager.run_node(self._device, node, call.definition, inputs, {**call.keywords, **bodies})
        values.update(zip(node.outputs, results, strict=False))

    def _operand(self, tensor: Tensor, values: Mapping[Tensor, Value], on_host: bool) -> Value:
        if isinstance(tensor, Constant):
            value = self._analysis.constants[tensor]
        elif not tensor.name:
            return None
        elif (value := values[tensor]) is not self._analysis.defaults.get(tensor, ()):
            return _as_declared(tensor, value)
        if not on_host and tensor not in self._uploaded:
            self._uploaded[tensor] = eager.to_device(self._device, value)
        return value if on_host else self._uploaded[tensor]


def _as_declared(tensor: Tensor, value: Value) -> Value:
    """Inputs and outputs may be exchanged in 16 bits."""
    narrowed = tensor.dtype == FLOAT32 and getattr(value, "dtype", FLOAT32) != FLOAT32
    return value.astype(FLOAT32) if narrowed else value
