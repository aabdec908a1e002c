"""The pass that puts plans into a graph, as standard ONNX."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np

from onnx_opt.passes.quantize.algorithms.smoothing import Smoothing
from onnx_opt.passes.quantize.calibration.probes import Probes
from onnx_opt.passes.quantize.formats.affine import Affine
from onnx_opt.passes.quantize.formats.grids import BLOCK, FP8
from onnx_opt.passes.quantize.layers import Kind, Layer, find_layers
from onnx_opt.passes.quantize.placement import place
from onnx_opt.passes.quantize.planning import Plan, Planner
from onnx_opt.passes.quantize.schemes import Mode
from onnx_opt.rewriter import Constant, Graph, Pass, Rewriter, Tensor, Variable
from onnx_opt.rewriter.inference import infer_graph, refine
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32, INT8, INT32, Array, DType
from onnx_opt.rewriter.ir.info import Info

_AXES_ARE_AN_INPUT = 18
_SMALLEST_PEAK = np.float32(1e-30)


class ApplyPlans(Pass):
    """Rewrites the layers that have a plan, in a copy of the model that was planned."""

    name = "quantize"
    description = "Replace float layers by quantized ones."
    exact = False

    def __init__(self, planner: Planner, plans: Mapping[int, Plan]) -> None:
        self._planner, self._plans = planner, plans

    def run(self, rw: Rewriter) -> None:
        layers = find_layers(rw.model.graph)
        plans = {layer: self._plans[layer.index] for layer in layers if layer.index in self._plans}
        _learn_input_types(rw.model.graph, plans)
        keys, settings = Probes(layers).histogram_keys, self._planner.settings
        convs = {layer: plan for layer, plan in plans.items() if layer.kind is Kind.CONV and plan.mode is Mode.STATIC}
        reads = place(
            rw.model.graph, list(convs), lambda tensor: self._planner.affine(keys.get(tensor, "")), settings.target
        )
        builder = _Builder(rw, plans, settings.target.integer_results)
        ending_at = {layer.last: layer for layer in plans}
        for node in rw.nodes():
            layer, affines = ending_at.get(node), reads.get(node, {})
            own = affines.pop(0) if layer in convs else None
            for position, affine in affines.items():
                tensor = node.inputs[position]
                node.set_input(position, builder.cast(builder.requantized(tensor, affine), tensor.dtype))
                rw.changes += 1
            if layer:
                result = builder.build(layer, plans[layer], own)
                assert result.producer is not None
                result.producer.name = node.name
                rw.replace(node.outputs[0], result)


def _learn_input_types(graph: Graph, layers: Iterable[Layer]) -> None:
    """Behind an unknown operator, only the weight tells an input's type."""
    for layer in layers:
        if layer.kind is not Kind.TABLE and isinstance(layer.x, Variable):
            refine(layer.x, Info(layer.weight.dtype))
    infer_graph(graph)


