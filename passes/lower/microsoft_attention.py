"""ONNX Runtime's attention and rotary operators, as the standard ones."""

from __future__ import annotations

from collections.abc import Set
from typing import Any

import numpy as np

from onnx_opt.passes.lower.microsoft_layers import MICROSOFT
from onnx_opt.rewriter import Node, Op, Rewriter, RuleSet, Tensor, rule
from onnx_opt.rewriter.ir import dtypes

ATTENTION_OPSET = 23
CACHE_OPSET = 24
"""The first with TensorScatter, and with Attention's `nonpad_kv_seqlen`."""
WINDOW_OPSET = 25

# GroupQueryAttention's inputs.
PAST_KEY, PAST_VALUE, LAST_POSITIONS, TOTAL_LENGTH, COS, SIN, POSITIONS = range(3, 10)
_UNEXPRESSED = range(10, 14)  # a bias, sinks, and the scales of a quantized cache
_QUERY_NORM, _KEY_NORM = 14, 15
_GROUPED_ATTRIBUTES = {
    "do_rotary",
    "kv_num_heads",
    "local_window_size",
    "num_heads",
    "qk_norm_epsilon",
    "rotary_interleaved",
    "scale",
    "smooth_softmax",
    "softcap",
}


@rule(
    Op("RotaryEmbedding", "x", "positions", "cos", "sin", domain=MICROSOFT, name="node"),
    exact=False,
    since=ATTENTION_OPSET,
)
def rotary_embedding(rw: Rewriter, node: Node, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    if node.attrs.get("is_packed_batching") or node.attrs.get("scale", 1) != 1:
        return rw.decline("it packs the batch or scales the angles")
    if x.shape is None or cos.shape is None or positions.shape != (x.shape[0], x.shape[-2]):
        return rw.decline("it is not known to have one position for each token")
    width, pairs = x.shape[-1], cos.shape[-1]
    if not isinstance(width, int) or not isinstance(pairs, int):
        return rw.decline("the size of a head is unknown")
    heads = node.attrs.get("num_heads") or width // (2 * pairs)
    return rw.op(
        "RotaryEmbedding",
        x,
        cos,
        sin,
        positions,
        opset=ATTENTION_OPSET,
        interleaved=node.attrs.get("interleaved") or None,
        num_heads=heads if len(x.shape) == 3 else None,
        rotary_embedding_dim=node.attrs.get("rotary_embedding_dim") or 2 * pairs,
    )


@rule(Op("MultiHeadAttention", "q", "k", "v", ..., domain=MICROSOFT, name="node"), exact=False, since=ATTENTION_OPSET)
def multi_head_attention(rw: Rewriter, node: Node, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor] | None:
    bias, padding, mask, past_key, past_value, *others = map(node.input, range(3, 10))
    if bias or padding or any(others):
        return rw.decline("it has a bias, a padding mask or a shared cache")
    if q.shape is None or k.shape is None or v.shape is None or len(q.shape) != 3:
        return rw.decline("the layout of the heads is unknown")
    if not past_key and any(present.is_used for present in node.outputs[1:]):
        return rw.decline("it returns a cache and takes none")
    is_causal = bool(node.attrs.get("unidirectional"))
    if is_causal and k.shape[-2] != q.shape[1]:
        return rw.decline("the queries and the new keys may differ in number")
    heads = node.attrs["num_heads"]
    q, k, v = (split_heads(rw, x, heads) for x in (q, k, v))
    result, *presents = rw.ops(
        "Attention",
        q,
        k,
        v,
        mask,
        past_key,
        past_value,
        outputs=3 if past_key else 1,
        opset=ATTENTION_OPSET,
        is_causal=int(is_causal) or None,
        scale=node.attrs.get("scale") or None,
    )
    return [merge_heads(rw, result), *presents]


@rule(Op("GroupQueryAttention", ..., domain=MICROSOFT, name="node"), exact=False, since=CACHE_OPSET)
def group_query_attention(rw: Rewriter, node: Node) -> list[Tensor] | None:
    """The cache may be longer than its contents, and each row's new keys follow its own past."""
    if reason := grouped_obstacle(rw, node):
        return rw.decline(reason)
    if node.input(POSITIONS):
        return rw.decline("it ignores its positions for a prompt and not later")
    length = _size(rw, node.inputs[0], 1)
    total = _vector(rw, node.inputs[TOTAL_LENGTH])
    lengths = rw.op("Add", _vector(rw, node.inputs[LAST_POSITIONS]), [1])
    # A prompt starts at 0, and its lengths only tell where the padding begins.
    starts = rw.op("Where", rw.op("Equal", total, length), [0], rw.op("Sub", lengths, length))
    ends = rw.op("Add", starts, length)
    positions = rw.op("Add", rw.op("Reshape", starts, [-1, 1]), _count_to(rw, length))
    q, k, v = grouped_operands(rw, node, positions)

    stored = _size(rw, node.inputs[PAST_KEY], 2)
    capacity = rw.op("Max", stored, total)
    slots = _count_to(rw, capacity)
    is_past = rw.op("Less", rw.op("Reshape", slots, [-1, 1]), rw.op("Reshape", starts, [-1, 1, 1, 1]))
    widths = rw.op("Concat", [0] * 6, rw.op("Sub", capacity, stored), [0], axis=0)
    presents = []
    for past, new in ((node.inputs[PAST_KEY], k), (node.inputs[PAST_VALUE], v)):
        cache = rw.op("Where", is_past, rw.op("Pad", past, widths, opset=CACHE_OPSET), np.zeros((), past.dtype))
        presents.append(rw.op("TensorScatter", cache, new, starts, opset=CACHE_OPSET, axis=2))
    # ONNX Runtime does not broadcast a mask over the queries.
    limits = rw.op("Reshape", lengths, [-1, 1, 1, 1])
    if not rw.options.for_runtime:
        limits = rw.op("Expand", limits, rw.op("Concat", length, [1], axis=0))
    mask = rw.op("Less", slots, limits)
    result = rw.op("Attention", q, *presents, mask, None, None, ends, **grouped_attributes(node))
    return [merge_heads(rw, result), *presents]


def grouped_obstacle(rw: Rewriter, node: Node, *, ignored: Set[str] = frozenset()) -> str:
    """Why the standard operators cannot stand in for this GroupQueryAttention, if they cannot."""
    if any(map(node.input, _UNEXPRESSED)) or node.attrs.get("smooth_softmax", 0) > 0:
        return "GroupQueryAttention has a bias, sinks or a quantized cache"
    if unknown := node.attrs.keys() - _GROUPED_ATTRIBUTES - ignored:
        return f"GroupQueryAttention has the attribute {min(unknown)}"
    if not (node.input(PAST_KEY) and node.input(PAST_VALUE)) or node.inputs[PAST_KEY].dtype is None:
        return "GroupQueryAttention has no cache"
    cos = node.input(COS)
    sized = [node.inputs[0], *([cos] if cos else [])]
    if not all(tensor.shape and isinstance(tensor.shape[-1], int) for tensor in sized):
        return "the size of a head is unknown"
    if node.attrs.get("local_window_size", -1) > 0 and not rw.can_use(WINDOW_OPSET):
        return f"a window needs opset {WINDOW_OPSET}"
    return ""


def grouped_operands(rw: Rewriter, node: Node, positions: Tensor) -> list[Tensor]:
    """A GroupQueryAttention's queries, keys and values by head, normalized and rotated as it asks."""
    counts = [node.attrs["num_heads"], node.attrs["kv_num_heads"], node.attrs["kv_num_heads"]]
    parts = node.inputs[:3]
    if not node.input(1):
        size = node.inputs[0].info.dims[2] // sum(counts)
        widths = np.array([count * size for count in counts], dtypes.INT64)
        parts = rw.ops("Split", node.inputs[0], widths, outputs=3, opset=ATTENTION_OPSET, axis=2)
    operands = [split_heads(rw, part, count) for part, count in zip(parts, counts, strict=True)]
    for index, weight in enumerate(map(node.input, (_QUERY_NORM, _KEY_NORM))):
        if weight:
            epsilon = node.attrs.get("qk_norm_epsilon", 1e-6)
            operands[index] = rw.op("RMSNormalization", operands[index], weight, opset=ATTENTION_OPSET, epsilon=epsilon)
        if node.attrs.get("do_rotary"):
            operands[index] = rw.op(
                "RotaryEmbedding",
                operands[index],
                node.inputs[COS],
                node.inputs[SIN],
                positions,
                opset=ATTENTION_OPSET,
                interleaved=node.attrs.get("rotary_interleaved") or None,
                rotary_embedding_dim=2 * node.inputs[COS].info.dims[-1],
            )
    return operands


def grouped_attributes(node: Node) -> dict[str, Any]:
    """The keywords of the Attention that weighs keys as this GroupQueryAttention does."""
    window = node.attrs.get("local_window_size", -1)
    return {
        "opset": WINDOW_OPSET if window > 0 else CACHE_OPSET,
        "is_causal": 1,
        "scale": node.attrs.get("scale") or None,
        "softcap": node.attrs.get("softcap") or None,
        "left_window_size": window - 1 if window > 0 else None,
    }


def split_heads(rw: Rewriter, x: Tensor, heads: int) -> Tensor:
    """[batch, length, heads * size] as [batch, heads, length, size]. A tensor of rank 4 is that already."""
    if x.shape is not None and len(x.shape) == 4:
        return x
    width = x.shape[-1] if x.shape else None
    size = width // heads if isinstance(width, int) else -1
    return rw.op("Transpose", rw.op("Reshape", x, [0, 0, heads, size]), perm=[0, 2, 1, 3])


def merge_heads(rw: Rewriter, x: Tensor) -> Tensor:
    width = x.shape[1] * x.shape[3] if x.shape else None
    return rw.op("Reshape", rw.op("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, width if isinstance(width, int) else -1])


def _size(rw: Rewriter, x: Tensor, axis: int) -> Tensor:
    return rw.op("Shape", x, opset=ATTENTION_OPSET, start=axis, end=axis + 1)


def _vector(rw: Rewriter, x: Tensor) -> Tensor:
    return rw.op("Reshape", rw.op("Cast", x, to=dtypes.to_onnx(dtypes.INT64)), [-1])


def _count_to(rw: Rewriter, size: Tensor) -> Tensor:
    return rw.op(
        "Range", np.int64(0), rw.op("Squeeze", size, [0], opset=ATTENTION_OPSET), np.int64(1), opset=ATTENTION_OPSET
    )


lower_microsoft_attention = RuleSet(
    "lower-microsoft-attention",
    "Write GroupQueryAttention, MultiHeadAttention and ONNX Runtime's RotaryEmbedding with standard operators.",
    [rotary_embedding, multi_head_attention, group_query_attention],
)
