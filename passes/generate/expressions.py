"""One element of a tensor, as a formula in its indices and in the inputs' sizes.

Integers stay polynomials for as long as they can, so that comparisons between them are decided by their bounds.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from onnx_opt.passes.generate.sizes import atoms_in
from onnx_opt.passes.lower.microsoft_attention import CACHE_OPSET
from onnx_opt.rewriter import Node, Tensor
from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Atom, Dim, Sym
from onnx_opt.rewriter.ir.dtypes import BOOL, INT32, INT64, Array, DType
from onnx_opt.rewriter.ops import definition

Expr: TypeAlias = "Dim | Number | Call | Lookup"
"""A `Dim` stands for an int32 or an int64."""


class UnprovenError(UnsupportedError):
    """The graph does not show that a cache of fixed capacity gives the same text. The message says where not."""


@dataclass(frozen=True)
class Number:
    value: Any
    dtype: DType


@dataclass(frozen=True, eq=False)
class Call:
    """A pointwise operator."""

    op: str
    args: tuple[Expr, ...]
    dtype: DType
    attrs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Lookup:
    """An element of a tensor that is the same at every step, such as a table of weights."""

    tensor: Tensor
    index: tuple[Expr, ...]
    dtype: DType


TRUE = Number(True, BOOL)
FALSE = Number(False, BOOL)


def working_type(dtype: DType) -> DType:
    """Positions never come near the end of int32, so they all are int64 here."""
    return INT64 if dtype == INT32 else dtype


def type_of(expr: Expr) -> DType:
    return INT64 if isinstance(expr, int | Sym) else expr.dtype


def number(value: Array | np.generic) -> Expr:
    return int(value) if value.dtype in (INT32, INT64) else Number(value.item(), value.dtype)


def as_array(expr: int | Number) -> Array:
    return np.array(expr, INT64) if isinstance(expr, int) else np.array(expr.value, expr.dtype)


def cast(x: Expr, dtype: DType) -> Expr:
    dtype = working_type(dtype)
    if type_of(x) == dtype:
        return x
    if dtype == BOOL and isinstance(x, int | Sym):
        return where(apply("Equal", x, 0), FALSE, TRUE)
    return _simplified(Call("Cast", (x,), dtype, {"to": dtypes.to_onnx(dtype)}))


def where(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if isinstance(condition, Number):
        return then if condition.value else otherwise
    if then == otherwise:
        return then
    if (then, otherwise) == (TRUE, FALSE):
        return condition
    if (choice := _as_choice(condition)) and choice[0] is not condition:
        return where(choice[0], *(where(branch, then, otherwise) for branch in choice[1:]))
    return Call("Where", (condition, then, otherwise), type_of(then))


def apply(op: str, *args: Expr, **attrs: Any) -> Expr:
    """A pointwise operator's result, simplified as far as its operands allow."""
    if op == "Where":
        return where(*args)
    if op == "Cast":
        return cast(args[0], dtypes.from_onnx(attrs["to"]))
    sizes = [arg for arg in args if isinstance(arg, int | Sym)]
    if len(sizes) == len(args) and op in _ON_SIZES and (result := _ON_SIZES[op](*sizes)) is not None:
        return result
    return _simplified(Call(op, args, BOOL if op in _PREDICATES else type_of(args[0]), attrs))


def substituted(expr: Expr, values: Mapping[Atom, Dim]) -> Expr:
    """The expression with these sizes and indices replaced, and simplified again."""

    @functools.cache
    def visit(part: Expr) -> Expr:
        if isinstance(part, Call):
            return apply(part.op, *map(visit, part.args), **part.attrs)
        if isinstance(part, Lookup):
            return Lookup(part.tensor, tuple(map(visit, part.index)), part.dtype)
        return part if isinstance(part, Number) else _substituted_size(part, values)

    return visit(expr)


def parts_of(expr: Expr) -> Iterator[Expr]:
    """The expression and all below it, each once."""
    pending, seen = [expr], set()
    while pending:
        if (part := pending.pop()) not in seen:
            seen.add(part)
            yield part
            pending += part.args if isinstance(part, Call) else part.index if isinstance(part, Lookup) else ()


