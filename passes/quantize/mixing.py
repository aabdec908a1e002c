"""Finds the few layers that cause much of the error for little of the cost, so that they can stay wider."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnx_opt.passes.quantize.algorithms.influence import Influence
from onnx_opt.passes.quantize.algorithms.rounding import round_weight
from onnx_opt.passes.quantize.formats.affine import Activation
from onnx_opt.passes.quantize.formats.grids import Grid, Int8Grid
from onnx_opt.passes.quantize.layers import Kind, Layer
from onnx_opt.passes.quantize.placement import Placement, place
from onnx_opt.passes.quantize.plans import Choice, Plan
from onnx_opt.passes.quantize.schemes import INT8_WEIGHTS, Mode
from onnx_opt.passes.quantize.steps import Step
from onnx_opt.passes.quantize.targets import Target
from onnx_opt.rewriter import Constant, Tensor
from onnx_opt.rewriter.ops import definition

# From 35 dB on, only what is nearly free is worth having.
SMALL_LOSS = 10**-3.5
# A layer is widened if its share of the error is this many times its share of the cost.
_LEAST_RETURN = 2.0
_LEAST_RETURN_WHEN_GOOD = 8.0
_LEAST_SHARE_OF_LOSS = 0.02
_MOST_WIDE_MULTIPLICATIONS = 0.14
_MOST_WIDE_WEIGHTS = 0.08
# A layer with up to this share of the weights stays float when it is widened, since its size hardly counts.
_SMALL_WEIGHT = 0.001
# In a model with less work than this, a runtime's overheads decide the time, and the costs say nothing.
_LEAST_TIMED_WORK = 1e7
_TRIED_LAYERS = 12
_SAMPLED_OUTPUTS = 64


def mix_bits(choices: Mapping[Layer, Choice], influence: Influence) -> dict[Layer, Choice]:
    """Give eight bits to the four-bit weights that remove the most error for their bytes, up to a share of them all."""
    narrow = [layer for layer, choice in choices.items() if choice.precision.grid.block]
    uses = Counter(layer.weight for layer in choices)
    parts = [
        (layer, outputs, _saved_by_eight_bits(layer, outputs, choices[layer].precision.grid, influence))
        for layer in narrow
        if layer in influence.exposure and uses[layer.weight] == 1
        for outputs in _output_runs(layer)
    ]
    total_size, total_loss = sum(layer.weight.size for layer in narrow), sum(loss for _, _, loss in parts)
    budget = _MOST_WIDE_WEIGHTS * total_size
    wide: dict[Layer, list[range]] = defaultdict(list)
    for layer, outputs, loss in sorted(parts, key=lambda part: -part[2] / _size(part[0], part[1])):
        size = _size(layer, outputs)
        if size <= budget and loss * total_size > _LEAST_RETURN * size * total_loss and total_loss > SMALL_LOSS:
            budget -= size
            wide[layer].append(outputs)
    mixed = dict(choices)
    for layer, runs in wide.items():
        whole = sum(_size(layer, outputs) for outputs in runs) == layer.weight.size
        mixed[layer] = Choice(INT8_WEIGHTS) if whole else Choice(choices[layer].precision, _joined(runs))
    return mixed


def _size(layer: Layer, outputs: range) -> int:
    return layer.weight.shape[layer.transposed] * len(outputs)


def _output_runs(layer: Layer) -> list[range]:
    """The parts that a later Split makes of the outputs. Any other division would be right too, but less useful."""
    count = layer.weight.shape[1 - layer.transposed]
    user = layer.result.only_user
    while user and (user.is_op("Reshape", "Transpose") or ((operator := definition(user)) and operator.pointwise)):
        user = user.outputs[0].only_user
    if user and user.is_op("Split") and all(tensor.shape for tensor in user.outputs):
        sizes = [tensor.info.dims[user.attrs.get("axis", 0)] for tensor in user.outputs]
        known = [size for size in sizes if isinstance(size, int) and size]
        if len(known) == len(sizes) and count % sum(known) == 0:
            ends = [0, *itertools.accumulate(size * count // sum(known) for size in known)]
            return [range(start, end) for start, end in itertools.pairwise(ends)]
    return [range(count)]


def _joined(runs: Sequence[range]) -> tuple[range, ...]:
    joined: list[range] = []
    for run in sorted(runs, key=lambda run: run.start):
        start = joined.pop().start if joined and joined[-1].stop == run.start else run.start
        joined.append(range(start, run.stop))
    return tuple(joined)


def _saved_by_eight_bits(layer: Layer, outputs: range, grid: type[Grid], influence: Influence) -> float:
    """By plain rounding of a few outputs."""
    stride = -(-len(outputs) // _SAMPLED_OUTPUTS)
    sample = layer.matrices()[..., outputs.start : outputs.stop : stride]
    narrow, wide = (np.square(sample - round_weight(sample, kind).sample())[0] for kind in (grid, Int8Grid))
    importance = np.add.reduceat(influence.outputs[layer][outputs.start : outputs.stop], range(0, len(outputs), stride))
    return float(influence.exposure[layer] @ (narrow - wide) @ importance)


@dataclass(frozen=True)
class Estimates:
    """The error and the time of a model in which some of the planned layers keep float inputs."""

    plans: Mapping[Layer, Plan]
    steps: Sequence[Step]
    activations: Mapping[Tensor, Activation]
    influence: Influence
    target: Target
    weights: int
    """How many the model has."""

    def losses(self) -> dict[Layer, float]:
        """The error that each layer causes, with that of the tensors which are quantized for its sake."""
        losses = {layer: plan.weight_loss + plan.input_loss for layer, plan in self.plans.items()}
        placement = self._placement(())
        beside: dict[Tensor, set[Layer]] = defaultdict(set)
        for step in placement.steps:
            writers = {step.layer} if step.layer else {layer for tensor in step.inputs for layer in beside[tensor]}
            for tensor in step.outputs:
                beside[tensor] = set(sorted(writers, key=lambda layer: layer.index)[-2:])
        for step in placement.steps:
            beside[step.inputs[0]].update([step.layer] if step.layer else ())
        for tensor in placement.quantized:
            for layer in beside[tensor]:
                losses[layer] += self.activations[tensor].loss / len(beside[tensor])
        return losses

    def stays_float(self, layer: Layer) -> bool:
        """Whether widening leaves its weight float. Otherwise it is stored in eight bits."""
        return layer.weight.size <= _SMALL_WEIGHT * self.weights

    def worth_widening(self) -> dict[Layer, bool]:
        """Greedily, the layers that are slower in integers, or that remove the most error for the time they add.

        With each, whether it is the first.
        """
        static = [layer for layer, plan in self.plans.items() if plan.precision.mode is Mode.STATIC]
        work = {layer: self.influence.multiplications(layer) for layer in static}
        if sum(work.values()) < _LEAST_TIMED_WORK:
            return {}
        wide: dict[Layer, bool] = {}
        ranked = sorted(static, key=self.losses().__getitem__, reverse=True)
        float_time = self._outcome(static)[1]
        while True:
            loss, time = self._outcome(wide)
            allowed = _MOST_WIDE_MULTIPLICATIONS * sum(work.values()) - sum(work[layer] for layer in wide)
            moves = [move for move in self._moves(ranked, wide) if sum(work[layer] for layer in move) <= allowed]
            best = None
            best_return = _LEAST_RETURN if loss > SMALL_LOSS else _LEAST_RETURN_WHEN_GOOD
            for move in moves:
                new_loss, new_time = self._outcome([*wide, *move])
                saved, added = 1 - new_loss / (loss or math.inf), (new_time - time) / float_time
                matters = saved > _LEAST_SHARE_OF_LOSS
                # Multiplications in float count as a cost even where they take no longer here: other hardware differs.
                cost = max(added, sum(work[layer] for layer in move) / sum(work.values()) / 2, 1e-6)
                gain = math.inf if added < -_LEAST_SHARE_OF_LOSS else saved / cost if matters else 0
                if gain > best_return:
                    best, best_return = move, gain
            if best is None:
                return wide
            wide |= dict.fromkeys(best, best_return == math.inf)

    def _moves(self, ranked: Sequence[Layer], wide: Collection[Layer]) -> Iterator[tuple[Layer, ...]]:
        """A tensor between two convolutions stays quantized unless both go, so neighbours are also tried in pairs."""
        remaining = [layer for layer in ranked if layer not in wide]
        by_index = {layer.index: layer for layer in remaining if layer.kind is Kind.CONV}
        slowest = sorted(by_index.values(), key=lambda layer: self._time(layer, False) - self._time(layer, True))[:2]
        for layer in dict.fromkeys([*remaining[:_TRIED_LAYERS], *slowest]):
            yield (layer,)
            if layer.kind is Kind.CONV:
                yield from ((layer, by_index[at]) for at in (layer.index - 1, layer.index + 1) if at in by_index)

    def _placement(self, wide: Collection[Layer]) -> Placement:
        convs = {each for each, plan in self.plans.items() if plan.precision.mode is Mode.STATIC}.difference(wide)
        return place(self.steps, convs, self.activations, self.target)

    def _outcome(self, wide: Collection[Layer]) -> tuple[float, float]:
        wide = set(wide)
        placement = self._placement(wide)
        loss = sum(self.activations[tensor].loss for tensor in placement.quantized)
        time = 0.0
        for layer, plan in self.plans.items():
            time += self._time(layer, plan.precision.mode is Mode.STATIC and layer not in wide)
            if layer not in wide:
                loss += plan.weight_loss + plan.input_loss
            elif not self.stays_float(layer):  # it needs no smoothing then, and no room for pairs
                loss += plan.weight_loss / 3
        integer_nodes = {step.node for step in placement.steps}
        gates = {step.inputs[0] for step in placement.steps if step.gate}
        for tensor in placement.quantized:
            read_as_float = tensor not in gates and not integer_nodes.issuperset(tensor.outputs)
            if tensor not in placement.written or read_as_float:
                time += self.target.costs.conversion * self.influence.sizes.get(tensor, 0)
        return loss, time

    def _time(self, layer: Layer, in_integers: bool) -> float:
        costs, work = self.target.costs, self.influence.multiplications(layer)
        if layer.kind is Kind.TABLE:
            return 0.0
        if not in_integers:
            time = work * (costs.float_depthwise if layer.is_depthwise else 1)
            if layer.kind is Kind.CONV:
                time += costs.float_input * self.influence.sizes.get(layer.x, 0)
            return time + 4 * layer.weight.size * costs.weight_byte
        time = work * (costs.integer_depthwise if layer.is_depthwise else costs.integer)
        if layer.kind is Kind.PRODUCT:
            time += costs.conversion * self.influence.sizes.get(layer.x, 0)
        elif _gathers_patches(layer.weight, layer.groups):
            time += costs.integer_patch * work / (layer.weight.shape[0] // layer.groups)
        return time + layer.weight.size * costs.weight_byte


def _gathers_patches(weight: Constant, groups: int) -> bool:
    """Kernels read the input in place only if it is depthwise, or has one group whose channels come in fours."""
    return weight.shape[1] > 1 if groups > 1 else weight.shape[1] % 4 != 0
