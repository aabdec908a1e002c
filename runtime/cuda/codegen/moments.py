"""The part of a product's epilogue that sums its results and their squares, as moments.cuh describes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnx_opt.runtime.cuda.codegen.emitter import Emitter
from onnx_opt.runtime.cuda.codegen.scalars import storage_type
from onnx_opt.runtime.cuda.codegen.source import LANE, Index, combine
from onnx_opt.runtime.cuda.ir.expressions import Load
from onnx_opt.runtime.cuda.ir.sizes import fixed

OWNED_COLUMNS = 8
"""The neighbours that a thread has in each group of a tile's columns."""


class Written(NamedTuple):
    """A thread's results in one row."""

    piece: str
    """Their first column over `OWNED_COLUMNS`."""
    inside: str
    """Whether those columns exist."""
    value: str
    exists: str
    """Whether the row does."""


class Moments:
    """`target` is [2, units, pieces]. A unit is a few neighbouring columns, and a piece a warp's rows of a tile."""

    def __init__(self, code: Emitter, target: Load, out: Load) -> None:
        self._code = code
        self._target = target
        self._stored = storage_type(out.buffer.dtype)
        self.units = OWNED_COLUMNS * fixed(target.shape[1]) // fixed(out.shape[-1])
        """How many a thread has in each group."""
        self._totals: dict[tuple[str, str], str] = {}

    def add(self, results: Sequence[Written]) -> None:
        code = self._code
        for piece, inside, value, exists in results:
            if (piece, inside) not in self._totals:
                self._totals[piece, inside] = code.name()
                code.line(f"float {self._totals[piece, inside]}[{2 * self.units}] = {{}};")
            values = code.define("float", value).removesuffix(f"[{LANE}]")
            code.line(f"add_moments<{self._stored}>({self._totals[piece, inside]}, {values}, {exists or 'true'});")

    def store(self, number: Index) -> None:
        """What was added since the last time, as this piece."""
        code = self._code
        to_squares, unit_stride, _ = map(code.integer, self._target.strides)
        pointer, _ = code.pointer(self._target, written=True)
        for (piece, inside), totals in self._totals.items():
            first = code.text(combine([Index.of(piece, self.units), number], self._target.strides[1:]))
            place = f"{pointer} + ({first}), {unit_stride}, {to_squares}"
            code.line(f"store_moments({totals}, {place}, {inside or 'true'});")
        self._totals = {}
