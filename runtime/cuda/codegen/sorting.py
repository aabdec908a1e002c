"""The kernels that rank the last axis of an expression."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Sym
from onnx_opt.rewriter.ir.dtypes import INT32, INT64
from onnx_opt.runtime.cuda.codegen.routines import Routine, grid, scratch
from onnx_opt.runtime.cuda.ir.expressions import Expr, Load
from onnx_opt.runtime.cuda.ir.guards import ShapeEnv
from onnx_opt.runtime.cuda.ir.launches import Kernel
from onnx_opt.runtime.cuda.ir.sizes import dense_strides, fixed
from onnx_opt.runtime.cuda.ir.target import MOST_THREADS, Target

_RUN_BYTES = 32 << 10
_SHORT_RUN = 512
_WARP = 32
_MERGE_THREADS = 256
# Each way takes a thread for every entry. Past this many, more passes of fewer ways are less work.
_FEW_ENTRIES = 1 << 16
_WAYS_OF_A_LARGE_MERGE = 4


@dataclass(frozen=True)
class Runs:
    """Sorted runs of each row."""

    entries: Load
    """[rows, runs, keep, words]. An entry's first word is its index in the row."""
    lengths: Load

    @staticmethod
    def allocate(rows: Dim, runs: Dim, keep: Dim, words: Dim) -> Runs:
        return Runs(scratch(INT32, rows, runs, keep, words), scratch(INT32, rows, runs))

    @property
    def key_type(self) -> str:
        return "u32" if self.entries.shape[3] == 2 else "u64"

    def addresses(self, code: Routine, *, written: bool = False) -> list[str]:
        entries = code.address_of(self.entries, f"Entry<{self.key_type}>", written=written)
        return [entries, code.address_of(self.lengths, written=written)]

    def indices(self, shape: dims.Shape) -> Load:
        """Of rows that are one run each. Those past a row's length are arbitrary."""
        strides = [stride * self.entries.shape[3] for stride in dense_strides(shape)]
        return Load(self.entries.buffer, INT64, shape, strides)


def ranking(
    target: Target, env: ShapeEnv, values: Expr, passes: Expr, length: Expr, keep: Dim, *, descending: bool
) -> tuple[list[Kernel], Runs]:
    """The best `keep` of each row's first `length` values where `passes` holds. Ties go to the lower index."""
    *outer, size = values.shape
    rows = dims.volume(outer)
    words = 4 if values.dtype.itemsize == 8 else 2
    run = _power_of_two(size, _RUN_BYTES // (words * INT32.itemsize))
    # A block takes eight times as long for a full run, so a few rows are shared out and merged.
    is_few = dims.is_static(values.shape) and fixed(values.size) <= _FEW_ENTRIES
    if is_few and 2 * _SHORT_RUN < fixed(size) <= _WARP * _SHORT_RUN:
        run = _SHORT_RUN
    count = 1 if dims.at_most(size, run) else dims.ceil_div(size, run)
    runs = Runs.allocate(rows, count, keep if count == 1 else dims.minimum(keep, run), words)
    threads = min(max(run // 2, _WARP), MOST_THREADS)
    code = Routine()
    code.call(
        f"sort_runs<{runs.key_type}, {run}, {threads}>",
        *code.integers(rows, count),
        code.number(length),
        code.integer(runs.entries.shape[2]),
        *runs.addresses(code, written=True),
        code.reader(values, len(outer), 1, form="~sort_key({})" if descending else "sort_key({})"),
        code.reader(passes, len(outer), 1),
    )
    kernels = [code.kernel("sort", grid(target, threads, rows * count), threads)]
    while count != 1:
        is_large = isinstance(entries := rows * count * runs.entries.shape[2], int) and entries > _FEW_ENTRIES
        ways = _power_of_two(count, _WAYS_OF_A_LARGE_MERGE if is_large else _WARP)
        count = 1 if env.at_most(count, ways) else dims.ceil_div(count, ways)
        run *= ways
        merged = Runs.allocate(rows, count, keep if count == 1 else dims.minimum(keep, run), words)
        kernels.append(_merge_kernel(target, runs, merged, ways))
        runs = merged
    return kernels, runs


def _merge_kernel(target: Target, runs: Runs, merged: Runs, ways: int) -> Kernel:
    rows, count, pitch, _ = runs.entries.shape
    code = Routine()
    code.call(
        f"merge_runs<{runs.key_type}, {ways}, {_MERGE_THREADS}>",
        *code.integers(rows, count, pitch, merged.entries.shape[2]),
        *runs.addresses(code),
        *merged.addresses(code, written=True),
    )
    tasks = rows * count * dims.ceil_div(pitch, _MERGE_THREADS // ways)
    return code.kernel("merge", grid(target, _MERGE_THREADS, tasks), _MERGE_THREADS)


def _power_of_two(size: Dim, most: int) -> int:
    return most if isinstance(size, Sym) else min(1 << (size - 1).bit_length(), most)
