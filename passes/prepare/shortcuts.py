"""Merges a residual block's last convolution with that of its shortcut, so that neither result is stored."""

from __future__ import annotations

import numpy as np

from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Constant, Node, Op, Rewriter, Tensor, rule
from onnx_opt.rewriter.ir.dtypes import FLOAT16, FLOAT32

_END = np.iinfo(np.int64).max
_FIRST, _SECOND = (Op("Conv", ..., name=name, single_use=True) for name in ("first", "second"))


@rule(Op("Add", _FIRST, _SECOND), exact=False, since=11)
def merge_summed_convolutions(rw: Rewriter, first: Node, second: Node) -> Tensor | None:
    """Replace the sum of two 1 x 1 convolutions with one convolution of both inputs."""
    pair = (first, second)
    if (
        first is second
        or not all(map(_is_pointwise, pair))
        or not forms.same_shape(first.outputs[0], second.outputs[0])
    ):
        return None
    weights = np.concatenate([node.inputs[1].values for node in pair], axis=1)
    if weights.shape[1] > weights.shape[0]:
        return rw.decline("joining the inputs could move more bytes than it saves")
    biases = [bias.values for node in pair for bias in node.inputs[2:] if bias.name]
    joined = rw.op("Concat", *(_sampled(rw, node) for node in pair), axis=1)
    return rw.op("Conv", joined, weights, np.sum(biases, axis=0) if biases else None)


def _is_pointwise(node: Node) -> bool:
    weight = node.inputs[1]
    if not all(isinstance(each, Constant) for each in node.inputs[1:] if each.name):
        return False
    is_plain = node.attrs.get("group", 1) == 1 and not any(node.attrs.get("pads", ()))
    return is_plain and weight.dtype in (FLOAT16, FLOAT32) and set(weight.info.dims[2:]) == {1}


def _sampled(rw: Rewriter, node: Node) -> Tensor:
    """The pixels that the convolution reads."""
    steps = {axis: (0, _END, step) for axis, step in enumerate(node.attrs.get("strides", ()), 2) if step > 1}
    return forms.cut(rw, node.inputs[0], steps) if steps else node.inputs[0]
