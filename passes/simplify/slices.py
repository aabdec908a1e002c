"""Chains of Slice, Split and Concat."""

from __future__ import annotations

import itertools

from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Constant, Node, Op, Rewriter, RuleSet, Tensor, rule
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ops.tensor.slicing import slice_span

Cuts = dict[int, tuple[int, int, int]]


def constant_cuts(node: Node) -> Cuts | None:
    """The start, end and step of a Slice that goes forwards by constant amounts."""
    cuts = {}
    for axis, (start, end, step) in (forms.cuts_of(node) or {}).items():
        if not (isinstance(start, int) and isinstance(end, int) and isinstance(step, int) and step > 0):
            return None
        cuts[axis] = start, end, step
    return cuts or None


def static_range(node: Node) -> tuple[int, range] | None:
    """The axis and the indices of a Slice that takes adjacent elements of one axis of known size."""
    cuts = constant_cuts(node)
    if cuts is None or len(cuts) != 1:
        return None
    ((axis, (start, end, step)),) = cuts.items()
    size = node.inputs[0].info.dims[axis]
    return (axis, range(size)[start:end]) if isinstance(size, int) and step == 1 else None


@rule(Op("Slice", Op("Slice", "x", ..., name="inner", single_use=True), ..., name="node"))
def merge_slices(rw: Rewriter, node: Node, inner: Node, x: Tensor) -> Tensor | None:
    first, second = constant_cuts(inner), constant_cuts(node)
    if first is None or second is None:
        return rw.decline("a bound is not constant, or a step is negative")
    for axis in first.keys() & second.keys():
        size = x.info.dims[axis]
        if not isinstance(size, int):
            if min(*first[axis], *second[axis]) < 0:
                return rw.decline("both count from the end of an axis of unknown size")
            size = forms.TO_THE_END
        taken = range(size)[slice(*first[axis])][slice(*second[axis])]
        second[axis] = (taken.start, taken[-1] + 1, taken.step if len(taken) > 1 else 1) if taken else (0, 0, 1)
    return forms.cut(rw, x, dict(sorted((first | second).items())))


@rule(Op("Slice", Op("Concat", ..., name="joined"), ..., name="node"))
def slice_parts(rw: Rewriter, node: Node, joined: Node) -> Tensor | None:
    """Slice only the parts of a Concat that the result comes from."""
    cuts, axis = constant_cuts(node), forms.axis_of(joined)
    if cuts is None or axis is None or list(cuts) != [axis] or any(x.shape is None for x in joined.inputs):
        return None
    edges = list(itertools.accumulate((x.info.dims[axis] for x in joined.inputs), initial=0))
    span = slice_span(edges[-1], *cuts[axis]) if cuts[axis][2] == 1 else None
    if span is None or span[1] == 0:
        return None
    first, last, parts = span[0], span[0] + span[1], []
    for x, (begin, end) in zip(joined.inputs, itertools.pairwise(edges), strict=True):
        if dims.at_most(end, first) or dims.at_most(last, begin):
            continue
        low, high = dims.maximum(first - begin, 0), dims.minimum(last - end, 0)
        if not isinstance(low, int) or not isinstance(high, int):
            return rw.decline("the bounds within a part are not constant")
        parts.append(x if low == high == 0 else forms.cut(rw, x, {axis: (low, high or forms.TO_THE_END, 1)}))
    if not parts:
        return None
    result = forms.concat(rw, parts, axis)
    return result if len(parts) == 1 or rw.nodes_saved(result) > 0 else None


@rule(Op("Concat", ..., name="node"))
def merge_concats(rw: Rewriter, node: Node) -> Tensor | None:
    axis, parts = forms.axis_of(node), []
    for x in node.inputs:
        inner = forms.producer(rw, x, "Concat") if x.only_user else None
        parts += inner.inputs if inner and axis is not None and forms.axis_of(inner) == axis else [x]
    return rw.rebuild(node, *parts) if parts != list(node.inputs) and len(parts) <= forms.MOST_SIBLINGS else None


@rule(Op("Concat", Op("Split", "x", ..., name="split"), ..., name="node"))
def rejoin_split(rw: Rewriter, node: Node, split: Node, x: Tensor) -> Tensor | None:
    axis = forms.axis_of(node)
    return x if list(node.inputs) == list(split.outputs) and axis is not None and axis == forms.axis_of(split) else None


@rule(Op("Concat", Op("Slice", "x", ...), ..., name="node"))
def rejoin_slices(rw: Rewriter, node: Node, x: Tensor) -> Tensor | None:
    axis, end = forms.axis_of(node), 0
    for part in node.inputs:
        piece = forms.producer(rw, part, "Slice")
        taken = static_range(piece) if piece and piece.inputs[0] is x else None
        if taken is None or taken[0] != axis or taken[1].start != end:
            return None
        end += len(taken[1])
    return x if axis is not None and end == x.info.dims[axis] else None


def _piece(rw: Rewriter, node: Node, x: Tensor) -> tuple[int, range] | None:
    """The axis and indices of a Slice of `x`, or of a Gather of one index whose missing axis a view can restore."""
    if node.graph is not rw.graph or node.inputs[0] is not x or not forms.is_editable(rw, node, "Slice", "Gather"):
        return None
    if node.op == "Slice":
        return static_range(node)
    axis, index = forms.axis_of(node), node.inputs[1]
    if axis is None or not isinstance(index, Constant) or index.shape:
        return None
    size, first = x.info.dims[axis], int(index.values)
    if not isinstance(size, int) or not -size <= first < size or not forms.only_user(rw, node.outputs[0], *forms.VIEWS):
        return None
    return axis, range(first % size, first % size + 1)


@rule(Op(("Slice", "Gather"), "x", ..., name="node"))
def slices_to_split(rw: Rewriter, node: Node, x: Tensor) -> None:
    if rw.options.for_runtime or not 1 < len(x.outputs) <= forms.MOST_SIBLINGS or not (own := _piece(rw, node, x)):
        return
    axis, size = own[0], x.info.dims[own[0]]
    ranges = {user: taken[1] for user in x.outputs if (taken := _piece(rw, user, x)) and taken[0] == axis and taken[1]}
    pieces = sorted(ranges, key=lambda user: ranges[user].start)
    edges = [0, *(ranges[piece].stop for piece in pieces)]
    if len(pieces) < 2 or node not in ranges or edges != [*(ranges[piece].start for piece in pieces), size]:
        return
    for piece, part in zip(pieces, forms.split(rw, x, axis, [len(ranges[p]) for p in pieces]), strict=True):
        rw.replace(piece.outputs[0], part if piece.op == "Slice" else forms.with_axes(rw, "Squeeze", part, [axis]))


simplify_slices = RuleSet(
    "simplify-slices",
    "Merge chains of Slice and Concat, and undo a Split or Slices that are joined again.",
    [merge_slices, slice_parts, merge_concats, rejoin_split, rejoin_slices],
)
merge_slices_into_split = RuleSet(
    "merge-slices-into-split", "Replace Slices that divide one axis between them by a Split.", [slices_to_split]
)
