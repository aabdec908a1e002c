"""Our own kernel for products and convolutions. It fuses any pointwise expression before and after the sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Shape, Sym
from onnx_opt.rewriter.ir.dtypes import FLOAT32, DType
from onnx_opt.runtime.cuda.codegen import warpgroups
from onnx_opt.runtime.cuda.codegen.emitter import Emitter, Indices, both
from onnx_opt.runtime.cuda.codegen.loops import values_together
from onnx_opt.runtime.cuda.codegen.moments import OWNED_COLUMNS, Moments, Written
from onnx_opt.runtime.cuda.codegen.scalars import register_type, storage_type
from onnx_opt.runtime.cuda.codegen.source import BLOCK, LANE, Index, combine
from onnx_opt.runtime.cuda.ir.expressions import Buffer, Expr, Load
from onnx_opt.runtime.cuda.ir.launches import Kernel, arithmetic_of
from onnx_opt.runtime.cuda.ir.sizes import ceil_div, divides, fixed, opaque, round_up, typical
from onnx_opt.runtime.cuda.ir.target import RESERVED_SHARED_BYTES, Target

CHUNK_BYTES = 16
"""What a thread copies at once."""
COLUMN_GROUP = 32
"""A tile's columns come in multiples of this."""
_STAGE_BYTES = 128
_ROWS_OF_A_WARP = 16
_WINDOW_REGISTERS = 72
_MOST_REGISTERS = 255
_LAGGING_STAGES = 4
_LEAST_SPLIT_STAGES = 3
_MOST_SPLIT_STAGES = 5
_DEEP = 3
_EXTRA_REGISTERS = 24
_REGISTERS_FOR_TWO_BLOCKS = 128
# Weights up to this size are read through L1. All blocks reading the same few lines would queue at L2.
_CACHED_BYTES = 32 * 1024


@dataclass(frozen=True)
class Halo:
    """A convolution whose windows move one pixel at a time, so that neighbours share most of what they read."""

    image: Load
    """With channels last."""
    kernel: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape


