"""Operators on 8-bit values."""

from collections.abc import Callable
from typing import Any, TypedDict, Unpack

from onnx_opt.rewriter.ir.dtypes import FLOAT32, INT32, DType
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.math.activations import leaky_relu, sigmoid
from onnx_opt.rewriter.ops.math.products import gemm_shape, integer_matmul, product_shape
from onnx_opt.rewriter.ops.microsoft.domain import microsoft, plus
from onnx_opt.rewriter.ops.microsoft.fused import embed_layer_normalization
from onnx_opt.rewriter.ops.nn.pooling import PoolAttributes, average_pool, global_average_pool, global_shape, pool_shape
from onnx_opt.rewriter.ops.nn.recurrent import (
    LSTM_ACTIVATIONS,
    RecurrentAttributes,
    lstm_step,
    recurrent_shape,
    run_layer,
)
from onnx_opt.rewriter.ops.nn.softmax import along_rows, softmax
from onnx_opt.rewriter.ops.quantized.quantization import dequantize_linear, dynamic_quantize_linear, to_integers
from onnx_opt.rewriter.ops.registry import XP, ShapeRule, Value
from onnx_opt.rewriter.ops.shape_rules import broadcasting, like_first, normal_axis
from onnx_opt.rewriter.ops.tensor.casts import as_type, widened


def _quantized(xp: XP, x: Value, scale: Value, zero: Value, dtype: DType) -> Value:
    return to_integers(xp, x / scale.reshape(()), None if zero is None else zero.reshape(()), dtype)


def _binary_shape(a: Info, a_scale: Info, a_zero: Info | None, b: Info, *_: Info | None) -> Info:
    return broadcasting(a, b)


def _define_binary(name: str, function: str) -> None:
    @microsoft(name, shape=_binary_shape)
    def compute(
        xp: XP,
        a: Value,
        a_scale: Value,
        a_zero: Value,
        b: Value,
        b_scale: Value,
        b_zero: Value,
        y_scale: Value,
        y_zero: Value = None,
    ) -> Value:
        y = getattr(xp, function)(dequantize_linear(xp, a, a_scale, a_zero), dequantize_linear(xp, b, b_scale, b_zero))
        return _quantized(xp, y, y_scale, y_zero, a.dtype)


_define_binary("QLinearAdd", "add")
_define_binary("QLinearMul", "multiply")


def _in_floats(
    xp: XP,
    function: Callable[[Value], Value],
    x: Value,
    scale: Value,
    zero: Value,
    y_scale: Value,
    y_zero: Value = None,
) -> Value:
    return _quantized(xp, function(dequantize_linear(xp, x, scale, zero)), y_scale, y_zero, x.dtype)


@microsoft("QLinearSigmoid", shape=like_first)
def qlinear_sigmoid(xp: XP, *inputs: Value) -> Value:
    return _in_floats(xp, lambda x: sigmoid(xp, x), *inputs)


@microsoft("QLinearLeakyRelu", shape=like_first)
def qlinear_leaky_relu(xp: XP, *inputs: Value, alpha: float = 0.01) -> Value:
    return _in_floats(xp, lambda x: leaky_relu(xp, x, alpha=alpha), *inputs)


class _SoftmaxAttributes(TypedDict):
    opset: int  # that of the Softmax which was replaced; a parameter of this name would receive the node's own


@microsoft("QLinearSoftmax", shape=like_first)
def qlinear_softmax(xp: XP, *inputs: Value, axis: int = -1, **attributes: Unpack[_SoftmaxAttributes]) -> Value:
    return _in_floats(xp, lambda x: along_rows(softmax, xp, x, axis, attributes["opset"]), *inputs)


def _either_layout_shape(rule: Callable[..., Info]) -> ShapeRule:
    def shape(x: Info, *_: Info | None, channels_last: int = 0, **attributes: Any) -> Info:
        if not channels_last:
            return rule(x, **attributes)
        batch, channels, *sizes = rule(x.reshaped((x.dims[0], x.dims[-1], *x.dims[1:-1])), **attributes).dims
        return x.reshaped((batch, *sizes, channels))

    return shape


def _pooled(xp: XP, pool: Callable[[Value], Value], channels_last: int, x: Value, *parameters: Value) -> Value:
    if not channels_last:
        return _in_floats(xp, pool, x, *parameters)
    return xp.moveaxis(_in_floats(xp, pool, xp.moveaxis(x, -1, 1), *parameters), 1, -1)


@microsoft("QLinearAveragePool", shape=_either_layout_shape(pool_shape))
def qlinear_average_pool(
    xp: XP, *inputs: Value, channels_last: int = 0, count_include_pad: int = 0, **window: Unpack[PoolAttributes]
) -> Value:
    def pool(x: Value) -> Value:
        return average_pool(xp, x, count_include_pad=count_include_pad, **window)

    return _pooled(xp, pool, channels_last, *inputs)


@microsoft("QLinearGlobalAveragePool", shape=_either_layout_shape(global_shape))
def qlinear_global_average_pool(xp: XP, *inputs: Value, channels_last: int = 0) -> Value:
    return _pooled(xp, lambda x: global_average_pool(xp, x), channels_last, *inputs)


def _concat_shape(y_scale: Info, y_zero: Info, *inputs: Info, axis: int) -> Info:
    shape = list(inputs[0].dims)
    axis = normal_axis(axis, inputs[0].rank)
    shape[axis] = sum(x.dims[axis] for x in inputs[::3])
    return y_zero.reshaped(shape)


