"""A decoder's cache: rows written in place, and attention that reads only those that are filled."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from onnx_opt.rewriter.ir.dtypes import INT64
from onnx_opt.rewriter.ops.nn import attention as definition
from onnx_opt.rewriter.ops.nn.attention import Scoring, merge_heads, split_heads, visible_keys
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.rewriter.ops.shape_rules import normal_axis
from onnx_opt.rewriter.ops.tensor import scatter
from onnx_opt.rewriter.ops.tensor.indices import below
from onnx_opt.runtime.cuda.codegen.bundles import Write
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import DeclinedError, Load, snapshot
from onnx_opt.runtime.cuda.lowering import attention, operations
from onnx_opt.runtime.cuda.lowering.arrays import Traced
from onnx_opt.runtime.cuda.lowering.namespace import Tracer
from onnx_opt.runtime.cuda.lowering.registry import lowering
from onnx_opt.runtime.cuda.lowering.sizes import traced_size
from onnx_opt.runtime.cuda.schedule import bundles


@lowering("TensorScatter")
def tensor_scatter(
    xp: Tracer, cache: Value, update: Value, starts: Value = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    view = xp.lift(cache)
    axis = normal_axis(axis, cache.ndim)
    is_writable = isinstance(view, Load) and view.buffer in xp.builder.writable and not view.offset
    if not isinstance(view, Load) or not is_writable or mode != "linear" or not axis or not update.size:
        return scatter.tensor_scatter(xp, cache, update, starts, axis=axis, mode=mode)
    batch = view.shape[0]
    length = xp.lift(update).shape[axis]
    if not xp.env.at_most(length, view.shape[axis]):
        raise ValueError(f"an update {update.shape} does not fit a cache {cache.shape} along axis {axis}")
    out = movement.narrow(view, axis, 0, length)
    rows = operations.conformed(xp.builder, xp.lift(update), out.shape, "the update")
    rows = operations.movable(xp.builder, rows)
    starts = xp.zeros(batch, INT64) if starts is None else xp.traced(starts).reshape(batch)
    room = traced_size(xp.env, view.shape[axis] - length + 1)
    checked = below(xp, starts, room).reshape(batch, *[1] * (cache.ndim - 1))
    shift = operations.movable(xp.builder, xp.broadcast_to(checked, out.shape).expr)
    write = Write(snapshot(rows, {}), out, snapshot(shift, {}), view.strides[axis])
    xp.builder.add(bundles.choice(xp.builder.options, [write]))
    return cache


@lowering("Attention")
def attend(xp: Tracer, *inputs: Value, **attributes: Any) -> Value:
    """With `nonpad_kv_seqlen`, the kernel stops at each row's length, where the definition would mask the rest."""
    q, k, v = inputs[:3]
    mask, past_key, past_value, lengths = (*inputs[3:], *[None] * 4)[:4]
    if lengths is not None and past_key is None and past_value is None and attributes["outputs"] == 1:
        heads = split_heads(xp.traced(q), attributes.get("q_num_heads", 0))
        keys, values = (split_heads(xp.traced(x), attributes.get("kv_num_heads", 0)) for x in (k, v))
        if mask is None or not mask.ndim or mask.shape[-1] == keys.shape[2]:
            # The definition meets the same obstacle, and notes it.
            with contextlib.suppress(DeclinedError):
                y = _up_to_lengths(xp, (heads, keys, values), mask, xp.traced(lengths), attributes)
                return merge_heads(y) if q.ndim == 3 else y
    return definition.attention(xp, *inputs, **attributes)


def _up_to_lengths(
    xp: Tracer, operands: Sequence[Traced], mask: Value, lengths: Traced, attributes: Mapping[str, Any]
) -> Traced:
    batch, _, queries, _ = operands[0].shape
    is_causal = bool(attributes.get("is_causal"))
    masks = visible_keys(
        xp,
        queries,
        operands[1].shape[2],
        lengths.reshape(batch, 1, 1, 1) - queries,
        left=attributes.get("left_window_size", -1),
        right=-1 if is_causal else attributes.get("right_window_size", -1),
    )
    lifted = [xp.lift(each) for each in (*masks, mask) if each is not None]
    scoring = Scoring(attributes.get("scale"), attributes.get("softcap", 0.0))
    filled = attention.Filled(lengths.reshape(batch).expr, is_causal)
    return Traced(xp, attention.attend(xp.builder, scoring, [each.expr for each in operands], lifted, filled))
