"""What ONNX Runtime does with each opset, where that differs from the specification."""

from __future__ import annotations

from onnx_opt.passes.simplify.inlining import called_operators
from onnx_opt.rewriter import Constant, Model, Node, Tensor
from onnx_opt.rewriter.inference import infer_graph
from onnx_opt.rewriter.ir import dtypes

OWN_OPERATORS = frozenset(
    {
        *("SimplifiedLayerNormalization", "LayerNormalization", "MemcpyFromHost", "MemcpyToHost"),
        *("DisentangledAttention_TRT", "EfficientNMS_TRT", "MultilevelCropAndResize_TRT", "PyramidROIAlign_TRT"),
    }
)
"""It defines these in the standard domain, with one meaning in every opset that has no such operator itself."""

# Opset 22 only added bfloat16 to these, but version 1.32 has no kernels for it and refuses the model.
_WITHOUT_KERNELS_FROM_22 = frozenset(
    {
        *("GlobalLpPool", "MaxRoiPool", "Multinomial", "RoiAlign", "Bernoulli"),
        *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    }
)
# Its optimizer copies a quantization across these.
_CARRY_QUANTIZATION = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")
# The first opset for which the CUDA provider had no kernel in version 1.23; docs/fusion.md has the sources.
_ON_THE_CPU_FROM = {
    "Pad": 19,
    **dict.fromkeys(("ConstantOfShape", "Flatten", "Identity", "If", "Loop", "Scan", "Size"), 21),
    **dict.fromkeys(("ConvTranspose", "MaxPool"), 22),
}


def newest_loadable(model: Model, wanted: int) -> tuple[int, str]:
    """The newest opset up to `wanted` in which the model still loads, and what stands in the way of the next."""
    if model.opset < 21 <= wanted and _has_loose_int8(model):
        return 20, "load signed 8-bit quantization beside a change of shape"
    ops = {node.op for node in model.graph.walk() if not node.domain}
    ops |= {op for body in model.functions.values() for domain, op, _ in called_operators(body.node) if not domain}
    if model.opset < 22 <= wanted and ops & _WITHOUT_KERNELS_FROM_22:
        return 21, f"run {min(ops & _WITHOUT_KERNELS_FROM_22)}"
    return wanted, ""


def moved_to_the_cpu(model: Model, old_opset: int) -> list[str]:
    """The model's operators that some versions of the CUDA provider run in `old_opset`, but not in the model's."""
    ops = {node.op for node in model.graph.walk() if not node.domain}
    return sorted(op for op in ops & _ON_THE_CPU_FROM.keys() if old_opset < _ON_THE_CPU_FROM[op] <= model.opset)


def _has_loose_int8(model: Model) -> bool:
    """Whether the optimizer would add a QuantizeLinear. From opset 21 on it gives that one two types that disagree."""
    infer_graph(model.graph)
    nodes = [node for node in model.graph.walk() if node.is_op("DequantizeLinear")]
    results = [node.outputs[0] for node in nodes if _is_int8_activation(*node.inputs[:2])]
    return any(_ends_unquantized(user) for result in results for user in result.outputs)


def _is_int8_activation(integers: Tensor, scale: Tensor) -> bool:
    return integers.dtype == dtypes.INT8 and not isinstance(integers, Constant) and scale.shape in ((), (1,))


def _ends_unquantized(user: Node) -> bool:
    result = user.outputs[0]
    is_requantized = result.outputs and all(each.is_op("QuantizeLinear") for each in result.outputs)
    return user.is_op(*_CARRY_QUANTIZATION) and not is_requantized
