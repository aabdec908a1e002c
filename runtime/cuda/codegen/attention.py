"""The fused attention kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Sym
from onnx_opt.rewriter.ir.dtypes import FLOAT32
from onnx_opt.runtime.cuda.codegen.emitter import Emitter
from onnx_opt.runtime.cuda.codegen.products import launch_bounds
from onnx_opt.runtime.cuda.codegen.scalars import storage_type
from onnx_opt.runtime.cuda.codegen.source import BLOCK, LANE, Index, combine
from onnx_opt.runtime.cuda.ir.expressions import Apply, Buffer, Expr, Load, Scalar, walk
from onnx_opt.runtime.cuda.ir.launches import Kernel
from onnx_opt.runtime.cuda.ir.sizes import ceil_div, fixed, opaque
from onnx_opt.runtime.cuda.ir.target import Target

QUERIES_OF_A_WARP = 16
_PANEL_COLUMNS = 64
_ROW_BYTES = 128
_QUERIES = 1 << 2
_KEYS = 1 << 3
PRODUCTS = Buffer(FLOAT32, 0)
"""Stands for a query's product with a key in the expression of its score."""


@dataclass(frozen=True)
class Heads:
    """The views are [batch, heads, length, size], and `score` is [batch, heads, queries, keys]."""

    q: Expr
    """A view, unless there is only one query."""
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

    def shared_bytes(self, heads: Heads) -> int:
        key_panels = _panels(heads.k)
        value_panels = _panels(heads.v)
        tiles = QUERIES_OF_A_WARP * self.warps * key_panels + 2 * self.keys * (key_panels + value_panels)
        partial_results = 32 * self.warps * 16 * (8 * value_panels + 1) if self.split_k > 1 else 0
        return max(_ROW_BYTES * tiles, partial_results)


def kernel(heads: Heads, results: Buffer, epilogue: Expr, out: Load, split: Split, target: Target) -> Kernel:
    """`epilogue` and `out` are [*rows, heads * size], where the rows are the batch's queries."""
    code = Emitter(fast_math=True)
    batch, count, queries, head = heads.q.shape
    _, key_heads, keys, value_head = heads.v.shape
    blocks = dims.ceil_div(queries, QUERIES_OF_A_WARP * split.warps)
    grid = (batch, count, blocks)
    if heads.past is None:
        item, own_head, block = code.split(BLOCK, grid)
    else:  # the last queries see the most keys, so they start first
        item, block, own_head = code.split(BLOCK, (batch, blocks, count))
        block = combine([block], [-1], blocks - 1)
    shared_head = Index.of(code.define("idx", f"({code.text(own_head)}) / {code.integer(count // key_heads)}"))
    assert isinstance(heads.q, Load)
    ctype = storage_type(heads.q.buffer.dtype)

    def rows(view: Load, head_index: Index, length: str) -> str:
        start = f"{code.pointer(view)[0]} + ({code.text(combine([item, head_index], view.strides[:2]))})"
        return f"{{{start}, {code.integer(view.strides[2])}, {length}}}"

    write_score(code, heads, lambda: [item, own_head, Index.of("query")])
    with code.block(f"const auto write = [&](idx query, idx piece, const {ctype} (&values)[8]) {{", "};"):
        code.width = 8
        code.substitutes = {results: code.define("float", f"values[{LANE}]")}
        row = code.define("idx", code.text(combine([item, Index.of("query")], [queries, 1])))
        column = combine([own_head, Index.of("piece")], [value_head, 8])._replace(lane=1)
        point = [*code.split(row, out.shape[:-1]), column]
        code.store(out, point, code.value(epilogue, point))
    past = heads.past if isinstance(heads.past, Sym) else opaque(heads.past or 0)
    reach = code.integer(past)
    filled = code.integer(keys)
    if heads.lengths:
        code.width = 1
        code.line("follow_previous_kernel();")
        length = code.value(heads.lengths, [item])
        # Any length is safe. Past these bounds, another changes nothing.
        length = code.define(
            "idx", f"op::minimum<i64>(op::maximum<i64>({length}, 0), {filled} + {code.integer(queries)})"
        )
        filled = f"op::minimum<idx>({length}, {filled})"
        reach = f"{length} + {reach}"
    arguments = [rows(heads.q, own_head, code.integer(queries))]
    arguments += [rows(heads.k, shared_head, filled), rows(heads.v, shared_head, filled)]
    arguments += [code.text(combine([block], [QUERIES_OF_A_WARP * split.warps])), reach]
    factor = _only_factor(heads.score)
    traits = ", ".join(str(each).lower() for each in (heads.past is not None, bool(factor), _is_padded(heads.score)))
    options = f"{ctype}, {head}, {value_head}, {split.warps}, {split.keys}, {split.split_k}, {traits}"
    attention = f"Attention<{options}>{{{code.scalar(factor or 1, FLOAT32)}}}"
    code.line(f"DYNAMIC_SHARED(shared); {attention}.run({', '.join(arguments)}, shared, score, write);")
    threads = 32 * split.warps
    shared = split.shared_bytes(heads)
    result = code.finish(
        "attention",
        dims.volume(grid),
        threads,
        header="attention.cuh",
        attributes=launch_bounds(target, threads, _registers(heads, split), shared, split.split_k),
        shared_bytes=shared,
        is_reversible=heads.past is None,
    )
    return replace(result, split_k=split.split_k, flops=heads.flops, arithmetic="16-bit")


def write_score(code: Emitter, heads: Heads, place: Callable[[], list[Index]]) -> None:
    """`place` gives the item, the head and the query, where the variable `query` is in scope."""
    with code.block("const auto score = [&](idx query, idx pair, bool whole, float* products) {", "};"):
        code.width = 2
        code.substitutes = {PRODUCTS: f"products[{LANE}]"}
        key = Index.of("pair", 2)._replace(lane=1)
        exists = code.define("bool", f"whole || {code.within(key, heads.k.shape[2])}")
        code.statement(f"products[{LANE}] = {code.value(heads.score, [*place(), key], exists)};")


def _only_factor(score: Expr) -> float | None:
    """The positive number that the products are multiplied by, if that is all."""
    if not isinstance(score, Apply) or score.function != "multiply":
        return None
    products, factor = score.operands
    if not isinstance(products, Load) or not isinstance(factor, Scalar) or isinstance(factor.value, Sym):
        return None
    return factor.value if factor.value > 0 else None


def _is_padded(score: Expr) -> bool:
    """Whether a mask or a bias varies along the keys, and none along the queries."""
    leaves = (part for part in walk(score) if not isinstance(part, Apply))
    axes = [part.axes for part in leaves if not isinstance(part, Load) or part.buffer is not PRODUCTS]
    return any(each & _KEYS for each in axes) and not any(each & _QUERIES for each in axes)


def _registers(heads: Heads, split: Split) -> int:
    return 64 + max(split.keys, 64) // 2 + 32 * _panels(heads.v)


def _panels(view: Load) -> int:
    return ceil_div(fixed(view.shape[3]), _PANEL_COLUMNS)
