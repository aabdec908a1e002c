"""Lowering of ConvInteger with zero points."""

from __future__ import annotations

import math

import numpy as np

from onnx_opt.passes.lower.padding import Padding
from onnx_opt.passes.lower.terms import Term, centred, combine, integer_sum, is_single, reshape, term, widen, zero_point
from onnx_opt.rewriter import Maybe, Node, Op, Rewriter, Tensor, rule
from onnx_opt.rewriter.ir.dtypes import INT32


@rule(Op("ConvInteger", "x", "w", Maybe("x_zero"), Maybe("w_zero"), name="node"))
def decompose_conv_integer(rw: Rewriter, node: Node, x: Tensor, w: Tensor) -> Tensor | None:
    """Replace ConvInteger's zero points by corrections to one plain integer convolution.

    Once x is padded with xz, conv(x - xz, w - wz) == conv(x, w) - xz * sum(w - wz) - wz * conv(x, 1), exactly.
    """
    if node.input(2) is None and node.input(3) is None:
        return None
    x_zero, w_zero = zero_point(node.input(2)), zero_point(node.input(3))
    if x_zero is None and w_zero is None:
        return rw.rebuild(node, x, w)
    filters = [dim for dim in w.shape or () if isinstance(dim, int)]
    if len(filters) < 3 or tuple(filters) != w.shape or x.dtype is None or w.dtype is None:
        return rw.decline("the type of an operand or the shape of the weights is not known")
    if x_zero is not None and not is_single(x_zero):
        return rw.decline("the input's zero point is not known to be a single number")
    if w_zero is not None and (w_zero.shape is None or len(w_zero.shape) > 1):
        return rw.decline("the weights' zero point is not known to be a number or a vector")
    unpadded: dict[str, None] = {}
    if x_zero is not None:
        try:
            padding = Padding.of(node, x, filters[2:])
        except ValueError as error:
            return rw.decline(str(error))
        x_zero = reshape(rw, x_zero, ())
        if padding:
            x, unpadded = padding.apply(rw, x, x_zero), {"pads": None, "auto_pad": None}

    per_filter = (-1, *(1,) * (len(filters) - 2))
    if w_zero is not None:
        w_zero = widen(rw, reshape(rw, w_zero, () if is_single(w_zero) else per_filter))
    y = rw.rebuild(node, x, w, **unpadded)
    if x_zero is not None:
        sums = reshape(rw, integer_sum(rw, term(w), range(1, len(filters))), per_filter)
        sums = centred(rw, sums, math.prod(filters[1:]), w_zero)
        y = rw.op("Sub", y, combine(rw, "Mul", widen(rw, x_zero), sums))
    if w_zero is not None:
        groups = node.attrs.get("group", 1)
        window_sums = rw.rebuild(node, x, np.ones((groups, *filters[1:]), w.dtype), **unpadded)
        y = rw.op("Sub", y, combine(rw, "Mul", _for_each_filter(rw, window_sums, groups, filters[0]), w_zero))
    return y


def _for_each_filter(rw: Rewriter, by_group: Tensor, groups: int, filters: int) -> Term:
    if groups in (1, filters):
        return by_group
    return rw.op("Gather", by_group, np.repeat(np.arange(groups, dtype=INT32), filters // groups), axis=1)
