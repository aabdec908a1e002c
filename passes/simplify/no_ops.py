"""Nodes that return their input."""

from __future__ import annotations

import numpy as np

from onnx_opt.passes.simplify import forms
from onnx_opt.passes.simplify.cleanup import is_deterministic
from onnx_opt.rewriter import Const, Constant, Node, OneOf, Op, Rewriter, RuleSet, Tensor, rule
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dtypes import DType

_NEUTRAL = {"Add": 0, "Sub": 0, "Or": 0, "Xor": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1}
_KEEPS_A_SINGLE_ELEMENT = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd")


@rule(OneOf(Op(("Identity", "Sum", "Mean", "Min", "Max"), "x"), Op("Concat", "x")))
def remove_identity(rw: Rewriter, x: Tensor) -> Tensor:
    return x


@rule(Op("Dropout", "x", ..., name="node"))
def remove_dropout(rw: Rewriter, node: Node, x: Tensor) -> Tensor | None:
    if any(mask.is_used for mask in node.outputs[1:]):
        return rw.decline("the mask is in use")
    return x if is_deterministic(node) else rw.decline("it may be in training mode")


@rule(Op((*forms.VIEWS, "Expand", "Tile", "Split"), "x", ..., name="node"))
def remove_same_shape(rw: Rewriter, node: Node, x: Tensor) -> Tensor | None:
    return x if len(node.outputs) == 1 and forms.same_shape(x, node.outputs[0]) else None


@rule(Op(_KEEPS_A_SINGLE_ELEMENT, "x", ..., name="node"))
def remove_reduction_of_one(rw: Rewriter, node: Node, x: Tensor) -> Tensor | None:
    return x if forms.same_shape(x, node.outputs[0]) else None


@rule(Op("Transpose", "x", name="node"))
def remove_identity_transpose(rw: Rewriter, node: Node, x: Tensor) -> Tensor | None:
    order = forms.order_of(node)
    return x if order is not None and list(order) == sorted(order) else None


@rule(Op("Slice", "x", ..., name="node"))
def remove_whole_slice(rw: Rewriter, node: Node, x: Tensor) -> Tensor | None:
    cuts = forms.cuts_of(node) if forms.same_shape(x, node.outputs[0]) else None
    if cuts is None:
        return None
    forwards = all(dims.at_most(1, step) or x.info.dims[axis] == 1 for axis, (_, _, step) in cuts.items())
    return x if forwards else rw.decline("it reverses an axis")


@rule(Op("Pad", "x", ..., name="node"))
def remove_empty_pad(rw: Rewriter, node: Node, x: Tensor) -> Tensor | None:
    widths = forms.widths_of(node)
    return x if widths is not None and all(pair == (0, 0) for pair in widths) else None


@rule(Op(("MaxPool", "AveragePool"), "x", name="node"))
def remove_pool_of_one(rw: Rewriter, node: Node, x: Tensor) -> Tensor | None:
    window = {*node.attrs.get("kernel_shape", ()), *node.attrs.get("strides", ())}
    return x if window == {1} and not any(node.attrs.get("pads", ())) and len(node.outputs) == 1 else None


@rule(Op("Concat", ..., name="node"))
def drop_empty_parts(rw: Rewriter, node: Node) -> Tensor | None:
    axis = forms.axis_of(node)
    parts = [x for x in node.inputs if axis is None or (x.shape or ())[axis : axis + 1] != (0,)]
    return rw.rebuild(node, *parts) if 0 < len(parts) < len(node.inputs) else None


@rule(Op(tuple(_NEUTRAL), "x", Const("c"), name="node"))
def remove_neutral_operand(rw: Rewriter, node: Node, x: Tensor, c: Constant) -> Tensor | None:
    if forms.uniform(c) != _NEUTRAL[node.op]:
        return None
    return x if forms.fits_within(c.shape, x.shape) else rw.decline("the constant may widen the result")


