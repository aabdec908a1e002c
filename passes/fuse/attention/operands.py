"""Chooses the form in which queries, keys and values enter the Attention node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx_opt.passes.fuse.attention.reading import Attention, Operand
from onnx_opt.passes.fuse.heads import Heads, cheapest, find_heads
from onnx_opt.passes.fuse.matching import MismatchError, refuse
from onnx_opt.passes.simplify.forms import producer
from onnx_opt.rewriter import Node, Rewriter, Tensor
from onnx_opt.rewriter.ir.dims import Dim

# The search for a cycle through the cache gives up after this many nodes.
_MOST_READERS = 64


@dataclass(frozen=True)
class Operands:
    query: Heads
    key: Heads
    value: Heads
    is_packed: bool
    """Whether they have three axes, so that the node splits and merges the heads."""
    scale: float
    """The factors on queries and keys that were looked through."""
    caches: tuple[Node, ...] = ()
    """The two Concat nodes that append keys and values to past ones. `key` and `value` are then the new parts."""

    @property
    def past(self) -> Dim:
        return self.caches[0].inputs[0].info.dims[2] if self.caches else 0


def choose_operands(rw: Rewriter, attention: Attention) -> Operands:
    queries = [way for way in _ways(rw, attention.query, scaled=True) if way.shape == attention.query.shape]
    keys, values = _same_heads(_ways(rw, attention.key, scaled=True), _ways(rw, attention.value))
    plain = _choose(queries, keys, values)
    key, value = cheapest(keys, packed=False), cheapest(values, packed=False)
    if attention.is_causal or not (key and value and (caches := _caches(rw, attention, key, value))):
        return plain
    new_keys, new_values = (find_heads(rw, cache.inputs[1], cache.inputs[1].info.dims) for cache in caches)
    new_keys, new_values = ([way for way in ways if way.count == key.count] for ways in (new_keys, new_values))
    cached = _choose(queries, new_keys, new_values)
    batches = {way.shape[0] for way in (cached.query, cached.key, cached.value)}
    batches |= {step.leading[0] for step in attention.steps if len(step.leading) == 2} - {key.shape[0], value.shape[0]}
    return replace(cached, scale=cached.scale * key.view.scale, caches=caches) if len(batches) == 1 else plain


def _ways(rw: Rewriter, operand: Operand, *, scaled: bool = False) -> list[Heads]:
    return find_heads(rw, operand.tensor, operand.shape, operand.order, scaled=scaled)


def _same_heads(keys: list[Heads], values: list[Heads]) -> tuple[list[Heads], list[Heads]]:
    """The ways that give keys and values the same, and the fewest, heads."""
    shared = {way.count for way in keys} & {way.count for way in values}
    counts = [count for count in shared if isinstance(count, int)]
    if not counts:
        refuse("keys and values have different numbers of heads")
    fewest = min(counts)
    return [way for way in keys if way.count == fewest], [way for way in values if way.count == fewest]


def _choose(*ways: Sequence[Heads]) -> Operands:
    for is_packed in (True, False):
        query, key, value = (cheapest(each, is_packed) for each in ways)
        if not (query and key and value):
            continue
        # Axes of size 1 make any operand look packed, but reshaping it for that gains nothing.
        if not is_packed or not all(_is_split_already(way) for way in (query, key, value)):
            return Operands(query, key, value, is_packed, query.view.scale * key.view.scale)
    raise MismatchError("the layout of an operand is unknown")


def _is_split_already(way: Heads) -> bool:
    return 1 in way.shape[1:3] and way.view.source.shape == way.shape


def _caches(rw: Rewriter, attention: Attention, key: Heads, value: Heads) -> tuple[Node, ...]:
    caches = []
    for way in (key, value):
        node = producer(rw, way.view.source, "Concat")
        if node is None or way.cost(packed=False) or len(node.inputs) != 2 or node.attrs["axis"] not in (2, -2):
            return ()
        if node.graph is not rw.graph or any(part.shape is None for part in node.inputs):
            return ()
        caches.append(node)
    first, second = caches
    if first is second or first.inputs[1].info.dims[2] != second.inputs[1].info.dims[2]:
        return ()
    needed = [attention.query.tensor, *first.inputs, *second.inputs, *(step.tensor for step in attention.steps)]
    readers = [user for cache in caches for user in cache.outputs[0].outputs if not is_size_reader(rw, user)]
    return () if _may_reach(rw, readers, needed) or {*first.outputs, *second.outputs} & {*needed} else tuple(caches)


def is_size_reader(rw: Rewriter, node: Node) -> bool:
    """Whether this reader of a cache can be made to read the sizes of its two parts instead."""
    result, cache = node.outputs[0], node.inputs[0].producer
    if node.graph is not rw.graph or not producer(rw, result, "Shape") or result.info.value is None or cache is None:
        return False
    past, new = (part.info.dims for part in cache.inputs)
    return {*result.info.elements} <= {*past, *new, past[2] + new[2]}


def _may_reach(rw: Rewriter, nodes: Sequence[Node], targets: Sequence[Tensor]) -> bool:
    """Whether a target is computed from one of the nodes other than through the node being visited."""
    pending, seen = list(nodes), {rw.node}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if node.graph is not rw.graph or len(seen) > _MOST_READERS or any(t in targets for t in node.outputs):
            return True
        pending += [user for tensor in node.outputs for user in tensor.outputs]
    return False
