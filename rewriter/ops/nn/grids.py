"""GridSample and AffineGrid."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.registry import XP, Value, operator

_CUBIC = -0.75
_FARTHEST = 2.0**30  # keeps coordinates inside the integers that they become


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
    taps = []
    for axis, size in enumerate(sizes):
        unit = grid[..., len(sizes) - 1 - axis].astype(wide)
        position = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        near = _taps(xp, xp.clip(position, -_FARTHEST, _FARTHEST), mode)
        taps.append([(*_padded(xp, cell, size, padding_mode, align_corners), weight) for cell, weight in near])
    pixels = xp.moveaxis(x, 1, -1).reshape(batch * math.prod(sizes), channels)
    images = xp.arange(batch, dtype=dtypes.INT64).reshape(batch, *[1] * len(sizes))
    result = None
    for corner in itertools.product(*taps):
        row, inside, weight = images, True, 1
        for size, (cell, cell_inside, cell_weight) in zip(sizes, corner, strict=True):
            row, inside, weight = row * size + cell, inside & cell_inside, weight * cell_weight
        term = xp.take(pixels, row, axis=0)
        if padding_mode == "zeros":
            term = xp.where(xp.expand_dims(inside, -1), term, xp.zeros((), x.dtype))
        if mode != "nearest":
            term = term.astype(wide) * xp.expand_dims(weight, -1)
        result = term if result is None else result + term
    return xp.moveaxis(result, -1, 1).astype(x.dtype)


def _taps(xp: XP, position: Value, mode: str) -> list[tuple[Value, Value]]:
    """The cells along one axis that a position draws on, with their weights."""
    if mode == "nearest":
        return [(xp.rint(position).astype(dtypes.INT64), 1)]
    floor = xp.floor(position)
    cell, past = floor.astype(dtypes.INT64), position - floor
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
