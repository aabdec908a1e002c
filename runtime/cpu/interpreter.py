"""Runs a graph node by node on NumPy, freeing each value at its last use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onnx_opt.rewriter import Constant, Graph, Node, Tensor
from onnx_opt.rewriter.errors import InputError, OnnxOptError, UnsupportedError
from onnx_opt.rewriter.inference import BAD_ARGUMENTS
from onnx_opt.rewriter.ops.registry import Body, Value
from onnx_opt.runtime.support import last_uses, operator_of

Observer = Callable[[Tensor, Value], None]


class Interpreter:
    """Holds no state between runs, so threads can share it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._calls = [HostCall(node) for node in graph.nodes]
        self._freed = last_uses([(*node.reads(), *node.outputs) for node in graph.nodes], graph.outputs)
        captured = graph.captures()
        self._constants = {tensor: tensor.values for tensor in captured if isinstance(tensor, Constant)}
        self._captured = [tensor for tensor in captured if not isinstance(tensor, Constant)]

    def run(self, inputs: Mapping[Tensor, Value], observe: Observer | None = None) -> list[Value]:
        """The graph's outputs, which may share memory with inputs and weights. `observe` sees each result."""
        values: dict[Tensor, Value] = {**self._constants, **inputs}
        with np.errstate(all="ignore"):
            for call, freed in zip(self._calls, self._freed, strict=True):
                for tensor, result in zip(call.node.outputs, call(values, observe), strict=False):
                    values[tensor] = result
                    if observe and tensor.name:
                        observe(tensor, result)
                for tensor in freed:
                    values.pop(tensor, None)
        return [values[tensor] for tensor in self.graph.outputs]

    def run_nested(self, outer: Mapping[Tensor, Value], observe: Observer | None, *inputs: Value) -> list[Value]:
        captured = {tensor: outer[tensor] for tensor in self._captured}
        return self.run(captured | dict(zip(self.graph.inputs, inputs, strict=True)), observe)


class HostCall:
    """One node, ready to run on NumPy."""

    def __init__(self, node: Node) -> None:
        self.node, self._operator = node, operator_of(node)
        self._keywords = self._operator.arguments(node, self._operator.compute)
        self._needed = max((count for count, tensor in enumerate(node.outputs, 1) if tensor.is_used), default=0)
        self._bodies = {name: Interpreter(value) for name, value in node.attrs.items() if isinstance(value, Graph)}

    def __call__(self, values: Mapping[Tensor, Value], observe: Observer | None = None) -> tuple[Value, ...]:
        keywords: dict[str, Any] = self._keywords
        if self._bodies:
            keywords = keywords | {
                name: Body(body.graph, functools.partial(body.run_nested, values, observe))
                for name, body in self._bodies.items()
            }
        inputs = [values[tensor] if tensor.name else None for tensor in self.node.inputs]
        try:
            results = self._operator.run(np, inputs, keywords)
        except OnnxOptError:
            raise
        except (*BAD_ARGUMENTS, KeyError, AttributeError) as error:  # a malformed node raises the last two
            raise failure_of(self.node, error) from error
        if len(results) < self._needed:
            raise UnsupportedError(
                f"{self.node.label} gives {len(results)} outputs, but the model reads {self._needed}"
            )
        return results


def failure_of(node: Node, error: Exception) -> InputError:
    return InputError(f"{node.label} cannot take its inputs ({error}); check the feed's shapes and values")
