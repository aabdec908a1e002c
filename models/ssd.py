"""A quantized detector with its post-processing, as TensorFlow's detection models have it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from models.net import Array, Example, Net, Value

_SIDE = 96
_CLASSES = 3
_MOST_DETECTIONS = 40
_ASPECT_RATIOS = (1.0, 2.0, 0.5)
_SCORE_THRESHOLD = 0.9
_OVERLAP_THRESHOLD = 0.45
# Scales are powers of two, so that every runtime rounds the backbone alike and keeps the same boxes.
_SCALE = 1 / 32
_CENTRE = np.array(128, np.uint8)
_FLOOR = np.array(0, np.uint8)


@dataclass(frozen=True)
class _Quantized:
    levels: Value
    zero: Array

    @staticmethod
    def of(x: Value) -> _Quantized:
        return _Quantized(x.op("QuantizeLinear", _SCALE, _CENTRE), _CENTRE)

    def floats(self) -> Value:
        return self.levels.op("DequantizeLinear", _SCALE, self.zero)


def ssd() -> Example:
    """SSD-MobileNetV2 in uint8, with box decoding, and a Loop over the batch whose Range depends on the scores."""
    net = Net("ssd")
    images = net.input("images", np.uint8, ["batch", "height", "width", 3], width=3)
    pixels = images.transpose(0, 3, 1, 2).cast(np.float32)
    sizes = net.op("Concat", pixels.op("Shape", end=2), [_SIDE, _SIDE], axis=0)
    x = _Quantized.of(pixels.op("Resize", None, None, sizes, mode="linear") / 32.0 - 4.0)
    x = _conv(x, 8, 3, stride=2, relu6=True)
    for width, stride in (12, 2), (12, 1), (16, 2), (16, 1):
        x = _inverted_residual(x, width, stride)
    maps = [x, _inverted_residual(x, 24, 2)]
    offsets, logits = (net.concat([_head(x, count) for x in maps]) for count in (4, _CLASSES))
    anchors = net.concat([_anchors(x.levels, size) for x, size in zip(maps, (0.25, 0.6), strict=True)], axis=0)
    _select_for_each_image(_decode(offsets, anchors), logits.op("Sigmoid").transpose(0, 2, 1))
    return net.example(*({"images": _blocks(net, *shape)} for shape in ((1, 48, 48), (3, 192, 96))))


def _blocks(net: Net, batch: int, height: int, width: int) -> Array:
    """Images of coloured squares, each with less contrast than the one before."""
    colours = net.rng.integers(-128, 128, (batch, 12, 12, 3)) // (1 + np.arange(batch)).reshape(-1, 1, 1, 1)
    pixels: Array = (colours + 128).astype(np.uint8).repeat(height // 12, axis=1).repeat(width // 12, axis=2)
    return pixels


def _conv(
    x: _Quantized, width: int, kernel: int = 1, *, stride: int = 1, groups: int = 1, relu6: bool = False
) -> _Quantized:
    net = x.levels.net
    shape = (width, x.levels.width // groups, kernel, kernel)
    weight_scale = 2.0 ** round(math.log2(math.sqrt((1 + relu6) / math.prod(shape[1:])) / 64))
    weights = net.random(*shape, spread=64, mean=128.5).astype(np.uint8)
    bias = net.random(width, spread=0.1 / (_SCALE * weight_scale)).astype(np.int32)
    zero = _FLOOR if relu6 else _CENTRE
    operands = (_SCALE, x.zero, weights, weight_scale, _CENTRE, _SCALE, zero, bias)
    y = x.levels.op("QLinearConv", *operands, group=groups, strides=[stride] * 2, auto_pad="SAME_UPPER")
    y = y.op("Clip", None, np.array(6 / _SCALE, np.uint8)) if relu6 else y
    return _Quantized(y.with_width(width), zero)


def _inverted_residual(x: _Quantized, width: int, stride: int) -> _Quantized:
    wide = 3 * x.levels.width
    y = _conv(_conv(_conv(x, wide, relu6=True), wide, 3, stride=stride, groups=wide, relu6=True), width)
    return _Quantized.of(x.floats() + y.floats()) if stride == 1 else y


def _head(x: _Quantized, count: int) -> Value:
    """`count` numbers for each anchor."""
    return _conv(x, len(_ASPECT_RATIOS) * count, 3).floats().transpose(0, 2, 3, 1).reshape(0, -1, count)


def _anchors(feature_map: Value, size: float) -> Value:
    """Centre and extent, y before x, for each cell and aspect ratio."""
    net = feature_map.net
    side = feature_map.size(2)
    centres = (net.op("Range", 0, side, 1).cast(np.float32) + 0.5) / side.cast(np.float32)
    extents = np.array([[0, 0, size / math.sqrt(ratio), size * math.sqrt(ratio)] for ratio in _ASPECT_RATIOS])
    down, across = np.eye(4, dtype=np.float32)[:2]
    grid: Value = centres.reshape(-1, 1, 1, 1) * down + centres.reshape(-1, 1, 1) * across
    return (grid + extents.astype(np.float32)).reshape(-1, 4)


def _decode(offsets: Value, anchors: Value) -> Value:
    centre = offsets.slice(2, 0, 2) / 10.0 * anchors.slice(1, 2, 4) + anchors.slice(1, 0, 2)
    half = (offsets.slice(2, 2, 4) / 5.0).op("Exp") * anchors.slice(1, 2, 4) / 2.0
    return offsets.net.concat([centre - half, centre + half], axis=2).op("Clip", 0.0, 1.0)


def _select_for_each_image(boxes: Value, scores: Value) -> None:
    """Make the outputs: each image's best boxes after suppression, padded with zeros, and their number."""
    net = boxes.net
    outputs: dict[str, tuple[type[np.generic], list[int]]] = {
        "boxes": (np.float32, [_MOST_DETECTIONS, 4]),
        "scores": (np.float32, [_MOST_DETECTIONS]),
        "classes": (np.int64, [_MOST_DETECTIONS]),
    }
    with net.subgraph("one_image") as body:
        index = net.input("index", np.int64, []).op("Unsqueeze", [0])
        net.output("go_on", net.input("going", np.bool_, []), np.bool_, [])
        found = _suppress(boxes.op("Gather", index), scores.op("Gather", index))
        count = found["scores"].size(0)
        slots = net.op("Range", 0, count, 1).op("Unsqueeze", [1])
        for name, (dtype, shape) in outputs.items():
            net.output(f"image_{name}", net.op("ScatterND", np.zeros(shape, dtype), slots, found[name]), dtype, shape)
        net.output("image_count", count, np.int64, [])
    outputs["count"] = (np.int64, [])
    results = net.ops("Loop", boxes.size(0), np.array(True), outputs=len(outputs), body=body)
    for (name, (dtype, shape)), result in zip(outputs.items(), results, strict=True):
        net.output(name, result, dtype, ["batch", *shape])


def _suppress(boxes: Value, scores: Value) -> dict[str, Value]:
    thresholds = (np.array([threshold], np.float32) for threshold in (_OVERLAP_THRESHOLD, _SCORE_THRESHOLD))
    kept = boxes.op("NonMaxSuppression", scores, [_MOST_DETECTIONS], *thresholds)
    count = kept.op("Shape", end=1).op("Min", [_MOST_DETECTIONS])
    best, order = boxes.net.ops("TopK", scores.op("GatherND", kept), count, outputs=2)
    kept = kept.op("Gather", order)
    chosen = boxes.op("Squeeze", [0]).op("Gather", kept.op("Gather", 2, axis=1))
    return {"boxes": chosen, "scores": best, "classes": kept.op("Gather", 1, axis=1)}
