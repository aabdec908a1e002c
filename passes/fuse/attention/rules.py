"""The pass that writes Attention nodes."""

from __future__ import annotations

import functools
import math

from onnx_opt.passes.fuse.attention.masks import Geometry, Mask
from onnx_opt.passes.fuse.attention.operands import Operands, choose_operands, is_size_reader
from onnx_opt.passes.fuse.attention.positions import Positions
from onnx_opt.passes.fuse.attention.products import PRODUCTS, values_and_order
from onnx_opt.passes.fuse.attention.reading import (
    Attention,
    as_batch_and_heads,
    find_softmax,
    read_node,
    read_spelled_out,
    spread_over_batch,
)
from onnx_opt.passes.fuse.heads import Heads, unpack
from onnx_opt.passes.fuse.matching import declining, fused_type, refuse
from onnx_opt.passes.fuse.sizes import OPSET, Sizes
from onnx_opt.passes.fuse.views import views
from onnx_opt.passes.simplify.forms import inverse
from onnx_opt.rewriter import Maybe, Node, Op, Pass, Rewriter, RuleSet, Tensor, rule
from onnx_opt.rewriter.ir import dims

_UNDERSTOOD = {
    "scale",
    "softcap",
    "softmax_precision",
    "is_causal",
    "qk_matmul_output_mode",
    "q_num_heads",
    "kv_num_heads",
}


class FuseAttention(Pass):
    name = "fuse-attention"
    description = "Fuse Attention, with its scale, masks, grouped heads, cache, and the split and merge of heads."
    exact = False

    def run(self, rw: Rewriter) -> None:
        writer = _Writer(rw)
        rules = [
            rule(Op(PRODUCTS, ..., name="node"))(declining(writer.fuse)),
            rule(Op("Attention", "query", "key", "value", Maybe("mask"), name="node"))(declining(writer.absorb)),
        ]
        RuleSet(self.name, self.description, rules).run(rw)


class _Writer:
    """Lives for one sweep, so that layers share their masks."""

    def __init__(self, rw: Rewriter) -> None:
        self._positions = functools.cache(functools.partial(Positions, rw))
        self._masks: dict[object, Tensor] = {}

    def fuse(self, rw: Rewriter, node: Node) -> Tensor | None:
        for weights in node.inputs[: 1 if node.op == "MatMul" else 2]:
            if softmax := find_softmax(rw, weights):
                if not rw.can_use(OPSET):
                    refuse(f"needs opset {OPSET}")
                value, order = values_and_order(rw, node, weights)
                return self._write(rw, read_spelled_out(rw, softmax, weights, value), order)
        return None

    def absorb(self, rw: Rewriter, node: Node) -> Tensor | None:
        """Let an existing node with four axes take over the work around it."""
        is_plain = node.attrs.keys() <= _UNDERSTOOD and not any(tensor.is_used for tensor in node.outputs[1:])
        return self._write(rw, read_node(node)) if is_plain and len(node.inputs[0].shape or ()) == 4 else None

    def _write(self, rw: Rewriter, attention: Attention, order: list[int] | None = None) -> Tensor | None:
        operands = choose_operands(rw, attention)
        geometry = _geometry(attention, operands)
        mask = Mask(rw, self._positions(geometry.queries), attention.steps, geometry)
        if not attention.is_spelled_out and not _gains(attention, operands, mask):
            return None
        sizes = Sizes(rw, _size_sources(rw, attention, operands))
        query, key, value = (
            _emit(rw, sizes, way, operands.is_packed, geometry)
            for way in (operands.query, operands.key, operands.value)
        )
        result, *presents = rw.ops(
            "Attention",
            query,
            key,
            value,
            self._shared_mask(rw, sizes, attention, mask, geometry),
            *(cache.inputs[0] for cache in operands.caches),
            outputs=1 + len(operands.caches),
            opset=OPSET,
            scale=_scale(attention, operands),
            is_causal=1 if attention.is_causal or mask.is_causal else None,
            softcap=attention.softcap or None,
            softmax_precision=attention.softmax_precision,
            q_num_heads=geometry.heads if operands.is_packed else None,
            kv_num_heads=operands.key.count if operands.is_packed else None,
        )
        if operands.is_packed:
            result = unpack(rw, result, geometry.heads, operands.value.shape[3])
        if (wanted := rw.node.outputs[0].shape) is None:
            refuse("the rank of the result is unknown")
        if order:
            wanted = tuple(wanted[axis] for axis in inverse(order))
        if len(wanted) != 4 or wanted[1] != geometry.heads:
            result = sizes.reshape(result, wanted)
        for cache, present in zip(operands.caches, presents, strict=True):
            _replace_cache(rw, cache, present)
        return rw.op("Transpose", result, perm=order) if order else result

    def _shared_mask(
        self, rw: Rewriter, sizes: Sizes, attention: Attention, mask: Mask, geometry: Geometry
    ) -> Tensor | None:
        if not mask.is_needed:
            return None
        key = (rw.graph, tuple(attention.steps), geometry, attention.is_spelled_out)
        if key not in self._masks or not self._masks[key].is_used:
            self._masks[key] = mask.emit(sizes, is_spelled_out=attention.is_spelled_out)
        return self._masks[key]


