"""The part of a product's epilogue that normalizes its rows, with the totals of rows.cuh."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx_opt.rewriter.ir.dtypes import FLOAT32
from onnx_opt.runtime.cuda.codegen import scalars
from onnx_opt.runtime.cuda.codegen.emitter import Emitter
from onnx_opt.runtime.cuda.codegen.moments import OWNED_COLUMNS, Written
from onnx_opt.runtime.cuda.codegen.source import Index
from onnx_opt.runtime.cuda.ir.expressions import Apply, Buffer, Expr, Gather, Load, Reduce

_PIECES_AT_ONCE = 2
_BARRIER_BYTES = 16
_QUADS = 8


@dataclass(frozen=True)
class Normalization:
    """What follows a product. All its expressions have the product's rows as leading axes, and then its columns."""

    results: tuple[tuple[Expr, Load], ...]
    """A second one may read the first."""
    keeps_input: bool
    """Whether the product's own results are stored too."""


@dataclass(frozen=True)
class OwnedRow:
    row: str
    exists: str
    pieces: Sequence[Written]


def shared_bytes(blocks: int, rows: int, warps: int) -> int:
    """As `RowTotals` takes them."""
    return 2 * warps * (_BARRIER_BYTES + blocks * _QUADS * rows * FLOAT32.itemsize) if blocks > 1 else 0


def statistics(expr: Expr) -> dict[Reduce, list[Gather]]:
    """The reductions with the places where they are spread over a row. Each comes after those that it needs."""
    found: dict[Reduce, list[Gather]] = {}
    seen = set()

    def visit(part: Expr) -> None:
        if part in seen or not part.heavy:
            return
        seen.add(part)
        if isinstance(part, Apply):
            for operand in part.operands:
                visit(operand)
        elif isinstance(part, Gather) and isinstance(part.source, Reduce):
            visit(part.source.source)
            found.setdefault(part.source, []).append(part)

    visit(expr)
    return found


def write(code: Emitter, normalization: Normalization, source: Buffer, rows: Sequence[OwnedRow]) -> None:
    """`rows` hold a thread's elements of `source`."""
    code.width = OWNED_COLUMNS

    def point(expr: Expr, row: OwnedRow, piece: Written) -> list[Index]:
        return [*code.split(row.row, expr.shape[:-1]), Index.of(piece.piece, OWNED_COLUMNS)._replace(lane=1)]

    for reduction, uses in statistics(normalization.results[0][0]).items():
        totals = code.name()
        code.line(f"float {totals}[{len(rows)}]; LANES({len(rows)}) {totals}[lane] = {code.neutral(reduction)};")
        for pieces in zip(*(row.pieces for row in rows), strict=True):
            for number, (row, piece) in enumerate(zip(rows, pieces, strict=True)):
                code.substitutes = {source: piece.value}
                term = code.value(reduction.source, point(reduction.source, row, piece))
                total = f"{totals}[{number}]"
                code.statement(f"{total} = {scalars.call(reduction.function, FLOAT32, [total, term])};")
        code.line(f"totals.join({totals}, op::{reduction.function}_of());")
        for number, row in enumerate(rows):
            for use in uses:
                code.assume(use, point(use, row, row.pieces[0]), "", f"{totals}[{number}]")
    for start in range(0, len(rows[0].pieces), _PIECES_AT_ONCE):
        stores = []
        for row in rows:
            for piece in row.pieces[start : start + _PIECES_AT_ONCE]:
                code.substitutes = {source: piece.value}
                for expr, out in normalization.results:
                    place = point(expr, row, piece)
                    value = code.substitutes[out.buffer] = code.value(expr, place)
                    stores.append((out, place, value, row.exists))
        for store in stores:  # they come last, so that no load has to wait for one
            code.store(*store)
