"""Fits the channels of a product's input to one scale.

Each channel is centred and multiplied by a factor, and the weight and bias undo both. The factors move range from
the input to the weight, as in SmoothQuant (Xiao et al., 2022); how much is chosen by the output error.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from onnx_opt.passes.quantize.calibration.statistics import Moments
from onnx_opt.passes.quantize.formats.affine import SMALLEST_SCALE
from onnx_opt.passes.quantize.formats.grids import FP8_MAX, Int8Grid
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array

_EXPONENTS = (0.35, 0.5, 0.65, 0.8, 0.9, 1.0)
_HEADROOMS = (1.0, 1.1, 1.25, 1.5, 2.0, 3.0)
# In medians: the least range that a channel is taken to have. A classifier's features each fire for a few classes.
_FLOORS = (0.0, 1.0, 3.0)
_CLIPPING_WEIGHT = 2.0
_SEARCHED_OUTPUTS = 512
_FP8_RELATIVE_NOISE = 7e-4  # of three mantissa bits


@dataclass(frozen=True, eq=False)
class Smoothing:
    """The product reads (x - centre) * factor, quantized symmetrically with `scale`."""

    centre: Array | None
    factor: Array | None
    scale: np.float32
    noise: Array
    """The power of each channel's expected error, in units of x."""


class Extent:
    """Where each channel lay during calibration, and how far beyond that new data is likely to go."""

    def __init__(self, moments: Moments, limits: tuple[float, float] | None = None) -> None:
        lows, highs = (each[0].astype(np.float64) for each in (moments.lows, moments.highs))
        low, high = (each[:, 0] if limits is None else each[:, 0].clip(*limits) for each in (lows, highs))
        self.middle, half = (low + high) / 2, (high - low) / 2
        # A channel that hardly moved gets room to, and none is so narrow that its centre is 2**12 ranges away.
        self._typical = float(np.median(half[half > 0])) if half.any() else max(float(np.abs(self.middle).max()), 1.0)
        least = np.maximum(self._typical / 8, np.abs(self.middle) / 4096)
        self.half = np.maximum(half, least)
        # The gap between the two most extreme half feeds tells how far one more would have exceeded the range.
        gaps = np.stack([lows[:, 1] - lows[:, 0], highs[:, 0] - highs[:, 1]])
        self._gaps = np.where(np.isfinite(gaps) & (limits is None), gaps, 0)
        self._held_out_half = np.maximum(half - self._gaps.max(0) / 2, least)
        gaps = np.minimum(gaps, self.half)
        self._tails = np.maximum((gaps + gaps.mean(1, keepdims=True)) / 2, 1e-6 * self.half)
        self._count = moments.count
        self.headrooms = _HEADROOMS if limits is None else _HEADROOMS[:1]
        self.floors = _FLOORS if limits is None else _FLOORS[:1]

    def steps(self, weight_peaks: Array, exponent: float | None, floor: float) -> tuple[Array, Array]:
        """For the whole calibration, and as if each channel's most extreme half feed had not been seen."""
        halves = np.maximum(np.stack([self.half, self._held_out_half]), floor * self._typical)
        shapes = np.ones_like(halves) if exponent is None else halves**exponent / weight_peaks ** (1 - exponent)
        steps, held_out = shapes * (halves / shapes).max(1, keepdims=True) / 127
        return steps, held_out

    def noise(self, steps: Array, held_out: Array) -> Array:
        """Each channel's error from rounding to these steps, and from clipping.

        Clipping is that of an exponential tail, or what the unseen half feed would have suffered if that is more.
        """
        slack = np.maximum(127 * steps - self.half, 0)
        tail = (2 * self._tails**2 * np.exp(-slack / self._tails)).sum(0)
        excess = np.maximum(self._gaps - np.maximum(127 * held_out - self._held_out_half, 0), 0)
        return np.asarray(steps**2 / 12 + np.maximum(tail, _CLIPPING_WEIGHT * (excess**2).sum(0)) / self._count)


def smooth_for_int8(weight: Array, extent: Extent, exposure: Array, grid: type[Int8Grid]) -> Smoothing:
    """`weight` is [1, inputs, outputs]; `exposure` is how much each input's rounded weights add to the error."""
    sample = np.ascontiguousarray(weight[..., :: -(-weight.shape[2] // _SEARCHED_OUTPUTS)])
    energy = np.square(sample[0], dtype=np.float64).sum(1)
    peaks = np.abs(sample[0]).max(1).astype(np.float64)
    peaks = np.maximum(peaks, max(peaks.max() / 256, SMALLEST_SCALE))
    candidates = []
    for exponent, floor in ((None, 0), *itertools.product(_EXPONENTS, extent.floors)):
        steps, held_out = extent.steps(peaks, exponent, floor)
        weight_steps = grid.peaks(sample * steps.astype(FLOAT32)[:, None]).astype(np.float64) / 127
        weight_error = (weight_steps**2).sum() / 12 * (exposure / steps**2).sum()
        for room in extent.headrooms:
            noise = extent.noise(steps * room, held_out * room)
            candidates.append((noise @ energy + weight_error, steps * room, noise))
    _, steps, noise = min(candidates, key=lambda candidate: candidate[0])
    scale = max(float(np.median(steps)), SMALLEST_SCALE)
    factor = (scale / steps).astype(FLOAT32)
    centre = (np.rint(extent.middle / steps) * steps).astype(FLOAT32)  # whole steps, so that zero stays exact
    return Smoothing(
        centre if centre.any() else None, None if (factor == 1).all() else factor, np.float32(scale), noise
    )


def centre_for_fp8(moments: Moments) -> Smoothing:
    """fp8's error is relative, so only a large mean is worth removing, and room to spare costs nothing."""
    mean, variance = moments.mean[0], moments.variance[0]
    centred = (mean**2).sum() > variance.sum() / 4 > 0
    centre = mean if centred else np.zeros_like(mean)
    peak = max((moments.highs[0, :, 0] - centre).max(), (centre - moments.lows[0, :, 0]).max()) or 1.0
    scale = np.float32(max(2 * peak / FP8_MAX, SMALLEST_SCALE))
    noise = _FP8_RELATIVE_NOISE * (variance + (mean - centre) ** 2)
    return Smoothing(centre.astype(FLOAT32) if centred else None, None, scale, noise)
