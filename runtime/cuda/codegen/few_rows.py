"""The kernel for products of a few rows with weights, as in a decoder's step."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.runtime.cuda.codegen.emitter import Emitter, Indices, Team, both
from onnx_opt.runtime.cuda.codegen.products import launch_bounds
from onnx_opt.runtime.cuda.codegen.scalars import storage_type
from onnx_opt.runtime.cuda.codegen.source import BLOCK, LANE, Index, combine
from onnx_opt.runtime.cuda.ir.expressions import Buffer, Expr, Load
from onnx_opt.runtime.cuda.ir.launches import Kernel
from onnx_opt.runtime.cuda.ir.sizes import ceil_div, divides, fixed
from onnx_opt.runtime.cuda.ir.target import Target

MOST_ROWS = 16
MOST_STAGED_ROWS = 4
"""Every block computes a staged operand again, which pays only for very few rows."""
_HELD_WORDS = 32
"""The registers of a thread that hold weights on their way."""
_OTHER_REGISTERS = 32


@dataclass(frozen=True)
class FewRows:
    """sums[i][row, column] = a[row, :] . weights[i][column, :]"""

    a: Expr
    """Unless it is aligned in memory in `dtype`, each block computes it into shared memory, with its reductions."""
    weights: tuple[Expr, ...]
    """Each is a view [columns, inner], or is dequantized from [columns, blocks, block]."""
    sums: tuple[Buffer, ...]
    dtype: DType
    is_staged: bool


@dataclass(frozen=True)
class Share:
    """What a block takes: `lines` times eight rows of weights, with `warps` warps along the inner axis."""

    warps: int
    lines: int


def kernel(product: FewRows, epilogue: Expr, out: Load, share: Share, target: Target) -> Kernel:
    """`epilogue` and `out` have the rows as their leading axes, and the columns as the last."""
    return _Writer(product, share).write(epilogue, out, target)


def span_of(weights: Expr) -> int:
    """How many neighbouring elements a thread takes, so that it reads up to 16 bytes at once."""
    if isinstance(weights, Load):
        return 8
    widest = 128 // dtypes.bits(_stored(weights).buffer.dtype)
    return next(span for span in (32, 16, 8) if span <= widest and divides(span, weights.shape[-1]))


def _stored(weights: Expr) -> Load:
    codes = weights if isinstance(weights, Load) else weights.children()[0]
    assert isinstance(codes, Load)
    return codes


class _Writer:
    def __init__(self, product: FewRows, share: Share) -> None:
        self._product = product
        self._share = share
        self._code = Emitter(fast_math=True)
        self._rows, self._inner = map(fixed, product.a.shape)
        self._columns = fixed(product.weights[0].shape[0])
        self._span = min(map(span_of, product.weights))
        self._pieces = self._inner // self._span
        self._turns = ceil_div(self._pieces, 4 * share.warps)
        self._ahead = max(1, min(self._turns, 2 * _HELD_WORDS // (share.lines * self._span)))
        self._width = 8 * share.lines // len(product.weights)
        """The block's columns."""
        self._ctype = storage_type(product.dtype)
        self._partial_bytes = 4 * share.warps * self._rows * 8 * share.lines

    def write(self, epilogue: Expr, out: Load, target: Target) -> Kernel:
        code = self._code
        product = self._product
        share = self._share
        options = (share.warps, share.lines, ceil_div(self._rows, 8), self._span, self._turns, self._ahead)
        code.line(f"using F = FewRows<{self._ctype}, {', '.join(map(str, options))}>; F state; DYNAMIC_SHARED(shared);")
        self._write_fetch()
        code.line("state.begin(fetch);")
        self._write_prefetch()
        code.line("await_previous_kernel();")
        if product.is_staged:
            self._write_staging()
        self._write_inputs()
        code.line("state.multiply(fetch, inputs);")
        self._write_epilogue(epilogue, out)
        code.line(f"state.finish<{len(product.weights)}, {self._rows}>(shared, write);")
        threads = 32 * share.warps
        shared = self._partial_bytes + (2 * self._rows * self._inner if product.is_staged else 0)
        registers = _HELD_WORDS + _OTHER_REGISTERS * (1 if self._span == 8 and self._rows <= 8 else 2)
        result = code.finish(
            "few_rows",
            ceil_div(self._columns, self._width),
            threads,
            header="few_rows.cuh",
            attributes=launch_bounds(target, threads, registers, shared, 1),
            shared_bytes=shared,
        )
        flops = 2 * self._rows * self._inner * self._columns * len(product.weights)
        return replace(result, flops=flops, arithmetic="16-bit")

    def _column(self, offset: str) -> Index:
        """The block's last columns may not exist, and then repeat the last that does."""
        wanted = f"{BLOCK} * {self._width} + {offset}"
        is_whole = self._columns % self._width == 0
        return Index.of(
            self._code.define("idx", wanted if is_whole else f"op::minimum<idx>({wanted}, {self._columns - 1})")
        )

    def _inside(self) -> str:
        return "" if self._pieces % (4 * self._share.warps) == 0 else f"piece < {self._pieces}"

    def _write_fetch(self) -> None:
        code = self._code
        matrices = self._product.weights
        with code.block("const auto fetch = [&](idx piece, F::Weights& words) {", "};"):
            code.width = self._span
            for line in range(self._share.lines):
                weights = matrices[line % len(matrices)]
                inner = code.split("piece", (*weights.shape[1:-1], weights.shape[-1] // self._span))
                inner[-1] = combine(inner[-1:], [self._span])._replace(lane=1)
                point = [self._column(f"{line // len(matrices) * 8} + F::own_line()"), *inner]
                if isinstance(weights, Load):
                    code.line(
                        f"load_fragment(words[{line}], {', '.join(code.address(weights, point, self._inside()))});"
                    )
                else:
                    value = f"{self._inside() or 'true'} ? {code.value(weights, point, self._inside())} : 0.f"
                    values = code.variable("float", value, per_lane=True).removesuffix(f"[{LANE}]")
                    code.line(f"pack_fragment<{self._ctype}>(words[{line}], {values});")

    def _write_prefetch(self) -> None:
        """What does not fit the registers waits in the L2 cache, so the memory is busy while the last kernel ends."""
        code = self._code
        held = self._ahead * 4 * self._share.warps * self._span
        for weights in self._product.weights:
            stored = _stored(weights)
            bits = dtypes.bits(stored.buffer.dtype)
            start, size, pitch = (bits * count // 8 for count in (held, self._inner - held, fixed(stored.strides[0])))
            if size > 0 and divides(16, size, pitch):
                column = code.text(self._column("threadIdx.x"))
                address = f"reinterpret_cast<const u8*>({code.pointer(stored)[0]}) + i64({column}) * {pitch} + {start}"
                code.line(f"if (threadIdx.x < {self._width}) prefetch_to_l2({address}, {size});")

    def _write_staging(self) -> None:
        code = self._code
        threads = 32 * self._share.warps
        size = threads >> (self._rows - 1).bit_length()
        row = code.define("idx", f"op::minimum<idx>(threadIdx.x / {size}, {self._rows - 1})")
        code.team = Team(size, 1, threads, code.define("idx", f"threadIdx.x % {size}"), frozenset([row]))
        code.width = 1
        code.line(f"auto* staged = reinterpret_cast<{self._ctype}*>(shared + {self._partial_bytes});")

        def stage(cell: Indices, guard: str) -> None:
            point = [Index.of(row), *cell]
            values = code.variable("float", code.value(self._product.a, point), per_lane=True)
            place = code.text(combine(point, [self._inner, 1]).first_lane())
            active = both(f"threadIdx.x < {size * self._rows}", guard)
            code.line(f"if ({active}) store(staged, {place}, {values.removesuffix(f'[{LANE}]')});")

        code.share_out([self._inner], 8, stage)
        code.line("__syncthreads();")

    def _write_inputs(self) -> None:
        code = self._code
        with code.block("const auto inputs = [&](idx row, idx piece, u32 (&words)[F::WORDS]) {", "};"):
            code.width = 8
            inside = both(f"row < {self._rows}", self._inside())
            source = f"staged + row * {self._inner} + piece * {self._span}"
            if not self._product.is_staged:
                point = [Index.of("row"), Index.of("piece", self._span)._replace(lane=1)]
                source, inside = code.address(self._product.a, point, inside)
            code.line(f"load_fragment(words, {source}, {inside});")

    def _write_epilogue(self, epilogue: Expr, out: Load) -> None:
        code = self._code
        with code.block("const auto write = [&](idx row, idx own_column, const float* values) {", "};"):
            code.width = 1
            code.substitutes = {sums: f"values[{number}]" for number, sums in enumerate(self._product.sums)}
            column = code.define("idx", f"{BLOCK} * {self._width} + own_column")
            code.line(f"if ({column} >= {self._columns}) return;")
            point = [*code.split("row", out.shape[:-1]), Index.of(column)]
            code.store(out, point, code.value(epilogue, point))
