"""Splits a product whose halves gate each other, so that the second one's kernel applies the gate."""

from __future__ import annotations

from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Constant, Node, Op, Rewriter, Tensor, rule
from onnx_opt.rewriter.ops import definition

_LONGEST_ACTIVATION = 8


@rule(Op("Split", "joined", ..., name="node"), exact=False)
def split_gated_products(rw: Rewriter, node: Node, joined: Tensor) -> None:
    """Give each half of GEGLU or SwiGLU a product of its own."""
    if len(node.outputs) != 2 or not joined.shape or forms.axis_of(node) != len(joined.shape) - 1:
        return
    if not forms.same_shape(*node.outputs) or not (_gates(*node.outputs) or _gates(*node.outputs[::-1])):
        return
    sums = joined
    bias = None
    if added := forms.sole_producer(rw, joined, "Add"):
        sums, bias = sorted(added.inputs, key=lambda tensor: isinstance(tensor, Constant))
        if not isinstance(bias, Constant) or bias.shape != joined.shape[-1:]:
            return
    product = forms.sole_producer(rw, sums, "MatMul")
    if not product or not isinstance(weights := product.inputs[1], Constant) or weights.only_user is not product:
        return
    if weights.values.ndim != 2 or weights.values.shape[1:] != joined.shape[-1:]:
        return
    half = weights.values.shape[1] // 2
    for output, columns in zip(list(node.outputs), (slice(half), slice(half, None)), strict=True):
        part = rw.rebuild(product, product.inputs[0], weights.values[:, columns])
        rw.replace(output, rw.op("Add", part, bias.values[columns]) if isinstance(bias, Constant) else part)


def _gates(gate: Tensor, value: Tensor) -> bool:
    """Whether `value` is only multiplied by a pointwise function of `gate`."""
    user = value.only_user
    if user is None or not user.is_op("Mul"):
        return False
    reached = [tensor for tensor in user.inputs if tensor is not value]
    for tensor in reached:
        source = tensor.producer
        if source and len(reached) < _LONGEST_ACTIVATION and (operator := definition(source)) and operator.pointwise:
            reached += source.inputs
    return any(tensor is gate for tensor in reached)
