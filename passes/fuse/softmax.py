"""Softmax and LogSoftmax that exporters spell out."""

from __future__ import annotations

from onnx_opt.passes.analysis.sensitivity import Use, rounding_matters
from onnx_opt.passes.fuse.matching import reduced_axes
from onnx_opt.rewriter import Node, OneOf, Op, Rewriter, RuleSet, Tensor, rule
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.patterns import attribute

_ONE_AXIS_FROM = 13
_SUM_OF_POWERS = Op("ReduceSum", Op("Exp", "x"), ..., name="total")


@rule(
    OneOf(Op("Div", Op("Exp", "x"), _SUM_OF_POWERS), Op("Mul", Op("Exp", "x"), Op("Reciprocal", _SUM_OF_POWERS))),
    exact=False,
)
def fuse_softmax_quotient(rw: Rewriter, x: Tensor, total: Node) -> Tensor | None:
    """exp(x) / sum(exp(x))."""
    return _over_axis(rw, "Softmax", x, total)


@rule(Op("Sub", "x", OneOf(Op("Log", _SUM_OF_POWERS), Op("ReduceLogSumExp", "x", ..., name="total"))), exact=False)
def fuse_log_softmax(rw: Rewriter, x: Tensor, total: Node) -> Tensor | None:
    """x - log(sum(exp(x)))."""
    return _over_axis(rw, "LogSoftmax", x, total)


@rule(Op(("Softmax", "LogSoftmax"), Op("Sub", "x", Op("ReduceMax", "x", ..., name="peak")), name="node"), exact=False)
def drop_softmax_shift(rw: Rewriter, node: Node, x: Tensor, peak: Node) -> Tensor | None:
    """Softmax subtracts the maximum by itself."""
    if (axes := reduced_axes(peak)) is None:
        return None
    first = attribute(node, "axis") % x.info.rank
    if axes != tuple(range(first, first + 1 if node.opset >= _ONE_AXIS_FROM else x.info.rank)):
        return rw.decline("the maximum is taken over other axes")
    return rw.rebuild(node, x)


def _over_axis(rw: Rewriter, op: str, x: Tensor, total: Node) -> Tensor | None:
    axes = reduced_axes(total)
    if axes is None or len(axes) != 1 or not dtypes.is_float(x.dtype):
        return rw.decline("the sum is not over one axis that it keeps")
    if rounding_matters(rw, rw.node.outputs[0], Use.STEP):
        return rw.decline("the rounding could matter")
    if axes[0] == x.info.rank - 1:
        return rw.op(op, x, axis=axes[0])
    if not rw.can_use(_ONE_AXIS_FROM):
        return rw.decline(f"an inner axis needs opset {_ONE_AXIS_FROM}")
    return rw.op(op, x, axis=axes[0], opset=_ONE_AXIS_FROM)


fuse_softmax = RuleSet(
    "fuse-softmax", "Fuse Softmax and LogSoftmax.", [fuse_softmax_quotient, fuse_log_softmax, drop_softmax_shift]
)
