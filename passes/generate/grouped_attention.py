"""GroupQueryAttention as an Attention that appends to its cache, which is the form that the proof reads."""

from __future__ import annotations

import numpy as np

from onnx_opt.passes.generate.dependence import Dependence
from onnx_opt.passes.generate.expressions import UnprovenError
from onnx_opt.passes.generate.formulas import Formulas
from onnx_opt.passes.generate.signature import Signature
from onnx_opt.passes.generate.sizes import PAST
from onnx_opt.passes.lower import microsoft_attention as grouped
from onnx_opt.passes.lower.microsoft_layers import MICROSOFT
from onnx_opt.rewriter import Node, Pass, Rewriter, Tensor
from onnx_opt.rewriter.ir import dims

# This only lets ONNX Runtime drop the keys that have left the window. The fixed cache keeps and hides them.
_STORAGE = frozenset({"sliding_window_cache"})


class AppendGroupedAttention(Pass):
    """Right only for texts without padding, so only for the graph that is about to get a fixed cache."""

    name = "append-grouped-attention"
    description = "Replace a GroupQueryAttention whose cache is full by an Attention with a past."
    exact = False

    def __init__(self, signature: Signature) -> None:
        self._signature = signature

    def run(self, rw: Rewriter) -> None:
        graph = rw.model.graph
        nodes = {node for node in graph.nodes if (node.domain, node.op) == (MICROSOFT, "GroupQueryAttention")}
        formulas = Formulas(self._signature, Dependence(graph, self._signature).varying)
        # Asked before any edit, because the layers share what is asked about.
        reasons = {
            node: grouped.grouped_obstacle(rw, node, ignored=_STORAGE) or _misplaced(formulas, node) for node in nodes
        }
        for node in rw.nodes():
            if node in nodes and reasons[node]:
                rw.decline(reasons[node])
            elif node in nodes:
                _replace(rw, node)


def _misplaced(formulas: Formulas, node: Node) -> str:
    """Why the new rows may not come right after all of the past ones."""
    length = node.inputs[0].info.dims[1]
    query = dims.unknown()
    expected = {
        grouped.LAST_POSITIONS: PAST + length - 1,
        grouped.TOTAL_LENGTH: PAST + length,
        grouped.POSITIONS: PAST + (0 if length == 1 else query),
    }
    for index, value in expected.items():
        tensor = node.input(index)
        try:
            if tensor and formulas.element(tensor, (dims.unknown(), query)[: len(tensor.shape or ())]) != value:
                return "GroupQueryAttention's lengths are not those of its cache"
        except UnprovenError as reason:
            return str(reason)
    return ""


def _replace(rw: Rewriter, node: Node) -> None:
    pasts = node.inputs[grouped.PAST_KEY], node.inputs[grouped.PAST_VALUE]
    operands = grouped.grouped_operands(rw, node, _positions(rw, node.inputs[0], pasts[0]))
    result, *presents = rw.ops("Attention", *operands, None, *pasts, outputs=3, **grouped.grouped_attributes(node))
    for old, new in zip(list(node.outputs), [grouped.merge_heads(rw, result), *presents], strict=False):
        rw.replace(old, new)


def _positions(rw: Rewriter, query: Tensor, past: Tensor) -> Tensor:
    start = rw.op("Gather", rw.op("Shape", past), np.int64(2))
    end = rw.op("Add", start, rw.op("Gather", rw.op("Shape", query), np.int64(1)))
    row = rw.op("Range", start, end, np.int64(1), opset=grouped.CACHE_OPSET)
    return rw.op("Expand", row, rw.op("Shape", query, end=2, opset=grouped.CACHE_OPSET))
