"""Decides every number of the layers. Any subset of the plans can then be put into the graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnx_opt.passes.quantize.algorithms.feedback import Feedback
from onnx_opt.passes.quantize.algorithms.influence import Influence
from onnx_opt.passes.quantize.algorithms.ranges import choose_range
from onnx_opt.passes.quantize.algorithms.rounding import measured_outputs, output_power, round_weight
from onnx_opt.passes.quantize.algorithms.smoothing import Extent, Smoothing, centre_for_fp8, smooth_for_int8
from onnx_opt.passes.quantize.algorithms.sweep import Drift
from onnx_opt.passes.quantize.calibration.probes import Probes
from onnx_opt.passes.quantize.calibration.statistics import Moments, Statistics
from onnx_opt.passes.quantize.formats.affine import Activation
from onnx_opt.passes.quantize.formats.grids import Demands, Grid, Int8Grid
from onnx_opt.passes.quantize.formats.rounded import Rounded
from onnx_opt.passes.quantize.layers import Kind, Layer
from onnx_opt.passes.quantize.plans import HIGHEST_SQNR, Choice, Plan, decibels
from onnx_opt.passes.quantize.schemes import Mode
from onnx_opt.passes.quantize.settings import Settings
from onnx_opt.passes.quantize.tables import plan_table
from onnx_opt.passes.quantize.targets import BlockScales
from onnx_opt.passes.quantize.workspace import Workspace
from onnx_opt.rewriter import Tensor
from onnx_opt.rewriter.io.spill import Spill
from onnx_opt.rewriter.ir.dtypes import FLOAT16, FLOAT32, Array, DType

_LARGEST_BIAS = 2.0**30
MEMORY_FOR_CODES = 16 << 20
# Between these, the largest weights of outputs give scales that float16 holds with room to spare.
_FLOAT16_PEAKS = (1e-4, 1e4)
# The weight moves this far toward making up for earlier layers' errors. All the way would fit their noise too.
_DRIFT_SHARE = 0.5


@dataclass(frozen=True)
class _Inputs:
    """What is known of the input of a group of layers."""

    moments: Moments | None = None
    corrected: bool = False
    """The biases take up the mean error."""
    feedback: Feedback | None = None
    smoothing: Smoothing | None = None
    factor: Array | None = None
    """[groups, inputs]: what each input is multiplied by before it is quantized."""


@dataclass(frozen=True)
class Planner:
    probes: Probes
    statistics: Statistics
    influence: Influence
    activations: Mapping[Tensor, Activation]
    settings: Settings
    workspace: Workspace

    def plan(self, choices: Mapping[Layer, Choice], advance: Callable[[], None]) -> dict[Layer, Plan]:
        """From the statistics, for all but tables. `advance` is called once for each layer."""
        plans: dict[Layer, Plan] = {}
        spill = Spill(MEMORY_FOR_CODES)
        groups = self.groups({layer: choice for layer, choice in choices.items() if layer.kind is not Kind.TABLE})
        for group in groups:  # one at a time: the BLAS has threads of its own, and others would fight with those
            planned = self.plan_group({layer: choices[layer] for layer in group}, self._merged_moments(group))
            plans |= spilled(planned, spill)
            for _ in planned:
                advance()
        return plans

    def plan_tables(self, tables: Sequence[Layer], others: Mapping[Layer, Plan]) -> dict[Layer, Plan]:
        # One copy of a tied weight is enough if it makes the table no worse than a typical layer.
        typical = float(np.median([plan.sqnr_db for plan in others.values()] or [HIGHEST_SQNR]))
        heads = {(each.weight, not each.transposed): plan for each, plan in others.items() if _is_plain_product(each)}
        plans: dict[Hashable, Plan] = {}
        for table in tables:
            if table.weight_key not in plans:
                head = heads.get((table.weight, table.transposed))
                plans[table.weight_key] = plan_table(table, head, typical, self.influence.gain.get(table, 1.0))
        return {table: plans[table.weight_key] for table in tables}

    def groups(self, choices: Mapping[Layer, Choice]) -> list[list[Layer]]:
        """Layers that share an input or a weight are planned together, so that each is quantized once."""
        links: dict[Layer, list[Hashable]] = {}
        members: dict[Hashable, list[Layer]] = defaultdict(list)
        for layer, choice in choices.items():
            shared = [layer.weight_key, *filter(None, [self.probes.moment_keys.get(layer)])]
            links[layer] = [(each, choice.precision.mode) for each in shared]
            for link in links[layer]:
                members[link].append(layer)
        groups = []
        for first in choices:
            group, pending = [], [first]
            while pending:
                if (layer := pending.pop()) in links:
                    group.append(layer)
                    pending += [other for link in links.pop(layer) for other in members.pop(link, ())]
            if group:
                groups.append(sorted(group, key=lambda layer: layer.index))
        return groups

    def plan_group(
        self, choices: Mapping[Layer, Choice], moments: Moments | None, drifts: Mapping[Layer, Drift] | None = None
    ) -> dict[Layer, Plan]:
        sharing: dict[Hashable, list[Layer]] = defaultdict(list)
        for layer in choices:
            sharing[layer.weight_key].append(layer)
        inputs = self._inputs(choices, [layers[0] for layers in sharing.values()], moments) if moments else _Inputs()
        plans: dict[Layer, Plan] = {}
        for layers in sharing.values():
            drift = drifts.get(layers[0]) if drifts and not layers[1:] else None
            plans |= self._plan_weight(layers, choices[layers[0]], inputs, drift)
        return plans

    def _merged_moments(self, group: Sequence[Layer]) -> Moments | None:
        keys = dict.fromkeys(self.probes.moment_keys.get(layer) for layer in group)
        parts = [self.statistics.moments[key] for key in keys if key in self.statistics.moments]
        if not parts or not self.settings.scheme.learns_from_data:
            return None
        merged = parts[0].copy() if parts[1:] else parts[0]
        for part in parts[1:]:
            merged.add(part, self.workspace)
        merged.settle(self.workspace)
        return merged

    def _inputs(self, choices: Mapping[Layer, Choice], distinct: Sequence[Layer], moments: Moments) -> _Inputs:
        first = distinct[0]
        precision = choices[first].precision
        if precision.mode is not Mode.STATIC:
            # A correction is worth a new Add only where the layer needs one anyway.
            corrected = all(layer.bias or layer.kind is Kind.CONV for layer in choices)
            return _Inputs(moments, corrected, Feedback.of(moments, centred=corrected, on=self.workspace))
        if first.kind is Kind.CONV:
            scales = self.activations[first.x].channel_scales
            taps = first.weight.size // (first.weight.shape[0] * first.weight.shape[1])
            factor = None if scales is None else np.tile(1 / scales.reshape(first.groups, -1), taps)
            feedback = Feedback.of(moments, centred=True, steps=factor, on=self.workspace)
            return _Inputs(moments, True, feedback, factor=factor)
        if not issubclass(precision.grid, Int8Grid):
            smoothing = centre_for_fp8(moments)
            return _Inputs(moments, True, Feedback.of(moments, centred=True, on=self.workspace), smoothing)
        extent = Extent(moments, self._limits(distinct))
        # The order must be fixed before the factors are known, so it assumes a typical exponent.
        feedback = Feedback.of(moments, centred=True, steps=extent.half**-0.75, on=self.workspace)
        exposure = (feedback.residual if feedback else moments.variance)[0]
        weight = np.concatenate([layer.matrices() for layer in distinct], 2) if distinct[1:] else first.matrices()
        smoothing = smooth_for_int8(weight, extent, exposure, precision.grid)
        return _Inputs(moments, True, feedback, smoothing, None if smoothing.factor is None else smoothing.factor[None])

    def _limits(self, layers: Sequence[Layer]) -> tuple[float, float] | None:
        if self.settings.ranges == "error":
            return None
        histograms = filter(None, (self.statistics.histogram(self.probes.keys[layer.x]) for layer in layers))
        ranges = [choose_range(histogram, self.settings.ranges, symmetric=False) for histogram in histograms]
        return min(low for low, _ in ranges), max(high for _, high in ranges)

    def _plan_weight(
        self, layers: Sequence[Layer], choice: Choice, inputs: _Inputs, drift: Drift | None
    ) -> dict[Layer, Plan]:
        """Plans for layers that have one weight."""
        weight, smoothing = layers[0].matrices(), inputs.smoothing
        mean = inputs.moments.mean if inputs.moments and inputs.corrected else None
        offset = np.zeros((), FLOAT32)
        if drift and inputs.feedback:
            change = _DRIFT_SHARE * inputs.feedback.solve(drift.products(mean))
            weight = weight + change
            if mean is not None:
                offset = (_DRIFT_SHARE * drift.mean - mean[0] @ change[0]).astype(FLOAT32)
        if smoothing and smoothing.centre is not None:
            mean = mean - smoothing.centre
            offset = smoothing.centre @ weight[0]
        if mean is not None and inputs.factor is not None:
            mean = mean * inputs.factor
        biases = [offset if (bias := layer.bias_values()) is None else bias + offset for layer in layers]
        demands = Demands(scale_type=self._scale_type(layers[0], weight) if choice.precision.grid.block else FLOAT32)
        if choice.precision.mode is Mode.STATIC and issubclass(choice.precision.grid, Int8Grid):
            demands = Demands(least_scale=self._least_scale(layers, biases, weight, smoothing))
        common = {"feedback": inputs.feedback, "mean": mean, "factor": inputs.factor, "on": self.workspace}
        parts = [(weight[..., columns], grid) for columns, grid in _pieces(choice, weight.shape[2])]
        pieces = tuple(round_weight(part, grid, demands, **common) for part, grid in parts)  # type: ignore[arg-type]

        powers = [self._powers(part, rounded, inputs) for (part, _), rounded in zip(parts, pieces, strict=True)]
        signal, weight_noise, input_noise = np.concatenate(powers, 1)
        noise = weight_noise.sum() + input_noise.sum()
        mean_error = np.concatenate([rounded.mean_error for rounded in pieces])
        plans = {}
        for layer, bias in zip(layers, biases, strict=True):
            total = bias + mean_error
            importance = self._importance(layer, signal)
            reads_integers = layer.kind is Kind.CONV and choice.precision.mode is Mode.STATIC
            from_input = self.activations[layer.x].relative_noise if reads_integers else 0
            plans[layer] = Plan(
                precision=choice.precision,
                pieces=pieces,
                sqnr_db=decibels(signal.sum(), noise + from_input * signal.sum()),
                weight_loss=float(importance @ weight_noise),
                input_loss=float(importance @ input_noise),
                bias=total if layer.bias or total.any() else None,
                smoothing=smoothing,
            )
        return plans

    def _powers(self, weight: Array, rounded: Rounded, inputs: _Inputs) -> Array:
        """For each output: its variance, the weight's error and the input's. Most are copied from a neighbour."""
        columns = measured_outputs(weight)
        sample = np.ascontiguousarray(weight[..., columns])
        error = sample - rounded.sample(columns) * (1 if inputs.factor is None else inputs.factor[..., None])
        signal, noise = (output_power(each, inputs.moments, self.workspace) for each in (sample, error))
        from_input = inputs.smoothing.noise @ np.square(sample) if inputs.smoothing else np.zeros_like(noise)
        powers = np.stack([signal, noise, from_input]).repeat(columns.step, 2)
        return powers[..., : weight.shape[2]].reshape(3, -1)

    def _importance(self, layer: Layer, signal: Array) -> Array:
        """Where no gradient tells more, a layer's relative error is taken to be the model's."""
        if layer in self.influence.outputs:
            return self.influence.outputs[layer]
        return np.full_like(signal, self.influence.gain.get(layer, 1.0) / max(float(signal.sum()), 1e-30))

    def _scale_type(self, layer: Layer, weight: Array) -> DType:
        if layer.dtype != FLOAT32 or self.settings.target.block_scales is BlockScales.FLOAT32:
            return layer.dtype
        peaks = Int8Grid.peaks(weight)
        fits = (peaks == 0) | ((peaks > _FLOAT16_PEAKS[0]) & (peaks < _FLOAT16_PEAKS[1]))
        return FLOAT16 if fits.all() else FLOAT32

    def _least_scale(
        self, layers: Sequence[Layer], biases: Sequence[Array], weight: Array, smoothing: Smoothing | None
    ) -> Array:
        """The bias must fit the int32 sum, even where the weights are almost zero."""
        least = np.zeros((len(weight), weight.shape[2]))
        for layer, bias in zip(layers, biases, strict=True):
            input_scale = smoothing.scale if smoothing else self.activations[layer.x].affine.scale
            needed = np.abs(bias).astype(np.float64) / (float(input_scale) * _LARGEST_BIAS)
            least = np.maximum(least, needed.reshape(len(weight), -1) if needed.ndim else needed)
        return least


def spilled(plans: Mapping[Layer, Plan], spill: Spill) -> dict[Layer, Plan]:
    """The same plans, with large codes in a file."""
    pieces = dict.fromkeys(rounded for plan in plans.values() for rounded in plan.pieces)
    held = {rounded: replace(rounded, codes=spill.hold(rounded.codes)) for rounded in pieces}
    return {layer: replace(plan, pieces=tuple(held[each] for each in plan.pieces)) for layer, plan in plans.items()}


def _is_plain_product(layer: Layer) -> bool:
    return layer.kind is Kind.PRODUCT and layer.node.attrs.get("alpha", 1.0) == 1


def _pieces(choice: Choice, outputs: int) -> Iterator[tuple[slice, type[Grid]]]:
    start = 0
    for wide in choice.wide_outputs:
        if start < wide.start:
            yield slice(start, wide.start), choice.precision.grid
        yield slice(wide.start, wide.stop), Int8Grid
        start = wide.stop
    if start < outputs:
        yield slice(start, outputs), choice.precision.grid
