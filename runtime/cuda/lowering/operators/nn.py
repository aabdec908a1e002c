"""Layers whose lowering is quicker than their traced definition would be."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Shape
from onnx_opt.rewriter.ir.dtypes import FLOAT32, INT32, DType, from_onnx
from onnx_opt.rewriter.ops.math import activations
from onnx_opt.rewriter.ops.math.reductions import extreme
from onnx_opt.rewriter.ops.nn import convolutions, pooling, transposed
from onnx_opt.rewriter.ops.nn.windows import Windows
from onnx_opt.rewriter.ops.quantized import quantization
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.rewriter.ops.shape_rules import normal_axis
from onnx_opt.rewriter.ops.tensor.casts import as_type, widened
from onnx_opt.runtime.cuda.ir.expressions import DeclinedError, Expr, Load, Scalar
from onnx_opt.runtime.cuda.ir.weights import is_weight, on_host
from onnx_opt.runtime.cuda.lowering import operations, quantized, windows
from onnx_opt.runtime.cuda.lowering.arrays import Traced
from onnx_opt.runtime.cuda.lowering.namespace import Tracer
from onnx_opt.runtime.cuda.lowering.registry import lowering


@lowering("Conv")
def conv(xp: Tracer, x: Value, w: Value, bias: Value = None, *, group: int = 1, **window: Any) -> Value:
    return _with_bias(_convolved(xp, x, w, x.dtype, group, window), bias)


@lowering("ConvInteger")
def conv_integer(xp: Tracer, x: Value, w: Value, *zeros: Value, group: int = 1, **window: Any) -> Value:
    if zeros:
        xp.builder.note("a convolution with zero points that are computed copies its windows out")
        return convolutions.conv_integer(xp, x, w, *zeros, group=group, **window)
    return _convolved(xp, x, w, INT32, group, window)


@lowering("ConvTranspose")
def conv_transpose(xp: Tracer, x: Value, w: Value, bias: Value = None, *, group: int = 1, **window: Any) -> Value:
    weights = xp.lift(w)
    if not isinstance(weights, Load) or not is_weight(weights) or not x.size:
        raise DeclinedError("its weights are not constant, or its input is empty")
    image = _with_channels(xp, x, weights.shape[0])
    undone = transposed.transposed_windows(image.shape[2:], w.shape[2:], **window)
    return _with_bias(Traced(xp, windows.convolve_transposed(xp.builder, image, weights, group, undone)), bias)


def _convolved(xp: Tracer, x: Value, w: Value, dtype: DType, group: int, window: dict[str, Any]) -> Value:
    filters = xp.lift(w)
    filters = operations.relabelled(xp.builder, filters, tuple(map(xp.env.pin, filters.shape)))
    placed = convolutions.checked_windows(xp.lift(x).shape, filters.shape, group, window)
    image = _with_channels(xp, x, filters.shape[1] * group)
    geometry = windows.Geometry.of(xp.env, placed)
    if not image.size or not filters.size or 0 in geometry.output:
        return xp.zeros((image.shape[0], filters.shape[0], *geometry.output), dtype)
    return Traced(xp, windows.convolve(xp.builder, image, filters, group, geometry, dtype))


def _with_channels(xp: Tracer, x: Value, channels: dims.Dim) -> Expr:
    image = xp.lift(x)
    return operations.conformed(xp.builder, image, (image.shape[0], channels, *image.shape[2:]), "the input")


def _with_bias(y: Value, bias: Value) -> Value:
    return y if bias is None else as_type(widened(y) + convolutions.per_channel(widened(bias), y.ndim), y.dtype)


@lowering("MaxPool")
def max_pool(xp: Tracer, x: Value, *, outputs: int, storage_order: int = 0, **window: Any) -> Value:
    image = xp.lift(x)
    if outputs > 1:
        known: Shape = (*image.shape[:2], *map(xp.env.pin, image.shape[2:]))
        x = Traced(xp, operations.relabelled(xp.builder, image, known))
        return pooling.max_pool(xp, x, outputs=outputs, storage_order=storage_order, **window)
    geometry = windows.Geometry.of(xp.env, Windows.of(image.shape[2:], **window))
    return Traced(xp, windows.pool(xp.builder, image, geometry, "maximum", extreme(x.dtype, highest=False)))


@lowering("AveragePool")
def average_pool(xp: Tracer, x: Value, *, count_include_pad: int = 0, **window: Any) -> Value:
    placed = Windows.of(xp.lift(x).shape[2:], **window)
    geometry = windows.Geometry.of(xp.env, placed)
    sums = Traced(xp, windows.pool(xp.builder, xp.lift(x), geometry, "add", 0))
    if dims.is_static(placed.sizes):
        counts = pooling.cell_counts(placed, with_padding=bool(count_include_pad)).astype(x.dtype)
        return sums / (counts.flat[0] if np.unique(counts).size == 1 else counts)
    if not window.get("ceil_mode") and (count_include_pad or not any(placed.pads)):
        return sums / math.prod(placed.kernel)
    if count_include_pad and max(placed.dilations) > 1:
        raise DeclinedError("whether its result is defined depends on its sizes")
    factors = [_cells_counted(xp, placed, axis, with_padding=bool(count_include_pad)) for axis in range(x.ndim - 2)]
    return sums / functools.reduce(operator.mul, factors).astype(x.dtype)


def _cells_counted(xp: Tracer, placed: Windows, axis: int, *, with_padding: bool) -> Value:
    """Along one axis, as `pooling.cell_counts` has them."""
    first = 0 if with_padding else placed.before[axis]
    end = placed.before[axis] + placed.sizes[axis] + (placed.after[axis] if with_padding else 0)
    starts = xp.arange(placed.output[axis]) * placed.strides[axis]
    gap = placed.dilations[axis]
    skipped, reached = (
        xp.clip(xp.subtract(edge + gap - 1, starts) // gap, 0, placed.kernel[axis]) for edge in (first, end)
    )
    return xp.in_memory((reached - skipped).astype(INT32)).reshape(-1, *[1] * (len(placed.sizes) - 1 - axis))


@lowering("Gelu")
def gelu(xp: Tracer, x: Value, *, approximate: str = "none") -> Value:
    """One function, which a library's epilogue can stand in for."""
    if x.dtype != FLOAT32:
        return activations.gelu(xp, x, approximate=approximate)
    return xp.unary("gelu_tanh" if approximate == "tanh" else "gelu", x)


