"""Merges the projections of queries, keys and values that were quantized apart, so that one kernel reads them."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Constant, Node, Op, Rewriter, Tensor, rule
from onnx_opt.rewriter.ir.dtypes import Array

_LEAST_MERGED = 3
"""Two products around a gate share a kernel as they are."""


@rule(Op("MatMul", "x", ..., name="node"), exact=False)
def merge_packed_projections(rw: Rewriter, node: Node, x: Tensor) -> None:
    """Merge products of one input with integer weights that have scales for each column."""
    if not _LEAST_MERGED <= len(x.outputs) <= forms.MOST_SIBLINGS or (kind := _kind(rw, node)) is None:
        return
    siblings = [user for user in dict.fromkeys(x.outputs) if user.inputs[0] is x and _kind(rw, user) == kind]
    if len(siblings) < _LEAST_MERGED:
        return
    sources = [source for each in siblings if (source := each.inputs[1].producer)]
    operands = [_constants(source) for source in sources]
    # Each column's codes stay side by side, which is how kernels read them.
    joined = [np.concatenate([part.T for part in parts]).T for parts in zip(*operands, strict=True)]
    product = rw.rebuild(node, x, rw.rebuild(sources[0], *joined))
    parts = forms.split(rw, product, -1, [codes.shape[1] for codes, *_ in operands])
    for sibling, part in zip(siblings, parts, strict=True):
        rw.replace(sibling.outputs[0], part)


def _constants(node: Node) -> list[Array]:
    return [tensor.values for tensor in node.inputs if isinstance(tensor, Constant)]


def _kind(rw: Rewriter, node: Node) -> Hashable | None:
    """What products must agree on to be merged. None for one that cannot be."""
    if node.graph is not rw.graph or not forms.is_editable(rw, node, "MatMul") or node.inputs[1].only_user is not node:
        return None
    source = forms.producer(rw, node.inputs[1], "DequantizeLinear")
    if source is None or not all(isinstance(tensor, Constant) for tensor in source.inputs if tensor.name):
        return None
    codes, *others = arrays = _constants(source)
    if codes.ndim != 2 or not codes.size or any(each.shape[-1:] != codes.shape[1:] for each in others):
        return None
    has_blocks = bool(source.attrs.get("block_size"))
    if source.attrs.get("axis", 1) % 2 != (0 if has_blocks else 1):
        return None
    return tuple((each.dtype, each.shape[:-1]) for each in arrays), repr(sorted(source.attrs.items()))
