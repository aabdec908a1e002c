"""ONNX Runtime's fused normalizations and low-bit products, as the standard operators that have tuned kernels."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from onnx_opt.rewriter import Const, Constant, Node, Op, Rewriter, RuleSet, Tensor, rule
from onnx_opt.rewriter.ir.dtypes import INT8, UINT8, Array

MICROSOFT = "com.microsoft"

_LAYER_NORM_OPSET = 17
_BLOCKS_OPSET = 21
_RMS_NORM_OPSET = 23
_SKIP_EPSILON = 1e-12
_PRODUCT_ATTRIBUTES = {"K", "N", "bits", "block_size", "accuracy_level"}


@rule(Op("SimplifiedLayerNormalization", "x", "scale", name="node"), exact=False, since=_RMS_NORM_OPSET)
def simplified_normalization(rw: Rewriter, node: Node, x: Tensor, scale: Tensor) -> Tensor:
    return rw.op("RMSNormalization", x, scale, opset=_RMS_NORM_OPSET, **node.attrs)


@rule(Op("SkipSimplifiedLayerNormalization", ..., domain=MICROSOFT, name="node"), exact=False, since=_RMS_NORM_OPSET)
def skip_rms_normalization(rw: Rewriter, node: Node) -> list[Tensor | None] | None:
    return _skip_normalization(rw, node, "RMSNormalization", _RMS_NORM_OPSET, weights=1)


@rule(Op("SkipLayerNormalization", ..., domain=MICROSOFT, name="node"), exact=False, since=_LAYER_NORM_OPSET)
def skip_layer_normalization(rw: Rewriter, node: Node) -> list[Tensor | None] | None:
    return _skip_normalization(rw, node, "LayerNormalization", _LAYER_NORM_OPSET, weights=2)


def _skip_normalization(rw: Rewriter, node: Node, op: str, opset: int, weights: int) -> list[Tensor | None] | None:
    """The inputs are the two terms, the normalization's weights, and a bias for the sum."""
    if any(statistic.is_used for statistic in node.outputs[1:3]):
        return rw.decline("the mean or the deviation is in use")
    total = rw.op("Add", *node.inputs[:2])
    if bias := node.input(2 + weights):
        total = rw.op("Add", total, bias)
    epsilon = node.attrs.get("epsilon", _SKIP_EPSILON)
    normal = rw.op(op, total, *map(node.input, range(2, 2 + weights)), opset=opset, axis=-1, epsilon=epsilon)
    return [normal, None, None, total]


@rule(
    Op("MatMulNBits", "x", Const("packed"), Const("scales"), ..., domain=MICROSOFT, name="node"),
    exact=False,
    since=_BLOCKS_OPSET,
)
def low_bit_product(rw: Rewriter, node: Node, x: Tensor, packed: Constant, scales: Constant) -> Tensor | None:
    inner, columns, block = (node.attrs[name] for name in ("K", "N", "block_size"))
    bits = node.attrs.get("bits", 4)
    zeros = node.input(3)
    if bits not in (2, 4, 8) or node.input(4) or not node.attrs.keys() <= _PRODUCT_ATTRIBUTES:
        return rw.decline("the weights are not in blocks of 2, 4 or 8 bits along the inner axis")
    if zeros and not (isinstance(zeros, Constant) and zeros.dtype == UINT8):
        return rw.decline("the zero points are not constant integers")
    if node.attrs.get("accuracy_level", 0) > 1 and not rw.options.for_runtime:
        return rw.decline("ONNX Runtime rounds the input of this product, so its results would change")
    blocks = -(-inner // block)
    if packed.size * 8 != columns * blocks * block * bits or scales.size != columns * blocks:
        return rw.decline("the weights do not fit the attributes")

    codes = _fields(packed.values.reshape(columns, -1), bits)[:, :inner]
    zero_points = None
    if isinstance(zeros, Constant):
        unsigned = UINT8 if bits == 8 else ml_dtypes.uint4
        codes = codes.view(unsigned)
        zero_points = _fields(zeros.values.reshape(columns, -1), bits)[:, :blocks].view(unsigned).T
    else:
        codes = codes - np.uint8(2 ** (bits - 1))  # wraps around into two's complement
        codes = codes.view(INT8) if bits == 8 else (codes & 15).view(ml_dtypes.int4)
    # The transposed views keep each column's codes side by side, which is how kernels read them.
    steps = scales.values.reshape(columns, blocks).T
    weights = rw.op("DequantizeLinear", codes.T, steps, zero_points, opset=_BLOCKS_OPSET, axis=0, block_size=block)
    product = rw.op("MatMul", x, weights)
    return rw.op("Add", product, bias) if (bias := node.input(5)) else product


def _fields(packed: Array, bits: int) -> Array:
    """One byte for each field of each row, lowest field first."""
    if bits == 8:
        return packed
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(len(packed), -1)


lower_microsoft_layers = RuleSet(
    "lower-microsoft-layers",
    "Write MatMulNBits and ONNX Runtime's fused normalizations with standard operators.",
    [simplified_normalization, skip_rms_normalization, skip_layer_normalization, low_bit_product],
)
