"""Lends parts of one block of memory as arrays, and takes each back when its last view is gone."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Sequence

import numpy as np

from onnx_opt.rewriter.ir.dtypes import UINT8, Array, DType
from onnx_opt.runtime.arena import aligned

_MOST_LOANS = 64


class Lender:
    def __init__(self, block: Array) -> None:
        self._block: Array | None = block
        self._loans: list[tuple[int, int, weakref.ref[Array]]] = []
        self._lock = threading.Lock()

    def lend(self, shape: Sequence[int], dtype: DType) -> Array | None:
        """None while callers keep so many arrays that there is no room."""
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            self._loans = loans = [loan for loan in self._loans if loan[2]() is not None]
            if (block := self._block) is None or len(loans) >= _MOST_LOANS:
                return None
            starts = [0, *(end for _, end, _ in loans)]
            ends = [*(start for start, _, _ in loans), block.size]
            gap = next((at for at, start in enumerate(starts) if start + size <= ends[at]), None)
            if gap is None:
                return None
            start = starts[gap]
            # NumPy makes this the base of all its views, because its own base is no array.
            lent = np.frombuffer(block.data[start : start + size], UINT8)
            loans.insert(gap, (start, aligned(start + size), weakref.ref(lent)))
        return lent.view(dtype).reshape(shape)

    def close(self) -> None:
        """Lend nothing more. What is out stays valid."""
        self._block = None
