"""The kernel for large products and convolutions on Hopper, which pipeline.cuh describes."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Shape, Sym
from onnx_opt.runtime.cuda.codegen import normalizing, products, warpgroups
from onnx_opt.runtime.cuda.codegen.emitter import Emitter, both
from onnx_opt.runtime.cuda.codegen.moments import Moments, Written
from onnx_opt.runtime.cuda.codegen.normalizing import Normalization, OwnedRow
from onnx_opt.runtime.cuda.codegen.products import CHUNK_BYTES, COLUMN_GROUP, Halo, Operands
from onnx_opt.runtime.cuda.codegen.scalars import storage_type
from onnx_opt.runtime.cuda.codegen.source import Index, can_box, combine
from onnx_opt.runtime.cuda.ir.expressions import NIBBLES, Buffer, Expr, Gather, Load, Scalar, views_in
from onnx_opt.runtime.cuda.ir.launches import Kernel, arithmetic_of
from onnx_opt.runtime.cuda.ir.movement import coordinates, identity
from onnx_opt.runtime.cuda.ir.sizes import ceil_div, dense_strides, divides, fixed, round_up, typical
from onnx_opt.runtime.cuda.ir.target import REGISTERS, Target

PATCH_SIDE = 8
PATCH_ROWS = PATCH_SIDE * PATCH_SIDE
LONGEST_BOX_SIDE = 256
_GROUP_THREADS = 128
_GROUP_WARPS = 4
_CLUSTERS = {1: 132, 2: 66, 3: 39, 4: 30, 5: 22, 6: 17, 7: 15, 8: 15}
"""How many of each size an H100 holds at once. A cluster lies within one group of multiprocessors."""
_MOST_STAGES = 8
_BARRIER_BYTES = 256
_STAGE_ALIGNMENT = 1024
_LINE_BYTES = 128
_LEAST_KEPT_STAGES = 3
_EARLY_STAGES = 2
"""More would delay the first operand, if the kernel before has finished already."""


@dataclass(frozen=True)
class Pipelining:
    bands: int
    """How many patches, of 64 rows, each consumer has."""
    columns: int
    team: int = 1
    """How many consumers share a tile."""
    teams: int = 2
    """How many take turns. There are two consumers, or four."""
    cluster: int = 1
    patches: tuple[int, int, int] | None = None
    """If a stage holds pixels with their halo: how the tile's patches lie over planes, down and across."""
    keeps_columns: bool = False
    """Whether the grid is cut to a multiple of the column tiles, so that each block stays with one of them."""
    abreast: int = 0
    """If the epilogue needs whole rows: how many blocks, as a cluster, share each."""

    @property
    def rows(self) -> int:
        return PATCH_ROWS * self.bands * self.team

    @property
    def sums(self) -> int:
        """Of each consumer's thread."""
        return self.bands * self.columns // 2

    @property
    def spare_registers(self) -> int:
        """What those leave it, at most."""
        return (112 if self.team * self.teams == 4 else 232) - self.sums

    @property
    def blocks(self) -> int:
        """Of a cluster."""
        return self.abreast or self.cluster

    @property
    def other_bytes(self) -> int:
        """The shared memory beside the stages."""
        return _BARRIER_BYTES + normalizing.shared_bytes(self.abreast, 2 * self.bands, self.consumer_warps)

    @property
    def consumer_warps(self) -> int:
        return self.team * self.teams * _GROUP_WARPS

    @property
    def sides(self) -> tuple[int, ...]:
        """The tile's results along its last row axes."""
        if not self.patches:
            return (self.rows * self.cluster,)
        planes, down, across = self.patches
        return planes, PATCH_SIDE * down, PATCH_SIDE * across


