"""NonMaxSuppression.

Each class of each image is a group of candidates, ranked by score. Many groups advance together through blocks of
their candidates, so that NumPy is called for each block and not for each box or class.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.registry import XP, Value, operator

_BLOCK = 64
_SHORTLIST = 8
# The pairs of boxes in the first blocks of the groups that advance together. So few stay in cache.
_PAIRS = 1 << 16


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
    limit = 0 if most is None else most.item()
    overlap = 0 if iou_threshold is None else iou_threshold.item()
    passing = np.ones(scores.shape, bool) if score_threshold is None else scores > score_threshold.item()
    if limit <= 0 or not passing.any():
        return np.zeros((0, 3), dtypes.INT64)
    geometry = _geometry(boxes.reshape(-1, 4), centered=bool(center_point_box))
    # Ranking is most of the work where few of many are wanted, and the best candidates usually supply them.
    shortlist = _SHORTLIST * limit
    if np.count_nonzero(passing) > 2 * shortlist * math.prod(scores.shape[:2]):
        beaten = scores < np.partition(scores, -shortlist)[:, :, -shortlist, None]
        selected = _select(geometry, scores, passing & ~beaten, limit, overlap)
        found = np.zeros(scores.shape[:2], int)
        np.add.at(found, (selected[:, 0], selected[:, 1]), 1)
        if not (passing & beaten)[found < limit].any() and not np.isnan(scores).any():
            return selected
    return _select(geometry, scores, passing, limit, overlap)


def _select(geometry: Array, scores: Array, candidates: Array, limit: int, overlap: float) -> Array:
    _, classes, count = scores.shape
    passing = np.flatnonzero(candidates)
    ranked = _ranked(scores, passing)
    edges = np.searchsorted(passing, np.arange(0, scores.size + 1, count))
    sizes = np.diff(edges)
    groups = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    chosen = [passing[:0]]
    while groups.size:
        width = min(_BLOCK, int(sizes[groups[0]]), 2 * limit)
        some, groups = np.split(groups, [_PAIRS // width**2])
        chosen += _survivors(geometry, ranked, edges[some], sizes[some], some // classes * count, width, limit, overlap)
    places = np.sort(np.concatenate(chosen))
    group = passing[places] // count
    return np.stack([group // classes, group % classes, ranked[places]], axis=1).astype(dtypes.INT64, copy=False)


def _ranked(scores: Array, passing: Array) -> Array:
    """The boxes of these candidates, by group, then by falling score, then by number."""
    count = scores.shape[2]
    groups = passing // count
    boxes: Array = passing - groups * count
    falling = 0 - scores.reshape(-1)[passing]  # the subtraction also makes the two zeros one
    box_bits = count.bit_length()
    if scores.dtype != dtypes.FLOAT32 or box_bits + (scores.size // count).bit_length() > 31 or np.isnan(falling).any():
        return boxes[np.lexsort((falling, groups))]
    # Sorting integers that hold all three is several times faster. These bits of a float order as the float does.
    bits = falling.view(np.int32)
    keys: Array = groups << 32
    keys += bits ^ ((bits >> 31) & 0x7FFFFFFF)
    keys <<= box_bits
    keys += boxes
    keys.sort()
    keys &= (1 << box_bits) - 1
    return keys


def _geometry(boxes: Array, *, centered: bool) -> Array:
    """Rows: two lows, two highs and the area. The last column is a box of NaN, which overlaps nothing."""
    columns = np.full((4, len(boxes) + 1), np.nan, boxes.dtype)
    columns[:, :-1] = boxes.T
    first = columns[:2]
    second = columns[2:]
    if centered:
        return np.concatenate([first - second / 2, first + second / 2, second[:1] * second[1:]])
    sides = np.abs(second - first)
    return np.concatenate([np.minimum(first, second), np.maximum(first, second), sides[:1] * sides[1:]])


def _survivors(
    geometry: Array, ranked: Array, starts: Array, sizes: Array, images: Array, width: int, limit: int, overlap: float
) -> list[Array]:
    """The places in `ranked` that are selected. Each group has a start, a size, and the first box of its image."""
    kept = np.full((len(sizes), min(limit, int(sizes[0]))), -1)
    counts = np.zeros(len(sizes), int)
    earlier = np.tri(width, k=-1, dtype=bool)
    chosen = []
    for done in range(0, int(sizes[0]), width):
        active = np.flatnonzero((sizes > done) & (counts < limit))
        if not active.size:
            break
        ranks = np.arange(done, done + width)
        places = starts[active, None] + ranks
        boxes = ranked.take(places, mode="clip") + images[active, None]
        block = geometry.take(boxes, axis=1)
        alive = ranks < sizes[active, None]
        if done:
            winners = geometry.take(kept[active, : counts[active].max()], axis=1)
            alive &= ~_overlapping(block, winners, overlap).any(axis=2)
        selected = _unbeaten(_overlapping(block, block, overlap) & earlier, alive)
        totals = counts[active, None] + selected.cumsum(axis=1)
        selected &= totals <= limit
        kept[active[selected.nonzero()[0]], totals[selected] - 1] = boxes[selected]
        counts[active] = np.minimum(totals[:, -1], limit)
        chosen.append(places[selected])
    return chosen


def _unbeaten(rivals: Array, alive: Array) -> Array:
    """The boxes that no selected rival beats. Rivals rank higher, so each round settles at least one more box."""
    weights = rivals.astype(np.float32)
    selected = alive
    while True:
        following: Array = alive & (np.matmul(weights, selected[:, :, None].astype(np.float32))[:, :, 0] == 0)
        if (following == selected).all():
            return following
        selected = following


def _overlapping(a: Array, b: Array, threshold: float) -> Array:
    """For each group, whether the intersection over union of each box of `a` with each of `b` exceeds the threshold."""
    a = a[:, :, :, None].repeat(b.shape[2], axis=3)  # NumPy's minimum is slow on an operand that it must broadcast
    b = b[:, :, None, :]
    sides = np.minimum(a[2:4], b[2:4], out=a[2:4])
    sides -= np.maximum(a[:2], b[:2], out=a[:2])
    sides.clip(0, np.inf, out=sides)
    shared = np.multiply(sides[0], sides[1], out=sides[0])
    union = np.add(a[4], b[4], out=a[4])
    union -= shared
    shared /= union
    return np.asarray(shared > threshold)
