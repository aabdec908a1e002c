"""Computes the logits of one position in each row, and not of the whole prompt."""

from __future__ import annotations

from collections.abc import Container

from onnx_opt.passes.generate.builder import Builder
from onnx_opt.passes.generate.expressions import UnprovenError
from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Node, Tensor
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim

_PRODUCTS = ("MatMul", "MatMulInteger", "MatMulNBits", "Gemm")
_VIEWS = (*forms.VIEWS, "Identity")


def logits_at(builder: Builder, logits: Tensor, tokens: Tensor, index: Tensor) -> Tensor:
    """[batch, vocabulary]: for each row of `tokens`, the logits of the position that `index` names."""
    batch, length = tokens.info.dims
    if _rows(logits) not in (batch, batch * length):
        raise UnprovenError("the logits may not have one row for each token")
    if length == 1:
        return _as_matrix(builder, logits)
    head: list[tuple[Node, int]] = []
    hidden = logits
    while (node := hidden.producer) and (operand := _row_operand(node, {batch, batch * length})) is not None:
        # The model may keep only the last position itself, but that is padding in all rows except the longest.
        if not _takes_last_position(node, batch, length):
            head.append((node, operand))
        hidden = node.inputs[operand]
    if _rows(hidden) != batch * length:
        raise UnprovenError("the logits may not have one row for each token")

    by_position = builder.op(
        "Reshape", hidden, builder.op("Concat", builder.op("Shape", tokens), [_width(hidden)], axis=0)
    )
    rows = builder.op("GatherND", by_position, builder.op("Unsqueeze", index, [1]), batch_dims=1)
    for node, operand in reversed(head):
        if node.op not in _VIEWS:
            inputs = [rows if at == operand else tensor for at, tensor in enumerate(node.inputs)]
            attributes = node.attrs | ({"axis": -1} if node.is_op(*forms.NORMS) else {})
            rows = _as_matrix(builder, builder.op(node.op, *inputs, domain=node.domain, opset=node.opset, **attributes))
    return rows


def _row_operand(node: Node, counts: Container[Dim]) -> int | None:
    """The one input of which each row gives the same row of the result, if all other inputs suit any row."""
    result = node.outputs[0]
    operands = [at for at, x in enumerate(node.inputs) if x.name and (x.shape is None or not dims.is_static(x.shape))]
    if node.is_op(*_VIEWS, "Slice", "Gather"):
        operands = [0]
    if len(operands) != 1 or any(other.is_used for other in node.outputs[1:]):
        return None
    x = node.inputs[operands[0]]
    others = [other for other in node.inputs if other.name and other is not x]
    if _rows(x) not in counts or _rows(result) not in counts:
        return None
    if node.is_op("Slice", "Gather"):
        is_row_wise = x.info.rank == 3 and _takes_last_position(node, *x.info.dims[:2])
    elif node.is_op(*_VIEWS):
        is_row_wise = x.info.dims[-1] == result.info.dims[-1]
    elif node.op in _PRODUCTS:
        is_matrix = node.op == "MatMulNBits" or node.inputs[1].info.rank == 2
        is_row_wise = operands == [0] and is_matrix and not node.attrs.get("transA")
    else:
        is_over_last_axis = node.is_op(*forms.NORMS) and node.attrs.get("axis", -1) in (-1, x.info.rank - 1)
        are_vectors = all(dims.volume(other.info.dims[:-1]) == 1 for other in others)
        is_row_wise = (is_over_last_axis or node.is_op(*forms.POINTWISE)) and are_vectors
    return operands[0] if is_row_wise else None


def _takes_last_position(node: Node, batch: Dim, length: Dim) -> bool:
    x = node.inputs[0]
    if not node.is_op("Slice", "Gather") or x.info.dims[:-1] != (batch, length):
        return False
    if node.is_op("Gather"):
        index = node.inputs[1].info
        return forms.axis_of(node) == 1 and index.value is not None and index.elements in ([-1], [length - 1])
    cuts = forms.cuts_of(node) or {}
    return list(cuts) == [1] and cuts[1][0] in (-1, length - 1) and _rows(node.outputs[0]) == batch


def _rows(x: Tensor) -> Dim | None:
    return dims.volume(x.shape[:-1]) if x.shape and isinstance(x.shape[-1], int) else None


def _width(x: Tensor) -> int:
    width = x.info.dims[-1]
    assert isinstance(width, int)
    return width


def _as_matrix(builder: Builder, x: Tensor) -> Tensor:
    return x if x.info.rank == 2 else builder.op("Reshape", x, [-1, _width(x)])
