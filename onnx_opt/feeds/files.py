"""Feeds on disk: .npz and .npy files, and ONNX's test_data_set folders. Nothing is ever unpickled."""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnx_opt.feeds.checks import FeedChecker
from onnx_opt.passes.surgery.interface import required_inputs
from onnx_opt.rewriter import Graph, Model
from onnx_opt.rewriter.errors import InputError, ModelError
from onnx_opt.rewriter.io.atomic import replacing
from onnx_opt.rewriter.io.weights import WeightReader
from onnx_opt.rewriter.ir.dtypes import STRING, Array
from onnx_opt.runtime.cpu.engine import CpuEngine

_SUFFIXES = (".npz", ".npy")
# What NumPy, zipfile and protobuf raise for a damaged file.
_DAMAGED = (ValueError, EOFError, SyntaxError, TokenError, RuntimeError, zipfile.BadZipFile, zlib.error, DecodeError)


def feed_paths(source: str | os.PathLike[str]) -> list[Path]:
    """The feeds at `source`: itself if it is one, else those in that folder, in natural order."""
    path = Path(source)
    if not path.is_dir() or _tensor_files(path):
        return [path]
    visible = [entry for entry in path.iterdir() if not entry.name.startswith(".")]
    found = [entry for entry in visible if entry.suffix.lower() in _SUFFIXES or _tensor_files(entry)]
    if not found:
        raise InputError(f"{str(path)!r} holds no feeds; put .npz or .npy files or test_data_set_* folders in it")
    return sorted(found, key=_natural_order)


def read_feeds(source: str | os.PathLike[str], model: Model) -> Iterator[tuple[Path, dict[str, Array]]]:
    """Each feed at `source` with its path, read one at a time."""
    for path in feed_paths(source):
        yield path, read_feed(path, model)


def read_checked_feeds(source: str | os.PathLike[str], model: Model) -> list[Mapping[str, Any]]:
    feeds = []
    for path, feed in read_feeds(source, model):
        with naming_the_file(path):
            feeds += conform_feeds([feed], model)
    return feeds


def conform_feeds(feeds: Iterable[Mapping[str, Any]], model: Model) -> list[Mapping[str, Any]]:
    """The feeds, checked against the model and converted as a Session would."""
    if isinstance(feeds, Mapping):
        raise InputError("feeds must be a list of dicts; put this one in a list")
    check = FeedChecker(model.graph, model.graph, CpuEngine(Graph()))
    checked = [
        {tensor.name: value for tensor, value in check(feed)[0].items() if tensor.name in feed} for feed in feeds
    ]
    if not checked:
        raise InputError("there are no feeds; give at least one, or leave them out to have some generated")
    return list(checked)


@contextmanager
def naming_the_file(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{str(path)!r}: {error}") from error


def read_feed(source: str | os.PathLike[str], model: Model) -> dict[str, Array]:
    """One feed, as stored. Arrays that have no name go to the model's required inputs, in order."""
    path = Path(source)
    try:
        arrays = _read_tensors(path) if path.is_dir() else _read_numpy(path)
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror or error}; check the path") from error
    except (*_DAMAGED, ModelError) as error:
        cause = "it is not plain NumPy arrays, and nothing is unpickled" if "pickle" in str(error) else error
        raise InputError(f"cannot read the feed {str(path)!r}: {cause}; save it again with numpy.savez") from error
    if all(name for name, _ in arrays):
        return dict(arrays)
    required = [tensor.name for tensor in required_inputs(model)]
    if len(arrays) != len(required):
        raise InputError(
            f"{str(path)!r} holds {len(arrays)} unnamed array(s), but the model takes {required}; "
            "name them with numpy.savez(path, name=array)"
        )
    return {name or position: array for (name, array), position in zip(arrays, required, strict=True)}


def flatten(values: Mapping[Any, Any]) -> dict[str, Array]:
    """The arrays by name. The items of a sequence or a map become NAME.KEY, and an empty optional is left out."""
    arrays: dict[str, Array] = {}
    for name, value in values.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            arrays |= flatten({f"{name}.{key}": item for key, item in items})
        elif value is not None:
            arrays[name] = np.asarray(value)
    return arrays


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write a .npz file. Unlike numpy.savez, this takes any name, and leaves no half-written file."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _storable(array), allow_pickle=False)


def _storable(array: Array) -> Array:
    """The .npy format has no strings of any length, nor bfloat16 and its kin, all of which float32 holds exactly."""
    if array.dtype == STRING:
        return array.astype(str)
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array


def _read_numpy(path: Path) -> list[tuple[str, Array]]:
    with path.open("rb") as file:
        stored = np.load(file, allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return [("", stored)]
        unnamed = stored.files == [f"arr_{index}" for index in range(len(stored.files))]
        return [("" if unnamed else name, np.asarray(stored[name])) for name in stored.files]


def _read_tensors(folder: Path) -> list[tuple[str, Array]]:
    if not (files := _tensor_files(folder)):
        raise InputError(f"{str(folder)!r} holds no input_*.pb; name one feed, such as a .npz file in it")
    tensors = [WeightReader(file).read(onnx.TensorProto.FromString(file.read_bytes())) for file in files]
    return [(tensor.name, tensor.values) for tensor in tensors]


def _tensor_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("input_*.pb"), key=_natural_order)


def _natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)
