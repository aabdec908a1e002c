"""What each edit should compute, in plain NumPy and with no code in common with the graphs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx_opt.rewriter.ir.dtypes import Array


def preprocess(
    pixels: Array,
    axis: int,
    *,
    channels_last: bool,
    bgr: bool,
    scale: float,
    mean: Sequence[float],
    std: Sequence[float],
) -> Array:
    """`axis` is where the model has its channels."""
    image = pixels.astype(np.float64)
    if not channels_last:
        image = np.moveaxis(image, axis, -1)
    if bgr:
        image = image[..., ::-1]
    normalized: Array = (image * scale - np.array(mean)) / np.array(std)
    return np.moveaxis(normalized, -1, axis)


def softmax(logits: Array, axis: int) -> dict[str, Array]:
    powers = np.exp(logits.astype(np.float64) - logits.max(axis, keepdims=True).astype(np.float64))
    return {"probabilities": powers / powers.sum(axis, keepdims=True)}


def top_k(values: Array, k: int, axis: int) -> dict[str, Array]:
    labels = np.argsort(-values.astype(np.float64), axis, kind="stable").take(range(k), axis)
    return {"scores": np.take_along_axis(values, labels, axis), "labels": labels.astype(np.int64)}


def nms(raw: Array, layout: str, *, iou: float, score: float, most: int) -> dict[str, Array]:
    images = raw.astype(np.float32).swapaxes(1, 2) if layout == "yolov8" else raw.astype(np.float32)
    boxes = np.zeros((len(images), most, 4), np.float32)
    scores = np.zeros((len(images), most), np.float32)
    labels = np.full((len(images), most), -1, np.int64)
    for image, rows in enumerate(images):
        by_class = rows[:, 4:] if layout == "yolov8" else rows[:, 5:] * rows[:, 4:5]
        best = by_class.max(axis=1)
        label = by_class.argmax(axis=1)
        corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
        waiting = np.argsort(-best, kind="stable")
        waiting = waiting[best[waiting] > np.float32(score)]
        for place in range(most):
            if not waiting.size:
                break
            winner = waiting[0]
            boxes[image, place] = corners[winner]
            scores[image, place] = best[winner]
            labels[image, place] = label[winner]
            others = waiting[1:]
            is_beaten = (label[others] == label[winner]) & (_iou(corners[winner], corners[others]) > iou)
            waiting = others[~is_beaten]
    return {"boxes": boxes, "scores": scores, "labels": labels, "counts": (labels >= 0).sum(axis=1, dtype=np.int64)}


def crowded_detections(shape: Sequence[int], layout: str) -> Array:
    """A detector's output in which many boxes overlap. On generated images a real detector finds nothing."""
    rng = np.random.default_rng(0)
    batch, count, fields = (shape[0], shape[2], shape[1]) if layout == "yolov8" else shape
    rows = rng.random((batch, count, fields)) ** 4
    rows[:, :, 4:7] = rng.random(rows[:, :, 4:7].shape)
    rows[:, :, :2] = rng.uniform(0, 60, (batch, count, 2))
    rows[:, :, 2:4] = rng.uniform(30, 60, (batch, count, 2))
    return rows.swapaxes(1, 2) if layout == "yolov8" else rows


def _iou(box: Array, others: Array) -> Array:
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = np.maximum(sides, 0).prod(axis=1)
    areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1)
    with np.errstate(all="ignore"):
        return np.asarray(shared / (areas - shared))