@microsoft("QLinearConcat", shape=_concat_shape)
def qlinear_concat(xp: XP, y_scale: Value, y_zero: Value, *inputs: Value, axis: int) -> Value:
    parts = [dequantize_linear(xp, *inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return _quantized(xp, xp.concatenate(parts, axis=axis), y_scale, y_zero, y_zero.dtype)


def _where_shape(condition: Info, *inputs: Info) -> Info:
    return broadcasting(inputs[0], inputs[3], condition)


@microsoft("QLinearWhere", shape=_where_shape)
def qlinear_where(xp: XP, condition: Value, *inputs: Value) -> Value:
    y_scale, y_zero = inputs[6:]
    y = xp.where(condition, dequantize_linear(xp, *inputs[:3]), dequantize_linear(xp, *inputs[3:6]))
    return _quantized(xp, y, y_scale, y_zero, y_zero.dtype)


def _qgemm_shape(*inputs: Any, **attributes: Any) -> Info:
    dtype = inputs[8].dtype if len(inputs) > 8 else FLOAT32
    return Info(dtype, gemm_shape(inputs[0], inputs[3], **attributes).shape)


@microsoft("QGemm", shape=_qgemm_shape)
def qgemm(
    xp: XP,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value = None,
    y_scale: Value = None,
    y_zero: Value = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a = a.transpose(1, 0) if transA else a
    b = b.transpose(1, 0) if transB else b
    sums = plus(integer_matmul(xp, a, b, a_zero, b_zero), c).astype(FLOAT32)
    factor = alpha * a_scale * b_scale
    if y_zero is None:
        return sums * factor
    return to_integers(xp, sums * (factor / y_scale), y_zero, y_zero.dtype)


def _float_product_shape(a: Info, b: Info, scale: Info, *_: Info | None) -> Info:
    return scale.reshaped(product_shape(a.dims, b.dims))


@microsoft("MatMulIntegerToFloat", shape=_float_product_shape)
def matmul_integer_to_float(
    xp: XP,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value = None,
    b_zero: Value = None,
    bias: Value = None,
) -> Value:
    y = integer_matmul(xp, a, b, a_zero, b_zero).astype(FLOAT32) * (widened(a_scale) * widened(b_scale))
    return as_type(y if bias is None else y + widened(bias), a_scale.dtype)


@microsoft("DynamicQuantizeMatMul", shape=_float_product_shape)
def dynamic_quantize_matmul(
    xp: XP, a: Value, b: Value, b_scale: Value, b_zero: Value = None, bias: Value = None
) -> Value:
    steps, a_scale, a_zero = dynamic_quantize_linear(xp, a)
    return as_type(matmul_integer_to_float(xp, steps, b, a_scale, b_scale, a_zero, b_zero, bias), a.dtype)


def _lstm_shape(x: Info, w: Info, r: Info, *_: Info | None, **__: object) -> tuple[Info, ...]:
    return recurrent_shape(x, w, r.reshaped((r.dims[0], r.dims[2], r.dims[1])))


@microsoft("DynamicQuantizeLSTM", shape=_lstm_shape)
def dynamic_quantize_lstm(
    xp: XP, x: Value, *inputs: Value, input_forget: int = 0, **attributes: Unpack[RecurrentAttributes]
) -> tuple[Value, ...]:
    def real(steps: Value, scale: Value, zero: Value) -> Value:
        shape = (steps.shape[0], 1, scale.shape[1] if scale.ndim == 2 else 1)
        return xp.swapaxes((steps.astype(FLOAT32) - zero.astype(FLOAT32).reshape(shape)) * scale.reshape(shape), 1, 2)

    def coarsen(values: Value) -> Value:
        return dequantize_linear(xp, *dynamic_quantize_linear(xp, values))

    w, r, bias, lengths, hidden, memory, peepholes, w_scale, w_zero, r_scale, r_zero = inputs
    layer = x, real(w, w_scale, w_zero), real(r, r_scale, r_zero), bias, lengths
    step = lstm_step(r.shape[1], peepholes, input_forget)
    return run_layer(xp, step, LSTM_ACTIVATIONS, layer, (hidden, memory), attributes, coarsen)


def _embed_shape(ids: Info, segments: Info | None, words: Info, *_: Info | None, **__: object) -> tuple[Info, Info]:
    return Info(FLOAT32, (*ids.dims, words.dims[1])), Info(INT32, ids.dims[:1])


@microsoft("QEmbedLayerNormalization", shape=_embed_shape)
def quantized_embed_layer_normalization(
    xp: XP, ids: Value, segments: Value, *inputs: Value, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    """The inputs are three tables, a scale and a shift; the mask; their five scales; their five zero points."""
    words, *others = inputs[:5]
    mask = inputs[5]
    used = xp.take(words, ids.reshape(ids.shape[0] * ids.shape[1]), axis=0)  # the whole table is too large to convert
    words, positions, segment_table, gamma, beta = [
        None if steps is None else dequantize_linear(xp, steps, scale, zero)
        for steps, scale, zero in zip((used, *others), inputs[6:11], inputs[11:], strict=True)
    ]
    rows = xp.arange(used.shape[0]).reshape(ids.shape)
    return embed_layer_normalization(
        xp, rows, segments, words, positions, segment_table, gamma, beta, mask, epsilon=epsilon
    )[:2]
