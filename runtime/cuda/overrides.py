"""Operators that are traced differently from their definitions, for speed. Each is tested against its definition."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir.dtypes import FLOAT32, INT32, from_onnx
from onnx_opt.rewriter.ops.math import activations
from onnx_opt.rewriter.ops.math.reductions import extreme
from onnx_opt.rewriter.ops.nn import convolutions, normalization, pooling, transposed
from onnx_opt.rewriter.ops.nn.windows import Windows
from onnx_opt.rewriter.ops.quantized import quantization
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.rewriter.ops.shape_rules import normal_axis
from onnx_opt.rewriter.ops.tensor.casts import as_type, widened
from onnx_opt.runtime.cuda.products import quantized, windows
from onnx_opt.runtime.cuda.trace import operations
from onnx_opt.runtime.cuda.trace.arrays import Traced
from onnx_opt.runtime.cuda.trace.expressions import Apply, Expr, Load, Scalar, UntraceableError
from onnx_opt.runtime.cuda.trace.namespace import Tracer
from onnx_opt.runtime.cuda.trace.sizes import ceil_div
from onnx_opt.runtime.cuda.trace.weights import on_host


def _convolved(xp: Tracer, x: Value, w: Value, dtype: Any, group: int, window: dict[str, Any]) -> Value:
    geometry = windows.Geometry.of(convolutions.checked_windows(x.shape, w.shape, group, window))
    if not x.size or not w.size or 0 in geometry.output:
        return xp.zeros((x.shape[0], w.shape[0], *geometry.output), dtype)
    return Traced(xp, windows.convolve(xp.builder, xp.lift(x), xp.lift(w), group, geometry, dtype))


def _conv(xp: Tracer, x: Value, w: Value, bias: Value = None, *, group: int = 1, **window: Any) -> Value:
    return _with_bias(_convolved(xp, x, w, x.dtype, group, window), bias)


def _conv_transpose(xp: Tracer, x: Value, w: Value, bias: Value = None, *, group: int = 1, **window: Any) -> Value:
    weights, undone = xp.lift(w), transposed.transposed_windows(x.shape[2:], w.shape[2:], **window)
    if not isinstance(weights, Load) or weights.buffer.source is None or not x.size or x.shape[1] != w.shape[0]:
        raise UntraceableError("the weights are not constant")
    return _with_bias(Traced(xp, windows.convolve_transposed(xp.builder, xp.lift(x), weights, group, undone)), bias)


def _with_bias(y: Value, bias: Value) -> Value:
    return y if bias is None else as_type(widened(y) + convolutions.per_channel(widened(bias), y.ndim), y.dtype)


def _conv_integer(xp: Tracer, x: Value, w: Value, *zeros: Value, group: int = 1, **window: Any) -> Value:
    if zeros:
        return convolutions.conv_integer(xp, x, w, *zeros, group=group, **window)
    return _convolved(xp, x, w, INT32, group, window)


def _max_pool(xp: Tracer, x: Value, *, outputs: int, storage_order: int = 0, **window: Any) -> Value:
    if outputs > 1:
        return pooling.max_pool(xp, x, outputs=outputs, storage_order=storage_order, **window)
    geometry = windows.Geometry.of(Windows.of(x.shape[2:], **window))
    return Traced(xp, windows.pool(xp.builder, xp.lift(x), geometry, "maximum", extreme(x.dtype, highest=False)))


def _average_pool(xp: Tracer, x: Value, *, count_include_pad: int = 0, **window: Any) -> Value:
    placed = Windows.of(x.shape[2:], **window)
    counts = pooling.cell_counts(placed, with_padding=bool(count_include_pad)).astype(x.dtype)
    sums = Traced(xp, windows.pool(xp.builder, xp.lift(x), windows.Geometry.of(placed), "add", 0))
    return sums / (counts.flat[0] if np.unique(counts).size == 1 else counts)


def _gelu(xp: Tracer, x: Value, *, approximate: str = "none") -> Value:
    """One function, which a library's epilogue can stand in for."""
    if x.dtype != FLOAT32:
        return activations.gelu(xp, x, approximate=approximate)
    return xp.unary("gelu_tanh" if approximate == "tanh" else "gelu", x)


def _normalizing(definition: Callable[..., Value]) -> Callable[..., Value]:
    """However large its input may be, the result is of the size of its weights, and so can be stored in 16 bits."""

    def normalize(xp: Tracer, x: Value, *weights: Value, **attributes: Any) -> Value:
        results = definition(xp, x, *weights, **attributes)
        y = results[0] if isinstance(results, tuple) else results
        if isinstance(y.expr, Apply):
            y.expr.wide = any(xp.lift(weight).wide for weight in weights if weight is not None)
        return results

    return normalize


def _dequantize(xp: Tracer, x: Value, scale: Value, zero: Value = None, **attributes: int) -> Value:
    """One function, which products recognize."""
    if x.dtype.itemsize > 1:
        return quantization.dequantize_linear(xp, x, scale, zero, **attributes)
    axis, block = attributes.get("axis", 1), attributes.get("block_size", 0)

    def spread(values: Value) -> Expr:
        if block and values.size > 1:
            along = normal_axis(axis, x.ndim)
            if values.shape != tuple(ceil_div(n, block) if at == along else n for at, n in enumerate(x.shape)):
                raise ValueError("there must be one scale for each block")
            return quantized.in_blocks(operations.movable(xp.builder, xp.lift(values)), along, block, x.shape)
        return operations.broadcast(xp.builder, xp.lift(quantization.spread(xp, values, x.shape, axis)), x.shape)

    known = zero if isinstance(zero, np.ndarray | None) else on_host(zero.expr)
    symmetric = zero is None or (known is not None and not known.view(np.uint8).any())
    codes = operations.movable(xp.builder, xp.lift(x)) if isinstance(scale, Traced) else xp.lift(x)
    y = quantized.dequantized(codes, spread(scale), Scalar(0, FLOAT32, x.shape) if symmetric else spread(zero))
    wanted = attributes.get("output_dtype")
    return Traced(xp, y).astype(from_onnx(wanted) if wanted else scale.dtype)


OVERRIDES: dict[str, Callable[..., Value]] = {
    "AveragePool": _average_pool,
    "Conv": _conv,
    "ConvInteger": _conv_integer,
    "ConvTranspose": _conv_transpose,
    "DequantizeLinear": _dequantize,
    "Gelu": _gelu,
    "LayerNormalization": _normalizing(normalization.layer_normalization),
    "MaxPool": _max_pool,
    "RMSNormalization": _normalizing(normalization.rms_normalization),
}
