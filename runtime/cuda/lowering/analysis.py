"""All that is known of a graph before any request."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_opt.rewriter import Constant, Graph, Node, Tensor, Variable
from onnx_opt.rewriter.ir.dtypes import INT32, INT64
from onnx_opt.rewriter.ops import Operator
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.ir.expressions import DEVICE_TYPES
from onnx_opt.runtime.cuda.lowering import demand, fusion, operators, registry  # noqa: F401  (`operators` fills a table)
from onnx_opt.runtime.support import operator_of

DEFAULT = "default"
"""The form of an input that the feed leaves out."""
SIZES = "sizes"
"""Marks the form of a small integer tensor whose elements are numbers of the request."""
_MOST_SIZES = 64


@dataclass(frozen=True)
class Call:
    """A node with its definition and its lowering."""

    node: Node
    definition: Operator
    lowering: Operator
    keywords: Mapping[str, Any]
    branches: Mapping[bool, tuple[Graph, list[Call]]]
    """An If's bodies, by the condition, if both can be lowered."""
    obstacle: str
    """Why it always runs by itself, if it does."""

    @staticmethod
    def of(node: Node) -> Call:
        definition = operator_of(node)
        obstacle = registry.why_never_lowered(node, definition)
        graphs = {True: node.attrs["then_branch"], False: node.attrs["else_branch"]} if node.is_op("If") else {}
        branches = {taken: (graph, [*map(Call.of, graph.nodes)]) for taken, graph in graphs.items()}
        if blocked := next((call for _, calls in branches.values() for call in calls if call.obstacle), None):
            obstacle = f"a branch holds {blocked.node.label}, and {blocked.obstacle}"
            branches = {}
        elif not obstacle and not branches and any(node.subgraphs()):
            obstacle = "it has a body"
        keywords = definition.arguments(node, definition.compute)
        return Call(node, definition, registry.lowering_of(node, definition), keywords, branches, obstacle)


class GraphAnalysis:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.calls = [*map(Call.of, graph.nodes)]
        self.outputs = frozenset(graph.outputs)
        self.fused = fusion.fused_tensors(graph)
        for branch in _inlined(self.calls):
            handed_on = (tensor for node in branch.nodes for tensor in node.outputs if not tensor.outputs)
            self.fused.update(fusion.fused_tensors(branch), handed_on)
        self.slots = fusion.concat_slots(graph)
        nodes = list(_in_order(self.calls))
        self.masks = {node.input(3) for node in nodes if node.is_op("Attention")}
        self.first_factors = fusion.first_factors(nodes)
        self.wanted_rows = demand.wanted_rows(nodes)
        self.steering = fusion.steering_tensors(nodes)
        self.keyed = fusion.keyed_tensors(nodes, self.steering)
        """Those that a stage takes on the host."""
        self.last_read = {tensor: number for number, node in enumerate(graph.nodes) for tensor in node.reads()}
        self.last_read |= dict.fromkeys(graph.outputs, len(self.calls))
        self.constants = {tensor: tensor.values for tensor in self.last_read if isinstance(tensor, Constant)}
        self.defaults = {t: _decoded(t.default) for t in graph.inputs if isinstance(t, Variable) and t.default}

    def describe(self, tensor: Tensor, value: Value) -> Hashable:
        """All that a run depends on in one of a stage's inputs: its `form` and its `numbers`, but quicker."""
        if value is self.defaults.get(tensor, ()):
            return DEFAULT
        if getattr(value, "dtype", None) not in DEVICE_TYPES:
            return None
        if self.is_keyed(tensor, value):
            return value.dtype, value.shape, value.tobytes()
        return value.dtype, value.shape

    def form(self, tensor: Tensor, value: Value) -> Hashable:
        """What a program is made for in one of its inputs, whatever the sizes. None if kernels cannot read it."""
        description = self.describe(tensor, value)
        if not isinstance(description, tuple):
            return description
        if not self.is_keyed(tensor, value):
            return value.dtype, len(value.shape)
        return (value.dtype, value.shape, SIZES) if holds_sizes(value) else description

    def numbers(self, tensor: Tensor, value: Value) -> Sequence[int]:
        """What is left of one of its inputs for a program's guards to check."""
        if not isinstance(self.describe(tensor, value), tuple):
            return ()
        if not self.is_keyed(tensor, value):
            return tuple(value.shape)
        return tuple(value.ravel().tolist()) if holds_sizes(value) else ()

    def is_keyed(self, tensor: Tensor, value: Value) -> bool:
        return tensor in self.keyed and isinstance(value, np.ndarray)


def holds_sizes(value: Value) -> bool:
    return value.dtype in (INT32, INT64) and value.size <= _MOST_SIZES


def _inlined(calls: list[Call]) -> Iterator[Graph]:
    for call in calls:
        for graph, inner in call.branches.values():
            yield graph
            yield from _inlined(inner)


def _in_order(calls: list[Call]) -> Iterator[Node]:
    for call in calls:
        for _, inner in call.branches.values():
            yield from _in_order(inner)
        yield call.node


def _decoded(default: Constant) -> Value:
    """The constant keeps this very array, by which a feed that leaves the input out is recognized."""
    default.values = default.values
    return default.values
