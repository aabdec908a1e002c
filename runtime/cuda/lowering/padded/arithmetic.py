"""Arithmetic on shapes that hold counts. It stays in symbols, from which the bounds of later tensors follow."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_opt.rewriter import Node
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.rewriter.ir.dtypes import BOOL, INT32, INT64, Array, DType
from onnx_opt.rewriter.ir.info import TRACKED_ELEMENTS
from onnx_opt.rewriter.ops import Operator
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.ir.program import SizeArray
from onnx_opt.runtime.cuda.lowering.padded.counts import CountArray, Counts

_MOVING = ("Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_TYPES = (BOOL, INT32, INT64)


def _less(a: Dim, b: Dim) -> Dim:
    return dims.minimum(dims.maximum(b - a, 0), 1)


def _quotient(a: Dim, b: Dim) -> Dim | None:
    return a // b if isinstance(b, int) and b > 0 and dims.at_most(0, a) else None


_FOLDS: dict[str, Callable[[Any, Any], Dim]] = {
    **dict.fromkeys(("Add", "ReduceSum"), operator.add),
    **dict.fromkeys(("Mul", "ReduceProd"), operator.mul),
    **dict.fromkeys(("Min", "ReduceMin", "And"), dims.minimum),
    **dict.fromkeys(("Max", "ReduceMax", "Or"), dims.maximum),
    "Sub": operator.sub,
}
_COMPARISONS: dict[str, Callable[..., Dim | None]] = {
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: _less(a, b + 1),
    "GreaterOrEqual": lambda a, b: _less(b, a + 1),
    "Equal": lambda a, b: 1 - _less(a, b) - _less(b, a),
}
_OTHERS: dict[str, Callable[..., Dim | None]] = {
    "Div": _quotient,
    "Neg": operator.neg,
    "Not": lambda a: 1 - a,
    "Where": lambda condition, a, b: b + condition * (a - b),
}


def compute(
    counts: Counts, node: Node, definition: Operator, inputs: Sequence[Value], keywords: Mapping[str, Any]
) -> Sequence[Value] | None:
    """The results of a node that reads a `CountArray`. None if a kernel must compute them."""
    if not all(value is None or _is_shape(value) for value in inputs):
        return None
    dtype = inputs[-1 if node.is_op("Where") else 0].dtype
    has_plain_operands = all(isinstance(value, np.ndarray | None) for value in inputs[1:])
    if node.is_op("Concat"):
        results = definition.run(np, [*map(_objects, inputs)], keywords)
    elif node.is_op(*_MOVING) and has_plain_operands:
        results = definition.run(np, [_objects(inputs[0]), *inputs[1:]], keywords)
    elif node.is_op("Cast"):
        return _cast(counts, inputs[0], dtypes.from_onnx(keywords["to"]))
    elif not definition.pointwise:
        if not node.is_op(*_FOLDS) or not has_plain_operands or inputs[0].elements.ndim != 1:
            return None
        if keywords.get("noop_with_empty_axes"):
            return None
        folded = functools.reduce(_FOLDS[node.op], inputs[0].elements)
        results = ([folded] if keywords.get("keepdims", 1) else folded,)
    elif node.is_op(*_FOLDS, *_COMPARISONS, *_OTHERS):
        arrays = np.broadcast_arrays(*map(_objects, inputs))
        elements = [_element(node.op, operands) for operands in zip(*(array.flat for array in arrays), strict=True)]
        if None in elements:
            return None
        results = (np.array(elements, object).reshape(arrays[0].shape),)
        dtype = BOOL if node.op in _COMPARISONS else dtype
    else:
        return None
    return [counts.holding(result, dtype) for result in results]


def _element(name: str, operands: Sequence[Dim]) -> Dim | None:
    if name in _FOLDS:
        return functools.reduce(_FOLDS[name], operands)
    return (_COMPARISONS | _OTHERS)[name](*operands)


def _cast(counts: Counts, value: CountArray, dtype: DType) -> list[Value] | None:
    elements = list(value.elements.flat)
    if dtype == BOOL:
        elements = [_less(each, 0) + _less(0, each) for each in elements]
    elif dtype not in _TYPES or (dtype == INT32 and not all(map(_fits_32_bits, elements))):
        return None
    return [counts.holding(np.array(elements, object).reshape(value.elements.shape), dtype)]


def _fits_32_bits(size: Dim) -> bool:
    return not isinstance(size, int) or abs(size) <= dims.LARGEST_SIZE


def _is_shape(value: Value) -> bool:
    is_small = isinstance(value, np.ndarray) and value.size <= TRACKED_ELEMENTS
    return (is_small or isinstance(value, CountArray | SizeArray)) and value.dtype in _TYPES


def _objects(value: CountArray | SizeArray | Array) -> Array:
    return value.astype(INT64).astype(object) if isinstance(value, np.ndarray) else value.elements
