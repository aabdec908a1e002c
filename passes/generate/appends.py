"""The proof that each cache only grows: `present` is `past` with new rows appended, and one attention reads it."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_opt.passes.generate.expressions import UnprovenError
from onnx_opt.passes.generate.signature import Signature, without_identities
from onnx_opt.passes.generate.sizes import PAST
from onnx_opt.rewriter import Graph, Node, Tensor
from onnx_opt.rewriter.ir.dims import Dim

_PAST_KEY = 4


@dataclass(frozen=True)
class Append:
    past: Tensor
    """[batch, heads, past, size]"""
    new: Tensor
    """[batch, heads, length, size] or [batch, length, heads * size]"""


@dataclass(frozen=True)
class CachedAttention:
    node: Node
    key: Append
    value: Append


def find_cached_attention(graph: Graph, signature: Signature, batch: Dim, length: Dim) -> list[CachedAttention]:
    """Every cache belongs to exactly one of the results. Raises UnprovenError otherwise."""
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    outputs = {tensor.name: without_identities(tensor) for tensor in graph.outputs}
    presents = {inputs[past]: outputs[present] for past, present in signature.caches.items()}
    found = []
    for node in graph.nodes:
        if node.is_op("Attention"):
            key, value = (_append(node, operand, presents) for operand in (1, 2))
            if key and value:
                found.append(CachedAttention(node, key, value))
    appends = [append for each in found for append in (each.key, each.value)]
    for past in presents:
        own = [append for append in appends if append.past is past]
        if len(own) != 1:
            raise UnprovenError(f"{past.name!r} is not extended by new rows and then read by one attention")
        _check_shapes(own[0], batch, length)
    return found


def _append(node: Node, operand: int, presents: dict[Tensor, Tensor]) -> Append | None:
    """The keys (1) or the values (2) of an Attention, if the model returns them as a cache's next value."""
    if past := node.input(_PAST_KEY + operand - 1):
        is_returned = operand < len(node.outputs) and presents.get(past) is node.outputs[operand]
        return Append(past, node.inputs[operand]) if is_returned else None
    joined = without_identities(node.inputs[operand])
    concat = joined.producer
    if concat is None or not concat.is_op("Concat") or len(concat.inputs) != 2 or concat.attrs["axis"] not in (2, -2):
        return None
    # Without a past, Attention counts positions from the first key, and its last input hides keys.
    counts_positions = any(name in node.attrs for name in ("left_window_size", "right_window_size"))
    if counts_positions or node.attrs.get("is_causal") or len(node.inputs) > _PAST_KEY:
        return None
    return Append(*concat.inputs) if presents.get(concat.inputs[0]) is joined else None


def _check_shapes(append: Append, batch: Dim, length: Dim) -> None:
    past, new = append.past.shape or (), append.new.shape or ()
    if len(past) != 4 or (past[0], past[2]) != (batch, PAST) or not isinstance(past[1] * past[3], int):
        raise UnprovenError(f"{append.past.name!r} is not laid out as batch, heads, length and size")
    if len(new) not in (3, 4) or new[-2] != length:
        raise UnprovenError(f"{append.past.name!r} may not grow by one row for each token")
