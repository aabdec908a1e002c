"""Turns a roll, which exporters write as two slices and a Concat, into a look-up that its reader can absorb."""

from __future__ import annotations

import numpy as np

from onnx_opt.passes.simplify import forms
from onnx_opt.passes.simplify.slices import static_range
from onnx_opt.rewriter import Node, Op, Rewriter, Tensor, rule


@rule(Op("Concat", Op("Slice", "x", ..., name="tail"), Op("Slice", "x", ..., name="head"), name="node"))
def gather_rolls(rw: Rewriter, node: Node, x: Tensor, tail: Node, head: Node) -> Tensor | None:
    """Replace the end of an axis, followed by its start, with one Gather."""
    axis = forms.axis_of(node)
    first, second = static_range(tail), static_range(head)
    if first is None or second is None or not first[0] == second[0] == axis:
        return None
    if axis == len(x.info.dims) - 1:
        return rw.decline("a look-up along the last axis would prevent wide loads")
    if [*second[1], *first[1]] != [*range(len(first[1]) + len(second[1]))]:
        return None
    return rw.op("Gather", x, np.array([*first[1], *second[1]], np.int64), axis=axis)
