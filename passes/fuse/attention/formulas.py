"""Integer tensors and conditions that are linear in each element's indices."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Atom, Dim, Shape, Sym
from onnx_opt.rewriter.ir.dtypes import Array

_LARGEST_STEP = 2**31
_COMBINATIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "min": dims.minimum,
    "max": dims.maximum,
    "broadcast": dims.broadcast,
}


@dataclass(frozen=True)
class Formula:
    """`offset + sum(step * index)`, with one step for each axis. As a condition, it holds where that is at most 0."""

    offset: Dim
    steps: tuple[int, ...]

    @staticmethod
    def constant(value: Dim, rank: int) -> Formula:
        return Formula(value, (0,) * rank)

    def __add__(self, other: Formula) -> Formula:
        return Formula(self.offset + other.offset, tuple(a + b for a, b in zip(self.steps, other.steps, strict=True)))

    def scaled(self, factor: int, shift: Dim = 0) -> Formula:
        return Formula(self.offset * factor + shift, tuple(step * factor for step in self.steps))

    def negated(self) -> Formula:
        """The opposite condition."""
        return self.scaled(-1, 1)

    def always_holds(self, shape: Shape) -> bool:
        rises = (step * (size - 1) for step, size in zip(self.steps, shape, strict=True) if step > 0)
        return dims.at_most(sum(rises, self.offset), 0)

    def broadcast(self, shape: Shape, target: Shape) -> Formula | None:
        """The formula after broadcasting, unless an axis that it varies along may be repeated."""
        steps = [0 if size == 1 else step for step, size in zip(self.steps, shape, strict=True)]
        for step, size, wanted in zip(reversed(steps), reversed(shape), reversed(target), strict=False):
            if step and not _spans(size, wanted):
                return None
        return Formula(self.offset, (0,) * (len(target) - len(shape)) + tuple(steps))


def progression(values: Array) -> Formula | None:
    """The formula of an integer array, if it has one."""
    if not values.size:
        return None
    first = int(values.flat[0])
    steps = [int(values.take(1, axis).flat[0]) - first if size > 1 else 0 for axis, size in enumerate(values.shape)]
    if max(map(abs, (first, *steps))) > _LARGEST_STEP:
        return None
    indices: tuple[Array, ...] = np.indices(values.shape, sparse=True)
    expected = sum((step * index for step, index in zip(steps, indices, strict=True)), first)
    return Formula(first, tuple(steps)) if (values == expected).all() else None


def triangle(values: Array) -> Formula | None:
    """The condition, if a boolean array is the same everywhere or holds one triangle throughout."""
    if values.all() or not values.any():
        return Formula.constant(int(not values.all()), values.ndim)
    if values.ndim < 2:
        return None
    first = values[(0,) * (values.ndim - 2)]
    if not first[0, 0] and first[0, -1]:
        opposite = triangle(~values)
        return opposite and opposite.negated()
    diagonal, (rows, columns) = int(first[0].sum()) - 1, first.shape
    if not (values == np.tri(rows, columns, diagonal, bool)).all():
        return None
    return Formula(-diagonal, (0,) * (values.ndim - 2) + (-1, 1))


def unless_empty(size: Dim, length: Dim) -> Dim:
    """`size`, simplified for the runs in which `length` is not zero."""
    if isinstance(size, int) or isinstance(length, int) or length.atom is None:
        return size
    total: Dim = 0
    for atoms, coefficient in size.terms.items():
        total = total + coefficient * dims.volume(_atom_unless_empty(atom, length) for atom in atoms)
    return total


def _atom_unless_empty(atom: Atom, length: Sym) -> Dim:
    if atom == length.atom and atom.bounds == (0, math.inf):
        atom = replace(atom, bounds=(1, math.inf))
    elif atom.kind in _COMBINATIONS:
        return functools.reduce(_COMBINATIONS[atom.kind], (unless_empty(arg, length) for arg in atom.args))
    return Sym({(atom,): 1})


def _spans(size: Dim, wanted: Dim) -> bool:
    """Whether two sizes are equal in every run in which they broadcast, as n and min(n, 512) are."""
    if size == wanted:
        return True
    atom = None if isinstance(size, int) else size.atom
    return bool(atom and atom.kind == "min" and all(arg == wanted or dims.at_most(2, arg) for arg in atom.args))
