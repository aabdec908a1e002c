"""The pass that replaces float layers by quantized ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnx_opt.passes.quantize.algorithms.bias_correction import Rewritten
from onnx_opt.passes.quantize.formats.affine import Activation
from onnx_opt.passes.quantize.layers import Kind, Layer, find_layers
from onnx_opt.passes.quantize.placement import place
from onnx_opt.passes.quantize.plans import Plan
from onnx_opt.passes.quantize.rewriting.builder import Builder
from onnx_opt.passes.quantize.rewriting.convolutions import Convolutions
from onnx_opt.passes.quantize.rewriting.products import Products
from onnx_opt.passes.quantize.schemes import Mode
from onnx_opt.passes.quantize.steps import find_steps
from onnx_opt.passes.quantize.targets import Target
from onnx_opt.rewriter import Graph, Model, Pass, PassManager, Rewriter, Tensor, Variable
from onnx_opt.rewriter.inference import infer_graph, refine
from onnx_opt.rewriter.ir.info import Info


def quantized_copy(
    model: Model, plans: Mapping[Layer, Plan], activations: Mapping[Tensor, Activation], target: Target
) -> tuple[Model, dict[Layer, Rewritten]]:
    """A copy of the model in which the layers that have a plan are quantized, and what its integer convolutions are."""
    twins: dict[Tensor, Tensor] = {}
    copy = model.copy()
    copy.graph = model.graph.copy(twins)
    by_index = {layer.index: plan for layer, plan in plans.items()}
    apply = _ApplyPlans(by_index, {twins[tensor]: each for tensor, each in activations.items()}, target)
    PassManager([apply]).run(copy)
    return copy, {layer: apply.convs[layer.index] for layer in plans if layer.index in apply.convs}


class _ApplyPlans(Pass):
    name = "quantize"
    description = "Replace float layers by quantized ones."
    exact = False

    def __init__(self, plans: Mapping[int, Plan], activations: Mapping[Tensor, Activation], target: Target) -> None:
        self._plans = plans
        self._activations = activations
        self._target = target
        self.convs: dict[int, Rewritten] = {}

    def run(self, rw: Rewriter) -> None:
        layers = find_layers(rw.model.graph)
        steps = find_steps(rw.model.graph, layers)
        plans = {layer: self._plans[layer.index] for layer in layers if layer.index in self._plans}
        static = {layer for layer, plan in plans.items() if plan.precision.mode is Mode.STATIC}
        placement = place(steps, static, self._activations, self._target)
        _learn_input_types(rw.model.graph, plans)
        builder = Builder(rw, plans, self._target)
        products = Products(builder, plans)
        convolutions = Convolutions(builder, plans, placement, self._activations)
        step_ending_at = {step.last: step for step in placement.steps}
        layers_ending_at: dict[object, list[Layer]] = {}
        for layer in plans.keys() - {step.layer for step in placement.steps}:
            layers_ending_at.setdefault(layer.last, []).append(layer)
        for node in rw.nodes():
            if node in placement.reads:
                convolutions.read_through_integers(node, placement.reads[node])
            if node in step_ending_at:
                convolutions.build(step_ending_at[node])
            for layer in sorted(layers_ending_at.get(node, ()), key=lambda layer: layer.index):
                if layer.kind is Kind.PRODUCT:
                    convolutions.replace(node.outputs[0], products.product(layer, plans[layer]))
                elif layer.kind is Kind.TABLE:
                    convolutions.replace(node.outputs[0], products.lookup(layer, plans[layer]))
                else:
                    _store_weight(builder, layer, plans[layer])
        self.convs = convolutions.rewritten


def _store_weight(builder: Builder, layer: Layer, plan: Plan) -> None:
    """The node stays as it is, and reads a weight that is stored as integers."""
    rw, dtype = builder.rw, layer.dtype
    weight = builder.cast(builder.unpacked(layer, plan.weight), dtype)
    layer.node.set_input(layer.position, rw.op("Transpose", weight, perm=[1, 0]) if layer.transposed else weight)
    if plan.bias is not None:
        bias = rw.constant(plan.bias.astype(dtype))
        if len(layer.node.inputs) > 2:
            layer.node.set_input(2, bias)
        else:
            layer.node.inputs.append(bias)
    rw.changes += 1


def _learn_input_types(graph: Graph, layers: Iterable[Layer]) -> None:
    """Behind an unknown operator, only the weight tells an input's type."""
    for layer in layers:
        if layer.kind in (Kind.PRODUCT, Kind.CONV) and isinstance(layer.x, Variable):
            refine(layer.x, Info(layer.dtype))
    infer_graph(graph)
