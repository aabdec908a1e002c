"""Tells from a model's graph and values what each of its outputs is."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from onnx_opt.passes.analysis.sensitivity import Use, direct_use
from onnx_opt.passes.quantize.algorithms.influence import downstream_of
from onnx_opt.passes.quantize.calibration.padding import padding_masks, real_rows
from onnx_opt.passes.quantize.layers import Kind, Layer
from onnx_opt.rewriter import Graph, Node, Tensor
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array

_RESHAPES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_NOT_CLASSES = ("embed", "feature", "hidden", "pool", "latent", "state", "box")
_CLASSES = ("logit", "prob", "class", "label", "score")
_SHORTEST_WAVEFORM = 4096
_MOST_PARTS = 8
_DEEPEST_JOIN = 4
_MOST_MIXED_COLUMNS = 2048
# Columns are of another nature than their neighbours if each is this many times larger or smaller than all of those.
_OTHER_SCALE = 10


class Nature(Enum):
    VALUES = auto()
    CLASSES = auto()
    """Scores or probabilities, as [samples, classes]."""
    TOKENS = auto()
    """A decoder's logits."""
    LABELS = auto()
    """Integers that a ranking chose."""
    CACHE = auto()
    """What a decoder hands to its next step. Its logits show whether that is good enough."""
    WAVEFORM = auto()
    """Compared by its spectrogram, because a shift of phase cannot be heard."""
    UNCOMPARED = auto()


@dataclass(frozen=True)
class Output:
    position: int
    tensor: Tensor
    nature: Nature
    is_selected: bool
    """Its rows were picked by a top-k, a threshold or non-maximum suppression."""
    axis: int = -1
    cuts: tuple[int, ...] = ()
    """Where along `axis` it changes from one kind of value to another, such as from boxes to scores."""

    @property
    def name(self) -> str:
        return self.tensor.name

    def parts(self, y: Array) -> list[Array]:
        return np.split(y, self.cuts, self.axis) if self.cuts else [y]


def describe_outputs(graph: Graph, layers: Sequence[Layer], values: Sequence[Any]) -> list[Output]:
    """`values` are the float model's outputs for one feed."""
    vocabularies = {layer.weight.shape[layer.transposed] for layer in layers if layer.kind is Kind.TABLE}
    results = {layer.result for layer in layers if layer.kind in (Kind.PRODUCT, Kind.CONV)}
    is_vocoder = any(layer.kind is Kind.CONV_TRANSPOSE and len(layer.weight.shape) == 3 for layer in layers)
    computed = downstream_of(graph, (layer.node for layer in layers))
    # A choice among the inputs, such as of a text's last token, is the same in both models.
    choices = [node for node in filter(_selects, graph.walk()) if node.graph is not graph or computed & {*node.inputs}]
    selected = downstream_of(graph, choices)

    def nature(tensor: Tensor, y: Any) -> Nature:
        if not isinstance(y, np.ndarray):
            return Nature.UNCOMPARED
        if not dtypes.is_float(y.dtype):
            return Nature.LABELS if dtypes.is_integer(y.dtype) and tensor in selected else Nature.UNCOMPARED
        source, name = _before_reshapes(tensor), tensor.name.lower()
        if y.ndim == 3 and y.shape[2] in vocabularies and ("logit" in name or source in results):
            return Nature.TOKENS if not any(word in name for word in _NOT_CLASSES) else Nature.VALUES
        if is_vocoder and is_waveform(y):
            return Nature.WAVEFORM
        if y.ndim != 2 or y.shape[1] < 2 or tensor in selected or any(word in name for word in _NOT_CLASSES):
            return Nature.VALUES
        normalized = bool(source.producer and source.producer.is_op("Softmax", "LogSoftmax"))
        looks_at_images = source in results and any(layer.kind is Kind.CONV for layer in layers)
        return Nature.CLASSES if normalized or looks_at_images or any(w in name for w in _CLASSES) else Nature.VALUES

    natures = [nature(tensor, y) for tensor, y in zip(graph.outputs, values, strict=True)]
    outputs = []
    for position, (tensor, y, found) in enumerate(zip(graph.outputs, values, natures, strict=True)):
        if found is Nature.VALUES and Nature.TOKENS in natures and y.ndim >= 4:
            found = Nature.CACHE
        axis, cuts = (_joined_parts(tensor, y) or _parts_by_scale(y) if found is Nature.VALUES else None) or (-1, ())
        outputs.append(Output(position, tensor, found, tensor in selected, axis, cuts))
    return outputs


