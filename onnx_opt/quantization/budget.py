"""Chooses the layers that stay float, so that a model meets an error budget or keeps its outputs' shapes."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Sequence

from onnx_opt.passes.quantize.layers import Layer
from onnx_opt.rewriter import Node, Tensor
from onnx_opt.rewriter.ir import dtypes

_RETRIED_LAYERS = 16


def fewest_to_keep(alone: dict[int, float], meets_budget: Callable[[Collection[int]], bool]) -> set[int]:
    """`alone` is the output's SQNR with just that layer quantized; `meets_budget` takes the layers that stay float.

    Bisection finds how many of the most sensitive layers are needed. Each of those then gets a second chance.
    """
    ranked = sorted(alone, key=alone.__getitem__)
    count = bisect.bisect_left(range(len(ranked)), True, lo=1, key=lambda count: meets_budget(ranked[:count]))
    kept = set(ranked[:count])
    for index in reversed(ranked[: count - 1][-_RETRIED_LAYERS:]):
        if meets_budget(kept - {index}):
            kept.remove(index)
    return kept


def steering_layers(nodes: Sequence[Node], layers: Sequence[Layer]) -> set[int]:
    """The layers whose results are rounded to whole numbers, such as the durations in a speech synthesizer."""
    pending: list[Tensor] = [node.inputs[0] for node in nodes if _rounds(node)]
    reached: set[Node] = set()
    while pending:
        node = pending.pop().producer
        if node and node not in reached and not node.is_op("Shape", "Size"):
            reached.add(node)
            pending += node.reads()
    return {layer.index for layer in layers if layer.node in reached}


def _rounds(node: Node) -> bool:
    if node.is_op("Cast"):
        return dtypes.is_float(node.inputs[0].dtype) and dtypes.is_integer(node.outputs[0].dtype)
    return node.is_op("Ceil", "Floor", "Round")
