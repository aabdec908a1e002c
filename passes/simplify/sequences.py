"""Sequences whose items are known, as exporters write for `split`, `unbind` and Python lists."""

from __future__ import annotations

import numpy as np

from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Const, Constant, Node, Op, Rewriter, RuleSet, Tensor, rule


def _items(rw: Rewriter, sequence: Tensor) -> list[Tensor] | None:
    appended: list[Tensor] = []
    while (insert := forms.producer(rw, sequence, "SequenceInsert")) and insert.input(2) is None:
        if len(appended) == forms.MOST_SIBLINGS:
            return None
        sequence = insert.inputs[0]
        appended.insert(0, insert.inputs[1])
    node = forms.producer(rw, sequence, "SequenceEmpty", "SequenceConstruct", "SplitToSequence")
    if node is None or node.graph is not rw.graph:
        return None
    first = _parts(rw, node) if node.op == "SplitToSequence" else list(node.inputs)
    return None if first is None else first + appended


def _parts(rw: Rewriter, node: Node) -> list[Tensor] | None:
    """What a SplitToSequence holds, from a Split."""
    x, given, axis = node.inputs[0], node.input(1), forms.axis_of(node)
    if axis is None or not (given is None or isinstance(given, Constant)):
        return None
    if given is not None and given.shape:
        sizes = given.values.tolist()
    else:
        size, each = x.info.dims[axis], 1 if given is None else int(given.values)
        if not isinstance(size, int) or not 0 < size <= each * forms.MOST_SIBLINGS:
            return None
        sizes = [min(each, size - start) for start in range(0, size, each)]
    if not 0 < len(sizes) <= forms.MOST_SIBLINGS:
        return None
    parts = forms.split(rw, x, axis, sizes)
    if given is None and not node.attrs.get("keepdims", 1):
        return [forms.with_axes(rw, "Squeeze", part, [axis]) for part in parts]
    return parts


@rule(Op("SequenceAt", "sequence", Const("position")))
def take_item(rw: Rewriter, sequence: Tensor, position: Constant) -> Tensor | None:
    items = _items(rw, sequence) if position.size == 1 else None
    if items is None or not -len(items) <= (at := int(position.values.item())) < len(items):
        return rw.decline("the sequence's items are not known")
    return items[at]


@rule(Op("SequenceLength", "sequence"))
def count_items(rw: Rewriter, sequence: Tensor) -> Tensor | None:
    items = _items(rw, sequence)
    return None if items is None else rw.constant(np.int64(len(items)))


@rule(Op("ConcatFromSequence", "sequence", name="node"))
def join_items(rw: Rewriter, node: Node, sequence: Tensor) -> Tensor | None:
    items, axis = _items(rw, sequence), node.attrs["axis"]
    if not items:
        return rw.decline("the sequence's items are not known")
    if node.attrs.get("new_axis"):
        items = [forms.with_axes(rw, "Unsqueeze", item, [axis]) for item in items]
    joined = forms.concat(rw, items, axis)
    return joined if rw.nodes_saved(joined) >= 0 else rw.decline("it would take more nodes")


remove_sequences = RuleSet(
    "remove-sequences",
    "Read the items of a sequence directly where they are known.",
    [take_item, count_items, join_items],
)
