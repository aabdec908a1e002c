"""Copies arrays in the host's memory on several threads, since one is far slower than the bus."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, wait
from contextlib import contextmanager

import numpy as np

from onnx_opt.rewriter.ir.dtypes import UINT8, Array

MOST_THREADS = min(8, os.cpu_count() or 1)
_SMALLEST_SHARED = 4 << 20
"""One thread copies less in a fraction of a millisecond, and a busy host can hold a helper up for several."""
_SMALLEST_PART = 1 << 20
"""In bytes. Waking a thread for less takes longer than the copy."""
_USUAL_PART = 2 << 20
"""The first parts are on the bus while the later ones are copied. Smaller ones make threads queue for the GIL."""


def is_shared_out(source: Array) -> bool:
    return source.nbytes >= _SMALLEST_SHARED and MOST_THREADS > 1 and source.flags.c_contiguous


@contextmanager
def copying(pool: Executor, target: Array, source: Array, then: Callable[[int, int], object]) -> Iterator[None]:
    """For dense arrays. The caller joins in as the block ends. `then` gets each part's start and size in bytes."""
    threads = _thread_count(source)
    count = threads * max(source.nbytes // (threads * _USUAL_PART), 1)
    target, source = (array.reshape(-1).view(UINT8) for array in (target, source))
    parts = iter([*itertools.pairwise(source.size * part // count for part in range(count + 1))])

    def work() -> None:
        for start, end in parts:
            np.copyto(target[start:end], source[start:end])
            then(start, end - start)

    helpers = [pool.submit(work) for _ in range(threads - 1)]
    try:
        yield
        work()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()


def _thread_count(source: Array) -> int:
    return min(MOST_THREADS, source.nbytes // _SMALLEST_PART)
