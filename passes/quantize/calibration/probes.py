"""Which tensors calibration watches, and what it takes from each."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_opt.passes.quantize.calibration.padding import padding_masks, without_padding
from onnx_opt.passes.quantize.calibration.statistics import Histogram, Moments, Statistics
from onnx_opt.passes.quantize.layers import Kind, Layer
from onnx_opt.rewriter import Tensor
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array

_ROWS_PER_FEED = 4096
_PATCHES_PER_IMAGE = 256
_FINGERPRINTED_VALUES = 4096


class Probes:
    """Gives each watched tensor a key. Keys come from layers' positions, so they hold for any scheme and target."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.histogram_keys: dict[Tensor, str] = {}
        self.moment_keys: dict[Layer, str] = {}
        self._readers: dict[Tensor, dict[str, Layer]] = defaultdict(dict)
        views: dict[tuple[Tensor, str], str] = {}
        for layer in layers:
            if layer.kind in (Kind.PRODUCT, Kind.CONV):
                self.histogram_keys.setdefault(layer.x, f"{layer.index}.input")
                key = self.moment_keys[layer] = views.setdefault((layer.x, _view(layer)), str(layer.index))
                self._readers[layer.x].setdefault(key, layer)
            if layer.kind is Kind.CONV:
                self.histogram_keys.setdefault(activated_output(layer), f"{layer.index}.output")

    def summarize(self, tensor: Tensor, value: Array, masks: list[Array], rng: np.random.Generator) -> Statistics:
        """One value of a watched tensor."""
        statistics, readers = Statistics(), self._readers.get(tensor, {})
        if not value.size:
            return statistics
        value = real = value.astype(FLOAT32, copy=False)
        if readers and all(layer.kind is Kind.PRODUCT and not _reads_columns(layer) for layer in readers.values()):
            real = without_padding(value, masks)
        histogram = statistics.histograms[self.histogram_keys[tensor]] = Histogram.of(real)
        if not np.isfinite([histogram.low, histogram.high]).all():
            raise InputError(f"it makes the tensor {tensor.name!r} infinite or NaN; correct or remove this feed")
        for key, layer in readers.items():
            statistics.moments[key] = _moments(layer, real, rng)
        return statistics


class Recorder:
    """Gathers the statistics of one feed. Call it with each tensor's value."""

    def __init__(self, probes: Probes, feed: Mapping[str, Any], seed: int) -> None:
        self.statistics = Statistics()
        self._probes, self._masks, self._seed = probes, padding_masks(feed), seed

    def __call__(self, tensor: Tensor, value: Array) -> None:
        if tensor in self._probes.histogram_keys:
            rng = np.random.default_rng(self._seed)  # afresh, so that the order of tensors does not matter
            self.statistics.add(self._probes.summarize(tensor, value, self._masks, rng))


def activated_output(layer: Layer) -> Tensor:
    """A convolution's result after the Relu or Clip, if any, that an integer kernel applies by saturating."""
    output = layer.node.outputs[0]
    user = output.only_user
    return user.outputs[0] if user and user.is_op("Relu", "Clip") and user.inputs[0] is output else output


def fingerprint(layers: Sequence[Layer]) -> str:
    """Tells whether statistics were gathered for these layers."""
    digest = hashlib.sha256()
    for layer in layers:
        digest.update(repr((layer.kind.value, layer.weight.shape)).encode())
        digest.update(layer.weight.values.flat[:: -(-layer.weight.size // _FINGERPRINTED_VALUES)].tobytes())
    return digest.hexdigest()


def _reads_columns(layer: Layer) -> bool:
    return bool(layer.node.attrs.get("transA"))


def _view(layer: Layer) -> str:
    """Equal for layers that make the same rows of one tensor."""
    if layer.kind is Kind.PRODUCT:
        return str(_reads_columns(layer))
    return repr((layer.weight.shape[1:], sorted(layer.node.attrs.items())))


def _moments(layer: Layer, x: Array, rng: np.random.Generator) -> Moments:
    if layer.kind is Kind.CONV:
        rows = _patches(layer, x, rng)
        return Moments.of(rows, rows)
    rows = (x.T if _reads_columns(layer) else x.reshape(-1, x.shape[-1]))[None]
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
    patches = np.moveaxis(x, 1, -1)[(images[:, None], *places)] * inside[..., None]
    by_group = patches.reshape(*inside.shape, layer.groups, -1).transpose(2, 0, 1, 3)
    return np.asarray(by_group.reshape(layer.groups, len(chosen), -1))
