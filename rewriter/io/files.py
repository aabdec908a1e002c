"""Loading and saving models."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from onnx_opt.rewriter.errors import ModelError, OnnxOptError
from onnx_opt.rewriter.io import limits, saving, wire
from onnx_opt.rewriter.io.atomic import is_stream, require_writable, sole_writer
from onnx_opt.rewriter.io.data_files import refuse_lfs_pointer
from onnx_opt.rewriter.io.functions import too_deep
from onnx_opt.rewriter.io.model import Model, from_proto
from onnx_opt.rewriter.io.other_formats import other_format, other_message
from onnx_opt.rewriter.io.structure import check_interface
from onnx_opt.rewriter.io.text_formats import read_text, text_format_of
from onnx_opt.rewriter.io.writer import to_skeleton
from onnx_opt.rewriter.ir.adopt import adopt

ModelSource: TypeAlias = Model | onnx.ModelProto | str | os.PathLike[str]

_NO_MODEL = "is truncated or is not an ONNX model; download or export it again"


def load(source: ModelSource) -> Model:
    """A model of the caller's own, from a path, a ModelProto or another Model. External data is memory-mapped."""
    if isinstance(source, Model):
        adopt(source)
        return source.copy()
    if isinstance(source, onnx.ModelProto):
        return from_proto(source)
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a {type(source).__name__} is not a model; pass a path, a ModelProto or a Model")
    name = repr(os.fspath(source))
    try:
        return _read(Path(source).absolute())
    except OSError as error:
        raise ModelError(f"cannot read {name}: {error.strerror}; check the path") from error
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise ModelError(f"{name}: {too_deep()}") from error
        found = other_format(Path(source)) or other_message(Path(source))
        raise ModelError(f"{name} {found or _NO_MODEL}") from error
    except ModelError as error:
        if found := other_format(Path(source)):
            raise ModelError(f"{name} {found}") from error
        raise ModelError(f"{name}: {error}") from error


def save(model: ModelSource, path: str | os.PathLike[str], *, external_data: bool | None = None) -> None:
    """Write a model, in the format that the name's ending says. A failure leaves what was at `path` usable.

    Weights go to `path` + ".data" if `external_data` is set. By default they do so when the model
    came with external data or exceeds protobuf's 2 GiB. If another model may need that file, a number is added.
    """
    model, path = model if isinstance(model, Model) else load(model), Path(path)
    require_writable(path)
    if Path(os.path.realpath(path)) in model.data_files:
        raise OnnxOptError(f"{str(path)!r} holds the model's external data; choose another path")
    skeleton, text_format = to_skeleton(model), text_format_of(path)
    check_interface(skeleton.proto.graph)
    sizes = [payload.nbytes for _, payload in skeleton.weights()]
    too_large = skeleton.proto.ByteSize() + sum(sizes) > limits.FILE_BYTES
    wanted = (too_large or bool(model.data_files)) if external_data is None else external_data
    if wanted and not is_stream(path) and max(sizes, default=0) >= saving.SMALLEST_EXTERNAL:
        with sole_writer(path):
            saving.save_with_data(skeleton, path, _obsolete_data(model, path), text_format=text_format)
    elif too_large:
        raise OnnxOptError("the model exceeds the 2 GiB that one ONNX file can hold; save it with external data")
    else:
        saving.write_model(skeleton, path, text_format=text_format)


def _read(path: Path) -> Model:
    if path.exists() and not path.is_file():
        raise ModelError(f"it is {'a folder' if path.is_dir() else 'not a regular file'}; name the model's file")
    with path.open("rb") as file:
        if not (start := file.peek()):
            raise ModelError("the file is empty; download or export the model again")
        refuse_lfs_pointer(start, "it")
        if text_format := text_format_of(path):
            return from_proto(read_text(path, text_format), path)
        proto, payloads = wire.read_split(file)
    if not proto.graph.output and other_message(path):
        raise DecodeError("it holds no graph")
    return from_proto(proto, path, payloads)


def _obsolete_data(model: Model, path: Path) -> list[Path]:
    """The data files that were saved with the model now at `path`, unless the file of `model` still needs them."""
    if not (candidates := saving.own_data_files(path)):
        return []
    entry = path.parent.resolve() / path.name
    replaces_source = model.path and entry in (model.path.resolve(), model.path.parent.resolve() / model.path.name)
    try:
        unneeded = saving.data_files_of(path) - (frozenset() if replaces_source else model.data_files)
    except OSError:
        return []
    return [file for file in candidates if Path(os.path.realpath(file)) in unneeded]
