"""Inlining of local functions, and of If branches that are known to be taken."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import onnx

from onnx_opt.rewriter import Graph, Node, Pass, Rewriter, Tensor
from onnx_opt.rewriter.io.attributes import same_meaning
from onnx_opt.rewriter.io.functions import FunctionKey
from onnx_opt.rewriter.io.reader import instantiate
from onnx_opt.rewriter.ir.node import standard_as_empty


class InlineFunctions(Pass):
    name = "inline-functions"
    description = "Replace calls of the model's local functions by their bodies."

    def run(self, rw: Rewriter) -> None:
        if not rw.model.functions:
            return
        for node in rw.nodes():
            function = rw.model.function_of(node)
            if function is None or node.name in rw.options.keep:
                continue
            nodes, results = instantiate(function, node, rw.model.opsets)
            if _adopt_opsets(rw, nodes):
                _prefix_names(nodes, node.name or node.op)
                splice(rw, node, nodes, results)
            else:
                for unused in nodes:
                    unused.detach()
                rw.decline("the function is written for another opset")
        _drop_uncalled(rw)


class InlineConstantIf(Pass):
    name = "inline-constant-if"
    description = "Replace an If whose condition is known by the branch that it takes."

    def run(self, rw: Rewriter) -> None:
        for node in rw.nodes():
            if not node.is_op("If") or rw.keeps(node):
                continue
            condition = node.inputs[0].info
            if not condition.is_constant or condition.array.size != 1:
                continue
            branch: Graph = node.attrs["then_branch" if condition.array.item() else "else_branch"]
            nodes, results = [inner for inner in branch.nodes if inner.graph], branch.outputs
            branch.nodes, branch.outputs = [], []
            for tensor in results:
                if tensor.producer and tensor.producer.graph is branch:
                    tensor.is_output, tensor.declared = False, None
            splice(rw, node, nodes, results)


def splice(rw: Rewriter, node: Node, nodes: Sequence[Node], results: Sequence[Tensor]) -> None:
    rw.insert(nodes)
    for old, new in zip(list(node.outputs), results, strict=False):
        if old.is_used:
            rw.replace(old, new)


def _walk(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for graph in node.subgraphs():
            yield from graph.walk()


def _adopt_opsets(rw: Rewriter, nodes: Sequence[Node]) -> bool:
    """Move a function's nodes to the model's opsets, if they mean the same there."""
    opsets = rw.model.opsets
    moved = [node for node in _walk(nodes) if node.opset != opsets.get(node.domain, node.opset)]
    fitting = [node for node in moved if same_meaning(node.domain, node.op, node.opset, opsets[node.domain])]
    if len(fitting) < len(moved) and not rw.options.for_runtime:
        return False
    for node in fitting:
        node.opset = opsets[node.domain]
    for node in _walk(nodes):
        opsets.setdefault(node.domain, node.opset)
    return True


def _prefix_names(nodes: Sequence[Node], prefix: str) -> None:
    for node in nodes:
        node.name = node.name and f"{prefix}/{node.name}"
        for tensor in node.outputs:
            tensor.name = tensor.name and f"{prefix}/{tensor.name}"


def called_operators(nodes: Iterable[onnx.NodeProto]) -> Iterator[FunctionKey]:
    for node in nodes:
        yield standard_as_empty(node.domain), node.op_type, node.overload
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from called_operators(graph.node)


def _drop_uncalled(rw: Rewriter) -> None:
    functions = rw.model.functions
    pending = [(node.domain, node.op, node.overload) for node in rw.model.graph.walk()]
    called = set()
    while pending:
        if (key := pending.pop()) in functions and key not in called:
            called.add(key)
            pending += called_operators(functions[key].node)
    rw.changes += len(functions) - len(called)
    rw.model.functions = {key: function for key, function in functions.items() if key in called}


inline_functions = InlineFunctions()
inline_constant_if = InlineConstantIf()
