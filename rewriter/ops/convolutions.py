"""Convolutions, as products of the weights with unfolded windows."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.ir.dtypes import INT32
from onnx_opt.rewriter.ir.info import Info, NotKnownError
from onnx_opt.rewriter.ops.casts import as_type, widened
from onnx_opt.rewriter.ops.products import integer_matmul, matmul, require_equal
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.windows import WindowAttributes, Windows

# Elements of unfolded windows that the host holds at once. It bounds memory and keeps them in cache.
_UNFOLDED = 1 << 20


def per_channel(values: Value, rank: int) -> Value:
    """One value for each channel, or one for all, shaped to broadcast against [N, C, ...]."""
    return values.reshape(math.prod(values.shape), *(1,) * (rank - 2))


def kernel_of(w: Sequence[Dim], kernel_shape: Sequence[int] = ()) -> tuple[int, ...]:
    kernel = tuple(size for size in w[2:] if isinstance(size, int))
    if len(kernel) == len(w[2:]):
        return kernel
    if not kernel_shape:
        raise NotKnownError
    return tuple(kernel_shape)


def conv_shape(x: Info, w: Info, *_: Info | None, group: int = 1, **window: Any) -> Info:
    output = _windows(x.dims, w.dims, group, window).output
    return x.reshaped((x.dims[0], w.dims[0], *output))


@operator("Conv", shape=conv_shape)
def conv(
    xp: XP, x: Value, w: Value, bias: Value = None, *, group: int = 1, **window: Unpack[WindowAttributes]
) -> Value:
    windows, dtype = _windows(x.shape, w.shape, group, window), x.dtype
    y = _convolve(xp, windows.padded(xp, widened(x)), widened(w), group, windows, functools.partial(matmul, xp))
    return as_type(y if bias is None else y + per_channel(widened(bias), y.ndim), dtype)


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
    windows = _windows(x.shape, w.shape, group, window)
    if x_zero is None:
        padded = windows.padded(xp, x)
    else:
        x_zero = x_zero.reshape(())
        padded = windows.padded(xp, x - x_zero) + x_zero  # wraps and wraps back, and padding becomes the zero point
    if w_zero is not None:
        w_zero = xp.broadcast_to(per_channel(w_zero, 2), w.shape[:1]).reshape(group, w.shape[0] // group, 1)
    return _convolve(xp, padded, w, group, windows, functools.partial(integer_matmul, xp, a_zero=w_zero, b_zero=x_zero))


def _windows(x: Shape, w: Shape, group: int, window: Mapping[str, Any]) -> Windows:
    if len(x) != len(w) or len(x) < 3:
        raise ValueError(f"an input of rank {len(x)} and weights of rank {len(w)} cannot be convolved")
    require_equal(x[1], w[1] * group, "the channels of the input and of the weights")
    if isinstance(w[0], int) and w[0] % group:
        raise ValueError(f"{w[0]} filters do not split into {group} groups")
    return Windows.of(x[2:], kernel_of(w, window.get("kernel_shape", ())), **window)


def _convolve(
    xp: XP, padded: Value, w: Value, group: int, windows: Windows, multiply: Callable[[Value, Value], Value]
) -> Value:
    filters = w.reshape(group, w.shape[0] // group, math.prod(w.shape[1:]))
    taps = list(windows.taps(padded))

    def piece(images: slice, rows: slice) -> Value:
        parts = [tap[images, :, rows] for tap in taps]
        count, _, *output = parts[0].shape
        unfolded = parts[0] if len(parts) == 1 else xp.stack(parts, axis=2)
        columns = unfolded.reshape(count, group, filters.shape[2], math.prod(output))
        return multiply(filters, columns).reshape(count, w.shape[0], *output)

    batch, channels, height, *others = taps[0].shape
    row = channels * len(taps) * math.prod(others)
    budget = max(_UNFOLDED, 2 * math.prod(w.shape))
    if xp is not np or len(taps) == 1 or batch * height * row <= budget:
        return piece(slice(None), slice(None))
    images, rows = max(1, budget // (height * row)), max(1, budget // row)
    y = None
    for image in range(0, batch, images):
        for top in range(0, height, rows):
            part = piece(slice(image, image + images), slice(top, top + rows))
            if y is None:
                y = np.empty((batch, w.shape[0], height, *others), part.dtype)
            y[image : image + images, :, top : top + rows] = part
    return y
