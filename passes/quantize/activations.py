"""Chooses how each quantized tensor of a convolutional network is stored."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnx_opt.passes.quantize.algorithms.equalization import Equalized, Group, Reader, equalize, find_groups
from onnx_opt.passes.quantize.algorithms.feature_maps import FeatureMap, Scales
from onnx_opt.passes.quantize.algorithms.influence import Influence
from onnx_opt.passes.quantize.algorithms.ranges import choose_range, squared_error
from onnx_opt.passes.quantize.calibration.channels import Channels
from onnx_opt.passes.quantize.calibration.probes import Probes
from onnx_opt.passes.quantize.calibration.statistics import Statistics
from onnx_opt.passes.quantize.formats.affine import Activation, Affine
from onnx_opt.passes.quantize.layers import Layer
from onnx_opt.passes.quantize.placement import place
from onnx_opt.passes.quantize.settings import Settings
from onnx_opt.passes.quantize.steps import Role, Step
from onnx_opt.rewriter import Tensor
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array

# Scales that the weights absorb must save this share of their group's error.
_LEAST_GAIN = 0.1
# Scales that need a node of their own must save this share of the whole model's.
_LEAST_GAIN_FOR_A_NODE = 0.003


def choose_activations(
    steps: Sequence[Step],
    convs: Sequence[Layer],
    probes: Probes,
    statistics: Statistics,
    influence: Influence,
    settings: Settings,
) -> dict[Tensor, Activation]:
    """For when all `convs` multiply integers. The result also serves any subset of them."""
    return _Chooser(steps, convs, probes, statistics, influence, settings).choose()


class _Chooser:
    def __init__(
        self,
        steps: Sequence[Step],
        convs: Sequence[Layer],
        probes: Probes,
        statistics: Statistics,
        influence: Influence,
        settings: Settings,
    ) -> None:
        self._probes = probes
        self._statistics = statistics
        self._influence = influence
        self._settings = settings
        known = statistics.channels.keys() | statistics.histograms.keys()
        calibrated = {tensor for tensor, key in probes.keys.items() if key in known}
        self._placement = place(steps, convs, calibrated, settings.target)
        self._steps = self._placement.steps
        self._pools = [step for step in steps if step.role is Role.COPY and step.node in self._placement.reads]
        self._writers = {t: step for step in self._steps for t in step.outputs if t in self._placement.written}
        self._channels: dict[Tensor, Channels] = {
            tensor: statistics.channels[probes.keys[tensor]]
            for tensor in self._placement.quantized
            if probes.keys[tensor] in statistics.channels
        }
        # Below some value a gate is shut, so all such values give the same result.
        self._floors = {
            step.inputs[0]: step.gate.closed_below
            for step in self._steps
            if step.gate and len(step.inputs[0].outputs) == len(step.node.inputs) and not step.inputs[0].is_output
        }
        self._maps = {tensor: self._feature_map(tensor) for tensor in self._channels}

    def choose(self) -> dict[Tensor, Activation]:
        scales = self._equalized()
        for step in self._steps:
            if step.role is Role.EXCITE and (step.inputs[0] in scales or step.outputs[0] in scales):
                before, after = (
                    scales[t].chosen if t in scales else np.ones(1, FLOAT32) for t in (step.inputs[0], *step.outputs)
                )
                scales[step.inputs[1]] = Scales(after / before, after / before)
        sources = self._range_sources()
        activations = {
            tensor: self._activation(tensor, scales.get(tensor))
            for tensor in self._placement.quantized
            if tensor not in sources
        }
        for tensor in sources:
            source = tensor
            while source in sources:
                source = sources[source]
            own = scales[tensor].chosen if tensor in scales else None
            activations[tensor] = replace(activations[source], channel_scales=own, loss=0.0)
        return activations

    def _range_sources(self) -> dict[Tensor, Tensor]:
        """A step that only copies values keeps them on one grid: that of a maximum's result, or else the input's."""
        sources: dict[Tensor, Tensor] = {}
        for step in (*self._pools, *self._steps):
            x = step.inputs[0]
            if step.role is not Role.COPY:
                continue
            if step.node.op == "MaxPool" and x.only_user and x not in sources:
                sources[x] = step.outputs[0]
            else:
                sources.update(dict.fromkeys(step.outputs, x))
        return sources

    def _activation(self, tensor: Tensor, scales: Scales | None) -> Activation:
        chosen = scales.chosen if scales else None
        if tensor in self._channels:
            histogram = self._channels[tensor].histogram(chosen, self._floors.get(tensor, -math.inf))
        else:
            histogram = self._statistics.histograms[self._probes.keys[tensor]]
        histogram, symmetric = histogram.scaled_to(1), self._settings.target.is_symmetric(histogram.low)
        if tensor in self._maps and self._settings.ranges == "error":
            ones = np.ones(len(self._channels[tensor].peaks), FLOAT32)
            best = self._maps[tensor].best_range(scales or Scales(ones, ones))
            affine, loss = Affine.covering(best.low, best.high, symmetric=symmetric), best.loss
        else:
            low, high = choose_range(histogram, self._settings.ranges, symmetric=symmetric)
            affine = Affine.covering(low, high, symmetric=symmetric)
            importance = self._influence.channels.get(tensor, 0) * (1 if chosen is None else chosen**2)
            loss = float(np.sum(importance)) * squared_error(histogram, affine)
        values, shares = histogram.points()
        variance = float(shares @ (values - shares @ values) ** 2)
        return Activation(affine, chosen, loss, squared_error(histogram, affine) / variance if variance else 0.0)

    def _equalized(self) -> dict[Tensor, Scales]:
        steps = [step for step in self._steps if all(t in self._channels for t in (*step.inputs, *step.outputs))]
        groups = find_groups(steps, {tensor: len(channels.lows) for tensor, channels in self._channels.items()})
        fixed, readers = self._fixed(), self._readers()
        results = [(group, equalize(group, self._maps, readers)) for group in groups if fixed.isdisjoint(group.slots)]
        total = sum(result.remaining for _, result in results)
        scales: dict[Tensor, Scales] = {}
        for group, result in results:
            if self._is_worth_it(group, result, total):
                scales |= result.scales
        return scales

    def _is_worth_it(self, group: Group, result: Equalized, total: float) -> bool:
        if result.gain <= _LEAST_GAIN * (result.gain + result.remaining):
            return False
        gated = any(step.gate and step.gate.offset is None and step.inputs[0] in group.slots for step in self._steps)
        needs_a_node = gated or not self._placement.written.issuperset(group.slots)
        return not needs_a_node or result.gain > _LEAST_GAIN_FOR_A_NODE * total

    def _fixed(self) -> set[Tensor]:
        """The tensors that cannot be scaled, or whose scales follow from others'."""
        fixed = {*self._placement.reads.values(), *(step.outputs[0] for step in self._pools)}
        uses = Counter(step.layer.weight for step in self._steps if step.layer)
        for step in self._steps:
            tensors = (*step.inputs, *step.outputs)
            if step.layer and uses[step.layer.weight] > 1:
                fixed.add(step.inputs[0])
            if step.role is Role.EXCITE:
                fixed.add(step.inputs[1])
            if step.limits is None:
                fixed.update(step.outputs)
            if not step.layer and not all(tensor in self._channels for tensor in tensors):
                fixed.update(tensors)
        return fixed | {t for t in self._channels if t not in self._influence.channels or t.shape is None}

    def _feature_map(self, tensor: Tensor) -> FeatureMap:
        channels, writer = self._channels[tensor], self._writers.get(tensor)
        importance = _positive(self._influence.channels.get(tensor), len(channels.peaks))
        limits = (writer and writer.limits) or (-math.inf, math.inf)
        symmetric = self._settings.target.is_symmetric(float(channels.lows.min()))
        return FeatureMap(channels, importance, self._floors.get(tensor, -math.inf), limits, symmetric=symmetric)

    def _readers(self) -> dict[Tensor, list[Reader]]:
        readers = defaultdict(list)
        for step in self._steps:
            if layer := step.layer:
                variance = self._statistics.moments[self._probes.moment_keys[layer]].variance
                importance = _positive(self._influence.outputs.get(layer), layer.weight.shape[0])
                readers[step.inputs[0]].append(Reader(layer, variance, importance))
        return readers


def _positive(importance: Array | None, size: int) -> Array:
    """No channel is taken to be without any effect."""
    if importance is None or not importance.any():
        return np.full(size, 1e-30)
    return np.asarray(np.maximum(importance, 1e-6 * importance.mean()))
