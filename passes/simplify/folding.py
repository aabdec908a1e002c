"""Constant folding."""

from __future__ import annotations

import numpy as np

from onnx_opt.rewriter import Constant, Node, Pass, Rewriter
from onnx_opt.rewriter.inference import BAD_ARGUMENTS, input_infos, is_foldable
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.literals import lift_constant_node
from onnx_opt.rewriter.ops import definition

# Folding these would undo quantization, or belongs to a pass of its own.
_NEVER_FOLDED = frozenset({"QuantizeLinear", "DequantizeLinear", "Range"})


class FoldConstants(Pass):
    name = "fold-constants"
    description = "Compute ahead what depends only on constants and known shapes, unless the model would grow."

    def run(self, rw: Rewriter) -> None:
        for node in rw.nodes():
            if node.op in _NEVER_FOLDED or node.name in rw.options.keep:
                continue
            if node.is_op("Constant") and not node.outputs[0].info.is_constant:
                lift_constant_node(rw, node)
            elif all(tensor.info.is_constant for tensor in node.outputs):
                for tensor in list(node.outputs):
                    if tensor.outputs or not (node.is_op("Identity") and isinstance(node.inputs[0], Constant)):
                        rw.replace(tensor, tensor.info.array)
            elif all(isinstance(tensor, Constant) or not tensor.name for tensor in node.inputs):
                _fold(rw, node)


def _fold(rw: Rewriter, node: Node) -> None:
    operator = definition(node)
    if operator is None or node.is_op("Identity") or not is_foldable(node, operator, input_infos(node)):
        return
    growth = _growth(node)
    if growth is None or (growth > rw.options.fold_limit and not _widens_scales(rw, node)):
        rw.decline("the result's size is unknown" if growth is None else f"the model would grow by {growth} bytes")
        return
    inputs = [tensor.values if isinstance(tensor, Constant) else None for tensor in node.inputs]
    try:
        with np.errstate(all="ignore"):
            results = operator.run(np, inputs, operator.arguments(node, operator.compute))
    except BAD_ARGUMENTS as error:
        rw.decline(f"it cannot be computed: {error}")
        return
    for tensor, result in zip(list(node.outputs), results, strict=False):
        if tensor.is_used:
            rw.replace(tensor, result)


def _widens_scales(rw: Rewriter, node: Node) -> bool:
    """Scales are stored in 16 bits to keep the file small. A Session's kernels want them as constants."""
    result = node.outputs[0]
    are_scales = all(user.is_op("DequantizeLinear") and user.inputs[1] is result for user in result.outputs)
    return rw.options.for_runtime and node.is_op("Cast") and are_scales


def _growth(node: Node) -> int | None:
    """Bytes that folding adds: the results, less the constants that only this node reads."""
    added = 0
    for tensor in node.outputs:
        size = None if tensor.shape is None else dims.volume(tensor.shape)
        if node.op == "NonZero":  # at most one index of each axis for each element
            size = max(1, node.inputs[0].info.rank) * dims.volume(node.inputs[0].info.dims)
        if tensor.is_used:
            if tensor.dtype is None or not isinstance(size, int):
                return None
            added += size * dtypes.bits(tensor.dtype) // 8
    freed = {t for t in node.inputs if isinstance(t, Constant) and all(user is node for user in t.outputs)}
    return added - sum(tensor.size * dtypes.bits(tensor.dtype) // 8 for tensor in freed)


fold_constants = FoldConstants()
