"""Ranks the ways to share a large product out in the pipeline kernel, by a model of a multiprocessor's clocks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from onnx_opt.rewriter.ir import dims
from onnx_opt.runtime.cuda.codegen import pipeline, warpgroups
from onnx_opt.runtime.cuda.codegen.pipeline import LONGEST_BOX_SIDE, Pipelining, Ring
from onnx_opt.runtime.cuda.codegen.products import COLUMN_GROUP, Operands
from onnx_opt.runtime.cuda.ir.sizes import Point, ceil_div, fixed, round_up
from onnx_opt.runtime.cuda.ir.target import Target

LEAST_MULTIPLICATIONS = 2**28
_CANDIDATES = 3
_WIDTHS = (32, 64, 96, 128, 160, 192, 256)
_MOST_SUMS = 192
_MOST_SUMS_BY_THREADS = 128
"""These are for a thread. A producer whose threads copy needs registers too."""
# In clocks: what the L2 cache delivers to a multiprocessor, what shared memory does, and an epilogue's time for a sum.
_CACHE_BYTES = 40
_SHARED_BYTES = 128
_EPILOGUE_CLOCKS = 16


def pipelinings(operands: Operands, target: Target, point: Point) -> list[Pipelining]:
    """The few that are best for these sizes, the very best first."""
    if not pipeline.applies(operands, target) or point(operands.rows * operands.b.size) < LEAST_MULTIPLICATIONS:
        return []
    ranked = sorted(_possible(operands, target), key=lambda plan: _clocks(operands, plan, target, point))
    kinds: dict[Pipelining, Pipelining] = {}
    for plan in ranked:
        kinds.setdefault(replace(plan, patches=plan.patches and (1, 1, 1)), plan)
    return [*kinds.values()][:_CANDIDATES]


def _possible(operands: Operands, target: Target) -> Iterator[Pipelining]:
    whole = fixed(round_up(operands.b.shape[1], COLUMN_GROUP))
    widths = [width for width in _WIDTHS if width < whole + COLUMN_GROUP]
    for bands, columns, team in itertools.product((1, 2, 4), widths, (1, 2)):
        if bands * columns // 2 > _MOST_SUMS:
            continue
        plain = Pipelining(bands, columns, team)
        plans = [plain, replace(plain, cluster=2)] if columns % (2 * COLUMN_GROUP) == 0 else [plain]
        if operands.halo:
            layouts = itertools.product((1, 2, 4, 8), repeat=3)
            plans += [replace(plain, patches=(p, d, a)) for p, d, a in layouts if p * d * a == bands * team]
        for plan in plans:
            ring = Ring.of(operands, plan)
            has_registers = bands * columns // 2 <= _MOST_SUMS_BY_THREADS or pipeline.is_boxed(operands, plan)
            if has_registers and max(ring.box) <= LONGEST_BOX_SIDE and ring.stages(target) >= (2 if plan.patches else 3):
                yield plan


def _clocks(operands: Operands, plan: Pipelining, target: Target, point: Point) -> float:
    ring = Ring.of(operands, plan)
    tiles = point(dims.volume(ring.grid)) * ceil_div(fixed(operands.b.shape[1]), plan.columns)
    turns = ceil_div(tiles, max(target.multiprocessors // plan.cluster, 1))
    instructions = plan.bands * plan.team * ring.taps * plan.row_bytes // warpgroups.STEP_BYTES
    read = instructions * (pipeline.PATCH_ROWS + plan.columns) * warpgroups.STEP_BYTES
    copying = (ring.a_bytes + ring.b_bytes / plan.cluster) / _CACHE_BYTES
    stage = max(instructions * plan.columns / 2, read / _SHARED_BYTES, copying) + copying / 8
    loop = point(ring.depth) * stage
    epilogue = _EPILOGUE_CLOCKS * plan.bands * plan.columns / 2
    if plan.team == 1:
        return copying + max(turns * loop + epilogue, ceil_div(turns, 2) * (loop + epilogue))
    return copying + turns * (loop + 1.5 * epilogue)
