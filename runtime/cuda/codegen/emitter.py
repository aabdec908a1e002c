"""Writes the statements that compute an expression at an index."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Sym
from onnx_opt.rewriter.ops.math.reductions import extreme
from onnx_opt.runtime.cuda.codegen import scalars
from onnx_opt.runtime.cuda.codegen.scalars import register_type
from onnx_opt.runtime.cuda.codegen.source import LANE, Index, Source, combine
from onnx_opt.runtime.cuda.ir.expressions import FLOAT8S, Apply, Buffer, Expr, Gather, Iota, Load, Reduce, Scalar
from onnx_opt.runtime.cuda.ir.sizes import ceil_div, divides

Indices = Sequence[Index]

_UNROLLED_COST = 400
_UNROLLED_TURNS = 8
"""A team's loop of at most this many turns is unrolled, so that later phases find its values in registers."""


class NeedsMemoryError(Exception):
    """This kernel cannot compute a part of the expression, which must be written to a buffer first."""

    def __init__(self, expr: Expr) -> None:
        self.expr = expr


@dataclass(frozen=True)
class Team:
    """Threads that share long reductions. `spacing` teams are interleaved, so that their loads coalesce."""

    size: int
    spacing: int
    threads: int
    member: str
    shared: frozenset[str]
    """The index variables that have one value in the whole team."""


