"""Fits the channels of a product's input to one scale.

Each channel is centred and multiplied by a factor, and the weight and bias undo both. The factors move range from
the input to the weight, as in SmoothQuant (Xiao et al., 2022); how much is chosen by the output error.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnx_opt.passes.quantize.calibration.statistics import Moments
from onnx_opt.passes.quantize.formats.affine import SMALLEST_SCALE
from onnx_opt.passes.quantize.formats.grids import FP8_MAX, Int8Grid
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array

_EXPONENTS = (0.35, 0.5, 0.65, 0.8, 0.9, 1.0)
_HEADROOMS = (1.0, 1.1, 1.25, 1.5, 2.0)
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
        typical = float(np.median(half[half > 0])) if half.any() else max(float(np.abs(self.middle).max()), 1.0)
        self.half = np.maximum(half, np.maximum(typical / 8, np.abs(self.middle) / 4096))
        # The gap between the two most extreme half feeds tells how far one more would have exceeded the range.
        gaps = np.minimum(np.stack([lows[:, 1] - lows[:, 0], highs[:, 0] - highs[:, 1]]), self.half)
        self._tails = np.maximum((gaps + gaps.mean(1, keepdims=True)) / 2, 1e-6 * self.half)
        self._count = moments.count
        self.headrooms = _HEADROOMS if limits is None else _HEADROOMS[:1]

    def noise(self, steps: Array) -> Array:
        """Each channel's error from rounding to these steps, and from clipping an exponential tail."""
        slack = np.maximum(127 * steps - self.half, 0)
        return np.asarray(steps**2 / 12 + (2 * self._tails**2 * np.exp(-slack / self._tails)).sum(0) / self._count)


def smooth_for_int8(weight: Array, extent: Extent, exposure: Array, grid: type[Int8Grid]) -> Smoothing:
    """`weight` is [1, inputs, outputs]; `exposure` is how much each input's rounded weights add to the error."""
    sample = np.ascontiguousarray(weight[..., :: -(-weight.shape[2] // _SEARCHED_OUTPUTS)])
    energy = np.square(sample[0], dtype=np.float64).sum(1)
    peaks = np.abs(sample[0]).max(1).astype(np.float64)
    peaks = np.maximum(peaks, max(peaks.max() / 256, SMALLEST_SCALE))
    candidates = []
    for shape in (np.ones_like(peaks), *(extent.half**a / peaks ** (1 - a) for a in _EXPONENTS)):
        steps = shape * (extent.half / shape).max() / 127
        weight_steps = grid.peaks(sample * steps.astype(FLOAT32)[:, None]).astype(np.float64) / 127
        weight_error = (weight_steps**2).sum() / 12 * (exposure / steps**2).sum()
        candidates += [(extent.noise(steps * room) @ energy + weight_error, steps * room) for room in extent.headrooms]
    steps = candidates[int(np.argmin([error for error, _ in candidates]))][1]
    scale = max(float(np.median(steps)), SMALLEST_SCALE)
    factor = (scale / steps).astype(FLOAT32)
    centre = (np.rint(extent.middle / steps) * steps).astype(FLOAT32)  # whole steps, so that zero stays exact
    return Smoothing(
        centre if centre.any() else None,
        None if (factor == 1).all() else factor,
        np.float32(scale),
        extent.noise(steps),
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
