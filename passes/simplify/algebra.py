"""Pairs of pointwise operators that one operator does."""

from __future__ import annotations

import numpy as np

from onnx_opt.passes.analysis.sensitivity import loses_epsilon, rounding_matters
from onnx_opt.passes.simplify import forms, weights
from onnx_opt.rewriter import Const, Constant, Node, OneOf, Op, Rewriter, RuleSet, Tensor, rule
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT64


@rule(Op("Add", Op("Add", "x", Const("a"), single_use=True), Const("b"), name="node"), exact=False)
def merge_offsets(rw: Rewriter, node: Node, x: Tensor, a: Constant, b: Constant) -> Tensor | None:
    if not (forms.fits_within(a.shape, b.shape) or forms.fits_within(b.shape, a.shape)):
        return rw.decline("their sum is larger than either")
    if not (weights.is_changeable(a, rw) and weights.is_changeable(b, rw)):
        return rw.decline("a constant is shared")
    if not dtypes.is_float(a.dtype):
        return rw.op("Add", x, np.add(a.values, b.values))
    total = weights.summed(a.values.astype(FLOAT64), b.values.astype(FLOAT64), a.dtype)
    if total is None or rounding_matters(rw, node.outputs[0]):
        return rw.decline("the rounding of the sum could matter")
    if loses_epsilon(rw, node.outputs[0], a.values, b.values):
        return rw.decline("the sum would round an epsilon away")
    return rw.op("Add", x, total)


_RECIPROCAL = OneOf(Op("Reciprocal", "y", single_use=True), Op("Div", Const("one", value=1), "y", single_use=True))


@rule(Op("Mul", "x", _RECIPROCAL, name="node"), exact=False)
def divide_directly(rw: Rewriter, node: Node, x: Tensor, y: Tensor, one: Constant | None = None) -> Tensor | None:
    if rw.options.for_runtime or not dtypes.is_float(y.dtype) or (one and not forms.fits_within(one.shape, y.shape)):
        return None
    return rw.decline("the rounding could matter") if rounding_matters(rw, node.outputs[0]) else rw.op("Div", x, y)


@rule(Op(("Add", "Sub"), "x", Op("Neg", "y", single_use=True), name="node"))
def fold_negation(rw: Rewriter, node: Node, x: Tensor, y: Tensor) -> Tensor:
    return rw.op("Sub" if node.op == "Add" else "Add", x, y)


@rule(Op("Clip", Op("Relu", "x", single_use=True), ..., name="node"), since=11)
def fold_relu_into_clip(rw: Rewriter, node: Node, x: Tensor) -> Tensor | None:
    low = node.input(1)
    least = 0 if low is None else forms.uniform(low)
    if node.opset < 11 or least is None or x.dtype is None:
        return None
    return rw.op("Clip", x, low if least > 0 else np.zeros((), x.dtype), node.input(2))


simplify_algebra = RuleSet(
    "simplify-algebra",
    "Merge constant offsets, reciprocals, negations and Relu into the next operator.",
    [merge_offsets, divide_directly, fold_negation, fold_relu_into_clip],
)
