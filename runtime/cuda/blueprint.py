"""All that is known of a graph before any feed."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from onnx_opt.rewriter import Constant, Graph, Node, Tensor, Variable
from onnx_opt.rewriter.ops import Operator
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda import fusion, layers
from onnx_opt.runtime.cuda.overrides import OVERRIDES
from onnx_opt.runtime.cuda.trace.expressions import DEVICE_TYPES
from onnx_opt.runtime.support import operator_of

DEFAULT = "default"


@dataclasses.dataclass(frozen=True)
class Call:
    """A node with its definition."""

    node: Node
    operator: Operator
    traced: Operator
    keywords: Mapping[str, Any]
    branches: Mapping[bool, tuple[Graph, list[Call]]]
    """An If's bodies, by the condition, if both can be traced."""
    is_eager: bool
    """Whether it always runs by itself."""

    @staticmethod
    def of(node: Node) -> Call:
        operator = operator_of(node)
        traced = dataclasses.replace(operator, compute=OVERRIDES[node.op]) if node.is_op(*OVERRIDES) else operator
        graphs = {True: node.attrs["then_branch"], False: node.attrs["else_branch"]} if node.is_op("If") else {}
        branches = {taken: (graph, [*map(Call.of, graph.nodes)]) for taken, graph in graphs.items()}
        if any(call.is_eager for _, calls in branches.values() for call in calls):
            branches = {}
        is_eager = operator.numpy_only or operator.random or (any(node.subgraphs()) and not branches)
        return Call(node, operator, traced, operator.arguments(node, operator.compute), branches, is_eager)


class Blueprint:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.calls, self.outputs = graph, [*map(Call.of, graph.nodes)], frozenset(graph.outputs)
        self.fused = fusion.fused_tensors(graph)
        for branch in _inlined(self.calls):
            handed_on = (tensor for node in branch.nodes for tensor in node.outputs if not tensor.outputs)
            self.fused.update(fusion.fused_tensors(branch), handed_on)
        self.slots = fusion.concat_slots(graph)
        nodes = list(_in_order(self.calls))
        self.masks = {node.input(3) for node in nodes if node.is_op("Attention")}
        self.steering = fusion.steering_tensors(nodes)
        self.keyed = fusion.keyed_tensors(nodes, self.steering)
        """Those that a stage takes by value."""
        self.last_read = {tensor: number for number, node in enumerate(graph.nodes) for tensor in node.reads()}
        self.last_read |= dict.fromkeys(graph.outputs, len(self.calls))
        special = {*self.outputs, *self.slots, *self.steering}
        self.layers = layers.repeated_layers(graph.nodes, self.fused, self.last_read, special)
        self.constants = {tensor: tensor.values for tensor in self.last_read if isinstance(tensor, Constant)}
        self.defaults = {t: _decoded(t.default) for t in graph.inputs if isinstance(t, Variable) and t.default}

    def describe(self, tensor: Tensor, value: Value) -> Hashable:
        """All that a stage depends on in one of its inputs. None if kernels cannot read it."""
        if value is self.defaults.get(tensor, ()):
            return DEFAULT
        if getattr(value, "dtype", None) not in DEVICE_TYPES:
            return None
        if tensor in self.keyed and isinstance(value, np.ndarray):
            return value.dtype, value.shape, value.tobytes()
        return value.dtype, value.shape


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
