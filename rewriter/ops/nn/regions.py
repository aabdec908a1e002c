"""Pooling over regions of interest."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.tensor.indices import below

# Regions are sampled together until they give this many values: a cache's worth on the host, more on a GPU.
_HOST_VALUES = 2**17
_DEVICE_VALUES = 2**25


def _roi_align_shape(x: Info, rois: Info, _: Info, *, output_height: int = 1, output_width: int = 1, **__: Any) -> Info:
    return x.reshaped([rois.dims[0], x.dims[1], output_height, output_width])


@operator("RoiAlign", shape=_roi_align_shape, widen=True)
def roi_align(
    xp: XP,
    x: Value,
    rois: Value,
    images: Value,
    *,
    opset: int,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    batch, channels, height, width = x.shape
    count = images.shape[0]
    if rois.shape != (count, 4) or (count and not batch * height * width):
        raise ValueError(f"regions {rois.shape} do not fit {count} batch indices and an input {x.shape}")
    images = below(xp, images, batch)
    if not count:
        return xp.zeros((0, channels, output_height, output_width), x.dtype)
    centred = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    corners = rois * spatial_scale - (0.5 if centred else 0.0)
    starts = corners[:, :2]
    extents = corners[:, 2:] - corners[:, :2]
    extents = extents if centred else xp.maximum(extents, 1)
    if xp is np and mode != "max" and np.isfinite(x).all():  # a product would spread an infinity to other bins
        down = _Samples(np, starts[:, 1], extents[:, 1], output_height, height, sampling_ratio)
        across = _Samples(np, starts[:, 0], extents[:, 0], output_width, width, sampling_ratio)
        return _average_by_products(x, images, down.matrices(height), across.matrices(width))
    pixels = xp.moveaxis(x, 1, -1).reshape(batch * height * width, channels)
    first_rows = images[:, None] * height
    step = max((_HOST_VALUES if xp is np else _DEVICE_VALUES) // max(channels * output_height * output_width, 1), 1)
    parts = []
    for part in (slice(start, start + step) for start in range(0, count, step)):
        down = _Samples(xp, starts[part, 1], extents[part, 1], output_height, height, sampling_ratio)
        across = _Samples(xp, starts[part, 0], extents[part, 0], output_width, width, sampling_ratio)
        parts.append(_pool(xp, pixels, first_rows[part], width, down, across, mode))
    return xp.moveaxis(xp.concatenate(parts), -1, 1)


class _Samples:
    """Where regions are sampled along one axis. Each tap is a cell and a weight for each region and bin."""

    def __init__(self, xp: XP, starts: Value, extents: Value, bins: int, size: int, ratio: int) -> None:
        starts = starts[:, None]
        side = extents[:, None] / bins
        counts = xp.full(side.shape, ratio, side.dtype) if ratio > 0 else xp.ceil(side)
        self.counts = xp.maximum(counts, 1)
        self.taps = []
        for sample in range(ratio if ratio > 0 else int(self.counts.max())):
            # A region with fewer samples repeats its last, which neither a sum (by `fresh`) nor a maximum notices.
            offset = (xp.minimum(self.counts - 1, sample) + 0.5) * side / self.counts
            position = starts + xp.arange(bins, dtype=side.dtype) * side + offset
            inside = ((position >= -1) & (position <= size) & (counts > 0)).astype(side.dtype)
            position = xp.clip(position, 0, size - 1)
            floor = xp.floor(position)
            fresh = (counts > sample).astype(side.dtype)
            for cell, weight in ((floor, 1 - (position - floor)), (floor + 1, position - floor)):
                self.taps.append((xp.clip(cell.astype(dtypes.INT64), 0, size - 1), weight * inside, fresh))

    def matrices(self, size: int) -> Value:
        """On the host: for each region, the share of each cell in each bin's average."""
        shares = np.zeros((*self.taps[0][0].shape, size), self.counts.dtype)
        regions, bins = np.indices(shares.shape[:2])
        for cell, weight, fresh in self.taps:
            shares[regions, bins, cell] += weight * fresh / self.counts
        return shares


def _average_by_products(x: Value, images: Value, down: Value, across: Value) -> Value:
    """An average of bilinear samples is separable: two small products for each region."""
    planes = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    result = np.zeros((len(images), down.shape[1], across.shape[1], x.shape[1]), x.dtype)
    for pooled, image, rows, columns in zip(result, images, down, across, strict=True):
        ys = np.flatnonzero(rows.any(0))
        xs = np.flatnonzero(columns.any(0))
        if ys.size and xs.size:
            high = slice(ys[0], ys[-1] + 1)
            wide = slice(xs[0], xs[-1] + 1)
            crop = planes[image, high, wide]
            strips = rows[:, high] @ crop.reshape(len(crop), -1)
            pooled[...] = columns[:, wide] @ strips.reshape(len(rows), *crop.shape[1:])
    return np.moveaxis(result, -1, 1)


def _pool(xp: XP, pixels: Value, first_rows: Value, width: int, down: _Samples, across: _Samples, mode: str) -> Value:
    """As ONNX's tests expect, "max" is the largest weighted corner, not the largest interpolated sample."""
    result = None
    for (row, row_weight, row_fresh), (column, weight, fresh) in itertools.product(down.taps, across.taps):
        if mode != "max":
            row_weight = row_weight * row_fresh / down.counts
            weight = weight * fresh / across.counts
        cells = ((first_rows + row) * width)[:, :, None] + column[:, None, :]
        term = xp.take(pixels, cells, axis=0) * (row_weight[:, :, None] * weight[:, None, :])[..., None]
        if result is None:
            result = term
        elif mode == "max":
            result = xp.maximum(result, term)
        else:
            result = result + term
    return result


def _max_roi_pool_shape(x: Info, rois: Info, *, pooled_shape: Sequence[int], **_: Any) -> Info:
    return x.reshaped([rois.dims[0], x.dims[1], *pooled_shape])


@operator("MaxRoiPool", shape=_max_roi_pool_shape, widen=True, numpy_only=True)
def max_roi_pool(xp: XP, x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Value:
    result = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    scaled = rois[:, 1:] * spatial_scale
    corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(int).tolist()
    for pooled, image, (left, top, right, bottom) in zip(result, rois[:, 0].astype(int), corners, strict=True):
        if not 0 <= image < len(x):
            raise IndexError(f"the batch index {image} is out of range for {len(x)} images")
        rows = _bins(top, bottom, pooled_shape[0])
        columns = _bins(left, right, pooled_shape[1])
        for (i, down), (j, across) in itertools.product(enumerate(rows), enumerate(columns)):
            if (cells := x[image, :, down, across]).size:
                pooled[:, i, j] = cells.max((1, 2))
    return result


def _bins(first: int, last: int, count: int) -> list[slice]:
    side = np.float32(max(last - first + 1, 1)) / np.float32(count)
    edges = [(int(np.floor(i * side)) + first, int(np.ceil((i + 1) * side)) + first) for i in range(count)]
    return [slice(max(start, 0), max(end, 0)) for start, end in edges]
