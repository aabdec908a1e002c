"""Kernels that write any expression without a product: pointwise chains, gathers, windows and reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnx_opt.runtime.cuda.codegen.emitter import (
    Emitter,
    NeedsMemoryError,
    Point,
    Team,
    both,
    is_unrolled,
    vector_width,
)
from onnx_opt.runtime.cuda.codegen.source import Index, combine
from onnx_opt.runtime.cuda.launches import Kernel, Target
from onnx_opt.runtime.cuda.trace import movement
from onnx_opt.runtime.cuda.trace.expressions import Apply, Expr, Gather, Iota, Load, Reduce, walk
from onnx_opt.runtime.cuda.trace.sizes import ceil_div, divides, typical

_THREADS, _MOST_THREADS, _WARP = 128, 1024, 32
_RESIDENT_THREADS = 1024
"""Threads on each multiprocessor that keep its memory pipeline full."""
_LONGEST_LONE_ROW, _LARGE = 32768, 1 << 20


@dataclass(frozen=True)
class Tile:
    """One thread's share: `width` elements along the fastest axis, for `repeats` steps along the next."""

    width: int
    repeats: int = 1


def coalesced(expr: Expr, out: Load) -> tuple[Expr, Load]:
    """Both with their axes in the order of `out`'s memory, and merged where that allows wider loads."""
    order = movement.memory_order(out)
    groups = [[axis] for axis in order if out.shape[axis] != 1]
    while len(groups) > 1 and not divides(8, math.prod(out.shape[axis] for axis in groups[-1])):
        wider = [*groups[:-2], groups[-2] + groups[-1]]
        merged, merged_out = movement.merge(expr, wider), movement.merge(out, wider)
        if merged is None or merged_out is None:
            break
        expr, out, groups = merged, merged_out, [[axis] for axis in range(len(wider))]
    if not groups:
        return movement.remap(expr, (1,), [None]), out.moved((1,), (0,), out.offset)
    return expr, out