def _replace_cache(rw: Rewriter, cache: Node, present: Tensor) -> None:
    """The mask may need the cache's length, which must then not come from the node's own output."""
    sizes = Sizes(rw, cache.inputs)
    for read in [user.outputs[0] for user in cache.outputs[0].outputs if is_size_reader(rw, user)]:
        rw.replace(read, sizes.vector(read.info.elements))
    rw.replace(cache.outputs[0], present)


def _geometry(attention: Attention, operands: Operands) -> Geometry:
    """Check that the node can take these operands, and describe its scores."""
    _, heads, queries, _ = operands.query.shape
    if not isinstance(heads, int) or heads % operands.key.count != 0:
        refuse("the queries are broadcast over the heads")
    batches = [way.shape[0] for way in (operands.query, operands.key, operands.value)]
    batch = functools.reduce(dims.broadcast, batches)
    for step in attention.steps:
        if (shape := step.tensor.shape) is None:
            refuse("the rank of the mask is unknown")
        own = spread_over_batch(shape, step.leading, heads)
        own_batch, own_heads = as_batch_and_heads(own, step.leading, batch, heads)
        if len(shape) > 1 and dims.broadcast(shape[-2], queries) != queries:
            refuse("the mask may have more rows than there are queries")
        if dims.broadcast(own_heads, heads) != heads or (heads == 1 and own_heads != 1):
            refuse("the queries are broadcast over the heads")
        batch = dims.broadcast(batch, own_batch)
    keys = operands.past + operands.key.shape[2]
    if attention.steps and keys == 1 and attention.value.shape[2] != 1:
        refuse("the mask has more columns than there are keys")
    return Geometry(batch, heads, queries, keys, operands.past, fused_type(attention.query.tensor))


def _gains(attention: Attention, operands: Operands, mask: Mask) -> bool:
    fewer_heads = operands.key.count != attention.key.shape[1]
    smaller_mask = attention.steps and (mask.is_causal or not mask.is_needed)
    return bool(operands.is_packed or operands.caches or operands.scale != 1 or fewer_heads or smaller_mask)


def _size_sources(rw: Rewriter, attention: Attention, operands: Operands) -> list[Tensor]:
    """Tensors whose shapes may be read. None of them depends on the cache that the node will write."""
    ways = (operands.query, operands.key, operands.value)
    sources = [way.view.source for way in ways] + [cache.inputs[0] for cache in operands.caches]
    sources += [view.source for view in views(rw, attention.query.tensor, scaled=True)]
    return sources + [step.tensor for step in attention.steps]


def _emit(rw: Rewriter, sizes: Sizes, way: Heads, is_packed: bool, geometry: Geometry) -> Tensor:
    tensor = way.emit(rw, sizes, is_packed)
    if way.shape[0] == geometry.batch:
        return tensor
    return sizes.expand(tensor, (geometry.batch, 1, 1) if is_packed else (geometry.batch, 1, 1, 1))


def _scale(attention: Attention, operands: Operands) -> float | None:
    scale, size = attention.scale * operands.scale, operands.query.shape[3]
    return None if isinstance(size, int) and math.isclose(scale, size**-0.5, rel_tol=2e-7) else scale


fuse_attention = FuseAttention()
