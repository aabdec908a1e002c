"""Attention as one kernel, which reads queries, keys and values where they lie."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from onnx_opt.rewriter.ir.dtypes import BOOL, FLOAT32
from onnx_opt.rewriter.ops.attention import Scoring
from onnx_opt.runtime.cuda.codegen.emitter import Emitter
from onnx_opt.runtime.cuda.codegen.scalars import storage_type
from onnx_opt.runtime.cuda.codegen.source import Index, combine
from onnx_opt.runtime.cuda.launches import Kernel, LibraryCall
from onnx_opt.runtime.cuda.products import matmul
from onnx_opt.runtime.cuda.trace import movement, operations
from onnx_opt.runtime.cuda.trace.builder import Builder
from onnx_opt.runtime.cuda.trace.expressions import HALVES, Apply, Buffer, Expr, Iota, Load, Scalar, cast, signature
from onnx_opt.runtime.cuda.trace.sizes import Sizes, Varying, ceil_div, divides

_LARGEST_HEAD, _KEYS = 256, 64
_PRODUCTS = Buffer(FLOAT32, 0)
"""Stands for a query's product with a key in the expression of its score."""


def attend(builder: Builder, scoring: Scoring, operands: Sequence[Expr], masks: Sequence[Expr]) -> Load | None:
    """None if the kernel lacks this type or head size."""
    q, k, v = operands
    dtype, sizes = matmul.operand_type(builder, q), (q.shape[3], v.shape[3])
    fits = divides(8, *sizes) and all(type(size) is int and size <= _LARGEST_HEAD for size in sizes)
    fits = fits and _shared_bytes(*sizes, 4) <= builder.context.target.shared_bytes
    alike = q.shape[0] == k.shape[0] and k.shape[:3] == v.shape[:3] and k.shape[3] == q.shape[3]
    if dtype not in HALVES or scoring.sinks is not None or not (fits and alike and q.size and k.size):
        return None
    views = [matmul.aligned(builder, builder.realize(x) if x.heavy else x, dtype) for x in operands]
    shape = (*q.shape[:3], k.shape[2])
    score, past = _score(builder, scoring, masks, shape, q.shape[3])
    out = builder.allocate(Scalar(0, q.dtype, (*q.shape[:3], v.shape[3])), dtype, [0, 2, 1, 3])

    def way(warps: int) -> list[Kernel | LibraryCall]:
        fitting = _shared_bytes(*sizes, warps) <= builder.context.target.shared_bytes
        return [_kernel(views, out, score, past, warps)] if fitting else []

    problem = repr(([signature(each) for each in (*views, score)], past is None))
    builder.choose(problem, {f"{warps} warps": functools.partial(way, warps) for warps in (4, 8, 2)})
    return out


def _score(
    builder: Builder, scoring: Scoring, masks: Sequence[Expr], shape: Sizes, head: int
) -> tuple[Expr, int | None]:
    """The score as a function of the product, and how far past its own position a query sees, if it is causal."""

    def number(value: float) -> Scalar:
        return Scalar(value, FLOAT32, shape)

    scale = 1 / math.sqrt(head) if scoring.scale is None else scoring.scale
    score = Apply("multiply", FLOAT32, Load(_PRODUCTS, FLOAT32, shape, (1, 1, 1, 1)), number(scale))
    if scoring.softcap > 0:
        capped = Apply("tanh", FLOAT32, Apply("divide", FLOAT32, score, number(scoring.softcap)))
        score = Apply("multiply", FLOAT32, capped, number(scoring.softcap))
    past, pending = None, [movement.broadcast(operations.movable(builder, mask), shape) for mask in masks]
    while pending:
        mask = pending.pop(0)
        if isinstance(mask, Apply) and mask.function == "logical_and":
            pending[:0] = mask.operands
        elif past is None and (reach := _causal_reach(mask)) is not None:
            past = reach
        elif mask.dtype == BOOL:
            score = Apply("where", FLOAT32, _quick_to_read(builder, mask), score, number(-math.inf))
        else:
            score = Apply("add", FLOAT32, score, cast(_quick_to_read(builder, mask), FLOAT32))
    return score, past


def _quick_to_read(builder: Builder, mask: Expr) -> Expr:
    return operations.movable(builder, mask, operations.CHEAP // 2)


def _causal_reach(mask: Expr) -> int | None:
    if not isinstance(mask, Apply) or mask.function != "less_equal":
        return None
    ahead, limit = mask.operands
    if not isinstance(ahead, Iota) or not isinstance(limit, Scalar):
        return None
    diagonal = ahead.moved(ahead.shape, (0, 0, -1, 1), 0)
    return int(limit.value) - int(ahead.offset) if ahead.strides == diagonal.strides else None


def _shared_bytes(head: int, value_head: int, warps: int) -> int:
    key_pitch, value_pitch = (ceil_div(size, 16) * 32 + 16 for size in (head, value_head))
    return 16 * warps * key_pitch + 2 * _KEYS * (key_pitch + value_pitch)


def _kernel(views: Sequence[Load], out: Load, score: Expr, past: int | None, warps: int) -> Kernel:
    code, (q, k, v) = Emitter(quick=True), views
    batch, heads, queries, head = q.shape
    grid = (batch, heads, ceil_div(queries, 16 * warps))
    item, own_head, block = code.split(code.define("idx", "blockIdx.x"), grid)
    shared_head = Index.of(code.define("idx", f"({code.text(own_head)}) / {code.integer(heads // k.shape[1])}"))
    ctype = storage_type(q.buffer.dtype)

    def rows(view: Load, head_index: Index) -> str:
        pointer, start = code.pointer(view, written=view is out)[0], combine([item, head_index], view.strides[:2])
        return f"{{{pointer} + ({code.text(start)}), {code.integer(view.strides[2])}, {code.integer(view.shape[2])}}}"

    with code.block("const auto score = [&](idx query, idx key, float product) {", "};"):
        code.substitutes = {_PRODUCTS: "product"}
        code.line(f"return {code.value(score, [item, own_head, Index.of('query'), Index.of('key')])};")
    arguments = [rows(q, own_head), rows(k, shared_head), rows(v, shared_head), rows(out, own_head)]
    arguments += [code.text(combine([block], [16 * warps])), code.integer(Varying(past or 0)), "shared", "score"]
    options = f"{ctype}, {head}, {v.shape[3]}, {warps}, {str(past is not None).lower()}"
    code.line(f"DYNAMIC_SHARED(shared); attend<{options}>({', '.join(arguments)});")
    shared_bytes = _shared_bytes(head, v.shape[3], warps)
    kernel = code.finish(
        "attention", (math.prod(grid), 1, 1), 32 * warps, header="attention.cuh", shared_bytes=shared_bytes
    )
    kernel.flops = int(2 * score.size * (head + v.shape[3]))
    return kernel
