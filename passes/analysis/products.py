"""What kind of weight a matrix product or a convolution has."""

from __future__ import annotations

import numpy as np

from onnx_opt.rewriter import Constant, Node, Tensor

PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "Attention", "LSTM", "GRU", "RNN")
INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")
LARGE_WEIGHT = 4096
"""A constant with more elements than this is worth narrowing, even at the price of a cast."""

_SAMPLED_ELEMENTS = 256
_FEWEST_LEARNED = 8


def has_large_weight(node: Node) -> bool:
    return any(isinstance(tensor, Constant) and tensor.size > LARGE_WEIGHT for tensor in node.inputs)


def is_outer_product(node: Node) -> bool:
    """Such as positions times frequencies, which make angles."""
    shapes = [tensor.shape or (0, 0) for tensor in node.inputs]
    return node.is_op("Einsum", "MatMul") and (shapes[0][-1] == 1 or all(len(shape) == 1 for shape in shapes))


def is_learned(weight: Tensor) -> bool:
    """Whether the elements look trained. Sums with such weights hit no threshold exactly, unlike a box filter's."""
    if not isinstance(weight, Constant) or weight.size < _FEWEST_LEARNED:
        return False
    places = np.linspace(0, weight.size - 1, min(weight.size, _SAMPLED_ELEMENTS)).astype(np.int64)
    sample = np.abs(weight.values.flat[places].astype(np.float64))
    sample = sample[sample > 0]
    are_short = (sample * 256 == np.rint(sample * 256)).all()
    return not are_short and 2 * len(np.unique(sample)) > max(len(sample), _FEWEST_LEARNED)
