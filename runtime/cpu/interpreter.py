"""Runs a graph node by node on NumPy, freeing each value at its last use.

A small model spends most of its time between its nodes. So all that can be is settled beforehand: each tensor has a
slot in one list, and each node is a function with the slots that it reads and writes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from onnx_opt.rewriter import Constant, Graph, Node, Tensor
from onnx_opt.rewriter.errors import InputError, OnnxOptError, UnsupportedError
from onnx_opt.rewriter.inference import BAD_ARGUMENTS
from onnx_opt.rewriter.ops.registry import Body, Value
from onnx_opt.runtime.cpu.calls import WeightBudget, call_of
from onnx_opt.runtime.support import last_uses, operator_of

Observer = Callable[[Tensor, Value], None]

# The first slots hold None for omitted inputs, the values of omitted outputs, and what subgraphs need of the run.
_OMITTED_INPUT = 0
_OMITTED_OUTPUT = 1
_RUN = 2


class Interpreter:
    """Holds no values between runs, so threads can share it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._slots = _Slots()
        self._block = _Block(graph, self._slots, WeightBudget())

    def run(self, inputs: Mapping[Tensor, Value], observe: Observer | None = None) -> list[Value]:
        """The graph's outputs, which may share memory with inputs and weights. `observe` sees each result."""
        values = self._slots.initial.copy()
        values[_RUN] = values, observe
        for tensor, value in inputs.items():
            values[self._slots.by_tensor.get(tensor, _OMITTED_OUTPUT)] = value
        try:
            with np.errstate(all="ignore"):
                return self._block.evaluate(values, observe)
        finally:
            values.clear()  # the list refers to itself


class _Slots:
    """One list serves a graph and its subgraphs, so a subgraph finds what it captures in place."""

    def __init__(self) -> None:
        self.by_tensor: dict[Tensor, int] = {}
        self.initial: list[Value] = [None] * (_RUN + 1)

    def of(self, tensor: Tensor) -> int:
        if tensor not in self.by_tensor:
            self.by_tensor[tensor] = len(self.initial)
            self.initial.append(tensor.values if isinstance(tensor, Constant) else None)
        return self.by_tensor[tensor]


class _Step(NamedTuple):
    call: Callable[..., Any]
    read: Callable[[list[Value]], Sequence[Value]]
    only_output: int
    """The slot of the node's output, or 0 if it has several."""
    freed: list[int]
    node: Node
    outputs: list[int]


class _Block:
    """The steps of one graph or subgraph."""

    def __init__(self, graph: Graph, slots: _Slots, budget: WeightBudget) -> None:
        self.graph = graph
        self._slots = slots
        self._budget = budget
        self._inputs = [slots.of(tensor) for tensor in graph.inputs]
        self._read_outputs = _reader([slots.of(tensor) for tensor in graph.outputs])
        captured = set(graph.captures())
        self._own_interface = [slots.of(tensor) for tensor in (*graph.inputs, *graph.outputs) if tensor not in captured]
        touched = [(*node.reads(), *node.outputs) for node in graph.nodes]
        unneeded = last_uses(touched, [*graph.outputs, *captured])
        self._steps = [self._step(node, tensors) for node, tensors in zip(graph.nodes, unneeded, strict=True)]

    def evaluate(self, values: list[Value], observe: Observer | None) -> list[Value]:
        for call, read, only_output, freed, node, outputs in self._steps:
            try:
                result = call(*read(values))
            except OnnxOptError:
                raise
            except (*BAD_ARGUMENTS, KeyError, AttributeError) as error:  # a malformed node raises the last two
                raise failure_of(node, error) from error
            if only_output and type(result) is np.ndarray:
                values[only_output] = result
            else:
                _store(values, node, outputs, result)
            if observe:
                _show(observe, values, node, outputs, len(result) if isinstance(result, tuple) else 1)
            for slot in freed:
                values[slot] = None
            result = None
        return list(self._read_outputs(values))

    def evaluate_nested(self, values: list[Value], observe: Observer | None, *inputs: Value) -> list[Value]:
        for slot, value in zip(self._inputs, inputs, strict=True):
            values[slot] = value
        results = self.evaluate(values, observe)
        for slot in self._own_interface:
            values[slot] = None
        return results

    def _step(self, node: Node, unneeded: Sequence[Tensor]) -> _Step:
        inputs = [self._slots.of(tensor) if tensor.name else _OMITTED_INPUT for tensor in node.inputs]
        outputs = [self._slots.of(tensor) if tensor.name else _OMITTED_OUTPUT for tensor in node.outputs]
        while len(inputs) > 1 and inputs[-1] == _OMITTED_INPUT:
            inputs.pop()
        freed = [self._slots.of(tensor) if tensor.name else _OMITTED_OUTPUT for tensor in unneeded]
        graphs = {name: value for name, value in node.attrs.items() if isinstance(value, Graph)}
        if graphs:
            blocks = {name: _Block(graph, self._slots, self._budget) for name, graph in graphs.items()}
            call = _call_with_bodies(node, blocks)
            inputs = [_RUN, *inputs]
        else:
            call = call_of(node, self._budget)
        return _Step(call, _reader(inputs), outputs[0] if len(outputs) == 1 else 0, freed, node, outputs)


def _call_with_bodies(node: Node, blocks: Mapping[str, _Block]) -> Callable[..., Any]:
    operator = operator_of(node)
    keywords = operator.arguments(node, operator.compute)

    def call(run: tuple[list[Value], Observer | None], *inputs: Value) -> tuple[Value, ...]:
        bodies = {
            name: Body(block.graph, functools.partial(block.evaluate_nested, *run)) for name, block in blocks.items()
        }
        return operator.run(np, inputs, keywords | bodies)

    return call


def _reader(slots: Sequence[int]) -> Callable[[list[Value]], Sequence[Value]]:
    """Given one index, itemgetter would return the value and not a sequence of one."""
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _store(values: list[Value], node: Node, slots: Sequence[int], result: Any) -> None:
    results = result if isinstance(result, tuple) else (result,)
    if len(results) < len(slots):
        needed = max((count for count, tensor in enumerate(node.outputs, 1) if tensor.is_used), default=0)
        if len(results) < needed:
            raise UnsupportedError(f"{node.label} gives {len(results)} outputs, but the model reads {needed}")
    for slot, value in zip(slots, results, strict=False):
        values[slot] = np.asarray(value) if isinstance(value, np.generic) else value


def _show(observe: Observer, values: list[Value], node: Node, slots: Sequence[int], count: int) -> None:
    for tensor, slot in zip(node.outputs[:count], slots, strict=False):
        if tensor.name:
            observe(tensor, values[slot])


def failure_of(node: Node, error: Exception) -> InputError:
    return InputError(f"{node.label} cannot take its inputs ({error}); check the feed's shapes and values")
