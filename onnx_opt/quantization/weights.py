"""Counts a model's weights, and finds the large ones that no layer accounts for."""

from __future__ import annotations

from collections.abc import Collection

from onnx_opt.passes.quantize.layers import Layer
from onnx_opt.passes.surgery.interface import overridable_inputs
from onnx_opt.rewriter import Constant, Model, Tensor
from onnx_opt.rewriter.ir import dtypes

_LARGE_SHARE = 0.01
_FEWEST_LARGE = 1024
_NAMED_WEIGHTS = 3


def weight_bytes(model: Model) -> int:
    return sum(constant.size * dtypes.bits(constant.dtype) for constant in _constants(model).values()) // 8


def quantized_share(model: Model, layers: Collection[Layer], quantized: Collection[Layer]) -> float:
    """Of the float model's matrices. A weight counts only if no reader needs it as floats."""
    stored = {layer.weight for layer in quantized} - {layer.weight for layer in layers if layer not in quantized}
    stored -= set(_unaccounted(model, layers))
    total = sum(weight.size for weight in {*_matrices(model).values(), *(layer.weight for layer in quantized)})
    return sum(weight.size for weight in stored) / total


def leftover_notes(model: Model, layers: Collection[Layer]) -> list[str]:
    """For the large weights that stay float although they are not those of a float layer."""
    matrices = _matrices(model)
    large = max(_LARGE_SHARE * sum(weight.size for weight in matrices.values()), _FEWEST_LARGE)
    by_reason: dict[str, list[Tensor]] = {}
    for tensor, reason in _unaccounted(model, layers).items():
        by_reason.setdefault(reason, []).append(tensor)
    notes = []
    for reason, tensors in by_reason.items():
        if (size := sum(matrices[tensor].size for tensor in tensors)) >= large:
            names = ", ".join(repr(tensor.name) for tensor in tensors[:_NAMED_WEIGHTS])
            more = f" and {len(tensors) - _NAMED_WEIGHTS} more" if tensors[_NAMED_WEIGHTS:] else ""
            notes.append(f"{size:,} weights in {names}{more} stay float: {reason}")
    return notes


def _unaccounted(model: Model, layers: Collection[Layer]) -> dict[Tensor, str]:
    reads = {(layer.node, layer.node.inputs[layer.position]) for layer in layers}
    reasons: dict[Tensor, str] = {}
    for tensor in _matrices(model):
        pending = [tensor]
        if not isinstance(tensor, Constant):
            reasons[tensor] = "callers may override them; run `optimize --freeze-initializers` first if none does"
        while pending and tensor not in reasons:
            current = pending.pop()
            for user in current.outputs:
                if user.is_op("Cast", "Transpose") and not user.outputs[0].is_output:
                    pending.append(user.outputs[0])
                elif (user, current) not in reads and not user.is_op("Shape", "Size"):
                    reasons[tensor] = f"{user.op} has no quantized form for them"
    return reasons


def _constants(model: Model) -> dict[Tensor, Constant]:
    """Each constant, and each input with its default."""
    found: dict[Tensor, Constant] = {
        tensor: tensor
        for node in model.graph.walk()
        for tensor in (*node.inputs, *node.attrs.values())
        if isinstance(tensor, Constant)
    }
    return found | {tensor: tensor.default for tensor in overridable_inputs(model) if tensor.default}


def _matrices(model: Model) -> dict[Tensor, Constant]:
    constants = _constants(model).items()
    return {key: each for key, each in constants if dtypes.is_float(each.dtype) and each.size > max(each.shape or [1])}
