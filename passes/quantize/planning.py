"""Decides every number of a quantized model, once. Any subset of the plans can then be put into the graph."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from onnx_opt.passes.quantize.algorithms.ranges import choose_range, relative_noise
from onnx_opt.passes.quantize.algorithms.rounding import Feedback, Rounded, measured_outputs, output_power, round_weight
from onnx_opt.passes.quantize.algorithms.smoothing import Extent, Smoothing, centre_for_fp8, smooth_for_int8
from onnx_opt.passes.quantize.calibration.probes import Probes
from onnx_opt.passes.quantize.calibration.statistics import Moments, Statistics
from onnx_opt.passes.quantize.formats.affine import Affine
from onnx_opt.passes.quantize.formats.grids import Fp8Grid, Grid, Int4Grid, Int8Grid
from onnx_opt.passes.quantize.layers import Kind, Layer
from onnx_opt.passes.quantize.schemes import INT8_WEIGHTS, Mode, Precision
from onnx_opt.passes.quantize.settings import Settings
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array

_THREADS = 4  # each holds a few copies of a covariance matrix
_LARGEST_BIAS = 2.0**30
_SAMPLED_ROWS = 4096
HIGHEST_SQNR = 200.0


@dataclass(frozen=True, eq=False)
class Plan:
    mode: Mode
    weight: Rounded
    sqnr_db: float
    """An estimate for the layer's own output."""
    bias: Array | None = None
    """The layer's bias, corrected for the rounding and the centring."""
    smoothing: Smoothing | None = None
    factor: Array | None = None
    """For a table: what each column of the dequantized rows is multiplied by."""


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return HIGHEST_SQNR
    ratio = signal / noise
    return min(10 * math.log10(ratio), HIGHEST_SQNR) if ratio > 1e-20 else -HIGHEST_SQNR


