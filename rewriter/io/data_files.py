"""Finds and maps the files that hold a model's external data."""

from __future__ import annotations

import os
import re
from pathlib import Path

import numpy as np
import onnx

from onnx_opt.rewriter.errors import ModelError
from onnx_opt.rewriter.ir.dtypes import Array

_LFS_POINTER = b"version https://git-lfs"
# Each map holds a file descriptor, and some exporters write one file for each tensor.
_SMALLEST_MAPPED = 2**20
_MOST_MAPS = 200
_COUNT = re.compile(r"\s*[0-9]{1,19}\s*")


def refuse_lfs_pointer(start: bytes, subject: str) -> None:
    if start.startswith(_LFS_POINTER):
        raise ModelError(f"{subject} is a Git LFS pointer, not the file itself; run `git lfs pull`")


class DataFiles:
    """The external data of the model at `path`."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._maps = path, 0
        self._by_location: dict[str, Array] = {}
        self.opened: dict[Path, Array] = {}

    def payload(self, proto: onnx.TensorProto, size: int) -> Array:
        """The tensor's bytes. `size` is their number, unless the tensor states it."""
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        offset, length = entries.get("offset", "0"), entries.get("length", str(size))
        is_text = all(isinstance(value, str) for value in (location, offset, length))
        if not (
            is_text and location and "\0" not in location and _COUNT.fullmatch(offset) and _COUNT.fullmatch(length)
        ):
            raise ModelError(
                f"tensor {proto.name!r} has a malformed location, offset or length; export the model again"
            )
        if location not in self._by_location:
            self._by_location[location] = self._open(location)
        data, end = self._by_location[location], int(offset) + int(length)
        if end > data.size:
            raise ModelError(
                f"external data {location!r} has {data.size} bytes, but tensor {proto.name!r} ends at {end}; "
                "copy or download that file again"
            )
        return data[int(offset) : end]

    def _open(self, location: str) -> Array:
        file = self._find(location)
        if file not in self.opened:
            try:
                mapped = file.stat().st_size >= _SMALLEST_MAPPED and self._maps < _MOST_MAPS
                data = np.asarray(np.memmap(file, np.uint8, "r")) if mapped else np.fromfile(file, np.uint8)
            except OSError as error:
                raise ModelError(
                    f"cannot read external data {location!r}: {error.strerror}; check that file"
                ) from error
            refuse_lfs_pointer(data[: len(_LFS_POINTER)].tobytes(), f"external data {location!r}")
            self.opened[file], self._maps = data, self._maps + mapped
        return self.opened[file]

    def _find(self, location: str) -> Path:
        if self._path is None:
            raise ModelError(f"the weights are in the file {location!r}: pass the model's path instead of its proto")
        # In a download cache, model and data are both links into one other folder.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        candidates = [Path(os.path.realpath(folder / location)) for folder in folders]
        file = next(filter(os.path.isfile, candidates), candidates[0])
        if not any(file.is_relative_to(folder) for folder in folders):
            raise ModelError(f"external data {location!r} lies outside the model's folder; move it beside the model")
        if not os.path.isfile(file):
            raise ModelError(f"external data {location!r} is missing; put that file beside the model")
        return file
