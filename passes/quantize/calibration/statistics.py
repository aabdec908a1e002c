"""Summaries of activations. Each has a fixed size however much data it covers, and two of them can be merged."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from onnx_opt.passes.quantize.calibration.channels import Channels
from onnx_opt.passes.quantize.calibration.histograms import Histogram
from onnx_opt.passes.quantize.workspace import HOST, Workspace, file_backed
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array

# Rows wait until there are enough of them for an efficient matrix product.
_WAITING_ROWS = 512
_WIDEST_COVARIANCE = 32768
_KEPT_ROWS = 256
_FEWEST_INPUTS_FOR_KEPT_ROWS = 64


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
    first_rows: Array | None = None
    """Some of the rows themselves, on which the damping of the covariance is chosen."""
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
        if rows.shape[2] >= _FEWEST_INPUTS_FOR_KEPT_ROWS:
            moments.first_rows = sample[:, :_KEPT_ROWS].copy()
        if rows.shape[2] <= _WIDEST_COVARIANCE:
            moments.waiting = [deviations]
        return moments

    @property
    def variance(self) -> Array:
        return np.asarray(self.squares / self.count)

    def copy(self) -> Moments:
        return replace(self, scatter=None if self.scatter is None else file_backed(self.scatter))

    def add(self, other: Moments, on: Workspace = HOST, waiting_rows: int = _WAITING_ROWS) -> None:
        """Chan's update: merging adds one more row, for the distance between the two means."""
        total, step = self.count + other.count, other.mean - self.mean
        between = step * math.sqrt(self.count * other.count / total)
        self.mean = self.mean + step * (other.count / total)
        self.count = total
        self.squares = self.squares + other.squares + between**2
        self.lows = np.sort(np.concatenate([self.lows, other.lows], -1))[..., :2]
        self.highs = -np.sort(-np.concatenate([self.highs, other.highs], -1))[..., :2]
        if self.first_rows is not None and other.first_rows is not None and self.first_rows.shape[1] < _KEPT_ROWS:
            missing = _KEPT_ROWS - self.first_rows.shape[1]
            self.first_rows = np.concatenate([self.first_rows, other.first_rows[:, :missing]], 1)
        if not (self._has_covariance and other._has_covariance):
            self.scatter = None
            self.waiting = []
            return
        if other.scatter is not None:
            self._accumulate(other.scatter)
        self.waiting = [*self.waiting, *other.waiting, between.astype(FLOAT32)[:, None]]
        if sum(each.shape[1] for each in self.waiting) >= min(waiting_rows, self.mean.shape[1]):
            self.settle(on)

    def settle(self, on: Workspace = HOST) -> None:
        """Move the waiting rows into `scatter`."""
        if self.waiting:
            self._accumulate(on.gram(np.concatenate(self.waiting, 1)))
            self.waiting = []

    @property
    def _has_covariance(self) -> bool:
        return self.scatter is not None or bool(self.waiting)

    def _accumulate(self, scatter: Array) -> None:
        if self.scatter is None:
            self.scatter = file_backed(scatter)
        else:
            self.scatter += scatter


@dataclass
class Statistics:
    """Summaries by the keys that `Probes` gives."""

    histograms: dict[str, Histogram] = field(default_factory=dict)
    channels: dict[str, Channels] = field(default_factory=dict)
    """For feature maps. Files of version 1 have histograms of them instead."""
    moments: dict[str, Moments] = field(default_factory=dict)

    def histogram(self, key: str) -> Histogram | None:
        return self.channels[key].histogram() if key in self.channels else self.histograms.get(key)

    def add(self, other: Statistics, on: Workspace = HOST) -> None:
        """`other` does not change, now or later."""
        for key, histogram in other.histograms.items():
            self.histograms[key] = self.histograms[key].merged(histogram) if key in self.histograms else histogram
        for key, channels in other.channels.items():
            self.channels[key] = self.channels[key].merged(channels) if key in self.channels else channels
        for key in self.channels.keys() & self.histograms.keys():  # a file of version 1 was merged with a later one
            channels = self.channels.pop(key)
            self.histograms[key] = self.histograms[key].merged(channels.histogram().scaled_to(channels.counts.sum()))
        for key, moments in other.moments.items():
            if key in self.moments:
                self.moments[key].add(moments, on)
            else:
                self.moments[key] = moments.copy()

    def settle(self, on: Workspace = HOST) -> None:
        for moments in self.moments.values():
            moments.settle(on)
