"""The `xp` that operators are traced with. Functions of NumPy arrays alone are computed at once, on the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Sym
from onnx_opt.rewriter.ir.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from onnx_opt.rewriter.ops.math import special
from onnx_opt.rewriter.ops.nn.attention import Scoring
from onnx_opt.rewriter.ops.nn.recurrent import Layer, State
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.codegen.scalars import FUNCTIONS
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import Apply, DeclinedError, Expr, Iota, Scalar, cast
from onnx_opt.runtime.cuda.ir.program import SizeArray
from onnx_opt.runtime.cuda.lowering import attention, matmul, operations, recurrent, reductions, sequential
from onnx_opt.runtime.cuda.lowering.arrays import Traced
from onnx_opt.runtime.cuda.lowering.builder import Builder
from onnx_opt.runtime.cuda.lowering.sizes import Size, as_shape, dim_of

_ALIASES = {"abs": "absolute", "true_divide": "divide", "mod": "remainder"}
_PYTHON_NUMBERS = (bool, int, float)
Axes = int | Sequence[int] | None


class Tracer:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.env = builder.env

    def __getattr__(self, name: str) -> Callable[..., Value]:
        function = _ALIASES.get(name, name)
        if function not in FUNCTIONS:
            raise DeclinedError(f"kernels have no {name}")
        return functools.partial(self.ufunc, function)

    def lift(self, value: Value, dtype: DType | None = None) -> Expr:
        """The expression of an array, converted to `dtype`, which Python's numbers need."""
        if isinstance(value, Traced):
            expr = value.expr
        elif isinstance(value, Size | Sym):
            expr = Scalar(dim_of(value), INT64)
        elif isinstance(value, SizeArray):
            expr = self._lift_sizes(value)
        elif type(value) in _PYTHON_NUMBERS and dtype is not None:
            return Scalar(np.array(value, dtype).item(), dtype)
        else:
            expr = self.builder.context.weights.lift(np.asarray(value))
        return expr if dtype is None else cast(expr, dtype)

    def ufunc(self, function: str, *operands: Value) -> Value:
        if not any(map(_is_traced, operands)):
            return getattr(np, function)(*operands)
        working, result = operations.numpy_types(function, *map(_kind, operands))
        exprs = [self.lift(operand, working) for operand in operands]
        return Traced(self, operations.apply(self.builder, function, result, exprs))

    def unary(self, function: str, x: Value) -> Traced:
        return Traced(self, operations.apply(self.builder, function, x.dtype, [self.lift(x)]))

    def erf(self, x: Value) -> Value:
        return self.unary("erf", x) if isinstance(x, Traced) else special.erf(np, x)

    def where(self, condition: Value, a: Value, b: Value) -> Value:
        if not any(map(_is_traced, (condition, a, b))):
            return np.where(condition, a, b)
        kinds = _kind(a), _kind(b)
        same = isinstance(kinds[0], np.dtype) and kinds[0] is kinds[1]
        dtype = kinds[0] if same else operations.numpy_types("add", *kinds)[1]
        operands = [self.lift(condition, BOOL), self.lift(a, dtype), self.lift(b, dtype)]
        return Traced(self, operations.apply(self.builder, "where", dtype, operands))

    def clip(self, x: Value, low: Value, high: Value) -> Value:
        x = x if low is None else self.ufunc("maximum", x, low)
        return x if high is None else self.ufunc("minimum", x, high)

    def asarray(self, value: Value, dtype: Any = None) -> Value:
        if _is_traced(value):
            return self.traced(value) if dtype is None else self.traced(value).astype(dtype)
        return np.asarray(value, dtype)

    def traced(self, value: Value) -> Traced:
        return value if isinstance(value, Traced) else Traced(self, self.lift(value))

    def in_memory(self, value: Value) -> Traced:
        """The value, computed once however often it is read."""
        return Traced(self, operations.movable(self.builder, self.lift(value), 1))

    def arange(self, *bounds: Any, dtype: Any = INT64) -> Traced:
        start = dim_of(bounds[0]) if len(bounds) > 1 else 0
        stop = dim_of(bounds[1] if len(bounds) > 1 else bounds[0])
        step = self.env.pin(dim_of(bounds[2])) if len(bounds) > 2 else 1
        distance = stop - start if step > 0 else start - stop
        count = self.env.extent(dims.ceil_div(distance, abs(step))) if self.env.at_most(1, distance) else 0
        return Traced(self, Iota((count,), (step,), start)).astype(dtype)

    def full(self, shape: Any, value: Value, dtype: Any = None) -> Traced:
        return self.broadcast_to(self.asarray(value, dtype), shape)

    def zeros(self, shape: Any, dtype: Any = float) -> Traced:
        return self.full(shape, 0, dtype)

    def ones(self, shape: Any, dtype: Any = float) -> Traced:
        return self.full(shape, 1, dtype)

    def broadcast_to(self, x: Value, shape: Any) -> Traced:
        return Traced(self, operations.broadcast(self.builder, self.lift(x), as_shape(self.env, shape)))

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
            raise DeclinedError("the parts differ in type or rank")
        axis = normalize_axis_index(axis, parts[0].ndim)
        return Traced(self, operations.concatenate(self.builder, [self.lift(part) for part in parts], axis))

    def stack(self, parts: Sequence[Value], axis: int = 0) -> Traced:
        return self.concatenate([self.expand_dims(part, axis) for part in parts], axis)

    def pad(self, x: Value, widths: Sequence[Sequence[Any]], *, constant_values: Any = 0) -> Traced:
        """A negative width crops."""
        source = operations.movable(self.builder, self.lift(x))
        before = [dim_of(width) for width, _ in widths]
        after = [dim_of(width) for _, width in widths]
        shape = as_shape(self.env, map(sum, zip(source.shape, before, after, strict=True)))
        fill = np.array(constant_values, x.dtype).item()
        return Traced(self, movement.padded(source, before, shape, fill))

    def take(self, x: Value, indices: Value, axis: int, *, mode: str = "raise") -> Traced:
        """With mode "clip", an index is clamped where it is read, so even tuning on arbitrary memory stays inside."""
        source = self.lift(x)
        axis = normalize_axis_index(axis, x.ndim)
        index = operations.movable(self.builder, self.lift(indices))
        if mode == "clip":
            index = self.lift(self.clip(Traced(self, index), 0, source.shape[axis] - 1))
        shape = (*source.shape[:axis], *index.shape, *source.shape[axis + 1 :])
        before = movement.identity(x.ndim)[:axis]
        after = movement.identity(x.ndim)[axis + 1 :]
        own = movement.identity(len(index.shape))
        places: list[Expr] = [*movement.coordinates(shape, [*before, *[None] * len(own), *after], [0] * x.ndim)]
        places[axis] = movement.remap(index, shape, [*[None] * axis, *own, *[None] * len(after)])
        return Traced(self, operations.take(self.builder, source, shape, places, [] if mode == "clip" else [axis]))

    def take_along_axis(self, x: Value, indices: Value, axis: int) -> Traced:
        source = self.lift(x)
        axis = normalize_axis_index(axis, x.ndim)
        index = operations.movable(self.builder, self.lift(indices))
        source_shape = (*index.shape[:axis], source.shape[axis], *index.shape[axis + 1 :])
        places: list[Expr] = [*movement.coordinates(index.shape, movement.identity(x.ndim), [0] * x.ndim)]
        places[axis] = index
        source = operations.broadcast(self.builder, source, source_shape)
        return Traced(self, operations.take(self.builder, source, index.shape, places, [axis]))

    def checked_indices(self, indices: Value, size: Any) -> Traced:
        return self.take(self.arange(size), indices, axis=0)

    def recurrent_layer(self, layer: Layer) -> State | None:
        return recurrent.run(self, layer)

    def recurrence(self, advance: sequential.Advance, length: Any, state: State, *, backward: bool) -> State:
        return sequential.recurrence(self, advance, dim_of(length), state, backward=backward)

    def diagonal(self, x: Value, offset: int, first: int, second: int) -> Traced:
        if offset or x.shape[first] != x.shape[second]:
            raise DeclinedError("only the main diagonal of a square is lowered")
        source = self.in_memory(x).expr
        others = [axis for axis in range(x.ndim) if axis not in (first, second)]
        shape = (*(source.shape[axis] for axis in others), source.shape[first])
        places = movement.coordinates(shape, [(axis, 1) for axis in (*others, first)], [0] * x.ndim)
        places[second] = places[first]
        return Traced(self, operations.take(self.builder, source, shape, places, []))

    def cumsum(self, x: Value, axis: int, dtype: Any) -> Traced:
        return sequential.running(self, "add", self.traced(x).astype(dtype), axis)

    def cumprod(self, x: Value, axis: int, dtype: Any) -> Traced:
        return sequential.running(self, "multiply", self.traced(x).astype(dtype), axis)

    def sum(self, x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return self._reduce("sum", "add", x, axis, keepdims)

    def prod(self, x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return self._reduce("prod", "multiply", x, axis, keepdims)

    def max(self, x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return self._reduce("max", "maximum", x, axis, keepdims)

    def min(self, x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        return self._reduce("min", "minimum", x, axis, keepdims)

    def mean(self, x: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        count = dims.volume(dim_of(x.shape[each]) for each in _axes(x, axis))
        result = self.sum(x, axis, keepdims=keepdims) / count
        if isinstance(result, Traced) and isinstance(result.expr, Apply):
            result.expr.may_overflow_fp16 = self.lift(x).may_overflow_fp16
        return result

    def argmax(self, x: Value, axis: int) -> Value:
        return self._first_of(x, self.max(x, axis, keepdims=True), axis)

    def argmin(self, x: Value, axis: int) -> Value:
        return self._first_of(x, self.min(x, axis, keepdims=True), axis)

    def matmul(self, a: Value, b: Value) -> Traced:
        if a.dtype != b.dtype:
            raise DeclinedError("the operands differ in type")
        return Traced(self, matmul.product(self.builder, self.lift(a), self.lift(b), a.dtype))

    def integer_matmul(self, a: Value, b: Value) -> Traced:
        return Traced(self, matmul.product(self.builder, self.lift(a), self.lift(b), INT32))

    def to_bytes(self, steps: Value, zero: Value, dtype: DType) -> Traced:
        """Quantization's rounding, offset and saturation, without the GPU's slow conversions."""
        operands = [self.lift(steps, FLOAT32), self.lift(0 if zero is None else zero, INT32)]
        return Traced(self, operations.apply(self.builder, f"quantize_{dtype.name}", dtype, operands))

    def fused_attention(self, scoring: Scoring, q: Value, k: Value, v: Value) -> Traced | None:
        operands = [self.lift(each) for each in (q, k, v)]
        masks = [self.lift(mask) for mask in scoring.masks]
        try:
            return Traced(self, attention.attend(self.builder, scoring, operands, masks))
        except DeclinedError as declined:
            self.builder.note(f"attention is two products and a softmax, since {declined}")
            return None

    def _lift_sizes(self, sizes: SizeArray) -> Expr:
        elements: list[Dim] = sizes.elements.ravel().tolist()
        joined = operations.concatenate(self.builder, [Scalar(each, sizes.dtype, (1,)) for each in elements], 0)
        return operations.reshape(self.builder, joined, sizes.shape)

    def _first_of(self, x: Value, best: Value, axis: int) -> Value:
        axis = normalize_axis_index(axis, x.ndim)
        positions = self.arange(x.shape[axis]).reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))
        return self.min(self.where((x == best) | (x != x), positions, x.shape[axis]), axis)

    def _reduce(self, name: str, function: str, x: Value, axis: Axes, keepdims: bool) -> Value:
        if not isinstance(x, Traced):
            return getattr(np, name)(x, axis=axis, keepdims=keepdims)
        axes = _axes(x, axis)
        dtype = _reduced_type(name, x.dtype)
        shape = [1 if each in axes else size for each, size in enumerate(x.dims) if keepdims or each not in axes]
        if any(x.dims[each] == 0 for each in axes):
            return self.full(shape, getattr(np, name)(np.zeros(0, x.dtype)), dtype)
        if 0 in x.dims:
            return self.zeros(shape, dtype)
        working = FLOAT32 if dtypes.is_float(dtype) and dtype.itemsize < 4 else dtype
        source = reductions.reducible(self.builder, x.expr)
        result = reductions.reduce(self.builder, function, cast(source, working), axes)
        return Traced(self, cast(result, dtype)).reshape(shape)


@functools.cache
def _reduced_type(name: str, dtype: DType) -> DType:
    result: DType = getattr(np, name)(np.ones(1, dtype)).dtype
    return result


def _axes(x: Value, axis: Axes) -> tuple[int, ...]:
    return normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)


def _is_traced(value: Value) -> bool:
    return isinstance(value, Traced | Size | Sym)


def _kind(value: Value) -> Any:
    """A dtype, or the class of a Python number, which takes the other operand's type."""
    if isinstance(value, Size | Sym):
        return int
    return type(value) if type(value) in _PYTHON_NUMBERS else value.dtype
