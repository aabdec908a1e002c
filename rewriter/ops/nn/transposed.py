"""Operators that spread windows back over an image."""

import math
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.math.products import matmul, require_equal
from onnx_opt.rewriter.ops.nn.convolutions import kernel_of, per_channel
from onnx_opt.rewriter.ops.nn.windows import WindowAttributes, Windows, split_padding
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import as_sizes


class TransposedAttributes(WindowAttributes, total=False):
    output_padding: Sequence[int]
    output_shape: Sequence[int]


def transposed_windows(
    sizes: Shape,
    kernel: Sequence[int] = (),
    *,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **window: Any,
) -> Windows:
    """The windows of the convolution that is undone: its `sizes` are the result's, and its `output` the input's."""
    layout = Windows.of([dims.unknown() for _ in sizes], kernel, auto_pad=auto_pad, **window)
    wanted = output_shape[-len(sizes) :]  # some exporters include the batch and the channels
    axes: list[tuple[Dim, Dim, Dim]] = []
    for axis, (size, extra) in enumerate(zip(sizes, output_padding or [0] * len(sizes), strict=True)):
        whole = (size - 1) * layout.strides[axis] + layout.spans[axis] + extra
        if wanted:
            axes.append((*split_padding(dims.maximum(0, whole - wanted[axis]), auto_pad), wanted[axis]))
            continue
        before = layout.before[axis]
        after = layout.after[axis]
        if auto_pad.startswith("SAME"):
            before, after = split_padding(dims.maximum(0, whole - size * layout.strides[axis]), auto_pad)
        axes.append((before, after, whole - before - after))
    starts, ends, results = zip(*axes, strict=True)
    return Windows(as_sizes(results), layout.kernel, layout.strides, layout.dilations, starts, ends, tuple(sizes))


def _conv_transpose_shape(x: Info, w: Info, *_: Info | None, group: int = 1, **window: Any) -> Info:
    require_equal(x.dims[1], w.dims[0], "the channels of the input and of the weights")
    windows = transposed_windows(x.dims[2:], kernel_of(w.dims, window.get("kernel_shape", ())), **window)
    return x.reshaped((x.dims[0], w.dims[1] * group, *windows.sizes))


@operator("ConvTranspose", shape=_conv_transpose_shape, widen=True)
def conv_transpose(
    xp: XP, x: Value, w: Value, bias: Value = None, *, group: int = 1, **window: Unpack[TransposedAttributes]
) -> Value:
    windows = transposed_windows(x.shape[2:], w.shape[2:], **window)
    batch, channels = x.shape[:2]
    filters = xp.swapaxes(w.reshape(group, channels // group, math.prod(w.shape[1:])), 1, 2)
    columns = matmul(xp, filters, x.reshape(batch, group, channels // group, math.prod(x.shape[2:])))
    y = _fold(xp, columns, (batch, w.shape[1] * group), windows)
    return y if bias is None else y + per_channel(bias, y.ndim)


def _col2im_shape(x: Info, image_shape: Info, block_shape: Info, **_: object) -> Info:
    return x.reshaped((x.dims[0], x.dims[1] // dims.volume(block_shape.elements), *as_sizes(image_shape.elements)))


@operator("Col2Im", shape=_col2im_shape, host=["image_shape", "block_shape"], widen=True)
def col2im(xp: XP, x: Value, image_shape: Value, block_shape: Value, **window: Unpack[WindowAttributes]) -> Value:
    windows = Windows.of(image_shape.tolist(), block_shape.tolist(), **window)
    return _fold(xp, x, (x.shape[0], x.shape[1] // math.prod(windows.kernel)), windows)


def _max_unpool_shape(x: Info, indices: Info, output_shape: Info | None = None, **window: Any) -> Info:
    if output_shape is not None:
        return x.reshaped(as_sizes(output_shape.elements))
    return x.reshaped((*x.dims[:2], *transposed_windows(x.dims[2:], **window).sizes))


@operator("MaxUnpool", shape=_max_unpool_shape, host=["output_shape"], numpy_only=True)
def max_unpool(
    xp: XP, x: Value, indices: Value, output_shape: Value = None, **window: Unpack[WindowAttributes]
) -> Value:
    if output_shape is None:
        output_shape = (*x.shape[:2], *transposed_windows(x.shape[2:], **window).sizes)
    if indices.shape != x.shape or (indices < 0).any():
        raise ValueError("there must be one index for each value, and none negative")
    y = np.zeros(output_shape, x.dtype)
    y.reshape(-1)[indices.ravel()] = x.ravel()
    return y


def _fold(xp: XP, columns: Value, leading: tuple[int, int], windows: Windows) -> Value:
    """Add each window's cells to the places in the image that the window covers."""
    columns = columns.reshape(*leading, math.prod(windows.kernel), *windows.output)
    extents = map(sum, zip(windows.before, windows.sizes, windows.after, windows.overhang, strict=True))
    padded = xp.zeros((*leading, *extents), dtype=columns.dtype)
    for index, tap in enumerate(windows.taps(padded)):
        tap[...] += columns[:, :, index]
    crops = (slice(start, start + size) for start, size in zip(windows.before, windows.sizes, strict=True))
    return padded[(slice(None), slice(None), *crops)]
