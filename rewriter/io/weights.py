"""Constants to and from TensorProto, with external data memory-mapped."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from onnx_opt.rewriter.errors import ModelError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array, DType
from onnx_opt.rewriter.ir.tensors import Constant, Encoded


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
        self._path = path
        self._by_location: dict[str, Array] = {}
        self.data_files: set[Path] = set()

    def read(self, proto: onnx.TensorProto, payload: Array | None = None) -> Constant:
        dtype, shape = dtypes.from_onnx(proto.data_type), tuple(proto.dims)
        if min(shape, default=0) < 0:
            raise ModelError(f"tensor {proto.name!r} has the negative shape {list(shape)}; export the model again")
        size = -(-math.prod(shape) * dtypes.bits(dtype) // 8)
        if proto.data_location == onnx.TensorProto.EXTERNAL:
            payload = self._external(proto, size)
        elif payload is None and proto.HasField("raw_data"):
            payload = np.frombuffer(proto.raw_data, np.uint8)
        try:
            if payload is None:
                values: Array | Encoded = numpy_helper.to_array(proto)
            elif payload.size != size or dtype == dtypes.STRING:
                raise ValueError(f"it needs {size} bytes and has {payload.size}")
            else:
                values = Packed(payload, dtype, shape) if dtypes.bits(dtype) < 8 else payload.view(dtype).reshape(shape)
        except (ValueError, TypeError) as error:
            raise ModelError(
                f"the data of tensor {proto.name!r} contradicts its type {dtype}{list(shape)} ({error}); "
                "download or export the model again"
            ) from error
        constant = Constant(proto.name, values)
        if proto.doc_string or proto.metadata_props:
            constant.extras = onnx.TensorProto(doc_string=proto.doc_string, metadata_props=proto.metadata_props)
        return constant

    def _external(self, proto: onnx.TensorProto, size: int) -> Array:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location, offset, length = entries.get("location", ""), entries.get("offset", "0"), entries.get("length")
        if not offset.isdecimal() or not (length is None or length.isdecimal()):
            raise ModelError(f"tensor {proto.name!r} has a malformed offset or length; export the model again")
        if location not in self._by_location:
            self._by_location[location] = self._map(location)
        data, end = self._by_location[location], int(offset) + int(length or size)
        if end > data.size:
            raise ModelError(
                f"external data {location!r} has {data.size} bytes, but tensor {proto.name!r} ends at {end}; "
                "copy or download that file again"
            )
        return data[int(offset) : end]

    def _map(self, location: str) -> Array:
        if self._path is None:
            raise ModelError(f"the weights are in the file {location!r}: pass the model's path instead of its proto")
        # In a download cache, model and data are both links into one other folder.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        candidates = [(folder / location).resolve() for folder in folders]
        file = next((candidate for candidate in candidates if candidate.is_file()), candidates[0])
        if not any(file.is_relative_to(folder) for folder in folders):
            raise ModelError(f"external data {location!r} lies outside the model's folder; move it beside the model")
        if not file.is_file():
            raise ModelError(f"external data {location!r} is missing; put that file beside the model")
        self.data_files.add(file)
        return np.asarray(np.memmap(file, np.uint8, "r")) if file.stat().st_size else np.empty(0, np.uint8)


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
