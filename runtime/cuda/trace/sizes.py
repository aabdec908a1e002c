"""Sizes that change from feed to feed.

Plans are made for concrete shapes. A size that depends on the feed is a `Varying`, which generated
code takes as an argument, so one compiled kernel serves every shape.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx_opt.rewriter.ir.dims import Dim, Sym

Sizes = tuple[int, ...]
_TYPICAL_FACTOR = 64


class Varying(int):
    """An int that other feeds will change, but only to another multiple of `step`. Arithmetic keeps the mark."""

    step: int

    def __new__(cls, value: int, step: int = 1) -> Varying:
        size = int.__new__(cls, value)
        size.step = step
        return size

    def __add__(self, other: int) -> int:
        if not isinstance(other, int):
            return NotImplemented
        return (
            Varying(int(self) + int(other), math.gcd(self.step, known_step(other)))
            if other or type(other) is Varying
            else self
        )

    def __mul__(self, other: int) -> int:
        if type(other) is int:  # planning does little else, so this case is spelled out
            if other == 1 or not other:
                return other and self
            product = int.__new__(Varying, int(self) * other)
            product.step = self.step * abs(other)
            return product
        if not isinstance(other, int):
            return NotImplemented
        return Varying(int(self) * int(other), self.step * known_step(other)) if known_step(other) else 0

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        exact = type(other) is int and self.step % other == 0
        return Varying(int(self) // int(other), self.step // abs(other) if exact else 1)

    def __rfloordiv__(self, other: int) -> int:
        return Varying(other // int(self))


def known_step(size: int) -> int:
    """A number that divides this size for every feed."""
    return size.step if isinstance(size, Varying) else abs(size)


def divides(factor: int, *sizes: int) -> bool:
    return all(known_step(size) % factor == 0 for size in sizes)


def typical(size: int) -> int:
    """A stand-in for choices of strategy, which must not follow the feed or each feed would compile anew."""
    return size.step * _TYPICAL_FACTOR if isinstance(size, Varying) else size


def ceil_div(size: int, part: int) -> int:
    return (size + part - 1) // part


def round_up(size: int, part: int) -> int:
    return size if divides(part, size) else ceil_div(size, part) * part


def marked(shape: Sequence[int], symbolic: Sequence[Dim] | None) -> Sizes:
    """`shape` with the sizes that inference could not fix marked. Sizes 0 and 1 always get their own plan."""
    if symbolic is None or len(symbolic) != len(shape):
        return tuple(Varying(size) if size > 1 else int(size) for size in shape)
    return tuple(
        Varying(size, math.gcd(size, *dim.terms.values())) if isinstance(dim, Sym) and size > 1 else int(size)
        for size, dim in zip(shape, symbolic, strict=True)
    )


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Sizes:
    """Strides without gaps, for axes listed from the slowest to the fastest."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)
