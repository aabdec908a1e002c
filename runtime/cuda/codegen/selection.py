"""The kernels of NonZero, NonMaxSuppression, RoiAlign and the scatters."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.rewriter.ir.dtypes import FLOAT32, INT32, INT64
from onnx_opt.runtime.cuda.codegen.routines import Routine, grid, scratch
from onnx_opt.runtime.cuda.codegen.sorting import Runs
from onnx_opt.runtime.cuda.ir.expressions import Expr, Load
from onnx_opt.runtime.cuda.ir.launches import Kernel
from onnx_opt.runtime.cuda.ir.target import MOST_THREADS, Target

_THREADS = 256
_SEGMENT = 8192
"""One block compacts this many elements sooner than a second launch would start."""
_WORDS_OF_A_BOX = 8
_FEW_KEPT = 128


@dataclass(frozen=True)
class Listed:
    """A list that fills the start of its buffer."""

    kernels: list[Kernel]
    items: Load
    count: Load


@dataclass(frozen=True)
class Pooling:
    rows: int
    columns: int
    ratio: int
    scale: float
    centered: bool
    takes_maximum: bool


def compaction(target: Target, is_set: Expr) -> Listed:
    """The row-major positions at which it holds."""
    threads = _THREADS if dims.at_most(is_set.size, 2 * _THREADS) else MOST_THREADS
    blocks = grid(target, threads, dims.ceil_div(is_set.size, _SEGMENT))
    counts = scratch(INT32, blocks)
    listed = Listed([], scratch(INT64, is_set.size), scratch(INT64))
    if blocks > 1:
        code = Routine()
        written = code.address_of(counts, written=True)
        code.call(f"count_segments<{threads}>", code.integer(is_set.size), written, _flat(code, is_set))
        listed.kernels.append(code.kernel("tally", blocks, threads))
    code = Routine()
    code.call(
        f"list_positions<{threads}>",
        code.integer(is_set.size),
        code.address_of(counts) if blocks > 1 else "nullptr",
        *(code.address_of(view, written=True) for view in (listed.items, listed.count)),
        _flat(code, is_set),
    )
    listed.kernels.append(code.kernel("compact", blocks, threads))
    return listed


def suppression(
    target: Target, boxes: Expr, ranked: Runs, room: Dim, limit: Expr, threshold: Expr, *, centered: bool
) -> Listed:
    """Rows of image, class and box. `boxes` is [images, classes, boxes, 4], and a class keeps at most `room`."""
    groups, _, pitch, _ = ranked.entries.shape
    is_light = dims.at_most(room, _FEW_KEPT) or dims.at_most(2 * target.multiprocessors, groups)
    threads = _THREADS if is_light else MOST_THREADS
    blocks = grid(target, threads, groups)
    chosen = scratch(INT32, groups, room)
    counts = scratch(INT32, groups)
    kept = scratch(FLOAT32, dims.minimum(blocks, groups), room, _WORDS_OF_A_BOX)
    code = Routine()
    code.call(
        f"suppress_groups<{int(centered)}, {threads}>",
        *code.integers(groups, pitch, room),
        code.number(limit),
        code.number(threshold),
        *ranked.addresses(code),
        code.address_of(kept, "Box", written=True),
        *(code.address_of(view, written=True) for view in (chosen, counts)),
        code.reader(boxes, 2, 1, 1),
    )
    kernels = [code.kernel("suppress", blocks, threads)]
    rows = scratch(INT32, groups * room, 3)
    total = scratch(INT64)
    code = Routine()
    code.call(
        f"list_chosen<{_THREADS}>",
        *code.integers(groups, boxes.shape[1], room),
        *map(code.address_of, (chosen, counts)),
        *(code.address_of(view, written=True) for view in (rows, total)),
    )
    kernels.append(code.kernel("compact", grid(target, _THREADS, groups), _THREADS))
    return Listed(kernels, Load(rows.buffer, INT64, rows.shape, rows.strides), total)


def scatter_kernel(target: Target, table: Load, rows: Expr, updates: Expr, function: str) -> Kernel:
    """Combines each update into its row of a dense table, in place. The updates' leading axes are those of `rows`."""
    rank = len(rows.shape)
    code = Routine()
    code.address_of(table)  # so that it follows the kernel that fills the table
    code.call(
        f"combine_rows<{_THREADS}>",
        *code.integers(rows.size, dims.volume(updates.shape[rank:])),
        code.address_of(table, written=True),
        _flat(code, rows),
        code.reader(updates, rank, len(updates.shape) - rank),
        f"op::{function}_of()",
    )
    return code.kernel("scatter", grid(target, _THREADS, dims.ceil_div(updates.size, _THREADS)), _THREADS)


def roi_align_kernel(
    target: Target, x: Expr, regions: Expr, images: Expr, count: Expr, out: Load, pooling: Pooling
) -> Kernel:
    """Pools the first `count` regions. `out` has its channels last."""
    code = Routine()
    sizes = [f"idx({size})" for size in code.integers(*x.shape[1:], pooling.rows, pooling.columns, pooling.ratio)]
    fields = [*sizes, code.scalar(pooling.scale, FLOAT32), str(pooling.centered).lower()]
    code.call(
        f"align_regions<{int(pooling.takes_maximum)}, {_THREADS}>",
        code.number(count),
        f"Pooling{{{', '.join(fields)}}}",
        code.address_of(out, written=True),
        *map(code.reader, (x, regions, images)),
    )
    return code.kernel("roi_align", grid(target, _THREADS, dims.ceil_div(out.size, _THREADS)), _THREADS)


def _flat(code: Routine, expr: Expr) -> str:
    return code.reader(expr, len(expr.shape))
