"""Gives each channel of a feature map its own scale, so that weak channels use as many of the levels as strong ones.

The convolutions on both sides undo the scales in their weights. Whatever lies between must commute with them, so
tensors are scaled in groups: a residual stream is one group, and so are an activation's input and its result.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnx_opt.passes.quantize.algorithms.feature_maps import FeatureMap, Scales
from onnx_opt.passes.quantize.layers import Layer
from onnx_opt.passes.quantize.steps import Role, Step
from onnx_opt.rewriter import Tensor
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array

_LEAST_SCALE = 1 / 4096
_SEARCHED_OUTPUTS = 256


@dataclass(frozen=True)
class _Recipe:
    """How scales are made from the channels' ranges."""

    exponent: float = 0.0
    floor: float = 0.5
    """In medians. A channel that was all but silent during calibration may not stay so."""
    depth: float = 1.0
    """How far below zero all channels may reach, in parts of how far above."""


_SEARCHED = (
    ("exponent", (0.3, 0.5, 0.7, 0.85, 1.0)),
    ("floor", (0.125, 1.0, 2.0)),
    ("depth", (0.5, 0.25)),
    ("exponent", (0.3, 0.5, 0.7, 0.85, 1.0)),
)


class Reader:
    """A convolution, whose weights get harder to round the more unequal the scales of its inputs make them."""

    def __init__(self, layer: Layer, variance: Array, importance: Array) -> None:
        """`variance` is [groups, taps and channels], and `importance` has an entry for each output."""
        groups, channels = layer.groups, layer.weight.shape[1]
        filters = layer.weight.values.reshape(groups, -1, channels, layer.weight.values[0, 0].size)
        sample = slice(None, None, -(-filters.shape[1] // _SEARCHED_OUTPUTS))
        self._peaks = np.abs(filters[:, sample].astype(FLOAT32)).max(3)
        self._importance = importance.reshape(groups, -1)[:, sample] * (filters.shape[1] / self._peaks.shape[1])
        self._variance = variance.reshape(groups, -1, channels).sum(1)

    def loss(self, scales: Array) -> float:
        scales = scales.reshape(self._variance.shape)
        steps = (self._peaks * scales[:, None]).max(2) / 127
        return float((self._importance * steps**2 / 12).sum(1) @ (self._variance / scales**2).sum(1))


@dataclass(frozen=True)
class Group:
    """Tensors with the index of each of their channels among the group's scales."""

    slots: dict[Tensor, Array]
    leading: list[Tensor]
    """Those whose ranges the scales are made from. A channel's mean says little about its range."""


@dataclass(frozen=True)
class Equalized:
    scales: dict[Tensor, Scales]
    gain: float
    """The estimated output error that the scales save."""
    remaining: float


def find_groups(steps: Sequence[Step], sizes: Mapping[Tensor, int]) -> list[Group]:
    """`sizes` holds the number of channels of each tensor to group. Each channel of each of them starts out alone."""
    starts = np.cumsum([0, *sizes.values()])
    channels = {
        tensor: np.arange(start, start + size) for (tensor, size), start in zip(sizes.items(), starts, strict=False)
    }
    labels = np.arange(starts[-1])
    members = {tensor: [tensor] for tensor in sizes}
    for step in steps:
        inputs = step.inputs[:1] if step.role is Role.SELF_GATE else step.inputs
        if step.role in (Role.CONV, Role.EXCITE):  # the weights or the gate make up for any ratio
            continue
        joined = list(dict.fromkeys(member for tensor in (*inputs, *step.outputs) for member in members[tensor]))
        members.update(dict.fromkeys(joined, joined))
        within = np.concatenate([channels[tensor] for tensor in joined])
        results = np.concatenate([channels[tensor] for tensor in step.outputs])
        sources = [channels[tensor] for tensor in inputs]
        for source in [np.concatenate(sources)] if step.role is Role.JOIN else sources:
            _unite(labels, within, source, results)
    means = {step.outputs[0] for step in steps if step.role is Role.SQUEEZE}
    groups = []
    for tensors in {id(each): each for each in members.values()}.values():
        used = np.unique(np.concatenate([labels[channels[tensor]] for tensor in tensors]))
        slots = {tensor: np.searchsorted(used, labels[channels[tensor]]) for tensor in tensors}
        groups.append(Group(slots, [tensor for tensor in tensors if tensor not in means]))
    return groups


def equalize(group: Group, maps: Mapping[Tensor, FeatureMap], readers: Mapping[Tensor, list[Reader]]) -> Equalized:
    """The scales with the least estimated error from the tensors and from their readers' weights. None exceeds 1."""

    @functools.cache
    def loss(recipe: _Recipe) -> float:
        scales, total = _scales(group, maps, recipe), 0.0
        for tensor, slots in group.slots.items():
            total += maps[tensor].best_range(scales.of(slots)).loss
            total += sum(reader.loss(scales.chosen[slots]) for reader in readers.get(tensor, ()))
        return total

    signed = any(maps[tensor].peaks[:, 1].any() and not maps[tensor].symmetric for tensor in group.leading)
    best = _Recipe(exponent=0.5)
    for name, values in _SEARCHED:
        if signed or name != "depth":
            best = min([best, *(replace(best, **{name: value}) for value in values)], key=loss)
    scales = _scales(group, maps, best)
    by_tensor = {tensor: scales.of(slots) for tensor, slots in group.slots.items()}
    return Equalized(by_tensor, loss(_Recipe()) - loss(best), min(loss(best), loss(_Recipe())))


def _scales(group: Group, maps: Mapping[Tensor, FeatureMap], recipe: _Recipe) -> Scales:
    extents = np.zeros((1 + max(int(slots.max()) for slots in group.slots.values()), 2))
    for tensor in group.leading:
        peaks = maps[tensor].peaks
        own = np.maximum(peaks[:, 0], peaks[:, 1] / recipe.depth)
        np.maximum.at(extents, group.slots[tensor], own / (own.max() or 1))
    typical = float(np.median(extents[extents[:, 0] > 0, 0])) if extents.any() else 1.0
    scales = np.maximum(extents, np.clip(typical * recipe.floor, _LEAST_SCALE, 1)) ** recipe.exponent
    return Scales(*scales.astype(FLOAT32).T)


def _unite(labels: Array, within: Array, first: Array, second: Array) -> None:
    """Give each channel of `first` the label of its partner in `second`, along with all that shared either label."""
    while not np.array_equal(labels[first], labels[second]):
        renamed: dict[int, int] = defaultdict(lambda: len(labels))
        for a, b in zip(labels[first].tolist(), labels[second].tolist(), strict=True):
            renamed[max(a, b)] = min(renamed[max(a, b)], a, b)
        labels[within] = [renamed.get(label, label) for label in labels[within].tolist()]
