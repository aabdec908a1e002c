"""The distribution of all of a tensor's values."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array

# A bin is a float32's sign, exponent and first six mantissa bits, so no range is needed in advance.
_DROPPED_BITS = 17
_COUNTED_VALUES = 1 << 18


@dataclass(frozen=True)
class Histogram:
    """Its bins are at most 1.6% of their value wide."""

    low: float
    high: float
    bins: Array
    counts: Array

    @staticmethod
    def of(values: Array) -> Histogram:
        flat = values.ravel(order="K")
        stride = -(-flat.size // _COUNTED_VALUES)
        while math.gcd(stride, flat.size) > 1:  # so that the sample visits every channel
            stride += 1
        counts = np.bincount(flat[::stride].view(np.uint32) >> _DROPPED_BITS)
        bins = np.flatnonzero(counts)
        return Histogram(float(flat.min()), float(flat.max()), bins, counts[bins] * float(stride))

    @staticmethod
    def weighted(values: Array, weights: Array, low: float, high: float) -> Histogram:
        return Histogram._summed(values.astype(FLOAT32).view(np.uint32) >> _DROPPED_BITS, weights, low, high)

    def merged(self, other: Histogram) -> Histogram:
        bins, counts = np.concatenate([self.bins, other.bins]), np.concatenate([self.counts, other.counts])
        return Histogram._summed(bins, counts, min(self.low, other.low), max(self.high, other.high))

    def scaled_to(self, total: float) -> Histogram:
        return Histogram(self.low, self.high, self.bins, self.counts * (total / self.counts.sum()))

    @staticmethod
    def _summed(bins: Array, counts: Array, low: float, high: float) -> Histogram:
        counts = np.bincount(bins, counts)
        used = np.flatnonzero(counts)
        return Histogram(low, high, used, counts[used])

    def points(self) -> tuple[Array, Array]:
        """The bins' middles in ascending order, and their counts. Zero stays exactly zero."""
        starts = self.bins.astype(np.uint32) << _DROPPED_BITS
        middles = (starts | np.uint32(1 << (_DROPPED_BITS - 1))).view(FLOAT32).astype(np.float64)
        values = np.where(starts.view(FLOAT32) == 0, 0, middles).clip(self.low, self.high)
        order = np.argsort(values)
        return values[order], self.counts[order]
