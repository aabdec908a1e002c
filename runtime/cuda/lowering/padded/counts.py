"""Sizes that only the device knows. They are polynomials like all others, over counts that kernels write."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Atom, Dim, Shape, Sym
from onnx_opt.rewriter.ir.dtypes import INT64, Array, DType
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.ir.expressions import Scalar
from onnx_opt.runtime.cuda.ir.sizes import degrees, total
from onnx_opt.runtime.cuda.lowering import host, operations
from onnx_opt.runtime.cuda.lowering.arrays import Traced
from onnx_opt.runtime.cuda.lowering.namespace import Tracer

_COMBINED = {"min": "minimum", "max": "maximum", "floordiv": "floor_divide"}
_COSTLIEST_SIZE = 12
"""Each kernel computes a size up to this cost for itself."""


class NeededOnHostError(Exception):
    """A node needs on the host what the device holds."""


@dataclass(frozen=True, eq=False)
class Padded:
    """The tensor is the corner of `array` that has these sizes."""

    array: Traced
    sizes: Shape


@dataclass(frozen=True, eq=False)
class CountArray:
    """A small tensor, such as a shape, of which some elements are counted."""

    elements: Array
    """Of integers and `Sym`. A truth value is 0 or 1."""
    dtype: DType


class Counts:
    """The counts of one stage."""

    def __init__(self, xp: Tracer) -> None:
        self.taken: Traced | None = None
        """Inside a branch that is computed either way: whether it is the one that applies."""
        self.known: dict[Hashable, Any] = {}
        """What rules have derived from sizes, so that tensors of equal sizes get equal counts."""
        self._xp = xp
        self._bounds: dict[Atom, Dim] = {}
        self._values: dict[Dim, Traced] = {}

    def new(self, value: Traced, bound: Dim) -> Dim:
        """A count between 0 and `bound`, which is a size that the host knows."""
        if bound == 0:
            return 0
        limits = (0, math.inf if isinstance(bound, Sym) else bound)
        atom = Atom(f"count {len(self._bounds)}", "named", bounds=limits, exact=True)
        size = Sym({(atom,): 1})
        self._bounds[atom] = bound
        self._values[size] = value.reshape(())
        return size

    def is_counted(self, size: Dim) -> bool:
        return any(atom in self._bounds for atom in degrees(size))

    def axes(self, sizes: Iterable[Dim]) -> list[int]:
        return [axis for axis, size in enumerate(sizes) if self.is_counted(size)]

    def bound(self, size: Dim) -> Dim:
        """What a size is padded to. It follows from the polynomial, so equal sizes are padded alike."""
        if not isinstance(size, Sym) or not self.is_counted(size):
            return size
        terms = []
        for monomial, factor in size.terms.items():
            term = Sym({monomial: factor}) if monomial else factor
            if not self.is_counted(term):
                terms.append(term)
            elif any(atom.bounds[0] < 0 for atom in monomial):
                raise NeededOnHostError
            elif factor > 0:
                terms.append(factor * dims.volume(map(self._bound_of_atom, monomial)))
        return total(terms)

    def room(self, sizes: Iterable[Dim]) -> Shape:
        return tuple(self._xp.env.extent(self.bound(size)) for size in sizes)

    def value(self, size: Dim) -> Traced:
        """The size as a scalar that kernels read."""
        if not isinstance(size, Sym) or not self.is_counted(size):
            return Traced(self._xp, Scalar(size, INT64))
        if size not in self._values:
            terms = (
                functools.reduce(operator.mul, [*map(self._value_of_atom, monomial), self.value(factor)])
                for monomial, factor in size.terms.items()
            )
            expr = functools.reduce(operator.add, terms).expr
            self._values[size] = Traced(self._xp, operations.movable(self._xp.builder, expr, _COSTLIEST_SIZE))
        return self._values[size]

    def holding(self, elements: Any, dtype: DType) -> Value:
        objects = np.array(elements, object)
        return CountArray(objects, dtype) if self.axes(objects.flat) else host.holding(objects, dtype)

    def array(self, value: Value) -> Traced:
        """Any value as kernels read it, with its padding."""
        if isinstance(value, CountArray):
            parts = [self.value(element).reshape(1) for element in value.elements.flat]
            return self._xp.concatenate(parts).reshape(value.elements.shape).astype(value.dtype)
        return value.array if isinstance(value, Padded) else self._xp.traced(value)

    def padded(self, array: Value, sizes: Sequence[Dim]) -> Value:
        """The tensor of these sizes that `array` holds."""
        counted = self.axes(sizes)
        if not counted:
            return array
        if any(dims.bounds(sizes[axis])[0] < 0 for axis in counted):
            raise NeededOnHostError
        room = self.room(sizes)
        fitted = Traced(self._xp, operations.conformed(self._xp.builder, self._xp.lift(array), room, "the padding"))
        true = tuple(size if axis in counted and room[axis] else room[axis] for axis, size in enumerate(sizes))
        return Padded(fitted, true) if self.axes(true) else fitted

    def inside(self, sizes: Sequence[Dim], axes: Iterable[int] | None = None) -> Traced | None:
        """Where an array holds its tensor, along these axes or all, in a branch that is taken. None is everywhere."""
        mask = self.taken
        for axis in range(len(sizes)) if axes is None else axes:
            if self.is_counted(sizes[axis]):
                room = self.bound(sizes[axis])
                positions = self._xp.arange(room).reshape(room, *[1] * (len(sizes) - axis - 1))
                before_end = positions < self.value(sizes[axis])
                mask = before_end if mask is None else mask & before_end
        return mask

    def filled(self, array: Traced, sizes: Sequence[Dim], fill: float, axes: Iterable[int] | None = None) -> Traced:
        mask = self.inside(sizes, axes)
        return array if mask is None else self._xp.where(mask, array, np.array(fill, array.dtype))

    def _bound_of_atom(self, atom: Atom) -> Dim:
        if atom in self._bounds or not self.is_counted(Sym({(atom,): 1})):
            return self._bounds.get(atom, Sym({(atom,): 1}))
        limits = [self.bound(argument) for argument in atom.args]
        if atom.kind == "floordiv" and not isinstance(atom.args[1], Sym):
            return limits[0] // limits[1]
        if atom.kind not in ("min", "max"):
            raise NeededOnHostError
        return functools.reduce(dims.minimum if atom.kind == "min" else dims.maximum, limits)

    def _value_of_atom(self, atom: Atom) -> Traced:
        size = Sym({(atom,): 1})
        if size in self._values or not self.is_counted(size):
            return self.value(size)
        combine = functools.partial(self._xp.ufunc, _COMBINED[atom.kind])
        found: Traced = functools.reduce(combine, map(self.value, atom.args))
        return found


def sizes_of(value: Value) -> Shape:
    if isinstance(value, Padded):
        return value.sizes
    if isinstance(value, CountArray):
        return tuple(value.elements.shape)
    return value.dims if isinstance(value, Traced) else tuple(value.shape)


def is_counted_value(value: Value) -> bool:
    return isinstance(value, Padded | CountArray)
