"""Kernels that write any expression without a product: pointwise chains, gathers, windows and reductions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.runtime.cuda.codegen.emitter import (
    Emitter,
    Indices,
    NeedsMemoryError,
    Team,
    both,
    unrolled_shape,
    vector_width,
)
from onnx_opt.runtime.cuda.codegen.source import BLOCK, Index, combine
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import Apply, Expr, Gather, Load, Reduce
from onnx_opt.runtime.cuda.ir.launches import Kernel
from onnx_opt.runtime.cuda.ir.sizes import typical

THREADS = 128
_LONGEST_LONE_ROW = 32768


@dataclass(frozen=True)
class Tile:
    """One thread's share: `width` elements along the fastest axis, for `repeats` steps along the next."""

    width: int
    repeats: int = 1


@dataclass(frozen=True)
class TeamShape:
    """`size` threads share a reduction, and `spacing` such teams are interleaved so that their loads coalesce."""

    size: int
    spacing: int = 1
    rows: int = 1
    """How many a team takes. They share the loads of what varies only along them, such as a norm's weights."""


@dataclass(frozen=True)
class Rows:
    """How an expression with long reductions falls into rows, each of which is one team's work."""

    longest: Reduce
    outer: list[int]
    """The axes that tell rows apart."""
    inner: list[int]
    """The axes along which a row's results lie."""
    across: bool
    """Whether neighbours in memory belong to different rows."""
    width: int
    """How many such neighbours a team takes at once."""
    teams: Dim

    @staticmethod
    def of(expr: Expr, out: Load) -> Rows:
        reductions = long_reductions(expr)
        order = loop_order(out)
        outer = [axis for axis in order if any(axes >> axis & 1 for _, axes in reductions)]
        inner = [axis for axis in order if axis not in outer and out.shape[axis] != 1]
        longest = max((reduction for reduction, _ in reductions), key=lambda reduction: typical(reduction.length))
        rows = dims.volume(out.shape[axis] for axis in outer)
        row = typical(dims.volume(out.shape[axis] for axis in inner))
        too_long = row > 4 * typical(longest.length) or row > max(typical(rows), 1) * _LONGEST_LONE_ROW
        if inner and (inner[-1] != order[-1] or too_long):
            raise NeedsMemoryError(longest)
        across = bool(outer) and not inner and _is_read_across(longest)
        width = vector_width(out, outer[-1]) if across else 1
        return Rows(longest, outer, inner, across, width, rows // width)


def map_kernel(expr: Expr, out: Load, tile: Tile, *, fast_math: bool) -> Kernel:
    """Each thread computes its tile alone."""
    code = Emitter(fast_math=fast_math)
    code.width = tile.width
    order = loop_order(out)
    steps = dict(zip(reversed(order), (tile.width, tile.repeats), strict=False))
    count = dims.volume(out.shape[axis] // steps.get(axis, 1) for axis in order)
    thread = code.define("idx", f"{BLOCK} * {THREADS} + threadIdx.x")
    code.line(f"follow_previous_kernel(); if ({thread} >= {code.integer(count)}) return;")
    points = [thread_point(code, thread, out, order, steps)]
    for repeat in range(1, tile.repeats):
        points.append([index.shifted(repeat if axis == order[-2] else 0) for axis, index in enumerate(points[0])])
    for point, value in zip(points, values_together(code, expr, points), strict=True):
        code.store(out, point, value)
    name = "window" if unrolled_windows(expr) else "pointwise"
    return code.finish(name, dims.ceil_div(count, THREADS), THREADS, is_reversible=True)


def values_together(code: Emitter, expr: Expr, points: Sequence[Indices]) -> list[str]:
    """One thread's values at neighbouring points, whose windows share their loads."""
    for window in unrolled_windows(expr) if len(points) > 1 else ():
        own = [[index if window.axes >> axis & 1 else Index() for axis, index in enumerate(point)] for point in points]
        code.reduce_together(window, own)
    return [code.value(expr, point) for point in points]


def team_kernel(
    expr: Expr, out: Load, shape: TeamShape, *, fast_math: bool, sequel: tuple[Expr, Load] | None = None
) -> Kernel:
    """Teams of threads share each reduction, and then the row of results that it is broadcast over.

    `sequel` is a second result, of the same shape, which may read `out` at its own place, and may have reductions too.
    """
    rows = Rows.of(expr, out)
    inner = rows.inner
    threads = max(THREADS, shape.size * shape.spacing)
    code = Emitter(fast_math=fast_math)
    code.width = rows.width
    code.line("follow_previous_kernel();")
    member = code.define("idx", f"threadIdx.x / {shape.spacing} % {shape.size}")
    place = f"threadIdx.x / {shape.size * shape.spacing} * {shape.spacing} + threadIdx.x % {shape.spacing}"
    number = code.define("idx", f"{BLOCK} * {threads // shape.size} + {place}")
    points: dict[str, list[Index]] = {}
    for turn in range(shape.rows):
        row = number if shape.rows == 1 else code.define("idx", f"{number} * {shape.rows} + {turn}")
        # Spare teams repeat the last one's work, since every thread must reach the barriers.
        clamped = code.define("idx", f"op::minimum<idx>({row}, {code.integer(rows.teams)} - 1)")
        exists = f"{row} < {code.integer(rows.teams)}"
        points[exists] = thread_point(code, clamped, out, rows.outer, dict.fromkeys(rows.outer[-1:], rows.width))
    shared = frozenset(name for point in points.values() for index in point for name, _ in index.terms)
    code.team = Team(shape.size, shape.spacing, threads, member, shared)

    def write(cell: Indices, guard: str) -> None:
        results = []
        for exists, point in points.items():
            full = [cell[inner.index(axis)] if axis in inner else index for axis, index in enumerate(point)]
            value = code.value(expr, full)
            results.append((out, full, value, both(exists, guard)))
            if sequel:
                code.substitutes = {out.buffer: value}
                results.append((sequel[1], full, code.value(sequel[0], full), both(exists, guard)))
        for result in results:  # stores come last, so that no load has to wait for one
            code.store(*result)

    if sequel and not inner and (siblings := _siblings(rows.longest, sequel[0])):
        for point in points.values():
            code.reduce_in_one_pass(siblings, point)
    if inner:
        code.share_out([out.shape[axis] for axis in inner], vector_width(out, inner[-1]), write)
    else:
        write([], f"{member} == 0")
    blocks = dims.ceil_div(rows.teams, threads // shape.size * shape.rows)
    return code.finish("normalize" if inner else "reduce", blocks, threads, is_reversible=True)


def long_reductions(expr: Expr) -> list[tuple[Reduce, int]]:
    """The outermost reductions that need a team, each with the axes of `expr` along which it varies."""
    found = []
    seen = set()
    pending = [expr]
    while pending:
        part = pending.pop()
        if part in seen or part.stored or not part.heavy:
            continue
        seen.add(part)
        inner = part.source if isinstance(part, Gather) else part
        if isinstance(inner, Reduce) and inner.by_team and not inner.stored:
            found.append((inner, part.axes))
        elif isinstance(part, Apply):
            pending += part.operands
    return found


def unrolled_windows(expr: Expr) -> list[Reduce]:
    """Those that are computed at the same index as `expr`, and unrolled at least along their rows."""
    if expr.stored or not expr.heavy:
        return []
    if isinstance(expr, Apply):
        operands = dict.fromkeys(expr.operands)
        return list(dict.fromkeys(window for operand in operands for window in unrolled_windows(operand)))
    return [expr] if isinstance(expr, Reduce) and not expr.by_team and unrolled_shape(expr) else []


def loop_order(out: Load) -> list[int]:
    """The axes that threads count through, from the slowest to the fastest."""
    return [axis for axis in movement.memory_order(out) if out.shape[axis] != 1] or [0]


def _siblings(reduction: Reduce, expr: Expr) -> list[Reduce]:
    """The reductions of `expr` that run over the same elements as this one, and wait for no other."""
    found = [part for part in _operands_within(expr) if isinstance(part, Reduce) and part.by_team]
    return [part for part in found if part.reduced == reduction.reduced and not part.source.heavy]


def _operands_within(expr: Expr) -> dict[Expr, None]:
    if not isinstance(expr, Apply) or not expr.heavy:
        return {expr: None}
    return {part: None for operand in dict.fromkeys(expr.operands) for part in _operands_within(operand)}


def _is_read_across(reduction: Reduce) -> bool:
    paces = reduction.source.pace()
    kept = len(reduction.shape)
    between_results = min((pace for pace in paces[:kept] if pace), default=math.inf)
    return between_results < min(pace or math.inf for pace in paces[kept:])


def thread_point(code: Emitter, position: str, out: Load, axes: Sequence[int], steps: Mapping[int, int]) -> list[Index]:
    point = [Index()] * len(out.shape)
    parts = code.split(position, [out.shape[axis] // steps.get(axis, 1) for axis in axes])
    for axis, index in zip(axes, parts, strict=True):
        point[axis] = combine([index], [steps.get(axis, 1)])._replace(lane=int(axis == axes[-1] and code.width > 1))
    return point
