"""Ranks the ways to share a large product out in the pipeline kernel, by a model of a multiprocessor's clocks."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from onnx_opt.runtime.cuda.codegen import pipeline, warpgroups
from onnx_opt.runtime.cuda.codegen.pipeline import LONGEST_BOX_SIDE, Pipelining, Ring
from onnx_opt.runtime.cuda.codegen.products import COLUMN_GROUP, Operands
from onnx_opt.runtime.cuda.ir.expressions import Expr
from onnx_opt.runtime.cuda.ir.sizes import Point, ceil_div, degrees, fixed, round_up
from onnx_opt.runtime.cuda.ir.target import MOST_CLUSTER_BLOCKS, Target

LEAST_MULTIPLICATIONS = 2**28
_CANDIDATES = 4
_CANDIDATES_FOR_A_RANGE = 1
_WORTH_TIMING = 1.15
"""Times the best one's estimate."""
_LONG_CLOCKS = 25_000
"""From here on, a few percent repay twice the candidates, and twice the doubt in the estimate."""
_WIDTHS = (32, 64, 96, 128, 160, 192, 256)
_CONSUMERS = ((1, 2), (2, 1), (2, 2))
"""In a team, and how many teams."""
_LEAST_STAGES = 3
_LEAST_SPARE_REGISTERS = 40
_SPARE_REGISTERS_TO_NORMALIZE = 64
_SPARE_REGISTERS_BY_THREADS = 104
"""A producer whose threads copy takes some of them."""
# Fitted to an H100. These are bytes in a clock: of shared memory, and of copies of rows, of pixels and by threads.
_SHARED_BYTES = 128
_ROW_BYTES = 72
_PIXEL_BYTES = 33
_GATHERED_BYTES = 26
# These are clocks: for each of a thread's sums in an epilogue, and to start a cluster.
_EPILOGUE_CLOCKS = 10
_OPERATION_CLOCKS = 1.5
_CLUSTER_CLOCKS = 1500


def pipelinings(operands: Operands, epilogue: Expr, target: Target, point: Point) -> list[Pipelining]:
    """The few that are best for these sizes, the very best first."""
    if not _is_worth_a_pipeline(operands, target, point):
        return []
    rings = _possible(operands, target)
    clocks = {plan: _clocks(operands, epilogue, plan, ring, target, point) for plan, ring in rings.items()}
    least = min(clocks.values())
    breadth = 2 if least >= _LONG_CLOCKS else 1
    kinds: dict[Pipelining, Pipelining] = {}
    for plan in sorted(clocks, key=clocks.__getitem__):
        if clocks[plan] <= _WORTH_TIMING**breadth * least:
            kinds.setdefault(replace(plan, keeps_columns=False, patches=plan.patches and (1, 1, 1)), plan)
    return [*kinds.values()][: _CANDIDATES_FOR_A_RANGE if degrees(operands.rows) else _CANDIDATES * breadth]


def normalizing(operands: Operands, epilogue: Expr, target: Target, point: Point) -> list[Pipelining]:
    """Those whose clusters have whole rows, the best first."""
    columns = fixed(operands.b.shape[1])
    if not _is_worth_a_pipeline(operands, target, point):
        return []
    clocks = {}
    for bands, width, consumers in itertools.product((1, 2), _WIDTHS, _CONSUMERS):
        plan = Pipelining(bands, width, *consumers, abreast=ceil_div(columns, width))
        fits = plan.abreast <= MOST_CLUSTER_BLOCKS and plan.spare_registers >= _SPARE_REGISTERS_TO_NORMALIZE
        if fits and columns % width == 0 and pipeline.is_boxed(operands, plan):
            ring = Ring.of(operands, plan)
            if ring.stages(target) >= _LEAST_STAGES:
                clocks[plan] = _clocks(operands, epilogue, plan, ring, target, point)
    return sorted(clocks, key=clocks.__getitem__)


def _is_worth_a_pipeline(operands: Operands, target: Target, point: Point) -> bool:
    return pipeline.applies(operands, target) and point(operands.rows * operands.b.size) >= LEAST_MULTIPLICATIONS


def _turns(operands: Operands, plan: Pipelining, ring: Ring, target: Target, point: Point) -> int:
    """The tiles that a block takes."""
    tiles = math.prod(map(point, ring.grid)) * pipeline.column_tiles(operands, plan)
    return ceil_div(tiles, pipeline.resident_blocks(operands, plan, target))


def _possible(operands: Operands, target: Target) -> dict[Pipelining, Ring]:
    rings = {}
    whole = fixed(round_up(operands.b.shape[1], COLUMN_GROUP))
    widths = [width for width in _WIDTHS if width <= whole]
    for bands, columns, consumers in itertools.product((1, 2, 4), widths, _CONSUMERS):
        plain = Pipelining(bands, columns, *consumers)
        if plain.spare_registers < _LEAST_SPARE_REGISTERS:
            continue
        plans = [plain]
        if columns % (2 * COLUMN_GROUP) == 0 and pipeline.is_boxed(operands, plain):
            plans.append(replace(plain, cluster=2))
        if operands.halo:
            plans += [replace(plain, patches=patches) for patches in _layouts(bands * plain.team)]
        for plan in plans:
            if plan.spare_registers < _SPARE_REGISTERS_BY_THREADS and not pipeline.is_boxed(operands, plan):
                continue
            ring = Ring.of(operands, plan)
            if max(ring.box) > LONGEST_BOX_SIDE or ring.stages(target) < _LEAST_STAGES:
                continue
            rings[plan] = ring
            if columns < whole and plan.cluster == 1 and (held := replace(ring, has_one_b=True)).keeps_b(target):
                rings[replace(plan, keeps_columns=True)] = held
    return {plan: ring for plan, ring in rings.items() if pipeline.resident_blocks(operands, plan, target)}


def _layouts(patches: int) -> list[tuple[int, int, int]]:
    sides = itertools.product((1, 2, 4, 8), (1, 2), (1, 2, 4))
    return [(planes, down, across) for planes, down, across in sides if planes * down * across == patches]


def _clocks(operands: Operands, epilogue: Expr, plan: Pipelining, ring: Ring, target: Target, point: Point) -> float:
    turns = _turns(operands, plan, ring, target, point)
    instructions = plan.bands * plan.team * ring.taps * ring.row_bytes // warpgroups.STEP_BYTES
    b_bytes = 0 if ring.keeps_b(target) else ring.b_bytes
    read = instructions * (pipeline.PATCH_ROWS + plan.columns) * warpgroups.STEP_BYTES
    copying = (ring.a_bytes + b_bytes / plan.cluster) / (_PIXEL_BYTES if plan.patches else _ROW_BYTES)
    if not pipeline.is_boxed(operands, plan):
        copying = max(copying, ring.a_bytes / _GATHERED_BYTES)
    limits = (instructions * plan.columns / 2, (read + 0.6 * (ring.a_bytes + b_bytes)) / _SHARED_BYTES, copying)
    loop = ring.depth * (max(limits) + copying / 16)
    # A second warp on each scheduler hides some of the first one's waits.
    finishing = (_EPILOGUE_CLOCKS + _OPERATION_CLOCKS * epilogue.cost) * plan.sums * (1 if plan.team == 1 else 1.3)
    start = (ring.a_bytes + ring.b_bytes) / _ROW_BYTES + _CLUSTER_CLOCKS * (plan.blocks > 1)
    return start + max(turns * loop + finishing, ceil_div(turns, plan.teams) * (loop + finishing))