@dataclass(frozen=True)
class Operands:
    """sums[batch, row, column] = a[batch, *row, *inner] . b[batch, column, inner]"""

    a: Expr
    b: Load
    row_rank: int
    a_type: DType
    grouped: bool
    """Whether batches lie side by side in the result, as a convolution's groups do, and not one after another."""
    raw: Load | None = None
    """If `a` is a pointwise expression, the one operand of it that is copied; the rest is applied in shared memory."""
    overlapping: bool = False
    packed: Expr | None = None
    """What `b` holds, as [1, columns, blocks, block], if it is unpacked on its way into shared memory instead."""
    scattered: Expr | None = None
    """What `b` holds, if its batches are copied from where they lie instead."""
    tf32: bool = False
    b_is_normal: bool = False
    """Whether a product that splits floats need not look for tiny elements in `b`."""
    merged: int = 1
    """How many groups of a convolution each batch holds, with zeros between their weights."""
    halo: Halo | None = None
    computed: Expr | None = None
    """What `a` holds, as [*pixels, channels], if its windows are computed on the way into shared memory instead."""

    @property
    def flops(self) -> Dim:
        return 2 * self.rows * (self.b.size // self.merged)

    @property
    def rows(self) -> Dim:
        return dims.volume(self.a.shape[1 : 1 + self.row_rank])

    @property
    def tiles(self) -> Dim:
        """The stages that the inner axis takes."""
        return dims.ceil_div(self.b.shape[2] * self.a_type.itemsize, _STAGE_BYTES)

    def uses_warpgroups(self, target: Target) -> bool:
        """`wgmma` would truncate float32 to tf32, which shrinks every layer's result a little. We round."""
        return target.has_warpgroups and self.a_type != FLOAT32


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    split_k: int = 1
    """How many blocks of a cluster share the inner axis."""
    crowded: bool = False
    """Whether blocks wait for a multiprocessor, so that each should take less shared memory."""
    splits_floats: bool = False
    """Whether float32 operands go to the tensor cores in two parts, as split_product.cuh describes."""

    def split_bytes(self, stages: int = _LEAST_SPLIT_STAGES) -> int:
        """The shared memory that it takes if it `splits_floats`."""
        return (stages * (self.rows + self.columns) + 2 * self.columns) * _STAGE_BYTES


def kernel(
    operands: Operands,
    sums: Buffer,
    epilogue: Expr,
    out: Load,
    tiling: Tiling,
    target: Target,
    *,
    fast_math: bool,
    moments: Load | None = None,
) -> Kernel:
    """`epilogue` and `out` have the result's rows as their leading axes, and its columns as the last.

    `moments` is as for `Moments`, with the pieces in the order of the rows.
    """
    b = operands.b
    inner = b.shape[2]
    # The layers of a dense block differ only in depth, and so share a kernel.
    if operands.raw and isinstance(inner, int) and typical(operands.tiles) > _DEEP and b.strides == (0, inner, 1):
        chunk = CHUNK_BYTES // operands.a_type.itemsize
        depth = opaque(inner // chunk) * chunk
        operands = replace(operands, b=b.moved((*b.shape[:2], depth), (0, depth, 1), b.offset))
    result = _Writer(operands, tiling, target, fast_math).write(sums, epilogue, out, moments)
    arithmetic = "split float32" if tiling.splits_floats else arithmetic_of(operands.a_type, tf32=operands.tf32)
    return replace(result, split_k=tiling.split_k, flops=operands.flops, arithmetic=arithmetic)


def pieces(operands: Operands, tiling: Tiling, images: int) -> int | None:
    """How many pieces of moments each image gets. None if a tile may hold rows of two."""
    positions = fixed(operands.rows) // images
    if operands.b.shape[0] != 1 or (images > 1 and positions % tiling.rows):
        return None
    return ceil_div(positions, tiling.rows) * tiling.rows // _ROWS_OF_A_WARP


def launch_bounds(target: Target, threads: int, registers: int, shared_bytes: int, split_k: int) -> str:
    """Asks the compiler for as many resident blocks as `registers` for each thread and the shared memory allow."""
    resident = max(1, target.resident_blocks(threads, registers, shared_bytes))
    cluster = f" __cluster_dims__(1, {split_k}, 1)" if split_k > 1 else ""
    return f"__launch_bounds__({threads}, {resident}){cluster}"


def clamped(code: Emitter, start: str, offset: str, size: Dim, tile: int) -> tuple[str, str]:
    """A row or column that exists, and whether it is the one asked for."""
    wanted = code.define("idx", f"{start} + {offset}")
    if divides(tile, size):
        return wanted, ""
    count = code.integer(size)
    return code.define("idx", f"op::minimum<idx>({wanted}, {count} - 1)"), f"{wanted} < {count}"


def inner_point(code: Emitter, shape: Shape) -> tuple[list[Index], str]:
    """The chunk that a thread copies of the stage `tile`, and whether it exists. The lanes are its elements."""
    chunks = dims.volume(shape) // code.width
    chunk = code.define("idx", "tile * 8 + threadIdx.x % 8")
    point = code.split(chunk, (*shape[:-1], shape[-1] // code.width))
    point[-1] = combine(point[-1:], [code.width])._replace(lane=1)
    return point, "" if divides(8, chunks) else code.define("bool", f"{chunk} < {code.integer(chunks)}")


def write_prologue(code: Emitter, expr: Expr, raw: Load, offset: str, point: Indices, inside: str) -> None:
    """Replaces a chunk of `raw`, at this offset in `stage`, with that of `expr`."""
    name = code.name()
    place = f"reinterpret_cast<{storage_type(raw.buffer.dtype)}*>(stage + {offset})"
    code.line(f"{register_type(raw.dtype)} {name}[{code.width}]; load({name}, {place}, 0, true);")
    code.substitutes = {raw.buffer: f"{name}[{LANE}]"}
    value = code.variable(register_type(expr.dtype), code.value(expr, point, inside), per_lane=True)
    code.line(f"if ({inside or 'true'}) store({place}, 0, {value.removesuffix(f'[{LANE}]')});")
    code.substitutes = {}


@dataclass(frozen=True)
class Owned:
    """A thread's sums: in each of two rows, eight neighbours in each group of columns."""

    array: str
    rows: Sequence[tuple[str, str]]
    """As `clamped` gives them."""
    left: str
    width: int
    """These two are the tile's first column, and its columns."""
    groups: range
    group_of_filters: tuple[Index, Dim] | None = None
    """In a grouped convolution, the tile's group and how many columns each has."""


def write_results(
    code: Emitter, owned: Owned, sums: Buffer, epilogue: Expr, out: Load, *, stores: bool = True
) -> list[Written]:
    """They are returned group by group, with those of the two rows side by side."""
    code.width = OWNED_COLUMNS
    batch, columns = owned.group_of_filters or (Index(), out.shape[-1])
    rows = [(code.split(row, out.shape[:-1]), exists) for row, exists in owned.rows]
    results = []
    for group in owned.groups:
        piece = code.define("idx", f"{owned.left} / 8 + {4 * group} + threadIdx.x % 4")
        column = Index.of(piece, OWNED_COLUMNS)._replace(lane=1)
        inside = "" if divides(owned.width, columns) else code.within(column, columns)
        column = combine([batch, column], [columns, 1])
        for half, (row_point, exists) in enumerate(rows):
            element = f"{owned.array}[{16 * group + 2 * half} + {LANE} / 2 * 4 + {LANE} % 2]"
            code.substitutes = {sums: code.define(register_type(sums.dtype), element)}
            point = [*row_point, column]
            results.append((point, Written(piece, inside, code.value(epilogue, point, inside), exists)))
    for point, result in results if stores else ():  # stores come last, so that no load has to wait for one
        inside = _whole_piece(code, point[-1], out) if result.inside and not owned.group_of_filters else ""
        code.store(out, point, result.value, both(result.exists, inside or result.inside))
    return [result for _, result in results]


def _whole_piece(code: Emitter, column: Index, out: Load) -> str:
    """Where rows are padded to whole pieces, the condition for storing one at once. That may write to the padding."""
    padded = round_up(out.shape[-1], OWNED_COLUMNS)
    steps = [stride for size, stride in zip(out.shape[:-1], out.strides, strict=False) if size != 1]
    is_padded = out.buffer.owns_gaps and out.strides[-1] == 1 and all(dims.at_most(padded, step) for step in steps)
    return code.within(column, padded) if is_padded and steps else ""


class _Writer:
    def __init__(self, operands: Operands, tiling: Tiling, target: Target, fast_math: bool) -> None:
        self._operands = operands
        self._tiling = tiling
        self._target = target
        self._code = code = Emitter(fast_math=fast_math)
        self._batches, self._columns, self._inner = operands.b.shape
        self._chunk = CHUNK_BYTES // operands.a_type.itemsize
        self._threads = 2 * tiling.rows
        row_blocks = dims.ceil_div(operands.rows, tiling.rows)
        column_blocks = dims.ceil_div(self._columns, tiling.columns)
        self._blocks = self._batches * row_blocks * column_blocks
        # Neighbouring blocks share the larger operand, so that it is read from memory once.
        if typical(self._columns) > 8 * typical(operands.rows):
            self._batch, column_block, row_block = code.split(BLOCK, (self._batches, column_blocks, row_blocks))
        else:
            self._batch, row_block, column_block = code.split(BLOCK, (self._batches, row_blocks, column_blocks))
        self._row_block = row_block
        self._top = code.define("idx", code.text(combine([row_block], [tiling.rows])))
        self._left = code.define("idx", code.text(combine([column_block], [tiling.columns])))

    def write(self, sums: Buffer, epilogue: Expr, out: Load, moments: Load | None) -> Kernel:
        code = self._code
        operands = self._operands
        tiling = self._tiling
        stages, lag, shared_bytes = self._stages()
        sum_type = "i32" if dtypes.is_integer(operands.a_type) else "float"
        types = [storage_type(operands.a_type), storage_type(operands.b.buffer.dtype), sum_type]
        if operands.tf32 and operands.a_type == FLOAT32:
            types[:2] = ["tf32", "tf32"]
        if tiling.splits_floats:
            is_normal = str(operands.b_is_normal).lower()
            code.line(f"using P = SplitProduct<{tiling.rows}, {tiling.columns}, {stages}, {is_normal}>;")
        else:
            code.line(f"using P = Product<{', '.join(types)}, {tiling.rows}, {tiling.columns}, {stages}, {lag}>;")
        code.line(f"DYNAMIC_SHARED(shared); {sum_type} sums[P::SUMS];")
        code.width = self._chunk
        self._write_copies()
        steps = _STAGE_BYTES // warpgroups.STEP_BYTES
        if not isinstance(self._inner, Sym):
            steps = min(steps, ceil_div(self._inner * operands.a_type.itemsize, warpgroups.STEP_BYTES))
        weight = str(bool(operands.b.buffer.contents or operands.packed)).lower()
        code.line(f"P::run<{weight}, {steps}>(sums, shared, {self._span()}, copy_a, copy_b, prepare_a, Multiply());")
        if tiling.split_k > 1:
            code.line(f"if (!P::gather_parts<{tiling.split_k}>(sums, shared)) return;")
        results = self._write_epilogue(sums, epilogue, out)
        if moments:
            totals = Moments(code, moments, out)
            totals.add(results)
            warp = Index.of(code.define("idx", "threadIdx.x / 32"))
            totals.store(combine([self._row_block, warp], [tiling.rows // _ROWS_OF_A_WARP, 1]))
        return code.finish(
            "product",
            self._blocks,
            self._threads,
            header="split_product.cuh" if tiling.splits_floats else "product.cuh",
            preamble=self._warpgroup_mma(types),
            attributes=launch_bounds(self._target, self._threads, self._registers(), shared_bytes, tiling.split_k),
            shared_bytes=shared_bytes,
            is_reversible=True,
        )

    def _registers(self) -> int:
        if self._tiling.splits_floats:  # the sums twice over, and a stage of the first operand
            return 64 + self._tiling.columns
        registers = 32 + 3 * self._tiling.columns // 4
        if self._operands.computed:
            return min(registers + _WINDOW_REGISTERS, _MOST_REGISTERS)
        if isinstance(self._blocks, Sym) or self._operands.a_type == FLOAT32:  # sizes or operands lie in registers too
            return max(registers, min(registers + _EXTRA_REGISTERS, _REGISTERS_FOR_TWO_BLOCKS))
        return registers

    def _span(self) -> str:
        """This block's first stage of the inner axis, and how many it takes."""
        tiles = self._code.integer(self._operands.tiles)
        if self._tiling.split_k == 1:
            return f"0, {tiles}"
        first, last = (f"{tiles} * {part} / {self._tiling.split_k}" for part in ("blockIdx.y", "(blockIdx.y + 1)"))
        return f"{first}, {last} - {first}"

    def _stages(self) -> tuple[int, int, int]:
        """As deep a pipeline as leaves room for other blocks, or for the next kernel, on the multiprocessor.

        Returns the stages, whether the tensor cores lag behind the copies, and the shared memory.
        """
        tiling = self._tiling
        room = self._target.shared_bytes
        if tiling.splits_floats:
            depths = range(_MOST_SPLIT_STAGES, _LEAST_SPLIT_STAGES - 1, -1)
            has_company = self._target.resident_blocks(self._threads, self._registers(), 0) > 1
            limits = (room // 2 - RESERVED_SHARED_BYTES, room) if has_company else (room,)
            stages = next(depth for limit in limits for depth in depths if tiling.split_bytes(depth) <= limit)
            return stages, 0, tiling.split_bytes(stages)
        stage = (tiling.rows + tiling.columns) * _STAGE_BYTES
        tiles = dims.ceil_div(self._operands.tiles, tiling.split_k)
        stages = min(max((room // 2 - RESERVED_SHARED_BYTES) // stage, 3), 4 if tiling.crowded else 8, room // stage)
        if 3 * stage > room // 2:
            stages = min(4, room // stage)
        # The blocks of a cluster pass their sums through the same memory.
        least = 4 * tiling.rows * tiling.columns if tiling.split_k > 1 else 0
        if not isinstance(tiles, Sym) and tiles <= stages:
            return tiles + 2, 1, max(tiles * stage, least)  # nothing is reused
        lags = stages >= _LAGGING_STAGES and self._operands.uses_warpgroups(self._target)
        return stages, int(lags), max(stages * stage, least)

    def _write_copies(self) -> None:
        code = self._code
        operands = self._operands
        tiling = self._tiling
        row_shape = operands.a.shape[1 : 1 + operands.row_rank]
        inner_shape = operands.a.shape[1 + operands.row_rank :]
        places = [
            clamped(code, self._top, f"P::copied_row({turn})", operands.rows, tiling.rows)
            for turn in range(tiling.rows * 8 // self._threads)
        ]
        rows = [code.split(row, row_shape) for row, _ in places]
        columns = [
            clamped(code, self._left, f"P::copied_column({turn})", self._columns, tiling.columns)
            for turn in range(tiling.columns * 8 // self._threads)
        ]
        with code.block("const auto copy_a = [&](int tile, u8* stage) {", "};"):
            if operands.computed:
                self._write_windows(operands.computed)
            else:
                inner, inside = inner_point(code, inner_shape)
                for turn, row in enumerate(rows):
                    point = [self._batch, *row, *inner]
                    source, guard = code.address(operands.raw or operands.a, point, both(inside, places[turn][1]))
                    self._copy(turn, source, guard, cached=operands.overlapping)
        with code.block("const auto copy_b = [&](int tile, u8* stage) {", "};"):
            if operands.packed:
                self._write_unpacking(operands.packed, columns)
            else:
                inner, inside = inner_point(code, (self._inner,))
                small = typical(operands.b.size) * operands.a_type.itemsize <= _CACHED_BYTES
                for turn, (column, exists) in enumerate(columns):
                    point = [self._batch, Index.of(column), *inner]
                    source, guard = code.address(operands.scattered or operands.b, point, both(inside, exists))
                    self._copy(turn, source, guard, cached=small)
        with code.block("const auto prepare_a = [&](int tile, u8* stage) {", "};"):
            if operands.raw:
                inner, inside = inner_point(code, inner_shape)
                for turn, row in enumerate(rows):
                    point = [self._batch, *row, *inner]
                    write_prologue(code, operands.a, operands.raw, f"P::copied_offset({turn})", point, inside)

    def _copy(self, turn: int, source: str, guard: str, *, cached: bool) -> None:
        function = "copy_async_cached" if cached else "copy_async"
        self._code.line(f"{function}(shared_address(stage) + P::copied_offset({turn}), {source}, {guard});")

    def _write_windows(self, computed: Expr) -> None:
        """A thread takes one chunk of up to four neighbouring pixels, whose windows share most of their loads."""
        code = self._code
        *pixels, channels = computed.shape
        chunks = fixed(channels) // self._chunk
        across = next(count for count in (2, 4, 8) if chunks <= count or count == 8)
        each = across // 2
        together = math.gcd(each, fixed(pixels[-1]))
        column = code.define("idx", f"threadIdx.x % {across}")
        chunk, inside = clamped(code, "tile * 8", column, chunks, across)
        channel = Index.of(chunk, self._chunk)._replace(lane=1)
        runs = (*pixels[:-1], pixels[-1] // together)
        for start in range(0, each, together):
            row = code.define("idx", f"threadIdx.x / {across} * {each} + {start}")
            top = f"{self._top} / {together}"
            run, _ = clamped(code, top, f"{row} / {together}", dims.volume(runs), self._tiling.rows // together)
            *outer, last = code.split(run, runs)
            points = [[*outer, combine([last], [together], step), channel] for step in range(together)]
            for step, value in enumerate(values_together(code, computed, points)):
                self._store_chunk(f"swizzled({row} + {step}, {column})", value, inside)

    def _store_chunk(self, offset: str, value: str, inside: str) -> None:
        code = self._code
        chunk = code.variable("float", f"{inside or 'true'} ? {value} : 0.f", per_lane=True).removesuffix(f"[{LANE}]")
        code.line(f"store(reinterpret_cast<{storage_type(self._operands.a_type)}*>(stage + {offset}), 0, {chunk});")

    def _write_unpacking(self, packed: Expr, columns: list[tuple[str, str]]) -> None:
        code = self._code
        inner, inside = inner_point(code, packed.shape[2:])
        values = [code.value(packed, [self._batch, Index.of(column), *inner], inside) for column, _ in columns]
        for turn, value in enumerate(values):
            self._store_chunk(f"P::copied_offset({turn})", value, inside)

    def _write_epilogue(self, sums: Buffer, epilogue: Expr, out: Load) -> list[Written]:
        code = self._code
        operands = self._operands
        tiling = self._tiling
        rows = []
        for half in range(2):
            row, exists = clamped(code, self._top, f"P::owned_row({half})", operands.rows, tiling.rows)
            if not operands.grouped and self._batches != 1:
                row = code.define("idx", code.text(combine([self._batch, Index.of(row)], [operands.rows, 1])))
            rows.append((row, exists))
        groups = range(tiling.columns // COLUMN_GROUP)
        filters = (self._batch, self._columns) if operands.grouped else None
        owned = Owned("sums", rows, self._left, tiling.columns, groups, filters)
        return write_results(code, owned, sums, epilogue, out)

    def _warpgroup_mma(self, types: list[str]) -> str:
        if self._tiling.splits_floats and self._target.has_warpgroups:
            return warpgroups.from_registers(self._tiling.columns) + "\nusing Multiply = SplitMultiply;"
        if not self._operands.uses_warpgroups(self._target):
            return "struct Multiply {};"
        return warpgroups.from_shared_memory(self._tiling.columns, types, self._operands.a_type.itemsize)
