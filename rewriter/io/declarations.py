"""Tensors' declared types, to and from ValueInfoProto."""

from __future__ import annotations

import ast

import onnx

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.adopt import as_dim
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ir.tensors import Tensor


def declared_info(declared: onnx.TypeProto) -> Info:
    """What a type says of a tensor. Sequences, maps and optionals say nothing."""
    tensor = declared.tensor_type
    dtype = dtypes.from_onnx(tensor.elem_type) if tensor.elem_type else None
    return Info(dtype, tuple(map(as_dim, declared_dims(declared))) if tensor.HasField("shape") else None)


def declared_dims(declared: onnx.TypeProto) -> list[int | str | None]:
    return [
        dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in declared.tensor_type.shape.dim
    ]


def plain_dim(dim: dims.Dim) -> int | str | None:
    """A size as files and GraphSurgeon write it: a number, an input's name for it, or nothing."""
    if not isinstance(dim, dims.Sym):
        return int(dim)
    atom = dim.atom
    if atom is None or atom.kind != "named":
        return None
    return atom.text if atom.text.isidentifier() else str(ast.literal_eval(atom.text))


def plain_shape(tensor: Tensor) -> list[int | str] | None:
    """Numbers and names, with "?" for a size that has neither."""
    if tensor.shape is None:
        return None
    return ["?" if (size := plain_dim(dim)) is None else size for dim in tensor.shape]


def redeclare(tensor: Tensor) -> None:
    """Make the declaration that is saved for a graph's input or output follow its present type and shape."""
    declared = declaration(tensor)
    if tensor.dtype is not None:
        _set_shape(declared.type.tensor_type, tensor.shape)
    tensor.declared = declared


def declaration(tensor: Tensor) -> onnx.ValueInfoProto:
    """What to save for `tensor`: the file's own declaration, with the present element type."""
    proto = onnx.ValueInfoProto()
    if tensor.declared is not None:
        proto.CopyFrom(tensor.declared)
    if tensor.dtype is not None and (tensor.declared is None or proto.type.HasField("tensor_type")):
        proto.type.tensor_type.elem_type = dtypes.to_onnx(tensor.dtype)
        if tensor.declared is None:
            _set_shape(proto.type.tensor_type, tensor.shape)
    return proto


def _set_shape(target: onnx.TypeProto.Tensor, shape: dims.Shape | None) -> None:
    if shape is None:
        return
    if len(target.shape.dim) != len(shape):
        target.ClearField("shape")
        target.shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in shape)
    target.shape.SetInParent()
    for stored, size in zip(target.shape.dim, map(plain_dim, shape), strict=True):
        if isinstance(size, int):
            stored.dim_value = size
        elif size:
            stored.dim_param = size
        elif stored.HasField("dim_value") and stored.dim_value >= 0:
            stored.ClearField("dim_value")
