"""Chooses the range of a feature map by the error that it would cause on images that calibration has not seen.

Many channels fire strongly for only a few kinds of image, so the largest value seen is soon exceeded. That is measured
by leaving out each channel's strongest image: the range is made from the others, and must hold that one.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnx_opt.passes.quantize.calibration.channels import Channels
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array

_TAIL_BINS = 12
_HEADROOMS = np.geomspace(1 / 8, 4, 21).astype(FLOAT32)
# Clipping takes from an image's strongest features, all in one direction, so it harms far more than rounding as large.
_CLIPPING_WEIGHT = 8.0
# A few feeds give only a rough importance, so each channel gets this much of the mean in its place.
_SHARED_IMPORTANCE = 0.5


@dataclass(frozen=True)
class Scales:
    """What each channel is divided by, and what that would be if its strongest image had not been seen."""

    chosen: Array
    held_out: Array

    def of(self, channels: Array) -> Scales:
        return Scales(self.chosen[channels], self.held_out[channels])


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    loss: float
    """The estimated error in the model's output."""


class FeatureMap:
    def __init__(
        self, channels: Channels, importance: Array, floor: float, limits: tuple[float, float], *, symmetric: bool
    ) -> None:
        """
        importance: the output error that noise of unit variance in each channel causes.
        floor: all values below it have the same effect.
        limits: what the scaled values are clipped to anyway.
        """
        reach = np.array([[np.inf], [-floor]], FLOAT32)
        self.symmetric = symmetric
        self.peaks = np.minimum(np.where(channels.peaks < 0, channels.peaks[..., :1], channels.peaks), reach)
        """[channels, sign, with and without the strongest image]"""
        magnitudes, self._shares = channels.tails(_TAIL_BINS)
        self._tails = np.minimum(magnitudes, reach)
        self._limits = np.array([[limits[1]], [-limits[0]]])
        self._importance = importance
        self._nonzero = channels.shares_of_nonzero()
        # Importance goes down with a channel's size, as normalization makes it, so it is shared in those units.
        sizes = np.maximum(self.peaks[..., 0].max(1), np.median(self.peaks[..., 0].max(1))).astype(np.float64) ** 2
        shared = np.mean(importance * sizes) / np.maximum(sizes, 1e-30)
        self._clipping = _CLIPPING_WEIGHT * ((1 - _SHARED_IMPORTANCE) * importance + _SHARED_IMPORTANCE * shared)

    def best_range(self, scales: Scales) -> Range:
        """Of the values divided by the scales."""
        held_out = scales.held_out.astype(FLOAT32)
        seen, whole = ((self.peaks[..., at] / held_out[:, None]).max(0) for at in (1, 0))
        ends = np.maximum(seen, whole / _HEADROOMS[-1])[:, None] * _HEADROOMS
        ends = np.minimum(ends.max(0, keepdims=True).repeat(2, 0) if self.symmetric else ends, self._limits)
        above, below = (self._clipped(sign, ends[sign], held_out) for sign in (0, 1))
        rounding = float((self._importance * self._nonzero) @ scales.chosen.astype(np.float64) ** 2) / (12 * 255**2)
        if self.symmetric:
            losses = np.diag(rounding * (2 * ends.max(0)) ** 2 + above + below)
            high = low = int(np.diag(losses).argmin())
        else:
            losses = rounding * (ends[0][:, None] + ends[1]) ** 2 + above[:, None] + below
            high, low = map(int, np.unravel_index(losses.argmin(), losses.shape))
        return Range(-float(ends[1, low]), float(ends[0, high]), float(losses[high, low]))

    def _clipped(self, sign: int, ends: Array, scales: Array) -> Array:
        if not self.peaks[:, sign].any():
            return np.zeros(len(ends))
        excess = np.maximum(self._tails[:, sign] - (ends.astype(FLOAT32)[:, None] * scales)[..., None], 0)
        return np.asarray(np.einsum("ecb,ecb,cb->ec", excess, excess, self._shares[:, sign]) @ self._clipping)
