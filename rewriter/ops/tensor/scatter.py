"""Operators that write at given positions."""

from __future__ import annotations

import math

import numpy as np

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import like_first, normal_axis
from onnx_opt.rewriter.ops.tensor.indices import below, from_start

_COMBINERS = {"add": "add", "mean": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_ATOMIC_TYPES = (dtypes.FLOAT32, dtypes.FLOAT64, dtypes.INT32)
_WIDE_ROW = 16
_WORTH_A_ROUND = 2048


@operator("ScatterND", shape=like_first)
def scatter_nd(xp: XP, data: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    depth = indices.shape[-1]
    if depth > data.ndim or updates.shape != (*indices.shape[:-1], *data.shape[depth:]):
        raise ValueError(f"updates {updates.shape} do not fit indices {indices.shape} into data {data.shape}")
    rows = xp.zeros(indices.shape[:-1], dtypes.INT64)
    for axis, size in enumerate(data.shape[:depth]):
        rows = rows * size + from_start(xp, indices[..., axis], size)
    width = math.prod(data.shape[depth:])
    table = data.reshape(math.prod(data.shape[:depth]), width)
    return _scatter_rows(xp, table, rows.reshape(-1), updates.reshape(rows.size, width), reduction).reshape(data.shape)


@operator("Scatter", shape=like_first)
@operator("ScatterElements", shape=like_first)
def scatter_elements(
    xp: XP, data: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    axis = normal_axis(axis, data.ndim)
    if indices.shape != updates.shape or indices.ndim != data.ndim:
        raise ValueError(f"updates {updates.shape} do not fit indices {indices.shape} into data {data.shape}")
    cells = from_start(xp, indices, data.shape[axis]) * math.prod(data.shape[axis + 1 :])
    for other, (count, size) in enumerate(zip(indices.shape, data.shape, strict=True)):
        if other != axis:
            if count > size:
                raise ValueError(f"indices {indices.shape} are larger than data {data.shape}")
            offsets = xp.arange(count, dtype=dtypes.INT64) * math.prod(data.shape[other + 1 :])
            cells = cells + offsets.reshape(count, *[1] * (data.ndim - other - 1))
    return _scatter_rows(xp, data.reshape(-1), cells.reshape(-1), updates.reshape(-1), reduction).reshape(data.shape)


@operator("TensorScatter", shape=like_first)
def tensor_scatter(
    xp: XP, cache: Value, update: Value, starts: Value = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis = normal_axis(axis, cache.ndim)
    batch = cache.shape[0]
    capacity = cache.shape[axis]
    length = update.shape[axis]
    if not axis or length > capacity or update.shape != (*cache.shape[:axis], length, *cache.shape[axis + 1 :]):
        raise ValueError(f"an update {update.shape} does not fit a cache {cache.shape} along axis {axis}")
    starts = xp.zeros(batch, dtypes.INT64) if starts is None else starts.reshape(batch)
    if not length:
        return cache
    if mode != "circular":
        starts = below(xp, starts, capacity - length + 1)
    if xp is np:
        result = cache.copy()
        slots = (starts[:, None] + np.arange(length)) % capacity
        np.moveaxis(result, axis, 1)[np.arange(batch)[:, None], slots] = np.moveaxis(update, axis, 1)
        return result
    offsets = xp.arange(capacity, dtype=dtypes.INT64) - starts[:, None]
    offsets = offsets % capacity if mode == "circular" else offsets
    offsets = offsets.reshape(batch, *[1] * (axis - 1), capacity, *[1] * (cache.ndim - axis - 1))
    written = xp.take_along_axis(update, xp.broadcast_to(xp.clip(offsets, 0, length - 1), cache.shape), axis)
    return xp.where((offsets >= 0) & (offsets < length), written, cache)


def _scatter_rows(xp: XP, table: Value, rows: Value, updates: Value, reduction: str) -> Value:
    if not updates.size:
        return table
    if reduction == "none":
        result = table.copy()
        if xp is np and table.shape[1:] == (1,):  # NumPy indexes vectors faster than rows of one
            result[:, 0][rows] = updates[:, 0]
        else:
            result[rows] = updates
        return result
    if reduction not in _COMBINERS:
        raise ValueError(f"the reduction {reduction!r} is unknown")
    if reduction == "mean":
        return _scatter_mean(xp, table, rows, updates)
    if table.dtype.itemsize < 4 and dtypes.is_float(table.dtype):
        wide = _scatter_rows(xp, table.astype(dtypes.FLOAT32), rows, updates.astype(dtypes.FLOAT32), reduction)
        return wide.astype(table.dtype)
    combine = getattr(xp, _COMBINERS[reduction])
    if xp is np and table.ndim == 2:
        return _combine_rows(table, rows, updates, combine)
    if xp is np or (reduction == "add" and table.dtype in _ATOMIC_TYPES):
        result = table.copy()
        combine.at(result, rows, updates)
        return result
    return _scatter_by_sorting(xp, table, rows, updates, combine)


def _combine_rows(table: Array, rows: Array, updates: Array, combine: np.ufunc) -> Array:
    """`combine.at` is slow on whole rows. So each row takes its first update in one round, its second in the next..."""
    result = table.copy()
    width = table.shape[1]
    if width >= _WIDE_ROW and updates.size >= _WORTH_A_ROUND:
        order = np.sort(rows * len(rows) + np.arange(len(rows))) % len(rows)  # stable, and quicker than argsort
        counts = np.bincount(rows)
        targets = np.argsort(-counts)[: np.count_nonzero(counts)]  # those that a round needs come first
        firsts = (counts.cumsum() - counts)[targets]
        takers = len(counts) - np.bincount(counts).cumsum()
        rounds = np.count_nonzero(takers * width >= _WORTH_A_ROUND)
        totals = result.take(targets, axis=0)
        is_left = np.ones(len(rows), bool)
        for number, count in enumerate(takers[:rounds].tolist()):
            taken = order[firsts[:count] + number]
            combine(totals[:count], updates.take(taken, axis=0), out=totals[:count])
            is_left[taken] = False
        result[targets] = totals
        rows = rows[is_left]
        updates = updates[is_left]
    cells = rows[:, None] * width + np.arange(width)
    combine.at(result.reshape(-1), cells.reshape(-1), updates.reshape(-1))
    return result


def _scatter_mean(xp: XP, table: Value, rows: Value, updates: Value) -> Value:
    ones = xp.ones(len(table), dtypes.INT32), xp.ones(len(rows), dtypes.INT32)
    counts = _scatter_rows(xp, ones[0], rows, ones[1], "add").reshape(-1, *[1] * (table.ndim - 1))
    if dtypes.is_float(table.dtype):
        total = _scatter_rows(xp, table.astype(dtypes.FLOAT64), rows, updates.astype(dtypes.FLOAT64), "add")
        return (total / counts).astype(table.dtype)
    # Quotients and remainders are summed apart, so that no sum of 64-bit integers overflows.
    wide = table.dtype if table.dtype.itemsize == 8 else dtypes.INT64
    first = table.astype(wide)
    others = updates.astype(wide)
    counts = counts.astype(wide)
    quotients = _scatter_rows(xp, first // counts, rows, others // counts[rows], "add")
    remainders = _scatter_rows(xp, first % counts, rows, others % counts[rows], "add")
    return (quotients + remainders // counts).astype(table.dtype)


def _scatter_by_sorting(xp: XP, table: Value, rows: Value, updates: Value, combine: Value) -> Value:
    """For what a GPU has no atomic: sort by row, reduce each run by doubling, and write each run's last entry."""
    order = xp.argsort(rows)
    rows = rows[order]
    updates = updates[order]
    span = 1
    while span < len(rows):
        same = (rows[span:] == rows[:-span]).reshape(-1, *[1] * (table.ndim - 1))
        merged = xp.where(same, combine(updates[:-span], updates[span:]), updates[span:])
        updates = xp.concatenate([updates[:span], merged])
        span = 2 * span
    is_last = xp.concatenate([rows[1:] != rows[:-1], xp.ones(1, dtypes.BOOL)])
    result = xp.concatenate([table, table[:1]])  # the spare row takes the other entries
    result[xp.where(is_last, rows, len(table))] = combine(table[rows], updates)
    return result[:-1]
