"""Attention as one kernel, which reads queries, keys and values where they lie."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnx_opt.rewriter.ir.dtypes import BOOL, FLOAT32
from onnx_opt.rewriter.ops.nn.attention import Scoring
from onnx_opt.runtime.cuda.codegen import attention
from onnx_opt.runtime.cuda.codegen.attention import PRODUCTS, Heads, Split
from onnx_opt.runtime.cuda.launches import Kernel, LibraryCall
from onnx_opt.runtime.cuda.products import matmul
from onnx_opt.runtime.cuda.products.pending import Pending
from onnx_opt.runtime.cuda.trace import movement, operations
from onnx_opt.runtime.cuda.trace.builder import Builder, pending_view
from onnx_opt.runtime.cuda.trace.expressions import HALVES, Apply, Expr, Iota, Load, Scalar, cast, signature, walk
from onnx_opt.runtime.cuda.trace.sizes import Sizes, divides

_LARGEST_HEAD = 256
_HEADS_AND_QUERIES = 0b110


@dataclass(kw_only=True)
class _Attention(Pending):
    heads: Heads

    def write_matrix(self, builder: Builder, view: Load, expr: Expr, out: Load) -> None:
        heads, context = self.heads, builder.context

        def way(split: Split) -> list[Kernel | LibraryCall]:
            return [builder.twins.kernel(attention.kernel, heads, view.buffer, expr, out, split, context.target)]

        problem = [signature(each) for each in (heads.q, heads.k, heads.v, heads.score, expr)]
        splits = attention.splits(heads, context.target)
        builder.choose(repr((problem, heads.past is None)), {repr(s): functools.partial(way, s) for s in splits})


def attend(builder: Builder, scoring: Scoring, operands: Sequence[Expr], masks: Sequence[Expr]) -> Expr | None:
    """None if the kernel lacks this type or head size."""
    q, k, v = operands
    (batch, count, queries, head), value_head, dtype = q.shape, v.shape[3], matmul.operand_type(builder, q)
    fits = divides(8, head, value_head) and all(type(n) is int and n <= _LARGEST_HEAD for n in (head, value_head))
    fits = fits and attention.shared_bytes(head, value_head, 4) <= builder.context.target.shared_bytes
    alike = batch == k.shape[0] and k.shape[:3] == v.shape[:3] and k.shape[3] == head
    if dtype not in HALVES or scoring.sinks is not None or not (fits and alike and q.size and k.size):
        return None
    q_view, k_view, v_view = (matmul.aligned(builder, builder.realize(x) if x.heavy else x, dtype) for x in operands)
    heads = Heads(q_view, k_view, v_view, *_score(builder, scoring, masks, (*q.shape[:3], k.shape[2]), head))
    columns = count * value_head
    merged = _Attention(heads=heads, rows=batch * queries, columns=columns, pitch=columns, sum_type=dtype)
    result = operations.reshape(builder, merged.result(q.dtype), (batch, queries, count, value_head))
    return movement.transpose(result, [0, 2, 1, 3])


def _score(
    builder: Builder, scoring: Scoring, masks: Sequence[Expr], shape: Sizes, head: int
) -> tuple[Expr, int | None]:
    """The score as a function of the product, and how far past its own position a query sees, if it is causal."""

    def number(value: float) -> Scalar:
        return Scalar(value, FLOAT32, shape)

    scale = 1 / math.sqrt(head) if scoring.scale is None else scoring.scale
    score = Apply("multiply", FLOAT32, Load(PRODUCTS, FLOAT32, shape, (1, 1, 1, 1)), number(scale))
    if scoring.softcap > 0:
        capped = Apply("tanh", FLOAT32, Apply("divide", FLOAT32, score, number(scoring.softcap)))
        score = Apply("multiply", FLOAT32, capped, number(scoring.softcap))
    past, pending = None, list(masks)
    while pending:
        mask = pending.pop(0)
        if isinstance(mask, Apply) and mask.function == "logical_and":
            pending[:0] = mask.operands
        elif past is None and (reach := _causal_reach(movement.broadcast(mask, shape))) is not None:
            past = reach
        else:
            mask = movement.broadcast(quick_to_read(builder, mask), shape)
            if mask.dtype == BOOL:
                score = Apply("where", FLOAT32, mask, score, number(-math.inf))
            else:
                score = Apply("add", FLOAT32, score, cast(mask, FLOAT32))
    return score, past


def quick_to_read(builder: Builder, mask: Expr) -> Expr:
    """Every score reads the mask, so one that is computed from memory is stored, with its keys side by side.

    A bias for each head and a mask for each batch entry are far smaller than their sum, and so are stored apart.
    """
    mask = movement.resolved(mask)
    by_head = len(mask.shape) == 4 and mask.axes & _HEADS_AND_QUERIES == _HEADS_AND_QUERIES
    if isinstance(mask, Apply) and by_head and all(operand.axes != mask.axes for operand in mask.operands):
        return Apply(mask.function, mask.dtype, *(quick_to_read(builder, operand) for operand in mask.operands))
    if pending_view(mask):
        mask = builder.realize(mask)
    if isinstance(mask, Load):
        return mask if mask.strides[-1:] in ((), (0,), (1,)) else builder.compact_copy(mask, row_major=True)
    if operations.is_cheap(mask) and not any(isinstance(part, Load) for part in walk(mask)):
        return mask
    mask.stored = builder.compact_copy(mask, row_major=True)
    return mask.stored


def _causal_reach(mask: Expr) -> int | None:
    if not isinstance(mask, Apply) or mask.function != "less_equal":
        return None
    ahead, limit = mask.operands
    if not isinstance(ahead, Iota) or not isinstance(limit, Scalar):
        return None
    diagonal = ahead.moved(ahead.shape, (0, 0, -1, 1), 0)
    return int(limit.value) - int(ahead.offset) if ahead.strides == diagonal.strides else None
