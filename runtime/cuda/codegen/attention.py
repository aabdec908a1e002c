"""The fused attention kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Sym
from onnx_opt.rewriter.ir.dtypes import FLOAT32
from onnx_opt.runtime.cuda.codegen.emitter import Emitter, both
from onnx_opt.runtime.cuda.codegen.products import COLUMN_GROUP, clamped, launch_bounds
from onnx_opt.runtime.cuda.codegen.scalars import storage_type
from onnx_opt.runtime.cuda.codegen.source import BLOCK, LANE, Index, combine
from onnx_opt.runtime.cuda.ir.expressions import Apply, Buffer, Expr, Load, Scalar, walk
from onnx_opt.runtime.cuda.ir.launches import Kernel
from onnx_opt.runtime.cuda.ir.sizes import ceil_div, fixed, opaque, round_up
from onnx_opt.runtime.cuda.ir.target import Target

QUERIES_OF_A_WARP = 16
_PANEL_COLUMNS = 64
_STEP_COLUMNS = 16
_ROW_BYTES = 128
_GROUPS_AT_ONCE = 2
_QUERIES = 1 << 2
_KEYS = 1 << 3
PRODUCTS = Buffer(FLOAT32, 0)
"""Stands for a query's product with a key in the expression of its score."""


@dataclass(frozen=True)
class Heads:
    """The views are [batch, heads, length, size], and `score` is [batch, heads, queries, keys]."""

    q: Expr
    """A view, or a pointwise expression such as a rotation."""
    k: Load
    v: Load
    score: Expr
    past: Dim | None
    """If it is causal, how far past its own position a query sees."""
    lengths: Expr | None = None
    """For each item of the batch, how many keys count. `past` is then added to that."""

    @property
    def flops(self) -> Dim:
        return 2 * self.score.size * (self.q.shape[3] + self.v.shape[3])


@dataclass(frozen=True)
class Split:
    """How a head's work is shared out."""

    warps: int
    keys: int = 64
    """How many a block takes in one turn. Warpgroups need a multiple of 64."""
    split_k: int = 1
    """How many blocks of a cluster share the keys."""
    persistent: bool = False
    """Whether a block stays for more queries, which it fetches while it finishes those before."""

    def shared_bytes(self, heads: Heads) -> int:
        key_panels = panels(heads.k)
        value_panels = panels(heads.v)
        queries = QUERIES_OF_A_WARP * self.warps * (2 if self.persistent else 1)
        tiles = queries * key_panels + 2 * self.keys * (key_panels + value_panels)
        partial_results = 32 * self.warps * 16 * (8 * value_panels + 1) if self.split_k > 1 else 0
        return max(_ROW_BYTES * tiles, partial_results)


def kernel(heads: Heads, results: Buffer, epilogue: Expr, out: Load, split: Split, target: Target) -> Kernel:
    """`epilogue` and `out` are [*rows, heads * size], where the rows are the batch's queries."""
    code = Emitter(fast_math=True)
    writer = _Writer(code, heads, split)
    code.line("DYNAMIC_SHARED(shared);")
    if split.persistent:
        count = code.integer(writer.works)
        with code.block(f"for (idx place = {BLOCK}, round = 0; place < {count}; place += gridDim.x, ++round) {{"):
            with code.block("const auto following = [&] {", "};"):
                exists = code.define("bool", f"place + gridDim.x < {count}")
                number = code.define("idx", code.in_either_direction("idx(place + gridDim.x)", count))
                keys = f"{exists} ? {code.integer(heads.k.shape[2])} : 0"
                code.line(f"return {writer.work(code.define('idx', f'{exists} ? {number} : 0'), keys)};")
            writer.write(code.define("idx", code.in_either_direction("place", count)), results, epilogue, out)
    else:
        writer.write(BLOCK, results, epilogue, out)
    threads = 32 * split.warps
    shared = split.shared_bytes(heads)
    blocks = writer.works
    if split.persistent:
        resident = resident_blocks(heads, split, target)
        blocks = resident if isinstance(blocks, Sym) else min(blocks, resident)
    result = code.finish(
        "attention",
        blocks,
        threads,
        header="attention.cuh",
        attributes=launch_bounds(target, threads, _registers(heads, split), shared, split.split_k),
        shared_bytes=shared,
        is_reversible=heads.past is None and not split.persistent,
    )
    return replace(result, split_k=split.split_k, flops=heads.flops, arithmetic="16-bit")


