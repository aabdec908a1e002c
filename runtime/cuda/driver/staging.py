"""Pinned memory on the host, through which arrays are copied."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np

from onnx_opt.rewriter.ir.dtypes import UINT8, Array, DType
from onnx_opt.runtime.arena import aligned
from onnx_opt.runtime.cuda.driver.lending import Lender

_PORTABLE = 1
"""cudaHostAllocPortable"""
_MOST_THREADS = 8
_LARGEST_PART = 2 << 20
"""The first parts are on the bus while the later ones are copied."""
_SMALLEST_PART = 1 << 20
"""In bytes. Waking a thread for less takes longer than the copy."""
_SMALLEST_LENT = 64 << 10
_LENT_BYTES = 64 << 20


def pinned(size: int) -> Array:
    memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size, _PORTABLE), 0)
    return np.frombuffer(memory, UINT8, size)


def copy_in_parts(target: Array, source: Array) -> Iterator[tuple[int, int]]:
    """Copies on several threads, since one is far slower than the bus. Yields each part's start and size in bytes."""
    threads = min(_MOST_THREADS, os.cpu_count() or 1, source.nbytes // _SMALLEST_PART)
    count = max(threads, source.nbytes // _LARGEST_PART)
    if threads < 2 or not source.flags.c_contiguous:
        target[...] = source
        yield 0, target.nbytes
        return
    target, source = (array.reshape(-1).view(UINT8) for array in (target, source))
    first, *others = itertools.pairwise(source.size * part // count for part in range(count + 1))
    copies = [_threads().submit(np.copyto, target[start:end], source[start:end]) for start, end in others]
    np.copyto(target[: first[1]], source[: first[1]])
    yield first
    for copy, (start, end) in zip(copies, others, strict=True):
        copy.result()
        yield start, end - start


def copied(source: Array) -> Array:
    """In ordinary memory."""
    target = np.empty_like(source)
    for _ in copy_in_parts(target, source):
        pass
    return target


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
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_THREADS - 1, "onnx-opt-copy")


class Staging:
    """One block for all the copies of a run. It only grows, so changing sizes allocate nothing in the end."""

    def __init__(self) -> None:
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

    def release(self) -> None:
        """Call it once the copies have finished."""
        self._used = 0
        self._outgrown.clear()
