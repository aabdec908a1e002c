"""Attention as one kernel, which reads queries, keys and values where they lie."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Shape, Sym
from onnx_opt.rewriter.ir.dtypes import BOOL, FLOAT32, DType
from onnx_opt.rewriter.ops.nn.attention import Scoring
from onnx_opt.runtime.cuda.codegen.attention import PRODUCTS, Heads
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import (
    HALVES,
    Apply,
    DeclinedError,
    Expr,
    Iota,
    Load,
    Scalar,
    cast,
    pending_view,
    walk,
)
from onnx_opt.runtime.cuda.ir.sizes import fixed
from onnx_opt.runtime.cuda.lowering import operations
from onnx_opt.runtime.cuda.lowering.builder import Builder
from onnx_opt.runtime.cuda.lowering.operands import aligned, operand_type
from onnx_opt.runtime.cuda.lowering.pending import Pending
from onnx_opt.runtime.cuda.schedule import attention, single_query

_LARGEST_HEAD = 256
_COSTLIEST_QUERY = 40
_HEADS_AND_QUERIES = 0b110


@dataclass(frozen=True)
class Filled:
    """How much of a cache counts."""

    lengths: Expr
    """[batch]"""
    is_causal: bool
    """Whether the queries are its last positions, and see none after their own."""


def attend(
    builder: Builder, scoring: Scoring, operands: Sequence[Expr], masks: Sequence[Expr], filled: Filled | None = None
) -> Expr:
    """Declines the types and the heads that the kernel lacks."""
    q, k, v = operands
    dtype = operand_type(builder, q)
    batch, count, queries, head = q.shape
    value_head = v.shape[3]
    if dtype not in HALVES:
        raise DeclinedError("the fused kernel takes 16-bit operands")
    if any(isinstance(size, Sym) or size > _LARGEST_HEAD for size in (head, value_head)):
        raise DeclinedError(f"the fused kernel takes heads of a fixed size, up to {_LARGEST_HEAD}")
    if k.shape[1] != 0 and not builder.env.equal(count % k.shape[1], 0):
        raise ValueError(f"{builder.env.hint(count)} query heads cannot share {builder.env.hint(k.shape[1])} key heads")
    if scoring.sinks is not None:
        raise DeclinedError("the fused kernel has no sinks")
    if not (q.size and k.size and builder.env.equal(batch, k.shape[0]) and builder.env.equal(batch, v.shape[0])):
        raise DeclinedError("its operands are empty, or are broadcast over the batch")
    k = operations.conformed(builder, k, (batch, *k.shape[1:3], head), "the keys")
    v = operations.conformed(builder, v, (*k.shape[:3], value_head), "the values")
    k_view, v_view = (_in_memory(builder, x, dtype) for x in (k, v))  # zeros fill the heads up to whole chunks
    if k_view.shape[3] != head:
        q = _in_memory(builder, q, dtype)
    heads = Heads(q, k_view, v_view, *_score(builder, scoring, masks, (*q.shape[:3], k.shape[2]), fixed(head)))
    if filled:
        if heads.past is not None:
            raise DeclinedError("it has both lengths and a causal mask")
        lengths = operations.movable(builder, filled.lengths)
        heads = replace(heads, lengths=lengths, past=-queries if filled.is_causal and queries != 1 else None)
    if queries == 1 and heads.past is None and dims.is_static((count, k.shape[1])):
        choice = functools.partial(
            single_query.choice, builder.options, replace(heads, q=operations.movable(builder, q))
        )
    elif attention.smallest_split(heads, builder.context.target):
        choice = functools.partial(attention.choice, builder.options, replace(heads, q=_queries(builder, heads, dtype)))
    else:
        raise DeclinedError("its heads do not fit this GPU's shared memory")
    columns = count * v_view.shape[3]
    merged = Pending(rows=batch * queries, columns=columns, pitch=columns, sum_type=dtype, choice=choice)
    result = operations.reshape(builder, merged.result(q.dtype), (batch, queries, count, v_view.shape[3]))
    if v_view.shape[3] != value_head:
        result = movement.narrow(operations.movable(builder, result), 3, 0, value_head)
    return movement.transpose(result, [0, 2, 1, 3])


def _queries(builder: Builder, heads: Heads, dtype: DType) -> Expr:
    """Each is read once, so the kernel computes a pointwise function of them, such as a rotation, as it reads them."""
    q = movement.resolved(heads.q)
    if isinstance(q, Load) and q.buffer not in (heads.k.buffer, heads.v.buffer) and not q.pending:
        q = builder.recomputed(q)  # merging the heads has stored it
    is_computed = isinstance(q, Apply) and not q.heavy and q.cost <= _COSTLIEST_QUERY
    return q if is_computed and movement.memory_order(q)[-1] == 3 else _in_memory(builder, heads.q, dtype)


def _in_memory(builder: Builder, x: Expr, dtype: DType) -> Load:
    return aligned(builder, builder.realize(x) if x.heavy else x, dtype)


def _score(
    builder: Builder, scoring: Scoring, masks: Sequence[Expr], shape: Shape, head: int
) -> tuple[Expr, Dim | None]:
    """The score as a function of the product, and how far past its own position a query sees, if it is causal."""

    def number(value: float) -> Scalar:
        return Scalar(value, FLOAT32, shape)

    scale = 1 / math.sqrt(head) if scoring.scale is None else scoring.scale
    score = Apply("multiply", FLOAT32, Load(PRODUCTS, FLOAT32, shape, (1, 1, 1, 1)), number(scale))
    if scoring.softcap > 0:
        capped = Apply("tanh", FLOAT32, Apply("divide", FLOAT32, score, number(scoring.softcap)))
        score = Apply("multiply", FLOAT32, capped, number(scoring.softcap))
    past = None
    pending = list(masks)
    while pending:
        mask = pending.pop(0)
        if isinstance(mask, Apply) and mask.function == "logical_and":
            pending[:0] = mask.operands
        elif past is None and (reach := _causal_reach(builder, mask, shape)) is not None:
            past = reach
        else:
            mask = operations.broadcast(builder, quick_to_read(builder, mask), shape)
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


def _causal_reach(builder: Builder, mask: Expr, shape: Shape) -> Dim | None:
    if not isinstance(mask, Apply) or mask.function != "less_equal":
        return None
    ahead, limit = mask.operands
    if not isinstance(ahead, Iota) or not isinstance(limit, Scalar):
        return None
    spread = operations.broadcast(builder, ahead, shape)
    assert isinstance(spread, Iota)
    if spread.strides != spread.moved(shape, (0, 0, -1, 1), 0).strides:
        return None
    return (limit.value if isinstance(limit.value, Sym) else int(limit.value)) - spread.offset
