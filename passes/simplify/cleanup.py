"""Removal of nodes that are unused or repeat others."""

from __future__ import annotations

from collections.abc import Hashable

from onnx_opt.rewriter import Constant, Graph, Node, Pass, Rewriter, Tensor
from onnx_opt.rewriter.inference import input_infos
from onnx_opt.rewriter.io.attributes import schema_of
from onnx_opt.rewriter.ir.dtypes import STRING
from onnx_opt.rewriter.ir.info import TRACKED_ELEMENTS
from onnx_opt.rewriter.manager import count_nodes
from onnx_opt.rewriter.patterns import COMMUTATIVE

_RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}
)


class RemoveDeadCode(Pass):
    name = "remove-dead-code"
    description = "Remove the nodes and weights that no output depends on."

    def run(self, rw: Rewriter) -> None:
        before = count_nodes(rw.model.graph)
        rw.changes += before - count_nodes(rw.model.graph.cleanup(keep=rw.options.keep))


class MergeCommonSubexpressions(Pass):
    name = "merge-common-subexpressions"
    description = "Compute once what several nodes compute from the same inputs."

    def run(self, rw: Rewriter) -> None:
        first: dict[tuple[Graph, Hashable], Node] = {}
        for node in rw.nodes():
            if node.name in rw.options.keep or not _is_mergeable(node):
                continue
            key = (rw.graph, _signature(node))
            twin = first.setdefault(key, node)
            if twin.graph is None:
                first[key] = node
            elif twin is not node:
                for old, new in zip(list(node.outputs), list(twin.outputs), strict=True):
                    if old.is_used:
                        rw.replace(old, new)


def is_deterministic(node: Node) -> bool:
    """Whether this is a standard operator whose outputs follow from its inputs."""
    if node.domain or node.op in _RANDOM or schema_of("", node.op, node.opset) is None:
        return False
    if node.op == "Dropout" and len(node.inputs) > 2 and (training := input_infos(node)[2]):
        return training.is_constant and not training.array.any()
    return all(is_deterministic(inner) for graph in node.subgraphs() for inner in graph.nodes)


def _is_mergeable(node: Node) -> bool:
    # Runtimes fuse each DequantizeLinear with its one reader, so quantizers repeat them on purpose.
    return node.op not in ("Identity", "DequantizeLinear") and not any(node.subgraphs()) and is_deterministic(node)


def _signature(node: Node) -> Hashable:
    inputs = tuple(map(_tensor_key, node.inputs))
    attributes = frozenset((name, _attribute_key(value)) for name, value in node.attrs.items())
    unordered = node.op in COMMUTATIVE and len(inputs) == 2 and node.opset >= 7
    present = tuple(bool(tensor.name) for tensor in node.outputs)
    return node.op, node.opset, frozenset(inputs) if unordered else inputs, attributes, present


def _tensor_key(tensor: Tensor) -> Hashable:
    if isinstance(tensor, Constant) and tensor.size <= TRACKED_ELEMENTS and tensor.dtype != STRING:
        return tensor.dtype, tensor.shape, tensor.values.tobytes()
    return tensor if tensor.name else id(tensor) if isinstance(tensor, Constant) else None


def _attribute_key(value: object) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_attribute_key, value))
    return _tensor_key(value) if isinstance(value, Constant) else repr(value)  # repr tells 0.0 from -0.0


remove_dead_code = RemoveDeadCode()
merge_common_subexpressions = MergeCommonSubexpressions()
