"""Our own kernel for products and convolutions. It fuses any pointwise expression before and after the sums."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.runtime.cuda.codegen.emitter import Emitter, Point, both
from onnx_opt.runtime.cuda.codegen.scalars import register_type, storage_type
from onnx_opt.runtime.cuda.codegen.source import LANE, Index, combine
from onnx_opt.runtime.cuda.launches import Kernel, Target
from onnx_opt.runtime.cuda.trace.expressions import Buffer, Expr, Load
from onnx_opt.runtime.cuda.trace.sizes import Varying, ceil_div, divides, round_up, typical

CHUNK_BYTES, _STAGE_BYTES, _STEP_BYTES = 16, 128, 32
_OWNED_COLUMNS, _COLUMN_GROUP = 8, 32
_PTX_TYPES = {"i8": "s8"}
_LAGGING_STAGES = 4
_CANDIDATES, _DEEP, _REGISTERS = 4, 3, 65536
# Weights up to this size are read through L1. All blocks reading the same few lines would queue at L2.
_CACHED_BYTES = 32 * 1024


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

    @property
    def rows(self) -> int:
        return math.prod(self.a.shape[1 : 1 + self.row_rank])

    @property
    def tiles(self) -> int:
        return ceil_div(self.b.shape[2] * self.a_type.itemsize, _STAGE_BYTES)


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    parts: int = 1
    """How many blocks of a cluster share the inner axis."""
    crowded: bool = False
    """Whether blocks wait for a multiprocessor, so that each should take less shared memory."""


def tilings(operands: Operands, target: Target) -> list[Tiling]:
    """One that is the same for every feed, and then the few that a model of memory traffic ranks best for this one."""
    sizes = (operands.b.shape[0], operands.rows, operands.b.shape[1], operands.tiles)
    for_any, for_this = (_best_tilings(*map(size, sizes), target) for size in (typical, int))
    return list(dict.fromkeys([for_any[0], *for_this]))


@functools.lru_cache(1024)
def _best_tilings(batches: int, rows: int, columns: int, tiles: int, target: Target) -> list[Tiling]:
    def blocks(tiling: Tiling) -> int:
        return batches * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns) * tiling.parts

    def cost(tiling: Tiling) -> float:
        loading = ceil_div(tiles, tiling.parts) * (tiling.rows + tiling.columns + 32)
        storing = tiling.rows * tiling.columns / 32 * (1 + (tiling.parts > 1)) + 300 * (tiling.parts > 1)
        return ceil_div(blocks(tiling), target.multiprocessors) * (loading + storing)

    hopper, whole = target.capability == 90, round_up(columns, _COLUMN_GROUP)
    widths = [w for w in (32, 64, 96, 128, 160, 192, 256) if w <= whole and (w & (w - 1) == 0 or whole % w == 0)]
    options = [
        Tiling(height, width, parts)
        for height, width, parts in itertools.product((64, 128), widths, (1, 2, 4, 8) if hopper else (1,))
        if (width <= 128 or (hopper and tiles > 2)) and (parts == 1 or (tiles >= 3 * parts and width <= 64))
    ]
    best = sorted(options, key=cost)[:_CANDIDATES]
    return [replace(tiling, crowded=blocks(tiling) > 2 * target.multiprocessors) for tiling in best]


def kernel(
    operands: Operands, sums: Buffer, epilogue: Expr, out: Load, tiling: Tiling, target: Target, *, quick: bool
) -> Kernel:
    """`epilogue` and `out` have the result's rows as their leading axes, and its columns as the last."""
    # The layers of a dense block differ only in depth, and so share a kernel.
    if operands.raw and operands.tiles > _DEEP and operands.b.strides == (0, operands.b.shape[2], 1):
        b, depth = operands.b, Varying(operands.b.shape[2], CHUNK_BYTES // operands.a_type.itemsize)
        operands = replace(operands, b=b.moved((*b.shape[:2], depth), (0, depth, 1), b.offset))
    return _Writer(operands, tiling, target, quick).write(sums, epilogue, out)


def launch_bounds(target: Target, threads: int, registers: int, shared_bytes: int, parts: int) -> str:
    """Asks the compiler for as many resident blocks as `registers` for each thread and the shared memory allow."""
    resident = max(1, min(_REGISTERS // (threads * registers), target.shared_bytes // (shared_bytes + 1024)))
    return f"__launch_bounds__({threads}, {resident})" + (f" __cluster_dims__(1, {parts}, 1)" if parts > 1 else "")


class _Writer:
    def __init__(self, operands: Operands, tiling: Tiling, target: Target, quick: bool) -> None:
        self._operands, self._tiling, self._target, self._code = operands, tiling, target, Emitter(quick=quick)
        self._batches, self._columns, self._inner = operands.b.shape
        self._chunk = CHUNK_BYTES // operands.a_type.itemsize
        self._threads = 2 * tiling.rows
        self._batch = Index.of("idx(blockIdx.z)") if self._batches != 1 else Index()

    def write(self, sums: Buffer, epilogue: Expr, out: Load) -> Kernel:
        code, operands, tiling = self._code, self._operands, self._tiling
        counts = [ceil_div(operands.rows, tiling.rows), ceil_div(self._columns, tiling.columns)]
        # Neighbouring blocks share the larger operand, so that it is read from memory once.
        flip = -1 if typical(self._columns) > 8 * typical(operands.rows) else 1
        row_block, column_block = code.split(code.define("idx", "blockIdx.x"), counts[::flip])[::flip]
        self._top = code.define("idx", code.text(combine([row_block], [tiling.rows])))
        self._left = code.define("idx", code.text(combine([column_block], [tiling.columns])))
        stages, lag, shared_bytes = self._stages()
        sum_type = "i32" if dtypes.is_integer(operands.a_type) else "float"
        types = [storage_type(operands.a_type), storage_type(operands.b.buffer.dtype), sum_type]
        code.line(f"using P = Product<{', '.join(types)}, {tiling.rows}, {tiling.columns}, {stages}, {lag}>;")
        code.line(f"DYNAMIC_SHARED(shared); {sum_type} sums[P::SUMS];")
        code.width = self._chunk
        self._write_copies()
        tiles = code.integer(operands.tiles)
        first, last = (f"{tiles} * {part} / {tiling.parts}" for part in ("blockIdx.y", "(blockIdx.y + 1)"))
        span = f"{first}, {last} - {first}" if tiling.parts > 1 else f"0, {tiles}"
        steps = min(ceil_div(typical(self._inner) * operands.a_type.itemsize, _STEP_BYTES), 4)
        steps = 4 if isinstance(self._inner, Varying) else steps
        weight = str(bool(operands.b.buffer.contents or operands.packed)).lower()
        code.line(f"P::run<{weight}, {steps}>(sums, shared, {span}, copy_a, copy_b, prepare_a, Multiply());")
        if tiling.parts > 1:
            code.line(f"if (!P::gather_parts<{tiling.parts}>(sums, shared)) return;")
        self._write_epilogue(sums, epilogue, out)
        registers = 32 + 3 * tiling.columns // 4
        result = code.finish(
            "product",
            (math.prod(counts), tiling.parts, self._batches),
            self._threads,
            header="product.cuh",
            preamble=self._warpgroup_mma(types),
            attributes=launch_bounds(self._target, self._threads, registers, shared_bytes, tiling.parts),
            shared_bytes=shared_bytes,
        )
        result.flops = int(2 * self._batches * operands.rows * self._columns * self._inner)
        return result

    def _stages(self) -> tuple[int, int, int]:
        """As deep a pipeline as leaves room for other blocks, or for the next kernel, on the multiprocessor."""
        tiling, room = self._tiling, self._target.shared_bytes
        stage, tiles = (tiling.rows + tiling.columns) * _STAGE_BYTES, ceil_div(self._operands.tiles, tiling.parts)
        stages = min(max((room // 2 - 1024) // stage, 3), 4 if tiling.crowded else 8, room // stage)
        if 3 * stage > room // 2:
            stages = min(4, room // stage)
        if not isinstance(tiles, Varying) and tiles <= stages:
            return tiles + 2, 1, tiles * stage  # nothing is reused
        return stages, int(stages >= _LAGGING_STAGES and self._target.capability == 90), stages * stage

    def _clamped(self, start: str, offset: str, size: int, tile: int) -> tuple[str, str]:
        """A row or column that exists, and whether it is the one asked for."""
        code, wanted = self._code, self._code.define("idx", f"{start} + {offset}")
        if divides(tile, size):
            return wanted, ""
        return code.define(
            "idx", f"op::minimum<idx>({wanted}, {code.integer(size)} - 1)"
        ), f"{wanted} < {code.integer(size)}"

    def _write_copies(self) -> None:
        code, operands, tiling = self._code, self._operands, self._tiling
        row_shape, inner_shape = operands.a.shape[1 : 1 + operands.row_rank], operands.a.shape[1 + operands.row_rank :]
        places = [
            self._clamped(self._top, f"P::copied_row({turn})", operands.rows, tiling.rows)
            for turn in range(tiling.rows * 8 // self._threads)
        ]
        rows = [code.split(row, row_shape) for row, _ in places]
        columns = [
            self._clamped(self._left, f"P::copied_column({turn})", self._columns, tiling.columns)
            for turn in range(tiling.columns * 8 // self._threads)
        ]
        with code.block("const auto copy_a = [&](int tile, u8* stage) {", "};"):
            inner, inside = self._inner_point(inner_shape)
            for turn, row in enumerate(rows):
                source, guard = code.address(
                    operands.raw or operands.a, [self._batch, *row, *inner], both(inside, places[turn][1])
                )
                self._copy(turn, source, guard, cached=operands.overlapping)
        with code.block("const auto copy_b = [&](int tile, u8* stage) {", "};"):
            if operands.packed:
                self._write_unpacking(operands.packed, columns)
            else:
                inner, inside = self._inner_point((self._inner,))
                small = typical(operands.b.size) * operands.a_type.itemsize <= _CACHED_BYTES
                for turn, (column, exists) in enumerate(columns):
                    point = [self._batch, Index.of(column), *inner]
                    self._copy(turn, *code.address(operands.b, point, both(inside, exists)), cached=small)
        with code.block("const auto prepare_a = [&](int tile, u8* stage) {", "};"):
            if operands.raw:
                inner, inside = self._inner_point(inner_shape)
                for turn, row in enumerate(rows):
                    self._write_prologue(operands.raw, turn, [self._batch, *row, *inner], inside)

    def _copy(self, turn: int, source: str, guard: str, *, cached: bool) -> None:
        self._code.line(
            f"copy_async{'_cached' * cached}(shared_address(stage) + P::copied_offset({turn}), {source}, {guard});"
        )

    def _inner_point(self, shape: tuple[int, ...]) -> tuple[list[Index], str]:
        code, chunks = self._code, self._inner // self._chunk
        chunk = code.define("idx", "tile * 8 + threadIdx.x % 8")
        point = code.split(chunk, (*shape[:-1], shape[-1] // self._chunk))
        point[-1] = combine(point[-1:], [self._chunk])._replace(lane=1)
        return point, "" if divides(8, chunks) else code.define("bool", f"{chunk} < {code.integer(chunks)}")

    def _write_unpacking(self, packed: Expr, columns: list[tuple[str, str]]) -> None:
        code, (inner, inside) = self._code, self._inner_point(packed.shape[2:])
        values = [code.value(packed, [self._batch, Index.of(column), *inner], inside) for column, _ in columns]
        for turn, value in enumerate(values):
            row = code.variable("float", f"{inside or 'true'} ? {value} : 0.f", per_lane=True).removesuffix(f"[{LANE}]")
            place = f"reinterpret_cast<{storage_type(self._operands.a_type)}*>(stage + P::copied_offset({turn}))"
            code.line(f"store({place}, 0, {row});")

    def _write_prologue(self, raw: Load, turn: int, point: Point, inside: str) -> None:
        code, name, ctype = self._code, self._code.name(), register_type(self._operands.a.dtype)
        place = f"reinterpret_cast<{storage_type(raw.buffer.dtype)}*>(stage + P::copied_offset({turn}))"
        code.line(f"{register_type(raw.dtype)} {name}[{self._chunk}]; load({name}, {place}, 0, true);")
        code.substitutes = {raw.buffer: f"{name}[{LANE}]"}
        value = code.variable(ctype, code.value(self._operands.a, point, inside), per_lane=True)
        code.line(f"if ({inside or 'true'}) store({place}, 0, {value.removesuffix(f'[{LANE}]')});")
        code.substitutes = {}

    def _write_epilogue(self, sums: Buffer, epilogue: Expr, out: Load) -> None:
        code, operands, tiling = self._code, self._operands, self._tiling
        code.width, rows, results = _OWNED_COLUMNS, [], []
        for half in range(2):
            row, exists = self._clamped(self._top, f"P::owned_row({half})", operands.rows, tiling.rows)
            if not operands.grouped and self._batches != 1:
                row = code.define("idx", code.text(combine([self._batch, Index.of(row)], [operands.rows, 1])))
            rows.append((code.split(row, out.shape[:-1]), exists))
        for group in range(tiling.columns // _COLUMN_GROUP):
            piece = code.define("idx", f"{self._left} / 8 + {4 * group} + threadIdx.x % 4")
            column = Index.of(piece, _OWNED_COLUMNS)._replace(lane=1)
            inside = "" if divides(tiling.columns, self._columns) else code.within(column, self._columns)
            column = combine([self._batch, column], [self._columns * operands.grouped, 1])
            for half, (row_point, exists) in enumerate(rows):
                element = f"sums[{16 * group + 2 * half} + {LANE} / 2 * 4 + {LANE} % 2]"
                code.substitutes = {sums: code.define(register_type(sums.dtype), element)}
                point = [*row_point, column]
                results.append((point, code.value(epilogue, point, inside), both(exists, inside)))
        for point, value, guard in results:  # stores come last, so that no load has to wait for one
            code.store(out, point, value, guard)

    def _warpgroup_mma(self, types: list[str]) -> str:
        if self._target.capability != 90:
            return "struct Multiply {};"
        count, size = self._tiling.columns // 2, self._operands.a_type.itemsize
        a, b = (_PTX_TYPES.get(name, name) for name in types[:2])
        total, kind = ("s32", "r") if types[2] == "i32" else ("f32", "f")
        options = "" if total == "s32" else ", 1, 1" + ", 0, 0" * (size == 2)
        instruction = f"wgmma.mma_async.sync.aligned.m64n{self._tiling.columns}k{_STEP_BYTES // size}.{total}.{a}.{b}"
        registers = ", ".join(f"%{number}" for number in range(count))
        outputs = ", ".join(f'"+{kind}"(d[{number}])' for number in range(count))
        return (
            f"struct Multiply {{ DEVICE void operator()({types[2]}* d, u64 a, u64 b) const {{\n"
            f'  asm volatile("{instruction} {{{registers}}}, %{count}, %{count + 1}, 1{options};"\n'
            f'    : {outputs} : "l"(a), "l"(b));\n}} }};'
        )
