"""Finds the tensors of which only the first rows are read, as when a Slice takes the best boxes after suppression."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from onnx_opt.rewriter import Constant, Node, Tensor
from onnx_opt.rewriter.ir.dims import LARGEST_SIZE


def wanted_rows(nodes: Sequence[Node]) -> dict[Tensor, int]:
    """`nodes` are in order, with those of an If's branches before it. Nothing can tell if later rows are missing."""
    wanted: dict[Tensor, int] = {}
    handed_to: dict[Tensor, list[Tensor]] = {}
    for node in reversed(nodes):
        for graph in node.subgraphs() if node.is_op("If") else ():
            for inner, outer in zip(graph.outputs, node.outputs, strict=True):
                if inner.inputs and inner.inputs[0] in graph.nodes:
                    handed_to.setdefault(inner, []).append(outer)
        for tensor in node.outputs:
            counts = [_rows_read(user, tensor, wanted) for user in tensor.outputs]
            if tensor.is_output:
                counts += [wanted.get(outer, math.inf) for outer in handed_to.get(tensor, [])] or [math.inf]
            if counts and max(counts) < LARGEST_SIZE:
                wanted[tensor] = int(max(counts))
    return wanted


def _rows_read(user: Node, tensor: Tensor, wanted: Mapping[Tensor, int]) -> float:
    keeps_rows = user.is_op("Cast", "Gather", "Identity", "Slice", "Squeeze", "Unsqueeze")
    if not keeps_rows or not tensor.shape or tensor in user.inputs[1:]:
        return math.inf
    rank = len(tensor.shape) + user.is_op("Unsqueeze")
    passed_on = wanted.get(user.outputs[0], math.inf)
    if user.is_op("Cast", "Identity"):
        return passed_on
    if user.is_op("Gather"):
        return passed_on if user.attrs.get("axis", 0) % rank else math.inf
    if not user.is_op("Slice"):
        axes = _integers(user, 1, "axes")
        return passed_on if axes and all(axis % rank for axis in axes) else math.inf
    starts = _integers(user, 1, "starts")
    ends = _integers(user, 2, "ends")
    axes = _integers(user, 3, "axes")
    steps = _integers(user, 4, "steps")
    if starts is None or ends is None or axes is None or steps is None:
        return math.inf
    for at, axis in enumerate(axes or range(len(starts))):
        if axis % rank == 0:
            return ends[at] if starts[at] >= 0 and ends[at] >= 0 and (not steps or steps[at] > 0) else math.inf
    return passed_on


def _integers(node: Node, position: int, attribute: str) -> list[int] | None:
    """Empty if they are left out, and None if they are computed."""
    operand = node.input(position)
    if operand is None:
        return list(node.attrs.get(attribute, ()))
    return list(operand.values.ravel().tolist()) if isinstance(operand, Constant) else None
