"""Each node as a function of its inputs alone, which repeats as little as it can from one run to the next."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from operator import itemgetter, methodcaller
from typing import Any

import numpy as np

from onnx_opt.rewriter import Constant, Node
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ops.math.products import matmul
from onnx_opt.rewriter.ops.microsoft.domain import plus
from onnx_opt.rewriter.ops.microsoft.low_bit import n_bit_weights
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.rewriter.ops.tensor.casts import as_type, widened
from onnx_opt.runtime.cpu.small_convolutions import remembering_windows
from onnx_opt.runtime.support import operator_of

Call = Callable[..., Any]

# Their definitions work out a view of the first input from its shape and from the other inputs' values.
_VIEWS = ("Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_REMEMBERED_VIEWS = 64
_UNPACKED_BYTES = 4 * 2**30


class WeightBudget:
    """How many more bytes of packed weights a model may keep as floats."""

    def __init__(self) -> None:
        self._left = _UNPACKED_BYTES

    def take(self, size: int) -> bool:
        if size > self._left:
            return False
        self._left -= size
        return True


def call_of(node: Node, budget: WeightBudget) -> Call:
    """It returns what the operator's definition does: a value, or a tuple of them."""
    operator = operator_of(node)
    keywords = operator.arguments(node, operator.compute)
    types = [tensor.dtype for tensor in node.inputs if tensor.name]
    if any(dtype is None or (operator.widen and dtype.itemsize < 4 and dtypes.is_float(dtype)) for dtype in types):
        return lambda *inputs: operator.run(np, inputs, keywords)
    compute = functools.partial(operator.compute, np, **keywords)
    has_fixed_arguments = all(isinstance(tensor, Constant) or not tensor.name for tensor in node.inputs[1:])
    if node.is_op(*_VIEWS):
        return _remembering_views(compute, has_fixed_arguments=has_fixed_arguments)
    if node.is_op("Conv") and has_fixed_arguments and types in ([dtypes.FLOAT32] * 2, [dtypes.FLOAT32] * 3):
        weights = [tensor.values for tensor in node.inputs[1:] if isinstance(tensor, Constant)]
        return remembering_windows(compute, keywords, *weights)
    if (node.domain, node.op) == ("com.microsoft", "MatMulNBits") and has_fixed_arguments:
        return _UnpackingProduct(compute, keywords, budget)
    return compute


class _Probe:
    """Stands in for an array. It answers a request for a view with a function that makes that view."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.ndim = len(shape)

    def __getitem__(self, index: Any) -> Call:
        return itemgetter(index)

    def __call__(self, x: Array) -> Array:
        """For a definition that returns its input as it is."""
        return x

    def reshape(self, *shape: Any) -> Call:
        return methodcaller("reshape", *shape)

    def transpose(self, *order: Any) -> Call:
        return methodcaller("transpose", *order)


def _remembering_views(compute: Call, *, has_fixed_arguments: bool) -> Call:
    views: dict[Hashable, Call] = {}

    def learn(key: Hashable, x: Array, arguments: tuple[Value, ...]) -> Call:
        found = compute(_Probe(x.shape), *arguments)
        view: Call = (lambda x: tuple([part(x) for part in found])) if isinstance(found, tuple) else found
        if len(views) >= _REMEMBERED_VIEWS:
            views.clear()
        views[key] = view
        return view

    def by_shape(x: Array, *arguments: Value) -> Any:
        view = views.get(x.shape) or learn(x.shape, x, arguments)
        return view(x)

    def by_shape_and_arguments(x: Array, *arguments: Value) -> Any:
        key = x.shape, *[None if argument is None else argument.tobytes() for argument in arguments]
        view = views.get(key) or learn(key, x, arguments)
        return view(x)

    return by_shape if has_fixed_arguments else by_shape_and_arguments


class _UnpackingProduct:
    """MatMulNBits. Unpacking costs many times the product, so from its second run on a node keeps the floats."""

    def __init__(self, compute: Call, keywords: dict[str, Any], budget: WeightBudget) -> None:
        self._compute = compute
        self._keywords = keywords
        self._budget = budget
        self._runs = 0
        self._weights: Array | None = None

    def __call__(
        self, a: Array, b: Array, scales: Array, zeros: Value = None, groups: Value = None, bias: Value = None
    ) -> Value:
        self._runs += 1
        if self._runs == 2 and self._budget.take(4 * self._keywords["K"] * self._keywords["N"]):
            self._weights = n_bit_weights(np, b, scales, zeros, groups, **self._keywords)(slice(None))
        if self._weights is None:
            return self._compute(a, b, scales, zeros, groups, bias)
        return as_type(plus(matmul(np, widened(a), self._weights.T), bias), a.dtype)
