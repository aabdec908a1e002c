"""How large each tensor may get, judged from the weights alone.

A bound that always holds would lie orders of magnitude above any real value after a few layers. These are estimates:
a product's terms are taken to have unrelated signs. They start afresh at each table, normalization and bounded
function, and are given up where too many products follow one another without one, as in a plain convolutional network.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from onnx_opt.passes.analysis.flows import crossings
from onnx_opt.passes.analysis.sensitivity import is_square
from onnx_opt.rewriter import Constant, Graph, Node, Tensor
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array
from onnx_opt.rewriter.ir.scans import finite_span, of_parts

# The peak of data whose deviation is 1, such as a normalization's or a typical input's.
_PEAK_OF_UNIT_DATA = 4.0
_MOST_PRODUCTS = 3
_NORMS = (
    *("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
    *("InstanceNormalization", "GroupNormalization"),
)
_INSIDE_NORMS = ("Add", "Mul", "Div", "Clip", "Max", "Cast", "Expand", "Unsqueeze", "ReduceMean", "ReduceSum")
_LONGEST_NORM = 10
_AT_MOST_ONE = ("Softmax", "Sigmoid", "HardSigmoid", "Tanh", "Erf", "Sin", "Cos", "Softsign", "Sign")
_LIKE_FIRST = (
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Expand", "Tile", "Identity", "Pad"),
    *("Gather", "GatherElements", "GatherND", "Cast", "Dropout", "Resize", "RotaryEmbedding", "Neg", "Abs"),
    *("Relu", "LeakyRelu", "PRelu", "Gelu", "Swish", "HardSwish", "Mish", "Elu", "Softplus"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax"),
)


class _Estimate(NamedTuple):
    peak: float
    products: int = 0
    """How many products lie between the tensor and the last point at which its size was known."""


class Estimates:
    """`peak` tells how large a tensor may get. Constants in `ignored` are masks, which say nothing of the data."""

    def __init__(self, graph: Graph, ignored: set[Tensor]) -> None:
        self._known: dict[Tensor, _Estimate] = dict.fromkeys(ignored, _Estimate(0))
        self._known |= {x: _Estimate(_PEAK_OF_UNIT_DATA) for x in graph.inputs if dtypes.is_float(x.dtype)}
        self._visit(graph)

    def peak(self, tensor: Tensor) -> float | None:
        return self._known[tensor].peak if tensor in self._known else None

    def _visit(self, graph: Graph, *, repeat_loops: bool = True) -> None:
        for node in graph.nodes:
            for subgraph in node.subgraphs():
                self._cross(node)
                self._visit(subgraph, repeat_loops=repeat_loops)
                self._cross(node)
                if repeat_loops and subgraph.inputs:  # with what the first round carried over
                    self._visit(subgraph, repeat_loops=False)
                    self._cross(node)
            if not node.domain and node.inputs and (result := self._result(node)):
                self._known |= {tensor: result for tensor in node.outputs if dtypes.is_float(tensor.dtype)}

    def _cross(self, node: Node) -> None:
        for source, target in crossings(node):
            if estimate := self._of(source):
                self._known[target] = max(estimate, self._known.get(target, estimate))

    def _of(self, tensor: Tensor) -> _Estimate | None:
        if isinstance(tensor, Constant) and tensor not in self._known and dtypes.is_float(tensor.dtype):
            low, high = finite_span(tensor.values)
            self._known[tensor] = _Estimate(max(-low, high))
        return self._known.get(tensor)

    def _result(self, node: Node) -> _Estimate | None:
        if node.op in _AT_MOST_ONE:
            return _Estimate(1)
        if is_spelled_norm(node):
            return _Estimate(_PEAK_OF_UNIT_DATA)
        if node.op in _NORMS:
            return self._normalized(node)
        if node.op in _LIKE_FIRST:
            return self._of(node.inputs[0])
        if node.op == "Attention":
            return self._of(node.inputs[2])
        if node.op in ("MatMul", "Gemm", "Conv"):
            return self._product(node)
        if node.op == "Div":
            return self._quotient(node)
        if node.op not in ("Add", "Sub", "Sum", "Mul", "Concat", "Where", "Max"):
            return None
        parts = [estimate for tensor in node.inputs if (estimate := self._of(tensor))]
        peaks = [part.peak for part in parts]
        products = max((part.products for part in parts), default=0)
        if node.op == "Mul":
            return _Estimate(math.prod(peaks), products) if len(parts) == 2 else None
        is_sum = node.op in ("Add", "Sub", "Sum")
        return _Estimate(math.hypot(*peaks) if is_sum else max(peaks), products) if parts else None

    def _normalized(self, node: Node) -> _Estimate | None:
        gain = self._of(node.inputs[1])
        return gain and _Estimate(_PEAK_OF_UNIT_DATA * gain.peak)

    def _quotient(self, node: Node) -> _Estimate | None:
        numerator, divisor = node.inputs
        estimate = self._of(numerator)
        if estimate is None or not isinstance(divisor, Constant) or not divisor.size or not divisor.values.all():
            return None
        return estimate._replace(peak=estimate.peak / float(np.abs(divisor.values).min()))

    def _product(self, node: Node) -> _Estimate | None:
        x, weight = node.inputs[:2]
        if x.producer and x.producer.is_op("Softmax") and not isinstance(weight, Constant):
            return self._of(weight)  # a weighted mean
        data = self._of(x)
        if data is None or data.products >= _MOST_PRODUCTS:
            return None
        if not isinstance(weight, Constant):
            other = self._of(weight)
            terms = x.shape[-1] if x.shape and node.op == "MatMul" else None
            if other is None or not isinstance(terms, int):
                return None
            return _Estimate(data.peak * other.peak * math.sqrt(terms) / _PEAK_OF_UNIT_DATA, _MOST_PRODUCTS)
        if not dtypes.is_float(weight.dtype) or len(weight.shape) < 2 or not weight.size:
            return None
        gain = _largest_gain(node, weight.values.astype(FLOAT32, copy=False)) * abs(node.attrs.get("alpha", 1))
        return _Estimate(data.peak * gain, data.products + 1)


def is_spelled_norm(node: Node) -> bool:
    """Whether the node divides a tensor by the root of its own squares, as a normalization's last step does."""
    if node.is_op("Div"):
        return _is_spread(node.inputs[1], node.inputs[0], power=1)
    if not node.is_op("Mul"):
        return False
    first, second = node.inputs
    return _is_spread(first, second, power=-1) or _is_spread(second, first, power=-1)


