"""Products and convolutions that take and give quantized values."""

from typing import Any, Unpack

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.math.products import integer_matmul, matmul, product_shape
from onnx_opt.rewriter.ops.nn.convolutions import conv_integer, conv_shape, per_channel
from onnx_opt.rewriter.ops.nn.windows import WindowAttributes
from onnx_opt.rewriter.ops.quantized.quantization import to_integers
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.tensor.casts import to_small_float, widened


def per_row(values: Value) -> Value:
    """A scale or zero point of a product's left side, shaped to broadcast against it."""
    if tuple(values.shape) == (1,):
        return values.reshape(())
    return values.reshape(*values.shape, 1) if values.ndim == 1 else values


def _qlinear_conv_shape(*inputs: Any, **attributes: Any) -> Info:
    return Info(inputs[7].dtype, conv_shape(inputs[0], inputs[3], **attributes).shape)


@operator("QLinearConv", shape=_qlinear_conv_shape)
def qlinear_conv(
    xp: XP,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value = None,
    *,
    group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Value:
    sums = conv_integer(xp, x, w, x_zero, w_zero, group=group, **window)
    if bias is not None:
        sums = sums + per_channel(bias, x.ndim)
    factor = per_channel(x_scale * w_scale / y_scale, x.ndim)
    return to_integers(xp, sums.astype(FLOAT32) * factor, y_zero.reshape(()), y_zero.dtype)


def _qlinear_matmul_shape(*inputs: Info) -> Info:
    return Info(inputs[7].dtype, product_shape(inputs[0].dims, inputs[3].dims))


@operator("QLinearMatMul", shape=_qlinear_matmul_shape)
def qlinear_matmul(
    xp: XP,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
    *,
    opset: int,
) -> Value:
    if dtypes.is_integer(a.dtype) and dtypes.is_integer(b.dtype):
        sums = integer_matmul(xp, a, b, a_zero, b_zero).astype(FLOAT32)
    else:
        left = a.astype(FLOAT32) - per_row(a_zero).astype(FLOAT32)
        sums = matmul(xp, left, b.astype(FLOAT32) - b_zero.astype(FLOAT32))
    steps = sums * (per_row(widened(a_scale)) * widened(b_scale) / per_row(widened(y_scale)))
    if dtypes.is_integer(y_zero.dtype):
        y = to_integers(xp, steps, per_row(y_zero), y_zero.dtype)
    else:
        y = to_small_float(xp, steps + widened(per_row(y_zero)), y_zero.dtype, saturate=1, opset=opset)
    return y.reshape(sums.shape)