def resident_blocks(heads: Heads, split: Split, target: Target) -> int:
    each = target.resident_blocks(32 * split.warps, _registers(heads, split), split.shared_bytes(heads))
    return max(each, 1) * target.multiprocessors


class Writer:
    """What both attention kernels write for a work, which is one head and so many `queries`."""

    def __init__(self, code: Emitter, heads: Heads, queries: int) -> None:
        self._code = code
        self._heads = heads
        self._queries = queries
        self._ctype = storage_type(heads.k.buffer.dtype)
        self._grid = (*heads.q.shape[:2], dims.ceil_div(heads.q.shape[2], queries))
        self.works = dims.volume(self._grid)

    def instance(self, name: str, sizes: Sequence[int], last: bool) -> str:
        """Of a kernel's template. `sizes` and `last` are the parameters in which the two kernels differ."""
        heads = self._heads
        factor = _factor(heads.score)
        is_scaled = bool(factor) and _unmasked(heads.score) is heads.score
        traits = (heads.past is not None, is_scaled, _is_padded(heads.score), last)
        options = (self._ctype, heads.q.shape[3], heads.v.shape[3], *sizes, *traits)
        return f"{name}<{', '.join(str(each).lower() for each in options)}>{{{{{self._code.scalar(factor, FLOAT32)}}}}}"

    def write_functions(self, number: str, results: Buffer, epilogue: Expr, out: Load) -> str:
        """Returns those for the queries, the scores and the results, as arguments."""
        code = self._code
        heads = self._heads
        item, head, _ = self.place(number)
        self.write_score(number)
        self._write_results(item, head, results, epilogue, out)
        if isinstance(heads.q, Load):
            return "nullptr, score, write"
        with code.block("const auto queries = [&](idx query, idx piece, float (&values)[8]) {", "};"):
            code.width = 8
            point = [item, head, Index.of("query"), Index.of("piece", 8)._replace(lane=1)]
            code.statement(f"values[{LANE}] = {code.value(heads.q, point)};")
        return "queries, score, write"

    def write_score(self, number: str) -> None:
        item, head, _ = self.place(number)
        write_score(self._code, self._heads, lambda: [item, head, Index.of("query")])

    def shared_head(self, head: Index) -> Index:
        sharing = self._code.integer(self._heads.q.shape[1] // self._heads.k.shape[1])
        return Index.of(self._code.define("idx", f"({self._code.text(head)}) / {sharing}"))

    def place(self, number: str) -> list[Index]:
        """The item, the head, and the first query."""
        if self._heads.past is None:
            item, head, block = self._code.split(number, self._grid)
            return [item, head, combine([block], [self._queries])]
        batch, count, blocks = self._grid
        item, block, head = self._code.split(number, (batch, blocks, count))
        # The last queries see the most keys, so they start first.
        return [item, head, combine([block], [-self._queries], (blocks - 1) * self._queries)]

    def extent(self, item: Index) -> tuple[str, str]:
        """How many keys count, and how far past its own position a query sees."""
        code = self._code
        heads = self._heads
        reach = code.integer(heads.past if isinstance(heads.past, Sym) else opaque(heads.past or 0))
        keys = code.integer(heads.k.shape[2])
        if not heads.lengths:
            return keys, reach
        code.width = 1
        code.line("follow_previous_kernel();")
        given = code.value(heads.lengths, [item])
        # Any length is safe. Past these bounds, another changes nothing.
        most = f"{keys} + {code.integer(heads.q.shape[2])}"
        length = code.define("idx", f"op::minimum<i64>(op::maximum<i64>({given}, 0), {most})")
        return f"op::minimum<idx>({length}, {keys})", f"{length} + {reach}"

    def _write_results(self, item: Index, head: Index, results: Buffer, epilogue: Expr, out: Load) -> None:
        code = self._code
        queries = self._heads.q.shape[2]
        size = fixed(self._heads.v.shape[3])
        groups = range(ceil_div(size, COLUMN_GROUP))
        values = f"const Vector<{self._ctype}, 8> (&values)[2][{len(groups)}]"
        with code.block(f"const auto write = [&](idx first, idx quad, {values}) {{", "};"):
            code.width = 8
            rows = []
            for half in range(2):
                query, exists = clamped(code, "first", str(8 * half), queries, self._queries)
                row = code.define("idx", code.text(combine([item, Index.of(query)], [queries, 1])))
                rows.append((code.split(row, out.shape[:-1]), exists))
            for start in groups[::_GROUPS_AT_ONCE]:
                stores = []
                for group in groups[start : start + _GROUPS_AT_ONCE]:
                    piece, inside = clamped(code, "quad", str(4 * group), size // 8, 4)
                    column = combine([head, Index.of(piece)], [size, 8])._replace(lane=1)
                    for half, (row_point, exists) in enumerate(rows):
                        code.substitutes = {results: code.define("float", f"values[{half}][{group}].items[{LANE}]")}
                        point = [*row_point, column]
                        stores.append((point, code.value(epilogue, point), both(exists, inside)))
                for point, value, guard in stores:  # they come last, so that no load has to wait for one
                    code.store(out, point, value, guard)


class _Writer(Writer):
    def __init__(self, code: Emitter, heads: Heads, split: Split) -> None:
        super().__init__(code, heads, QUERIES_OF_A_WARP * split.warps)
        self._split = split

    def write(self, number: str, results: Buffer, epilogue: Expr, out: Load) -> None:
        split = self._split
        functions = self.write_functions(number, results, epilogue, out)
        filled, reach = self.extent(self.place(number)[0])
        instance = self.instance("Attention", (split.warps, split.keys, split.split_k), split.persistent)
        rounds = ("round", "following") if split.persistent else ("0", "nullptr")
        arguments = (self.work(number, filled), reach, rounds[0], "shared", functions, rounds[1])
        self._code.line(f"{instance}.run({', '.join(arguments)});")

    def work(self, number: str, keys: str) -> str:
        code = self._code
        heads = self._heads
        item, head, top = self.place(number)
        shared_head = self.shared_head(head)

        def rows(view: Expr, head: Index, length: str) -> str:
            if not isinstance(view, Load):
                return f"{{nullptr, 0, {length}}}"
            start = f"{code.pointer(view)[0]} + ({code.text(combine([item, head], view.strides[:2]))})"
            return f"{{{start}, {code.integer(view.strides[2])}, {length}}}"

        fields = [rows(heads.q, head, code.integer(heads.q.shape[2]))]
        fields += [rows(heads.k, shared_head, keys), rows(heads.v, shared_head, keys)]
        fields.append(code.text(top))
        return f"Work<{self._ctype}>{{{', '.join(fields)}}}"


def write_score(code: Emitter, heads: Heads, place: Callable[[], list[Index]]) -> None:
    """`place` gives the item, the head and the query, where the variable `query` is in scope."""
    with code.block("const auto score = [&](idx query, idx pair, bool whole, float* products) {", "};"):
        code.width = 2
        code.substitutes = {PRODUCTS: f"products[{LANE}]"}
        key = Index.of("pair", 2)._replace(lane=1)
        exists = code.define("bool", f"whole || {code.within(key, heads.k.shape[2])}")
        code.statement(f"products[{LANE}] = {code.value(heads.score, [*place(), key], exists)};")


def _unmasked(score: Expr) -> Expr:
    """Without the masks and biases, each of which leaves a score as it is wherever it leaves a zero."""
    while isinstance(score, Apply) and score.function in ("add", "where"):
        score = score.operands[score.function == "where"]
    return score


def _factor(score: Expr) -> float:
    """The positive number that the products are multiplied by, if only masks and biases follow. Else zero."""
    scaled = _unmasked(score)
    if not isinstance(scaled, Apply) or scaled.function != "multiply":
        return 0
    products, factor = scaled.operands
    if not isinstance(products, Load) or not isinstance(factor, Scalar) or isinstance(factor.value, Sym):
        return 0
    return max(factor.value, 0)


def _is_padded(score: Expr) -> bool:
    """Whether a mask or a bias varies along the keys, and none along the queries."""
    leaves = (part for part in walk(score) if not isinstance(part, Apply))
    axes = [part.axes for part in leaves if not isinstance(part, Load) or part.buffer is not PRODUCTS]
    return any(each & _KEYS for each in axes) and not any(each & _QUERIES for each in axes)


def _registers(heads: Heads, split: Split) -> int:
    return 64 + max(split.keys, 64) // 2 + sum_registers(heads)


def sum_registers(heads: Heads) -> int:
    return fixed(round_up(heads.v.shape[3], _STEP_COLUMNS)) // 2


def panels(view: Load) -> int:
    return ceil_div(fixed(view.shape[3]), _PANEL_COLUMNS)