class _Builder:
    """Makes nodes and constants, each only once. Quantized arithmetic is in float32 whatever the model's type."""

    def __init__(self, rw: Rewriter, plans: Mapping[Layer, Plan], portable: bool) -> None:
        self._rw, self._portable = rw, portable
        self._made: dict[Hashable, Tensor] = {}
        self._smoothings = {layer.node: plan.smoothing for layer, plan in plans.items()}
        self._tables = {plan.weight: layer for layer, plan in plans.items() if layer.kind is Kind.TABLE}

    def build(self, layer: Layer, plan: Plan, affine: Affine | None) -> Tensor:
        if layer.kind is Kind.TABLE:
            return self.cast(self._lookup(layer, plan), layer.weight.dtype)
        if layer.kind is Kind.PRODUCT:
            return self._product(layer, plan)
        return self._convolution(layer, plan, affine)

    def cast(self, x: Tensor, dtype: DType | None) -> Tensor:
        if dtype is None or dtype == x.dtype:
            return x
        return self._node((x, dtype), lambda: self._rw.op("Cast", x, to=dtypes.to_onnx(dtype)))

    def requantized(self, x: Tensor, affine: Affine) -> Tensor:
        """`x` rounded to the range's steps, in float32."""

        def make() -> Tensor:
            scale, zero_point = self._rw.constant(affine.scale), self._rw.constant(affine.zero_point)
            integers = self._rw.op("QuantizeLinear", self.cast(x, FLOAT32), scale, zero_point)
            return self._rw.op("DequantizeLinear", integers, scale, zero_point)

        return self._node((x, affine), make)

    def _node(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """A node's result can be reused only in the graph that holds the node."""
        return self._once((self._rw.graph, key), make)

    def _once(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _constant(self, layer: Layer, plan: Plan, role: str, make: Callable[[], Array]) -> Tensor:
        return self._once((plan.weight, role), lambda: Constant(f"{layer.weight.name}_{role}", make()))

    def _codes(self, layer: Layer, plan: Plan) -> Tensor:
        owner = self._tables.get(plan.weight, layer)
        codes = self._constant(owner, plan, "quantized", lambda: owner.stored(plan.weight.codes))
        return codes if owner.kind is layer.kind else self._rw.op("Transpose", codes, perm=[1, 0])

    def _dequantized_weight(self, layer: Layer, plan: Plan) -> Tensor:
        weight = plan.weight
        if weight.zero_point is not None:
            scales, zero_points = weight.scale[0].astype(layer.weight.dtype), weight.zero_point[0]
            attrs = {"axis": 0, "block_size": BLOCK}
        elif weight.codes.dtype == FP8:
            scales, zero_points, attrs = weight.scale.reshape(()), np.zeros((), FP8), {}
        else:
            scales, zero_points = weight.scale.ravel(), np.zeros(weight.scale.size, INT8)
            attrs = {"axis": 0 if layer.kind is Kind.CONV else 1}
        scale = self._constant(layer, plan, "scale", lambda: scales)
        zero_point = self._constant(layer, plan, "zero_point", lambda: zero_points)
        return self._rw.op("DequantizeLinear", self._codes(layer, plan), scale, zero_point, domain="", opset=0, **attrs)

    def _integer_bias(self, plan: Plan, input_scale: np.float32) -> Tensor:
        """A bias in the units of the int32 sum, as ONNX Runtime's kernels need it."""
        assert plan.bias is not None
        scale = plan.weight.scale.ravel() * input_scale
        return self._rw.op(
            "DequantizeLinear", np.rint(plan.bias / scale.astype(np.float64)).astype(INT32), scale, axis=0
        )

    def _lookup(self, layer: Layer, plan: Plan) -> Tensor:
        rw = self._rw
        scales = self._constant(layer, plan, "row_scale", lambda: plan.weight.scale.reshape(-1, 1))
        rows = self.cast(rw.op("Gather", self._codes(layer, plan), layer.x), FLOAT32)
        rows = rw.op("Mul", rows, rw.op("Gather", scales, layer.x))
        return rows if plan.factor is None else rw.op("Mul", rows, plan.factor)

    def _convolution(self, layer: Layer, plan: Plan, affine: Affine | None) -> Tensor:
        dtype, weight = layer.weight.dtype, self._dequantized_weight(layer, plan)
        if affine is None:
            bias = layer.node.input(2) if plan.bias is None else plan.bias.astype(dtype)
            return self._rw.rebuild(layer.node, layer.x, self.cast(weight, dtype), bias)
        summed = self._integer_bias(plan, affine.scale) if self._portable and plan.bias is not None else plan.bias
        return self.cast(self._rw.rebuild(layer.node, self.requantized(layer.x, affine), weight, summed), dtype)

    def _product(self, layer: Layer, plan: Plan) -> Tensor:
        rw, node, dtype, x = self._rw, layer.node, layer.weight.dtype, layer.x
        if node.attrs.get("transA"):
            x = rw.op("Transpose", x, perm=[1, 0])
        if plan.smoothing:
            y = self.cast(self._static_product(layer, plan, x, plan.smoothing), dtype)
        else:
            if plan.mode is Mode.DYNAMIC:
                y = self.cast(self._dynamic_product(layer, plan, x), dtype)
            else:
                y = rw.op("MatMul", x, self.cast(self._dequantized_weight(layer, plan), dtype))
            y = y if plan.bias is None else rw.op("Add", y, plan.bias.astype(dtype))
        if layer.bias is None and (addend := node.input(2)) and (beta := node.attrs.get("beta", 1.0)):
            y = rw.op("Add", y, addend if beta == 1 else rw.op("Mul", addend, np.array(beta, dtype)))
        return y

    def _static_product(self, layer: Layer, plan: Plan, x: Tensor, smoothing: Smoothing) -> Tensor:
        rw, rank = self._rw, 2 if layer.node.op == "Gemm" else len(x.shape or (1,))
        integers = plan.weight.format == "int8"
        zero_point = (np.uint8(128) if self._portable else np.int8(0)) if integers else FP8.type(0)
        smoothed = self._node((x, smoothing), lambda: self._smoothed(x, smoothing))
        operands = (
            self.requantized(smoothed, Affine(smoothing.scale, zero_point)),
            self._dequantized_weight(layer, plan),
        )
        if plan.bias is None:
            return rw.op("MatMul", *operands)
        if not (self._portable and integers):
            return rw.op("Add", rw.op("MatMul", *operands), plan.bias)
        if rank == 2:
            return rw.op("Gemm", *operands, self._integer_bias(plan, smoothing.scale))
        # ONNX Runtime would join a MatMul and a bias of one axis into a Gemm, and then run that on floats.
        return rw.op("Add", rw.op("MatMul", *operands), plan.bias.reshape(*[1] * (rank - 1), -1))

    def _smoothed(self, x: Tensor, smoothing: Smoothing) -> Tensor:
        if folded := self._smoothed_normalization(x, smoothing):
            return folded
        x = self.cast(x, FLOAT32)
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

    def _dynamic_product(self, layer: Layer, plan: Plan, x: Tensor) -> Tensor:
        """Each row is first divided by its peak, so that one large token does not cost all others their precision."""
        rw, x = self._rw, self.cast(x, FLOAT32)
        peak = self._node((x, "peak"), lambda: self._row_peaks(x))
        integers = self._node(
            (x, "dynamic"), lambda: rw.ops("DynamicQuantizeLinear", rw.op("Div", x, peak), outputs=3)[0]
        )
        assert integers.producer is not None
        _, scale, zero_point = integers.producer.outputs
        sums = rw.op("MatMulInteger", integers, self._codes(layer, plan), zero_point)
        scales = rw.op("Mul", scale, self._constant(layer, plan, "scale", plan.weight.scale.ravel))
        return rw.op("Mul", rw.op("Mul", rw.op("Cast", sums, to=dtypes.to_onnx(FLOAT32)), scales), peak)

    def _row_peaks(self, x: Tensor) -> Tensor:
        rw, magnitudes = self._rw, self._rw.op("Abs", x)
        if rw.opset >= _AXES_ARE_AN_INPUT:
            return rw.op("Max", rw.op("ReduceMax", magnitudes, [-1]), _SMALLEST_PEAK)
        return rw.op("Max", rw.op("ReduceMax", magnitudes, axes=[-1]), _SMALLEST_PEAK)
