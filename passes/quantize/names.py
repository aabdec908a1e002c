"""Follows layers through the optimizer, which renames, folds and merges them, so that users see their own names."""

from __future__ import annotations

import difflib
import fnmatch
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from onnx_opt.passes.quantize.layers import Layer, find_layers
from onnx_opt.rewriter import Constant, Model, Node, Pass
from onnx_opt.rewriter.errors import InputError


class Origin(NamedTuple):
    """A node of the user's model."""

    name: str
    op: str


class _Trace(NamedTuple):
    """What is remembered of a layer, because a removed node loses its inputs."""

    weight: Constant
    input_name: str
    origins: list[Origin]


class Names:
    """Give `follow` to the pass manager as its `after` hook."""

    def __init__(self, model: Model) -> None:
        self._traces: dict[tuple[Node, int], _Trace] = {}
        self.follow(None, model)

    def follow(self, _: Pass | None, model: Model) -> None:
        """A new layer succeeds a removed one that had its weight, or else those that had its input."""
        layers = find_layers(model.graph)
        remaining = {_key(layer) for layer in layers}
        removed: dict[object, list[_Trace]] = defaultdict(list)
        for key, trace in self._traces.items():
            if key not in remaining:
                removed[trace.weight].append(trace)
                removed[trace.input_name].append(trace)
        traces = {}
        for layer in layers:
            if _key(layer) in self._traces:
                origins = self._traces[_key(layer)].origins
            else:
                origins = _inherit(layer, removed[layer.weight] or removed[layer.x.name])
            traces[_key(layer)] = _Trace(layer.weight, layer.x.name, origins)
        self._traces = traces

    def origins(self, layer: Layer) -> list[Origin]:
        """Several, if products such as attention's query, key and value were merged."""
        return self._traces[_key(layer)].origins

    def matching(self, layers: Sequence[Layer], patterns: Sequence[str]) -> set[Layer]:
        """The layers that have one of these names, wildcards or operator types."""
        labels = {layer: [label for origin in self.origins(layer) for label in origin] for layer in layers}
        matched = set()
        for pattern in patterns:
            found = {layer for layer in layers if pattern in labels[layer] or fnmatch.filter(labels[layer], pattern)}
            if not found:
                close = difflib.get_close_matches(pattern, [label for each in labels.values() for label in each], n=1)
                advice = f"did you mean {close[0]!r}?" if close else "name a MatMul, Gemm, Conv or Gather with weights"
                raise InputError(f"no layer matches {pattern!r}; {advice}")
            matched |= found
        return matched


def _key(layer: Layer) -> tuple[Node, int]:
    return layer.node, layer.position


def _inherit(layer: Layer, candidates: list[_Trace]) -> list[Origin]:
    """Take out the first candidate of the layer's size, or else all of them, which it merges."""
    same = next((index for index, trace in enumerate(candidates) if trace.weight.size == layer.weight.size), None)
    taken = candidates if same is None else [candidates.pop(same)]
    return [origin for trace in taken for origin in trace.origins] or [Origin(layer.name, layer.node.op)]
