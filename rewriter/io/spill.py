"""Keeps weights in temporary files, so that memory does not grow with the model."""

from __future__ import annotations

import mmap
import tempfile
import weakref
from contextlib import suppress
from typing import IO

import numpy as np

from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.rewriter.ir.dtypes import STRING, Array
from onnx_opt.rewriter.ir.graph import Graph
from onnx_opt.rewriter.ir.tensors import Constant

_SMALLEST = 1 << 20
# Each file costs a descriptor for as long as it is mapped, so many arrays share one. Unwritten parts take no space.
_FILE_BYTES = 1 << 30
_ALIGNMENT = 64
_SMALLEST_PAGED_OUT = 1 << 16
_WORTH_PAGING_OUT = 64 << 20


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
            return self.written(array)
        except OSError as error:
            raise OnnxOptError(
                f"cannot keep the changed weights in {tempfile.gettempdir()} ({error.strerror}); "
                "set TMPDIR to a folder with more space"
            ) from error

    def written(self, array: Array) -> Array:
        """An equal array that is mapped from a file."""
        if self._file is None or self._end + array.nbytes > len(self._map):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.truncate(max(_FILE_BYTES, array.nbytes))
            self._map, self._end = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), 0
        start = self._file.seek(self._end)
        self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self._file.flush()
        self._end += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
        return np.frombuffer(self._map, np.uint8, array.nbytes, start).view(array.dtype).reshape(array.shape)


def page_out(*graphs: Graph) -> None:
    """Move the large weights of these graphs from memory to temporary files. Shared weights stay shared."""
    spill = Spill()
    # An array that is freed meanwhile may hand its address on, so all are grouped before any is moved.
    holders: dict[object, list[Constant]] = {}
    for constant in (each for graph in graphs for each in _weights(graph)):
        array = constant.values
        if array.nbytes >= _SMALLEST_PAGED_OUT and array.dtype != STRING and _mapping(array) is None:
            holders.setdefault((array.ctypes.data, array.shape, array.strides, array.dtype), []).append(constant)
    if sum(first.values.nbytes for first, *_ in holders.values()) < _WORTH_PAGING_OUT:
        return
    with suppress(OSError):  # without room on disk they stay in memory
        for constants in holders.values():
            mapped = spill.written(constants[0].values)
            for constant in constants:
                constant.values = mapped


def release_pages(array: Array) -> None:
    """Stop holding in memory what was read of the file that this array maps. It is read again when it is needed."""
    if hasattr(mmap, "MADV_DONTNEED") and (mapping := _mapping(array)) is not None:
        mapping.madvise(mmap.MADV_DONTNEED)


def release_weights(graph: Graph) -> None:
    for constant in _weights(graph):
        release_pages(constant.values)


def _weights(graph: Graph) -> list[Constant]:
    held = dict.fromkeys(
        value for node in graph.walk() for value in (*node.inputs, *node.attrs.values()) if isinstance(value, Constant)
    )
    return [constant for constant in held if isinstance(constant.stored, np.ndarray)]


def _mapping(array: Array) -> mmap.mmap | None:
    """The read-only map behind an array. A writable one may hold changes that no file has."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, mmap.mmap):
        return None
    with memoryview(owner) as view:
        return owner if view.readonly else None


def _is_computed(array: Array) -> bool:
    """Whether it has memory of its own, unlike a view of a stored weight or a broadcast."""
    owner = array.base if isinstance(array.base, np.ndarray) else array
    return array.flags.writeable and owner.flags.owndata
