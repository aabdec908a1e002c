"""The rewriter, through which passes read and change a model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.rewriter.inference import infer_node, refine
from onnx_opt.rewriter.io.model import Model
from onnx_opt.rewriter.io.spill import Spill
from onnx_opt.rewriter.ir.dtypes import INT64, Array
from onnx_opt.rewriter.ir.graph import Graph
from onnx_opt.rewriter.ir.node import Node
from onnx_opt.rewriter.ir.tensors import Constant, Tensor, Variable
from onnx_opt.rewriter.options import Options

Operand: TypeAlias = Tensor | Array | np.generic | Sequence[int] | None
"""A tensor; an array or NumPy scalar, which becomes a constant; ints, which become int64; or None to omit."""

_Replacement = TypeVar("_Replacement")

# Nodes made from nodes that the same sweep made are visited again only this many times over.
_GENERATIONS = 8
# For an Identity in a model that imports only other domains.
_IMPLIED_OPSET = 13
_COUNTED_NODES = 32


class Rewriter:
    """Visits nodes and replaces tensors. It minds order, output names, subgraph captures, shapes and clean-up."""

    node: Node
    """The node being visited. New nodes go just before it."""

    def __init__(
        self, model: Model, options: Options | None = None, on_decline: Callable[[Node, str], None] | None = None
    ) -> None:
        self.model = model
        self.options = options or Options()
        self.graph = model.graph
        self.changes = 0
        self._on_decline = on_decline
        self._created: list[Node] = []
        self._orphans: list[Node] = []
        self._bridges: list[Node] = []
        self._fresh: set[Tensor] = set()
        self._unsorted = False
        self._serial = itertools.count()
        self._spill = Spill()

    @property
    def opset(self) -> int:
        """The model's version of the standard operators."""
        return self.model.opset

    def can_use(self, opset: int) -> bool:
        """Whether new nodes may have this opset's meaning. A Session's private copy can mix opsets."""
        return self.opset >= opset or self.options.for_runtime

    def nodes(self) -> Iterator[Node]:
        """Visit every node in order, a subgraph's before its owner. Edits are safe, and new nodes are visited too."""
        try:
            yield from self._sweep(self.model.graph)
        finally:
            self._finish()

    def constant(self, values: Array | np.generic | Sequence[int]) -> Constant:
        array = np.asarray(values) if isinstance(values, np.ndarray | np.generic) else np.array(values)
        if not isinstance(values, np.ndarray | np.generic):
            if array.size and array.dtype.kind != "i":
                raise OnnxOptError(f"{values!r} has no element type; pass a NumPy array or scalar")
            array = array.astype(INT64)
        stored = array if self.options.for_runtime else self._spill.hold(array)
        constant = Constant(f"opt_const_{next(self._serial)}", stored)
        self._fresh.add(constant)
        return constant

    def op(self, op: str, /, *inputs: Operand, domain: str = "", opset: int = 0, **attrs: Any) -> Tensor:
        """Add a node with one output. Attributes that are None are left out."""
        return self.ops(op, *inputs, outputs=1, domain=domain, opset=opset, **attrs)[0]

    def ops(
        self, op: str, /, *inputs: Operand, outputs: int, domain: str = "", opset: int = 0, **attrs: Any
    ) -> list[Tensor]:
        """Add a node with several outputs. `opset` is the least version of `domain` that it needs."""
        tensors = [self._tensor(operand) for operand in inputs]
        while tensors and not tensors[-1].name:
            tensors.pop()
        results: list[Tensor] = [Variable(f"opt_{op}_{next(self._serial)}") for _ in range(outputs)]
        attrs = {
            name: Constant("", value) if isinstance(value, np.ndarray) else value
            for name, value in attrs.items()
            if value is not None
        }
        version = max(opset, self.model.opsets.setdefault(domain, opset or 1))
        self._fresh.update(results)
        self.insert([Node(op, self.node.name and results[0].name, attrs, tensors, results, domain, opset=version)])
        return results

    def rebuild(self, node: Node, /, *inputs: Operand, **attrs: Any) -> Tensor:
        """A node like `node`, with one output, these inputs, and these attributes changed or, if None, removed."""
        return self.op(node.op, *inputs, domain=node.domain, opset=node.opset, **(node.attrs | attrs))

    def insert(self, nodes: Iterable[Node]) -> None:
        """Add ready-made nodes, given in order."""
        for node in nodes:
            node.graph = self.graph
            self._created.append(node)
            infer_node(node)

    def replace(self, old: Tensor, new: Operand) -> None:
        """Make every reader of `old` read `new`, which must hold the same value. What falls unused is removed."""
        tensor = self._tensor(new)
        producer = old.producer
        if tensor is old or (producer and self.keeps(producer)):
            return
        if old.dtype is not None and tensor.dtype is not None and old.dtype != tensor.dtype:
            raise OnnxOptError(f"a rewrite replaced the {old.dtype} tensor {old.name!r} by a {tensor.dtype} one")
        self._unsorted |= producer is not self.node
        created = set(self._created)
        for user in dict.fromkeys(old.take_users()):
            for index, read in enumerate(user.inputs):
                if read is old:
                    # The nodes that compute the replacement may themselves read the old tensor.
                    target = old if user in created and _feeds(user, tensor, created) else tensor
                    list.__setitem__(user.inputs, index, target)
                    target.add_user(user)
                    self.changes += target is tensor
            user.stale = True
        # What holds inside a subgraph need not hold outside it, where the subgraph may never run.
        if isinstance(tensor, Variable) and tensor.producer and producer and tensor.producer.graph is producer.graph:
            refine(tensor, old.info)
        if old.is_output and producer:
            self._bridge(producer, old, tensor)
        elif tensor in self._fresh and not old.outputs:
            self._inherit_names(old, tensor)
        if producer:
            self._orphans.append(producer)

    def keeps(self, node: Node) -> bool:
        """Whether the options protect this node, or one in its subgraphs. It is then neither replaced nor removed."""
        return node.is_among(self.options.keep)

    def nodes_saved(self, *replacements: Tensor) -> int:
        """How many nodes fewer the graph would have if these replaced the visited node's outputs. May understate."""
        self.settle(sparing=replacements)
        dying = {self.node}
        pending = list(self.node.inputs)
        while pending and len(dying) < _COUNTED_NODES:
            node = pending.pop().producer
            if node and node not in dying and self._is_unneeded(node, dying, replacements):
                dying.add(node)
                pending += node.inputs
        return len(dying) - len(self._created)

    def decline(self, reason: str) -> _Replacement | None:
        """Say why a rule does not apply here. Returns None, for the rule to return."""
        if self._on_decline:
            self._on_decline(self.node, reason)
        return None

    def settle(self, *, sparing: Sequence[Tensor] = ()) -> None:
        """Remove the nodes that edits left unused. Visiting the next node does this too."""
        pending = [*self._orphans, *self._created]
        self._orphans = []
        while pending:
            node = pending.pop()
            if node.graph is not None and self._is_unneeded(node, (), sparing):
                pending += [tensor.producer for tensor in node.reads() if tensor.producer]
                node.detach()
        self._created = [node for node in self._created if node.graph is not None]

    def _is_unneeded(self, node: Node, dying: Container[Node], spared: Sequence[Tensor]) -> bool:
        for tensor in node.outputs:
            if tensor.is_output or tensor in spared or any(user not in dying for user in tensor.outputs):
                return False
        return not self.keeps(node)

    def _sweep(self, graph: Graph) -> Iterator[Node]:
        done = []
        pending = [(node, 0) for node in reversed(graph.nodes)]
        try:
            while pending:
                node, generation = pending.pop()
                done.append(node)
                if node.graph is None or generation > _GENERATIONS:
                    continue
                if node.attrs:
                    for subgraph in node.subgraphs():
                        node.stale = True
                        yield from self._sweep(subgraph)
                if node.stale:
                    infer_node(node)
                self.node = node
                self.graph = graph
                try:
                    yield node
                finally:
                    if self._created or self._orphans:
                        self.settle()
                    if self._created:
                        pending.append((done.pop(), _GENERATIONS + 1))
                        pending += [(made, generation + 1) for made in reversed(self._created)]
                        self._created = []
                    self._fresh.clear()
        finally:
            order = (*done, *(node for node, _ in reversed(pending)))
            graph.nodes = [node for node in order if node.graph is graph]

    def _bridge(self, producer: Node, output: Tensor, tensor: Tensor) -> None:
        """A graph's outputs keep their identity: an Identity writes them, and `_finish` removes it where it can."""
        if producer.is_op("Identity") and producer.inputs[0] is tensor:
            self._bridges.append(producer)
            return
        if producer.graph is not self.graph:
            raise OnnxOptError(f"the graph output {output.name!r} cannot be replaced from another graph")
        producer.outputs[producer.outputs.index(output)] = former = Variable(f"opt_former_{next(self._serial)}")
        former.learn(output.info)
        for user in list(output.outputs):
            user.set_input(user.inputs.index(output), former)
        opset = self.model.opsets.setdefault("", _IMPLIED_OPSET)
        self._bridges.append(Node("Identity", "", {}, [tensor], [output], opset=opset))
        self.insert(self._bridges[-1:])
        self.changes += 1

    def _finish(self) -> None:
        for bridge in self._bridges:
            if bridge.graph is None:
                continue
            (source,) = bridge.inputs
            (output,) = bridge.outputs
            producer = source.producer
            if producer and producer.graph is bridge.graph and not source.is_output and not self.keeps(bridge):
                bridge.detach()
                producer.outputs[producer.outputs.index(source)] = output
                for user in list(source.outputs):
                    user.set_input(user.inputs.index(source), output)
                self.changes += 1
        if self._bridges:
            _drop_removed(self.model.graph)
        if self._unsorted:
            self.model.graph.toposort()
        self._bridges = []
        self._unsorted = False

    def _inherit_names(self, old: Tensor, tensor: Tensor) -> None:
        self._fresh.remove(tensor)
        tensor.name = old.name
        if tensor.producer and old.producer and not self.keeps(tensor.producer):
            tensor.producer.name = old.producer.name

    def _tensor(self, operand: Operand) -> Tensor:
        if operand is None:
            return Variable.empty()
        return operand if isinstance(operand, Tensor) else self.constant(operand)


def _feeds(node: Node, tensor: Tensor, among: set[Node]) -> bool:
    """Whether `tensor` is computed from `node` through nodes of `among`."""
    pending = list(tensor.inputs)
    seen = set()
    while pending:
        if (current := pending.pop()) is node:
            return True
        if current in among and current not in seen:
            seen.add(current)
            pending += [producer for read in current.inputs for producer in read.inputs]
    return False


def _drop_removed(graph: Graph) -> None:
    graph.nodes = [node for node in graph.nodes if node.graph is graph]
    for subgraph in graph.subgraphs():
        _drop_removed(subgraph)