class Planner:
    """Plans by layer index, and ranges by histogram key. `layers` is all of the model's."""

    def __init__(self, layers: Sequence[Layer], statistics: Statistics, settings: Settings) -> None:
        self.settings, self._statistics, self._probes = settings, statistics, Probes(layers)
        self._affines: dict[str, Affine] = {}

    def plan(self, layers: Sequence[Layer], advance: Callable[[], None]) -> dict[int, Plan]:
        """`advance` is called once for each layer."""
        plans: dict[int, Plan] = {}
        groups = self._groups([layer for layer in layers if layer.kind is not Kind.TABLE])
        with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
            for planned in pool.map(self._plan_group, groups):
                plans |= planned
                for _ in planned:
                    advance()
        typical = float(np.median([plan.sqnr_db for plan in plans.values()] or [HIGHEST_SQNR]))
        products = {layer.weight: layer for layer in layers if layer.kind is Kind.PRODUCT and layer.transposed}
        for tables in self._groups([layer for layer in layers if layer.kind is Kind.TABLE]):
            table, tied = tables[0], products.get(tables[0].weight)
            shared = _shared_table(table, plans[tied.index]) if tied else None
            # One copy is enough if it makes the table no worse than a typical layer.
            plan = shared if shared and shared.sqnr_db >= typical else _own_table(table)
            for layer in tables:
                plans[layer.index] = plan
                advance()
        return plans

    def affine(self, key: str) -> Affine | None:
        """The scale and zero point of a tensor that has just one; None if calibration never reached it."""
        if key not in self._affines and (histogram := self._statistics.histograms.get(key)):
            symmetric = self.settings.target.is_symmetric(histogram.low)
            low, high = choose_range(histogram, self.settings.ranges, symmetric=symmetric)
            self._affines[key] = Affine.covering(low, high, symmetric=symmetric)
        return self._affines.get(key)

    def _moment_key(self, layer: Layer) -> str | None:
        key = self._probes.moment_keys.get(layer)
        return key if key in self._statistics.moments and self.settings.scheme.learns_from_data else None

    def _precision(self, layer: Layer) -> Precision:
        wanted = self.settings.precision(layer)
        return INT8_WEIGHTS if wanted.mode is Mode.STATIC and not self._moment_key(layer) else wanted

    def _mode(self, layer: Layer) -> Mode:
        return self._precision(layer).mode

    def _groups(self, layers: Sequence[Layer]) -> list[list[Layer]]:
        """Layers that share an input or a weight are planned together, so that each is quantized once."""
        links: dict[Layer, list[Hashable]] = {}
        members: dict[Hashable, list[Layer]] = defaultdict(list)
        for layer in layers:
            links[layer] = [(layer.weight_key, self._mode(layer)), *filter(None, [self._moment_key(layer)])]
            for link in links[layer]:
                members[link].append(layer)
        groups = []
        for first in layers:
            group, pending = [], [first]
            while pending:
                if (layer := pending.pop()) in links:
                    group.append(layer)
                    pending += [other for link in links.pop(layer) for other in members.pop(link, ())]
            if group:
                groups.append(sorted(group, key=lambda layer: layer.index))
        return groups

    def _merged_moments(self, group: Sequence[Layer]) -> Moments | None:
        keys = [key for key in dict.fromkeys(map(self._moment_key, group)) if key]
        if not keys:
            return None
        merged = replace(self._statistics.moments[keys[0]])
        for key in keys[1:]:
            merged.add(self._statistics.moments[key])
        merged.settle()
        return merged

    def _plan_group(self, group: Sequence[Layer]) -> dict[int, Plan]:
        moments, mode = self._merged_moments(group), self._mode(group[0])
        sharing: dict[Hashable, list[Layer]] = defaultdict(list)
        for layer in group:
            sharing[layer.weight_key].append(layer)
        # A correction is worth a new Add only where the layer needs one anyway.
        corrected = mode is Mode.STATIC or all(layer.bias or layer.kind is Kind.CONV for layer in group)
        smoothing = feedback = None
        if moments and mode is Mode.STATIC and group[0].kind is Kind.PRODUCT:
            smoothing, feedback = self._smooth([layers[0] for layers in sharing.values()], moments)
        elif moments:
            feedback = Feedback.of(moments, moments.variance + (0 if corrected else moments.mean**2), centred=corrected)
        plans: dict[int, Plan] = {}
        for layers in sharing.values():
            plans |= self._plan_weight(layers, moments, feedback, smoothing, corrected)
        return plans

    def _smooth(self, layers: Sequence[Layer], moments: Moments) -> tuple[Smoothing, Feedback | None]:
        if self._precision(layers[0]).grid is Fp8Grid:
            return centre_for_fp8(moments), Feedback.of(moments, moments.variance, centred=True)
        limits = None
        if self.settings.ranges != "error":
            histograms = [self._statistics.histograms[self._probes.histogram_keys[layer.x]] for layer in layers]
            lows, highs = zip(
                *(choose_range(h, self.settings.ranges, symmetric=False) for h in histograms), strict=True
            )
            limits = min(lows), max(highs)
        extent = Extent(moments, limits)
        # The order must be fixed before the factors are known, so it assumes a typical exponent.
        feedback = Feedback.of(moments, moments.variance / extent.half**1.5, centred=True)
        exposure = (feedback.residual if feedback else moments.variance)[0]
        weight = np.concatenate([layer.matrices() for layer in layers], 2) if layers[1:] else layers[0].matrices()
        smoothing = smooth_for_int8(weight, extent, exposure, self.settings.target.product_grid)
        if feedback and smoothing.factor is not None:
            feedback.rescale(smoothing.factor)
        return smoothing, feedback

    def _plan_weight(
        self,
        layers: Sequence[Layer],
        moments: Moments | None,
        feedback: Feedback | None,
        smoothing: Smoothing | None,
        corrected: bool,
    ) -> dict[int, Plan]:
        """Plans for layers that have one weight."""
        weight, mode = layers[0].matrices(), self._mode(layers[0])
        mean = moments.mean if moments and corrected else None
        factor, offset = smoothing.factor if smoothing else None, np.zeros((), FLOAT32)
        if smoothing and smoothing.centre is not None:
            mean, offset = mean - smoothing.centre, smoothing.centre @ weight[0]
        if mean is not None and factor is not None:
            mean = mean * factor
        biases = [offset if (bias := layer.bias_values()) is None else bias + offset for layer in layers]
        fit = self._grid_fitter(layers, weight, biases, feedback, smoothing)
        rounded = round_weight(weight, fit, feedback=feedback, mean=mean, factor=factor)

        columns = measured_outputs(weight)
        sample = np.ascontiguousarray(weight[..., columns])
        signal = output_power(sample, moments)
        noise = output_power(sample - rounded.sample(columns) * (1 if factor is None else factor[:, None]), moments)
        if smoothing:
            noise += float(smoothing.noise @ np.square(sample[0]).sum(1))
        plans = {}
        for layer, bias in zip(layers, biases, strict=True):
            sqnr_db = decibels(signal, noise + signal * self._input_noise(layer))
            total = bias + rounded.mean_error
            plans[layer.index] = Plan(mode, rounded, sqnr_db, total if layer.bias or total.any() else None, smoothing)
        return plans

    def _input_affine(self, layer: Layer) -> Affine | None:
        static = layer.kind is Kind.CONV and self._mode(layer) is Mode.STATIC
        return self.affine(self._probes.histogram_keys[layer.x]) if static else None

    def _input_noise(self, layer: Layer) -> float:
        if not (affine := self._input_affine(layer)):
            return 0.0
        return relative_noise(self._statistics.histograms[self._probes.histogram_keys[layer.x]], affine)

    def _grid_fitter(
        self,
        layers: Sequence[Layer],
        weight: Array,
        biases: Sequence[Array],
        feedback: Feedback | None,
        smoothing: Smoothing | None,
    ) -> Callable[[Array, slice], Grid]:
        first, mode = layers[0], self._mode(layers[0])
        kind = self._precision(first).grid
        if kind is Fp8Grid:
            grid = Fp8Grid.fit(float(max(weight.max(), -weight.min())))
            return lambda part, columns: grid
        if kind is Int4Grid:
            importance = feedback.residual / feedback.residual.max() if feedback else np.ones(weight.shape[:2])
            return lambda part, columns: Int4Grid.fit(part, importance, first.weight.dtype)
        least = np.zeros((len(weight), weight.shape[2]))
        if mode is Mode.STATIC:  # the bias must fit the int32 sum, even where the weights are almost zero
            for layer, bias in zip(layers, biases, strict=True):
                source = smoothing or self._input_affine(layer)
                assert source is not None
                needed = np.abs(bias).astype(np.float64) / (float(source.scale) * _LARGEST_BIAS)
                least = np.maximum(least, needed.reshape(len(weight), -1) if needed.ndim else needed)
        assert issubclass(kind, Int8Grid)
        return lambda part, columns: kind.fit(part, least[:, columns])


