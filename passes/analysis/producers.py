"""Which nodes a rewrite may look through."""

from __future__ import annotations

from onnx_opt.rewriter import Node, Rewriter, Tensor
from onnx_opt.rewriter.passes import OLDEST_OPSET


def is_editable(rw: Rewriter, node: Node, *ops: str) -> bool:
    """Whether this is one of these standard operators, and a rewrite may take it apart."""
    return node.is_op(*ops) and node.opset >= OLDEST_OPSET and not rw.keeps(node)


def producer(rw: Rewriter, tensor: Tensor, *ops: str) -> Node | None:
    node = tensor.producer
    return node if node and is_editable(rw, node, *ops) else None


def is_private(tensor: Tensor) -> bool:
    """Whether one node alone reads the tensor, so that fusing that node removes it."""
    return not tensor.is_output and all(user is tensor.outputs[0] for user in tensor.outputs)
