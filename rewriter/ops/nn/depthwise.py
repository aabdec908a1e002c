"""Convolutions with one filter for each channel, on the host. Unfolded, they make products too thin for BLAS."""

import functools
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ops.nn.windows import Windows

# Narrower rows, or fewer outputs in a channel, leave too little work in each call of BLAS.
_NARROWEST_ROW = 24
_FEWEST_OUTPUTS = 96
_ROWS_AT_ONCE = 6
# Elements of shifted copies that are held at once, which keeps them in cache.
_SHIFTED = 1 << 17


def depthwise(x: Array, w: Array, windows: Windows) -> Array:
    output: Any = windows.output
    if x.ndim == 4 and x.size and output[1] >= _NARROWEST_ROW and output[0] * output[1] >= _FEWEST_OUTPUTS:
        y = _as_banded_products(x, w, windows)
        flat = y.reshape(-1)
        if np.isfinite(flat.dot(flat)):  # the zeros of a band would spread an infinity or a NaN to other rows
            return y
    return _as_vector_sums(x, w, windows)


def _as_vector_sums(x: Array, w: Array, windows: Windows) -> Array:
    """With channels last, each cell of the kernel adds one long vector to another."""
    kernel = list(range(2, x.ndim))
    output = list(range(x.ndim, 2 * x.ndim - 2))
    padded = _channels_last(windows.padded(np, x))
    filters = _channels_last(w.swapaxes(0, 1))[0]
    y: Array = np.einsum(windows.unfolded(padded), [0, 1, *kernel, *output], filters, [1, *kernel], [0, 1, *output])
    return y


def _channels_last(x: Array) -> Array:
    """The same array, with its channels adjacent in memory."""
    inward = (0, *range(2, x.ndim), 1)
    back = (0, x.ndim - 1, *range(1, x.ndim - 1))
    return np.ascontiguousarray(x.transpose(inward)).transpose(back)


def _as_banded_products(x: Array, w: Array, windows: Windows) -> Array:
    """A few rows of output are a banded matrix of the filter, times the input's rows in each sideways shift."""
    batch, channels, height, width = x.shape
    geometry: Any = windows
    rows, columns = geometry.output
    shifts = windows.kernel[1]
    tiles = -(-rows // _ROWS_AT_ONCE)
    tile = -(-rows // tiles)
    reach = (tile - 1) * windows.strides[0] + windows.spans[0]
    top = geometry.before[0]
    skipped = 0
    if tiles == 1:  # the rows of padding add nothing, and in a low image they are most of the rows
        skipped = top
        reach = max(min(reach - top, height), 1)
        top = 0
    advance = tile * windows.strides[0]
    padded_height = max((tiles - 1) * advance + reach, top + height)
    left = geometry.before[1]
    cells = _band_cells(tile, reach, skipped, windows.kernel[0], windows.strides[0], windows.dilations[0])
    filters = np.concatenate([w[:, 0], np.zeros((channels, 1, shifts), w.dtype)], axis=1)
    bands = filters.take(cells, axis=1).reshape(channels, 1, tile, reach * shifts)

    group = max(1, min(channels, _SHIFTED // (batch * padded_height * shifts * columns)))
    padded = np.zeros((batch, group, padded_height, left + width + geometry.after[1]), x.dtype)
    shifted = np.empty((batch, group, padded_height, shifts, columns), x.dtype)
    sideways = windows.dilations[1] * x.itemsize, windows.strides[1] * x.itemsize
    every_shift = np.ndarray(shifted.shape, x.dtype, padded, 0, (*padded.strides[:3], *sideways))
    steps = (*shifted.strides[:2], advance * shifted.strides[2], *shifted.strides[3:])
    matrices = np.ndarray((batch, group, tiles, reach * shifts, columns), x.dtype, shifted, 0, steps)
    y = np.empty((batch, channels, tiles, tile, columns), x.dtype)
    for first in range(0, channels, group):
        part = slice(first, first + group)
        count = min(group, channels - first)
        padded[:, :count, top : top + height, left : left + width] = x[:, part]
        shifted[:, :count] = every_shift[:, :count]
        np.matmul(bands[part], matrices[:, :count], out=y[:, part])
    return np.ascontiguousarray(y.reshape(batch, channels, tiles * tile, columns)[:, :, :rows])


@functools.lru_cache(maxsize=256)
def _band_cells(tile: int, reach: int, skipped: int, kernel: int, stride: int, dilation: int) -> Array:
    """For each output row and input row, the row of the kernel that joins them, or `kernel` if none does."""
    distance = np.arange(skipped, skipped + reach) - stride * np.arange(tile)[:, None]
    is_met = (distance >= 0) & (distance % dilation == 0) & (distance // dilation < kernel)
    return np.where(is_met, distance // dilation, kernel)