def _own_table(table: Layer) -> Plan:
    """Each row has its own scale, and the columns are evened out first."""
    weight = table.matrices()
    sample = weight[0, :, :: -(-weight.shape[2] // _SAMPLED_ROWS)]
    shares = np.abs(sample) / np.maximum(np.abs(sample).max(0), 1e-30)
    spread = np.sqrt(np.square(shares).mean(1))
    factor = np.maximum(spread / max(spread.max(), 1e-30), 1 / 16).astype(FLOAT32)
    plans = []
    for candidate in (None, np.sqrt(factor), factor):
        rounded = round_weight(sample[None], lambda part, columns: Int8Grid.fit(part), factor=candidate)
        plans.append(_table_plan(sample[None], rounded, candidate))
    best = max(plans, key=lambda plan: plan.sqnr_db - 0.5 * (plan.factor is not None))  # a factor costs a node
    return replace(best, weight=round_weight(weight, lambda part, columns: Int8Grid.fit(part), factor=best.factor))


def _shared_table(table: Layer, product: Plan) -> Plan | None:
    if product.weight.format != "int8":
        return None
    return _table_plan(table.matrices(), product.weight, product.smoothing.factor if product.smoothing else None)


def _table_plan(weight: Array, rounded: Rounded, factor: Array | None) -> Plan:
    rows = slice(None, None, -(-weight.shape[2] // _SAMPLED_ROWS))
    error = weight[..., rows] - rounded.sample(rows) * (1 if factor is None else factor[:, None])
    sqnr_db = decibels(output_power(weight[..., rows], None), output_power(error, None))
    return Plan(Mode.WEIGHT_ONLY, rounded, sqnr_db, factor=factor)
