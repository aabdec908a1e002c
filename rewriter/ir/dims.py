"""Symbolic dimensions: integer polynomials over named sizes, floor divisions, minima and maxima.

`==` means "equal for every input". `!=` only means "not shown to be equal".
"""

from __future__ import annotations

import hashlib
import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

Dim: TypeAlias = "int | Sym"
Shape: TypeAlias = "tuple[Dim, ...]"
Bounds: TypeAlias = tuple[float, float]
Monomial: TypeAlias = "tuple[Atom, ...]"
Kind: TypeAlias = Literal["named", "unknown", "floordiv", "min", "max", "broadcast", "integer", "real"]

LARGEST_SIZE = 2**31 - 1
"""No symbolic size is taken to exceed this, which exporters write to mean "to the end"."""

# A longer expression is replaced by an unknown, which keeps inference linear in the graph's size.
_LONGEST_TEXT = 600
# An exact atom is never replaced. Past this length, a digest stands for its text.
_LONGEST_EXACT_TEXT = 120
_serial = itertools.count()


@dataclass(frozen=True, order=True, slots=True)
class Atom:
    """A factor that is not itself a polynomial."""

    text: str
    kind: Kind
    args: tuple[Dim, ...] = field(default=(), compare=False)
    bounds: Bounds = field(default=(0, math.inf), compare=False)
    exact: bool = field(default=False, compare=False)
    """Whether expressions that hold it must stay computable, as those of a compiled program must."""
    function: Callable[..., Any] | None = field(default=None, compare=False)
    """Computes an "integer" or a "real" atom from its arguments."""


class Sym:
    """A polynomial with at least one atom. Arithmetic that cancels every atom returns an int."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash = hash(frozenset(terms.items()))

    @property
    def atom(self) -> Atom | None:
        """The atom that this dimension consists of, if it is nothing more."""
        (monomial, coefficient), *others = self.terms.items()
        return monomial[0] if not others and coefficient == 1 and len(monomial) == 1 else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sym) and self._hash == other._hash and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        terms = dict(self.terms)
        for monomial, coefficient in _terms(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return _polynomial(terms)

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        terms: dict[Monomial, int] = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), _terms(other).items()):
            monomial = tuple(sorted(left + right))
            terms[monomial] = terms.get(monomial, 0) + a * b
        return _polynomial(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        parts = []
        for monomial, coefficient in sorted(self.terms.items(), key=lambda term: (not term[0], term)):
            factors = [atom.text for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            parts.append(("- " if coefficient < 0 else "+ ") + "*".join(factors))
        return " ".join(parts).removeprefix("+ ")


def named(name: str) -> Sym:
    """The size that graph inputs call `name`."""
    text = name if name.isidentifier() else repr(name)
    return Sym({(Atom(text, "named"),): 1})


def variable(text: str) -> Sym:
    """A size of at least one that a compiled program is given with each request."""
    return Sym({(Atom(text, "named", bounds=(1, math.inf), exact=True),): 1})


def computed(name: str, function: Callable[..., Any], args: Iterable[Dim], *, real: bool = False) -> Sym:
    """`function(*args)`, for what no polynomial says. Equal names must mean equal functions."""
    arguments = tuple(args)
    text = _abbreviated(f"{name}({', '.join(map(repr, arguments))})")
    atom = Atom(text, "real" if real else "integer", arguments, (-math.inf, math.inf), True, function)
    return Sym({(atom,): 1})


def unknown(bounds: Bounds = (0, math.inf)) -> Sym:
    """A new size that is equal only to itself."""
    return Sym({(Atom(f"?{next(_serial)}", "unknown", bounds=bounds),): 1})


def bounded_below(dim: Dim, least: Mapping[Atom, float]) -> Dim:
    """An input's size with the lower bound that `least` gives it, or else zero. It still equals `dim`."""
    atom = dim.atom if isinstance(dim, Sym) else None
    return Sym({(replace(atom, bounds=(least.get(atom, 0), math.inf)),): 1}) if atom and not atom.args else dim


