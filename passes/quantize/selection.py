"""Decides which layers are quantized."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Sequence

import numpy as np

from onnx_opt.passes.quantize.layers import Kind, Layer, find_layers
from onnx_opt.passes.quantize.settings import Settings
from onnx_opt.rewriter import Graph, Node
from onnx_opt.rewriter.errors import InputError

# Below these shares of the model's weights, quantizing costs accuracy and saves nothing.
_LEAST_SHARE = {Kind.PRODUCT: 1e-4, Kind.TABLE: 1e-3}
_STEM_CHANNELS = 4
_FOLDED_NODES = 4


class Names:
    """The names that layers had before the optimizer folded the nodes after them, and took the last one's name."""

    def __init__(self, graph: Graph) -> None:
        self._originals: dict[str, tuple[str, str]] = {}
        for layer in find_layers(graph):
            node: Node | None = layer.node
            for _ in range(_FOLDED_NODES):
                if node is None:
                    break
                self._originals[node.outputs[0].name] = layer.name, layer.node.op
                node = node.outputs[0].only_user
                if node and node.is_op("MatMul", "Gemm", "Conv", "ConvTranspose", "Gather"):
                    break

    def of(self, layer: Layer) -> tuple[str, str]:
        """Its name and its operator in the user's model."""
        return self._originals.get(layer.node.outputs[0].name, (layer.name, layer.node.op))

    def matching(self, layers: Sequence[Layer], patterns: Sequence[str]) -> set[Layer]:
        """The layers that have one of these names, wildcards or operator types."""
        labels = {layer: (*self.of(layer), layer.name) for layer in layers}
        matched = set()
        for pattern in patterns:
            found = {layer for layer in layers if any(_matches(label, pattern) for label in labels[layer])}
            if not found:
                close = difflib.get_close_matches(pattern, [label for each in labels.values() for label in each], n=1)
                advice = f"did you mean {close[0]!r}?" if close else "name a MatMul, Gemm, Conv or Gather with weights"
                raise InputError(f"no layer matches {pattern!r}; {advice}")
            matched |= found
        return matched


def select(
    layers: Sequence[Layer], settings: Settings, names: Names, include: Sequence[str], exclude: Sequence[str]
) -> list[Layer]:
    """The layers to quantize: those in `include`, or else all that are worth it, less those in `exclude`."""
    total = sum(weight.size for weight in {layer.weight for layer in layers})
    chosen = names.matching(layers, include) or {layer for layer in layers if _is_worth_it(layer, settings, total)}
    chosen -= names.matching(layers, exclude)
    if not include:
        kept = {layer.weight for layer in layers if layer not in chosen}
        chosen = {layer for layer in chosen if layer.kind is not Kind.TABLE or layer.weight not in kept}
    return [layer for layer in layers if layer in chosen and np.isfinite(layer.weight.values).all()]


def _matches(label: str, pattern: str) -> bool:
    return label == pattern or fnmatch.fnmatchcase(label, pattern)


def _is_worth_it(layer: Layer, settings: Settings, total: int) -> bool:
    if layer.kind is Kind.CONV and settings.target == "cuda":
        # Tensor cores need many input channels, which neither a depthwise convolution nor an image's first has.
        return layer.weight.shape[1] > _STEM_CHANNELS
    return layer.weight.size >= _LEAST_SHARE.get(layer.kind, 0) * total