@lowering("DequantizeLinear")
def dequantize_linear(xp: Tracer, x: Value, scale: Value, zero: Value = None, **attributes: int) -> Value:
    """One function, which products recognize."""
    if x.dtype.itemsize > 1:
        return quantization.dequantize_linear(xp, x, scale, zero, **attributes)
    axis = attributes.get("axis", 1)
    block = attributes.get("block_size", 0)
    codes = operations.movable(xp.builder, xp.lift(x)) if isinstance(scale, Traced) else xp.lift(x)
    shape = codes.shape

    def spread(values: Value) -> Expr:
        if not block or xp.lift(values).size == 1:
            return operations.broadcast(xp.builder, xp.lift(quantization.spread(xp, values, x.shape, axis)), shape)
        along = normal_axis(axis, x.ndim)
        blocks = tuple(dims.ceil_div(size, block) if at == along else size for at, size in enumerate(shape))
        each = operations.conformed(xp.builder, xp.lift(values), blocks, "the scales and zero points of the blocks")
        return quantized.in_blocks(operations.movable(xp.builder, each), along, block, shape)

    known = zero if isinstance(zero, np.ndarray | None) else on_host(zero.expr)
    symmetric = zero is None or (known is not None and not known.view(np.uint8).any())
    y = quantized.dequantized(codes, spread(scale), Scalar(0, FLOAT32, shape) if symmetric else spread(zero))
    wanted = attributes.get("output_dtype")
    return Traced(xp, y).astype(from_onnx(wanted) if wanted else scale.dtype)
