"""Decides which layers are quantized."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx_opt.passes.quantize.layers import Kind, Layer
from onnx_opt.passes.quantize.names import Names
from onnx_opt.passes.quantize.settings import Settings

# Below these shares of the model's weights, quantizing costs accuracy and saves nothing.
_LEAST_SHARE = {Kind.PRODUCT: 1e-4, Kind.TABLE: 1e-3}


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


def _is_worth_it(layer: Layer, settings: Settings, total: int) -> bool:
    if layer.kind is Kind.CONV:
        return layer.weight.shape[1] >= settings.target.fewest_channels
    return layer.weight.size >= _LEAST_SHARE.get(layer.kind, 0) * total