@rule(OneOf(Op("Not", Op("Not", "x")), Op("Neg", Op("Neg", "x"))))
def remove_double_negation(rw: Rewriter, x: Tensor) -> Tensor:
    return x


@rule(Op(("Relu", "Abs", "Sign", "Floor", "Ceil", "Round"), "x", name="node"))
def remove_repeated(rw: Rewriter, node: Node, x: Tensor) -> Tensor | None:
    return x if x.producer and x.producer.is_op(node.op) else None


@rule(OneOf(Op(("And", "Or"), "x", "x"), Op(("Min", "Max"), "x", "x")))
def remove_choice_of_one(rw: Rewriter, x: Tensor) -> Tensor:
    return x


@rule(Op("Where", "condition", "a", "b"))
def remove_decided_where(rw: Rewriter, condition: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
    decided = True if a is b else forms.uniform(condition)
    if decided is None:
        return None
    taken, other = (a, b) if decided else (b, a)
    fitting = all(forms.fits_within(x.shape, taken.shape) for x in (condition, other))
    return taken if fitting else rw.decline("the other inputs may widen the result")


@rule(Op("Where", Op("Not", "condition"), "a", "b"))
def swap_negated_where(rw: Rewriter, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return rw.op("Where", condition, b, a)


@rule(Op("CastLike", "x", "like", name="node"))
def resolve_cast_like(rw: Rewriter, node: Node, x: Tensor, like: Tensor) -> Tensor | None:
    if like.dtype is None:
        return rw.decline("the type is unknown")
    return rw.op("Cast", x, opset=node.opset, to=dtypes.to_onnx(like.dtype), **node.attrs)


@rule(Op("Cast", "x", name="node"))
def remove_cast(rw: Rewriter, node: Node, x: Tensor) -> Tensor | None:
    return x if x.dtype is not None and node.attrs.get("to") == dtypes.to_onnx(x.dtype) else None


@rule(Op("Cast", Op("Cast", "x", name="inner"), name="node"))
def skip_lossless_cast(rw: Rewriter, node: Node, inner: Node, x: Tensor) -> Tensor | None:
    source, middle, target = x.dtype, inner.outputs[0].dtype, node.outputs[0].dtype
    if source is None or middle is None or target is None or not _holds_all(middle, source):
        return rw.decline("the first cast may change values")
    if target == source:
        return x
    # Out of range, integers wrap and floats have no defined result.
    if (
        target.isbuiltin != 1
        or target == dtypes.STRING
        or (middle.kind == "f" and target.kind in "iu" and source.kind in "iu")
    ):
        return rw.decline("a direct cast may behave differently")
    return rw.rebuild(node, x)


def _holds_all(wide: DType, narrow: DType) -> bool:
    if narrow == dtypes.BFLOAT16:
        return wide in (dtypes.FLOAT32, dtypes.FLOAT64)
    if wide.kind not in "iuf" or narrow.kind not in "biuf" or not (wide.isbuiltin == narrow.isbuiltin == 1):
        return False
    if narrow.kind in "iu" and wide.kind == "f":  # NumPy calls int64 to float64 safe
        return bool(np.iinfo(narrow).bits <= np.finfo(wide).nmant)
    return bool(np.can_cast(narrow, wide, "safe"))


remove_no_ops = RuleSet(
    "remove-no-ops",
    "Remove nodes that return their input unchanged.",
    [
        remove_identity,
        remove_dropout,
        remove_same_shape,
        remove_reduction_of_one,
        remove_identity_transpose,
        remove_whole_slice,
        remove_empty_pad,
        remove_pool_of_one,
        drop_empty_parts,
        remove_neutral_operand,
        remove_double_negation,
        remove_repeated,
        remove_choice_of_one,
        remove_decided_where,
        swap_negated_where,
        resolve_cast_like,
        remove_cast,
        skip_lossless_cast,
    ],
)
