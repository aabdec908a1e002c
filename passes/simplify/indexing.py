"""Indexing by ranges, which is how exporters write attention masks and slice assignments."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx_opt.passes.simplify import forms
from onnx_opt.passes.simplify.grids import Grid, constant_grid, grid_of
from onnx_opt.rewriter import Constant, Node, Op, Rewriter, RuleSet, Tensor, Variable, rule
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.ir.info import Info


@rule(Op(("Less", "LessOrEqual", "Greater", "GreaterOrEqual"), "a", "b", name="node"), since=8)
def decide_comparison(rw: Rewriter, node: Node, a: Tensor, b: Tensor) -> Tensor | None:
    """A comparison of positions that has one outcome, such as `arange(n) >= 0`."""
    shape, low, high = node.outputs[0].shape, *((a, b) if node.op.startswith("Less") else (b, a))
    whole = next((x for x in (a, b) if x.shape == shape), None)
    if shape is None or whole is None or dims.is_static(shape):
        return None
    below, above = ((grid := grid_of(x)) and grid.spread(shape) for x in (low, high))
    if below is None or above is None:
        return None
    gap, margin = above.plus(below.times(-1)), 0 if node.op.endswith("Equal") else 1
    for outcome, least, needed in ((True, gap.least(), margin), (False, gap.times(-1).least(), 1 - margin)):
        if least is not None and dims.at_most(needed, least):
            return rw.op("Expand", np.bool_(outcome), rw.op("Shape", whole))
    return None


@rule(Op("Gather", "data", "indices", name="node"))
def gather_in_order(rw: Rewriter, node: Node, data: Tensor, indices: Tensor) -> Tensor | None:
    """Indices that run through an axis, or through a tensor that was flattened for them, select a view."""
    axis, shape = forms.axis_of(node), node.outputs[0].shape
    grid = None if axis is None or shape is None or not indices.shape else grid_of(indices)
    if axis is None or shape is None or grid is None or grid.offset != 0:
        return None
    counts, size = forms.without_ones(grid.shape), data.info.dims[axis]
    steps = tuple(step for step, count in zip(grid.steps, grid.shape, strict=True) if count != 1)
    if counts == (size,) and steps == (1,):
        return forms.move_ones(rw, data, shape)
    flatten = forms.producer(rw, data, *forms.VIEWS)
    if flatten is None or (source := flatten.inputs[0]).shape is None or forms.without_ones(data.info.dims) != (size,):
        return None
    sizes = forms.without_ones(source.shape)
    # Only the last axis may be cut short: reading past its end would fail in the last row.
    if len(sizes) < 2 or steps != _strides(sizes) or counts[:-1] != sizes[:-1]:
        return None
    return _leading_corner(rw, source, counts, indices, shape)


def _strides(sizes: Shape) -> Shape:
    return tuple(dims.volume(sizes[axis + 1 :]) for axis in range(len(sizes)))


def _leading_corner(rw: Rewriter, x: Tensor, counts: Shape, indices: Tensor, shape: Shape) -> Tensor | None:
    """The first `counts` elements along the axes of `x` that are not of size 1. `indices` has those sizes too."""
    remaining = iter(counts)
    corner = tuple(1 if size == 1 else next(remaining) for size in x.info.dims)
    if cut := [axis for axis, size in enumerate(x.info.dims) if size != corner[axis]]:
        if rw.opset < 10:
            return rw.decline("needs opset 10")
        ends = rw.op("Gather", rw.op("Shape", indices), [indices.info.dims.index(corner[axis]) for axis in cut])
        x = rw.op("Slice", x, [0] * len(cut), ends, cut)
        assert isinstance(x, Variable)
        x.learn(Info(x.dtype, corner))  # the indices were in range
    return forms.move_ones(rw, x, shape)


def _coordinates(rw: Rewriter, indices: Tensor) -> list[Grid] | None:
    """The grid of each coordinate in the indices of GatherND or ScatterND."""
    shape = indices.shape
    if not shape or not isinstance(shape[-1], int):
        return None
    joined = forms.producer(rw, indices, "Concat")
    if isinstance(indices, Constant):
        grids = [constant_grid(indices.values[..., at : at + 1]) for at in range(shape[-1])]
    elif joined and forms.axis_of(joined) == len(shape) - 1:
        grids = [grid_of(part) for part in joined.inputs]
    else:
        grids = [grid_of(indices)]
    found = [grid for grid in grids if grid and grid.shape == (*shape[:-1], 1)]
    return found if len(found) == shape[-1] else None


def _box(coordinates: Sequence[Grid]) -> list[tuple[Dim, Dim]] | None:
    """The first index and the count along each axis, if the coordinates visit a box in order."""
    box, walked = [], []
    for grid in coordinates:
        moving = [axis for axis, step in enumerate(grid.steps) if step != 0]
        if len(moving) > 1 or any(grid.steps[axis] != 1 for axis in moving):
            return None
        box.append((grid.offset, grid.shape[moving[0]] if moving else 1))
        walked += moving
    return box if box and walked == [axis for axis, size in enumerate(coordinates[0].shape) if size != 1] else None


@rule(Op("GatherND", "data", "indices", name="node"))
def gather_box(rw: Rewriter, node: Node, data: Tensor, indices: Tensor) -> Tensor | None:
    coordinates, shape = _coordinates(rw, indices), node.outputs[0].shape
    box = coordinates and _box(coordinates)
    if not box or shape is None or data.shape is None or node.attrs.get("batch_dims"):
        return None
    counts = (*(count for _, count in box), *data.shape[len(box) :])
    if any(first != 0 for first, _ in box) or [n == 1 for n in counts] != [size == 1 for size in data.shape]:
        return rw.decline("the box does not start at the corner")
    return _leading_corner(rw, data, forms.without_ones(counts), indices, shape)


@rule(Op("ScatterND", "data", "indices", "updates", name="node"))
def scatter_box(rw: Rewriter, node: Node, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor | None:
    """Overwriting a band of one axis joins the updates with what lies on either side."""
    coordinates = _coordinates(rw, indices)
    box = coordinates and _box(coordinates)
    if not box or data.shape is None or updates.shape is None or node.attrs.get("reduction", "none") != "none":
        return None
    counts = (*(count for _, count in box), *data.shape[len(box) :])
    if len(counts) != len(data.shape) or forms.without_ones(counts) != forms.without_ones(updates.shape):
        return None
    partial = [axis for axis, span in enumerate(box) if span != (0, data.shape[axis])]
    if not partial:
        return forms.move_ones(rw, updates, counts)
    axis = partial[0]
    (first, count), size = box[axis], data.shape[axis]
    if len(partial) > 1 or not (isinstance(first, int) and isinstance(count, int) and isinstance(size, int)):
        return rw.decline("the box is not a band of known position")
    first += size if first + count <= 0 else 0
    if not 0 <= first <= size - count:
        return rw.decline("the band is out of range")
    before = [forms.cut(rw, data, {axis: (0, first, 1)})] if first else []
    after = [forms.cut(rw, data, {axis: (first + count, size, 1)})] if first + count < size else []
    joined = forms.concat(rw, [*before, forms.move_ones(rw, updates, counts), *after], axis)
    if isinstance(indices, Constant) and rw.nodes_saved(joined) < 0:
        return rw.decline("it would take more nodes")
    return joined


simplify_indexing = RuleSet(
    "simplify-indexing",
    "Turn Gather, GatherND and ScatterND over ranges into views and slices, which collapses attention masks.",
    [decide_comparison, gather_in_order, gather_box, scatter_box],
)
