"""Explicit broadcasts that pointwise operators do by themselves."""

from __future__ import annotations

import numpy as np

from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Constant, Node, Op, Rewriter, RuleSet, Tensor, rule
from onnx_opt.rewriter.ir import dtypes

_SPREADING = ("Expand", "ConstantOfShape")


def _unspread(rw: Rewriter, node: Node) -> tuple[Tensor, Tensor]:
    """What an Expand or ConstantOfShape repeats, and the shape that it is given."""
    if node.op == "Expand":
        return node.inputs[0], node.inputs[1]
    fill = node.attrs["value"].values.reshape(()) if "value" in node.attrs else np.float32(0)
    return rw.constant(fill), node.inputs[0]


def _can_expand(rw: Rewriter, x: Tensor) -> bool:
    """Runtimes have Expand only for the common types."""
    return rw.opset >= 8 and x.dtype is not None and x.dtype.isbuiltin == 1 and x.dtype != dtypes.STRING


@rule(Op(forms.POINTWISE, ..., name="node"))
def compute_before_broadcast(rw: Rewriter, node: Node) -> Tensor | None:
    """op(expand(x), y) is op(x, y), expanded afterwards unless y already has the missing axes."""
    result = node.outputs[0]
    for operand in node.inputs:
        spread = forms.producer(rw, operand, *_SPREADING)
        if spread is None or not forms.broadcasts(node):
            continue
        small, shape = _unspread(rw, spread)
        inputs = [small if x is operand else x for x in node.inputs]
        narrow = rw.rebuild(node, *inputs)
        if forms.same_shape(narrow, result):
            return narrow
        if _can_expand(rw, result) and (operand.only_user or all(isinstance(x, Constant) for x in inputs)):
            return rw.op("Expand", narrow, shape)
    return None


@rule(Op("Expand", Op(_SPREADING, ..., name="inner"), "shape", name="node"))
def merge_expands(rw: Rewriter, node: Node, inner: Node, shape: Tensor) -> Tensor | None:
    merged = rw.op("Expand", _unspread(rw, inner)[0], shape)
    return merged if _can_expand(rw, merged) and forms.same_shape(merged, node.outputs[0]) else None


@rule(Op("Reshape", Op(_SPREADING, ..., name="inner"), "shape", name="node"))
def reshape_filled(rw: Rewriter, node: Node, inner: Node, shape: Tensor) -> Tensor | None:
    """A tensor filled with one number is made in its final shape at once."""
    fill, sizes = _unspread(rw, inner)[0], shape.info.value
    if not isinstance(fill, Constant) or fill.size != 1 or sizes is None or not _can_expand(rw, fill):
        return None
    if tuple(sizes.ravel().tolist()) != node.outputs[0].shape:
        return rw.decline("the target is not the result's shape")
    return rw.op("Expand", fill.values.reshape(()), shape)


@rule(Op("Tile", "x", "repeats"))
def tile_to_expand(rw: Rewriter, x: Tensor, repeats: Tensor) -> Tensor | None:
    """Repeating only axes of size 1 is a broadcast."""
    counts = repeats.info.value
    if counts is None or x.shape is None or len(x.shape) != counts.size or not _can_expand(rw, x):
        return None
    return rw.op("Expand", x, repeats) if all(1 in pair for pair in zip(x.shape, counts.flat, strict=True)) else None


@rule(Op("Gather", "table", Op("Expand", "indices", "shape", single_use=True), name="node"))
def gather_before_broadcast(rw: Rewriter, node: Node, table: Tensor, indices: Tensor, shape: Tensor) -> Tensor | None:
    """Look up each index once, and repeat the rows."""
    if forms.axis_of(node) != 0 or not _can_expand(rw, table) or shape.info.value is None:
        return None
    wider = rw.op("Concat", shape, [1] * (table.info.rank - 1), axis=0)
    return rw.op("Expand", rw.rebuild(node, table, indices), wider)


remove_broadcasts = RuleSet(
    "remove-broadcasts",
    "Compute on small tensors, and leave Expand, Tile and ConstantOfShape to the operators that broadcast.",
    [compute_before_broadcast, merge_expands, reshape_filled, tile_to_expand, gather_before_broadcast],
)
