"""Constants to and from TensorProto."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import numpy_helper

from onnx_opt.rewriter.errors import ModelError
from onnx_opt.rewriter.io.data_files import DataFiles
from onnx_opt.rewriter.io.messages import leftovers, parts_of, text_or_bytes
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array, DType
from onnx_opt.rewriter.ir.tensors import Constant, Encoded

_HIGHEST_RANK, _MOST_ELEMENTS = 64, 2**58


class Packed(Encoded):
    """Elements narrower than a byte."""

    def __init__(self, data: Array, dtype: DType, shape: tuple[int, ...]) -> None:
        self.data, self.dtype, self.shape = data, dtype, shape

    def load(self) -> Array:
        code = dtypes.to_onnx(self.dtype)
        return numpy_helper.to_array(onnx.TensorProto(data_type=code, dims=self.shape, raw_data=self.data.tobytes()))


class Sparse(Encoded):
    """A sparse initializer, which is saved as it came."""

    def __init__(self, proto: onnx.SparseTensorProto) -> None:
        self.proto = onnx.SparseTensorProto()
        self.proto.CopyFrom(proto)
        self.dtype, self.shape = dtypes.from_onnx(proto.values.data_type), tuple(proto.dims)

    def load(self) -> Array:
        dense = np.zeros(self.shape, self.dtype)
        indices, values = numpy_helper.to_array(self.proto.indices), numpy_helper.to_array(self.proto.values)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return dense


class WeightReader:
    """Decodes the tensors of one model file."""

    def __init__(self, path: Path | None) -> None:
        self.files = DataFiles(path)

    def read(self, proto: onnx.TensorProto, payload: Array | None = None) -> Constant:
        dtype, shape = dtypes.from_onnx(proto.data_type), _checked_shape(proto.name, proto.dims)
        size = -(-math.prod(shape) * dtypes.bits(dtype) // 8)
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            payload = self.files.payload(proto, size)
        elif payload is None and proto.HasField("raw_data"):
            payload = np.frombuffer(proto.raw_data, np.uint8)
        try:
            values = _from_fields(proto, dtype, size) if payload is None else _from_bytes(payload, dtype, shape, size)
        except (ValueError, TypeError) as error:
            raise ModelError(
                f"the data of tensor {proto.name!r} contradicts its type {dtype}{list(shape)} ({error}); "
                "download or export the model again"
            ) from error
        constant = Constant(proto.name, values)
        if proto.doc_string or proto.metadata_props:
            constant.extras = leftovers(proto, keep=("doc_string", "metadata_props"))
        return constant

    def read_sparse(self, proto: onnx.SparseTensorProto) -> Sparse:
        name, sparse = proto.values.name, Sparse(proto)
        shape = _checked_shape(name, proto.dims)
        self.embed(sparse.proto)
        values, indices = self.read(sparse.proto.values), self.read(sparse.proto.indices).values
        ends = np.array(math.prod(shape) if indices.ndim == 1 else shape)
        fits = indices.dtype.kind == "i" and indices.shape in (values.shape, (*values.shape, len(shape)))
        if not (len(values.shape) == 1 and fits and ((indices >= 0) & (indices < ends)).all()):
            raise ModelError(f"the indices of the sparse tensor {name!r} do not fit it; export the model again")
        return sparse

    def embed(self, message: Message) -> None:
        """Bring external data into a message that stays a proto, so that it does not depend on the model's place."""
        for part in parts_of(message):
            if isinstance(part, onnx.TensorProto) and part.data_location == onnx.TensorProto.EXTERNAL:
                stored = self.read(part).stored
                part.raw_data = (stored.data if isinstance(stored, Packed) else np.asarray(stored)).tobytes()
                part.ClearField("data_location")
                part.ClearField("external_data")


def _checked_shape(name: str, sizes: Sequence[int]) -> tuple[int, ...]:
    shape = tuple(sizes)
    if len(shape) > _HIGHEST_RANK or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _MOST_ELEMENTS:
        raise ModelError(f"tensor {name!r} has the impossible shape {list(shape[:8])}; export the model again")
    return shape


def _from_bytes(payload: Array, dtype: DType, shape: tuple[int, ...], size: int) -> Array | Encoded:
    if payload.size != size or dtype == dtypes.STRING:
        raise ValueError(f"it needs {size} bytes and has {payload.size}")
    return Packed(payload, dtype, shape) if dtypes.bits(dtype) < 8 else payload.view(dtype).reshape(shape)


def _from_fields(proto: onnx.TensorProto, dtype: DType, size: int) -> Array:
    # onnx pads packed elements that are missing, and insists that strings are UTF-8.
    if dtypes.bits(dtype) < 8 and len(proto.int32_data) < size:
        raise ValueError(f"it needs {size} bytes and has {len(proto.int32_data)}")
    if dtype == dtypes.STRING:
        return np.array([text_or_bytes(item) for item in proto.string_data], dtype).reshape(tuple(proto.dims))
    return numpy_helper.to_array(proto)


def describe(constant: Constant, proto: onnx.TensorProto) -> Array | None:
    """Fill in `proto` but for its name and raw data, and return the array that holds those bytes."""
    if constant.extras:
        proto.MergeFrom(constant.extras)
    proto.data_type = dtypes.to_onnx(constant.dtype)
    proto.dims.extend(constant.shape)
    if isinstance(constant.stored, Packed):
        return constant.stored.data
    if proto.data_type == onnx.TensorProto.STRING:
        proto.string_data.extend(item if isinstance(item, bytes) else item.encode() for item in constant.values.flat)
        return None
    if dtypes.bits(constant.dtype) < 8:
        return np.frombuffer(numpy_helper.from_array(constant.values).raw_data, np.uint8)
    return constant.values
