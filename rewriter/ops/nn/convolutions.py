"""Convolutions, as products of the weights with unfolded windows."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from onnx_opt.rewriter.ir.dims import Dim, Shape, Sym
from onnx_opt.rewriter.ir.dtypes import INT32
from onnx_opt.rewriter.ir.info import Info, NotKnownError
from onnx_opt.rewriter.ops.math.products import integer_matmul, matmul, require_equal
from onnx_opt.rewriter.ops.nn.depthwise import depthwise
from onnx_opt.rewriter.ops.nn.windows import WindowAttributes, Windows
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.tensor.casts import as_type, widened

# Elements of unfolded windows that the host holds at once. It bounds memory and keeps them in cache.
_UNFOLDED = 1 << 19
_FEW_PLACES = 16


def per_channel(values: Value, rank: int) -> Value:
    """One value for each channel, or one for all, shaped to broadcast against [N, C, ...]."""
    return values.reshape(math.prod(values.shape), *(1,) * (rank - 2))


def kernel_of(w: Sequence[Dim], kernel_shape: Sequence[int] = ()) -> tuple[int, ...]:
    kernel = tuple([int(size) for size in w[2:] if not isinstance(size, Sym)])
    if len(kernel) == len(w[2:]):
        return kernel
    if not kernel_shape:
        raise NotKnownError
    return tuple(kernel_shape)


def conv_shape(x: Info, w: Info, *_: Info | None, group: int = 1, **window: Any) -> Info:
    output = checked_windows(x.dims, w.dims, group, window).output
    return x.reshaped((x.dims[0], w.dims[0], *output))


@operator("Conv", shape=conv_shape)
def conv(
    xp: XP, x: Value, w: Value, bias: Value = None, *, group: int = 1, **window: Unpack[WindowAttributes]
) -> Value:
    windows = checked_windows(x.shape, w.shape, group, window)
    dtype = x.dtype
    x = widened(x)
    w = widened(w)
    if xp is np and group == w.shape[0] == x.shape[1] > 1:
        y = depthwise(x, w, windows)
    else:
        multiply = _host_product if xp is np and x.dtype.kind == "f" else functools.partial(matmul, xp)
        y = _convolve(xp, windows.padded(xp, x), w, group, windows, multiply)
    if bias is not None:
        y = np.add(y, per_channel(bias, y.ndim), out=y) if xp is np else y + per_channel(widened(bias), y.ndim)
    return as_type(y, dtype)


def _conv_integer_shape(x: Info, w: Info, *_: Info | None, group: int = 1, **window: Unpack[WindowAttributes]) -> Info:
    return Info(INT32, conv_shape(x, w, group=group, **window).shape)


@operator("ConvInteger", shape=_conv_integer_shape)
def conv_integer(
    xp: XP,
    x: Value,
    w: Value,
    x_zero: Value = None,
    w_zero: Value = None,
    *,
    group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Value:
    windows = checked_windows(x.shape, w.shape, group, window)
    if x_zero is None:
        padded = windows.padded(xp, x)
    else:
        x_zero = x_zero.reshape(())
        padded = windows.padded(xp, x - x_zero) + x_zero  # wraps and wraps back, and padding becomes the zero point
    if w_zero is not None:
        w_zero = xp.broadcast_to(per_channel(w_zero, 2), w.shape[:1]).reshape(group, w.shape[0] // group, 1)
    return _convolve(xp, padded, w, group, windows, functools.partial(integer_matmul, xp, a_zero=w_zero, b_zero=x_zero))


def checked_windows(x: Shape, w: Shape, group: int, window: Mapping[str, Any]) -> Windows:
    if len(x) != len(w) or len(x) < 3:
        raise ValueError(f"an input of rank {len(x)} and weights of rank {len(w)} cannot be convolved")
    require_equal(x[1], w[1] * group, "the channels of the input and of the weights")
    if isinstance(w[0], int) and w[0] % group:
        raise ValueError(f"{w[0]} filters do not split into {group} groups")
    return Windows.of(x[2:], kernel_of(w, window.get("kernel_shape", ())), **window)


def _convolve(
    xp: XP, padded: Value, w: Value, group: int, windows: Windows, multiply: Callable[[Value, Value], Value]
) -> Value:
    def product(unfolded: Value) -> Value:
        count = unfolded.shape[0]
        output = unfolded.shape[-len(windows.kernel) :]
        columns = unfolded.reshape(count, group, filters.shape[2], math.prod(output))
        return multiply(filters, columns).reshape(count, w.shape[0], *output)

    filters = w.reshape(group, w.shape[0] // group, math.prod(w.shape[1:]))
    if xp is not np:
        return product(xp.stack(list(windows.taps(padded)), axis=2))
    unfolded = windows.unfolded(padded)
    batch = padded.shape[0]
    height = unfolded.shape[padded.ndim]
    budget = max(_UNFOLDED, 2 * w.size)
    if unfolded.size <= max(budget, padded.size):
        return product(unfolded)
    image = unfolded.size // batch
    images = max(1, budget // image)
    rows = max(1, budget * height // image)
    y = None
    for first, top in itertools.product(range(0, batch, images), range(0, height, rows)):
        part = product(
            unfolded[(slice(first, first + images), *(slice(None),) * (padded.ndim - 1), slice(top, top + rows))]
        )
        if y is None:
            y = np.empty((batch, w.shape[0], height, *part.shape[3:]), part.dtype)
        y[first : first + images, :, top : top + rows] = part
    return y


def _host_product(filters: Value, columns: Value) -> Value:
    """[groups, filters, depth] times [batch, groups, depth, places]."""
    batch, groups, depth, places = columns.shape
    if batch == 1 or places >= _FEW_PLACES:
        return np.matmul(filters, columns)
    # BLAS would read all the filters again for the few places of each image.
    rows = columns.transpose(1, 0, 3, 2).reshape(groups, batch * places, depth)
    y = np.matmul(rows, filters.transpose(0, 2, 1)).reshape(groups, batch, places, filters.shape[1])
    return np.ascontiguousarray(y.transpose(1, 0, 3, 2))
