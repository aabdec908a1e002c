"""Which tensors calibration watches, and what it takes from each."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_opt.passes.quantize.calibration.channels import Channels
from onnx_opt.passes.quantize.calibration.histograms import Histogram
from onnx_opt.passes.quantize.calibration.padding import padding_masks, without_padding
from onnx_opt.passes.quantize.calibration.statistics import Moments, Statistics
from onnx_opt.passes.quantize.layers import Kind, Layer
from onnx_opt.passes.quantize.steps import Step
from onnx_opt.rewriter import Tensor
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array

_ROWS_PER_FEED = 4096
_PATCHES_PER_IMAGE = 256


class Probes:
    """Gives each watched tensor a key. Keys come from layers' indices, so they hold for any scheme and target."""

    def __init__(self, layers: Sequence[Layer], steps: Sequence[Step]) -> None:
        self.keys: dict[Tensor, str] = {}
        self.moment_keys: dict[Layer, str] = {}
        self._readers: dict[Tensor, dict[str, Layer]] = defaultdict(dict)
        self._feature_maps = {tensor for step in steps for tensor in (*step.inputs, *step.outputs)}
        self._stems: Counter[str] = Counter()
        results = {step.layer: step.outputs[0] for step in steps if step.layer}
        views: dict[tuple[Tensor, str], str] = {}
        for layer in layers:
            if layer.kind in (Kind.PRODUCT, Kind.CONV):
                self.keys.setdefault(layer.x, f"{layer.index}.input")
                key = self.moment_keys[layer] = views.setdefault((layer.x, _view(layer)), str(layer.index))
                self._readers[layer.x].setdefault(key, layer)
            if layer in results:
                self.keys.setdefault(results[layer], f"{layer.index}.output")
        for step in steps:  # other tensors are named after the way that leads to them
            source = next(self.keys[tensor] for tensor in step.inputs if tensor in self.keys)
            for position, tensor in enumerate((*step.inputs, *step.outputs)):
                self._name(tensor, f"{source.partition('.')[0]}.{step.role.name.lower()}{position}")

    def restrict(self, layers: Collection[Layer]) -> None:
        """Watch only the inputs of these layers."""
        self.keys = {layer.x: self.keys[layer.x] for layer in layers}

    def summarize(self, tensor: Tensor, value: Array, masks: list[Array], seed: int) -> tuple[Statistics, bool]:
        """Of one value of a watched tensor; and whether rows with NaN had to be left out."""
        statistics, readers = Statistics(), self._readers.get(tensor, {})
        rng = np.random.default_rng(seed)  # afresh, so that the order of tensors does not matter
        value = value.astype(FLOAT32, copy=False)
        had_nan = False
        if tensor not in self._feature_maps and not any(layer.reads_columns for layer in readers.values()):
            value = without_padding(value, masks)
            spoilt = np.isnan(value).any(-1)
            if had_nan := bool(spoilt.any()):
                value = value[~spoilt]
        if not value.size:
            return statistics, had_nan
        if not np.isfinite([value.min(), value.max()]).all():
            raise not_finite(tensor)
        if tensor in self._feature_maps:
            statistics.channels[self.keys[tensor]] = Channels.of(value)
        else:
            statistics.histograms[self.keys[tensor]] = Histogram.of(value)
        for key, layer in readers.items():
            statistics.moments[key] = _moments(layer, value, rng)
        return statistics, had_nan

    def _name(self, tensor: Tensor, stem: str) -> None:
        if tensor not in self.keys:
            self._stems[stem] += 1
            self.keys[tensor] = f"{stem}.{self._stems[stem]}"


class Recorder:
    """Gathers the statistics of one feed. Call it with each tensor's value, and then `finish` with the outputs."""

    def __init__(self, probes: Probes, feed: Mapping[str, Any], seed: int) -> None:
        self._statistics = Statistics()
        self._probes = probes
        self._masks = padding_masks(feed)
        self._seed = seed
        self._with_nan: list[Tensor] = []

    def __call__(self, tensor: Tensor, value: Array) -> None:
        if tensor in self._probes.keys:
            statistics, had_nan = self._probes.summarize(tensor, value, self._masks, self._seed)
            self._statistics.add(statistics)
            if had_nan:
                self._with_nan.append(tensor)

    @property
    def has_met_nan(self) -> bool:
        """Only then does `finish` need the outputs."""
        return bool(self._with_nan)

    def finish(self, outputs: Sequence[Any]) -> Statistics:
        """Rows with NaN that never reach an output are padding, which an attention mask leaves so."""
        for y in outputs if self._with_nan else ():
            if isinstance(y, np.ndarray) and y.dtype.kind in "fV" and np.isnan(without_padding(y, self._masks)).any():
                raise not_finite(self._with_nan[0])
        return self._statistics


def not_finite(tensor: Tensor) -> InputError:
    return InputError(f"it makes the tensor {tensor.name!r} infinite or NaN; correct or remove this feed")


def _view(layer: Layer) -> str:
    """Equal for layers that make the same rows of one tensor."""
    if layer.kind is Kind.PRODUCT:
        return str(layer.reads_columns)
    return repr((layer.weight.shape[1:], sorted(layer.node.attrs.items())))


def _moments(layer: Layer, x: Array, rng: np.random.Generator) -> Moments:
    if layer.kind is Kind.CONV:
        rows = _patches(layer, x, rng)
        return Moments.of(rows, rows)
    rows = layer.rows(x)
    rows = rows.reshape(1, -1, rows.shape[-1])
    sample = rows[:, _sample(rows.shape[1], _ROWS_PER_FEED, rng)] if rows.shape[1] > _ROWS_PER_FEED else rows
    return Moments.of(rows, sample)


def _sample(population: int, limit: int, rng: np.random.Generator) -> Array:
    return np.sort(rng.choice(population, min(population, limit), replace=False))


def _patches(layer: Layer, x: Array, rng: np.random.Generator) -> Array:
    """Some of the patches that the convolution reads, as [groups, patches, taps and channels]."""
    attrs, kernel, sizes = layer.node.attrs, np.array(layer.weight.shape[2:]), np.array(x.shape[2:])
    strides, dilations = (np.array(attrs.get(name, [1] * len(kernel))) for name in ("strides", "dilations"))
    reach = (kernel - 1) * dilations + 1
    before, after = np.reshape(attrs.get("pads", [0, 0] * len(kernel)), (2, -1))
    if (mode := attrs.get("auto_pad", "NOTSET")).startswith("SAME"):
        padding = np.maximum((-(-sizes // strides) - 1) * strides + reach - sizes, 0)
        before = (padding + (mode == "SAME_LOWER")) // 2
        after = padding - before
    grid = (len(x), *((sizes + before + after - reach) // strides + 1))
    chosen = _sample(int(np.prod(grid)), min(_PATCHES_PER_IMAGE * len(x), _ROWS_PER_FEED), rng)
    images, *corners = np.unravel_index(chosen, grid)
    taps = np.indices(tuple(kernel)).reshape(len(kernel), -1)
    inside, places = np.ones((len(chosen), taps.shape[1]), bool), []
    for axis, corner in enumerate(corners):
        place = (corner * strides[axis] - before[axis])[:, None] + taps[axis] * dilations[axis]
        inside &= (place >= 0) & (place < sizes[axis])
        places.append(place.clip(0, sizes[axis] - 1))
    patches = np.moveaxis(x, 1, -1)[(images[:, None], *places)]
    patches[~inside] = 0
    by_group = patches.reshape(*inside.shape, layer.groups, -1).transpose(2, 0, 1, 3)
    return np.asarray(by_group.reshape(layer.groups, len(chosen), -1))
