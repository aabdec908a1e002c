"""Operators that read, change or make the shapes of padded tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Shape, Sym
from onnx_opt.rewriter.ir.dtypes import INT64
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.rewriter.ops.shape_rules import normal_axes
from onnx_opt.rewriter.ops.tensor.slicing import pad_widths
from onnx_opt.runtime.cuda.codegen.joining import Part, join_kernel, running_totals_kernel
from onnx_opt.runtime.cuda.codegen.routines import scratch
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import Load, Scalar
from onnx_opt.runtime.cuda.ir.sizes import atoms_of, total
from onnx_opt.runtime.cuda.lowering import host, operations
from onnx_opt.runtime.cuda.lowering.arrays import Traced
from onnx_opt.runtime.cuda.lowering.padded.counts import NeededOnHostError, sizes_of
from onnx_opt.runtime.cuda.lowering.padded.rows import counted_broadcast
from onnx_opt.runtime.cuda.lowering.padded.rules import Site, require, rule
from onnx_opt.runtime.cuda.schedule.choices import only

# A kernel's arguments are limited to 4 KB.
_PARTS_OF_A_KERNEL = 8
_TERMS_OF_A_KERNEL = 64


@rule("Shape")
def shape_of(site: Site) -> Sequence[Value]:
    return [site.counts.holding(site.sizes(0)[site.keywords.get("start", 0) : site.keywords.get("end")], INT64)]


@rule("Size")
def size_of(site: Site) -> Sequence[Value]:
    return [site.counts.holding(dims.volume(site.sizes(0)), INT64)]


@rule("Transpose")
def transpose(site: Site) -> Sequence[Value]:
    sizes = site.sizes(0)
    order = site.keywords.get("perm") or range(len(sizes))[::-1]
    return [site.carrying(site.lowered()[0], [sizes[axis] for axis in order])]


@rule("Squeeze")
def squeeze(site: Site) -> Sequence[Value]:
    sizes = site.sizes(0)
    axes = normal_axes(site.integers(1, "axes"), len(sizes))
    if not axes:
        require(dims.is_static(sizes))
        return site.lowered()
    require(all(sizes[axis] == 1 for axis in axes))
    return [_reshaped(site, [size for axis, size in enumerate(sizes) if axis not in axes])]


@rule("Unsqueeze")
def unsqueeze(site: Site) -> Sequence[Value]:
    sizes = list(site.sizes(0))
    named = site.integers(1, "axes")
    for axis in sorted(normal_axes(named, len(sizes) + len(named))):
        sizes.insert(axis, 1)
    return [_reshaped(site, sizes)]


@rule("Flatten")
def flatten(site: Site) -> Sequence[Value]:
    sizes = site.sizes(0)
    axis = site.keywords.get("axis", 1)
    return [_reshaped(site, [dims.volume(sizes[:axis]), dims.volume(sizes[axis:])])]


@rule("Reshape")
def reshape(site: Site) -> Sequence[Value]:
    old = site.sizes(0)
    new = site.numbers(1, "shape")
    if not site.keywords.get("allowzero"):
        new = [old[axis] if size == 0 else size for axis, size in enumerate(new)]
        # A count of zero would copy the input's size. Where it is the only one, that does no harm or is an error.
        moved = [axis for axis in site.counts.axes(new) if old[axis : axis + 1] != (new[axis],)]
        require(not moved or (len(site.counts.axes(old)) == len(site.counts.axes(new)) == 1 and -1 not in new))
    if -1 in new:
        rest = dims.exact_quotient(dims.volume(old), dims.volume(size for size in new if size != -1))
        if rest is None or new.count(-1) > 1:
            raise NeededOnHostError
        new[new.index(-1)] = rest
    return [_reshaped(site, new)]


def _reshaped(site: Site, new: Sequence[Dim]) -> Value:
    """Axes can be merged or split where only the slowest of them has padding."""
    counts = site.counts
    old = site.sizes(0)
    for sources, targets in movement.matching_groups(old, tuple(new)):
        before = [old[axis] for axis in sources]
        after = [new[axis] for axis in targets]
        require(dims.volume(before) == dims.volume(after) and not counts.axes([*before[1:], *after[1:]]))
        require(dims.volume(counts.room(before)) == dims.volume(counts.room(after)))
    return counts.padded(site.array(0).reshape(counts.room(new)), new)


@rule("Expand")
def expand(site: Site) -> Sequence[Value]:
    wanted = site.numbers(1)
    sizes = counted_broadcast(site, [site.sizes(0), tuple(wanted)])
    return [site.carrying(site.lowered({1: host.holding(site.counts.room(wanted))})[0], sizes)]


@rule("ConstantOfShape")
def constant_of_shape(site: Site) -> Sequence[Value]:
    sizes = site.numbers(0)
    return [site.carrying(site.lowered({0: host.holding(site.counts.room(sizes))})[0], sizes)]


@rule("Tile")
def tile(site: Site) -> Sequence[Value]:
    pairs = list(zip(site.numbers(1), site.sizes(0), strict=True))
    require(all(repeats == 1 or not site.counts.is_counted(size) for repeats, size in pairs))
    (result,) = site.lowered({1: host.holding(site.counts.room(repeats for repeats, _ in pairs))})
    return [site.carrying(result, [repeats * size for repeats, size in pairs])]


@rule("Range")
def arithmetic_range(site: Site) -> Sequence[Value]:
    dtype = site.inputs[0].dtype
    require(dtypes.is_integer(dtype))
    (start,) = site.numbers(0)
    (limit,) = site.numbers(1)
    (step,) = site.integers(2)
    length = dims.maximum(dims.ceil_div(limit - start if step > 0 else start - limit, abs(step)), 0)
    positions = site.xp.arange(*site.counts.room([length])) * step + site.counts.value(start)
    return [site.counts.padded(positions.astype(dtype), [length])]


@rule("Slice")
def slice_(site: Site) -> Sequence[Value]:
    sizes = list(site.sizes(0))
    starts = site.numbers(1, "starts")
    axes = normal_axes(site.integers(3, "axes") or range(len(starts)), len(sizes))
    steps = site.integers(4) or [1] * len(starts)
    if not site.counts.axes([*starts, *site.numbers(2, "ends"), *(sizes[axis] for axis in axes)]):
        return [site.carrying(site.lowered()[0], sizes)]
    x = site.array(0)
    for axis, start, end, step in zip(axes, starts, site.numbers(2, "ends"), steps, strict=True):
        require(step > 0)
        first = _position(start, sizes[axis])
        stop = dims.minimum(_position(end, sizes[axis]), sizes[axis])
        sizes[axis] = dims.maximum(dims.ceil_div(stop - first, step), 0)
        x = window(site, x, axis, first, sizes[axis], step)
    return [site.counts.padded(x, sizes)]


def _position(index: Dim, size: Dim) -> Dim:
    if dims.at_most(0, index):
        return size if dims.at_most(dims.LARGEST_SIZE, index) else index
    require(dims.at_most(index, -1))
    return dims.maximum(size + index, 0)


def window(site: Site, x: Traced, axis: int, first: Dim, length: Dim, step: int = 1) -> Traced:
    """Room for `length` elements along the axis, from `first` on."""
    (room,) = site.counts.room([length])
    if not site.counts.is_counted(first) and (not room or dims.at_most(first + (room - 1) * step + 1, x.dims[axis])):
        return x[(*[slice(None)] * axis, slice(first, first + room * step, step))]
    return site.xp.take(x, site.xp.arange(room) * step + site.counts.value(first), axis, mode="clip")


@rule("Pad")
def pad(site: Site) -> Sequence[Value]:
    xp = site.xp
    counts = site.counts
    sizes = list(site.sizes(0))
    widths = pad_widths(len(sizes), site.numbers(1, "pads"), site.integers(3) or None)
    changed = [axis for axis, pair in enumerate(widths) if pair != (0, 0)]
    if not any(counts.axes((sizes[axis], *widths[axis])) for axis in changed):
        return [site.carrying(site.lowered()[0], sizes)]
    require(site.keywords.get("mode", "constant") == "constant")
    x = site.array(0)
    has_fill = site.operand(2) is not None and 0 not in site.sizes(2)
    fill = site.array(2).reshape(()) if has_fill else np.array(site.keywords.get("value", 0)).astype(x.dtype)
    for axis in changed:
        before, after = widths[axis]
        (room,) = counts.room([sizes[axis] + before + after])
        sources = xp.arange(room) - counts.value(before)
        is_inside = (sources >= 0) & (sources < counts.value(sizes[axis]))
        x = xp.where(is_inside.reshape(room, *[1] * (x.ndim - axis - 1)), xp.take(x, sources, axis, mode="clip"), fill)
        sizes[axis] += before + after
    return [counts.padded(x, sizes)]


@rule("Split")
def split(site: Site) -> Sequence[Value]:
    sizes = site.sizes(0)
    axis = site.axis(0)
    lengths = site.numbers(1, "split")
    if not site.counts.axes([sizes[axis], *lengths]):
        return [site.carrying(result, sizes) for result in site.lowered()]
    require(len(lengths) == len(site.node.outputs) and _joined_size(site, lengths) == sizes[axis])
    return [
        site.counts.padded(window(site, site.array(0), axis, first, length), _with(sizes, axis, length))
        for first, length in zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
    ]


@rule("Concat")
def concat(site: Site) -> Sequence[Value]:
    counts = site.counts
    axis = site.axis(1)
    shapes = [sizes_of(value) for value in site.inputs]
    lengths = [shape[axis] for shape in shapes]
    for sizes in zip(*(_with(shape, axis, 1) for shape in shapes), strict=True):
        require(not counts.axes(sizes) or len(set(sizes)) == 1)
    if not counts.axes(lengths):
        return [site.carrying(site.lowered()[0], shapes[0])]
    sizes = _with(shapes[0], axis, _joined_size(site, lengths))
    room = counts.room(sizes)
    builder = site.xp.builder
    exprs = [site.readable(counts.array(value)) for value in site.inputs]
    like = Scalar(0, exprs[0].dtype, room)
    like.half = any(expr.half for expr in exprs)
    like.may_overflow_fp16 = any(expr.may_overflow_fp16 for expr in exprs)
    out = builder.allocate(like)
    edges = itertools.pairwise(_edges(site, lengths))
    parts = [
        Part(operations.conformed(builder, expr, _with(room, axis, expr.shape[axis]), "each part"), *span)
        for expr, span in zip(exprs, edges, strict=True)
        if expr.size
    ]
    for first in range(0, len(parts), _PARTS_OF_A_KERNEL):
        kernel = join_kernel(parts[first : first + _PARTS_OF_A_KERNEL], out, axis)
        builder.add(only(kernel, reads=set(kernel.reads)))
    return [counts.padded(Traced(site.xp, out), sizes)]


def _joined_size(site: Site, lengths: Sequence[Dim]) -> Dim:
    """A sum of many counts becomes a count of its own, which kernels need not add up again."""
    key = ("sum", total(lengths))
    if len(site.counts.axes(Sym({(atom,): 1}) for atom in set(atoms_of(key[1])))) < 2:
        return key[1]
    if key not in site.counts.known:
        end = Traced(site.xp, _edges(site, lengths)[-1])
        site.counts.known[key] = site.counts.new(end, total(site.counts.room(lengths)))
    size: Dim = site.counts.known[key]
    return size


def _edges(site: Site, lengths: Sequence[Dim]) -> list[Load]:
    """Where each part starts, and where the last ends."""
    key = ("edges", *lengths)
    if key not in site.counts.known:
        edges: list[Load] = []
        for first in range(0, len(lengths), _TERMS_OF_A_KERNEL):
            terms = [site.counts.value(length).expr for length in lengths[first : first + _TERMS_OF_A_KERNEL]]
            table = scratch(INT64, len(terms) + 1)
            site.xp.builder.launch(running_totals_kernel(edges.pop() if edges else Scalar(0, INT64), terms, table))
            edges += [table.moved((), (), at) for at in range(len(terms) + 1)]
        site.counts.known[key] = edges
    found: list[Load] = site.counts.known[key]
    return found


def _with(sizes: Sequence[Dim], axis: int, size: Dim) -> Shape:
    return (*sizes[:axis], size, *sizes[axis + 1 :])
