"""Computes a node on inputs whose axes are in another order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np

from onnx_opt.passes.simplify import forms, weights
from onnx_opt.passes.simplify.regions import variables
from onnx_opt.rewriter import Constant, Node, Rewriter, Tensor
from onnx_opt.rewriter.edits import Operand
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.patterns import attribute

Order = tuple[int, ...]
_Builder = Callable[[Rewriter, Node, Tensor, Order], list[Tensor]]

REDUCTIONS = tuple(
    f"Reduce{kind}" for kind in ("Mean", "Sum", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")
)
_POINTWISE = (*forms.POINTWISE, "Clip", "PRelu", "Shrink")
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")


def turned_inputs(rw: Rewriter, node: Node) -> list[Tensor] | None:
    """The variables that change their order if the node does. None if it cannot."""
    if not forms.is_editable(rw, node, *_POINTWISE, "Concat", *_BUILDERS):
        return None
    rank = len(node.outputs[0].shape or ())
    if rank < 2:
        return None
    if node.op in _BUILDERS:
        x = node.inputs[0]
        return [x] if not isinstance(x, Constant) and len(x.shape or ()) == rank and _is_readable(node) else None
    if any(_is_laid_out(x, node) and not weights.is_changeable(x, rw) for x in node.inputs):
        return None
    inputs = [x for x in variables(node) if x.shape != ()]
    return inputs if all(x.shape is not None for x in inputs) else None


def can_turn(node: Node, order: Order) -> bool:
    """Runtimes interpolate only along the axes after the batch and the channels."""
    if node.op != "Resize" or node.attrs.get("mode", "nearest") == "nearest":
        return True
    before, after = node.inputs[0].info.dims, node.outputs[0].info.dims
    return all(before[axis] == after[axis] for axis in order[:2])


def axes_before_transpose(node: Node, order: Order) -> list[int] | None:
    """The axes over which a reduction can read the input of the Transpose before it, and give the same result."""
    axes = forms.axes_of(node)
    if axes is None or node.attrs.get("keepdims", 1):
        return None
    left = [source for axis, source in enumerate(order) if axis not in axes]
    return [order[axis] for axis in axes] if left == sorted(left) else None


def compute_turned(rw: Rewriter, node: Node, inputs: Sequence[Tensor], order: Order) -> list[Tensor]:
    """The node's results in `order`, from variables that are in it and constants that are not."""
    if node.op in _BUILDERS:
        return _BUILDERS[node.op](rw, node, inputs[0], order)
    turned = [forms.padded(x.values, len(order)).transpose(order) if _is_laid_out(x, node) else x for x in inputs]
    return [rw.rebuild(node, *turned, axis=_moved(node.attrs["axis"], order) if node.op == "Concat" else None)]


def reduce_over(rw: Rewriter, node: Node, x: Tensor, axes: list[int]) -> Tensor:
    takes_input = node.opset >= (13 if node.op == "ReduceSum" else 18)
    return rw.rebuild(node, x, sorted(axes)) if takes_input else rw.rebuild(node, x, axes=sorted(axes))


def _is_laid_out(x: Tensor, node: Node) -> TypeGuard[Constant]:
    return isinstance(x, Constant) and (x.size != 1 or node.op == "Concat")


def _moved(axis: int, order: Order) -> int:
    return order.index(axis % len(order))


def _is_readable(node: Node) -> bool:
    """Whether all that names an axis is known."""
    if node.op == "Pad":
        widths = forms.widths_of(node)
        return widths is not None and all(map(dims.is_static, widths))
    if node.op in REDUCTIONS:
        return forms.axes_of(node) is not None
    if node.op == "Slice":
        return forms.cuts_of(node) is not None
    if node.op in _SOFTMAXES:
        return node.opset >= 13
    if node.op == "CumSum":
        return node.inputs[1].info.is_constant
    if node.op == "Resize":
        return node.opset >= 11 and node.attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize"
    if node.op in _QUANTIZING:
        return node.inputs[1].shape is not None and len(node.inputs[1].shape) <= 1 and not node.attrs.get("block_size")
    return True


def _along_axis(rw: Rewriter, node: Node, x: Tensor, order: Order) -> list[Tensor]:
    if node.op in _QUANTIZING and node.inputs[1].shape in ((), (1,)):
        return [rw.rebuild(node, x, *node.inputs[1:])]
    attrs: dict[str, Any] = node.attrs | {"axis": _moved(attribute(node, "axis"), order)}
    return rw.ops(node.op, x, *node.inputs[1:], outputs=len(node.outputs), opset=node.opset, **attrs)


def _pad(rw: Rewriter, node: Node, x: Tensor, order: Order) -> list[Tensor]:
    widths = forms.widths_of(node) or []
    pads = [widths[axis][side] for side in (0, 1) for axis in order]
    if "pads" in node.attrs:
        return [rw.rebuild(node, x, pads=pads)]
    return [rw.rebuild(node, x, np.array(pads, dtypes.INT64), node.input(2))]


def _reduce(rw: Rewriter, node: Node, x: Tensor, order: Order) -> list[Tensor]:
    return [reduce_over(rw, node, x, [_moved(axis, order) for axis in forms.axes_of(node) or ()])]


def _slice(rw: Rewriter, node: Node, x: Tensor, order: Order) -> list[Tensor]:
    axes = [_moved(axis, order) for axis in forms.cuts_of(node) or ()]
    if "starts" in node.attrs:
        return [rw.rebuild(node, x, axes=axes)]
    return [rw.rebuild(node, x, *node.inputs[1:3], np.array(axes, node.inputs[1].dtype), node.input(4))]


def _cumulate(rw: Rewriter, node: Node, x: Tensor, order: Order) -> list[Tensor]:
    return [rw.rebuild(node, x, np.int64(_moved(node.inputs[1].info.array.item(), order)))]


def _tile(rw: Rewriter, node: Node, x: Tensor, order: Order) -> list[Tensor]:
    return [rw.rebuild(node, x, _reordered(rw, node.inputs[1], order))]


def _resize(rw: Rewriter, node: Node, x: Tensor, order: Order) -> list[Tensor]:
    if "axes" in node.attrs:
        return [rw.rebuild(node, x, *node.inputs[1:], axes=[_moved(axis, order) for axis in node.attrs["axes"]])]
    vectors = [_reordered(rw, each, order) if each.name and each.shape != (0,) else each for each in node.inputs[2:]]
    return [rw.rebuild(node, x, node.inputs[1], *vectors)]


def _reordered(rw: Rewriter, vector: Tensor, order: Order) -> Operand:
    return vector.values[list(order)] if isinstance(vector, Constant) else rw.op("Gather", vector, list(order))


_BUILDERS: dict[str, _Builder] = {
    **dict.fromkeys((*_SOFTMAXES, *_QUANTIZING, "Split", "Gather", "LpNormalization", "ArgMax", "ArgMin"), _along_axis),
    **dict.fromkeys(REDUCTIONS, _reduce),
    "Pad": _pad,
    "Slice": _slice,
    "CumSum": _cumulate,
    "Tile": _tile,
    "Resize": _resize,
}
