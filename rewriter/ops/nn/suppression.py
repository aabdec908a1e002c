"""NonMaxSuppression."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.registry import XP, Value, operator

# Boxes are compared this many at a time, so that NumPy is called for each block and not for each box.
_BLOCK = 128


def _shape(*_: Info | None, **__: Any) -> Info:
    return Info(dtypes.INT64, (dims.unknown(), 3))


@operator("NonMaxSuppression", shape=_shape, widen=True, numpy_only=True)
def non_max_suppression(
    xp: XP,
    boxes: Value,
    scores: Value,
    most: Value = None,
    iou_threshold: Value = None,
    score_threshold: Value = None,
    *,
    center_point_box: int = 0,
) -> Value:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(f"boxes {boxes.shape} do not fit scores {scores.shape}")
    limit, overlap = (0 if x is None else x.item() for x in (most, iou_threshold))
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        low, high, sides = first - second / 2, first + second / 2, second
    else:
        low, high, sides = np.minimum(first, second), np.maximum(first, second), np.abs(second - first)
    geometry = np.concatenate([low, high, sides.prod(-1, keepdims=True)], -1).transpose(0, 2, 1)
    passing = np.ones(scores.shape, bool) if score_threshold is None else scores > score_threshold.item()
    selected = []
    for image, kind in np.argwhere(passing.any(-1)).tolist():
        candidates = np.flatnonzero(passing[image, kind])
        ranked = candidates[np.argsort(-scores[image, kind, candidates], kind="stable")]
        selected += [(image, kind, box) for box in _survivors(geometry[image], ranked, limit, overlap)]
    return np.array(selected, dtypes.INT64).reshape(-1, 3)


def _survivors(geometry: Array, ranked: Array, limit: int, overlap: float) -> list[int]:
    kept: list[int] = []
    for start in range(0, len(ranked), _BLOCK):
        if len(kept) >= limit:
            break
        block = ranked[start : start + _BLOCK]
        if kept:
            block = block[~_overlapping(geometry[:, kept], geometry[:, block], overlap).any(0)]
        rivals = np.packbits(_overlapping(geometry[:, block], geometry[:, block], overlap), 1, bitorder="little")
        beaten = 0
        for position, box in enumerate(block.tolist()):
            if not beaten >> position & 1 and len(kept) < limit:
                kept.append(box)
                beaten |= int.from_bytes(rivals[position].tobytes(), "little")
    return kept


def _overlapping(a: Array, b: Array, threshold: float) -> Array:
    """Whether each pair's intersection over union exceeds the threshold. Rows: two lows, two highs, the area."""
    a, b = a[:, :, None], b[:, None, :]
    sides = np.maximum(np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2]), 0)
    shared = sides[0] * sides[1]
    return np.asarray(shared / (a[4] + b[4] - shared) > threshold)
