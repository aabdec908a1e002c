"""Convolves an image before it is doubled in size, which takes four ninths of the multiplications.

A 3 x 3 window over the doubled image covers 2 x 2 pixels of the original. Which ones, and with what weights, depends
only on whether the result's row and column are even. So there are four convolutions, whose results are interleaved.
"""

from __future__ import annotations

import itertools

import numpy as np

from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Constant, Node, Op, Rewriter, Tensor, rule
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dtypes import FLOAT16, FLOAT32, FLOAT64

LEAST_CHANNELS = 64
LEAST_PIXELS = 1024
"""With fewer, the time goes into the launches and into reading the weights, of which there are more afterwards."""
_WINDOW = {"pads": [1] * 4, "strides": [1, 1], "dilations": [1, 1], "group": 1, "auto_pad": "NOTSET"}
_TAPS = np.array([[[1, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]], FLOAT64)
"""For an even and an odd result: the taps that fall on each of two pixels."""
_REPEATING = {
    "asymmetric": ("floor", "round_prefer_floor"),
    "half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
    "pytorch_half_pixel": ("round_prefer_floor", "round_prefer_ceil"),
}
"""The modes of Resize that repeat each pixel."""


@rule(Op("Conv", "doubled", "w", ..., name="node"), exact=False)
def convolve_before_doubling(rw: Rewriter, node: Node, doubled: Tensor, w: Tensor) -> None:
    """Replace a nearest-neighbour Resize by two, and a 3 x 3 Conv, with four 2 x 2 ones."""
    if not isinstance(w, Constant) or w.dtype not in (FLOAT16, FLOAT32) or w.values.shape[2:] != (3, 3):
        return
    if "pads" not in node.attrs or any(node.attrs.get(name, usual) != usual for name, usual in _WINDOW.items()):
        return
    x = _before_resize(rw, doubled) or _before_gathers(rw, doubled)
    if x is None or x.shape is None or min(w.values.shape[:2]) < LEAST_CHANNELS:
        return
    if isinstance(pixels := dims.volume((x.shape[0], *x.shape[2:])), int) and pixels < LEAST_PIXELS:
        return
    result = node.outputs[0]
    activation = forms.only_user(rw, result, "Relu", "LeakyRelu")
    parts = []
    for row, column in itertools.product((0, 1), repeat=2):
        summed = (_TAPS[row] @ w.values @ _TAPS[column].T).astype(w.dtype)
        pads = [1 - row, 1 - column, row, column]
        part = rw.rebuild(node, x, summed, *node.inputs[2:], pads=pads, kernel_shape=[2, 2])
        parts.append(rw.rebuild(activation, part) if activation else part)
    interleaved = rw.op("DepthToSpace", rw.op("Concat", *parts, axis=1), blocksize=2)
    rw.replace(activation.outputs[0] if activation else result, interleaved)


def _before_resize(rw: Rewriter, doubled: Tensor) -> Tensor | None:
    node = forms.sole_producer(rw, doubled, "Resize")
    if node is None or not isinstance(scales := node.input(2), Constant) or scales.values.tolist() != [1, 1, 2, 2]:
        return None
    roundings = _REPEATING.get(node.attrs.get("coordinate_transformation_mode", "half_pixel"), ())
    is_nearest = node.attrs.get("mode", "nearest") == "nearest" and "axes" not in node.attrs
    return node.inputs[0] if is_nearest and node.attrs.get("nearest_mode", "round_prefer_floor") in roundings else None


def _before_gathers(rw: Rewriter, x: Tensor) -> Tensor | None:
    """What a Resize of known sizes has become."""
    for axis in (2, 3):
        node = forms.sole_producer(rw, x, "Gather")
        if node is None or forms.axis_of(node) != axis or not isinstance(indices := node.inputs[1], Constant):
            return None
        x = node.inputs[0]
        size = x.info.dims[axis]
        if not isinstance(size, int) or not np.array_equal(indices.values, np.arange(2 * size) // 2):
            return None
    return x
