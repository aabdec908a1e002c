"""Which inputs and outputs of a node can change their type together."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import onnx

from onnx_opt.rewriter import Node
from onnx_opt.rewriter.io.attributes import schema_of
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32, DType

# Their results would change by more than rounding, or their type is set by an attribute.
_ALWAYS_WIDE = frozenset(
    {
        "QuantizeLinear",
        "DequantizeLinear",
        "QLinearMatMul",
        "Range",
        "OneHot",
        "BitCast",
        "CastLike",
        "Loop",
        "Scan",
        "SequenceMap",
        "Optional",
        "RandomNormalLike",
        "RandomUniformLike",
        "Bernoulli",
        "EyeLike",
    }
)
# Inputs that are positions or rates, and have a type of their own.
_WIDE_INPUTS = {"Resize": 1, "GridSample": 1, "Dropout": 1}


@dataclass(frozen=True)
class Signature:
    """The positions of the float32 inputs and outputs that are narrow when the node is."""

    inputs: frozenset[int]
    outputs: frozenset[int]


def narrow_signature(node: Node, dtype: DType, *, for_runtime: bool) -> Signature | None:
    """None if the node cannot work in `dtype`. The built-in runtime takes bfloat16 wherever ONNX takes float16."""
    tensors = (*node.inputs, *node.outputs, *(tensor for branch in node.subgraphs() for tensor in branch.outputs))
    if node.domain or node.op in _ALWAYS_WIDE or any(tensor.name and tensor.dtype is None for tensor in tensors):
        return None
    formals = _narrow_formals(node.op, node.opset, dtypes.FLOAT16 if for_runtime else dtype)
    if formals is None:
        return None
    inputs, outputs = (
        {index: each[min(index, len(each) - 1)] for index, tensor in enumerate(side) if tensor.dtype == FLOAT32}
        for side, each in zip((node.inputs, node.outputs), formals, strict=True)
    )
    inputs.pop(_WIDE_INPUTS.get(node.op, -1), None)
    if for_runtime and node.op == "Attention":
        inputs.pop(3, None)  # its softmax is in float32, where the mask keeps its meaning
    variables = {variable for variable in inputs.values() if variable}
    if node.op in ("ConstantOfShape", "If"):
        variables = {variable for variable in outputs.values() if variable}
    if not variables or (outputs and outputs[min(outputs)] not in variables):
        return None
    narrow = [frozenset(index for index in slots if slots[index] in variables) for slots in (inputs, outputs)]
    return Signature(*narrow)


@functools.cache
def _narrow_formals(op: str, opset: int, dtype: DType) -> list[list[str]] | None:
    """For each input and output, its type variable, or "" if it does not allow `dtype`."""
    schema = schema_of("", op, opset)
    name = f"tensor({onnx.TensorProto.DataType.Name(dtypes.to_onnx(dtype)).lower()})"
    if schema is None:
        return None
    return [
        [formal.type_str if name in formal.types else "" for formal in side] for side in (schema.inputs, schema.outputs)
    ]