def vagueness(dim: Dim) -> tuple[int, int]:
    """Orders expressions for one size, the most telling first: older unknowns tie more tensors together."""
    text = repr(dim) if isinstance(dim, Sym) else ""
    return max(map(int, re.findall(r"\?(\d+)", text)), default=-1), len(text)


def is_static(shape: Iterable[Dim] | None) -> bool:
    return shape is not None and not any(isinstance(dim, Sym) for dim in shape)


def volume(shape: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in shape:
        result = result * dim
    return result


def ceil_div(a: Dim, b: Dim) -> Dim:
    """Division that rounds up, for a positive `b`."""
    return (a + b - 1) // b


def bounds(dim: Dim) -> Bounds:
    """The least and the greatest value that `dim` can take, as far as intervals tell."""
    if not isinstance(dim, Sym):
        return dim, dim
    low = high = 0.0
    for monomial, coefficient in dim.terms.items():
        span: Bounds = (coefficient, coefficient)
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in span for b in atom.bounds]
            span = min(corners), max(corners)
        low, high = low + span[0], high + span[1]
    return low, high


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b for every input."""
    if not isinstance(a, Sym) and not isinstance(b, Sym):
        return a <= b
    if bounds(b - a)[0] >= 0:
        return True
    return any(at_most(arg, b) for arg in _arguments(a, "min")) or any(at_most(a, arg) for arg in _arguments(b, "max"))


def minimum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return a
    if at_most(b, a):
        return b
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _symmetric("min", (a, b), (min(a_low, b_low), min(a_high, b_high)))


def maximum(a: Dim, b: Dim) -> Dim:
    if at_most(a, b):
        return b
    if at_most(b, a):
        return a
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _symmetric("max", (a, b), (max(a_low, b_low), max(a_high, b_high)))


def broadcast(a: Dim, b: Dim) -> Dim:
    """The size after broadcasting, in any run where it succeeds."""
    if _is_one(b):
        return a
    if _is_one(a):
        return b
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if not isinstance(a, Sym) and not isinstance(b, Sym):
        raise ValueError(f"sizes {a} and {b} do not broadcast")
    if not isinstance(a, Sym) or not isinstance(b, Sym):
        return b if isinstance(a, Sym) else a
    sizes = {*(_arguments(a, "broadcast") or (a,)), *(_arguments(b, "broadcast") or (b,))}
    kept = [size for size in sizes if not any(_is_capped(size, other) for other in sizes)]
    return kept[0] if len(kept) == 1 else _symmetric("broadcast", kept, (0, math.inf))


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            result[axis] = broadcast(result[axis], dim)
    return tuple(result)


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """The polynomial q with a == q * b, if there is one."""
    if b == 0:
        return None
    divisor, factor = _leading(b)
    quotient: Dim = 0
    while a != 0:
        monomial, coefficient = _leading(a)
        if coefficient % factor or Counter(divisor) - Counter(monomial):
            return None
        step = _polynomial({tuple(sorted((Counter(monomial) - Counter(divisor)).elements())): coefficient // factor})
        quotient, a = quotient + step, a - step * b
    return quotient


def vanishes_with(a: Dim, b: Dim) -> bool:
    """Whether a is zero for every input that makes b zero."""
    if isinstance(b, Sym) and len(b.terms) == 1:
        return all(exact_quotient(a, Sym({(atom,): 1})) is not None for atom in next(iter(b.terms)))
    return exact_quotient(a, b) is not None


def evaluate(dim: Dim, sizes: Mapping[Atom, int]) -> int:
    """The value of `dim`, given its named and unknown atoms. Raises KeyError if one is missing."""
    if not isinstance(dim, Sym):
        return dim
    return sum(
        coefficient * math.prod(_evaluate_atom(atom, sizes) for atom in monomial)
        for monomial, coefficient in dim.terms.items()
    )


def _evaluate_atom(atom: Atom, sizes: Mapping[Atom, int]) -> int:
    if not atom.args and not atom.function:
        return sizes[atom]
    return combined(atom, [evaluate(arg, sizes) for arg in atom.args])


def combined(atom: Atom, args: list[int]) -> int:
    """The value of an atom whose arguments have these values."""
    if atom.function:
        value: int = atom.function(*args)
        return value
    if atom.kind == "floordiv":
        return args[0] // args[1]
    if atom.kind == "broadcast":
        return next((arg for arg in args if arg != 1), 1)
    return min(args) if atom.kind == "min" else max(args)


def _is_one(size: Dim) -> bool:
    """Asks no question of a traced size, whose every answer would become a guard of the program."""
    return isinstance(size, int) and size == 1


def _is_capped(size: Dim, other: Dim) -> bool:
    """min(n, c) with c >= 1 is 1 whenever n is, so it never decides a broadcast with n."""
    args = _arguments(size, "min")
    return other in args and all(arg == other or bounds(arg)[0] >= 1 for arg in args)


def _terms(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Sym) else {(): operator.index(dim)}


def _leading(dim: Dim) -> tuple[Monomial, int]:
    return max(_terms(dim).items(), key=lambda term: (len(term[0]), term[0][::-1]))


def _polynomial(terms: dict[Monomial, int]) -> Dim:
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if not any(terms):
        return terms.get((), 0)
    result = Sym(terms)
    too_long = sum(len(atom.text) for monomial in terms for atom in monomial) > _LONGEST_TEXT
    return unknown(bounds(result)) if too_long and not _is_exact(result) else result


def _is_exact(dim: Dim) -> bool:
    return any(atom.exact for monomial in _terms(dim) for atom in monomial)


def _abbreviated(text: str) -> str:
    return text if len(text) <= _LONGEST_EXACT_TEXT else "#" + hashlib.sha256(text.encode()).hexdigest()[:24]


def _compound(text: str, kind: Kind, args: tuple[Dim, ...], span: Bounds) -> Dim:
    exact = any(map(_is_exact, args))
    return _polynomial({(Atom(_abbreviated(text) if exact else text, kind, args, span, exact),): 1})


def _arguments(dim: Dim, kind: Kind) -> tuple[Dim, ...]:
    atom = dim.atom if isinstance(dim, Sym) else None
    return atom.args if atom and atom.kind == kind else ()


def _symmetric(kind: Kind, args: Iterable[Dim], span: Bounds) -> Dim:
    flat = sorted({part for arg in args for part in _arguments(arg, kind) or (arg,)}, key=repr)
    return _compound(f"{kind}({', '.join(map(repr, flat))})", kind, tuple(flat), span)


def _floordiv(a: Dim, b: Dim) -> Dim:
    if b == 1:
        return a
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, Sym):
        signed = bounds(a)[0] < 0 or bounds(b)[0] < 0
        return _quotient_atom(a, b, (-math.inf if signed else 0, math.inf))
    if b < 0:
        return _floordiv(-a, -b)
    whole = _polynomial({monomial: coefficient // b for monomial, coefficient in _terms(a).items()})
    rest = a - whole * b
    if not isinstance(rest, Sym):
        return whole
    common = math.gcd(b, *(coefficient for monomial, coefficient in rest.terms.items() if monomial))
    if common > 1:
        return whole + _polynomial({m: c // common for m, c in rest.terms.items()}) // (b // common)
    offset = rest.terms.get((), 0)
    inner = _arguments(rest - offset, "floordiv")
    if inner and isinstance(inner[1], int):
        return whole + (inner[0] + offset * inner[1]) // (inner[1] * b)
    low, high = (end if math.isinf(end) else end // b for end in bounds(rest))
    return whole + _quotient_atom(rest, b, (low, high))


def _quotient_atom(a: Dim, b: Dim, span: Bounds) -> Dim:
    a_text, b_text = (f"({dim})" if isinstance(dim, Sym) and not dim.atom else repr(dim) for dim in (a, b))
    return _compound(f"({a_text}//{b_text})", "floordiv", (a, b), span)
