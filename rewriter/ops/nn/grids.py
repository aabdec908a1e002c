"""GridSample and AffineGrid."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array, DType
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.registry import XP, Value, operator

_CUBIC = -0.75
_FARTHEST = 2.0**30  # keeps coordinates inside the integers that they become
_MANY_CHANNELS = 8
_SAMPLED = 1 << 16

Corner = tuple[Value, Value, Value]
"""For each point: one of the pixels that it draws on, counted through the batch; whether that counts; its weight."""


def _grid_sample_shape(x: Info, grid: Info, **_: Any) -> Info:
    return x.reshaped([*x.dims[:2], *grid.dims[1:-1]])


@operator("GridSample", shape=_grid_sample_shape)
def grid_sample(
    xp: XP, x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    batch, channels, *sizes = x.shape
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (batch, len(sizes)) or not all(sizes):
        raise ValueError(f"a grid {grid.shape} does not fit an input {x.shape}")
    wide = dtypes.FLOAT64 if dtypes.FLOAT64 in (x.dtype, grid.dtype) else dtypes.FLOAT32
    locate = functools.partial(_corners, xp, sizes, wide, mode, padding_mode, align_corners)
    if xp is np and x.dtype.kind != "O":
        return _sample_on_host(x, grid, locate, None if mode == "nearest" else wide)
    pixels = xp.moveaxis(x, 1, -1).reshape(batch * math.prod(sizes), channels)
    images = xp.arange(batch, dtype=dtypes.INT64).reshape(batch, *[1] * len(sizes))
    result = None
    for row, inside, weight in locate(grid, images):
        term = xp.take(pixels, row, axis=0)
        if padding_mode == "zeros":
            term = xp.where(xp.expand_dims(inside, -1), term, xp.zeros((), x.dtype))
        if mode != "nearest":
            term = term.astype(wide) * xp.expand_dims(weight, -1)
        result = term if result is None else result + term
    return xp.moveaxis(result, -1, 1).astype(x.dtype)


def _corners(
    xp: XP, sizes: Sequence[int], wide: DType, mode: str, padding_mode: str, align: int, grid: Value, images: Value
) -> list[Corner]:
    corners: list[Corner] = [(images, True, 1)]
    for axis, size in enumerate(sizes):
        unit = grid[..., len(sizes) - 1 - axis].astype(wide)
        position = (unit + 1) / 2 * (size - 1) if align else ((unit + 1) * size - 1) / 2
        near = _taps(xp, xp.clip(position, -_FARTHEST, _FARTHEST), mode)
        taps = [(*_padded(xp, cell, size, padding_mode, align), weight) for cell, weight in near]
        corners = [
            (row * size + cell, inside & cell_inside, weight * cell_weight)
            for row, inside, weight in corners
            for cell, cell_inside, cell_weight in taps
        ]
    return corners


def _sample_on_host(x: Array, grid: Array, locate: Callable[[Array, Array], list[Corner]], wide: DType | None) -> Array:
    """A block of points at a time, with the longer of the channels and the points along memory."""
    batch, channels = x.shape[:2]
    count = math.prod(grid.shape[1:-1])
    area = math.prod(x.shape[2:])
    points = grid.reshape(batch * count, grid.shape[-1])
    images = np.arange(batch).repeat(count)
    planes = x.reshape(batch, channels, area)
    by_pixel = channels >= _MANY_CHANNELS
    if by_pixel:
        pixels = np.ascontiguousarray(planes.transpose(0, 2, 1)).reshape(batch * area, channels)
        y = np.empty((batch * count, channels), x.dtype)
    else:
        pixels = np.ascontiguousarray(planes.transpose(1, 0, 2)).reshape(channels, batch * area)
        y = np.empty((channels, batch * count), x.dtype).T
    step = max(256, _SAMPLED // max(channels, 8))
    for start in range(0, len(points), step):
        block = slice(start, start + step)
        total = None
        for row, inside, weight in locate(points[block], images[block]):
            term = pixels.take(row, axis=0) if by_pixel else pixels.take(row, axis=1).T
            if inside is not True:
                term[np.flatnonzero(~inside)] = 0
            if wide is not None:
                term = term.astype(wide, copy=False)
                term *= weight[:, None]
            total = term if total is None else np.add(total, term, out=total)
        y[block] = total
    return np.moveaxis(y.reshape(batch, *grid.shape[1:-1], channels), -1, 1)


def _taps(xp: XP, position: Value, mode: str) -> list[tuple[Value, Value]]:
    """The cells along one axis that a position draws on, with their weights."""
    if mode == "nearest":
        return [(xp.rint(position).astype(dtypes.INT64), 1)]
    floor = xp.floor(position)
    cell = floor.astype(dtypes.INT64)
    past = position - floor
    if mode in ("linear", "bilinear"):
        return [(cell, 1 - past), (cell + 1, past)]
    if mode not in ("cubic", "bicubic"):
        raise ValueError(f"the mode {mode!r} is unknown")
    inner = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (past, 1 - past)]
    outer = [_CUBIC * (((d - 5) * d + 8) * d - 4) for d in (past + 1, 2 - past)]
    return [(cell - 1, outer[0]), (cell, inner[0]), (cell + 1, inner[1]), (cell + 2, outer[1])]


def _padded(xp: XP, cell: Value, size: int, padding_mode: str, align_corners: int) -> tuple[Value, Value]:
    """The cell to read, which is always inside the image, and whether its value counts."""
    if padding_mode == "reflection":
        period = max(2 * size - 2, 1) if align_corners else 2 * size
        folded = cell % period
        return xp.where(folded < size, folded, period - folded - (0 if align_corners else 1)), True
    if padding_mode not in ("zeros", "border"):
        raise ValueError(f"the padding mode {padding_mode!r} is unknown")
    clamped = xp.clip(cell, 0, size - 1)
    return clamped, padding_mode == "border" or clamped == cell


def _affine_grid_shape(theta: Info, size: Info, **_: Any) -> Info:
    sides = size.elements[2:]
    return theta.reshaped([theta.dims[0], *sides, len(sides)])


@operator("AffineGrid", shape=_affine_grid_shape, host=["size"], widen=True)
def affine_grid(xp: XP, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    sides = size.tolist()[2:]
    rank = len(sides)
    if theta.shape[1:] != (rank, rank + 1):
        raise ValueError(f"theta {theta.shape} does not fit the size {size.tolist()}")
    columns = theta.reshape(theta.shape[0], *[1] * rank, rank, rank + 1)
    grid = columns[..., rank]
    for axis, side in enumerate(sides):
        units = np.linspace(-1, 1, side) if align_corners else (2 * np.arange(side) + 1) / side - 1
        along = units.astype(theta.dtype).reshape(side, *[1] * (rank - axis))
        grid = grid + columns[..., rank - 1 - axis] * xp.asarray(along)
    return grid
