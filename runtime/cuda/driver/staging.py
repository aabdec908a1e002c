"""Pinned memory on the host, through which arrays are copied."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import cupy
import numpy as np
from cuda.bindings import driver

from onnx_opt.rewriter.ir.dtypes import UINT8, Array, DType
from onnx_opt.runtime.arena import aligned
from onnx_opt.runtime.cuda.driver.calls import call
from onnx_opt.runtime.cuda.driver.copying import MOST_THREADS, copying, is_shared_out
from onnx_opt.runtime.cuda.driver.lending import Lender

_PORTABLE = 1
"""cudaHostAllocPortable"""
_SMALLEST_LENT = 64 << 10
_LENT_BYTES = 64 << 20


def pinned(size: int) -> Array:
    memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size, _PORTABLE), 0)
    return np.frombuffer(memory, UINT8, size)


def result_array(shape: Sequence[int], dtype: DType) -> Array | None:
    """Pinned memory that the caller may keep. It spares a large result a copy, and the faults of fresh pages."""
    is_large = math.prod(shape) * dtype.itemsize >= _SMALLEST_LENT
    return _lender().lend(shape, dtype) if is_large else None


@functools.cache
def _lender() -> Lender:
    lender = Lender(pinned(_LENT_BYTES))
    if hasattr(os, "register_at_fork"):  # a child shares pinned memory, and would see it being reused
        os.register_at_fork(before=lender.close)
    return lender


@functools.cache
def _threads(context: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_THREADS, "onnx-opt-copy", call, (driver.cuCtxSetCurrent, context))


class Staging:
    """One block for all the copies of a run. It only grows, so changing sizes allocate nothing in the end."""

    def __init__(self, context: int) -> None:
        self._threads = _threads(context)
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._event = cupy.cuda.Event(disable_timing=True)
        self._under_way = 0
        self._block: Array = np.empty(0, UINT8)
        self._outgrown: list[Array] = []
        self._used = 0

    @property
    def is_in_use(self) -> bool:
        return self._used > 0

    def reserve(self, size: int) -> None:
        if size >= _SMALLEST_LENT:
            _lender()
        if size > self._block.size:
            self._outgrown.append(self._block)  # copies may still be reading it
            self._block = pinned(size)

    def take(self, shape: Sequence[int], dtype: DType) -> Array:
        """An array that is valid until the next `take` after a `release`."""
        size = math.prod(shape) * dtype.itemsize
        start = self._used
        if start + size > self._block.size:
            self.reserve(aligned(max(start + size, 2 * self._block.size)))
        self._used = aligned(start + size)
        return self._block[start : start + size].view(dtype).reshape(shape)

    @contextmanager
    def sending(self, address: int, source: Array) -> Iterator[None]:
        """Copies to the GPU. Each thread puts its parts on the bus itself, since a hand-over takes long."""
        staged = self.take(source.shape, source.dtype)
        origin = staged.ctypes.data
        stream = cupy.cuda.get_current_stream()
        if not is_shared_out(source):
            staged[...] = source
            call(driver.cuMemcpyHtoDAsync, address, origin, staged.nbytes, stream.ptr)
            yield
            return

        def send(start: int, size: int) -> None:
            call(driver.cuMemcpyHtoDAsync, address + start, origin + start, size, self._stream.ptr)

        self._stream.wait_event(stream.record(self._event))
        self._under_way += 1
        try:
            with copying(self._threads, staged, source, send):
                yield
        finally:
            self._under_way -= 1
            stream.wait_event(self._stream.record(self._event))

    def copied(self, source: Array) -> Array:
        """In ordinary memory."""
        if not is_shared_out(source):
            return source.copy()
        target = np.empty_like(source)
        with copying(self._threads, target, source, lambda start, size: None):
            return target

    def release(self) -> None:
        """Call it once the current stream has finished."""
        if not self._under_way:
            self._used = 0
            self._outgrown.clear()
