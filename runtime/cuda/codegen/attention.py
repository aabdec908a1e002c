"""The fused attention kernel."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnx_opt.rewriter.ir.dtypes import FLOAT32
from onnx_opt.runtime.cuda.codegen.emitter import Emitter
from onnx_opt.runtime.cuda.codegen.scalars import storage_type
from onnx_opt.runtime.cuda.codegen.source import LANE, Index, combine
from onnx_opt.runtime.cuda.codegen.tensor_cores import launch_bounds
from onnx_opt.runtime.cuda.launches import Kernel, Target
from onnx_opt.runtime.cuda.trace.expressions import Buffer, Expr, Load
from onnx_opt.runtime.cuda.trace.sizes import Varying, ceil_div

KEYS, _PANEL_COLUMNS, _ROW_BYTES = 64, 64, 128
PRODUCTS = Buffer(FLOAT32, 0)
"""Stands for a query's product with a key in the expression of its score."""


@dataclass(frozen=True)
class Heads:
    """The views are [batch, heads, length, size], and `score` is [batch, heads, queries, keys]."""

    q: Load
    k: Load
    v: Load
    score: Expr
    past: int | None
    """If it is causal, how far past its own position a query sees."""


@dataclass(frozen=True)
class Split:
    warps: int
    parts: int = 1
    """How many blocks of a cluster share the keys."""


def shared_bytes(head: int, value_head: int, warps: int) -> int:
    key_panels, value_panels = ceil_div(head, _PANEL_COLUMNS), ceil_div(value_head, _PANEL_COLUMNS)
    return _ROW_BYTES * (16 * warps * key_panels + 2 * KEYS * (key_panels + value_panels))


def splits(heads: Heads, target: Target) -> list[Split]:
    """The likely best first. Keys are shared out only where the queries alone leave multiprocessors idle."""
    found = [Split(4)]
    if heads.q.shape[2] > 64 and shared_bytes(heads.q.shape[3], heads.v.shape[3], 8) <= target.shared_bytes:
        found.append(Split(8))
    blocks = math.prod(heads.q.shape[:2]) * ceil_div(heads.q.shape[2], 64)
    if target.capability == 90 and blocks < 3 * target.multiprocessors:
        fitting = [parts for parts in (2, 3, 4, 8) if parts <= ceil_div(heads.k.shape[2], KEYS)]
        found += [Split(split.warps, parts) for split in found for parts in fitting if parts < 8 or split.warps == 4]
    return found


def kernel(heads: Heads, results: Buffer, epilogue: Expr, out: Load, split: Split, target: Target) -> Kernel:
    """`epilogue` and `out` are [*rows, heads * size], where the rows are the batch's queries."""
    code, q, k, v = Emitter(quick=True), heads.q, heads.k, heads.v
    (batch, count, queries, head), value_head = q.shape, v.shape[3]
    grid = (batch, count, ceil_div(queries, 16 * split.warps))
    item, own_head, block = code.split(code.define("idx", "blockIdx.x"), grid)
    shared_head = Index.of(code.define("idx", f"({code.text(own_head)}) / {code.integer(count // k.shape[1])}"))
    ctype = storage_type(q.buffer.dtype)

    def rows(view: Load, head_index: Index) -> str:
        start = f"{code.pointer(view)[0]} + ({code.text(combine([item, head_index], view.strides[:2]))})"
        return f"{{{start}, {code.integer(view.strides[2])}, {code.integer(view.shape[2])}}}"

    with code.block("const auto score = [&](idx query, idx pair, bool whole, float* products) {", "};"):
        code.width, key = 2, Index.of("pair", 2)._replace(lane=1)
        code.substitutes = {PRODUCTS: f"products[{LANE}]"}
        exists = code.define("bool", f"whole || {code.within(key, k.shape[2])}")
        code.statement(
            f"products[{LANE}] = {code.value(heads.score, [item, own_head, Index.of('query'), key], exists)};"
        )
    with code.block(f"const auto write = [&](idx query, idx piece, const {ctype} (&values)[8]) {{", "};"):
        code.width = 8
        code.substitutes = {results: code.define("float", f"values[{LANE}]")}
        row = code.define("idx", code.text(combine([item, Index.of("query")], [queries, 1])))
        column = combine([own_head, Index.of("piece")], [value_head, 8])._replace(lane=1)
        point = [*code.split(row, out.shape[:-1]), column]
        code.store(out, point, code.value(epilogue, point))
    arguments = [rows(q, own_head), rows(k, shared_head), rows(v, shared_head)]
    arguments += [code.text(combine([block], [16 * split.warps])), code.integer(Varying(heads.past or 0))]
    options = f"{ctype}, {head}, {value_head}, {split.warps}, {split.parts}, {str(heads.past is not None).lower()}"
    code.line(f"DYNAMIC_SHARED(shared); Attention<{options}>().run({', '.join(arguments)}, shared, score, write);")
    threads, panels = 32 * split.warps, ceil_div(value_head, _PANEL_COLUMNS)
    shared = max(shared_bytes(head, value_head, split.warps), (split.parts > 1) * threads * 16 * (8 * panels + 1))
    result = code.finish(
        "attention",
        (math.prod(grid), split.parts, 1),
        threads,
        header="attention.cuh",
        attributes=launch_bounds(target, threads, 96 + 32 * panels, shared, split.parts),
        shared_bytes=shared,
    )
    result.flops = int(2 * heads.score.size * (head + value_head))
    return result
