"""Folds what follows or precedes a convolution or a product into its weights, bias and padding."""

from __future__ import annotations

import numpy as np

from onnx_opt.passes.analysis.products import is_learned
from onnx_opt.passes.analysis.sensitivity import loses_epsilon, rounding_matters
from onnx_opt.passes.simplify import forms, weights
from onnx_opt.passes.simplify.reshapes import known_nonzero
from onnx_opt.rewriter import Const, Constant, Maybe, Node, Op, Rewriter, RuleSet, Tensor, rule
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT64, Array

LAYERS = ("Conv", "ConvTranspose", "Gemm", "BatchNormalization")
"""Operators whose second input scales, and whose third shifts, the channels on axis 1 of their result."""


def rescaled_layer(rw: Rewriter, layer: Node, scale: Array, shift: Array) -> Tensor | None:
    """A layer that gives `layer * scale + shift`, for float64 vectors with one element or one for each channel."""
    weight, bias, shape = layer.inputs[1], layer.input(2), layer.outputs[0].shape
    if shape is None or len(shape) < 2 or not isinstance(channels := shape[1], int) or not _is_inference(layer):
        return None
    if not isinstance(weight, Constant) or not dtypes.is_float(weight.dtype) or not channels:
        return rw.decline("the weight is not a float constant")
    inputs: list[Tensor | Array | None] = list(layer.inputs)
    if (scale != 1).any():
        factors = _for_each_weight(layer, weight.shape, np.broadcast_to(scale, channels))
        inputs[1] = weights.scaled(weight.values, factors) if weights.is_float_weight(weight, rw) else None
        if inputs[1] is None:
            return rw.decline("the weight is shared, or would leave its type's range")
    if bias is not None or shift.any():
        old = np.zeros(1) if bias is None else weights.along(bias, shape[:2], 1)
        if old is None:
            return rw.decline("the bias is not a constant for each channel")
        kept = old.astype(FLOAT64) * layer.attrs.get("beta", 1) * scale
        inputs[2:3] = [weights.summed(kept, np.broadcast_to(shift, channels), weight.dtype)]
        if inputs[2] is None:
            return rw.decline("the bias would lose precision")
    return rw.rebuild(layer, *inputs, beta=None)


def keeps_answer(rw: Rewriter, result: Tensor, weight: Tensor, scale: Array, shift: Array) -> bool:
    """Whether a product with this weight may take a scale and a shift in, though that rounds `result` differently.

    Designed weights, such as a box filter's, give exact sums, on which a comparison or a rounding may rely.
    """
    is_exact = (np.abs(np.frexp(scale)[0]) == 0.5).all() and not shift.any()
    return is_exact or is_learned(weight) or not rounding_matters(rw, result)


def _folded(rw: Rewriter, layer: Node, scale: Array, shift: Array) -> Tensor | None:
    """The layer that replaces the visited node, which scales and shifts its result."""
    result, bias = rw.node.outputs[0], layer.input(2)
    if not keeps_answer(rw, result, layer.inputs[1], scale, shift):
        return rw.decline("the rounding could matter")
    if isinstance(bias, Constant) and (scale == 1).all() and loses_epsilon(rw, result, bias.values, shift):
        return rw.decline("the bias would round an epsilon away")
    return rescaled_layer(rw, layer, scale, shift)


def _is_inference(node: Node) -> bool:
    return len(node.outputs) == 1 and not node.attrs.get("training_mode") and node.attrs.get("spatial", 1) == 1


def _for_each_weight(layer: Node, shape: tuple[int, ...], scale: Array) -> Array:
    """A factor for each output channel, laid out to broadcast against the layer's weight."""
    if layer.op == "ConvTranspose":  # the weight is [inputs, outputs / groups, ...]
        groups = layer.attrs.get("group", 1)
        return np.repeat(scale.reshape(groups, -1), shape[0] // groups, axis=0).reshape(
            shape[:2] + (1,) * len(shape[2:])
        )
    if layer.op == "Gemm" and not layer.attrs.get("transB"):
        return scale
    return scale.reshape((-1,) + (1,) * len(shape[1:]))


def factor_of(node: Node, values: Array) -> Array:
    """What a Mul or Div by these values multiplies by."""
    with np.errstate(all="ignore"):
        return np.asarray(values.astype(FLOAT64) if node.op == "Mul" else 1 / values.astype(FLOAT64))


_LAYER = Op(LAYERS, ..., name="layer", single_use=True)


@rule(Op(("Mul", "Div", "Add", "Sub"), _LAYER, Const("c"), name="node"), exact=False)
def fold_arithmetic_into_layer(rw: Rewriter, node: Node, layer: Node, c: Constant) -> Tensor | None:
    shape = layer.outputs[0].shape
    values = weights.along(c, shape, 1) if shape and len(shape) > 1 else None
    if values is None:
        return rw.decline("the constant is not one number for each channel")
    if node.op in ("Mul", "Div"):
        return _folded(rw, layer, factor_of(node, values), np.zeros(1))
    return _folded(rw, layer, np.ones(1), values.astype(FLOAT64) * (1 if node.op == "Add" else -1))


