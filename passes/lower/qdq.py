"""Turns products of dequantized 8-bit operands into integer products."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnx_opt.passes.lower.terms import cast, is_single
from onnx_opt.rewriter import Constant, Maybe, Node, Op, Rewriter, RuleSet, Tensor, rule
from onnx_opt.rewriter.ir.dtypes import FLOAT32, INT8, UINT8, Array

_INTEGER_PRODUCTS = 10  # the opset that brought ConvInteger and MatMulInteger
# Below this many terms, an int32 sum of products of 8-bit differences cannot overflow.
_MOST_TERMS = 2**31 // 255**2


@dataclass(frozen=True)
class _Operand:
    """8-bit integers with a constant scale and zero point: scalars, or vectors along `axis`."""

    integers: Tensor
    scale: Array
    zero_point: Array
    axis: int

    @staticmethod
    def of(integers: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int) -> _Operand | None:
        if integers.dtype is None or integers.dtype not in (INT8, UINT8) or not isinstance(scale, Constant):
            return None
        if not isinstance(zero_point, Constant | None) or len(scale.shape) > 1:
            return None
        zeros = np.zeros(scale.shape, integers.dtype) if zero_point is None else zero_point.values
        if zeros.size not in (1, scale.size) or zeros.dtype != integers.dtype:
            return None
        return _Operand(integers, _scalar_if_one(scale.values.astype(FLOAT32)), _scalar_if_one(zeros), axis)

    @staticmethod
    def behind(tensor: Tensor) -> _Operand | None:
        """What a DequantizeLinear that writes `tensor` reads."""
        node = tensor.producer
        if node is None or node.op != "DequantizeLinear" or node.domain not in ("", "com.microsoft"):
            return None
        if node.attrs.get("block_size"):
            return None
        return _Operand.of(node.inputs[0], node.inputs[1], node.input(2), node.attrs.get("axis", 1))

    def is_scaled_along(self, axis: int) -> bool:
        """Whether it has one scale, or one for each index of this axis."""
        rank = len(self.integers.shape or ())
        if not self.scale.ndim:
            return True
        return rank > 1 and self.axis % rank == axis % rank

    def signed(self, rw: Rewriter) -> tuple[Tensor, Array | None]:
        """The integers and the zero point, if any. A uint8 weight centred on 128 is an int8 one with none."""
        if isinstance(self.integers, Constant) and self.integers.dtype == UINT8 and (self.zero_point == 128).all():
            return rw.constant((self.integers.values ^ 128).view(INT8)), None
        if not self.zero_point.any():
            return self.integers, None
        same = (self.zero_point == self.zero_point.flat[0]).all()
        return self.integers, np.asarray(self.zero_point.flat[0]) if same else self.zero_point


@rule(Op("Conv", "x", "w", Maybe("bias"), name="node"), exact=False, since=_INTEGER_PRODUCTS)
def lower_dequantized_conv(rw: Rewriter, node: Node, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor | None:
    data, weight = _Operand.behind(x), _Operand.behind(w)
    if data is None or weight is None or x.dtype is None:
        return None
    if not (sums := _convolve(rw, node, data, weight)):
        return None
    y = cast(rw, sums, x.dtype)
    if bias is None:
        return y
    shape = [-1] + [1] * (len(weight.integers.shape or ()) - 2)
    values = _bias_values(bias)
    return rw.op("Add", y, rw.op("Reshape", bias, shape) if values is None else values.reshape(shape))


@rule(Op(("MatMul", "Gemm"), "a", "b", Maybe("bias"), name="node"), exact=False, since=_INTEGER_PRODUCTS)
def lower_dequantized_product(
    rw: Rewriter, node: Node, a: Tensor, b: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    left, right = _Operand.behind(a), _Operand.behind(b)
    if left is None or right is None or a.dtype is None:
        return None
    if not (sums := _multiply(rw, node, left, right)):
        return None
    y, beta = cast(rw, sums, a.dtype), np.array(node.attrs.get("beta", 1.0), a.dtype)
    if bias is None or beta == 0:
        return y
    if (values := _bias_values(bias)) is not None:
        return rw.op("Add", y, np.asarray(values * beta))
    return rw.op("Add", y, bias if beta == 1 else rw.op("Mul", bias, beta))


@rule(Op(("QLinearConv", "QLinearMatMul"), "x", ..., name="node"), exact=False)
def lower_qlinear(rw: Rewriter, node: Node) -> Tensor | None:
    is_conv, scale, zero_point = node.op == "QLinearConv", node.inputs[6], node.inputs[7]
    data = _Operand.of(node.inputs[0], node.inputs[1], node.input(2), 0)
    weight = _Operand.of(node.inputs[3], node.inputs[4], node.input(5), 0 if is_conv else -1)
    if data is None or weight is None or not is_single(scale) or zero_point.dtype not in (INT8, UINT8):
        return rw.decline("an operand is not 8-bit integers with a constant scale")
    bias = node.input(8)
    y = _convolve(rw, node, data, weight, bias) if is_conv else _multiply(rw, node, data, weight)
    return y and rw.op("QuantizeLinear", y, cast(rw, scale, FLOAT32), zero_point)


@rule(Op("QGemm", "a", ..., name="node", domain="com.microsoft"), exact=False, since=_INTEGER_PRODUCTS)
def lower_qgemm(rw: Rewriter, node: Node) -> Tensor | None:
    left = _Operand.of(node.inputs[0], node.inputs[1], node.input(2), 0)
    right = _Operand.of(node.inputs[3], node.inputs[4], node.input(5), 0 if node.attrs.get("transB") else 1)
    scale, zero_point = node.input(7), node.input(8)
    if left is None or right is None or (scale is None) != (zero_point is None) or (scale and not is_single(scale)):
        return rw.decline("an operand is not 8-bit integers with a constant scale")
    y = _multiply(rw, node, left, right, node.input(6))
    return rw.op("QuantizeLinear", y, scale, zero_point) if y and scale else y


def _convolve(rw: Rewriter, node: Node, data: _Operand, weight: _Operand, bias: Tensor | None = None) -> Tensor | None:
    """The convolution in float32. `bias` is int32, in the units of the sum."""
    shape = weight.integers.shape
    if not isinstance(weight.integers, Constant) or data.scale.ndim or not weight.is_scaled_along(0) or not shape:
        return rw.decline("it needs one scale for the input, and a constant weight scaled by output")
    if node.attrs.get("group", 1) > 1 and shape[1] == 1:
        return rw.decline("a depthwise convolution gains nothing from integer products")
    if weight.integers.size > _MOST_TERMS * weight.integers.shape[0] or not isinstance(bias, Constant | None):
        return rw.decline("the sum could overflow, or the bias is not constant")
    (x, x_zero), (w, w_zero) = data.signed(rw), weight.signed(rw)
    sums = rw.op("ConvInteger", x, w, x_zero, w_zero, opset=_INTEGER_PRODUCTS, **node.attrs)
    per_channel = [-1] + [1] * (len(shape) - 2)
    return _rescale(
        rw, sums, (data.scale * weight.scale).reshape(per_channel), bias and bias.values.reshape(per_channel)
    )


def _multiply(rw: Rewriter, node: Node, left: _Operand, right: _Operand, bias: Tensor | None = None) -> Tensor | None:
    """The product in float32. `bias` is int32, in the units of the sum."""
    transposed = bool(node.attrs.get("transB"))
    if left.scale.ndim or not right.is_scaled_along(0 if transposed else -1):
        return rw.decline("it needs one scale for the left operand, and one for each column of the right")
    shape = right.integers.shape
    terms = shape[-1 if transposed or len(shape) == 1 else -2] if shape else None
    if not isinstance(terms, int) or terms > _MOST_TERMS or not isinstance(bias, Constant | None):
        return rw.decline("the sum could overflow, or the bias is not constant")
    (a, a_zero), (b, b_zero) = left.signed(rw), right.signed(rw)
    if b_zero is not None and b_zero.ndim and len(shape or ()) != 2:
        return rw.decline("a batched operand has a zero point for each column")
    source = b.producer
    if source and source.is_op("Transpose") and isinstance(table := source.inputs[0], Constant):
        b = rw.constant(np.ascontiguousarray(table.values.transpose(source.attrs.get("perm"))))  # a tied weight
    if node.attrs.get("transA"):
        a = rw.op("Transpose", a, perm=[1, 0])
    if transposed:
        b = rw.constant(np.ascontiguousarray(b.values.T)) if isinstance(b, Constant) else rw.op("Transpose", b)
    sums = rw.op("MatMulInteger", a, b, a_zero, b_zero, opset=_INTEGER_PRODUCTS)
    scale = np.asarray(left.scale * right.scale * np.float32(node.attrs.get("alpha", 1.0)))
    return _rescale(rw, sums, scale, bias and bias.values)


def _rescale(rw: Rewriter, sums: Tensor, scale: Array, bias: Array | None) -> Tensor:
    y = rw.op("Mul", cast(rw, sums, FLOAT32), scale)
    return y if bias is None else rw.op("Add", y, np.asarray(bias * scale, FLOAT32))


def _bias_values(bias: Tensor) -> Array | None:
    """A bias that is constant, or dequantized from constants."""
    if isinstance(bias, Constant):
        return bias.values
    node = bias.producer
    if node is None or not node.is_op("DequantizeLinear") or node.attrs.get("block_size") or bias.dtype is None:
        return None
    parts = [tensor.values.astype(np.float64) for tensor in node.inputs if isinstance(tensor, Constant)]
    if len(parts) != len(node.reads()) or parts[0].ndim != 1:
        return None
    integers, scale, zero_point = [*parts, np.zeros(())][:3]
    return np.asarray((integers - zero_point) * scale).astype(bias.dtype)


def _scalar_if_one(values: Array) -> Array:
    return values.reshape(()) if values.size == 1 else values


lower_qdq = RuleSet(
    "lower-qdq",
    "Turn convolutions and products of dequantized 8-bit operands into ConvInteger and MatMulInteger.",
    [lower_dequantized_conv, lower_dequantized_product, lower_qlinear, lower_qgemm],
)
