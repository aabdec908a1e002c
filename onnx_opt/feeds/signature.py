"""A model's inputs and outputs, as ONNX Runtime describes them."""

from __future__ import annotations

from dataclasses import dataclass

import onnx

from onnx_opt.rewriter import Tensor
from onnx_opt.rewriter.io.declarations import declaration, declared_dims, plain_dim
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import DType


@dataclass(frozen=True)
class NodeArg:
    """One input or output."""

    name: str
    type: str
    """Such as "tensor(float)" or "seq(tensor(int64))"."""
    shape: list[int | str | None]
    """For each axis its size, the name of its size, or None."""


def describe(name: str, tensor: Tensor, dtype: DType | None) -> NodeArg:
    """What the file declares, completed by inference. `dtype` is the type in which a tensor is exchanged."""
    declared = declaration(tensor).type
    shape = [None if isinstance(dim, int) and dim < 0 else dim for dim in declared_dims(declared)]
    if tensor.shape is not None:
        inferred = [plain_dim(dim) for dim in tensor.shape]
        written = shape if len(shape) == len(inferred) else inferred
        shape = [
            new if isinstance(new, int) or old is None else old for old, new in zip(written, inferred, strict=True)
        ]
    if dtype is not None and declared.HasField("tensor_type"):
        declared.tensor_type.elem_type = dtypes.to_onnx(dtype)
    return NodeArg(name, type_text(declared), shape)


def type_text(declared: onnx.TypeProto) -> str:
    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({type_text(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_text(declared.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element_text(declared.map_type.key_type)},{type_text(declared.map_type.value_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({_element_text(declared.sparse_tensor_type.elem_type)})"
    return f"tensor({_element_text(declared.tensor_type.elem_type)})"


def _element_text(code: int) -> str:
    return str(onnx.TensorProto.DataType.Name(code)).lower()
