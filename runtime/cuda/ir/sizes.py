"""Sizes in a program: integers, or polynomials over the variables that each request gives.

`==` means "equal for every request", so code that compares sizes is right whatever they turn out to be. Only a
`ShapeEnv` may ask what a size is for the request at hand, and its answer becomes a guard.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Atom, Dim, Shape, Sym

_TYPICAL = 64
_HUGE = 2**48


class Point:
    """A value for each variable, and so for every size."""

    def __init__(self, variables: Mapping[Atom, int]) -> None:
        self.variables = dict(variables)
        self._atoms = dict(variables)

    def __call__(self, size: Dim) -> int:
        if not isinstance(size, Sym):
            return size
        return sum(factor * math.prod(map(self._atom, monomial)) for monomial, factor in size.terms.items())

    def _atom(self, atom: Atom) -> int:
        if atom not in self._atoms:
            if is_variable(atom):
                raise KeyError(atom.text)
            self._atoms[atom] = dims.combined(atom, [self(argument) for argument in atom.args])
        return self._atoms[atom]


def is_variable(atom: Atom) -> bool:
    return not atom.args and not atom.function


def atom_of(size: Dim) -> Atom | None:
    """The atom that a size consists of, if it is nothing more."""
    return size.atom if isinstance(size, Sym) else None


def atoms_of(size: Dim) -> list[Atom]:
    return [atom for monomial in size.terms for atom in monomial] if isinstance(size, Sym) else []


def is_real(size: Dim) -> bool:
    """Whether it is a float that the host computes from sizes, such as a scale."""
    atom = atom_of(size)
    return atom is not None and atom.kind == "real"


def opaque(value: int) -> Sym:
    """A number that kernels take as an argument, so that layers which differ only in it share their code."""
    return dims.computed(f"opaque{value}", lambda: value, ())


def degrees(size: Dim) -> Counter[Atom]:
    """How steeply it grows with each variable. Empty for a size that is the same for every request."""
    found: Counter[Atom] = Counter()
    for monomial in size.terms if isinstance(size, Sym) else ():
        found |= sum(map(_degrees_of_atom, monomial), Counter())
    return found


@functools.lru_cache(4096)
def _degrees_of_atom(atom: Atom) -> Counter[Atom]:
    found: Counter[Atom] = Counter([atom] if is_variable(atom) else [])
    for argument in atom.args:
        found |= degrees(argument)
    return found


def known_step(size: Dim) -> int:
    """A number that divides this size for every request."""
    return math.gcd(*size.terms.values()) if isinstance(size, Sym) else abs(size)


def divides(factor: int, *sizes: Dim) -> bool:
    return all(known_step(size) % factor == 0 for size in sizes)


def typical(size: Dim) -> int:
    """A stand-in for choices of strategy, which must be the same for every request."""
    return _with_atoms_at(size, _TYPICAL)


def magnitude(size: Dim) -> int:
    """Orders strides: a multiple of a size is greater than the size, even if the factor is 1 for some request."""
    return _with_atoms_at(size, _HUGE)


def _with_atoms_at(size: Dim, value: int) -> int:
    if not isinstance(size, Sym):
        return abs(size)
    return sum(abs(factor) * int(value ** len(monomial)) for monomial, factor in size.terms.items())


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def round_up(size: Dim, part: int) -> Dim:
    return dims.ceil_div(size, part) * part


def total(sizes: Iterable[Dim]) -> Dim:
    result: Dim = 0
    for size in sizes:
        result = result + size
    return result


def fixed(size: Dim) -> int:
    """A size that the caller knows to be an integer."""
    assert not isinstance(size, Sym), f"{size} changes with the request"
    return size


def dense_strides(shape: Sequence[Dim], order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps, for axes listed from the slowest to the fastest."""
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)
