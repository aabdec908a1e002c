"""Arithmetic on shapes. It stays on the host, and in symbols."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnx_opt.rewriter import Node
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Sym
from onnx_opt.rewriter.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array, DType
from onnx_opt.rewriter.ir.info import TRACKED_ELEMENTS
from onnx_opt.rewriter.ops import Operator
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.ir.guards import ShapeEnv
from onnx_opt.runtime.cuda.ir.program import SizeArray
from onnx_opt.runtime.cuda.ir.sizes import is_real, typical

# These only move the elements of their first input, or add or multiply them, so NumPy can run them on objects.
_MOVING = ("Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_REPEATING = ("Expand", "Tile")
_TOTALLING = ("ReduceProd", "ReduceSum")
_EXTREMES = {"ReduceMin": min, "ReduceMax": max}
_WHOLE_UP_TO = {INT32: 2**31 - 1, FLOAT32: 2**24}
_WHOLE_FOR_ANY_SIZE = (INT64, FLOAT64)
_LARGEST_TYPICAL = 2**48
_MOST_TERMS = 64

_COMPARISONS: dict[str, Callable[[ShapeEnv, Dim, Dim], bool]] = {
    "Equal": ShapeEnv.equal,
    "LessOrEqual": ShapeEnv.at_most,
    "Less": lambda env, a, b: env.at_most(a + 1, b),
    "GreaterOrEqual": lambda env, a, b: env.at_most(b, a),
    "Greater": lambda env, a, b: env.at_most(b + 1, a),
}


def holding(elements: Any, dtype: DType = INT64) -> SizeArray | Array:
    """An ordinary array, unless an element is symbolic."""
    objects = np.array(elements, object)
    return SizeArray(objects, dtype) if any(isinstance(each, Sym) for each in objects.flat) else objects.astype(dtype)


def elements_of(value: Any) -> list[Any]:
    """The flattened elements of an operand on the host, or of an attribute."""
    return list(np.ravel(value.elements if isinstance(value, SizeArray) else value).tolist())


def pinned(env: ShapeEnv, value: Value) -> Value:
    """An operand on the host as an ordinary array."""
    if not isinstance(value, SizeArray):
        return value
    numbers = [env.pin(each) if isinstance(each, Sym) else each for each in elements_of(value)]
    return np.array(numbers, value.dtype).reshape(value.shape)


def compute(
    env: ShapeEnv,
    node: Node,
    definition: Operator,
    inputs: Sequence[Value],
    keywords: Mapping[str, Any],
    *,
    steers: bool,
) -> Sequence[Value] | None:
    """The results of a node whose inputs are all on the host, and some symbolic. None if a kernel should compute them.

    steers: whether they decide sizes, and so must stay on the host.
    """
    if not steers and any(value is not None and value.size > TRACKED_ELEMENTS for value in inputs):
        return None
    symbolic = {position for position, value in enumerate(inputs) if isinstance(value, SizeArray)}
    data = _data_positions(node, inputs, steers)
    if symbolic <= data:
        objects = [_objects(value) if position in data else value for position, value in enumerate(inputs)]
        dtype = inputs[min(symbolic)].dtype
        return [holding(result, dtype) for result in definition.run(np, objects, keywords)]
    if node.is_op(*_EXTREMES) and symbolic == {0} and inputs[0].elements.ndim == 1:
        return _extreme(env, node, inputs, keywords, steers=steers)
    if definition.pointwise and (steers or all(value is None or dtypes.is_integer(value.dtype) for value in inputs)):
        return _pointwise(env, node, definition, inputs, keywords, steers=steers)
    return definition.run(np, [pinned(env, value) for value in inputs], keywords) if steers else None


def _data_positions(node: Node, inputs: Sequence[Value], steers: bool) -> set[int]:
    """The inputs whose elements may be symbolic when the node's definition runs on objects."""
    if node.is_op("Concat"):
        return set(range(len(inputs)))
    if node.is_op("Where"):
        return {1, 2}
    totals = node.is_op(*_TOTALLING) and inputs[0].dtype == INT64
    return {0} if totals or node.is_op(*_MOVING) or (steers and node.is_op(*_REPEATING)) else set()


def _extreme(
    env: ShapeEnv, node: Node, inputs: Sequence[Value], keywords: Mapping[str, Any], *, steers: bool
) -> Sequence[Value] | None:
    """The least or the greatest of a list of sizes."""
    sizes = inputs[0]
    elements = elements_of(sizes)
    axes = inputs[1] if len(inputs) > 1 and inputs[1] is not None else keywords.get("axes", ())
    if keywords.get("noop_with_empty_axes") and not np.size(axes):
        return [sizes]
    if all(map(_is_whole, elements)):
        whole = (each if isinstance(each, Sym) else int(each) for each in elements)
        result = functools.reduce(env.minimum if node.is_op("ReduceMin") else env.maximum, whole)
    elif steers:
        pick = _EXTREMES[node.op]
        result = _computed(env, node.op, lambda numbers: np.array(pick(numbers)), elements, sizes.dtype)
    else:
        return None
    return [holding([result] if keywords.get("keepdims", 1) else result, sizes.dtype)]


