"""Ranks the tiles of the product kernel by a model of memory traffic."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

from onnx_opt.rewriter.ir.dtypes import FLOAT32
from onnx_opt.runtime.cuda.codegen.products import COLUMN_GROUP, Operands, Tiling
from onnx_opt.runtime.cuda.ir.sizes import Point, ceil_div, degrees, fixed
from onnx_opt.runtime.cuda.ir.target import Target

_CANDIDATES = 4
_CANDIDATES_FOR_A_RANGE = 3
"""Neighbouring ranges bring others, and each is a kernel to compile."""
_FLOAT32_CANDIDATES_FOR_A_RANGE = 1
"""Of each kind. These kernels take the longest to compile."""
_HEIGHTS = (64, 128)
_WIDTHS = (32, 64, 96, 128, 160, 192, 256)
_WIDEST_BY_WARPS = 128
_WIDEST_SPLIT = 64
_LEAST_STAGES_OF_A_SPLIT = 3
_LEAST_SPLIT_WORK = 2**24
# In units of one row of one stage: what a stage costs besides its rows, and what joining a cluster's sums costs.
_STAGE_COST = 32
_JOINING_COST = 300


def tilings(operands: Operands, target: Target, point: Point) -> list[Tiling]:
    """The few that are best for these sizes, the very best first."""
    sizes = (operands.b.shape[0], operands.rows, operands.b.shape[1], operands.tiles)
    is_float32 = operands.a_type == FLOAT32
    count = _CANDIDATES
    if any(map(degrees, sizes)):
        count = _FLOAT32_CANDIDATES_FOR_A_RANGE if is_float32 else _CANDIDATES_FOR_A_RANGE
    ranked = functools.partial(_ranked, *map(point, sizes), target, is_float32=is_float32)
    if is_float32 and not operands.tf32 and is_worth_splitting(point(operands.rows * operands.b.size)):
        return [*ranked(splits_floats=True)[:count], ranked(splits_floats=False)[0]]
    return ranked(splits_floats=False)[:count]


def widest(operands: Operands, target: Target) -> Tiling:
    """The tile that takes the columns in the fewest parts, for a first operand that is costly to read again."""
    columns = fixed(operands.b.shape[1])
    widths = [width for width in _WIDTHS if width <= _WIDEST_BY_WARPS or target.has_warpgroups]
    return Tiling(_HEIGHTS[0], min(widths, key=lambda width: ceil_div(columns, width)), crowded=True)


def is_worth_splitting(multiplications: int) -> bool:
    """Whether a float32 product takes long enough for tensor cores to matter."""
    return multiplications >= _LEAST_SPLIT_WORK


@functools.lru_cache(1024)
def _ranked(
    batches: int, rows: int, columns: int, tiles: int, target: Target, *, is_float32: bool, splits_floats: bool
) -> list[Tiling]:
    def blocks(tiling: Tiling) -> int:
        return batches * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns) * tiling.split_k

    def cost(tiling: Tiling) -> float:
        stage = tiling.rows + tiling.columns + _STAGE_COST
        if is_float32 and not splits_floats:  # its arithmetic takes longer than its copies
            stage += tiling.rows * tiling.columns // 16
        storing = tiling.rows * tiling.columns / 32
        if tiling.split_k > 1:
            storing = 2 * storing + _JOINING_COST
        return ceil_div(blocks(tiling), target.multiprocessors) * (ceil_div(tiles, tiling.split_k) * stage + storing)

    def is_possible(tiling: Tiling) -> bool:
        if splits_floats and tiling.split_bytes() > target.shared_bytes:
            return False
        if tiling.split_k > 1:
            is_deep = tiles >= _LEAST_STAGES_OF_A_SPLIT * tiling.split_k
            return target.has_warpgroups and is_deep and tiling.columns <= _WIDEST_SPLIT
        return tiling.columns <= _WIDEST_BY_WARPS or (target.has_warpgroups and not is_float32 and tiles > 2)

    whole = ceil_div(columns, COLUMN_GROUP) * COLUMN_GROUP
    widths = [width for width in _WIDTHS if width <= whole and (width.bit_count() == 1 or whole % width == 0)]
    options = itertools.starmap(Tiling, itertools.product(_HEIGHTS, widths, (1, 2, 4, 8)))
    best = sorted(filter(is_possible, options), key=cost)[:_CANDIDATES]
    if splits_floats:
        return [replace(tiling, splits_floats=True) for tiling in best]
    return [replace(tiling, crowded=blocks(tiling) > 2 * target.multiprocessors) for tiling in best]
