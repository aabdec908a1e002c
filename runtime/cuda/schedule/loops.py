"""The candidates for kernels without a product."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Sym
from onnx_opt.runtime.cuda.codegen import loops
from onnx_opt.runtime.cuda.codegen.bundles import Write
from onnx_opt.runtime.cuda.codegen.emitter import NeedsMemoryError, vector_width
from onnx_opt.runtime.cuda.codegen.loops import Rows, TeamShape, Tile
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import (
    Expr,
    Gather,
    Iota,
    Load,
    buffers_read,
    signature,
    snapshot,
    views_in,
    walk,
)
from onnx_opt.runtime.cuda.ir.launches import Kernel
from onnx_opt.runtime.cuda.ir.sizes import Point, ceil_div, divides, typical
from onnx_opt.runtime.cuda.ir.target import MOST_THREADS, Target
from onnx_opt.runtime.cuda.schedule.choices import Candidate, Choice, Options, Parts

Measure = Callable[[Dim], int]
_WARP = 32
_RESIDENT_THREADS = 1024
"""Threads on each multiprocessor that keep its memory pipeline full."""
_LARGE = 1 << 20
_MANY_ROWS = 2048


def choice(options: Options, expr: Expr, out: Load, sequel: tuple[Expr, Load] | None = None) -> Choice:
    """Raises NeedsMemoryError if no one kernel computes `expr`. A `sequel` is as for `team_kernel`."""
    copies: dict[Expr, Any] = {}
    try:
        return _choice(options, snapshot(expr, copies), out, sequel and (snapshot(sequel[0], copies), sequel[1]))
    except NeedsMemoryError as need:
        raise NeedsMemoryError(next(part for part, copy in copies.items() if copy is need.expr)) from None


def _choice(options: Options, expr: Expr, out: Load, sequel: tuple[Expr, Load] | None) -> Choice:
    rows = Rows.of(expr, out) if loops.long_reductions(expr) else None

    def generate(shape: Tile | TeamShape) -> Parts:
        return [_kernel(options, expr, out, shape, sequel)]

    def shapes(measure: Measure) -> list[Tile] | list[TeamShape]:
        if rows:
            teams = [_team_shape(rows, options.target, each) for each in (measure, typical)]
            results = (expr, sequel[0]) if sequel else (expr,)
            return teams + [replace(teams[0], rows=count) for count in _rows_together(rows, results, measure)]
        return _tiles(expr, out, options.target, measure)

    def candidates(point: Point) -> Mapping[str, Candidate]:
        return {repr(shape): functools.partial(generate, shape) for shape in shapes(point)}

    result = Choice(
        problem=repr((signature(expr), signature(out), sequel and signature(sequel[0]))),
        work=rows.longest.source.size if rows else out.size,
        candidates=candidates,
        reads=buffers_read(expr, sequel[0]) - {out.buffer} if sequel else buffers_read(expr),
        write=None if sequel else Write(expr, out),
        by_rows=((expr, out), *filter(None, [sequel])) if rows and rows.inner else (),
        bundle=() if expr.heavy else (Write(expr, out),),
        writes={out.buffer, sequel[1].buffer} if sequel else {out.buffer},
    )
    usual = shapes(typical)[0]
    result.parts(repr(usual), functools.partial(generate, usual))  # what it cannot compute shows only now
    return result


def usual_kernel(options: Options, expr: Expr, out: Load) -> Kernel:
    """The likely best kernel, for a result that is not worth a choice of its own."""
    expr, out = coalesced(expr, out)
    if loops.long_reductions(expr):
        return _kernel(options, expr, out, _team_shape(Rows.of(expr, out), options.target, typical))
    return _kernel(options, expr, out, _tiles(expr, out, options.target, typical)[0])


def usual_pair(options: Options, first: tuple[Expr, Load], second: tuple[Expr, Load]) -> Kernel:
    """The same for two results of one layout, which share their long reductions."""
    if not loops.long_reductions(first[0]):
        raise NeedsMemoryError(first[0])
    return _kernel(options, *first, _team_shape(Rows.of(*first), options.target, typical), second)


def coalesced(expr: Expr, out: Load) -> tuple[Expr, Load]:
    """Both with their axes in the order of `out`'s memory, and merged where that allows wider loads."""
    groups = [[axis] for axis in movement.memory_order(out) if out.shape[axis] != 1]
    while len(groups) > 1 and not divides(8, dims.volume(out.shape[axis] for axis in groups[-1])):
        wider = [*groups[:-2], groups[-2] + groups[-1]]
        merged = movement.merge(expr, wider)
        merged_out = movement.merge(out, wider)
        if merged is None or merged_out is None:
            break
        expr = merged
        out = merged_out
        groups = [[axis] for axis in range(len(wider))]
    if not groups:
        return movement.remap(expr, (1,), [None]), out.moved((1,), (0,), out.offset)
    return expr, out


