"""Expressions that behave like arrays, so that an operator's NumPy definition builds them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from onnx_opt.runtime.cuda.trace import movement, operations
from onnx_opt.runtime.cuda.trace.expressions import DEVICE_TYPES, Expr, UntraceableError, cast
from onnx_opt.runtime.cuda.trace.sizes import Sizes, Varying

if TYPE_CHECKING:
    from onnx_opt.runtime.cuda.trace.namespace import Tracer


def _operator(function: str, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Traced, *others: Any) -> Any:
        return self.xp.ufunc(function, *((*others, self) if reflected else (self, *others)))

    return method


def _delegate(function: str) -> Callable[..., Any]:
    def method(self: Traced, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self.xp, function)(self, *arguments, **keywords)

    return method


class Traced:
    __array_ufunc__ = None  # NumPy's operators defer to ours

    def __init__(self, xp: Tracer, expr: Expr) -> None:
        self.xp, self._expr = xp, expr
        self.shape, self.dtype, self.ndim = expr.shape, expr.dtype, len(expr.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def expr(self) -> Expr:
        return movement.resolved(self._expr)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and")
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or")
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("left_shift"), _operator("right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__, __invert__, __abs__ = _operator("negative"), _operator("invert"), _operator("absolute")
    __matmul__, swapaxes = _delegate("matmul"), _delegate("swapaxes")
    sum, mean, max, min = _delegate("sum"), _delegate("mean"), _delegate("max"), _delegate("min")

    def _unknown_until_run(self, *_: object, **__: object) -> NoReturn:
        raise UntraceableError("the operator needs the values themselves")

    __array__ = __bool__ = __float__ = __index__ = __iter__ = __setitem__ = item = tolist = _unknown_until_run

    def astype(self, dtype: Any, *, copy: bool = True) -> Traced:
        if (dtype := np.dtype(dtype)) not in DEVICE_TYPES:
            raise UntraceableError(f"kernels have no type {dtype}")
        return Traced(self.xp, cast(self.expr, dtype))

    def reshape(self, *sizes: Any) -> Traced:
        shape = as_shape(sizes[0] if len(sizes) == 1 else sizes)
        if -1 in shape:
            rest = math.prod(size for size in shape if size != -1)
            shape = as_shape([self.size // rest if size == -1 else size for size in shape])
        return self if shape == self.shape else Traced(self.xp, operations.reshape(self.xp.builder, self.expr, shape))

    def ravel(self) -> Traced:
        return self.reshape(-1)

    def transpose(self, *order: Any) -> Traced:
        axes = order[0] if len(order) == 1 and not isinstance(order[0], int) else order or None
        axes = range(self.ndim)[::-1] if axes is None else [range(self.ndim)[axis] for axis in axes]
        if sorted(axes) != list(range(self.ndim)):
            raise ValueError(f"{axes} is not an order of {self.ndim} axes")
        return Traced(self.xp, movement.transpose(self.expr, axes))

    @property
    def T(self) -> Traced:
        return self.transpose()

    def __getitem__(self, key: Any) -> Traced:
        items = list(key) if isinstance(key, tuple) else [key]
        if not all(item is None or item is ... or isinstance(item, slice | int | np.integer) for item in items):
            raise UntraceableError("only basic indexing is traced")
        rest = [slice(None)] * (self.ndim - sum(item is not None and item is not ... for item in items))
        at = items.index(...) if ... in items else len(items)
        items[at : at + 1] = rest
        shape: list[int] = []
        sources: list[movement.Source] = []
        starts: list[int] = []
        for item in items:
            if item is None:
                shape.append(1)
                sources.append(None)
            elif isinstance(item, slice):
                start, length, step = _sliced(item, self.shape[len(starts)])
                shape.append(length)
                sources.append((len(starts), step))
                starts.append(start)
            else:
                starts.append(range(self.shape[len(starts)])[item])
        whole = math.prod(shape) == self.size and not any(starts)
        expr = self.expr if whole or not self.expr.heavy else self.xp.builder.realize(self.expr)
        return Traced(self.xp, movement.remap(expr, as_shape(shape), sources, starts))


def as_shape(sizes: int | Sequence[int]) -> Sizes:
    """Sizes of 0 and 1 lose their mark, because code is specialized for them."""
    listed = [sizes] if isinstance(sizes, int | np.integer) else sizes
    return tuple(size if isinstance(size, Varying) and size > 1 else int(size) for size in listed)


def _sliced(item: slice, size: int) -> tuple[int, int, int]:
    start, stop, step = item.indices(size)
    length = len(range(start, stop, step))
    if length == size and step == 1:
        return 0, size, 1
    if any(isinstance(each, Varying) for each in (size, item.start, item.stop)):
        start, length = Varying(start) if start else 0, Varying(length)
    return start if length else 0, length, step
