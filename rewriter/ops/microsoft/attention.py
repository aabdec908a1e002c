"""Fused attention."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.info import Info, NotKnownError
from onnx_opt.rewriter.ops.math.products import matmul
from onnx_opt.rewriter.ops.microsoft.domain import microsoft, plus, refuse
from onnx_opt.rewriter.ops.microsoft.quantized import matmul_integer_to_float
from onnx_opt.rewriter.ops.nn.attention import (
    Scoring,
    after_past,
    heads_shape,
    merge_heads,
    rotary_embedding,
    rotate,
    split_heads,
    visible_keys,
)
from onnx_opt.rewriter.ops.registry import XP, Value
from onnx_opt.rewriter.ops.shape_rules import like_first
from onnx_opt.rewriter.ops.tensor.casts import as_type, widened


def _padding_bias(xp: XP, mask: Value, batch: int, keys: int, penalty: float) -> Value:
    """From a mask of ones and zeros, or from each sequence's end and perhaps its start."""
    refuse("Attention or MultiHeadAttention", packed_lengths=mask.ndim == 1 and mask.shape[0] > 2 * batch)
    refuse("Attention or MultiHeadAttention", a_mask_of_rank_4=mask.ndim == 4)
    if mask.ndim == 1:
        limits = mask.reshape(mask.shape[0] // batch, batch, 1, 1, 1)
        kept = xp.arange(keys) < limits[0]
        if limits.shape[0] == 2:
            kept = kept & (xp.arange(keys) >= limits[1])
    else:
        kept = xp.expand_dims(mask if mask.ndim == 3 else xp.expand_dims(mask, 1), 1) > 0
    return (~kept).astype(dtypes.FLOAT32) * penalty


class _Weighing(NamedTuple):
    mask: Value
    bias: Value
    causal: int
    scale: float
    penalty: float

    def scoring(self, xp: XP, q: Value, k: Value, past: int) -> Scoring:
        masks = [] if self.bias is None else [self.bias]
        if self.mask is not None:
            masks.append(_padding_bias(xp, self.mask, q.shape[0], k.shape[2], self.penalty))
        if self.causal and q.shape[2] > 1:
            masks += visible_keys(xp, q.shape[2], k.shape[2], past, right=0)
        return Scoring(self.scale or None, masks=masks)


def _split(x: Value, sizes: Sequence[int] = ()) -> tuple[Value, Value, Value]:
    """Queries, keys and values that lie side by side along the last axis, in equal parts unless `sizes` says."""
    sizes = sizes or [x.shape[-1] // 3] * 2
    leading = (slice(None),) * (x.ndim - 1)
    middle = slice(sizes[0], sizes[0] + sizes[1])
    return x[(*leading, slice(middle.start))], x[(*leading, middle)], x[(*leading, slice(middle.stop, None))]


def _attention_shape(
    x: Info, w: Info, *others: Info | None, num_heads: int, qkv_hidden_sizes: Sequence[int] = (), **_: object
) -> tuple[Info, Info]:
    batch, length, _inputs = x.dims
    hidden = qkv_hidden_sizes[2] if qkv_hidden_sizes else w.dims[1] // 3
    past = others[2] if len(others) > 2 else None
    total = length if past is None else past.dims[3] + length
    return x.reshaped((batch, length, hidden)), x.reshaped((2, batch, num_heads, total, hidden // num_heads))


@microsoft("Attention", shape=_attention_shape)
def attention(
    xp: XP,
    x: Value,
    w: Value,
    bias: Value = None,
    mask: Value = None,
    past: Value = None,
    attention_bias: Value = None,
    past_length: Value = None,
    *,
    outputs: int,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    refuse("Attention", do_rotary=bool(do_rotary), past_present_share_buffer=bool(past_present_share_buffer))
    heads = [split_heads(part, num_heads) for part in _split(plus(matmul(xp, x, w), bias), qkv_hidden_sizes)]
    weighing = _Weighing(mask, attention_bias, unidirectional, scale, mask_filter_value)
    return _self_attention(xp, heads, past, weighing, outputs)


def _quantized_attention_shape(
    x: Info, w: Info, bias: Info, *others: Info | None, num_heads: int, **_: object
) -> tuple[Info, Info]:
    return _attention_shape(bias.reshaped(x.dims), w, bias, None, *others[5:], num_heads=num_heads)


@microsoft("QAttention", shape=_quantized_attention_shape)
def quantized_attention(
    xp: XP,
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value = None,
    x_zero: Value = None,
    w_zero: Value = None,
    past: Value = None,
    *,
    outputs: int,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    projected = matmul_integer_to_float(xp, x, w, x_scale, w_scale, x_zero, w_zero, bias)
    heads = [split_heads(part, num_heads) for part in _split(projected)]
    return _self_attention(xp, heads, past, _Weighing(mask, None, unidirectional, scale, mask_filter_value), outputs)


def _self_attention(xp: XP, heads: Sequence[Value], past: Value, weighing: _Weighing, outputs: int) -> Value:
    q, k, v = heads
    if past is not None:
        k = after_past(xp, past[0], k)
        v = after_past(xp, past[1], v)
    y = merge_heads(weighing.scoring(xp, q, k, k.shape[2] - q.shape[2]).attend(xp, q, k, v))
    return y if outputs == 1 else (y, xp.stack([k, v], axis=0))


def _multi_head_shape(
    q: Info, k: Info | None = None, v: Info | None = None, *others: Info | None, num_heads: int, **_: object
) -> tuple[Info, ...]:
    batch, queries = q.dims[:2]
    if k is None or v is None:
        return (q.reshaped((batch, queries, num_heads * (k or q).dims[4])),)
    keys, value_size = heads_shape(v, num_heads)[2:]
    past = others[3] if len(others) > 3 else None
    total = keys if past is None else past.dims[2] + keys
    return (
        q.reshaped((batch, queries, num_heads * value_size)),
        q.reshaped((batch, num_heads, total, q.dims[2] // num_heads)),
        q.reshaped((batch, num_heads, total, value_size)),
        q.reshaped((batch, num_heads, queries, total)),
    )


@microsoft("MultiHeadAttention", shape=_multi_head_shape)
def multi_head_attention(
    xp: XP,
    q: Value,
    k: Value = None,
    v: Value = None,
    bias: Value = None,
    mask: Value = None,
    attention_bias: Value = None,
    past_key: Value = None,
    past_value: Value = None,
    past_length: Value = None,
    beams: Value = None,
    *,
    outputs: int,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Value:
    refuse("MultiHeadAttention", past_sequence_length=past_length is not None, cache_indirection=beams is not None)
    if v is None:  # packed as [batch, length, heads, 3 or 2, size]
        packed = q if k is None else k
        parts = [
            packed[:, :, :, i].reshape(*packed.shape[:2], num_heads * packed.shape[4]) for i in range(packed.shape[3])
        ]
        q, k, v = parts if k is None else (q, *parts)
    if bias is not None:
        q_bias, k_bias, v_bias = _split(bias, [q.shape[2]] * 2)
        q, k, v = (q + q_bias, k, v) if k.ndim == 4 else (q + q_bias, k + k_bias, v + v_bias)
    q, k, v = (split_heads(part, num_heads) for part in (q, k, v))
    k = after_past(xp, past_key, k)
    v = after_past(xp, past_value, v)
    past = 0 if past_key is None else past_key.shape[2]
    scoring = _Weighing(mask, attention_bias, unidirectional, scale, mask_filter_value).scoring(xp, q, k, past)
    results = merge_heads(scoring.attend(xp, q, k, v)), k, v
    return results[:outputs] if outputs < 4 else (*results, as_type(scoring.stage(xp, q, k, 2), q.dtype))


@microsoft("RotaryEmbedding", shape=like_first)
def rotary(
    xp: XP,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    refuse("RotaryEmbedding", is_packed_batching=bool(is_packed_batching), scale=scale != 1)
    if positions.ndim < 2:  # only the first position is given
        positions = positions.reshape(1, 1) + xp.arange(x.shape[-2])
    heads = num_heads or x.shape[-1] // (2 * cos.shape[1])
    size = rotary_embedding_dim or 2 * cos.shape[1]
    return rotary_embedding(
        xp, x, cos, sin, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=size
    )


def _group_query_shape(*inputs: Any, num_heads: int, kv_num_heads: int, **_: object) -> tuple[Info, ...]:
    q, k, _v, past_key, _past_value, _last, total = inputs[:7]
    batch, queries, hidden = q.dims
    size = hidden // (num_heads if k else num_heads + 2 * kv_num_heads)
    try:
        capacity = dims.maximum(total.elements[0], past_key.dims[2] if past_key else 0)
    except NotKnownError:
        capacity = dims.unknown()
    cache = q.reshaped((batch, kv_num_heads, capacity, size))
    return q.reshaped((batch, queries, num_heads * size)), cache, cache


@microsoft("GroupQueryAttention", shape=_group_query_shape, host=["total"])
def group_query_attention(
    xp: XP,
    q: Value,
    k: Value,
    v: Value,
    past_key: Value,
    past_value: Value,
    last_positions: Value,
    total: Value,
    cos: Value = None,
    sin: Value = None,
    positions: Value = None,
    attention_bias: Value = None,
    sinks: Value = None,
    *others: Value,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> tuple[Value, Value, Value]:
    """The cache may be longer than its contents. Each sequence's new keys follow its own past."""
    refuse("GroupQueryAttention", inputs_after_head_sink=bool(others))
    if k is None:
        size = q.shape[2] // (num_heads + 2 * kv_num_heads)
        q, k, v = _split(q, [num_heads * size, kv_num_heads * size])
    q = split_heads(q, num_heads)
    k = split_heads(k, kv_num_heads)
    v = split_heads(v, kv_num_heads)
    batch, _, queries, _ = q.shape
    keys = int(total.item())
    lengths = last_positions.reshape(batch, 1, 1, 1).astype(dtypes.INT64) + 1
    is_prompt = queries == keys
    past = lengths * 0 if is_prompt else lengths - queries
    if do_rotary:
        if positions is None or is_prompt:
            # In a first prompt, the first element is the position of every sequence's first token.
            first = 0 if positions is None else positions.reshape(-1)[:1]
            positions = past.reshape(batch, 1) + xp.arange(queries) + first
        cos, sin = (xp.expand_dims(widened(xp.take(table, positions, axis=0)), 1) for table in (cos, sin))
        q, k = (as_type(rotate(xp, widened(x), cos, sin, interleaved=rotary_interleaved), x.dtype) for x in (q, k))
    k = _appended(xp, past_key, k, past, keys)
    v = _appended(xp, past_value, v, past, keys)
    left = local_window_size - 1 if local_window_size > 0 else -1
    masks = [xp.arange(keys) < lengths, *visible_keys(xp, queries, keys, past, left=left, right=0)]
    if attention_bias is not None:
        masks.append(attention_bias[:, :, :, :keys])
    if sinks is None and smooth_softmax == 1:
        sinks = xp.zeros((num_heads,), dtype=dtypes.FLOAT32)
    y = Scoring(scale or None, softcap, masks, sinks).attend(xp, q, k[:, :, :keys], v[:, :, :keys])
    return merge_heads(y), k, v


def _appended(xp: XP, cache: Value, new: Value, past: Value, keys: int) -> Value:
    """The first `past` entries of each sequence's cache, then the new ones, then zeros."""
    stored = 0 if cache is None else cache.shape[2]
    slots = xp.arange(max(stored, keys)).reshape(1, 1, max(stored, keys), 1)
    sources = xp.clip(xp.where(slots < past, slots, slots - past + stored), 0, stored + new.shape[2] - 1)
    entries = xp.take_along_axis(after_past(xp, cache, new), sources, axis=2)
    return as_type(xp.where(slots < past + new.shape[2], entries, 0), new.dtype)
