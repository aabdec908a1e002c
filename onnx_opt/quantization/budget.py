"""Chooses the layers that stay wider, so that a model meets an error budget or keeps its outputs' shapes."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

from onnx_opt.passes.analysis.sensitivity import Use, direct_use
from onnx_opt.passes.quantize.layers import Layer
from onnx_opt.rewriter import Graph, Node

_RETRIED_LAYERS = 8
_Item = TypeVar("_Item")


def fewest_to_keep(ranked: Sequence[_Item], meets_budget: Callable[[Collection[_Item]], bool]) -> list[_Item]:
    """`ranked` has the most sensitive first. Keeping none is known to miss the budget, and keeping all to meet it.

    Bisection finds how many are needed. The last few of those then get a second chance.
    """
    count = bisect.bisect_left(range(len(ranked)), True, lo=1, key=lambda count: meets_budget(ranked[:count]))
    kept = list(ranked[:count])
    for layer in reversed(kept[:-1][-_RETRIED_LAYERS:]):
        if meets_budget(fewer := [each for each in kept if each != layer]):
            kept = fewer
    return kept


def steering_layers(graph: Graph, layers: Iterable[Layer]) -> list[Layer]:
    """The layers whose results are rounded to whole numbers, such as the durations in a speech synthesizer."""
    pending = [
        tensor
        for node in graph.walk()
        for index, tensor in enumerate(node.inputs)
        if tensor.dtype is not None and tensor.dtype.kind in "fV" and direct_use(node, index) & Use.ROUNDING
    ]
    reached: set[Node] = set()
    while pending:
        node = pending.pop().producer
        if node and node not in reached and not node.is_op("Shape", "Size"):
            reached.add(node)
            pending += node.reads()
    return [layer for layer in layers if layer.node in reached]