def variables_of(expr: Expr) -> set[Atom]:
    return {atom for part in parts_of(expr) if isinstance(part, Sym) for atom in atoms_in(part)}


def _simplified(call: Call) -> Expr:
    op, args = call.op, call.args
    known = [arg for arg in args if isinstance(arg, int | Number)]
    if len(known) == len(args):
        return _computed(call, known)
    if len(known) == 1 and len(args) == 2:
        value = known[0] if isinstance(known[0], int) else known[0].value
        other = args[0] if args[1] is known[0] else args[1]
        if _NEUTRAL.get(op) == value:
            return other
        if _ABSORBING.get(op) == value and not dtypes.is_float(call.dtype):
            return known[0]
    # An operation on one of two numbers is one of two numbers.
    if len(known) == len(args) - 1:
        index = next(at for at, arg in enumerate(args) if not isinstance(arg, int | Number))
        if choice := _as_choice(args[index]):
            results = (apply(op, *args[:index], branch, *args[index + 1 :], **call.attrs) for branch in choice[1:])
            return where(choice[0], *results)
    return call


def _as_choice(expr: Expr) -> tuple[Expr, Expr, Expr] | None:
    """A condition and the two numbers that it chooses between, if that is all the expression does."""
    if isinstance(expr, Call) and expr.op == "Where" and all(isinstance(x, int | Number) for x in expr.args[1:]):
        return expr.args[0], expr.args[1], expr.args[2]
    return (expr, TRUE, FALSE) if type_of(expr) == BOOL else None


def _computed(call: Call, args: Sequence[int | Number]) -> Expr:
    node = Node(call.op, attrs=dict(call.attrs), opset=CACHE_OPSET)
    found = definition(node)
    assert found is not None
    with np.errstate(all="ignore"):
        return number(found.run(np, list(map(as_array, args)), found.arguments(node, found.compute))[0])


def _substituted_size(size: Dim, values: Mapping[Atom, Dim]) -> Dim:
    if isinstance(size, int):
        return size
    total: Dim = 0
    for monomial, coefficient in size.terms.items():
        total = total + coefficient * dims.volume(_substituted_atom(atom, values) for atom in monomial)
    return total


def _substituted_atom(atom: Atom, values: Mapping[Atom, Dim]) -> Dim:
    if not atom.args:
        return values.get(atom, Sym({(atom,): 1}))
    return functools.reduce(_COMBINATIONS[atom.kind], (_substituted_size(arg, values) for arg in atom.args))


def _at_most(a: Dim, b: Dim) -> Expr:
    if dims.at_most(a, b):
        return TRUE
    return FALSE if dims.at_most(b + 1, a) else Call("LessOrEqual", (a - b, 0), BOOL)


def _is_natural(*sizes: Dim) -> bool:
    """Where truncating and rounding down agree."""
    return all(dims.at_most(0, size) for size in sizes) and sizes[-1] != 0


_COMBINATIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "floordiv": operator.floordiv,
    "min": dims.minimum,
    "max": dims.maximum,
    "broadcast": dims.broadcast,
}
_ON_SIZES: dict[str, Callable[..., Expr | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": lambda a: dims.maximum(a, -a),
    "Min": lambda *sizes: functools.reduce(dims.minimum, sizes),
    "Max": lambda *sizes: functools.reduce(dims.maximum, sizes),
    "Div": lambda a, b: a // b if _is_natural(a, b) else None,
    "Mod": lambda a, b: a % b if _is_natural(a, b) else None,
    "LessOrEqual": _at_most,
    "Less": lambda a, b: _at_most(a + 1, b),
    "GreaterOrEqual": lambda a, b: _at_most(b, a),
    "Greater": lambda a, b: _at_most(b + 1, a),
    "Equal": lambda a, b: apply("And", _at_most(a, b), _at_most(b, a)),
}
_PREDICATES = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf")
_NEUTRAL = {"Add": 0, "Mul": 1, "And": True, "Or": False}
_ABSORBING = {"Mul": 0, "And": False, "Or": True}
