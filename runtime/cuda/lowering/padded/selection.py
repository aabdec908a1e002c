"""The operators that make counts, and the others of a detector's head."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.rewriter.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.codegen import selection, sorting
from onnx_opt.runtime.cuda.ir.expressions import DeclinedError, Scalar
from onnx_opt.runtime.cuda.lowering import operations
from onnx_opt.runtime.cuda.lowering.arrays import Traced
from onnx_opt.runtime.cuda.lowering.padded.counts import CountArray
from onnx_opt.runtime.cuda.lowering.padded.indexing import checked
from onnx_opt.runtime.cuda.lowering.padded.rules import Site, require, rule
from onnx_opt.runtime.cuda.lowering.padded.shapes import window


@rule("NonZero", always=True)
def non_zero(site: Site) -> Sequence[Value]:
    x = site.array(0)
    if not x.ndim:
        raise DeclinedError("a scalar has no axes to list")
    positions, count = _set_positions(site, x.astype(BOOL), site.sizes(0))
    coordinates = []
    for size in reversed(x.shape[1:] if count != 0 else [1] * (x.ndim - 1)):
        coordinates.append(positions % size)
        positions = positions // size
    return [site.counts.padded(site.xp.stack([positions, *reversed(coordinates)]), [x.ndim, count])]


@rule("Compress", always=True)
def compress(site: Site) -> Sequence[Value]:
    x = site.array(0)
    sizes = list(site.sizes(0))
    axis = site.axis(0) if "axis" in site.keywords else 0
    if "axis" not in site.keywords:
        require(not site.counts.axes(sizes[1:]))
        x = x.reshape(x.expr.size)
        sizes = [dims.volume(sizes)]
    if len(site.sizes(1)) != 1:
        raise ValueError("the condition must have one axis")
    length = dims.minimum(site.sizes(1)[0], sizes[axis])
    positions, sizes[axis] = _set_positions(site, window(site, site.array(1).astype(BOOL), 0, 0, length), [length])
    if sizes[axis] == 0:
        return [site.counts.padded(site.xp.zeros(site.counts.room(sizes), x.dtype), sizes)]
    return [site.counts.padded(site.xp.take(x, positions, axis, mode="clip"), sizes)]


def _set_positions(site: Site, is_set: Traced, sizes: Sequence[Dim]) -> tuple[Traced, Dim]:
    if not is_set.expr.size:
        return site.xp.zeros(0, INT64), 0
    builder = site.xp.builder
    listed = selection.compaction(builder.context.target, site.readable(site.counts.filled(is_set, sizes, False)))
    return _counted(site, listed)


def _counted(site: Site, listed: selection.Listed) -> tuple[Traced, Dim]:
    site.xp.builder.launch(*listed.kernels)
    return Traced(site.xp, listed.items), site.counts.new(Traced(site.xp, listed.count), listed.items.shape[0])


@rule("TopK", always=True)
def top_k(site: Site) -> Sequence[Value]:
    xp = site.xp
    counts = site.counts
    axis = site.axis(-1)
    others = list(site.sizes(0))
    size = others.pop(axis)
    (k,) = site.numbers(1, "k")
    rows = Traced(xp, site.readable(xp.moveaxis(site.array(0), axis, -1)))
    keep = counts.bound(k)
    if not xp.env.at_most(0, keep) or not xp.env.at_most(keep, rows.dims[-1]):
        raise ValueError(f"k is {xp.env.hint(keep)}, but the axis has {rows.shape[-1]} elements")
    shape = (*rows.dims[:-1], xp.env.extent(keep))
    if 0 in shape:
        results = [xp.zeros(shape, rows.dtype), xp.zeros(shape, INT64)]
    else:
        everything = Traced(xp, Scalar(True, BOOL, rows.dims))
        ranked = _ranked(site, rows, everything, size, keep, descending=bool(site.keywords.get("largest", 1)))
        order = Traced(xp, ranked.indices(shape))
        if counts.axes((k, size)) and not dims.at_most(k, size):  # a k past the count is an index out of range
            order = checked(site, xp.where(xp.arange(keep) < counts.value(size), order, rows.shape[-1]), [k], size)
        results = [_picked(rows, order), order]
    sizes = (*others[:axis], k, *others[axis:])
    return [counts.padded(xp.moveaxis(result, -1, axis), sizes) for result in results]


def _picked(rows: Traced, order: Traced) -> Traced:
    """Clamping keeps the padding, and whatever a trial finds in memory, inside the rows."""
    xp = rows.xp
    places = [xp.arange(size).reshape(size, *[1] * (rows.ndim - axis - 1)) for axis, size in enumerate(order.dims)]
    places[-1] = xp.clip(order, 0, rows.shape[-1] - 1)
    coordinates = [xp.broadcast_to(place, order.dims).expr for place in places]
    return Traced(xp, operations.take(xp.builder, rows.expr, order.dims, coordinates, []))


def _ranked(site: Site, rows: Traced, passes: Traced, length: Dim, keep: Dim, *, descending: bool) -> sorting.Runs:
    builder = site.xp.builder
    if not builder.env.at_most(rows.dims[-1], dims.LARGEST_SIZE):
        raise DeclinedError("kernels sort rows of fewer than 2^31 elements")
    kernels, runs = sorting.ranking(
        builder.context.target,
        builder.env,
        site.readable(rows),
        site.readable(passes),
        site.readable(site.counts.value(length)),
        keep,
        descending=descending,
    )
    builder.launch(*kernels)
    return runs


@rule("NonMaxSuppression", always=True)
def non_max_suppression(site: Site) -> Sequence[Value]:
    xp = site.xp
    boxes = site.array(0)
    scores = site.array(1)
    if scores.ndim != 3 or boxes.ndim != 3:
        raise ValueError(f"boxes {boxes.shape} do not fit scores {scores.shape}")
    images, classes, length = site.sizes(1)
    require(not site.counts.axes((images, classes)))
    boxes = site.conformed(0, (images, length, 4), "the boxes")
    if FLOAT64 in (boxes.dtype, scores.dtype):
        raise DeclinedError("its kernel computes in float32")
    limit = site.operand(2)
    limit = np.zeros((), INT64) if limit is None else limit
    room = dims.minimum(scores.dims[2], _most_kept(site, limit))
    if not scores.expr.size or not xp.env.at_most(1, room):
        return [xp.zeros((0, 3), INT64)]
    scores = Traced(xp, site.readable(scores.astype(FLOAT32)))
    passes = xp.ones(scores.dims, BOOL) if site.operand(4) is None else scores > _threshold(site, 4)
    ranked = _ranked(site, -scores, passes, length, scores.dims[2], descending=False)
    spread = xp.broadcast_to(Traced(xp, site.readable(boxes))[:, None], (*scores.dims, 4))
    listed = selection.suppression(
        xp.builder.context.target,
        spread.expr,
        ranked,
        room,
        site.readable(site.counts.array(limit).reshape(())),
        site.readable(_threshold(site, 3)),
        centered=bool(site.keywords.get("center_point_box")),
    )
    rows, count = _counted(site, listed)
    return [site.counts.padded(rows, [count, 3])]


def _most_kept(site: Site, limit: Value) -> Dim:
    """Of one class. A box that comes after all the rows that are read need not be found."""
    most: Dim = site.array(1).dims[2]
    if isinstance(limit, np.ndarray) and limit.item() < dims.LARGEST_SIZE:
        most = int(limit.item())
    elif isinstance(limit, CountArray):
        most = site.counts.bound(limit.elements.item())
    return most if site.wanted_rows is None else dims.minimum(most, site.wanted_rows)


def _threshold(site: Site, position: int) -> Traced:
    given = site.operand(position) is not None
    return site.array(position).reshape(()).astype(FLOAT32) if given else site.xp.zeros((), FLOAT32)


@rule("RoiAlign", always=True)
def roi_align(site: Site) -> Sequence[Value]:
    xp = site.xp
    x = site.array(0)
    require(not site.counts.axes(site.sizes(0)))
    if x.ndim != 4 or len(site.sizes(2)) != 1:
        raise ValueError(f"an input {x.shape} does not fit batch indices {site.array(2).shape}")
    (count,) = site.sizes(2)
    regions = site.conformed(1, (count, 4), "the regions")
    if x.dtype == FLOAT64 or not dtypes.is_float(x.dtype) or not x.expr.size:
        raise DeclinedError("its kernel computes in float32, on an image that has pixels")
    options = site.keywords
    is_centered = options.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    pooling = selection.Pooling(
        rows=options.get("output_height", 1),
        columns=options.get("output_width", 1),
        ratio=options.get("sampling_ratio", 0),
        scale=options.get("spatial_scale", 1.0),
        centered=is_centered and options["opset"] >= 16,
        takes_maximum=options.get("mode") == "max",
    )
    sizes = (count, x.dims[1], pooling.rows, pooling.columns)
    like = Scalar(0, x.dtype, site.counts.room(sizes))
    if not like.size:
        return [Traced(xp, like)]
    like.half = x.expr.half
    like.may_overflow_fp16 = x.expr.may_overflow_fp16
    out = xp.builder.allocate(like, order=(0, 2, 3, 1))
    numbers = site.array(2).astype(INT64)
    images = checked(site, xp.where(numbers < 0, x.shape[0], numbers), [count], x.dims[0])
    kernel = selection.roi_align_kernel(
        xp.builder.context.target,
        xp.in_memory(x).expr,
        site.readable(regions),
        site.readable(images),
        site.readable(site.counts.value(count)),
        out,
        pooling,
    )
    xp.builder.launch(kernel)
    return [site.counts.padded(Traced(xp, out), sizes)]
