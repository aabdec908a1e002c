"""Expressions that behave like arrays, so that an operator's NumPy definition builds them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import DEVICE_TYPES, DeclinedError, Expr, cast
from onnx_opt.runtime.cuda.ir.guards import ShapeEnv
from onnx_opt.runtime.cuda.lowering import operations
from onnx_opt.runtime.cuda.lowering.sizes import as_shape, dim_of, is_size, traced_size

if TYPE_CHECKING:
    from onnx_opt.runtime.cuda.lowering.namespace import Tracer


def _operator(function: str, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Traced, *others: Any) -> Any:
        return self.xp.ufunc(function, *((*others, self) if reflected else (self, *others)))

    return method


def _delegate(function: str) -> Callable[..., Any]:
    def method(self: Traced, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self.xp, function)(self, *arguments, **keywords)

    return method


class Traced:
    def __init__(self, xp: Tracer, expr: Expr) -> None:
        self.xp = xp
        self.dims = expr.shape
        self.dtype = expr.dtype
        self.ndim = len(expr.shape)
        self._expr = expr

    @property
    def shape(self) -> tuple[Any, ...]:
        """`dims`, for a definition."""
        return tuple(traced_size(self.xp.env, dim) for dim in self.dims)

    @property
    def size(self) -> Any:
        return traced_size(self.xp.env, self._expr.size)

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
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("left_shift"), _operator("right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __neg__ = _operator("negative")
    __invert__ = _operator("invert")
    __abs__ = _operator("absolute")
    __matmul__ = _delegate("matmul")
    swapaxes = _delegate("swapaxes")
    sum, mean, max, min = map(_delegate, ("sum", "mean", "max", "min"))

    def _unknown_until_run(self, *_: object, **__: object) -> NoReturn:
        raise DeclinedError("it needs the values themselves")

    def _changed_in_place(self, *_: object, **__: object) -> NoReturn:
        raise DeclinedError("it writes to single places")

    __array__ = __bool__ = __float__ = __index__ = __iter__ = item = tolist = _unknown_until_run
    __setitem__ = copy = _changed_in_place

    def __len__(self) -> int:
        return int(self.shape[0])

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            raise DeclinedError(f"kernels have no such use of {function.__name__}")
        return getattr(self.xp, function.__name__)(*operands)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        raise DeclinedError(f"kernels have no {name}")

    def astype(self, dtype: Any, *, copy: bool = True) -> Traced:
        if (dtype := np.dtype(dtype)) not in DEVICE_TYPES:
            raise DeclinedError(f"kernels have no type {dtype}")
        return Traced(self.xp, cast(self.expr, dtype))

    def reshape(self, *sizes: Any) -> Traced:
        listed = sizes[0] if len(sizes) == 1 and not is_size(sizes[0]) else sizes
        wanted = [dim_of(size) for size in listed]
        if -1 in wanted:
            rest = dims.volume(as_shape(self.xp.env, [size for size in wanted if size != -1]))
            wanted[wanted.index(-1)] = self._expr.size // rest
        shape = as_shape(self.xp.env, wanted)
        return self if shape == self.dims else Traced(self.xp, operations.reshape(self.xp.builder, self.expr, shape))

    def narrow(self, axis: int, start: Dim, length: Dim) -> Traced:
        """A part that the caller has guarded to lie inside."""
        if (start, length) == (0, self.dims[axis]):
            return self
        expr = self.xp.builder.realize(self.expr) if self.expr.heavy else self.expr
        return Traced(self.xp, movement.narrow(expr, axis, start if length else 0, length))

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
        if not all(item is None or item is ... or isinstance(item, slice) or is_size(item) for item in items):
            raise DeclinedError("it indexes with arrays")
        rest = [slice(None)] * (self.ndim - sum(item is not None and item is not ... for item in items))
        at = next((at for at, item in enumerate(items) if item is ...), len(items))
        items[at : at + 1] = rest
        shape: list[Dim] = []
        sources: list[movement.Source] = []
        starts: list[Dim] = []
        for item in items:
            if item is None:
                shape.append(1)
                sources.append(None)
            elif isinstance(item, slice):
                start, length, step = _sliced(self.xp.env, item, self.dims[len(starts)])
                shape.append(length)
                sources.append((len(starts), step))
                starts.append(start)
            else:
                starts.append(operations.from_start(self.xp.env, dim_of(item), self.dims[len(starts)]))
        whole = dims.volume(shape) == self._expr.size and not any(starts)
        expr = self.expr if whole or not self.expr.heavy else self.xp.builder.realize(self.expr)
        return Traced(self.xp, movement.remap(expr, tuple(shape), sources, starts))


def _sliced(env: ShapeEnv, item: slice, size: Dim) -> tuple[Dim, Dim, int]:
    """The first index, the length and the step, as Python has them."""
    step = 1 if item.step is None else int(item.step)
    if step == 0:
        raise ValueError("a step is zero")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def position(index: Any, default: Dim, *, clamps_above: bool) -> Dim:
        """An index that passes the end on the other side leaves nothing, and so needs no clamping."""
        if index is None:
            return default
        place = dim_of(index)
        if isinstance(place, int) and abs(place) >= dims.LARGEST_SIZE and env.at_most(size, abs(place)):
            return high if place > 0 else low  # exporters write this for "to the end"
        if env.at_most(0, place):
            return env.minimum(place, high) if clamps_above else place
        return place + size if clamps_above else env.maximum(place + size, low)

    first = position(item.start, low if step > 0 else high, clamps_above=step < 0)
    stop = position(item.stop, high if step > 0 else low, clamps_above=step > 0)
    distance = stop - first if step > 0 else first - stop
    if not env.at_most(1, distance):
        return 0, 0, step
    return first, env.extent(dims.ceil_div(distance, abs(step))), step
