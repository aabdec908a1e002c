"""Builds quantized products and table lookups."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnx_opt.passes.quantize.algorithms.smoothing import Smoothing
from onnx_opt.passes.quantize.formats.affine import Affine
from onnx_opt.passes.quantize.formats.grids import Int8Grid
from onnx_opt.passes.quantize.layers import Layer
from onnx_opt.passes.quantize.plans import Plan
from onnx_opt.passes.quantize.rewriting.builder import Builder
from onnx_opt.passes.quantize.schemes import Mode
from onnx_opt.rewriter import Constant, Tensor
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32

_AXES_ARE_AN_INPUT = 18
_SMALLEST_PEAK = np.float32(1e-30)
# ONNX Runtime moves a QuantizeLinear up through these.
_MOVES_VALUES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "MaxPool", "Identity", "Cast")


class Products:
    def __init__(self, builder: Builder, plans: Mapping[Layer, Plan]) -> None:
        self._builder = builder
        self._rw = builder.rw
        self._smoothings = {layer.node: plan.smoothing for layer, plan in plans.items()}

    def lookup(self, layer: Layer, plan: Plan) -> Tensor:
        rw, builder = self._rw, self._builder
        if builder.target.integer_tables:
            scales = builder.constant(layer, plan.weight, "row_scale", lambda: plan.weight.scale.reshape(-1, 1))
            rows = builder.cast(rw.op("Gather", builder.codes(layer, plan.weight), layer.x), FLOAT32)
            rows = rw.op("Mul", rows, rw.op("Gather", scales, layer.x))
        else:
            rows = rw.op("Gather", builder.dequantized(layer, plan.weight), layer.x)
        return builder.cast(rows if plan.factor is None else rw.op("Mul", rows, plan.factor), layer.dtype)

    def product(self, layer: Layer, plan: Plan) -> Tensor:
        rw, builder, node, dtype = self._rw, self._builder, layer.node, layer.dtype
        x = self._swapped(layer.x) if layer.reads_columns else layer.x
        if plan.smoothing:
            y = builder.cast(self._static(layer, plan, x, plan.smoothing), dtype)
        else:
            dynamic = plan.precision.mode is Mode.DYNAMIC
            y = builder.cast(self._dynamic(layer, plan, x), dtype) if dynamic else self._weight_only(layer, plan, x)
            y = y if plan.bias is None else rw.op("Add", y, plan.bias.astype(dtype))
        if layer.bias is None and (addend := node.input(2)) and (beta := node.attrs.get("beta", 1.0)):
            y = rw.op("Add", y, addend if beta == 1 else rw.op("Mul", addend, np.array(beta, dtype)))
        return self._swapped(y) if layer.writes_columns else y

    def _swapped(self, x: Tensor) -> Tensor:
        rank = len(x.shape or (1, 1))
        perm = [*range(rank - 2), rank - 1, rank - 2]
        return self._builder.once((x, "swapped"), lambda: self._rw.op("Transpose", x, perm=perm))

    def _weight_only(self, layer: Layer, plan: Plan, x: Tensor) -> Tensor:
        weights = [self._builder.cast(self._builder.dequantized(layer, piece), layer.dtype) for piece in plan.pieces]
        parts = [self._rw.op("MatMul", x, weight) for weight in weights]
        return self._rw.op("Concat", *parts, axis=-1) if parts[1:] else parts[0]

    def _static(self, layer: Layer, plan: Plan, x: Tensor, smoothing: Smoothing) -> Tensor:
        rw, builder, target = self._rw, self._builder, self._builder.target
        rank = 2 if layer.node.op == "Gemm" else len(x.shape or (1,))
        integers = issubclass(plan.weight.grid, Int8Grid)
        zero_point = np.uint8(128) if integers and target.zero_points else plan.weight.grid.dtype.type(0)
        smoothed, scale = builder.once((x, smoothing), lambda: self._smoothed(x, smoothing)), smoothing.scale
        if not integers and _follows_a_clip(smoothed):
            # ONNX Runtime would drop the Relu or Clip, as it can for integers. Halving changes no fp8 value's rounding.
            whole = smoothed
            smoothed = builder.once((whole, "halved"), lambda: rw.op("Mul", whole, np.float32(0.5)))
            quantized = rw.op("QuantizeLinear", smoothed, scale / 2, zero_point)
            left = rw.op("DequantizeLinear", quantized, scale, zero_point)
        else:
            left = builder.requantized(smoothed, Affine(scale, zero_point))
        right = builder.dequantized(layer, plan.weight)
        if plan.bias is None:
            return rw.op("MatMul", left, right)
        if integers and target.integer_results and rank == 2:
            return rw.op("Gemm", left, right, builder.integer_bias(plan.bias, plan.weight.scale.ravel() * scale))
        # ONNX Runtime would join a MatMul and a bias of one axis into a Gemm. It runs that on floats, and fails to
        # load it if the inputs are signed.
        return rw.op("Add", rw.op("MatMul", left, right), plan.bias.reshape(*[1] * (rank - 1), -1))

    def _smoothed(self, x: Tensor, smoothing: Smoothing) -> Tensor:
        if folded := self._smoothed_normalization(x, smoothing):
            return folded
        x = self._builder.cast(x, FLOAT32)
        if smoothing.centre is not None:
            x = self._rw.op("Sub", x, smoothing.centre)
        return x if smoothing.factor is None else self._rw.op("Mul", x, smoothing.factor)

    def _smoothed_normalization(self, x: Tensor, smoothing: Smoothing) -> Tensor | None:
        """A LayerNormalization that serves only these products can smooth for free."""
        norm = x.producer
        if not (norm and norm.is_op("LayerNormalization") and x.dtype == FLOAT32) or x.is_output:
            return None
        parameters = [tensor.values for tensor in norm.reads()[1:] if isinstance(tensor, Constant)]
        alone = all(self._smoothings.get(user) is smoothing for user in x.outputs)
        if not alone or any(t.is_used for t in norm.outputs[1:]) or len(parameters) != len(norm.reads()) - 1:
            return None
        if norm.graph is not self._rw.graph or any(each.shape != smoothing.noise.shape for each in parameters):
            return None
        gain, shift = [*parameters, np.zeros_like(parameters[0])][:2]
        shift = shift if smoothing.centre is None else shift - smoothing.centre
        factor = 1 if smoothing.factor is None else smoothing.factor
        return self._rw.rebuild(norm, norm.inputs[0], gain * factor, shift * factor)

    def _dynamic(self, layer: Layer, plan: Plan, x: Tensor) -> Tensor:
        """Each row is first divided by its peak, so that one large token does not cost all others their precision."""
        rw, builder = self._rw, self._builder
        x = builder.cast(x, FLOAT32)
        peak = builder.once((x, "peak"), lambda: self._row_peaks(x))
        integers = builder.once(
            (x, "dynamic"), lambda: rw.ops("DynamicQuantizeLinear", rw.op("Div", x, peak), outputs=3)[0]
        )
        assert integers.producer is not None
        _, scale, zero_point = integers.producer.outputs
        sums = rw.op("MatMulInteger", integers, builder.codes(layer, plan.weight), zero_point)
        scales = rw.op("Mul", scale, builder.constant(layer, plan.weight, "scale", plan.weight.scale.ravel))
        return rw.op("Mul", rw.op("Mul", rw.op("Cast", sums, to=dtypes.to_onnx(FLOAT32)), scales), peak)

    def _row_peaks(self, x: Tensor) -> Tensor:
        rw, magnitudes = self._rw, self._rw.op("Abs", x)
        if rw.opset >= _AXES_ARE_AN_INPUT:
            return rw.op("Max", rw.op("ReduceMax", magnitudes, [-1]), _SMALLEST_PEAK)
        return rw.op("Max", rw.op("ReduceMax", magnitudes, axes=[-1]), _SMALLEST_PEAK)


def _follows_a_clip(x: Tensor) -> bool:
    node = x.producer
    while node and node.is_op(*_MOVES_VALUES):
        node = node.inputs[0].producer
    return bool(node and node.is_op("Relu", "Clip"))