@rule(Op("BatchNormalization", "x", ..., name="node"), exact=False)
def fold_batch_norm(rw: Rewriter, node: Node, x: Tensor) -> Tensor | None:
    layer = forms.sole_producer(rw, x, *LAYERS, "MatMul")
    if layer is None:
        return None
    statistics = [t.values.astype(FLOAT64) for t in node.inputs[1:] if isinstance(t, Constant) and len(t.shape) == 1]
    if len(statistics) != 4 or not _is_inference(node):
        return rw.decline("it is training, or its statistics are not constant")
    if layer.op == "MatMul":
        if not _is_matrix_product(layer):
            return None
        layer = rw.op("Gemm", *layer.inputs, np.zeros(1, x.dtype)).inputs[0]
    gain, bias, mean, variance = statistics
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.attrs.get("epsilon", np.float32(1e-5)))
        return _folded(rw, layer, scale, bias - mean * scale)


def _is_matrix_product(node: Node) -> bool:
    return dtypes.is_float(node.inputs[1].dtype) and all(len(x.shape or ()) == 2 for x in node.inputs)


@rule(Op("Add", Op("MatMul", "a", "b", name="product", single_use=True), Const("bias")), exact=False)
def matmul_to_gemm(rw: Rewriter, product: Node, a: Tensor, b: Tensor, bias: Constant) -> Tensor | None:
    if not _is_matrix_product(product) or weights.along(bias, product.outputs[0].shape, 1) is None:
        return None
    if b.producer and b.producer.is_op("DequantizeLinear"):
        return rw.decline("runtimes have more quantized kernels for MatMul than for Gemm")
    # Runtimes leave C unwritten when there is nothing to sum.
    return rw.op("Gemm", a, b, bias) if dims.at_most(1, b.info.dims[0]) else None


_FLAT_GEMM = Op("Gemm", Op(forms.VIEWS, "x", ..., single_use=True), "w", Maybe("bias"), name="gemm", single_use=True)


@rule(Op(forms.VIEWS, _FLAT_GEMM, ..., name="node"), exact=False)
def gemm_to_matmul(
    rw: Rewriter, node: Node, gemm: Node, x: Tensor, w: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    """MatMul needs no flattening of the leading axes."""
    shape, flat, attrs = node.outputs[0].shape, gemm.outputs[0].shape, gemm.attrs
    if not shape or not flat or len(shape) < 3 or shape[-1] != flat[1] or not isinstance(w, Constant):
        return None
    if attrs.get("transA") or attrs.get("alpha", 1) != 1 or attrs.get("beta", 1) != 1:
        return rw.decline("the product is scaled or transposed")
    if (bias and weights.along(bias, flat, 1) is None) or (attrs.get("transB") and not weights.is_changeable(w, rw)):
        return rw.decline("the bias varies by row, or the weight is shared")
    matrix = rw.constant(w.values.T) if attrs.get("transB") else w
    rows = forms.view(rw, x, (*shape[:-1], matrix.shape[0]), known_nonzero(node))
    if rows is None:
        return rw.decline("the leading axes differ")
    product = rw.op("MatMul", rows, matrix)
    return rw.op("Add", product, bias) if bias else product


_PAD = Op("Pad", "x", ..., name="pad", attrs={"mode": "constant"})


@rule(Op(("Conv", "AveragePool", "MaxPool"), _PAD, ..., name="node"))
def fold_pad(rw: Rewriter, node: Node, pad: Node, x: Tensor) -> Tensor | None:
    widths, value = forms.widths_of(pad), pad.input(2)
    fill = pad.attrs.get("value", 0) if value is None else forms.uniform(value)
    if widths is None or widths[:2] != [(0, 0)] * 2 or node.attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return rw.decline("the padding is not explicit and spatial")
    added = [width for side in zip(*widths[2:], strict=True) for width in side if isinstance(width, int) and width >= 0]
    own = node.attrs.get("pads", [0] * len(added))
    if len(added) != 2 * len(widths[2:]) or fill != (-np.inf if node.op == "MaxPool" else 0):
        return rw.decline("it crops, or pads with another value than the operator does")
    pads = [a + b for a, b in zip(added, own, strict=True)]
    if node.op == "Conv":
        return rw.rebuild(node, x, *node.inputs[1:], pads=pads, auto_pad=None)
    if node.attrs.get("ceil_mode") or len(node.outputs) > 1 or set(node.attrs.get("dilations", [1])) != {1}:
        return rw.decline("the windows or indices would change")
    if any(width >= size for width, size in zip(pads, node.attrs["kernel_shape"] * 2, strict=True)):
        return rw.decline("a window would hold only padding")
    if node.op == "MaxPool":
        return rw.rebuild(node, x, pads=pads, auto_pad=None)
    if any(own) and not node.attrs.get("count_include_pad"):
        return rw.decline("only some of the padding counts")
    return rw.rebuild(node, x, pads=pads, auto_pad=None, count_include_pad=1)


fold_into_layers = RuleSet(
    "fold-into-layers",
    "Fold BatchNormalization, scales, biases and Pad into Conv, ConvTranspose, Gemm and pooling.",
    [fold_arithmetic_into_layer, fold_batch_norm, matmul_to_gemm, gemm_to_matmul, fold_pad],
)
