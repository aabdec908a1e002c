"""Graphs: GraphSurgeon's, with clean-up, sorting and copying that are linear and go by identity."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Self

import onnx
import onnx_graphsurgeon as gs

from onnx_opt.rewriter.errors import ModelError
from onnx_opt.rewriter.ir.node import Node
from onnx_opt.rewriter.ir.tensors import Constant, Tensor


class Graph(gs.Graph):  # type: ignore[misc]
    """Nodes in order of execution. A subgraph's nodes refer directly to the outer tensors that they capture."""

    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]
    name: str
    doc_string: str
    opset: int
    initializers: tuple[Constant, ...] = ()
    """The weights that the file declared here, used or not. Other constants are found through their users."""
    extras: onnx.GraphProto | None = None
    """The fields of the stored graph that are not modelled here."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self,
        nodes: Iterable[Node] | None = None,
        inputs: Iterable[Tensor] | None = None,
        outputs: Iterable[Tensor] | None = None,
        name: str | None = "graph",
        doc_string: str | None = "",
        opset: int | None = None,
    ) -> None:
        super().__init__(None, list(inputs or ()), list(outputs or ()), name, doc_string, opset)
        self.nodes = list(nodes or ())
        self.claim()

    def claim(self) -> None:
        """Mark the nodes and outputs as this graph's."""
        for node in self.nodes:
            node.graph = self
        for tensor in self.outputs:
            tensor.is_output = True

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs():
                yield from graph.walk()

    def captures(self) -> list[Tensor]:
        """The constants and outer variables that this graph reads."""
        local = {*self.inputs, *(tensor for node in self.nodes for tensor in node.outputs)}
        read = dict.fromkeys([*(tensor for node in self.nodes for tensor in node.reads()), *self.outputs])
        return [tensor for tensor in read if tensor not in local]

    def cleanup(
        self,
        remove_unused_node_outputs: bool = False,
        recurse_subgraphs: bool = True,
        remove_unused_graph_inputs: bool = False,
        recurse_functions: bool = True,
        *,
        keep: frozenset[str] = frozenset(),
    ) -> Self:
        """Remove what neither an output nor a node named in `keep` depends on.

        Unused node outputs always stay: their number can carry meaning.
        """
        if recurse_subgraphs:
            for graph in self.subgraphs():
                Graph.cleanup(graph, keep=keep)
        for tensor in self.inputs:
            tensor.inputs.clear()
        local = {id(node) for node in self.nodes}
        live = set()
        pending = [*self.outputs, *(t for node in self.nodes if keep and node.is_among(keep) for t in node.outputs)]
        needed = set(map(id, pending))
        while pending:
            for node in pending.pop().inputs:
                if id(node) in local and id(node) not in live:
                    live.add(id(node))
                    fresh = [tensor for tensor in _reads(node) if id(tensor) not in needed]
                    needed.update(map(id, fresh))
                    pending += fresh
        for node in self.nodes:
            if id(node) not in live:
                self._disconnect(node)
        self.nodes = [node for node in self.nodes if id(node) in live]
        self.initializers = tuple(tensor for tensor in self.initializers if id(tensor) in needed)
        self.inputs = [
            tensor
            for tensor in self.inputs
            if id(tensor) in needed or not (remove_unused_graph_inputs or isinstance(tensor, Constant))
        ]
        return self

    def toposort(self, recurse_subgraphs: bool = True, recurse_functions: bool = True, mode: str = "full") -> Self:
        """Put producers before users, and otherwise keep the order."""
        if recurse_subgraphs:
            for graph in self.subgraphs():
                graph.toposort()
        waiting = {id(node) for node in self.nodes}
        entered = set()
        order = []
        stack = [(node, False) for node in reversed(self.nodes)]
        while stack:
            node, ready = stack.pop()
            if ready:
                waiting.remove(id(node))
                order.append(node)
            elif id(node) in waiting:
                if id(node) in entered:
                    raise ModelError(f"the graph has a cycle through {node.op} {node.name!r}; export the model again")
                entered.add(id(node))
                stack.append((node, True))
                stack += [(p, False) for t in reversed(_reads(node)) for p in t.inputs if id(p) in waiting]
        self.nodes = order
        return self

    def copy(self, tensor_map: dict[Tensor, Tensor] | None = None) -> Graph:
        """A copy that shares only the arrays. Tensors in `tensor_map` are replaced by their entries."""
        twins = {} if tensor_map is None else tensor_map

        def twin(tensor: Tensor) -> Any:
            if tensor not in twins:
                twins[tensor] = tensor.copy()
            return twins[tensor]

        def copied(value: Any) -> Any:
            if isinstance(value, list):
                return [copied(item) for item in value]
            if isinstance(value, Graph):
                return value.copy(twins)
            return value.copy() if isinstance(value, Constant) else value

        nodes = []
        for node in self.nodes:
            attrs = {name: copied(value) for name, value in node.attrs.items()}
            inputs = map(twin, node.inputs)
            outputs = map(twin, node.outputs)
            nodes.append(Node(node.op, node.name, attrs, inputs, outputs, node.domain, opset=node.opset))
            nodes[-1].__dict__.update(extras=node.extras, stale=node.stale)
        graph = Graph(nodes, map(twin, self.inputs), map(twin, self.outputs), self.name, self.doc_string, self.opset)
        graph.initializers = tuple(map(twin, self.initializers))
        graph.extras = self.extras
        return graph

    @staticmethod
    def _disconnect(node: Node) -> None:
        if isinstance(node, Node) and all(isinstance(tensor, Tensor) for tensor in _reads(node)):
            node.detach()
        else:
            node.inputs.clear()
            node.outputs.clear()


# A GraphSurgeon script calls cleanup and toposort while the graph still holds its own stock nodes.
def _reads(node: Node) -> list[Tensor]:
    tensors = list(node.inputs)
    if node.attrs:
        for graph in node.subgraphs():
            tensors += [*graph.outputs, *(tensor for inner in graph.nodes for tensor in _reads(inner))]
    return tensors
