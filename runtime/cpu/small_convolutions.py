"""Convolutions so small that working out their windows would take longer than their arithmetic.

A streaming model runs them on one shape again and again. So the windows are laid over the input's positions once, and
each run reads its input through that table.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ops.nn.convolutions import checked_windows, per_channel

# Beyond this many elements, reading through a table is slower than the definition's strided copy.
_LARGEST_TABLE = 1 << 14
_REMEMBERED_SHAPES = 4


def remembering_windows(
    compute: Callable[..., Array], attributes: Mapping[str, Any], w: Array, bias: Array | None = None
) -> Callable[..., Array]:
    """A Conv of these constant weights. `compute` is its definition, which takes every larger input."""

    @functools.lru_cache(maxsize=_REMEMBERED_SHAPES)
    def convolution_for(shape: tuple[int, ...]) -> Callable[[Array], Array]:
        return _through_table(shape, w, bias, attributes) or (lambda x: compute(x, w, bias))

    return lambda x, *_: convolution_for(x.shape)(x)


def _through_table(
    shape: tuple[int, ...], w: Array, bias: Array | None, attributes: Mapping[str, Any]
) -> Callable[[Array], Array] | None:
    group = attributes.get("group", 1)
    windows = checked_windows(shape, w.shape, group, attributes)
    output: Any = windows.output
    size = math.prod(shape)
    cells = math.prod(windows.kernel)
    places = math.prod(output)
    if shape[0] != 1 or not w.size or not 0 < size <= _LARGEST_TABLE or shape[1] * cells * places > _LARGEST_TABLE:
        return None
    # The position after the input's last stands for the padding.
    table = windows.unfolded(windows.padded(np, np.arange(size).reshape(shape), size))
    table = table.reshape(group, w.shape[1] * cells, places)
    filters = w.reshape(group, -1, table.shape[1])
    multiply: Callable[[Array], Array] = functools.partial(np.matmul, filters)
    if filters.shape[1] == 1 < group:  # BLAS would be called for each channel
        table = table.transpose(1, 0, 2).reshape(-1, group * places)
        multiply = functools.partial(np.einsum, "kp,kp->p", filters[:, 0].T.repeat(places, axis=1))
    table = np.ascontiguousarray(table)
    is_padded = bool((table == size).any())
    is_in_order = table.size == size and bool((table.ravel() == np.arange(size)).all())
    zero = np.zeros(1, w.dtype)
    result_shape = (1, w.shape[0], *output)
    addend = None if bias is None else per_channel(bias, len(shape))

    def convolve(x: Array) -> Array:
        if is_in_order:
            columns = x.reshape(table.shape)
        else:
            columns = (np.concatenate((x, zero), axis=None) if is_padded else x).take(table)
        y = multiply(columns).reshape(result_shape)
        if addend is not None:
            y += addend
        return y

    return convolve
