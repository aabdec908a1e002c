"""Loading and saving models."""

from __future__ import annotations

import os
from pathlib import Path
from typing import BinaryIO, TypeAlias

import onnx
from google.protobuf.message import DecodeError

from onnx_opt.rewriter.errors import ModelError, OnnxOptError
from onnx_opt.rewriter.io import wire
from onnx_opt.rewriter.io.atomic import replacing
from onnx_opt.rewriter.io.reader import from_proto
from onnx_opt.rewriter.io.writer import Skeleton, to_skeleton
from onnx_opt.rewriter.ir.adopt import adopt
from onnx_opt.rewriter.ir.model import Model

ModelSource: TypeAlias = Model | onnx.ModelProto | str | os.PathLike[str]

_PROTOBUF_LIMIT = 2**31 - 2**20
_SMALLEST_EXTERNAL = 1024
_PAGE = 4096


def load(source: ModelSource) -> Model:
    """A model of the caller's own, from a path, a ModelProto or another Model. External data is memory-mapped."""
    if isinstance(source, Model):
        adopt(source)
        return source.copy()
    if isinstance(source, onnx.ModelProto):
        return from_proto(source)
    path = Path(source)
    try:
        with path.open("rb") as file:
            proto, payloads = wire.read_split(file)
        return from_proto(proto, path, payloads)
    except OSError as error:
        raise ModelError(f"cannot read {str(path)!r}: {error.strerror}; check the path") from error
    except DecodeError as error:
        raise ModelError(f"{str(path)!r} is cut short or is not an ONNX model; download or export it again") from error
    except ModelError as error:
        raise ModelError(f"{str(path)!r}: {error}") from error


def save(model: ModelSource, path: str | os.PathLike[str], *, external_data: bool | None = None) -> None:
    """Write a model; a failure leaves what was at `path` as it was.

    Weights go to `path` + ".data" if `external_data` is set. By default they do so when the model
    came with external data or exceeds protobuf's 2 GiB.
    """
    model, path = model if isinstance(model, Model) else load(model), Path(path)
    skeleton = to_skeleton(model)
    too_large = skeleton.proto.ByteSize() + sum(data.nbytes for _, data in skeleton.weights()) > _PROTOBUF_LIMIT
    if too_large and external_data is False:
        raise OnnxOptError("the model exceeds the 2 GiB that one ONNX file can hold; allow external data")
    if external_data or (external_data is None and (too_large or model.data_files)):
        data_path = path.with_name(path.name + ".data")
        with replacing(data_path) as file:
            _move_out(skeleton, file, data_path.name)
    for tensor, payload in skeleton.nested:
        tensor.raw_data = payload.tobytes()
    with replacing(path) as file:
        wire.write_joined(file, skeleton.proto, skeleton.payloads)


def _move_out(skeleton: Skeleton, file: BinaryIO, location: str) -> None:
    """Write the large weights to `file`, and leave only references to them in the skeleton."""
    for tensor, payload in skeleton.weights():
        if payload.nbytes >= _SMALLEST_EXTERNAL:
            file.write(bytes(-file.tell() % (_PAGE if payload.nbytes >= 16 * _PAGE else 64)))
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", location), ("offset", file.tell()), ("length", payload.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            wire.write_bytes(file, payload)
    skeleton.payloads = [
        None if data is None or data.nbytes >= _SMALLEST_EXTERNAL else data for data in skeleton.payloads
    ]
    skeleton.nested = [(tensor, data) for tensor, data in skeleton.nested if data.nbytes < _SMALLEST_EXTERNAL]
