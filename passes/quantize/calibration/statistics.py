"""Summaries of activations. Each has a fixed size however much data it covers, and two of them can be merged."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array

# A bin is a float32's sign, exponent and first six mantissa bits, so no range is needed in advance.
_DROPPED_BITS = 17
_COUNTED_VALUES = 1 << 18
# Rows wait until there are enough of them for an efficient matrix product.
_WAITING_ROWS = 512
_WIDEST_COVARIANCE = 16384


@dataclass
class Histogram:
    """The distribution of a tensor's values, in bins that are at most 1.6% of their value wide."""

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

    def add(self, other: Histogram) -> None:
        counts = np.bincount(np.concatenate([self.bins, other.bins]), np.concatenate([self.counts, other.counts]))
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.bins = np.flatnonzero(counts)
        self.counts = counts[self.bins]

    def points(self) -> tuple[Array, Array]:
        """The bins' middles in ascending order, and their counts. Zero stays exactly zero."""
        starts = self.bins.astype(np.uint32) << _DROPPED_BITS
        middles = (starts | np.uint32(1 << (_DROPPED_BITS - 1))).view(FLOAT32).astype(np.float64)
        values = np.where(starts.view(FLOAT32) == 0, 0, middles).clip(self.low, self.high)
        order = np.argsort(values)
        return values[order], self.counts[order]


@dataclass
class Moments:
    """Describes the rows that a layer multiplies by its weight. Arrays start with [groups, inputs]."""

    count: int
    mean: Array
    squares: Array
    """The sum of squared deviations from the mean."""
    lows: Array
    highs: Array
    """The extremes of the two most extreme half feeds, along a last axis; infinite where there is no second."""
    scatter: Array | None = None
    """The sum of the deviations' outer products, less those of `waiting`."""
    waiting: list[Array] = field(default_factory=list)

    @staticmethod
    def of(rows: Array, sample: Array) -> Moments:
        """From one feed's [groups, rows, inputs]. Only the extremes need all of them; the rest comes from `sample`."""
        mean = sample.mean(1, dtype=np.float64)
        deviations = sample - mean.astype(FLOAT32)[:, None]
        squares = np.einsum("grk,grk->gk", deviations, deviations).astype(np.float64)
        halves = np.array_split(rows, 2, 1)
        lows = np.sort(np.stack([half.min(1, initial=np.inf) for half in halves], -1))
        highs = -np.sort(np.stack([-half.max(1, initial=-np.inf) for half in halves], -1))
        moments = Moments(sample.shape[1], mean, squares, lows, highs)
        moments._queue([deviations])
        return moments

    @property
    def variance(self) -> Array:
        return np.asarray(self.squares / self.count)

    def add(self, other: Moments) -> None:
        """Chan's update: merging adds one more row, for the distance between the two means."""
        total, step = self.count + other.count, other.mean - self.mean
        between = step * math.sqrt(self.count * other.count / total)
        self.mean = self.mean + step * (other.count / total)
        self.count, self.squares = total, self.squares + other.squares + between**2
        self.lows = np.sort(np.concatenate([self.lows, other.lows], -1))[..., :2]
        self.highs = -np.sort(-np.concatenate([self.highs, other.highs], -1))[..., :2]
        if other.scatter is not None:
            self.scatter = other.scatter if self.scatter is None else self.scatter + other.scatter
        self._queue([*other.waiting, between.astype(FLOAT32)[:, None]])

    def settle(self) -> None:
        """Move the waiting rows into `scatter`. No array is changed in place, so copies can share them."""
        if self.waiting:
            rows = np.concatenate(self.waiting, 1)
            scatter = rows.swapaxes(1, 2) @ rows
            if self.scatter is not None:
                scatter += self.scatter
            self.scatter, self.waiting = scatter, []

    def _queue(self, rows: list[Array]) -> None:
        if self.mean.shape[1] <= _WIDEST_COVARIANCE:
            self.waiting = [*self.waiting, *rows]
        if sum(each.shape[1] for each in self.waiting) >= min(_WAITING_ROWS, self.mean.shape[1]):
            self.settle()


@dataclass
class Statistics:
    """Summaries by the keys that `Probes` gives."""

    histograms: dict[str, Histogram] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)

    def add(self, other: Statistics) -> None:
        for key, histogram in other.histograms.items():
            if key in self.histograms:
                self.histograms[key].add(histogram)
            else:
                self.histograms[key] = Histogram(**vars(histogram))
        for key, moments in other.moments.items():
            if key in self.moments:
                self.moments[key].add(moments)
            else:
                self.moments[key] = Moments(**vars(moments))

    def settle(self) -> None:
        for moments in self.moments.values():
            moments.settle()