def tiles(expr: Expr, out: Load, target: Target) -> list[Tile]:
    """The ways worth timing, the likely best first."""
    *slower, fastest = _order(out)
    width = vector_width(out, fastest)
    if slower and _windows(expr):
        enough = target.multiprocessors * _RESIDENT_THREADS // 4
        fitting = [count for count in (4, 2, 7, 1) if divides(count, out.shape[slower[-1]])]
        counts = [count for count in fitting if count == 1 or typical(out.size) // (width * count) >= enough]
        return [Tile(lanes, count) for lanes in sorted({width, min(width, 4)}, reverse=True) for count in counts]
    gathers = (part for part in walk(expr) if isinstance(part, Gather))
    if width > 2 and any(not isinstance(c, Iota) and c.axes >> fastest & 1 for g in gathers for c in g.coordinates):
        return [Tile(lanes) for lanes in (4, 2, 8) if lanes <= width]
    if slower and width < 8 and typical(out.size) >= _LARGE:  # narrow rows leave too little in flight
        return [Tile(width, count) for count in (2, 4, 1) if divides(count, out.shape[slower[-1]])]
    return [Tile(width)]


def map_kernel(expr: Expr, out: Load, tile: Tile, *, quick: bool) -> Kernel:
    """Each thread computes its tile alone."""
    code, order = Emitter(quick=quick), _order(out)
    code.width = tile.width
    steps = dict(zip(reversed(order), (tile.width, tile.repeats), strict=False))
    count = math.prod(out.shape[axis] // steps.get(axis, 1) for axis in order)
    thread = code.define("idx", f"idx(blockIdx.x) * {_THREADS} + threadIdx.x")
    code.line(f"follow_previous_kernel(); if ({thread} >= {code.integer(count)}) return;")
    points = [_point(code, thread, out, order, steps)]
    for repeat in range(1, tile.repeats):
        points.append([index.shifted(repeat * (axis == order[-2])) for axis, index in enumerate(points[0])])
    if tile.repeats > 1:
        for window in _windows(expr):
            code.reduce_together(
                window, [[i if window.axes >> a & 1 else Index() for a, i in enumerate(p)] for p in points]
            )
    for point, value in [(point, code.value(expr, point)) for point in points]:
        code.store(out, point, value)
    return code.finish("window" if _windows(expr) else "pointwise", (ceil_div(count, _THREADS), 1, 1), _THREADS)


def long_reductions(expr: Expr) -> list[tuple[Reduce, int]]:
    """The outermost reductions that need a team, each with the axes of `expr` along which it varies."""
    found, seen, pending = [], set(), [expr]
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


def team_kernel(
    expr: Expr, out: Load, target: Target, *, quick: bool, sequel: tuple[Expr, Load] | None = None
) -> Kernel:
    """Teams of threads share each reduction, and then the row of results that it is broadcast over.

    `sequel` is a second result, of the same shape, that is a pointwise function of `out`.
    """
    reductions, order = long_reductions(expr), _order(out)
    outer = [axis for axis in order if any(axes >> axis & 1 for _, axes in reductions)]
    inner = [axis for axis in order if axis not in outer and out.shape[axis] != 1]
    longest = max((reduction for reduction, _ in reductions), key=lambda reduction: typical(reduction.length))
    rows, row = (typical(math.prod(out.shape[axis] for axis in axes)) for axes in (outer, inner))
    if inner and (
        inner[-1] != order[-1] or row > 4 * typical(longest.length) or row > max(rows, 1) * _LONGEST_LONE_ROW
    ):
        raise NeedsMemoryError(longest)
    across = bool(outer) and not inner and _is_read_across(longest)
    steps = {outer[-1]: vector_width(out, outer[-1])} if across else {}
    teams = math.prod(out.shape[axis] // steps.get(axis, 1) for axis in outer)
    size, spacing = _team_shape(longest, typical(teams), target, across=across)
    threads = max(_THREADS, size * spacing)

    code = Emitter(quick=quick)
    code.width = steps[outer[-1]] if across else 1
    code.line("follow_previous_kernel();")
    member = code.define("idx", f"threadIdx.x / {spacing} % {size}")
    place = f"threadIdx.x / {size * spacing} * {spacing} + threadIdx.x % {spacing}"
    number = code.define("idx", f"idx(blockIdx.x) * {threads // size} + {place}")
    # Spare teams repeat the last one's work, since every thread must reach the barriers.
    active, clamped = f"{number} < {code.integer(teams)}", f"op::minimum<idx>({number}, {code.integer(teams)} - 1)"
    point = _point(code, code.define("idx", clamped), out, outer, steps)
    code.team = Team(size, spacing, threads, member, frozenset(name for index in point for name, _ in index.terms))

    def write(cell: Point, guard: str) -> None:
        full = [cell[inner.index(axis)] if axis in inner else index for axis, index in enumerate(point)]
        value = code.value(expr, full)
        code.store(out, full, value, both(active, guard))
        if sequel:
            code.substitutes = {out.buffer: value}
            code.store(sequel[1], full, code.value(sequel[0], full), both(active, guard))

    if inner:
        code.share_out([out.shape[axis] for axis in inner], vector_width(out, inner[-1]), write)
    else:
        write([], f"{member} == 0")
    return code.finish("normalize" if inner else "reduce", (ceil_div(teams, threads // size), 1, 1), threads)


def _team_shape(reduction: Reduce, teams: int, target: Target, *, across: bool) -> tuple[int, int]:
    pieces = typical(reduction.length) // (1 if across else vector_width(reduction.source, -1))
    if not across:
        return min(_MOST_THREADS, max(min(_WARP, _power_of_two(pieces)), _power_of_two(ceil_div(pieces, 4)))), 1
    spacing = min(8, _power_of_two(ceil_div(teams, target.multiprocessors)))
    wanted = _power_of_two(ceil_div(target.multiprocessors * _RESIDENT_THREADS, teams))
    return min(wanted, _power_of_two(ceil_div(pieces, 4)), 512 // spacing), spacing


def _is_read_across(reduction: Reduce) -> bool:
    """Whether neighbours in memory belong to different results."""
    paces, kept = reduction.source.pace(), len(reduction.shape)
    return min((pace for pace in paces[:kept] if pace), default=math.inf) < min(
        pace or math.inf for pace in paces[kept:]
    )


def _power_of_two(at_least: int) -> int:
    return 1 << (max(at_least, 1) - 1).bit_length()


def _order(out: Load) -> list[int]:
    return [axis for axis in movement.memory_order(out) if out.shape[axis] != 1] or [0]


def _point(code: Emitter, position: str, out: Load, axes: Sequence[int], steps: dict[int, int]) -> list[Index]:
    point = [Index()] * len(out.shape)
    parts = code.split(position, [out.shape[axis] // steps.get(axis, 1) for axis in axes])
    for axis, index in zip(axes, parts, strict=True):
        point[axis] = combine([index], [steps.get(axis, 1)])._replace(lane=int(axis == axes[-1] and code.width > 1))
    return point


def _windows(expr: Expr) -> list[Reduce]:
    """The unrolled windows that are computed at the same index as `expr`."""
    if expr.stored or not expr.heavy:
        return []
    if isinstance(expr, Apply):
        return list(dict.fromkeys(window for operand in dict.fromkeys(expr.operands) for window in _windows(operand)))
    return [expr] if isinstance(expr, Reduce) and not expr.by_team and is_unrolled(expr) else []
