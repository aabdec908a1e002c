"""Removes tests for NaN that cannot succeed, by bounding the magnitude of each float tensor from the weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Constant, Node, Pass, Rewriter, Tensor
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.info import TRACKED_ELEMENTS

_MOVES_FIRST = (*forms.VIEWS, "Transpose", "Slice", "Split", "Gather", "Expand", "Tile", "Identity")
_NEVER_GROWS = (*_MOVES_FIRST, "Relu", "Gelu", "Abs", "Neg")
_AT_MOST_ONE = ("Softmax", "Tanh", "Erf", "Sigmoid", "Sin", "Cos")
# Covers the rounding of long sums.
_MARGIN = 2


class RemoveNanGuards(Pass):
    name = "remove-nan-guards"
    description = "Decide IsNaN where the weights show that the values are finite, as after a finitely masked Softmax."

    def run(self, rw: Rewriter) -> None:
        if rw.options.for_runtime or not any(node.is_op("IsNaN") for node in rw.model.graph.walk()):
            return
        # Reading every weight is worthwhile only if harmless ones would decide something.
        decided = _decided(rw, _guessed_magnitude) and _decided(rw, _magnitude)
        for node in rw.nodes() if decided else ():
            if node in decided:
                rw.replace(node.outputs[0], rw.op("Expand", np.False_, rw.op("Shape", node.inputs[0])))


def _decided(rw: Rewriter, measure: Callable[[Constant], float]) -> set[Node]:
    """The IsNaN nodes whose input is finite."""
    bounds: dict[Tensor, float] = {}

    def bound(x: Tensor) -> float:
        if x not in bounds:
            bounds[x] = measure(x) if isinstance(x, Constant) else 0 if not x.name else math.inf
        return 1 if x.dtype == dtypes.BOOL else bounds[x]

    decided = set()
    for node in rw.nodes():
        if node.is_op("IsNaN") and bound(node.inputs[0]) < math.inf:
            decided.add(node)
        elif not node.domain and node.outputs[0].dtype == dtypes.FLOAT32:
            inputs = [bound(x) for x in (node.inputs[:1] if node.op in _MOVES_FIRST else node.inputs)]
            result = _result_bound(node, inputs) if inputs and max(inputs) < math.inf else math.inf
            with np.errstate(over="ignore"):
                bounds |= dict.fromkeys(node.outputs, result if np.isfinite(np.float32(result)) else math.inf)
    return decided


def _magnitude(constant: Constant) -> float:
    if constant.dtype != dtypes.FLOAT32:
        return math.inf
    values = constant.values
    largest = float(np.maximum(values.max(initial=0), -values.min(initial=0)))
    return largest if largest < math.inf else math.inf


def _guessed_magnitude(constant: Constant) -> float:
    return _magnitude(constant) if constant.size <= TRACKED_ELEMENTS else 1


def _result_bound(node: Node, inputs: Sequence[float]) -> float:
    """The largest magnitude that a node gives for finite inputs of these magnitudes."""
    if node.op in (*_NEVER_GROWS, "Cast", "Concat", "Where", "Min", "Max"):
        return max(inputs)
    if node.op in _AT_MOST_ONE:
        return 1
    if node.op in ("Add", "Sub", "Sum"):
        return sum(inputs)
    if node.op == "Mul":
        return inputs[0] * inputs[1]
    if node.op == "Div":
        divisor = forms.uniform(node.inputs[1])
        return inputs[0] / abs(divisor) if divisor else math.inf
    if node.op not in ("MatMul", "Gemm", *forms.NORMS) or not (shape := node.inputs[0].shape):
        return math.inf
    if node.op in forms.NORMS:
        return _normalized_bound(node, inputs, dims.volume(shape[node.attrs.get("axis", -1) :]))
    terms = min(dims.bounds(shape[0 if node.attrs.get("transA") else -1])[1], dims.LARGEST_SIZE)
    product = _MARGIN * terms * inputs[0] * inputs[1] * max(1, abs(node.attrs.get("alpha", 1)))
    return float(product + abs(node.attrs.get("beta", 1)) * sum(inputs[2:]))


def _normalized_bound(node: Node, inputs: Sequence[float], count: dims.Dim) -> float:
    if not isinstance(count, int) or len(node.outputs) > 1 or node.attrs.get("epsilon", 1) <= 0:
        return math.inf
    squares_fit = node.attrs.get("stash_type", 1) == 1 and count * (2 * inputs[0]) ** 2 < float(np.finfo("f").max)
    return _MARGIN * math.sqrt(count) * inputs[1] + sum(inputs[2:]) if squares_fit else math.inf


remove_nan_guards = RemoveNanGuards()