def _is_spread(tensor: Tensor, x: Tensor, *, power: float) -> bool:
    """Whether the tensor to this power grows as `x` does. Epsilons, floors and constant factors are ignored."""
    for _ in range(_LONGEST_NORM):
        node = tensor.producer
        if node is None or node.domain or not node.inputs:
            return False
        if is_square(node) or node.op in ("ReduceSumSquare", "ReduceL2"):
            return _uncast(node.inputs[0]) is _uncast(x) and power == (1 if node.op == "ReduceL2" else 0.5)
        variables = [each for each in node.inputs if each.name and not isinstance(each, Constant)]
        if node.op == "Sqrt":
            power /= 2
        elif node.op == "Reciprocal" or (node.op == "Div" and variables == node.inputs[1:]):
            power = -power
        elif node.op == "Pow" and isinstance(exponent := node.inputs[1], Constant) and exponent.size == 1:
            power *= float(exponent.values.item())
        elif node.op not in _INSIDE_NORMS:
            return False
        if not variables or (len(variables) > 1 and node.op != "Expand"):
            return False
        tensor = variables[0]
    return False


def _uncast(tensor: Tensor) -> Tensor:
    return tensor.producer.inputs[0] if tensor.producer and tensor.producer.is_op("Cast") else tensor


def _largest_gain(node: Node, weight: Array) -> float:
    """The largest Euclidean length of the weights of one output."""
    if node.op == "Conv" or node.attrs.get("transB"):
        squares = np.concatenate(of_parts(_squares_of_rows, weight.reshape(len(weight), -1)))
    else:
        squares = np.sum(of_parts(lambda rows: _squares_of_rows(rows.T), weight.reshape(-1, weight.shape[-1])), axis=0)
    return math.sqrt(squares.max())


def _squares_of_rows(matrix: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.einsum("ij,ij->i", matrix, matrix), np.float64)
