"""The `xp` that operators are traced with. Functions of NumPy arrays alone are computed at once, on the host."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from onnx_opt.rewriter.ops.math import special
from onnx_opt.rewriter.ops.nn.attention import Scoring
from onnx_opt.rewriter.ops.nn.recurrent import State
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.codegen.scalars import FUNCTIONS
from onnx_opt.runtime.cuda.products import attention, matmul
from onnx_opt.runtime.cuda.trace import movement, operations, rewrites, weights
from onnx_opt.runtime.cuda.trace.arrays import Traced, as_shape
from onnx_opt.runtime.cuda.trace.builder import Builder
from onnx_opt.runtime.cuda.trace.expressions import Apply, Expr, Iota, Scalar, UntraceableError, cast
from onnx_opt.runtime.cuda.trace.sizes import Varying

_ALIASES = {"abs": "absolute", "true_divide": "divide", "mod": "remainder"}
_PYTHON_NUMBERS = (bool, int, float, Varying)
Axes = int | Sequence[int] | None


class Tracer:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def __getattr__(self, name: str) -> Callable[..., Value]:
        function = _ALIASES.get(name, name)
        if function not in FUNCTIONS:
            raise UntraceableError(f"{name} is not traced")
        return functools.partial(self.ufunc, function)

    def lift(self, value: Value, dtype: DType | None = None) -> Expr:
        """The expression of an array, converted to `dtype`, which Python's numbers need."""
        if isinstance(value, Traced):
            expr = value.expr
        elif type(value) in _PYTHON_NUMBERS and dtype is not None:
            return Scalar(value if isinstance(value, Varying) else np.array(value, dtype).item(), dtype)
        else:
            expr = self.builder.context.weights.lift(np.asarray(value))
        return expr if dtype is None else cast(expr, dtype)

    def ufunc(self, function: str, *operands: Value) -> Value:
        if not any(isinstance(operand, Traced) for operand in operands):
            return getattr(np, function)(*operands)
        working, result = operations.numpy_types(function, *map(_kind, operands))
        exprs = [self.lift(operand, working) for operand in self._with_marks(operands)]
        return Traced(self, operations.apply(self.builder, function, result, exprs))

    def unary(self, function: str, x: Value) -> Traced:
        return Traced(self, operations.apply(self.builder, function, x.dtype, [self.lift(x)]))

    def erf(self, x: Value) -> Value:
        return self.unary("erf", x) if isinstance(x, Traced) else special.erf(np, x)

    def where(self, condition: Value, a: Value, b: Value) -> Value:
        if not any(isinstance(operand, Traced) for operand in (condition, a, b)):
            return np.where(condition, a, b)
        kinds = _kind(a), _kind(b)
        same = isinstance(kinds[0], np.dtype) and kinds[0] is kinds[1]
        dtype = kinds[0] if same else operations.numpy_types("add", *kinds)[1]
        condition, a, b = self._with_marks([condition, a, b])
        operands = [self.lift(condition, BOOL), self.lift(a, dtype), self.lift(b, dtype)]
        return Traced(self, operations.apply(self.builder, "where", dtype, operands))

    def clip(self, x: Value, low: Value, high: Value) -> Value:
        x = x if low is None else self.ufunc("maximum", x, low)
        return x if high is None else self.ufunc("minimum", x, high)

    def asarray(self, value: Value, dtype: Any = None) -> Value:
        if isinstance(value, Traced):
            return value if dtype is None else value.astype(dtype)
        return np.asarray(value, dtype)

    def traced(self, value: Value) -> Traced:
        return value if isinstance(value, Traced) else Traced(self, self.lift(value))

    def in_memory(self, value: Value) -> Traced:
        """The value, computed once however often it is read."""
        return Traced(self, operations.movable(self.builder, self.lift(value), 1))

    def arange(self, *bounds: int, dtype: Any = INT64) -> Traced:
        steps = range(*bounds)
        count = bounds[0] if len(bounds) == 1 and steps else len(steps)
        return Traced(self, Iota(as_shape(count), (steps.step,), steps.start)).astype(dtype)

    def full(self, shape: Any, value: Value, dtype: Any = None) -> Traced:
        return self.broadcast_to(self.asarray(value, dtype), shape)

    def zeros(self, shape: Any, dtype: Any = float) -> Traced:
        return self.full(shape, 0, dtype)

    def ones(self, shape: Any, dtype: Any = float) -> Traced:
        return self.full(shape, 1, dtype)

    def broadcast_to(self, x: Value, shape: Any) -> Traced:
        return Traced(self, operations.broadcast(self.builder, self.lift(x), as_shape(shape)))

    def expand_dims(self, x: Value, axis: int) -> Value:
        axis = normalize_axis_index(axis, x.ndim + 1)
        return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))

    def swapaxes(self, x: Value, first: int, second: int) -> Value:
        order = list(range(x.ndim))
        order[first], order[second] = order[second], order[first]
        return x.transpose(order)

    def moveaxis(self, x: Value, source: int, target: int) -> Value:
        order = list(range(x.ndim))
        order.insert(normalize_axis_index(target, x.ndim), order.pop(source))
        return x.transpose(order)

    def concatenate(self, parts: Sequence[Value], axis: int = 0) -> Traced:
        if len({(part.dtype, part.ndim) for part in parts}) > 1:
            raise UntraceableError("the parts differ in type or rank")
        axis = normalize_axis_index(axis, parts[0].ndim)
        return Traced(self, operations.concatenate(self.builder, [self.lift(part) for part in parts], axis))

    def stack(self, parts: Sequence[Value], axis: int = 0) -> Traced:
        return self.concatenate([self.expand_dims(part, axis) for part in parts], axis)

    def pad(self, x: Value, widths: Sequence[Sequence[int]], *, constant_values: Any = 0) -> Traced:
        shape = as_shape([size + before + after for size, (before, after) in zip(x.shape, widths, strict=True)])
        source = operations.movable(self.builder, self.lift(x))
        fill = np.array(constant_values, x.dtype).item()
        return Traced(self, movement.padded(source, [before for before, _ in widths], shape, fill))

    def take(self, x: Value, indices: Value, axis: int) -> Traced:
        axis, index = normalize_axis_index(axis, x.ndim), operations.movable(self.builder, self.lift(indices))
        if isinstance(size := x.shape[axis], Varying) and self._is_computed_table(indices):
            length = indices.shape[-1]
            length = size * (length // size) if length % size == 0 else Varying(length)
            index = weights.with_marks(index, as_shape((*indices.shape[:-1], length)))
        rank, shape = len(index.shape), as_shape((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))
        before, after, own = (
            movement.identity(x.ndim)[:axis],
            movement.identity(x.ndim)[axis + 1 :],
            movement.identity(rank),
        )
        places: list[Expr] = [*movement.coordinates(shape, [*before, *[None] * rank, *after], [0] * x.ndim)]
        places[axis] = movement.remap(index, shape, [*[None] * axis, *own, *[None] * len(after)])
        return Traced(self, operations.take(self.builder, self.lift(x), shape, places, [axis]))

    def take_along_axis(self, x: Value, indices: Value, axis: int) -> Traced:
        axis, index = normalize_axis_index(axis, x.ndim), operations.movable(self.builder, self.lift(indices))
        source_shape = (*index.shape[:axis], x.shape[axis], *index.shape[axis + 1 :])
        places: list[Expr] = [*movement.coordinates(index.shape, movement.identity(x.ndim), [0] * x.ndim)]
        places[axis] = index
        source = operations.broadcast(self.builder, self.lift(x), source_shape)
        return Traced(self, operations.take(self.builder, source, index.shape, places, [axis]))

    def checked_indices(self, indices: Value, size: int) -> Traced:
        return self.take(self.arange(size), indices, axis=0)

    def scatter_rows(self, table: Value, rows: Value, updates: Value) -> Traced:
        return rewrites.scattered(self, self.traced(table), self.traced(rows), self.traced(updates))

    def recurrence(self, advance: rewrites.Advance, times: range, state: State) -> State:
        return rewrites.recurrence(self, advance, times, state)

    def diagonal(self, x: Value, offset: int, first: int, second: int) -> Traced:
        if offset or x.shape[first] != x.shape[second]:
            raise UntraceableError("only the main diagonal of a square is traced")
        others = [axis for axis in range(x.ndim) if axis not in (first, second)]
        square = self.in_memory(x).transpose([*others, first, second])
        return square.reshape(*square.shape[:-2], x.shape[first] * x.shape[second])[..., :: x.shape[first] + 1]

    def cumsum(self, x: Value, axis: int, dtype: Any) -> Traced:
        return rewrites.running(self, "add", self.traced(x).astype(dtype), axis)

    def cumprod(self, x: Value, axis: int, dtype: Any) -> Traced:
        return rewrites.running(self, "multiply", self.traced(x).astype(dtype), axis)

    def sum(self, x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return self._reduce("sum", "add", x, axis, keepdims)

    def prod(self, x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return self._reduce("prod", "multiply", x, axis, keepdims)

    def max(self, x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return self._reduce("max", "maximum", x, axis, keepdims)

    def min(self, x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return self._reduce("min", "minimum", x, axis, keepdims)

    def mean(self, x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        count = math.prod(x.shape[each] for each in _axes(x, axis))
        result = self.sum(x, axis, keepdims=keepdims) / count
        if isinstance(result, Traced) and isinstance(result.expr, Apply):
            result.expr.wide = self.lift(x).wide
        return result

    def argmax(self, x: Value, axis: int) -> Value:
        return self._first_of(x, self.max(x, axis, keepdims=True), axis)

    def argmin(self, x: Value, axis: int) -> Value:
        return self._first_of(x, self.min(x, axis, keepdims=True), axis)

    def matmul(self, a: Value, b: Value) -> Traced:
        if a.dtype != b.dtype:
            raise UntraceableError("the operands differ in type")
        return Traced(self, matmul.product(self.builder, self.lift(a), self.lift(b), a.dtype))

    def integer_matmul(self, a: Value, b: Value) -> Traced:
        return Traced(self, matmul.product(self.builder, self.lift(a), self.lift(b), INT32))

    def to_bytes(self, steps: Value, zero: Value, dtype: DType) -> Traced:
        """Quantization's rounding, offset and saturation, without the GPU's slow conversions."""
        operands = [self.lift(steps, FLOAT32), self.lift(0 if zero is None else zero, INT32)]
        return Traced(self, operations.apply(self.builder, f"quantize_{dtype.name}", dtype, operands))

    def fused_attention(self, scoring: Scoring, q: Value, k: Value, v: Value) -> Traced | None:
        operands, masks = [self.lift(each) for each in (q, k, v)], [self.lift(mask) for mask in scoring.masks]
        result = attention.attend(self.builder, scoring, operands, masks)
        return None if result is None else Traced(self, result)

    def _is_computed_table(self, value: Value) -> bool:
        return isinstance(value, np.ndarray) and value.ndim > 1 and not self.builder.context.weights.is_adopted(value)

    def _with_marks(self, operands: Sequence[Value]) -> Sequence[Value]:
        """Tables that the host computes from a shape, such as a Resize's, must not put its sizes into a kernel."""
        if not any(map(self._is_computed_table, operands)):
            return operands
        shape = operations.broadcast_shapes([getattr(operand, "shape", ()) for operand in operands])
        return [
            Traced(self, weights.with_marks(self.lift(x), shape)) if self._is_computed_table(x) else x for x in operands
        ]

    def _first_of(self, x: Value, best: Value, axis: int) -> Value:
        axis = normalize_axis_index(axis, x.ndim)
        positions = self.arange(x.shape[axis]).reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))
        return self.min(self.where((x == best) | (x != x), positions, x.shape[axis]), axis)

    def _reduce(self, name: str, function: str, x: Value, axis: Axes, keepdims: bool) -> Value:
        if not isinstance(x, Traced):
            return getattr(np, name)(x, axis=axis, keepdims=keepdims)
        if not x.size:
            return self.traced(getattr(np, name)(np.zeros(x.shape, x.dtype), axis=axis, keepdims=keepdims))
        axes, dtype = _axes(x, axis), _reduced_type(name, x.dtype)
        working = FLOAT32 if dtypes.is_float(dtype) and dtype.itemsize < 4 else dtype
        source = operations.reducible(self.builder, x.expr)
        result = Traced(self, cast(operations.reduce(self.builder, function, cast(source, working), axes), dtype))
        return (
            result.reshape([1 if each in axes else size for each, size in enumerate(x.shape)]) if keepdims else result
        )


@functools.cache
def _reduced_type(name: str, dtype: DType) -> DType:
    result: DType = getattr(np, name)(np.ones(1, dtype)).dtype
    return result


def _axes(x: Value, axis: Axes) -> tuple[int, ...]:
    return normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)


def _kind(value: Value) -> Any:
    """A dtype, or the class of a Python number, which takes the other operand's type."""
    if type(value) in _PYTHON_NUMBERS:
        return int if isinstance(value, Varying) else type(value)
    return value.dtype
