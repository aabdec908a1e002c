"""Folding of Range."""

from __future__ import annotations

import warnings

import numpy as np

from onnx_opt.rewriter import Node, Op, Rewriter, Tensor, rule
from onnx_opt.rewriter.errors import ModelError
from onnx_opt.rewriter.inference import input_infos, is_foldable
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ops import definition


@rule(Op("Range", "start", "limit", "delta", name="node"))
def fold_range(rw: Rewriter, node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Array | None:
    """Replace a Range whose inputs are known by a constant, unless that would be large."""
    if delta.info.is_constant and not delta.info.array.any():
        _report_zero_step(rw, node)
        return rw.decline("the step is zero")
    operator, shape = definition(node), node.outputs[0].shape
    if operator is None or not all(tensor.info.is_constant for tensor in node.inputs):
        return rw.decline("its inputs are known only at run time")
    if shape is None or not isinstance(shape[0], int):
        return rw.decline("its inputs give no finite length")
    if shape[0] * start.info.array.itemsize > rw.options.fold_limit:
        return rw.decline(f"{shape[0]} elements are more than the fold limit allows")
    if not is_foldable(node, operator, input_infos(node)):
        return rw.decline("runtimes that add up the steps give other values")
    bounds = [tensor.info.array for tensor in (start, limit, delta)]
    values: Array = operator.run(np, bounds, operator.arguments(node, operator.compute))[0]
    return values


def _report_zero_step(rw: Rewriter, node: Node) -> None:
    """The model cannot run at all, unless the node is in a branch or loop that is never entered."""
    problem = f"{node.label} has a step of zero, so it never reaches its limit; export the model with another step"
    if rw.graph is rw.model.graph:
        raise ModelError(problem)
    warnings.warn(problem, stacklevel=1)
