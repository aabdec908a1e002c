"""Gathers and scatters. An index in the padding is never used, and one past a count is an error like any other."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.ir.dtypes import INT64
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.ir.sizes import dense_strides, fixed
from onnx_opt.runtime.cuda.lowering import operations
from onnx_opt.runtime.cuda.lowering.arrays import Traced
from onnx_opt.runtime.cuda.lowering.padded.rules import Site, require, rule
from onnx_opt.runtime.cuda.lowering.scatters import scattered
from onnx_opt.runtime.cuda.lowering.sizes import shown


def into_room(site: Site, indices: Traced, sizes: Sequence[Dim], size: Dim) -> Traced:
    """Indices of these sizes into an axis of `size`, as indices into its room. Those that are out of range stay so."""
    counts = site.counts
    if counts.is_counted(size):
        operands = [indices.astype(INT64).expr, counts.value(size).expr, counts.value(counts.bound(size)).expr]
        indices = Traced(site.xp, operations.apply(site.xp.builder, "index_below", INT64, operands))
    return counts.filled(indices, sizes, 0)


def checked(site: Site, indices: Traced, sizes: Sequence[Dim], size: Dim) -> Traced:
    """The same, counted from the start. One that is out of range raises the fault flag."""
    return site.xp.checked_indices(into_room(site, indices, sizes, size), site.counts.bound(size))


@rule("Gather")
def gather(site: Site) -> Sequence[Value]:
    data = site.sizes(0)
    axis = site.axis(0)
    indices = site.inputs[1]
    size = data[axis]
    if not (
        isinstance(indices, np.ndarray) and isinstance(size, int) and ((-size <= indices) & (indices < size)).all()
    ):
        indices = into_room(site, site.array(1), site.sizes(1), size)
    return [site.carrying(site.lowered({1: indices})[0], (*data[:axis], *site.sizes(1), *data[axis + 1 :]))]


@rule("GatherElements")
def gather_elements(site: Site) -> Sequence[Value]:
    axis = site.axis(0)
    sizes = site.sizes(1)
    _require_inside(site, axis)
    indices = into_room(site, site.array(1), sizes, site.sizes(0)[axis])
    return [site.carrying(site.lowered({1: indices})[0], sizes)]


@rule("GatherND")
def gather_nd(site: Site) -> Sequence[Value]:
    data = site.sizes(0)
    *sizes, depth = site.sizes(1)
    batch = site.keywords.get("batch_dims", 0)
    require(isinstance(depth, int) and tuple(sizes[:batch]) == data[:batch])
    end = batch + fixed(depth)
    source = site.readable(site.array(0))
    shape = (*site.array(1).dims[:-1], *source.shape[end:])
    places = [_positions(site, shape, axis) for axis in range(batch)]
    for axis in range(batch, end):
        indices = into_room(site, site.array(1)[..., axis - batch], sizes, data[axis])
        places.append(_spread(site, indices, shape))
    places += [_positions(site, shape, axis) for axis in range(len(sizes), len(shape))]
    result = operations.take(site.xp.builder, source, shape, [*map(site.readable, places)], range(batch, end))
    return [site.carrying(Traced(site.xp, result), (*sizes, *data[end:]))]


@rule("ScatterND", always=True)
def scatter_nd(site: Site) -> Sequence[Value]:
    data = site.sizes(0)
    *sizes, last = site.sizes(1)
    require(not site.counts.is_counted(last))
    depth = site.xp.env.pin(last)
    if depth > len(data):
        raise ValueError(f"indices of length {depth} do not fit data of rank {len(data)}")
    updates = site.conformed(2, (*sizes, *data[depth:]), "the updates")
    x = site.array(0)
    if not updates.expr.size:
        return site.inputs[:1]
    rows = site.xp.zeros(updates.dims[: len(sizes)], INT64)
    for axis in range(depth):
        indices = checked(site, site.array(1)[..., axis], sizes, data[axis])
        rows = indices if axis == 0 else rows * x.shape[axis] + indices
    table = x.reshape(dims.volume(x.dims[:depth]), *x.dims[depth:])
    return [site.carrying(_scattered(site, table, rows, sizes, updates).reshape(x.dims), data)]


@rule("Scatter", "ScatterElements", always=True)
def scatter_elements(site: Site) -> Sequence[Value]:
    xp = site.xp
    data = site.sizes(0)
    sizes = site.sizes(1)
    axis = site.axis(0)
    updates = site.conformed(2, sizes, "the updates")
    _require_inside(site, axis)
    x = site.array(0)
    indices = site.array(1)
    if not updates.expr.size:
        return site.inputs[:1]
    others = [each for each in range(x.ndim) if each != axis]
    if all(sizes[each] == data[each] and not indices.expr.axes >> each & 1 for each in others):  # whole rows
        line = indices[tuple(0 if each in others else slice(None) for each in range(x.ndim))]
        rows = checked(site, line, [sizes[axis]], data[axis])
        result = _scattered(site, xp.moveaxis(x, axis, 0), rows, [sizes[axis]], xp.moveaxis(updates, axis, 0))
        return [site.carrying(xp.moveaxis(result, 0, axis), data)]
    strides = dense_strides(x.dims)
    cells = checked(site, indices, sizes, data[axis]) * strides[axis]
    for each in others:
        cells = cells + _positions(site, indices.dims, each) * strides[each]
    return [site.carrying(_scattered(site, x.ravel(), cells, sizes, updates).reshape(x.dims), data)]


def _scattered(site: Site, table: Traced, rows: Traced, sizes: Sequence[Dim], updates: Traced) -> Traced:
    return scattered(table, site.counts.filled(rows, sizes, -1), updates, site.keywords.get("reduction", "none"))


def _require_inside(site: Site, axis: int) -> None:
    """Along the other axes, the indices must be no larger than the data."""
    env = site.xp.env
    data = site.sizes(0)
    sizes = site.sizes(1)
    if len(data) != len(sizes):
        raise ValueError(f"the indices have {len(sizes)} axes, and the data {len(data)}")
    for each, pair in enumerate(zip(sizes, data, strict=True)):
        if each != axis and site.counts.axes(pair):
            require(dims.at_most(*pair))
        elif each != axis and not env.at_most(*pair):
            room = [shown(env, site.array(position).dims) for position in (1, 0)]
            raise ValueError(f"indices {room[0]} are larger than data {room[1]}")


def _positions(site: Site, shape: Shape, axis: int) -> Traced:
    return _spread(site, site.xp.arange(shape[axis]).reshape(*[1] * axis, shape[axis]), shape)


def _spread(site: Site, leading: Traced, shape: Shape) -> Traced:
    """Values along the first axes, repeated along the rest."""
    return site.xp.broadcast_to(leading.reshape((*leading.dims, *[1] * (len(shape) - leading.ndim))), shape)
