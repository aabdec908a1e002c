"""The float model as both calibration and quantization see it."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_opt.passes import pipeline
from onnx_opt.passes.opset import ConvertOpset
from onnx_opt.passes.quantize.calibration.fingerprints import Fingerprint, graph_digest, layers_digest
from onnx_opt.passes.quantize.layers import Layer, find_layers, weight_positions
from onnx_opt.passes.quantize.names import Names
from onnx_opt.passes.quantize.schemes import SCHEMES
from onnx_opt.passes.quantize.steps import Step, find_steps
from onnx_opt.passes.surgery.interface import freeze_initializers, overridable_inputs
from onnx_opt.rewriter import Model, PassManager, Variable
from onnx_opt.rewriter.ir import dtypes

_OLDEST_OPSET = min(scheme.opset for scheme in SCHEMES.values())


@dataclass(frozen=True)
class Prepared:
    model: Model
    layers: list[Layer]
    steps: list[Step]
    names: Names
    fingerprint: Fingerprint
    frozen: int
    """How many inputs with a default became constants."""


def prepare(model: Model, opset: int = _OLDEST_OPSET) -> Prepared:
    """Takes over `model`, optimizes it and gives it at least this opset."""
    frozen = 0
    if overridable_weights(model) and not find_layers(model.graph):  # an old exporter listed every weight as an input
        frozen = len(overridable_inputs(model))
        freeze_initializers(model)
    # Before IR version 4 every weight had to be listed as an input, and is a constant all the same.
    model.graph.inputs = [tensor for tensor in model.graph.inputs if isinstance(tensor, Variable)]
    names, as_given = Names(model), graph_digest(model.graph)
    PassManager(pipeline(), after=names.follow).run(model)
    optimized = graph_digest(model.graph)
    if model.opset < opset:
        PassManager([ConvertOpset(opset)], after=names.follow).run(model)
    names.follow(None, model)
    layers = find_layers(model.graph)
    fingerprint = Fingerprint(layers_digest(layers), (as_given, optimized))
    return Prepared(model, layers, find_steps(model.graph, layers), names, fingerprint, frozen)


def overridable_weights(model: Model) -> list[Variable]:
    """The inputs with a default that a layer reads as its weight."""

    def is_weight(tensor: Variable) -> bool:
        reads = [node.inputs[at] for node in tensor.outputs for at in weight_positions(node)]
        return tensor in reads or any(node.is_op("Transpose") for node in tensor.outputs)

    matrices = [t for t in overridable_inputs(model) if dtypes.is_float(t.dtype) and len(t.shape or ()) > 1]
    return list(filter(is_weight, matrices))
