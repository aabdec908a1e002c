"""Looks through large weights on several threads, since one takes a second for each few gigabytes."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from onnx_opt.rewriter.ir.dtypes import Array

T = TypeVar("T")
_LEAST_PART = 1 << 19
_MOST_THREADS = 8


def of_parts(function: Callable[[Array], T], values: Array) -> list[T]:
    """The function of each of a few slices along the first axis."""
    count = min(values.size // _LEAST_PART, _MOST_THREADS, os.cpu_count() or 1, *values.shape[:1])
    if count < 2:
        return [function(values)]
    return list(_pool(os.getpid()).map(function, np.array_split(values, count)))


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Starting threads takes longer than most scans. A forked process has none of its parent's."""
    return ThreadPoolExecutor(_MOST_THREADS)


def finite_span(values: Array) -> tuple[float, float]:
    """The least and the greatest of zero and the finite values."""
    lows, highs = zip(*of_parts(_finite_span, values), strict=True)
    return min(lows), max(highs)


def _finite_span(values: Array) -> tuple[float, float]:
    low = float(values.min(initial=0))
    high = float(values.max(initial=0))
    if math.isfinite(low) and math.isfinite(high):
        return low, high
    return _finite_span(values[np.isfinite(values)])
