"""The distribution of each channel of a feature map."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnx_opt.passes.quantize.calibration.histograms import Histogram
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array

# A bin is a float32's exponent and first two mantissa bits. The lowest also takes all that is smaller, as zero.
_DROPPED_BITS = 21
BINS = 72
_POINTS_IN_A_BIN = 4
_COUNTED_VALUES = 1 << 17
_FEWEST_IN_A_CHANNEL = 256


@dataclass(frozen=True)
class Channels:
    peaks: Array
    """[channels, sign, 2]: the largest magnitude in the two images where it is largest. The second starts as -1."""
    counts: Array
    """[channels, sign, bin], positive first. The last bin holds the largest magnitude of any channel."""

    @staticmethod
    def of(x: Array) -> Channels:
        """From a finite float32 array of [batch, channels, ...]."""
        planes = x.reshape(*x.shape[:2], -1)
        peaks = np.abs(np.maximum(np.stack([planes.max(2).T, -planes.min(2).T], 1), 0))
        peaks = _two_largest(np.pad(peaks, [(0, 0), (0, 0), (0, 1)], constant_values=-1))
        wanted = max(_COUNTED_VALUES // x.shape[1], _FEWEST_IN_A_CHANNEL)
        stride = min(-(-len(x) * planes.shape[2] // wanted), planes.shape[2])
        while math.gcd(stride, x.shape[-1]) > 1:  # so that the sample visits every column
            stride += 1
        sample = planes[..., ::stride].copy("K")
        bins = np.abs(sample).view(np.int32)
        bins >>= _DROPPED_BITS
        bins -= _lowest_bin(peaks)
        np.maximum(bins, 0, out=bins)
        bins += (sample < 0) * np.uint8(BINS)
        bins += np.arange(len(peaks), dtype=np.int32)[:, None] * (2 * BINS)
        counts = np.bincount(bins.ravel(order="K"), minlength=len(peaks) * 2 * BINS) * (x.size / sample.size)
        return Channels(peaks, counts.astype(FLOAT32).reshape(-1, 2, BINS))

    @property
    def lows(self) -> Array:
        """Never above zero."""
        return -self.peaks[:, 1, 0]

    @property
    def highs(self) -> Array:
        return self.peaks[:, 0, 0]

    def merged(self, other: Channels) -> Channels:
        peaks = _two_largest(np.concatenate([self.peaks, other.peaks], 2))
        lowest = _lowest_bin(peaks)
        return Channels(peaks, self._counts_from(lowest) + other._counts_from(lowest))

    def shares_of_nonzero(self) -> Array:
        return np.asarray(self.counts[..., 1:].sum((1, 2)) / self.counts[0].sum())

    def tails(self, bins: int) -> tuple[Array, Array]:
        """As [channels, sign, bins]: the magnitudes of each channel's highest bins, and its values' shares in them."""
        largest, lowest = np.ascontiguousarray(self.peaks[..., :1]), _lowest_bin(self.peaks)
        index = np.maximum((largest.view(np.int32) >> _DROPPED_BITS) - lowest - np.arange(bins, dtype=np.int32), 0)
        magnitudes = ((2 * (index + lowest) + 1) << (_DROPPED_BITS - 1)).view(FLOAT32) * (index > 0)
        counts = np.take_along_axis(self.counts, index, 2)
        # The peak itself may have been missed by the sample.
        magnitudes[..., :1] = largest
        counts[..., 0] = np.maximum(counts[..., 0], 1)
        return magnitudes, counts / self.counts[0].sum()

    def histogram(self, scales: Array | None = None, floor: float = -np.inf) -> Histogram:
        """Of all values, each raised to `floor` and divided by its channel's scale."""
        channel, sign, index = np.nonzero(self.counts)
        counts = self.counts[channel, sign, index] / (_POINTS_IN_A_BIN * self.counts[0].sum(dtype=np.float64))
        within = ((np.arange(_POINTS_IN_A_BIN) + 0.5) * (1 << _DROPPED_BITS) / _POINTS_IN_A_BIN).astype(np.int32)
        starts = (index + _lowest_bin(self.peaks)).astype(np.int32) << _DROPPED_BITS
        values = (starts[:, None] + within).view(FLOAT32) * np.where(index, 1 - 2 * sign, 0)[:, None]
        lows, highs = np.maximum(self.lows, floor), np.maximum(self.highs, floor)
        scales = np.ones_like(lows) if scales is None else scales
        values = values.clip(lows[channel, None], highs[channel, None]) / scales[channel, None]
        extremes = float((lows / scales).min()), float((highs / scales).max())
        return Histogram.weighted(values.ravel(), counts.repeat(_POINTS_IN_A_BIN), *extremes)

    def _counts_from(self, lowest: int) -> Array:
        shift = min(lowest - _lowest_bin(self.peaks), BINS - 1)
        if not shift:
            return self.counts
        counts = np.zeros_like(self.counts)
        counts[..., : BINS - shift] = self.counts[..., shift:]
        counts[..., 0] += self.counts[..., :shift].sum(-1)
        return counts


def _two_largest(values: Array) -> Array:
    return -np.sort(-values)[..., :2]


def _lowest_bin(peaks: Array) -> int:
    largest = np.float32(peaks.max())
    return max((int(largest.view(np.int32)) >> _DROPPED_BITS) - BINS + 1, 0)
