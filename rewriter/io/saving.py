"""Saves a model and its external data so that, whenever the process dies, the model on disk has its data.

Two files cannot be replaced in one step. So the data always goes to a name that is free, and the model follows.
If that leaves the usual name free, the same is done once more to get that name back.
"""

from __future__ import annotations

import itertools
import os
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.rewriter.io import wire
from onnx_opt.rewriter.io.atomic import replacing, unfinished, write_failure
from onnx_opt.rewriter.io.messages import parts_of
from onnx_opt.rewriter.io.text_formats import read_text, text_format_of, to_text
from onnx_opt.rewriter.io.writer import Skeleton
from onnx_opt.rewriter.ir.dtypes import Array

SMALLEST_EXTERNAL = 1024
_PAGE = 4096


def own_data_files(path: Path) -> list[Path]:
    """The files beside `path` with the names that saving gives to its data."""
    pattern = re.compile(re.escape(path.name) + r"(\.[0-9]+)?\.data")
    return [entry for entry in path.parent.iterdir() if pattern.fullmatch(entry.name)]


def data_files_of(path: Path) -> set[Path]:
    """The files to which the model at `path` refers, with links resolved. None of them is opened, let alone mapped."""
    if not path.is_file():
        return set()
    try:
        if text_format := text_format_of(path):
            proto = read_text(path, text_format)
        else:
            with path.open("rb") as file:
                proto = wire.read_split(file)[0]
    except (OnnxOptError, DecodeError):
        return set()
    tensors = [part for part in parts_of(proto) if isinstance(part, onnx.TensorProto)]
    locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return {
        Path(os.path.realpath(path.parent / name)) for name in locations if isinstance(name, str) and "\0" not in name
    }


def save_with_data(skeleton: Skeleton, path: Path, obsolete: Collection[Path], *, text_format: str | None) -> None:
    """Write the model and its large weights, and remove `obsolete`, the data of the model that it replaces."""
    weights = skeleton.take_weights(SMALLEST_EXTERNAL)

    def commit() -> Path:
        data_path = _claim_name(path)
        try:
            with unfinished(data_path):
                _write_weights(weights, data_path)
            write_model(skeleton, path, text_format=text_format)
        except BaseException:
            # Ctrl-C may have come just after the model was replaced.
            if Path(os.path.realpath(data_path)) not in data_files_of(path):
                data_path.unlink(missing_ok=True)
            raise
        return data_path

    first = commit()
    # The model is saved. If tidying up fails, it merely keeps the name of its data.
    for file in obsolete:
        _remove(file)
    usual = next(_names(path))
    if usual in obsolete and not os.path.lexists(usual):
        with suppress(OnnxOptError, OSError):
            commit()
            _remove(first)


def write_model(skeleton: Skeleton, path: Path, *, text_format: str | None) -> None:
    with replacing(path) as file:
        if text_format:
            file.write(to_text(skeleton.join(), text_format))
        else:
            skeleton.join_nested()
            wire.write_joined(file, skeleton.proto, skeleton.payloads)


def _remove(file: Path) -> None:
    try:
        file.unlink(missing_ok=True)
    except OSError as error:  # Windows refuses while any process has it mapped
        warnings.warn(
            f"the saved model no longer needs {str(file)!r} ({error.strerror}); delete it later", stacklevel=2
        )


def _names(path: Path) -> Iterator[Path]:
    yield path.with_name(f"{path.name}.data")
    yield from (path.with_name(f"{path.name}.{number}.data") for number in itertools.count(1))


def _claim_name(path: Path) -> Path:
    """A free name, taken by an empty file so that no other writer gets it, even where locks do not work."""
    names = _names(path)
    while True:
        name = next(names)
        try:
            name.touch(exist_ok=False)
        except FileExistsError:
            continue
        except OSError as error:
            raise write_failure(name, error) from error
        return name


def _write_weights(weights: list[tuple[onnx.TensorProto, Array]], path: Path) -> None:
    """Write the weights, and make their protos refer to the file."""
    with replacing(path) as file:
        for tensor, payload in weights:
            file.write(bytes(-file.tell() % (_PAGE if payload.nbytes >= 16 * _PAGE else 64)))
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.ClearField("external_data")
            for key, value in (("location", path.name), ("offset", file.tell()), ("length", payload.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            wire.write_bytes(file, payload)
