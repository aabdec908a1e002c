"""Decides which layers are quantized, and says why the others are not."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx_opt.passes.quantize.layers import Kind, Layer
from onnx_opt.passes.quantize.names import Names
from onnx_opt.passes.quantize.targets import Target

# Below these shares of the model's weights, quantizing costs accuracy and saves nothing.
_LEAST_SHARE = {Kind.PRODUCT: 1e-4, Kind.TABLE: 1e-3, Kind.OTHER: 1e-3}
# Smaller constants of other kinds are mostly coordinates and coefficients.
_FEWEST_OTHER_WEIGHTS = 1024


def left_float(
    layers: Sequence[Layer], target: Target, names: Names, include: Sequence[str], exclude: Sequence[str]
) -> dict[Layer, str]:
    """Each layer that is not to be quantized, with the reason."""
    total = sum(weight.size for weight in {layer.weight for layer in layers})
    included, excluded = names.matching(layers, include), names.matching(layers, exclude)
    reasons = {}
    for layer in layers:
        if layer in excluded:
            reasons[layer] = "it is excluded"
        elif include and layer not in included:
            reasons[layer] = "it is not included"
        elif not include and (reason := _why_not_worth_it(layer, target, total)):
            reasons[layer] = reason
        elif not np.isfinite(layer.weight.values).all():
            reasons[layer] = "its weight is not finite"
    kept = {layer.weight for layer in reasons}
    for layer in layers:
        if not include and layer.kind is Kind.TABLE and layer.weight in kept:
            reasons.setdefault(layer, "a float layer reads the same weight")
    return reasons


def _why_not_worth_it(layer: Layer, target: Target, total: int) -> str | None:
    if layer.kind is Kind.CONV and layer.weight.shape[1] < target.fewest_channels:
        return "it has too few input channels for the target's integer kernels"
    small = layer.kind is Kind.OTHER and layer.weight.size < _FEWEST_OTHER_WEIGHTS
    if small or layer.weight.size < _LEAST_SHARE.get(layer.kind, 0) * total:
        return "it is too small to gain"
    return None
