"""Turns Constant nodes into constants, so that rules meet one form."""

from __future__ import annotations

from onnx_opt.rewriter.edits import Rewriter
from onnx_opt.rewriter.ir.node import Node
from onnx_opt.rewriter.ir.tensors import Constant
from onnx_opt.rewriter.ops.tensor.sources import literal


def lift_constant_nodes(rw: Rewriter) -> None:
    for node in rw.nodes():
        if node.is_op("Constant") and len(node.attrs) == 1 and node.name not in rw.options.keep:
            lift_constant_node(rw, node)


def lift_constant_node(rw: Rewriter, node: Node) -> None:
    stored = node.attrs["value"].stored if "value" in node.attrs else literal(**node.attrs)
    rw.replace(node.outputs[0], Constant(node.outputs[0].name, stored))