class Emitter(Source):
    def __init__(self, *, fast_math: bool) -> None:
        super().__init__()
        self.team: Team | None = None
        self.substitutes: dict[Buffer, str] = {}
        """Buffers whose current elements are already in registers."""
        self._fast_math = fast_math
        self._unclamped: dict[str, str] = {}
        """For a value that is saturated to e4m3, what it was before. One instruction stores two of those."""

    def value(self, expr: Expr, point: Indices, guard: str = "") -> str:
        """The name of `expr` at `point`. Where `guard` is false, nothing is read and the value is arbitrary."""
        expr = expr.stored or expr
        if isinstance(expr, Scalar):
            return self.scalar(expr.value, expr.dtype)
        key = self._key(expr, point, guard)
        if (known := self.known.get(key)) is None:
            known = self.known[key] = self._compute(expr, point, guard)
        return known

    def assume(self, expr: Expr, point: Indices, guard: str, value: str) -> None:
        """In this scope, `expr` at `point` has this value already."""
        self.known[self._key(expr, point, guard)] = value

    def store(self, view: Load, point: Indices, value: str, guard: str = "", *, shift: Index | None = None) -> None:
        pointer, _ = self.pointer(view, written=True)
        position = combine([*point, shift or Index()], [*view.strides, 1])
        condition = f"if ({guard}) " if guard else ""
        if LANE not in guard and self._is_vector(view, position):
            function = "store"
            if view.buffer.dtype == FLOAT8S[0] and value in self._unclamped:
                function = "store_saturated"
                value = self._unclamped[value]
            if not value.endswith(f"[{LANE}]"):
                value = self.variable(register_type(view.dtype), value, per_lane=True)
            start = self.text(position.first_lane())
            self.line(f"{condition}{function}({pointer}, {start}, {value.removesuffix(f'[{LANE}]')});")
        else:
            self.statement(f"{condition}{pointer}[{self.text(position)}] = {value};")

    def address(self, expr: Expr, point: Indices, guard: str) -> tuple[str, str]:
        """Where the lanes lie side by side in memory, and the condition outside of which they are zero."""
        expr = expr.stored or expr
        if isinstance(expr, Gather) and (expr.fill is None or expr.fill.value == 0):
            inner, inside = self._locate(expr, point, guard)
            return self.address(expr.source, inner, both(guard, inside))
        if isinstance(expr, Load) and LANE not in guard:
            position = combine(point, expr.strides)
            if self._is_vector(expr, position):
                return f"{self.pointer(expr)[0]} + ({self.text(position.first_lane())})", guard or "true"
        raise NeedsMemoryError(expr)

    def within(self, index: Index, size: Dim) -> str:
        if index.is_vector(self.width) and divides(self.width, size):
            index = index.first_lane()  # the lanes are all inside or all outside
        return self.define("bool", f"uidx({self.text(index)}) < uidx({self.integer(size)})")

    def neutral(self, expr: Reduce) -> str:
        """The total of no elements."""
        start = {"add": 0, "multiply": 1}.get(expr.function, extreme(expr.dtype, highest=expr.function == "minimum"))
        return self.scalar(start, expr.dtype)

    def reduce_together(self, expr: Reduce, points: Sequence[Indices], guard: str = "") -> list[str]:
        """One thread's totals for several points. It loops over the axes that are too long to unroll."""
        unrolled = unrolled_shape(expr)
        looped = expr.reduced[: len(expr.reduced) - len(unrolled)]
        if not looped:
            totals = self._add_cells(expr, points, unrolled, [""] * len(points), guard)
        else:
            per_lane = LANE in guard or any(index.per_lane for index in points[0])
            totals = [self._start_total(expr, per_lane=per_lane) for _ in points]
            at = self.loop_variable()
            with self.block(f"for (idx {at} = 0; {at} < {self.integer(dims.volume(looped))}; ++{at}) {{"):
                row = self.split(at, looped)
                grown = self._add_cells(expr, [[*point, *row] for point in points], unrolled, totals, guard)
                for total, value in zip(totals, grown, strict=True):
                    self.statement(f"{total} = {value};")
        self.known.update({self._key(expr, point, guard): total for point, total in zip(points, totals, strict=True)})
        return totals

    def reduce_in_one_pass(self, exprs: Sequence[Reduce], point: Indices) -> list[str]:
        """The team's totals of reductions over the same elements."""
        team = self.team
        if not team or any(name not in team.shared for index in point for name, _ in index.terms):
            raise NeedsMemoryError(exprs[0])
        per_lane = any(index.lane for index in point)
        with self.outermost():
            totals = {expr: self._start_total(expr, per_lane=per_lane) for expr in exprs}

            def add(cell: Indices, active: str) -> None:
                for expr, total in totals.items():
                    term = self.value(expr.source, [*point, *cell])
                    if not per_lane and self.width > 1 and LANE not in term:  # it counts once for each lane
                        term = self.variable(register_type(expr.dtype), term, per_lane=True)
                    self._add(expr, total, term, active)

            self.share_out(exprs[0].reduced, 0 if per_lane else vector_width(exprs[0].source, -1), add)
            shape = f"{team.size}, {team.spacing}, {team.threads}"
            for expr, total in totals.items():
                call = f"<{shape}>({total.removesuffix(f'[{LANE}]')}, op::{expr.function}_of());"
                self.line(f"join_lanes{call}" if per_lane else f"{total} = across_team{call}")
                self.known[self._key(expr, point, "")] = total
        return list(totals.values())

    def share_out(self, shape: Sequence[Dim], width: int, body: Callable[[Indices, str], None]) -> None:
        """Spread the elements of `shape` over the team, `width` at a time, and call `body(point, guard)`."""
        assert self.team
        team = self.team
        outer_width = self.width
        self.width = width or self.width
        parts = (*shape[:-1], shape[-1] // (width or 1))
        count = dims.volume(parts)

        def turn(position: str, guard: str) -> None:
            point = self.split(position, parts)
            if width > 1:
                point[-1] = combine(point[-1:], [width])._replace(lane=1)
            body(point, guard)

        if isinstance(count, Sym) or ceil_div(count, team.size) > _UNROLLED_TURNS:
            at = self.loop_variable()
            self.line("#pragma unroll 4")
            with self.block(f"for (idx {at} = {team.member}; {at} < {self.integer(count)}; {at} += {team.size}) {{"):
                turn(at, "")
        else:
            for start in range(0, count, team.size):
                at = self.define("idx", f"{team.member} + {start}")
                if start + team.size <= count:
                    turn(at, "")
                else:
                    turn(self.define("idx", f"op::minimum<idx>({at}, {count - 1})"), f"{at} < {count}")
        self.width = outer_width

    def _key(self, expr: Expr, point: Indices, guard: str) -> tuple[object, ...]:
        key: list[object] = [expr, guard, 0]
        for axis, index in enumerate(point):
            if expr.axes >> axis & 1:
                key.append(index)
                if index.lane:
                    key[2] = self.width
        return tuple(key)

    def _compute(self, expr: Expr, point: Indices, guard: str) -> str:
        ctype = register_type(expr.dtype)
        if isinstance(expr, Apply):
            operands = [self.value(operand, point, guard) for operand in expr.operands]
            if scalars.is_symmetric_quantization(expr) and self.width >= 4 and operands[0].endswith(f"[{LANE}]"):
                name = self.name()
                self.line(f"{ctype} {name}[{self.width}]; quantize_lanes({name}, {operands[0].partition('[')[0]});")
                return f"{name}[{LANE}]"
            name = self.define(ctype, scalars.formula(expr, operands, fast_math=self._fast_math and expr.half))
            if unclamped := scalars.saturated_operand(expr):
                self._unclamped[name] = self.value(unclamped, point, guard)
            return name
        if isinstance(expr, Load):
            return self._load(expr, point, guard)
        if isinstance(expr, Iota):
            return self.define(ctype, self.text(self._position(expr, point)))
        if isinstance(expr, Gather):
            inner, inside = self._locate(expr, point, guard)
            found = self.value(expr.source, inner, both(guard, inside))
            if expr.fill is None or not inside or (expr.fill.value == 0 and _is_plain(expr.source)):
                return found
            return self.define(ctype, f"{inside} ? {found} : {self.value(expr.fill, ())}")
        assert isinstance(expr, Reduce)
        point = [index if expr.axes >> axis & 1 else Index() for axis, index in enumerate(point)]
        if expr.by_team:
            if guard:
                raise NeedsMemoryError(expr)
            return self.reduce_in_one_pass([expr], point)[0]
        return self.reduce_together(expr, [point], guard)[0]

    def _add_cells(
        self, expr: Reduce, points: Sequence[Indices], shape: Sequence[int], starts: Sequence[str], guard: str
    ) -> list[str]:
        """Cell by cell, so that operands which the points share die early."""
        totals = list(starts)
        for cell in itertools.product(*map(range, shape)):
            for number, point in enumerate(points):
                term = self.value(expr.source, [*point, *(Index(constant=each) for each in cell)], guard)
                joined = scalars.call(expr.function, expr.dtype, [totals[number], term])
                totals[number] = self.define(register_type(expr.dtype), joined) if totals[number] else term
        return totals

    def _position(self, iota: Iota, point: Indices) -> Index:
        for end in iota.span():
            self.reach(end)
        return combine(point, iota.strides, iota.offset)

    def _is_vector(self, view: Load, position: Index) -> bool:
        alignment = min(self.width, 128 // dtypes.bits(view.buffer.dtype))
        return self.width > 1 and position.is_vector(alignment) and divides(alignment, view.offset)

    def _load(self, view: Load, point: Indices, guard: str) -> str:
        if view.buffer in self.substitutes:
            return self.substitutes[view.buffer]
        if view.pending:
            raise NeedsMemoryError(view)
        pointer, skipped = self.pointer(view)
        ctype = register_type(view.dtype)
        position = combine(point, view.strides, skipped)
        if LANE in guard or not self._is_vector(view, position):
            element = f"{ctype}(element({pointer}, {self.text(position)}))"
            return self.define(ctype, f"{guard} ? {element} : {ctype}(0)" if guard else element)
        arguments = f"{pointer}, {self.text(position.first_lane())}, {guard or 'true'}"
        key = (ctype, arguments, self.width)
        if key not in self.known:
            name = self.name()
            self.line(f"{ctype} {name}[{self.width}]; load({name}, {arguments});")
            self.known[key] = f"{name}[{LANE}]"
        return self.known[key]

    def _locate(self, expr: Gather, point: Indices, guard: str) -> tuple[list[Index], str]:
        """The point in the source, and the condition that it lies inside."""
        inner = []
        inside = ""
        for axis, (coordinate, size) in enumerate(zip(expr.coordinates, expr.source.shape, strict=True)):
            if isinstance(coordinate, Iota) and axis not in expr.checked:
                inner.append(self._position(coordinate, point))
                if expr.fill is not None and not coordinate.lies_within(size):
                    inside = both(inside, self.within(inner[-1], size))
                continue
            found = self.value(coordinate, point, guard)
            if axis in expr.checked:
                found = f"checked_index({found}, {self.integer(size)}, {guard or 'true'}, {self.fault_flag()})"
            inner.append(Index.of(self.define("idx", found)))
        return inner, inside

    def _start_total(self, expr: Reduce, *, per_lane: bool) -> str:
        return self.variable(register_type(expr.dtype), self.neutral(expr), per_lane=per_lane)

    def _add(self, expr: Reduce, total: str, term: str, guard: str) -> None:
        joined = scalars.call(expr.function, expr.dtype, [total, term])
        self.statement(f"{f'if ({guard}) ' if guard else ''}{total} = {joined};")


def both(first: str, second: str) -> str:
    return f"{first} && {second}" if first and second else first or second


def unrolled_shape(expr: Reduce) -> tuple[int, ...]:
    """The last of the reduced axes, as many as are short enough together."""
    shape: tuple[int, ...] = ()
    for size in reversed(expr.reduced):
        if isinstance(size, Sym) or size * math.prod(shape) * (expr.source.cost + 1) > _UNROLLED_COST:
            break
        shape = (size, *shape)
    return shape


def vector_width(expr: Expr, axis: int) -> int:
    return next(width for width in (8, 4, 2, 1) if divides(width, expr.shape[axis]))


def _is_plain(expr: Expr) -> bool:
    """Whether a false guard makes it zero."""
    return isinstance(expr.stored or expr, Load)
