"""Deformable convolution."""

import itertools
import math
from typing import Unpack

import numpy as np

from onnx_opt.rewriter.ir.dtypes import INT64, Array
from onnx_opt.rewriter.ops.math.products import matmul
from onnx_opt.rewriter.ops.nn.convolutions import conv_shape, per_channel
from onnx_opt.rewriter.ops.nn.windows import WindowAttributes, Windows
from onnx_opt.rewriter.ops.registry import XP, Value, operator


@operator("DeformConv", shape=conv_shape, widen=True)
def deform_conv(
    xp: XP,
    x: Value,
    w: Value,
    offset: Value,
    bias: Value = None,
    mask: Value = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Value:
    windows = Windows.of(x.shape[2:], w.shape[2:], **window)
    batch = x.shape[0]
    if tuple(offset.shape[2:]) != windows.output:
        raise ValueError(f"the offsets must have the output's sizes {windows.output}, not {offset.shape[2:]}")
    taps = math.prod(windows.kernel)
    places = math.prod(offset.shape[2:])
    shifts = offset.reshape(batch, offset_group, 1, taps, x.ndim - 2, places)
    points = [
        (shifts[:, :, :, :, axis] + xp.asarray(grid.astype(x.dtype))).reshape(batch, offset_group, 1, taps * places)
        for axis, grid in enumerate(_undeformed(windows, offset.shape[2:]))
    ]
    planes = x.reshape(batch, offset_group, x.shape[1] // offset_group, math.prod(x.shape[2:]))
    columns = _interpolate(xp, planes, x.shape[2:], points)
    if mask is not None:
        columns = columns * mask.reshape(points[0].shape)
    filters = w.reshape(group, w.shape[0] // group, math.prod(w.shape[1:]))
    y = matmul(xp, filters, columns.reshape(batch, group, filters.shape[2], places))
    y = y.reshape(batch, w.shape[0], *windows.output)
    return y if bias is None else y + per_channel(bias, y.ndim)


def _undeformed(windows: Windows, output: tuple[int, ...]) -> list[Array]:
    """For each axis, the coordinate that each cell of the kernel meets in each window."""
    cells, places = (np.indices(shape).reshape(len(shape), -1) for shape in (windows.kernel, output))
    return [
        np.add.outer(cells[axis] * windows.dilations[axis], places[axis] * windows.strides[axis]) - np.asarray(before)
        for axis, before in enumerate(windows.before)
    ]


def _interpolate(xp: XP, planes: Value, sizes: tuple[int, ...], points: list[Value]) -> Value:
    """Multilinear samples of flattened images, which are zero outside."""
    total = 0
    for corner in itertools.product((0, 1), repeat=len(sizes)):
        index = 0
        weight = 1
        for point, step, size in zip(points, corner, sizes, strict=True):
            cell = xp.floor(point) + step
            inside = (cell >= 0) & (cell < size)
            weight = weight * xp.where(inside, 1 - xp.abs(point - cell), 0)
            index = index * size + xp.where(inside, cell, 0).astype(INT64)
        total = total + weight * xp.take_along_axis(planes, index, axis=3)
    return total
