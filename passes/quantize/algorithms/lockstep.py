"""Runs a graph one node at a time on all feeds together, so that a layer can be changed before the next one runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_opt.rewriter import Constant, Graph, Node, Tensor, Variable
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.io.spill import Spill
from onnx_opt.runtime.cpu.interpreter import Interpreter
from onnx_opt.runtime.support import last_uses

Values = dict[Tensor, list[Any]]
"""Each tensor's value in each feed."""
LabelledFeeds = Sequence[tuple[str, Mapping[str, Any]]]

_MEMORY_FOR_A_TENSOR = 64 << 20


class Lockstep:
    """Covers the `wanted` nodes of the main graph, and all that they depend on."""

    def __init__(self, graph: Graph, wanted: Iterable[Node], feeds: LabelledFeeds) -> None:
        needed = set(wanted)
        for node in reversed(graph.nodes):
            if node in needed:
                needed.update(tensor.producer for tensor in node.reads() if tensor.producer)
        self._nodes = [node for node in graph.nodes if node in needed]
        self._inputs = [graph_inputs(graph, feed) for _, feed in feeds]
        self.labels = [label for label, _ in feeds]
        self.read = {tensor for node in self._nodes for tensor in node.reads()}

    def inputs(self) -> Values:
        return {tensor: [each[tensor] for each in self._inputs] for tensor in self._inputs[0]}

    def nodes(self, *streams: Values) -> Iterator[Node]:
        """In order. After each, the values that no later node reads are dropped."""
        freed = last_uses([(*node.reads(), *node.outputs) for node in self._nodes], ())
        for node, done in zip(self._nodes, freed, strict=True):
            yield node
            for values in streams:
                for tensor in done:
                    values.pop(tensor, None)

    def call(self, node: Node, values: Mapping[Tensor, Sequence[Any]]) -> Values:
        alone = Graph()  # filled afterwards, so that the node still belongs to its own graph
        alone.nodes = [node]
        alone.inputs = list(dict.fromkeys(tensor for tensor in node.reads() if not isinstance(tensor, Constant)))
        alone.outputs = [tensor for tensor in node.outputs if tensor.is_used]
        interpreter, spill = Interpreter(alone), Spill(_MEMORY_FOR_A_TENSOR)
        results: Values = {tensor: [] for tensor in alone.outputs}
        for index, label in enumerate(self.labels):
            try:
                outputs = interpreter.run({tensor: values[tensor][index] for tensor in alone.inputs})
            except InputError as error:
                raise InputError(f"{label}: {error}") from error
            for tensor, y in zip(alone.outputs, outputs, strict=True):
                results[tensor].append(spill.hold(y) if isinstance(y, np.ndarray) else y)
        return results


def held(arrays: Iterable[Any]) -> list[Any]:
    """One tensor's values, in a file if they are many."""
    spill = Spill(_MEMORY_FOR_A_TENSOR)
    return [spill.hold(array) for array in arrays]


def graph_inputs(graph: Graph, feed: Mapping[str, Any]) -> dict[Tensor, Any]:
    """The value of each input, from the feed or its default."""
    inputs = [tensor for tensor in graph.inputs if isinstance(tensor, Variable)]
    return {tensor: feed.get(tensor.name, tensor.default and tensor.default.values) for tensor in inputs}
