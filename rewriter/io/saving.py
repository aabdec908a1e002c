"""Saves a model and its external data so that, whenever the process dies, the model on disk has its data.

Two files cannot be replaced in one step. So the data always goes to a name that is free, and the model follows.
If that leaves the usual name free, the same is done once more to get that name back.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import onnx

from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.rewriter.io import wire
from onnx_opt.rewriter.io.atomic import replacing
from onnx_opt.rewriter.io.text_formats import to_text
from onnx_opt.rewriter.io.writer import Skeleton
from onnx_opt.rewriter.ir.dtypes import Array

SMALLEST_EXTERNAL = 1024
_PAGE = 4096


def own_data_files(path: Path) -> list[Path]:
    """The files beside `path` with the names that saving gives to its data."""
    pattern = re.compile(re.escape(path.name) + r"(\.[0-9]+)?\.data")
    return [entry for entry in path.parent.iterdir() if pattern.fullmatch(entry.name)]


def save_with_data(skeleton: Skeleton, path: Path, obsolete: Collection[Path], *, text_format: str | None) -> None:
    """Write the model and its large weights, and remove `obsolete`, the data of the model that it replaces."""
    weights = skeleton.take_weights(SMALLEST_EXTERNAL)

    def commit(data_path: Path) -> None:
        earlier = _identity(path)
        try:
            _write_weights(weights, data_path)
            write_model(skeleton, path, text_format=text_format)
        finally:
            if _identity(path) == earlier and os.path.lexists(data_path):
                data_path.unlink()

    first = _free_name(path)
    commit(first)
    # The model is saved. If tidying up fails, it merely keeps the name of its data.
    with suppress(OnnxOptError, OSError):
        for file in obsolete:
            file.unlink()
        if (usual := _free_name(path)) in obsolete and usual == next(_names(path)):
            commit(usual)
            first.unlink()


def write_model(skeleton: Skeleton, path: Path, *, text_format: str | None) -> None:
    with replacing(path) as file:
        if text_format:
            file.write(to_text(skeleton.join(), text_format))
        else:
            skeleton.join_nested()
            wire.write_joined(file, skeleton.proto, skeleton.payloads)


def _identity(path: Path) -> int | None:
    """Tells whether a file was replaced, even if Ctrl-C came right after."""
    return path.lstat().st_ino if os.path.lexists(path) else None


def _names(path: Path) -> Iterator[Path]:
    yield path.with_name(f"{path.name}.data")
    yield from (path.with_name(f"{path.name}.{number}.data") for number in itertools.count(1))


def _free_name(path: Path) -> Path:
    return next(name for name in _names(path) if not os.path.lexists(name))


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
