"""Conversions between real and quantized values."""

import math

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32, INT8, INT32, UINT8, DType
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.blocks import blockwise
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import normal_axis
from onnx_opt.rewriter.ops.tensor.casts import as_type, to_small_float, widened


def spread(xp: XP, values: Value, shape: tuple[int, ...], axis: int, block_size: int = 0) -> Value:
    """Scales or zero points, for the tensor, an axis or blocks, in a form that broadcasts to `shape`."""
    if math.prod(values.shape) == 1:
        return values.reshape(())
    axis = normal_axis(axis, len(shape)) if len(shape) != 1 else 0
    size = shape[axis]
    leading = shape[:axis]
    trailing = shape[axis + 1 :]
    expected = (*leading, dims.ceil_div(size, block_size), *trailing) if block_size else (size,)
    if tuple(values.shape) != expected:
        raise ValueError(f"scales and zero points must have shape {expected}, not {values.shape}")
    if not block_size:
        return values.reshape(size, *(1,) * len(trailing))
    blocks = values.shape[axis]
    block_size = min(block_size, size)
    repeated = xp.broadcast_to(xp.expand_dims(values, axis + 1), (*leading, blocks, block_size, *trailing))
    return repeated.reshape(*leading, blocks * block_size, *trailing)[(slice(None),) * axis + (slice(size),)]


def to_integers(xp: XP, steps: Value, zero: Value, dtype: DType) -> Value:
    """Round to the nearest even, add the zero point and saturate."""
    if dtype in (INT8, UINT8) and (fused := getattr(xp, "to_bytes", None)):
        return fused(steps, zero, dtype)
    limits = dtypes.limits(dtype)
    rounded = xp.rint(steps)
    if limits.bits > 16:
        rounded = rounded.astype(dtypes.FLOAT64)
    if zero is not None:
        rounded = rounded + as_type(zero, rounded.dtype)
    return xp.clip(rounded, limits.min, limits.max).astype(dtype)


def _quantize_shape(x: Info, scale: Info, zero: Info | None = None, *, output_dtype: int = 0, **_: object) -> Info:
    if zero is not None:
        return Info(zero.dtype, x.shape)
    return Info(dtypes.from_onnx(output_dtype) if output_dtype else UINT8, x.shape)


@operator("QuantizeLinear", domain="com.microsoft", shape=_quantize_shape)
@operator("QuantizeLinear", shape=_quantize_shape)
def quantize_linear(
    xp: XP,
    x: Value,
    scale: Value,
    zero: Value = None,
    *,
    opset: int = 1,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    if zero is not None:
        dtype = zero.dtype
    elif output_dtype:
        dtype = dtypes.from_onnx(output_dtype)
    else:
        dtype = UINT8
    if precision:
        division = dtypes.from_onnx(precision)
    else:
        division = scale.dtype if opset >= 23 and scale.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) else FLOAT32
    scale = spread(xp, widened(as_type(widened(scale), division)), x.shape, axis, block_size)
    steps = widened(as_type(widened(as_type(x, division)) / scale, division))
    if zero is not None:
        zero = spread(xp, zero, x.shape, axis, block_size)
    if dtypes.is_integer(dtype):
        return to_integers(xp, steps, zero, dtype)
    if zero is not None:
        steps = steps + widened(zero)
    return to_small_float(xp, steps, dtype, saturate=saturate, opset=opset)


def _dequantize_shape(x: Info, scale: Info, *_: Info | None, output_dtype: int = 0, **__: object) -> Info:
    return Info(dtypes.from_onnx(output_dtype) if output_dtype else scale.dtype, x.shape)


@operator("DequantizeLinear", domain="com.microsoft", shape=_dequantize_shape)
@operator("DequantizeLinear", shape=_dequantize_shape)
def dequantize_linear(
    xp: XP, x: Value, scale: Value, zero: Value = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    exact = INT32 if x.dtype == INT32 else FLOAT32
    steps = as_type(x, exact)
    if zero is not None:
        steps = steps - spread(xp, as_type(zero, exact), x.shape, axis, block_size)
    y = as_type(steps, FLOAT32) * spread(xp, widened(scale), x.shape, axis, block_size)
    return as_type(y, dtypes.from_onnx(output_dtype) if output_dtype else scale.dtype)


def _dynamic_shape(x: Info) -> tuple[Info, Info, Info]:
    return Info(UINT8, x.shape), Info(FLOAT32, ()), Info(UINT8, ())


@operator("DynamicQuantizeLinear", shape=_dynamic_shape)
def dynamic_quantize_linear(xp: XP, x: Value) -> tuple[Value, Value, Value]:
    x = widened(x)
    sample = xp.zeros((1,), dtype=x.dtype) if 0 in x.shape else x
    low = xp.minimum(xp.min(sample), 0)
    high = xp.maximum(xp.max(sample), 0)
    scale = xp.where(high == low, 1, (high - low) / 255)
    zero = to_integers(xp, -low / scale, None, UINT8)
    return blockwise(xp, lambda part: to_integers(xp, part / scale, zero, UINT8), x), scale, zero