def _kernel(
    options: Options, expr: Expr, out: Load, shape: Tile | TeamShape, sequel: tuple[Expr, Load] | None = None
) -> Kernel:
    if isinstance(shape, Tile):
        return options.memo.kernel(loops.map_kernel, expr, out, shape, fast_math=options.fast_math)
    return options.memo.kernel(loops.team_kernel, expr, out, shape, fast_math=options.fast_math, sequel=sequel)


def _tiles(expr: Expr, out: Load, target: Target, measure: Measure) -> list[Tile]:
    """Those worth timing, the likely best first."""
    *slower, fastest = loops.loop_order(out)
    width = vector_width(out, fastest)
    if slower and loops.unrolled_windows(expr):
        enough = target.multiprocessors * _RESIDENT_THREADS // 4
        fitting = [count for count in (4, 2, 7, 1) if divides(count, out.shape[slower[-1]])]
        counts = [count for count in fitting if count == 1 or measure(out.size) // (width * count) >= enough]
        return [Tile(lanes, count) for lanes in sorted({width, min(width, 4)}, reverse=True) for count in counts]
    gathers = (part for part in walk(expr) if isinstance(part, Gather))
    if width > 2 and any(not isinstance(c, Iota) and c.axes >> fastest & 1 for g in gathers for c in g.coordinates):
        return [Tile(lanes) for lanes in (4, 2, 8) if lanes <= width]
    if slower and width < 8 and measure(out.size) >= _LARGE:  # narrow rows leave too little in flight
        return [Tile(width, count) for count in (2, 4, 1) if divides(count, out.shape[slower[-1]])]
    return [Tile(width)]


def _team_shape(rows: Rows, target: Target, measure: Measure) -> TeamShape:
    pieces = measure(rows.longest.length) // (1 if rows.across else vector_width(rows.longest.source, -1))
    if isinstance(rows.longest.length, Sym):  # fewer shapes mean fewer kernels to compile
        pieces = max(_power_of_two(pieces), _WARP)
    if not rows.across:
        size = max(min(_WARP, _power_of_two(pieces)), _power_of_two(ceil_div(pieces, 4)))
        return TeamShape(min(MOST_THREADS, size))
    teams = measure(rows.teams)
    spacing = min(8, _power_of_two(ceil_div(teams, target.multiprocessors)))
    wanted = _power_of_two(ceil_div(target.multiprocessors * _RESIDENT_THREADS, teams))
    return TeamShape(min(wanted, _power_of_two(ceil_div(pieces, 4)), 512 // spacing), spacing)


def _rows_together(rows: Rows, results: Sequence[Expr], measure: Measure) -> list[int]:
    """Weights that each row reads again can be more bytes than the row, and then the L1 cache is the limit."""
    if not rows.inner or isinstance(rows.longest.length, Sym) or measure(results[0].size) < _LARGE:
        return []
    of_rows = sum(1 << axis for axis in rows.outer)
    has_weights = any(view.axes and not view.axes & of_rows for result in results for view in views_in(result))
    return [2, 4] if has_weights and measure(rows.teams) >= _MANY_ROWS else []


def _power_of_two(at_least: int) -> int:
    return 1 << (max(at_least, 1) - 1).bit_length()
