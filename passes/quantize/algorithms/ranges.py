"""Chooses the range of a tensor that has one scale."""

from __future__ import annotations

import numpy as np

from onnx_opt.passes.quantize.calibration.histograms import Histogram
from onnx_opt.passes.quantize.formats.affine import Affine
from onnx_opt.rewriter.ir.dtypes import Array

_PERCENTILE = 0.99999
_SHRINKS = np.geomspace(1, 1 / 16, 65)
# Clipping always errs in one direction and hits the strongest features, so it harms more than rounding as large.
_CLIPPING_WEIGHT = 2.0
_ENTROPY_BINS, _ENTROPY_LEVELS = 2048, 128
METHODS = ("error", "minmax", "percentile", "entropy")


def choose_range(histogram: Histogram, method: str, *, symmetric: bool) -> tuple[float, float]:
    low, high = min(histogram.low, 0), max(histogram.high, 0)
    if method == "minmax" or low == high:
        return low, high
    values, counts = histogram.points()
    if method == "error":
        return _least_error(values, counts, low, high, symmetric)
    if method == "entropy":
        limit = _least_divergence(np.abs(values), counts, max(-low, high))
        return max(low, -limit), min(high, limit)
    first, last = np.searchsorted(counts.cumsum() / counts.sum(), [1 - _PERCENTILE, _PERCENTILE])
    clipped = min(float(values[first]), 0), max(float(values[last]), 0)
    return clipped if any(clipped) else (low, high)


def squared_error(histogram: Histogram, affine: Affine) -> float:
    """The squares of the errors of quantizing, summed over the histogram's counts."""
    values, counts = histogram.points()
    limits = np.iinfo(affine.zero_point.dtype.name)
    low, high = (np.array([limit - affine.zero_point.item()]) * affine.scale for limit in (limits.min, limits.max))
    rounding, clipping = _errors(values, counts, low, high, np.array([affine.scale]))
    return float((rounding + clipping)[0])


def _errors(values: Array, counts: Array, lows: Array, highs: Array, steps: Array) -> tuple[Array, Array]:
    """The summed squares of the rounding and the clipping errors for each candidate range."""
    clipping = (values - values.clip(lows[:, None], highs[:, None])) ** 2
    rounding = np.where(np.abs(values) < steps[:, None] / 2, values**2, steps[:, None].astype(np.float64) ** 2 / 12)
    return rounding @ counts, clipping @ counts


def _least_error(values: Array, counts: Array, low: float, high: float, symmetric: bool) -> tuple[float, float]:
    def best(lows: Array, highs: Array) -> tuple[float, float]:
        steps = highs / 127 if symmetric else (highs - lows) / 255
        rounding, clipping = _errors(values, counts, lows, highs, steps)
        index = np.argmin(rounding + _CLIPPING_WEIGHT * clipping)
        return float(lows[index]), float(highs[index])

    if symmetric:
        limits = max(-low, high) * _SHRINKS
        return best(-limits, limits)
    chosen_high = best(np.full_like(_SHRINKS, low), high * _SHRINKS)[1]
    return best(low * _SHRINKS, np.full_like(_SHRINKS, chosen_high))


def _least_divergence(magnitudes: Array, counts: Array, largest: float) -> float:
    """The limit at which the quantized distribution is closest to the true one, by Kullback-Leibler divergence."""
    order = np.argsort(magnitudes)
    order = order[magnitudes[order] > 0]  # zero is exact at every limit, and its spike would outweigh all else
    if not order.size:
        return largest
    edges = np.linspace(0, largest, _ENTROPY_BINS + 1)
    density = np.diff(np.interp(edges, [0, *magnitudes[order]], [0, *counts[order].cumsum()]))
    best, least = largest, np.inf
    for size in range(2 * _ENTROPY_LEVELS, _ENTROPY_BINS + 1, 16):
        true, level = density[:size].copy(), np.arange(size) * _ENTROPY_LEVELS // size
        true[-1] += density[size:].sum()
        used = true > 0
        coarse = np.bincount(level, density[:size])[level[used]] / np.bincount(level, used)[level[used]]
        if coarse.all():
            p, q = true[used] / true.sum(), coarse / coarse.sum()
            if (divergence := p @ np.log(p / q)) < least:
                best, least = float(edges[size]), divergence
    return best