def random_directions(
    outputs: Sequence[Output], feed: Mapping[str, Any], values: Sequence[Any], rng: np.random.Generator
) -> list[Array | None]:
    """For each output, a direction along which an error's square is, on average, what the check makes of that error."""
    directions: list[Array | None] = []
    masks = padding_masks(feed)
    for output, y in zip(outputs, values, strict=True):
        if output.nature in (Nature.LABELS, Nature.CACHE, Nature.UNCOMPARED) or not y.size:
            directions.append(None)
            continue
        y = y.astype(FLOAT32)
        counts = np.isfinite(y)
        if y.ndim > 2 and (real := real_rows(y, masks)) is not None:
            counts &= real[..., None]
        noise = np.asarray(rng.standard_normal(y.shape, FLOAT32) * counts)
        if output.nature is Nature.TOKENS:  # a small KL divergence is half the logits' variance under the prediction
            probabilities = np.nan_to_num(np.exp(log_probabilities(y)))
            noise *= np.sqrt(probabilities)
            noise -= probabilities * noise.sum(-1, keepdims=True)
            noise /= np.sqrt(2 * max(counts.any(-1).sum(), 1))
        else:
            for part, direction in zip(output.parts(np.where(counts, y, 0)), output.parts(noise), strict=True):
                direction /= np.sqrt(np.square(part, dtype=np.float64).sum()) or np.inf
        directions.append(noise)
    return directions


def log_probabilities(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def is_waveform(y: Array) -> bool:
    return y.ndim > 0 and y.shape[-1] >= _SHORTEST_WAVEFORM and all(size == 1 for size in y.shape[1:-1])


def _selects(node: Node) -> bool:
    return node.is_op("NonZero", "Compress") or bool(node.inputs and direct_use(node, 0) & Use.RANKING)


def _before_reshapes(tensor: Tensor) -> Tensor:
    while (node := tensor.producer) and node.is_op(*_RESHAPES):
        tensor = node.inputs[0]
    return tensor


def _joined_parts(tensor: Tensor, y: Array, depth: int = 0) -> tuple[int, tuple[int, ...]] | None:
    """From the Concat that made the output, seen through transposes, and through Concats of several such."""
    node = tensor.producer if depth < _DEEPEST_JOIN else None
    if node and node.is_op("Identity", "Cast"):
        return _joined_parts(node.inputs[0], y, depth + 1)
    if node and node.is_op("Transpose") and (found := _joined_parts(node.inputs[0], y, depth + 1)):
        return list(node.attrs.get("perm", range(y.ndim)[::-1])).index(found[0]), found[1]
    if not (node and node.is_op("Concat") and all(each.shape for each in node.inputs)):
        return None
    axis, inner = node.attrs["axis"] % y.ndim, {_joined_parts(each, y, depth + 1) for each in node.inputs}
    if len(inner) == 1 and (found := inner.pop()) and found[0] != axis:
        return found
    sizes = [size for each in node.inputs if isinstance(size := each.info.dims[axis], int)]
    if axis and 1 < len(sizes) == len(node.inputs) <= _MOST_PARTS:
        return axis, tuple(itertools.accumulate(sizes[:-1]))
    return None


def _parts_by_scale(y: Array) -> tuple[int, tuple[int, ...]] | None:
    """Two or more leading columns or channels, such as a box's, that dwarf the rest or are dwarfed by it."""
    for axis in dict.fromkeys((y.ndim - 1, 1) if y.ndim > 1 else ()):
        if 2 < y.shape[axis] <= _MOST_MIXED_COLUMNS and y.size >= 8 * y.shape[axis] and np.isfinite(y).all():
            others = tuple(each for each in range(y.ndim) if each != axis)
            levels = np.sqrt(np.square(y, dtype=np.float64).mean(others))
            for cut in range(2, min(len(levels), _MOST_PARTS + 1)):
                head, tail = levels[:cut], levels[cut:]
                if head.min() > _OTHER_SCALE * tail.max() > 0 or tail.min() > _OTHER_SCALE * head.max() > 0:
                    return axis, (cut,)
    return None
