"""Keeps the weights that passes compute in temporary files, so that memory does not grow with the model."""

from __future__ import annotations

import mmap
import tempfile
import weakref
from typing import IO

import numpy as np

from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.rewriter.ir.dtypes import STRING, Array

_SMALLEST = 1 << 20
# Each file costs a descriptor for as long as it is mapped, so many arrays share one. Unwritten parts take no space.
_FILE_BYTES = 1 << 30
_ALIGNMENT = 64


class Spill:
    """Arrays stay in memory until `budget` bytes of large ones have been seen."""

    def __init__(self, budget: int = 256 << 20) -> None:
        self._budget = budget
        self._file: IO[bytes] | None = None
        self._map: mmap.mmap
        self._end = 0

    def hold(self, array: Array) -> Array:
        """An equal array: the same one, or one mapped from a file."""
        if array.nbytes < _SMALLEST or array.dtype == STRING or not _is_computed(array):
            return array
        self._budget -= array.nbytes
        if self._budget >= 0:
            return array
        try:
            return self._written(array)
        except OSError as error:
            raise OnnxOptError(
                f"cannot keep the changed weights in {tempfile.gettempdir()} ({error.strerror}); "
                "set TMPDIR to a folder with more space"
            ) from error

    def _written(self, array: Array) -> Array:
        if self._file is None or self._end + array.nbytes > len(self._map):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.truncate(max(_FILE_BYTES, array.nbytes))
            self._map, self._end = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), 0
        start = self._file.seek(self._end)
        self._file.write(np.ascontiguousarray(array).view(np.uint8).data)
        self._file.flush()
        self._end += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        return np.frombuffer(self._map, np.uint8, array.nbytes, start).view(array.dtype).reshape(array.shape)


def _is_computed(array: Array) -> bool:
    """Whether it has memory of its own, unlike a view of a stored weight or a broadcast."""
    owner = array.base if isinstance(array.base, np.ndarray) else array
    return array.flags.writeable and owner.flags.owndata
