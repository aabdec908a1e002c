"""Transposes that merge with each other, or into a product."""

from __future__ import annotations

from onnx_opt.passes.simplify import forms
from onnx_opt.passes.simplify.reshapes import known_nonzero
from onnx_opt.passes.simplify.transposed import REDUCTIONS, axes_before_transpose, reduce_over
from onnx_opt.rewriter import Node, Op, Rewriter, RuleSet, Tensor, rule
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Shape


@rule(Op("Transpose", Op("Transpose", "x", name="inner"), name="node"))
def merge_transposes(rw: Rewriter, node: Node, inner: Node, x: Tensor) -> Tensor | None:
    first, second = forms.order_of(inner), forms.order_of(node)
    if first is None or second is None or len(first) != len(second):
        return rw.decline("the rank is unknown")
    return forms.transpose(rw, x, [first[axis] for axis in second])


def _order_before(view: Node, transpose: Node) -> list[int] | None:
    """The order of the view's input axes that moves the elements as `transpose` does after it."""
    source, shape, order = view.inputs[0].shape, view.outputs[0].shape, forms.order_of(transpose)
    groups = None if source is None or shape is None else _merged_axes(source, shape)
    return None if groups is None or order is None else [axis for group in order for axis in groups[group]]


def _merged_axes(source: Shape, shape: Shape) -> list[range] | None:
    """For each axis of `shape`, the axes of `source` that it joins. None if it splits one."""
    groups, start = [], 0
    for size in shape:
        end = next((e for e in range(start, len(source) + 1) if dims.volume(source[start:e]) == size), None)
        if end is None:
            return None
        groups.append(range(start, end))
        start = end
    if not groups or forms.without_ones(source[start:]):
        return None
    return [*groups[:-1], range(groups[-1].start, len(source))]


_TRANSPOSED_VIEW = Op("Transpose", Op(forms.VIEWS, "x", ..., name="view"), name="transpose", single_use=True)


@rule(Op(forms.VIEWS, _TRANSPOSED_VIEW, ..., name="node"))
def merge_views_around_transpose(rw: Rewriter, node: Node, transpose: Node, view: Node, x: Tensor) -> Tensor | None:
    order, shape = _order_before(view, transpose), node.outputs[0].shape
    if order is None or shape is None:
        return rw.decline("the first view splits an axis")
    return forms.view(rw, forms.transpose(rw, x, order), shape, known_nonzero(node) + known_nonzero(view))


_VIEWED_TRANSPOSE = Op(forms.VIEWS, Op("Transpose", "x", name="inner"), ..., name="view", single_use=True)


@rule(Op("Transpose", _VIEWED_TRANSPOSE, name="node"))
def merge_transposes_around_view(rw: Rewriter, node: Node, view: Node, inner: Node, x: Tensor) -> Tensor | None:
    first, second, shape = forms.order_of(inner), _order_before(view, node), node.outputs[0].shape
    if first is None or second is None or shape is None:
        return rw.decline("the view splits an axis")
    moved = forms.transpose(rw, x, [first[axis] for axis in second])
    merged = forms.view(rw, moved, shape, known_nonzero(view))
    return merged if merged and rw.nodes_saved(merged) > 0 else None


@rule(Op("Gemm", "a", "b", ..., name="node"))
def fold_transpose_into_gemm(rw: Rewriter, node: Node) -> Tensor | None:
    inputs, flags = list(node.inputs), {}
    for index, flag in enumerate(("transA", "transB")):
        transpose = forms.producer(rw, inputs[index], "Transpose")
        if transpose and forms.order_of(transpose) == (1, 0):
            inputs[index], flags[flag] = transpose.inputs[0], int(not node.attrs.get(flag))
    return rw.rebuild(node, *inputs, **flags) if flags else None


@rule(Op("Transpose", Op(forms.VIEWS, "x", ..., name="view"), name="node"))
def merge_transpose_of_ones(rw: Rewriter, node: Node, view: Node, x: Tensor) -> Tensor | None:
    order, shape = forms.order_of(node), node.outputs[0].shape
    if order is None or shape is None or not forms.moves_only_ones(view.outputs[0].shape, order):
        return None
    return forms.view(rw, x, shape, known_nonzero(view))


@rule(Op(forms.VIEWS, Op("Transpose", "x", name="transpose"), ..., name="node"))
def skip_transpose_of_ones(rw: Rewriter, node: Node, transpose: Node, x: Tensor) -> Tensor | None:
    order, shape = forms.order_of(transpose), node.outputs[0].shape
    if order is None or shape is None or not forms.moves_only_ones(x.shape, order):
        return None
    return forms.view(rw, x, shape, known_nonzero(node))


_SPLIT_TRANSPOSE = Op(
    forms.VIEWS, Op("Transpose", "x", name="inner", single_use=True), ..., name="view", single_use=True
)


@rule(Op("Transpose", _SPLIT_TRANSPOSE, name="node"))
def merge_transposes_around_split(rw: Rewriter, node: Node, view: Node, inner: Node, x: Tensor) -> Tensor | None:
    """A view that splits axes, as a channel shuffle's does, can come before the first Transpose."""
    first, second = forms.order_of(inner), forms.order_of(node)
    whole, parts = view.inputs[0].shape, view.outputs[0].shape
    if first is None or second is None or whole is None or parts is None:
        return None
    if (groups := _merged_axes(parts, whole)) is None:
        return None
    arrangement = [axis for position in forms.inverse(first) for axis in groups[position]]
    viewed = forms.view(rw, x, tuple(parts[axis] for axis in arrangement), known_nonzero(view))
    return viewed and forms.transpose(rw, viewed, [arrangement.index(axis) for axis in second])


@rule(Op(REDUCTIONS, Op("Transpose", "x", name="transpose"), ..., name="node"), exact=False)
def reduce_before_transpose(rw: Rewriter, node: Node, transpose: Node, x: Tensor) -> Tensor | None:
    order = forms.order_of(transpose)
    axes = None if order is None else axes_before_transpose(node, order)
    return None if axes is None else reduce_over(rw, node, x, axes)


simplify_transposes = RuleSet(
    "simplify-transposes",
    "Merge Transposes with each other, with the views between them, and into Gemm.",
    [
        merge_transposes,
        merge_views_around_transpose,
        merge_transposes_around_view,
        fold_transpose_into_gemm,
    ],
)
merge_unit_transposes = RuleSet(
    "merge-unit-transposes",
    "Merge a Transpose with a neighbouring view or reduction that makes it needless.",
    [merge_transpose_of_ones, skip_transpose_of_ones, merge_transposes_around_split, reduce_before_transpose],
)
