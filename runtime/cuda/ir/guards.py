"""What a program assumes of a request's sizes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Atom, Bounds, Dim, Sym
from onnx_opt.runtime.cuda.ir.expressions import DeclinedError
from onnx_opt.runtime.cuda.ir.sizes import Point, atom_of, degrees, is_variable


@dataclass(frozen=True)
class Guard:
    """low <= size <= high, and the size is none of `excluded`."""

    size: Sym
    low: float = -math.inf
    high: float = math.inf
    excluded: frozenset[int] = frozenset()

    def holds(self, point: Point) -> bool:
        value = point(self.size)
        return self.low <= value <= self.high and value not in self.excluded


class ShapeEnv:
    """Answers questions about sizes by the request at hand, and keeps each answer as a guard.

    With `may_pin`, a lowering may ask for a size's very value. The program then serves that value alone.
    """

    def __init__(self, *, may_pin: bool = False) -> None:
        self.hint = Point({})
        """The request at hand."""
        self.aliases: dict[Atom, Dim] = {}
        """Atoms that the graph requires to equal something simpler. Lowering again uses that in their place."""
        self._may_pin = may_pin
        self._guards: dict[Sym, Guard] = {}

    @property
    def guards(self) -> tuple[Guard, ...]:
        return tuple(self._guards.values())

    def forget_guards(self) -> None:
        self._guards = {}

    def variable(self, like: Sym, value: int) -> Sym:
        """A new one, which is written like this named size."""
        size = dims.variable(repr(like))
        while size.atom in self.hint.variables:
            size = dims.variable(f"{size}_")
        assert size.atom and value >= 1
        self.hint = Point({**self.hint.variables, size.atom: value})
        return size

    def simplified(self, size: Dim) -> Dim:
        """The size, or what it was found to equal."""
        simplest = self._resolved(size)
        self.equal(size, simplest)
        return simplest

    def at_most(self, a: Dim, b: Dim) -> bool:
        holds = self.hint(a) <= self.hint(b)
        self._require_sign(b - a if holds else a - b - 1)
        return holds

    def equal(self, a: Dim, b: Dim) -> bool:
        difference = a - b
        if not isinstance(difference, Sym):
            return difference == 0
        if self.hint(difference) == 0:
            for size in _extreme_is(a, b) or _extreme_is(b, a) or (difference, -difference):
                self._require_sign(size)
            self._learn(self._resolved(a), self._resolved(b))
            return True
        low, high = self._bounds(difference)
        size, factor, constant = _primitive(difference)
        if low <= 0 <= high and constant % factor == 0:
            guard = self._guards.get(size, Guard(size))
            self._guards[size] = replace(guard, excluded=guard.excluded | {-constant // factor})
        return False

    def extent(self, size: Dim) -> Dim:
        """A tensor's size along an axis. A symbolic one is never zero: an empty tensor gets a program of its own."""
        if not isinstance(size, Sym):
            size = int(size)
        elif not self.at_most(1, size) and self.equal(size, 0):
            return 0
        if self.hint(size) < 0:
            raise ValueError(f"the size {self.hint(size)} is negative")
        return size

    def minimum(self, a: Dim, b: Dim) -> Dim:
        """No guard chooses between them, so requests on both sides share the program."""
        low, high = self._bounds(b - a)
        if low >= 0:
            return a
        return b if high <= 0 else self.simplified(dims.minimum(a, b))

    def maximum(self, a: Dim, b: Dim) -> Dim:
        low, high = self._bounds(b - a)
        if low >= 0:
            return b
        return a if high <= 0 else self.simplified(dims.maximum(a, b))

    def pin(self, size: Dim) -> int:
        value = self.hint(size)
        if self._bounds(size) != (value, value):
            if not self._may_pin:
                raise PinnedError("its code depends on the value of a size")
            self._require_sign(size - value)
            self._require_sign(value - size)
        return value

    def _bounds(self, size: Dim) -> Bounds:
        low, high = dims.bounds(size)
        if isinstance(size, Sym):
            primitive, factor, constant = _primitive(size)
            guard = self._guards.get(primitive, Guard(primitive))
            ends = sorted(end * factor + constant for end in (guard.low, guard.high))
            low = max(low, ends[0])
            high = min(high, ends[1])
        return low, high

    def _require_sign(self, size: Dim) -> None:
        """Guard that `size` is not negative."""
        if not isinstance(size, Sym) or dims.bounds(size)[0] >= 0:
            return
        primitive, factor, constant = _primitive(size)
        guard = self._guards.get(primitive, Guard(primitive))
        if factor > 0:
            self._guards[primitive] = replace(guard, low=max(guard.low, -(constant // factor)))
        else:
            self._guards[primitive] = replace(guard, high=min(guard.high, constant // -factor))

    def _resolved(self, size: Dim) -> Dim:
        while (atom := atom_of(size)) in self.aliases:
            size = self.aliases[atom]
        return size

    def _learn(self, a: Dim, b: Dim) -> None:
        simple, other = sorted((a, b), key=self._complexity)
        atom = atom_of(other)
        if atom is None or atom.kind == "floordiv":  # an alias replaces an atom where it is made
            atom = atom_of(simple)
            simple = other
        if atom and atom.kind != "floordiv" and a != b and atom not in degrees(simple):
            self.aliases[atom] = simple

    def _complexity(self, size: Dim) -> tuple[int, int]:
        """Integers, then variables from the oldest, then the rest."""
        atom = atom_of(size)
        if not isinstance(size, Sym):
            return 0, 0
        if atom and is_variable(atom):
            return 1, list(self.hint.variables).index(atom)
        return 2, len(repr(size))


class PinnedError(DeclinedError):
    """The lowering works only for one value of a size."""


def _extreme_is(size: Dim, winner: Dim) -> list[Dim]:
    """If `size` is a minimum or a maximum of `winner` and others, what must not be negative for it to win."""
    atom = atom_of(size)
    if atom is None or atom.kind not in ("min", "max") or winner not in atom.args:
        return []
    return [other - winner if atom.kind == "min" else winner - other for other in atom.args]


def _primitive(size: Sym) -> tuple[Sym, int, int]:
    """size == factor * primitive + constant, where all multiples and shifts of a size share one primitive."""
    terms = {monomial: factor for monomial, factor in size.terms.items() if monomial}
    factor = math.gcd(*terms.values())
    if terms[min(terms)] < 0:
        factor = -factor
    primitive = Sym({monomial: each // factor for monomial, each in terms.items()})
    return primitive, factor, size.terms.get((), 0)
