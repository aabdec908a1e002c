"""Scaled dot-product attention and rotary embeddings."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dims import Shape
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.math.products import matmul
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import like_first
from onnx_opt.rewriter.ops.tensor.casts import as_type, widened

# Scores that the host holds at once. It bounds memory and keeps them in cache.
_SCORES = 1 << 18


def split_heads(x: Value, heads: int) -> Value:
    """[batch, length, heads * size] as [batch, heads, length, size]. An array of rank 4 is that already."""
    if x.ndim == 4:
        return x
    if heads < 1:
        raise ValueError("inputs of rank 3 need the number of heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def merge_heads(x: Value) -> Value:
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def heads_shape(x: Info, heads: int) -> Shape:
    return x.dims if x.rank == 4 else (x.dims[0], heads, x.dims[1], x.dims[2] // heads)


def after_past(xp: XP, past: Value, new: Value) -> Value:
    return new if past is None else xp.concatenate([past, new], axis=2)


def visible_keys(xp: XP, queries: int, keys: int, offset: Value, *, left: int = -1, right: int = -1) -> list[Value]:
    """Masks for a window around each query, whose position is its index plus `offset`. A side of -1 is open."""
    if left < 0 and right < 0:
        return []
    ahead = xp.arange(keys) - (xp.arange(queries).reshape(queries, 1) + offset)
    return [distance <= limit for distance, limit in ((-ahead, left), (ahead, right)) if limit >= 0]


@dataclass(frozen=True)
class Scoring:
    """How queries weigh keys. Arrays are [batch, heads, length, size], and a key head may serve several query heads."""

    scale: float | None = None
    softcap: float = 0.0
    masks: Sequence[Value] = ()
    """Each is Boolean, with True for keys that take part, or is added to the scores."""
    sinks: Value = None
    """For each head, one more score that takes part in the softmax and has no value."""

    def attend(self, xp: XP, q: Value, k: Value, v: Value) -> Value:
        """A query that sees no key gives zeros."""
        if q.shape[1] % k.shape[1]:
            raise ValueError(f"{q.shape[1]} query heads cannot share {k.shape[1]} key heads")
        if (fused := getattr(xp, "fused_attention", None)) and (y := fused(self, q, k, v)) is not None:
            return y
        if xp is np and self.sinks is None and math.prod(q.shape[:3]) * k.shape[2] > _SCORES:
            return as_type(self._attend_in_pieces(widened(q), widened(k), widened(v)), q.dtype)
        return as_type(self._weigh(xp, self.stage(xp, q, k, 2), widened(v)), q.dtype)

    def stage(self, xp: XP, q: Value, k: Value, stage: int) -> Value:
        """The scores: 0 raw, 1 capped, 2 masked, or 3 as probabilities."""
        scale = 1 / math.sqrt(q.shape[3]) if self.scale is None else self.scale
        scores = _grouped_product(xp, widened(q) * scale, xp.swapaxes(widened(k), 2, 3))
        if stage >= 1 and self.softcap > 0:
            scores = xp.tanh(scores / self.softcap) * self.softcap
        for mask in self.masks if stage >= 2 else ():
            is_boolean = mask.dtype == dtypes.BOOL
            scores = xp.where(mask, scores, -math.inf) if is_boolean else scores + as_type(mask, scores.dtype)
        if stage < 3:
            return scores
        powers, total = self._powers(xp, scores)
        return powers / total

    def _powers(self, xp: XP, scores: Value) -> tuple[Value, Value]:
        """The numerators and the denominators of the softmax."""
        if not scores.shape[3]:
            return scores, xp.ones((*scores.shape[:3], 1), scores.dtype)
        peak = xp.max(scores, axis=3, keepdims=True)
        peak = xp.where(peak == -math.inf, 0, peak)
        powers = xp.exp(scores - peak)
        total = xp.sum(powers, axis=3, keepdims=True)
        if self.sinks is not None:
            total = total + xp.exp(widened(self.sinks).reshape(self.sinks.shape[0], 1, 1) - peak)
        return powers, xp.where(total == 0, 1, total)

    def _weigh(self, xp: XP, scores: Value, v: Value) -> Value:
        powers, total = self._powers(xp, scores)
        if xp is not np:  # the kernel that writes the powers has their totals at hand, which a later one would not
            return _grouped_product(xp, powers / total, as_type(v, powers.dtype))
        return _grouped_product(xp, powers, as_type(v, powers.dtype)) / total

    def _attend_in_pieces(self, q: Value, k: Value, v: Value) -> Value:
        batch, heads, queries, _ = q.shape
        shared = heads // k.shape[1]
        rows = max(64, _SCORES // k.shape[2])
        k, v = (np.broadcast_to(x, (batch, *x.shape[1:])) for x in (k, v))
        masks = [np.broadcast_to(mask, (batch, heads, queries, k.shape[2])) for mask in self.masks]
        y = np.empty((batch, queries, heads, v.shape[3]), q.dtype).transpose(0, 2, 1, 3)
        for item, head, step in np.ndindex(batch, k.shape[1], -(-queries // rows)):
            keys = np.s_[item : item + 1, head : head + 1]
            part = np.s_[item : item + 1, head * shared : (head + 1) * shared, step * rows : (step + 1) * rows]
            piece = Scoring(self.scale, self.softcap, [mask[part] for mask in masks])
            y[part] = piece._weigh(np, piece.stage(np, q[part], k[keys], 2), v[keys])
        return y


def _grouped_product(xp: XP, a: Value, b: Value) -> Value:
    batch, heads, rows, size = a.shape
    stacked = a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, size)
    return matmul(xp, stacked, b).reshape(batch, heads, rows, b.shape[3])


def _attention_shape(
    q: Info,
    k: Info,
    v: Info,
    mask: Info | None = None,
    past_key: Info | None = None,
    *_: Info | None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    **__: object,
) -> tuple[Info, ...]:
    batch, heads, queries, size = heads_shape(q, q_num_heads)
    key_heads, keys, value_size = heads_shape(v, kv_num_heads)[1:]
    total = keys if past_key is None else past_key.dims[2] + keys
    return (
        q.reshaped((batch, heads, queries, value_size) if q.rank == 4 else (batch, queries, heads * value_size)),
        k.reshaped((batch, key_heads, total, size)),
        v.reshaped((batch, key_heads, total, value_size)),
        q.reshaped((batch, heads, queries, total)),
    )


@operator("Attention", shape=_attention_shape)
def attention(
    xp: XP,
    q: Value,
    k: Value,
    v: Value,
    mask: Value = None,
    past_key: Value = None,
    past_value: Value = None,
    lengths: Value = None,
    *,
    opset: int,
    outputs: int,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> Value:
    """The softmax is taken in float32 or wider, whatever `softmax_precision` allows."""
    if (past_key is None) != (past_value is None) or not (past_key is None or lengths is None):
        raise ValueError("past_key and past_value go together, and not with nonpad_kv_seqlen")
    merged = q.ndim == 3
    q = split_heads(q, q_num_heads)
    k = after_past(xp, past_key, split_heads(k, kv_num_heads))
    v = after_past(xp, past_value, split_heads(v, kv_num_heads))
    queries = q.shape[2]
    keys = k.shape[2]
    masks = []
    offset = 0 if past_key is None else past_key.shape[2]
    if lengths is not None:
        lengths = lengths.reshape(q.shape[0], 1, 1, 1)
        masks = [xp.arange(keys) < lengths]
        offset = lengths - queries
    masks += visible_keys(xp, queries, keys, offset, left=left_window_size, right=0 if is_causal else right_window_size)
    masks = [functools.reduce(xp.logical_and, masks)] if masks else []
    if mask is not None:
        masks.append(_lengthened(xp, mask, keys) if opset >= 24 else mask)
    scoring = Scoring(scale, softcap, masks)
    y = scoring.attend(xp, q, k, v)
    results = merge_heads(y) if merged else y, k, v
    if outputs < 4:
        return results[:outputs]
    return *results, as_type(scoring.stage(xp, q, k, qk_matmul_output_mode), q.dtype)


def _lengthened(xp: XP, mask: Value, keys: int) -> Value:
    """Keys past the end of a mask take no part."""
    if not mask.ndim or mask.shape[-1] >= keys:
        return mask
    widths = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
    if mask.dtype == dtypes.BOOL:
        return xp.pad(mask, widths, constant_values=False)
    return xp.pad(as_type(mask, dtypes.FLOAT32), widths, constant_values=-math.inf)


def rotate(xp: XP, x: Value, cos: Value, sin: Value, *, interleaved: int) -> Value:
    """Turn the leading pairs of each head by angles that broadcast against them."""
    half = cos.shape[-1]
    if interleaved:
        real = x[:, :, :, 0 : 2 * half : 2]
        imaginary = x[:, :, :, 1 : 2 * half : 2]
    else:
        real = x[:, :, :, :half]
        imaginary = x[:, :, :, half : 2 * half]
    parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    if interleaved:
        parts = [xp.stack(parts, axis=4).reshape(*x.shape[:3], 2 * half)]
    if 2 * half < x.shape[3]:
        parts.append(x[:, :, :, 2 * half :])
    return xp.concatenate(parts, axis=3) if len(parts) > 1 else parts[0]


@operator("RotaryEmbedding", shape=like_first)
def rotary_embedding(
    xp: XP,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    def angles(table: Value) -> Value:
        rows = table if positions is None else xp.take(table, positions, axis=0)
        if 2 * rows.shape[2] != (rotary_embedding_dim or heads.shape[3]):
            raise ValueError(f"a cache of {rows.shape[2]} angles does not fit the size that is rotated")
        return xp.expand_dims(widened(rows), 1)

    heads = split_heads(widened(x), num_heads)
    y = rotate(xp, heads, angles(cos), angles(sin), interleaved=interleaved)
    return as_type(y if x.ndim == 4 else merge_heads(y), x.dtype)
