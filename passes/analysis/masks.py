"""Finds the huge negative constants whose only purpose is to vanish in a softmax."""

from __future__ import annotations

from onnx_opt.rewriter import Constant, Graph, Node, Options, Tensor
from onnx_opt.rewriter.ir import dtypes

_MOVES = frozenset(
    {
        "Cast",
        "Concat",
        "Expand",
        "Flatten",
        "Gather",
        "Identity",
        "Reshape",
        "Slice",
        "Squeeze",
        "Tile",
        "Transpose",
        "Trilu",
        "Unsqueeze",
    }
)
_KEEP_SIGN = _MOVES | {"Add", "Sum", "Where", "Max", "Min", "ConstantOfShape"}
_LONGEST_CHAIN = 12


def masking_nodes(graph: Graph, options: Options) -> set[Node]:
    """The nodes at which a huge negative input only masks a softmax, so that a smaller one does as well."""
    found: set[Node] = set()
    for node in reversed(list(graph.walk())):
        if node.is_among(options.keep):
            continue
        if node.is_op(*_KEEP_SIGN) or (node.is_op("Mul") and any(map(_is_indicator, node.inputs))):
            result = node.outputs[0]
            if not result.is_output and all(user in found or _is_end(user) for user in result.outputs):
                found.add(node)
        elif node.is_op("Attention") and node.attrs.get("qk_matmul_output_mode") != 2 and not options.for_runtime:
            found.add(node)
    return found


def _is_end(user: Node) -> bool:
    if user.is_op("Equal"):
        return any(isinstance(other, Constant) and not other.values.any() for other in user.inputs)
    return user.is_op("Softmax", "Shape", "Size")


def _is_indicator(tensor: Tensor) -> bool:
    """Whether the tensor holds whole numbers, as `1 - Cast(mask)` does."""
    for _ in range(_LONGEST_CHAIN):
        node = tensor.producer
        if tensor.dtype is not None and not dtypes.is_float(tensor.dtype):
            return True
        if node and node.is_op("Sub") and isinstance(one := node.inputs[0], Constant) and (one.values == 1).all():
            tensor = node.inputs[1]
        elif node and node.is_op(*_MOVES) and node.op != "Concat":
            tensor = node.inputs[0]
        else:
            break
    return False