@dataclass(frozen=True)
class Ring:
    """The stages that a pipelining gives these operands."""

    box: tuple[int, ...]
    """The pixels, or the rows, of the first operand in a stage."""
    row_bytes: int
    """What it holds of the inner axis, for each tap."""
    taps: int
    b_bytes: int
    depth: int
    """How many stages a tile takes."""
    grid: Shape
    """The tiles along each row axis."""
    has_one_b: bool
    """Whether all of a block's tiles have the same columns."""
    other_bytes: int

    @staticmethod
    def of(operands: Operands, plan: Pipelining) -> Ring:
        box: tuple[int, ...] = (plan.rows,)
        taps = 1
        row_bytes = 128
        depth = fixed(operands.tiles)
        shape: Shape = (operands.rows,)
        if plan.patches and (halo := operands.halo):
            reaches = ((cells - 1) * gap for cells, gap in zip(halo.kernel[-2:], halo.dilations[-2:], strict=True))
            box = tuple(side + reach for side, reach in zip(plan.sides, (0, *reaches), strict=True))
            taps = math.prod(halo.kernel[-2:])
            row_bytes = 64 if _pixel_bytes(halo) > warpgroups.STEP_BYTES else warpgroups.STEP_BYTES
            depth = math.prod(halo.kernel[:-2]) * ceil_div(_pixel_bytes(halo), row_bytes)
            shape = operands.a.shape[1 : 1 + operands.row_rank]
        grid = (*shape[: -len(box)], *map(dims.ceil_div, shape[-len(box) :], plan.sides))
        has_one_b = plan.keeps_columns or (column_tiles(operands, plan) == 1 and plan.cluster == 1)
        return Ring(box, row_bytes, taps, taps * plan.columns * row_bytes, depth, grid, has_one_b, plan.other_bytes)

    @property
    def a_bytes(self) -> int:
        return math.prod(self.box) * self.row_bytes

    @property
    def a_room(self) -> int:
        return fixed(round_up(self.a_bytes, _STAGE_ALIGNMENT))

    def stages(self, target: Target) -> int:
        most = min(_MOST_STAGES, (target.shared_bytes - self.other_bytes) // (self.a_room + self.b_bytes))
        whole_tiles = most - most % self.depth
        return whole_tiles if self.has_one_b and whole_tiles >= _LEAST_KEPT_STAGES else most

    def keeps_b(self, target: Target) -> bool:
        """Whether a stage gets the same second operand in each lap, which is then copied once."""
        return self.has_one_b and self.stages(target) % self.depth == 0


def applies(operands: Operands, target: Target) -> bool:
    """The copy engine reads the second operand in whole groups of columns, so its buffer must have room for them."""
    b = operands.b
    if not operands.uses_warpgroups(target) or operands.raw or operands.packed or b.shape[0] != 1 or b.shape[1] == 1:
        return False
    if not can_box(b) or isinstance(b.buffer.size, Sym):
        return False
    last = fixed(round_up(b.shape[1], COLUMN_GROUP)) - 1
    return fixed(b.offset + last * b.strides[1] + b.shape[2]) <= b.buffer.size


def is_boxed(operands: Operands, plan: Pipelining) -> bool:
    """Whether the copy engine brings the first operand too."""
    view = operands.halo.image if plan.patches and operands.halo else operands.a
    is_matrix = operands.row_rank == 1 and len(view.shape) == 3
    return isinstance(view, Load) and can_box(view) and (is_matrix or bool(plan.patches))


def resident_blocks(operands: Operands, plan: Pipelining, target: Target) -> int:
    """Or clusters."""
    most = max(target.multiprocessors * _CLUSTERS[plan.blocks] // _CLUSTERS[1], 1)
    return most - most % column_tiles(operands, plan) if plan.keeps_columns else most


def pieces(operands: Operands, plan: Pipelining, images: int) -> int | None:
    """As `products.pieces`."""
    positions = fixed(operands.rows) // images
    if plan.patches:
        is_within_one = operands.a.shape[1] == images and (operands.row_rank > len(plan.sides) or plan.patches[0] == 1)
    else:
        is_within_one = positions % plan.sides[0] == 0
    if images > 1 and not is_within_one:
        return None
    return fixed(dims.volume(Ring.of(operands, plan).grid)) // images * plan.cluster * plan.team * _GROUP_WARPS


def kernel(
    operands: Operands,
    sums: Buffer,
    epilogue: Expr,
    out: Load,
    plan: Pipelining,
    target: Target,
    *,
    fast_math: bool,
    moments: Load | None = None,
    normalization: Normalization | None = None,
) -> Kernel:
    """As `products.kernel`. A `normalization` of `out` needs a plan whose blocks lie abreast."""
    result = _Writer(operands, plan, fast_math, normalization).write(sums, epilogue, out, moments, target)
    arithmetic = arithmetic_of(operands.a_type, tf32=False)
    return replace(result, split_k=plan.blocks, flops=operands.flops, arithmetic=arithmetic)


def column_tiles(operands: Operands, plan: Pipelining) -> int:
    """Those of blocks that lie abreast count as one."""
    return 1 if plan.abreast else ceil_div(fixed(operands.b.shape[1]), plan.columns)


def _pixel_bytes(halo: Halo) -> int:
    return fixed(halo.image.shape[-1]) * halo.image.buffer.dtype.itemsize


class _Writer:
    def __init__(
        self, operands: Operands, plan: Pipelining, fast_math: bool, normalization: Normalization | None
    ) -> None:
        self._normalization = normalization
        self._operands = operands
        self._plan = plan
        self._ring = Ring.of(operands, plan)
        self._halo = operands.halo if plan.patches else None
        self._code = Emitter(fast_math=fast_math)
        self._itemsize = operands.a_type.itemsize
        self._row_shape = operands.a.shape[1 : 1 + operands.row_rank]
        self._column_tiles = column_tiles(operands, plan)
        self._tiles = dims.volume(self._ring.grid) * self._column_tiles

    def write(self, sums: Buffer, epilogue: Expr, out: Load, moments: Load | None, target: Target) -> Kernel:
        code = self._code
        operands = self._operands
        plan = self._plan
        ring = self._ring
        sum_type = "i32" if dtypes.is_integer(operands.a_type) else "float"
        stages = ring.stages(target)
        boxed = ring.a_bytes if is_boxed(operands, plan) else 0
        keeps_b = str(ring.keeps_b(target)).lower()
        early = min(_EARLY_STAGES, ring.depth, stages) if operands.b.buffer.contents and boxed else 0
        options = (plan.bands, plan.columns, plan.team, plan.teams, plan.cluster, stages, ring.a_room, boxed)
        code.line(f"using Layout = Patches<{', '.join(map(str, self._layout()))}>;")
        code.line(f"using P = Pipeline<{sum_type}, Layout, {', '.join(map(str, options))}, {keeps_b}, {early}>;")
        code.line("P pipeline; DYNAMIC_SHARED(shared);")
        ring_bytes = stages * (ring.a_room + ring.b_bytes)
        if plan.abreast:
            totals = f"RowTotals<{plan.abreast}, {2 * plan.bands}, {plan.consumer_warps}>"
            code.line(f"{totals} totals{{shared + {ring_bytes + _BARRIER_BYTES}}}; totals.prepare();")
        with code.block("const auto produce = [&](idx tile) {", "};"):
            self._write_copies()
        with code.block("const auto prefetch = [&](idx tile) {", "};"):
            self._write_prefetch(epilogue, out)
        with code.block(f"const auto finish = [&](idx tile, {sum_type} (&sums)[{plan.bands}][P::SUMS]) {{", "};"):
            self._write_epilogue(sums, epilogue, out, moments)
        tiles = self._tiles
        inner = self._halo.image.shape[-1] if self._halo else operands.b.shape[2]
        steps = ceil_div(min(self._ring.row_bytes, fixed(inner) * self._itemsize), warpgroups.STEP_BYTES)
        arguments = f"shared, {code.integer(tiles)}, {ring.depth}, produce, Multiply(), prefetch, finish"
        code.prefetch_tensor_maps()
        code.line(f"pipeline.run<{steps}, {str(plan.abreast > 1).lower()}>({arguments});")
        resident = resident_blocks(operands, plan, target)
        threads = (1 + plan.team * plan.teams) * _GROUP_THREADS
        shared_bytes = ring_bytes + ring.other_bytes
        types = [storage_type(operands.a_type), storage_type(operands.b.buffer.dtype), sum_type]
        return code.finish(
            "pipeline",
            resident if isinstance(tiles, Sym) else min(tiles, resident),
            threads,
            header="pipeline.cuh",
            preamble=warpgroups.from_shared_memory(plan.columns, types, self._itemsize),
            attributes=products.launch_bounds(target, threads, REGISTERS // threads, shared_bytes, plan.blocks),
            shared_bytes=shared_bytes,
        )

    def _layout(self) -> tuple[int, ...]:
        plan = self._plan
        if not self._halo or not plan.patches:
            return self._ring.row_bytes, PATCH_SIDE, PATCH_SIDE, 1, 1, 1, 1, 1, 1
        pairs = (self._ring.box, plan.patches, self._halo.kernel, self._halo.dilations)
        return self._ring.row_bytes, *(size for each in pairs for size in (each[-1], each[-2]))

    def _place(self) -> tuple[list[Index], Index]:
        """The tile's number along each row axis, and along the columns."""
        code = self._code
        plan = self._plan
        grid = self._ring.grid
        tile = code.define("idx", code.in_either_direction("tile", code.integer(self._tiles)))
        # Neighbouring blocks share the larger operand, so that it is read from memory once.
        if typical(self._operands.b.shape[1]) > 8 * typical(self._operands.rows) and not plan.keeps_columns:
            column, *place = code.split(tile, (self._column_tiles, *grid))
        else:
            *place, column = code.split(tile, (*grid, self._column_tiles))
        return place, column

    def _corner(self) -> tuple[list[Index], str]:
        """The tile's first result along each row axis, and its first column."""
        code = self._code
        plan = self._plan
        place, column = self._place()
        sides = (*[1] * (len(place) - len(plan.sides)), *plan.sides)
        corner = [combine([index], [side]) for index, side in zip(place, sides, strict=True)]
        if plan.cluster > 1:
            corner[0] = combine([corner[0], Index.of(code.define("idx", "blockIdx.y"))], [1, plan.rows])
        if plan.abreast > 1:
            column = Index.of(code.define("idx", "blockIdx.y"))
        return corner, code.define("idx", code.text(combine([column], [plan.columns])))

    def _write_copies(self) -> None:
        code = self._code
        corner, left = self._corner()
        code.width = CHUNK_BYTES // self._itemsize
        if self._halo:
            self._write_halo_copies(self._halo, corner, left)
        else:
            self._write_row_copies(code.define("idx", code.text(corner[0])), left)
        code.line(f"pipeline.fill({self._ring.depth}, copy_a, copy_b);")

    def _write_row_copies(self, top: str, left: str) -> None:
        code = self._code
        plan = self._plan
        a = self._operands.a
        with code.block(_copying("b"), "};"):
            self._copy_weights("target", f"tile * {self._ring.row_bytes}", left)
        if isinstance(a, Load) and is_boxed(self._operands, plan):
            with code.block(_copying("a"), "};"):
                self._copy_box(a, (plan.rows,), ["0", top, f"tile * {self._ring.row_bytes}"])
            return
        each = _GROUP_THREADS * CHUNK_BYTES // self._ring.row_bytes
        pixels = [f"threadIdx.x / 8 + {start}" for start in range(0, plan.rows, each)]
        places = [products.clamped(code, top, pixel, self._operands.rows, plan.sides[0]) for pixel in pixels]
        rows = [code.split(row, self._row_shape) for row, _ in places]
        with code.block(_copying("a"), "};"):
            inner, inside = products.inner_point(code, a.shape[1 + len(self._row_shape) :])
            for pixel, row, (_, exists) in zip(pixels, rows, places, strict=True):
                source, guard = code.address(a, [Index(), *row, *inner], both(inside, exists))
                code.line(f"copy_async(target + Layout::offset({pixel}, threadIdx.x % 8), {source}, {guard});")

    def _write_halo_copies(self, halo: Halo, corner: list[Index], left: str) -> None:
        """A stage holds a slice of the channels. Taps along the axes before the last two are stages of their own."""
        code = self._code
        ring = self._ring
        tap_bytes = _pixel_bytes(halo)
        steps = self._steps(halo)
        with code.block(_copying("b"), "};"):
            outer, part = code.split("tile", (math.prod(steps[:-1]), steps[-1]))
            start = code.text(combine([outer, part], [ring.taps * tap_bytes, self._ring.row_bytes]))
            with code.block(f"LANES({ring.taps}) {{"):
                self._copy_weights("target + lane * P::TAP_BYTES", f"{start} + lane * {tap_bytes}", left)
        with code.block(_copying("a"), "};"):
            first, part = self._box_of_stage(halo, corner)
            if is_boxed(self._operands, self._plan):
                self._copy_box(
                    halo.image, ring.box, [*map(code.text, first), f"({code.text(part)}) * {self._ring.row_bytes}"]
                )
            else:
                self._copy_pixels(halo.image, first, part)

    def _steps(self, halo: Halo) -> tuple[int, ...]:
        return *halo.kernel[:-2], ceil_div(_pixel_bytes(halo), self._ring.row_bytes)

    def _box_of_stage(self, halo: Halo, corner: list[Index]) -> tuple[list[Index], Index]:
        """Its first pixel, and which slice of the channels it has."""
        *taps, part = self._code.split("tile", self._steps(halo))
        moves = zip(corner[1:], (*taps, Index(), Index()), halo.dilations, halo.before, strict=True)
        return [corner[0], *(combine([index, tap], [1, gap], -before) for index, tap, gap, before in moves)], part

    def _copy_pixels(self, image: Load, first: list[Index], part: Index) -> None:
        code = self._code
        box = self._ring.box
        chunks = self._ring.row_bytes // CHUNK_BYTES
        beyond = tuple(size + 1 for size in image.shape)  # so that every coordinate is checked
        padded = Gather(
            image, beyond, coordinates(beyond, identity(len(beyond)), [0] * len(beyond)), Scalar(0, image.dtype)
        )
        chunk = code.define("idx", f"threadIdx.x % {chunks}")
        channel = combine([part, Index.of(chunk)], [chunks * code.width, code.width])._replace(lane=1)
        code.line("#pragma unroll 4")
        loop = f"idx pixel = threadIdx.x / {chunks}; pixel < {math.prod(box)}; pixel += {_GROUP_THREADS // chunks}"
        with code.block(f"for ({loop}) {{"):
            source, guard = code.address(padded, [*_moved(first, code.split("pixel", box)), channel], "")
            code.line(f"copy_async(target + Layout::offset(pixel, {chunk}), {source}, {guard});")

    def _copy_box(self, view: Load, box: tuple[int, ...], corner: list[str]) -> None:
        """The last of `corner` counts bytes."""
        sides = (*[1] * (len(view.shape) - 1 - len(box)), *box)
        tensor_map = self._code.tensor_map(view, sides, self._ring.row_bytes)
        self._code.line(f"copy_box<1>(target, {tensor_map}, barrier, {', '.join(reversed(corner))});")

    def _copy_weights(self, target: str, inner: str, left: str) -> None:
        code = self._code
        plan = self._plan
        b = self._operands.b
        groups = plan.columns // COLUMN_GROUP // plan.cluster
        shape = (dims.ceil_div(b.shape[1], COLUMN_GROUP), 4, 4, 2, b.shape[2])
        shuffled = b.moved(shape, [*(rows * b.strides[1] for rows in (COLUMN_GROUP, 2, 8, 1)), 1], b.offset)
        tensor_map = code.tensor_map(shuffled, (groups, 4, 4, 2), self._ring.row_bytes)
        first = f"{left} / {COLUMN_GROUP}" + f" + blockIdx.y * {groups}" * (plan.cluster > 1)
        code.line(f"copy_box<{plan.cluster}>({target}, {tensor_map}, barrier, {inner}, 0, 0, 0, {first});")

    def _write_prefetch(self, epilogue: Expr, out: Load) -> None:
        """A residual is on its way to the cache during the products. The four threads of a row share out its lines."""
        code = self._code
        corner, left = self._corner()
        code.width = 1
        last = len(out.shape) - 1
        for view in views_in(epilogue):
            if view.strides[last] != 1 or view.axes == 1 << last or view.buffer.dtype in NIBBLES:
                continue
            line = _LINE_BYTES // view.buffer.dtype.itemsize
            offset = f"threadIdx.x % 4 * {line}"
            column, _ = products.clamped(code, left, offset, out.shape[last], fixed(out.shape[last]) + 1)
            with code.block(f"if ({offset} < {self._plan.columns}) {{"):
                for band, half in itertools.product(range(self._plan.bands), range(2)):
                    row = code.split(self._owned_row(corner, band, half)[0], out.shape[:last])
                    position = code.text(combine([*row, Index.of(column)], view.strides))
                    code.line(f"prefetch_line({code.pointer(view)[0]} + ({position}));")

    def _write_epilogue(self, sums: Buffer, epilogue: Expr, out: Load, moments: Load | None) -> None:
        code = self._code
        plan = self._plan
        corner, left = self._corner()
        groups = range(plan.columns // COLUMN_GROUP)
        # It reads all that it needs for several groups, as far as there are registers, and then writes them.
        at_once = 4 if plan.spare_registers > 64 else 2
        totals = moments and Moments(code, moments, out)
        if totals:
            at_once = max(at_once // 2 if totals.units <= 2 else at_once // 4, 1)
        normalization = self._normalization
        stores = not normalization or normalization.keeps_input
        written: dict[tuple[str, str], list[Written]] = {}
        for start in groups[::at_once]:
            for band in range(plan.bands):
                rows = [self._owned_row(corner, band, half) for half in range(2)]
                tile = products.Owned(f"sums[{band}]", rows, left, plan.columns, groups[start : start + at_once])
                results = products.write_results(code, tile, sums, epilogue, out, stores=stores)
                for half, row in enumerate(rows):
                    written.setdefault(row, []).extend(results[half::2])
                if totals:
                    totals.add(results)
            if totals:
                totals.store(self._own_piece())
        if normalization:
            normalizing.write(code, normalization, out.buffer, [OwnedRow(*row, each) for row, each in written.items()])

    def _own_piece(self) -> Index:
        code = self._code
        plan = self._plan
        within = [code.define("idx", each) for each in ("blockIdx.y", "pipeline.member", "threadIdx.x % 128 / 32")]
        shape = (*self._ring.grid, plan.cluster, plan.team, _GROUP_WARPS)
        return combine([*self._place()[0], *map(Index.of, within)], dense_strides(shape))

    def _owned_row(self, corner: list[Index], band: int, half: int) -> tuple[str, str]:
        """As `products.clamped`."""
        code = self._code
        plan = self._plan
        patch = code.define("idx", f"pipeline.owned_patch({band})")
        row = code.define("idx", f"P::owned_row({half})")
        if not plan.patches:
            offset = f"{patch} * {PATCH_ROWS} + {row}"
            return products.clamped(code, code.text(corner[0]), offset, self._operands.rows, plan.sides[0])
        pixel = [Index(), *code.split(row, (PATCH_SIDE, PATCH_SIDE))]
        places = zip(code.split(patch, plan.patches), (1, PATCH_SIDE, PATCH_SIDE), pixel, strict=True)
        point = _moved(corner, [combine([place, within], [side, 1]) for place, side, within in places])
        exists = ""
        for index, size, side in zip(point[-3:], self._row_shape[-3:], plan.sides, strict=True):
            exists = exists if divides(side, size) else both(exists, code.within(index, size))
        position = code.text(combine(point, dense_strides(self._row_shape)))
        return code.define("idx", f"{exists} ? {position} : 0" if exists else position), exists


def _copying(operand: str) -> str:
    return f"const auto copy_{operand} = [&](int tile, u32 target, u32 barrier) {{"


def _moved(corner: list[Index], offsets: list[Index]) -> list[Index]:
    """`offsets` are along the last axes."""
    kept = len(corner) - len(offsets)
    return [*corner[:kept], *(combine(pair, [1, 1]) for pair in zip(corner[kept:], offsets, strict=True))]
