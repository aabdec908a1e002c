"""The kernel for products of a few rows with weights, as in a decoder's step."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT16, DType
from onnx_opt.runtime.cuda.codegen.emitter import Emitter, Indices, Team, both
from onnx_opt.runtime.cuda.codegen.products import launch_bounds
from onnx_opt.runtime.cuda.codegen.scalars import register_type, storage_type
from onnx_opt.runtime.cuda.codegen.source import BLOCK, LANE, Index, combine
from onnx_opt.runtime.cuda.ir.expressions import NIBBLES, Buffer, Expr, Load, Scalar, views_in
from onnx_opt.runtime.cuda.ir.launches import Kernel
from onnx_opt.runtime.cuda.ir.sizes import ceil_div, divides, fixed
from onnx_opt.runtime.cuda.ir.target import Target

MOST_ROWS = 16
MOST_STAGED_ROWS = 4
"""Every block computes a staged operand again, which pays only for very few rows."""
_OTHER_REGISTERS = 32
_UNPACKING_REGISTERS = 24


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
    held_words: int
    """The most registers of a thread that hold weights on their way."""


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


def _bytes(weights: Expr, span: int) -> int:
    return span * dtypes.bits(_stored(weights).buffer.dtype) // 8


def _factors(weights: Expr) -> dict[str, Load]:
    """The scales and the zero points that lie in memory."""
    named = zip(("scale", "zero"), weights.children()[1:], strict=False)
    return {name: view for name, view in named if isinstance(view, Load)}


def _is_in_whole_nibbles(weights: Expr) -> bool:
    """Whether its codes have four bits, and so has its zero point, which float16 then subtracts exactly."""
    if _stored(weights).buffer.dtype not in NIBBLES:
        return False
    zero = weights.children()[2]
    return zero.dtype in NIBBLES or (isinstance(zero, Scalar) and zero.value in range(-8, 16))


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
        lines = map(self._line, range(share.lines))
        self._words = sum(_bytes(weights, self._span) // 4 + len(_factors(weights)) for weights in lines)
        """The registers that hold one turn."""
        self._ahead = max(1, min(self._turns, share.held_words // self._words))
        self._width = 8 * share.lines // len(product.weights)
        """The block's columns."""
        self._has_one_result = self._rows * self._width <= 32 * share.warps
        """For each thread, at most."""
        self._ctype = storage_type(product.dtype)
        self._interleaves = product.dtype == FLOAT16 and all(map(_is_in_whole_nibbles, product.weights))
        self._partial_bytes = 4 * share.warps * self._rows * 8 * share.lines

    def write(self, epilogue: Expr, out: Load, target: Target) -> Kernel:
        code = self._code
        product = self._product
        share = self._share
        options = (share.warps, share.lines, ceil_div(self._rows, 8), self._span, self._turns, self._ahead)
        code.line(f"using F = FewRows<{self._ctype}, {', '.join(map(str, options))}>; F state; DYNAMIC_SHARED(shared);")
        self._write_fetch()
        code.line("state.begin(fetch);")
        if product.is_staged:
            self._write_staging(epilogue, out)
        else:
            self._write_wait(epilogue, out)
        self._write_inputs()
        self._write_unpack()
        code.line("state.multiply(fetch, unpack, inputs);")
        self._write_epilogue(epilogue, out)
        code.line(f"state.finish<{len(product.weights)}, {self._rows}>(shared, write);")
        threads = 32 * share.warps
        shared = self._partial_bytes + (2 * self._rows * self._inner if product.is_staged else 0)
        registers = self._ahead * self._words + _OTHER_REGISTERS * ceil_div(self._rows, 8)
        registers += _UNPACKING_REGISTERS * (self._span > 8)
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

    def _line(self, number: int) -> Expr:
        return self._product.weights[number % len(self._product.weights)]

    def _write_fetch(self) -> None:
        code = self._code
        with code.block(f"const auto fetch = [&](idx piece, Held (&held)[{self._share.lines}]) {{", "};"):
            code.width = self._span
            for line in range(self._share.lines):
                weights = self._line(line)
                inner = code.split("piece", (*weights.shape[1:-1], weights.shape[-1] // self._span))
                inner[-1] = combine(inner[-1:], [self._span])
                point = [self._column(f"{line // len(self._product.weights) * 8} + F::own_line()"), *inner]
                stored = _stored(weights)
                start = code.text(combine(point, stored.strides))
                per_byte = max(1, 8 // dtypes.bits(stored.buffer.dtype))
                source = f"{code.pointer(stored)[0]} + uidx({start}) / {per_byte}"
                code.line(f"hold<{_bytes(weights, self._span)}>(held[{line}], {source}, {self._inside() or 'true'});")
                for name, view in _factors(weights).items():
                    code.line(f"held[{line}].{name} = {code.value(view, point, self._inside())};")

    def _write_unpack(self) -> None:
        code = self._code
        lines = self._share.lines
        with code.block(f"const auto unpack = [&](const Held (&held)[{lines}], u32 (&w)[{lines}][F::WORDS]) {{", "};"):
            code.width = self._span
            for line in range(lines):
                weights = self._line(line)
                if isinstance(weights, Load):
                    code.line(f"LANES(4) w[{line}][{LANE}] = held[{line}].words[{LANE}];")
                    continue
                stored = _stored(weights)
                point = [Index(constant=line), Index(), Index(lane=1)]
                code.substitutes = {view.buffer: f"held[{line}].{name}" for name, view in _factors(weights).items()}
                if self._interleaves:
                    factors = ", ".join(code.value(factor, point) for factor in weights.children()[1:])
                    is_signed = str(stored.buffer.dtype == NIBBLES[0]).lower()
                    code.line(f"unpack_nibbles<{is_signed}>(w[{line}], held[{line}], {factors});")
                    continue
                codes = code.name()
                reading = f"read_codes<{_bytes(weights, self._span)}, {storage_type(stored.buffer.dtype)}>"
                code.line(f"{register_type(stored.dtype)} {codes}[{self._span}]; {reading}({codes}, held[{line}]);")
                code.substitutes[stored.buffer] = f"{codes}[{LANE}]"
                value = code.value(weights, point)
                code.line(f"pack_fragment<{self._ctype}>(w[{line}], {value.removesuffix(f'[{LANE}]')});")
            code.substitutes = {}

    def _write_wait(self, epilogue: Expr, out: Load) -> None:
        """What a thread's result needs besides its sums is read at once, so that the kernel does not end in a wait."""
        code = self._code
        code.line("await_previous_kernel();")
        code.width = 1
        if self._has_one_result:
            point = self._own_result(out)
            for view in views_in(epilogue):
                code.value(view, point)

    def _own_result(self, out: Load) -> list[Index]:
        row = self._code.define("idx", f"op::minimum<idx>(threadIdx.x / {self._width}, {self._rows - 1})")
        return [*self._code.split(row, out.shape[:-1]), self._column(f"threadIdx.x % {self._width}")]

    def _write_staging(self, epilogue: Expr, out: Load) -> None:
        code = self._code
        threads = 32 * self._share.warps
        size = threads >> (self._rows - 1).bit_length()
        row = code.define("idx", f"op::minimum<idx>(threadIdx.x / {size}, {self._rows - 1})")
        code.team = Team(size, 1, threads, code.define("idx", f"threadIdx.x % {size}"), frozenset([row]))
        code.width = 1
        code.line(f"auto* staged = reinterpret_cast<{self._ctype}*>(shared + {self._partial_bytes});")

        def read_weights(cell: Indices, guard: str) -> None:
            for view in views_in(self._product.a):
                if view.buffer.contents:
                    code.value(view, [Index.of(row), *cell])

        def stage(cell: Indices, guard: str) -> None:
            point = [Index.of(row), *cell]
            values = code.variable("float", code.value(self._product.a, point), per_lane=True)
            place = code.text(combine(point, [self._inner, 1]).first_lane())
            active = both(f"threadIdx.x < {size * self._rows}", guard)
            code.line(f"if ({active}) store(staged, {place}, {values.removesuffix(f'[{LANE}]')});")

        code.share_out([self._inner], 8, read_weights)
        self._write_wait(epilogue, out)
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
            if self._interleaves:
                code.line("interleave(words);")

    def _write_epilogue(self, epilogue: Expr, out: Load) -> None:
        code = self._code
        with code.block("const auto write = [&](idx row, idx own_column, const float* values) {", "};"):
            code.width = 1
            code.substitutes = {sums: f"values[{number}]" for number, sums in enumerate(self._product.sums)}
            column = code.define("idx", f"{BLOCK} * {self._width} + own_column")
            code.line(f"if ({column} >= {self._columns}) return;")
            point = [*code.split("row", out.shape[:-1]), Index.of(column)]
            point = self._own_result(out) if self._has_one_result else point
            code.store(out, point, code.value(epilogue, point))
