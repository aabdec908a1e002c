"""Symbolic sizes as an operator's NumPy definition sees them: numbers whose every comparison becomes a guard."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir.dims import Dim, Shape, Sym
from onnx_opt.runtime.cuda.ir.expressions import DeclinedError
from onnx_opt.runtime.cuda.ir.guards import ShapeEnv


def _arithmetic(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Size, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            raise DeclinedError("it combines a size with a table on the host")
        if isinstance(other, float):
            return function(other, int(self)) if reflected else function(int(self), other)
        if not is_size(other):
            return NotImplemented
        operands = (dim_of(other), self.dim) if reflected else (self.dim, dim_of(other))
        return traced_size(self.env, function(*operands))

    return method


def _comparison(decide: Callable[[ShapeEnv, Dim, Dim], bool]) -> Callable[..., Any]:
    def method(self: Size, other: Any) -> Any:
        return decide(self.env, self.dim, dim_of(other)) if is_size(other) else NotImplemented

    return method


class Size:
    """It is no `int`, so nothing can use its value unnoticed."""

    __array_ufunc__ = None  # NumPy's operators defer to ours

    def __init__(self, env: ShapeEnv, dim: Sym) -> None:
        self.env = env
        self.dim = dim

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __rsub__ = _arithmetic(operator.sub, reflected=True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, reflected=True)
    __mod__ = _arithmetic(operator.mod)
    __rmod__ = _arithmetic(operator.mod, reflected=True)
    __eq__ = _comparison(ShapeEnv.equal)
    __le__ = _comparison(ShapeEnv.at_most)
    __lt__ = _comparison(lambda env, a, b: env.at_most(a + 1, b))
    __ge__ = _comparison(lambda env, a, b: env.at_most(b, a))
    __gt__ = _comparison(lambda env, a, b: env.at_most(b + 1, a))

    def __neg__(self) -> Any:
        return self * -1

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __bool__(self) -> bool:
        return not self.env.equal(self.dim, 0)

    def __index__(self) -> int:
        return self.env.pin(self.dim)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        """Error messages give the request's own numbers."""
        return str(self.env.hint(self.dim))


def is_size(value: Any) -> bool:
    return isinstance(value, int | np.integer | Size | Sym)


def dim_of(size: Any) -> Dim:
    if isinstance(size, Size):
        return size.dim
    return size if isinstance(size, Sym) else operator.index(size)


def traced_size(env: ShapeEnv, dim: Dim) -> Any:
    return Size(env, dim) if isinstance(dim, Sym) else dim


def as_shape(env: ShapeEnv, sizes: Any) -> Shape:
    """One size or several, of any kind, as the shape of a tensor."""
    listed: Iterable[Any] = [sizes] if is_size(sizes) else sizes
    return tuple(env.extent(dim_of(size)) for size in listed)


def shown(env: ShapeEnv, shape: Iterable[Dim]) -> tuple[int, ...]:
    """The shape in the request at hand, for an error message."""
    return tuple(map(env.hint, shape))
