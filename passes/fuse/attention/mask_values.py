"""Changes to the nodes that compute a mask."""

from __future__ import annotations

import math

import numpy as np

from onnx_opt.passes.fuse.matching import fused_type
from onnx_opt.passes.fuse.views import RESHAPES
from onnx_opt.passes.simplify.forms import producer
from onnx_opt.rewriter import Constant, Rewriter, Tensor
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array

_DEEPEST = 8
_POINTWISE = ("Add", "Sub", "Mul", "Cast", "Where", "Not", "And", "Or", "Equal")
_MOVES = (*RESHAPES, "Expand", "Transpose", "Slice", "Gather", "Tile", "Trilu")


def narrowed(rw: Rewriter, mask: Tensor, depth: int = _DEEPEST) -> Tensor:
    """A tensor that broadcasts to the mask, computed without the mask's own broadcasts."""
    if isinstance(mask, Constant):
        values = mask.values
        for axis in range(values.ndim):
            if values.shape[axis] > 1 and (values == (first := values.take([0], axis))).all():
                values = first
        return mask if values.shape == mask.shape else rw.constant(values)
    node = producer(rw, mask, "Expand", *_POINTWISE) if depth else None
    if node is None or any(x.shape is None for x in node.inputs):
        return mask
    if node.op == "Expand":
        return narrowed(rw, node.inputs[0], depth - 1)
    inputs = [narrowed(rw, x, depth - 1) for x in node.inputs]
    return mask if inputs == list(node.inputs) else rw.rebuild(node, *inputs)


def above_lowest(rw: Rewriter, mask: Tensor) -> Tensor:
    """The mask with the lowest float moved up by one step, and nothing else moved further."""
    limits = dtypes.limits(fused_type(mask))
    if _magnitude(rw, mask, _DEEPEST) < float(limits.max):
        return mask
    shrink = np.array(1 - float(limits.epsneg), mask.dtype)
    if isinstance(mask, Constant):
        return rw.constant(_shrunk(mask, shrink))
    if node := producer(rw, mask, "Where"):
        return rw.rebuild(node, node.inputs[0], *(above_lowest(rw, branch) for branch in node.inputs[1:]))
    if (node := producer(rw, mask, "Mul")) and isinstance(factor := node.inputs[1], Constant):
        return rw.rebuild(node, node.inputs[0], _shrunk(factor, shrink))
    return rw.op("Mul", mask, shrink)


def _shrunk(constant: Constant, shrink: Array) -> Array:
    return np.asarray(constant.values * shrink, constant.dtype)


def _magnitude(rw: Rewriter, tensor: Tensor, depth: int) -> float:
    """A bound on the tensor's finite values."""
    if isinstance(tensor, Constant):
        values = np.abs(tensor.values.astype(dtypes.FLOAT64))
        return float(values.max(initial=0, where=np.isfinite(values)))
    if not dtypes.is_float(tensor.dtype):
        return math.inf if tensor.dtype is None else 1 if tensor.dtype == dtypes.BOOL else 2.0**64
    node = producer(rw, tensor, "Add", "Sub", "Mul", "Where", "Cast", *_MOVES) if depth else None
    if node is None:
        return math.inf
    operands = {"Where": node.inputs[1:], "Add": node.inputs, "Sub": node.inputs, "Mul": node.inputs}
    bounds = [_magnitude(rw, x, depth - 1) for x in operands.get(node.op, node.inputs[:1])]
    return max(bounds) if node.op == "Where" else math.prod(bounds) if node.op == "Mul" else sum(bounds)
