"""Symbolic elements through integer arithmetic, which is how models compute shapes at run time."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Sym
from onnx_opt.rewriter.ir.dtypes import BOOL, INT32, INT64
from onnx_opt.rewriter.ir.info import TRACKED_ELEMENTS, Info
from onnx_opt.rewriter.ir.node import Node

# An integer vector this short may be a shape, so its elements get identities even if nothing else is known.
_LONGEST_SHAPE = 8


def with_elements(node: Node, inputs: Sequence[Info | None], result: Info) -> Info:
    """`result`, which describes the node's one output, with its elements where they follow from the inputs'."""
    if result.dtype is None or result.dtype not in (INT64, INT32, BOOL) or result.shape is None:
        return result
    size = dims.volume(result.shape)
    if not isinstance(size, int) or size > TRACKED_ELEMENTS or not dims.is_static(result.shape):
        return result
    shape = np.array(result.shape, int).tolist()
    elements = _elements(node, inputs, shape)
    if elements is None:
        if result.dtype != INT64 or size > _LONGEST_SHAPE or len(shape) > 1:
            return result
        elements = [None] * size
    if result.dtype == BOOL and not all(isinstance(element, int) for element in elements):
        return result
    largest = int(np.iinfo(INT64 if result.dtype == INT64 else INT32).max)
    known = [e if e is not None and _fits(e, largest) else dims.unknown((-math.inf, math.inf)) for e in elements]
    return Info.holding(np.array(known, object).reshape(shape), result.dtype)


def _elements(node: Node, inputs: Sequence[Info | None], shape: list[int]) -> list[Dim | None] | None:
    values = [x.value for x in inputs if x is not None and x.value is not None and x.dtype in (INT64, INT32, BOOL)]
    if node.domain or node.opset < 7 or not values or len(values) < len(inputs):
        return None
    if node.op in ("ReduceProd", "ReduceSum") and math.prod(shape) == 1:
        factors = values[0].ravel().tolist()
        return [dims.volume(factors) if node.op == "ReduceProd" else sum(factors)]
    formula = _FORMULAS.get(node.op)
    if node.op == "Cast" and node.attrs.get("to") == 9:
        formula = _is_nonzero
    elif node.op == "Mod" and node.attrs.get("fmod"):
        formula = _truncated_remainder
    if formula is None:
        return None
    return list(map(formula, *(np.broadcast_to(value, shape).ravel().tolist() for value in values)))


def _fits(element: Dim, largest: int) -> bool:
    """Sizes are taken not to overflow, but arithmetic with huge numbers, such as a hash, may well wrap."""
    if isinstance(element, Sym):
        return all(abs(coefficient) < dims.LARGEST_SIZE for coefficient in element.terms.values())
    return -largest - 1 <= element <= largest


def _quotient(a: Dim, b: Dim) -> Dim | None:
    """Div truncates, which is the floor only if the signs agree."""
    if b == 0 or not dims.at_most(0, b):
        return None
    if dims.at_most(0, a):
        return a // b
    return -(-a // b) if dims.at_most(a, 0) else None


def _remainder(a: Dim, b: Dim) -> Dim | None:
    return a % b if b != 0 and dims.at_most(0, b) else None


def _truncated_remainder(a: Dim, b: Dim) -> Dim | None:
    return _remainder(a, b) if dims.at_most(0, a) else None


def _less(a: Dim, b: Dim) -> bool | None:
    if dims.at_most(a + 1, b):
        return True
    return False if dims.at_most(b, a) else None


def _equal(a: Dim, b: Dim) -> bool | None:
    if a == b:
        return True
    return False if _less(a, b) or _less(b, a) else None


def _is_nonzero(a: Dim) -> bool | None:
    zero = _equal(a, 0)
    return None if zero is None else not zero


def _same(a: Dim) -> Dim:
    return int(a) if isinstance(a, bool) else a


_FORMULAS: dict[str, Callable[..., Dim | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _quotient,
    "Mod": _remainder,
    "Abs": lambda a: dims.maximum(a, -a),
    "Relu": lambda a: dims.maximum(a, 0),
    "Min": lambda *sizes: functools.reduce(dims.minimum, sizes),
    "Max": lambda *sizes: functools.reduce(dims.maximum, sizes),
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: _less(a, b + 1),
    "GreaterOrEqual": lambda a, b: _less(b, a + 1),
    "Where": lambda condition, a, b: a if condition else b,
    "Cast": _same,
}
