"""Writes formulas as nodes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from onnx_opt.passes.generate.builder import Builder
from onnx_opt.passes.generate.expressions import Call, Expr, Lookup, Number, UnprovenError, as_array
from onnx_opt.passes.generate.formulas import flat_index
from onnx_opt.rewriter import Tensor
from onnx_opt.rewriter.ir.dims import Atom, Dim


class Emitter:
    """`variables` holds an int64 tensor for each size and index. They broadcast to the grid that is computed."""

    def __init__(self, builder: Builder, variables: Mapping[Atom, Tensor]) -> None:
        self._builder = builder
        self._variables = dict(variables)
        self._emitted: dict[Expr, Tensor] = {}

    def with_variables(self, more: Mapping[Atom, Tensor]) -> Emitter:
        return Emitter(self._builder, {**self._variables, **more})

    def emit(self, expr: Expr) -> Tensor:
        if expr not in self._emitted:
            self._emitted[expr] = self._nodes(expr)
        return self._emitted[expr]

    def vector(self, sizes: Sequence[Dim]) -> Tensor:
        return self._builder.op("Concat", *(self._builder.op("Unsqueeze", self.emit(x), [0]) for x in sizes), axis=0)

    def along(self, axis: int, rank: int, size: Dim) -> Tensor:
        """The indices of one axis of a grid."""
        return self._builder.op("Reshape", self._builder.count_to(self.emit(size)), _one_axis(axis, rank))

    def _nodes(self, expr: Expr) -> Tensor:
        op = self._builder.op
        if isinstance(expr, int | Number):
            return op("Identity", as_array(expr))
        if isinstance(expr, Call):
            return op(expr.op, *map(self.emit, expr.args), **expr.attrs)
        if isinstance(expr, Lookup):
            index = self.emit(flat_index(expr.index, expr.tensor.info.dims))
            return self._builder.cast(op("Gather", op("Reshape", expr.tensor, [-1]), index), expr.dtype)
        return functools.reduce(functools.partial(op, "Add"), map(self._term, expr.terms.items()))

    def _term(self, term: tuple[tuple[Atom, ...], int]) -> Tensor:
        monomial, coefficient = term
        factors = list(map(self._atom, monomial))
        if coefficient != 1 or not factors:
            factors.append(self.emit(coefficient))
        return functools.reduce(functools.partial(self._builder.op, "Mul"), factors)

    def _atom(self, atom: Atom) -> Tensor:
        op = self._builder.op
        if not atom.args:
            if atom not in self._variables:
                raise UnprovenError("a mask or a position depends on more than the token's place in the text")
            return self._variables[atom]
        args = list(map(self.emit, atom.args))
        if atom.kind == "floordiv":  # Div rounds toward zero
            return op("Div", op("Sub", args[0], op("Mod", *args)), args[1])
        return op("Min" if atom.kind == "min" else "Max", *args)


def _one_axis(axis: int, rank: int) -> list[int]:
    return [-1 if each == axis else 1 for each in range(rank)]
