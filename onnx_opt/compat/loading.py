"""Loads a model as ONNX Runtime would under a session's options."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnx_opt.compat.errors import also
from onnx_opt.compat.options import Settings
from onnx_opt.passes.surgery.interface import set_input_shapes
from onnx_opt.rewriter import Constant, Model, Variable
from onnx_opt.rewriter.errors import InputError, ModelError, UnsupportedError
from onnx_opt.rewriter.io.declarations import declaration, plain_shape
from onnx_opt.rewriter.io.files import load
from onnx_opt.rewriter.io.model import from_proto
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_ORT_FORMAT_MARK = b"ORTM"
_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def metadata_of(model: Model) -> ModelMetadata:
    extras = model.extras
    return ModelMetadata(
        producer_name=extras.producer_name,
        graph_name=model.graph.name,
        domain=extras.domain,
        description=extras.doc_string,
        graph_description=model.graph.doc_string,
        version=extras.model_version if extras.HasField("model_version") else _NO_VERSION,
        custom_metadata_map={entry.key: entry.value for entry in extras.metadata_props},
    )


def load_model(source: str | bytes, settings: Settings) -> Model:
    if source[4:8] == _ORT_FORMAT_MARK or (isinstance(source, str) and source.endswith(".ort")):
        raise UnsupportedError("cannot read ONNX Runtime's .ort format; pass the .onnx file that it was made from")
    try:
        model = _read(source, settings)
    except ModelError as error:
        is_absent = isinstance(source, str) and not os.path.exists(source)
        raise also("NoSuchFile" if is_absent else "InvalidProtobuf", error) from error.__cause__
    _replace_initializers(model, settings.initializers)
    _override_dimensions(model, settings)
    return model


def _read(source: str | bytes, settings: Settings) -> Model:
    folder = settings.entries.get(_DATA_FOLDER)
    if isinstance(source, str) and not (folder or settings.external_initializers or settings.data_files):
        return load(source)
    try:
        proto = onnx.ModelProto.FromString(source if isinstance(source, bytes) else Path(source).read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {source!r}: {error.strerror}; check the path") from error
    except DecodeError as error:
        raise ModelError("the model is truncated or is not an ONNX model; download or export it again") from error
    _embed_external_data(proto.graph, settings)
    if folder:
        return from_proto(proto, Path(folder, "model.onnx").absolute())
    return from_proto(proto, Path(source).absolute() if isinstance(source, str) else None)


def _embed_external_data(graph: onnx.GraphProto, settings: Settings) -> None:
    """The files that the model names need not exist, so this comes before the model is read."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for name, values in settings.external_initializers.items():
        if name not in stored:
            raise also("Fail", InputError(f"the model has no initializer {name!r} to replace; leave it out"))
        _require_alike(name, values, dtypes.from_onnx(stored[name].data_type), tuple(stored[name].dims))
        stored[name].CopyFrom(onnx.numpy_helper.from_array(values, name))
    files = {os.path.normpath(name): data for name, data in settings.data_files.items()}
    for tensor in graph.initializer:
        place = {entry.key: entry.value for entry in tensor.external_data}
        data = files.get(os.path.normpath(place.get("location", "")))
        if data is not None:
            start = int(place.get("offset", 0))
            tensor.raw_data = data[start:][: int(place.get("length", data.size))].tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")


def _replace_initializers(model: Model, initializers: Mapping[str, Array]) -> None:
    """Options are shared between models, so a name that this one lacks is no fault."""
    if not initializers:
        return
    defaults = [tensor.default for tensor in model.graph.inputs if isinstance(tensor, Variable)]
    read = [tensor for node in model.graph.walk() for tensor in node.inputs]
    for tensor in {*defaults, *read, *model.graph.outputs}:
        if isinstance(tensor, Constant) and tensor.name in initializers:
            _require_alike(tensor.name, initializers[tensor.name], tensor.dtype, tensor.shape)
            tensor.values = initializers[tensor.name].copy()


def _require_alike(name: str, values: Array, dtype: dtypes.DType, shape: tuple[int, ...]) -> None:
    if values.dtype != dtype or values.shape != shape:
        problem = f"initializer {name!r} is {dtype}{list(shape)}, but the options give {values.dtype}"
        raise also("Fail", InputError(f"{problem}{list(values.shape)}; give the same type and shape"))


def _override_dimensions(model: Model, settings: Settings) -> None:
    shapes = {}
    for tensor in model.graph.inputs:
        shape = plain_shape(tensor)
        if not isinstance(tensor, Variable) or shape is None:
            continue
        for axis, dim in enumerate(declaration(tensor).type.tensor_type.shape.dim):
            size = settings.sizes_by_name.get(dim.dim_param, settings.sizes_by_denotation.get(dim.denotation.lower()))
            if size is None or size == shape[axis]:
                continue
            if isinstance(shape[axis], int):
                problem = f"axis {axis} of input {tensor.name!r} is fixed at {shape[axis]}, so it cannot be {size}"
                raise also("InvalidArgument", InputError(f"{problem}; leave out that override"))
            shape[axis] = size
            shapes[tensor.name] = shape
    set_input_shapes(model, shapes, {})
