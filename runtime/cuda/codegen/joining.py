"""The kernels that join parts whose lengths only the device knows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.runtime.cuda.codegen.loops import THREADS
from onnx_opt.runtime.cuda.codegen.routines import Routine
from onnx_opt.runtime.cuda.codegen.source import BLOCK, Index
from onnx_opt.runtime.cuda.ir.expressions import Expr, Load
from onnx_opt.runtime.cuda.ir.launches import Kernel


@dataclass(frozen=True)
class Part:
    """The start of `expr` along an axis goes to the places from `start` up to `end`."""

    expr: Expr
    start: Expr
    end: Expr


def running_totals_kernel(first: Expr, terms: Sequence[Expr], out: Load) -> Kernel:
    """`first`, and the total after each term."""
    code = Routine()
    totals = [code.number(first)]
    for term in terms:  # all loads come before the first store, and so are in flight together
        totals.append(code.define("i64", f"{totals[-1]} + {code.number(term)}"))
    with code.block("if (threadIdx.x == 0) {"):
        for at, total in enumerate(totals):
            code.store(out, [Index(constant=at)], total)
    return code.kernel("offsets", 1, 32)


def join_kernel(parts: Sequence[Part], out: Load, axis: int) -> Kernel:
    """Each part gets blocks of its own."""
    code = Routine()
    first: Dim = 0
    for part in parts:
        end = first + dims.ceil_div(part.expr.size, THREADS)
        with code.block(f"if ({BLOCK} < {code.integer(end)}) {{"):
            thread = code.define("idx", f"({BLOCK} - {code.integer(first)}) * {THREADS} + threadIdx.x")
            point = code.split(thread, part.expr.shape)
            place = code.define("idx", f"{code.number(part.start)} + {code.text(point[axis])}")
            code.line(f"if ({thread} >= {code.integer(part.expr.size)} || {place} >= {code.number(part.end)}) return;")
            code.store(out, [*point[:axis], Index.of(place), *point[axis + 1 :]], code.value(part.expr, point))
            code.line("return;")
        first = end
    return code.finish("join", first, THREADS)