def _objects(value: SizeArray | Array) -> Array:
    return value.elements if isinstance(value, SizeArray) else value.astype(object)


def _pointwise(
    env: ShapeEnv,
    node: Node,
    definition: Operator,
    inputs: Sequence[Value],
    keywords: Mapping[str, Any],
    *,
    steers: bool,
) -> Sequence[Value] | None:
    given = [value for value in inputs if value is not None]

    def on_numbers(numbers: Sequence[float]) -> Array:
        scalars = iter([np.array(number).astype(value.dtype) for number, value in zip(numbers, given, strict=True)])
        with np.errstate(all="ignore"):
            result: Array = definition.run(np, [None if x is None else next(scalars) for x in inputs], keywords)[0]
        return result

    dtype = on_numbers([1] * len(given)).dtype
    if not steers and dtype not in (INT32, INT64):
        return None
    name = repr((node.domain, node.op, keywords, [None if x is None else x.dtype.name for x in inputs]))
    arrays = np.broadcast_arrays(*map(_objects, given))
    results = []
    for operands in zip(*(array.ravel().tolist() for array in arrays), strict=True):
        if not any(isinstance(operand, Sym) for operand in operands):
            results.append(on_numbers(operands).item())
        elif (exact := _in_polynomials(env, node, operands, dtype)) is not None:
            results.append(exact)
        else:
            results.append(_computed(env, name, on_numbers, operands, dtype))
    return [holding(np.array(results, object).reshape(arrays[0].shape), dtype)]


def _in_polynomials(env: ShapeEnv, node: Node, operands: Sequence[Any], dtype: DType) -> Dim | None:
    """The result, if it is integer arithmetic that the type holds exactly."""
    if not all(map(_is_whole, operands)):
        return None
    sizes: list[Dim] = [each if isinstance(each, Sym) else int(each) for each in operands]
    if node.is_op(*_COMPARISONS):
        return _COMPARISONS[node.op](env, *sizes)
    result = _arithmetic(env, node, sizes, dtype)
    if result is None or typical(result) > _LARGEST_TYPICAL or len(getattr(result, "terms", ())) > _MOST_TERMS:
        return None
    if dtype in _WHOLE_FOR_ANY_SIZE:
        return result
    largest = _WHOLE_UP_TO.get(dtype)
    return result if largest and env.at_most(result, largest) and env.at_most(-largest, result) else None


def _arithmetic(env: ShapeEnv, node: Node, sizes: Sequence[Dim], dtype: DType) -> Dim | None:
    folds: dict[str, Callable[[Any, Any], Dim]] = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
    folds |= {"Min": env.minimum, "Max": env.maximum}
    if node.is_op(*folds):
        return functools.reduce(folds[node.op], sizes)
    if node.is_op("Cast", "Ceil", "Floor", "Round"):
        return sizes[0]
    if node.is_op("Neg"):
        return -sizes[0]
    if not node.is_op("Div", "Mod") or not dtypes.is_integer(dtype) or not env.at_most(1, sizes[1]):
        return None
    a, b = sizes
    if node.is_op("Mod") and not node.attrs.get("fmod"):
        return a % b
    # These round toward zero.
    quotient = a // b if env.at_most(0, a) else -(-a // b)
    return quotient if node.is_op("Div") else a - quotient * b


def _is_whole(element: Any) -> bool:
    return not is_real(element) if isinstance(element, Sym) else float(element).is_integer()


def _computed(
    env: ShapeEnv, name: str, function: Callable[[Sequence[float]], Array], operands: Sequence[Any], dtype: DType
) -> Dim:
    """A new size that NumPy computes for each new shape. A truth value is a guard instead."""

    def evaluate(*values: float) -> Any:
        known = iter(values)
        return function([next(known) if isinstance(each, Sym) else each for each in operands]).item()

    constants = [None if isinstance(each, Sym) else each for each in operands]
    arguments = [each for each in operands if isinstance(each, Sym)]
    size = dims.computed(f"{name}{constants}", evaluate, arguments, real=dtypes.is_float(dtype))
    if dtype == BOOL:
        return env.at_most(1, size)
    return size if dtypes.is_float(dtype) else env.simplified(size)
