"""Operators that cut, join and pad tensors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.rewriter.ir.dtypes import STRING, Array
from onnx_opt.rewriter.ir.info import TRACKED_ELEMENTS, Info, NotKnownError, ints
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import as_sizes, carrying, like_first, normal_axes, normal_axis, tracked

Ints: TypeAlias = Info | Sequence[int]
"""Integers that older opsets give as an attribute, and newer ones as an input."""


def _elements(argument: Ints) -> list[Dim]:
    return argument.elements if isinstance(argument, Info) else list(argument)


def _list(argument: Value) -> list[int]:
    return list(np.asarray(argument).ravel().tolist())


def _along(axis: int, cut: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, cut)


def _position(index: Dim, size: Dim, low: int, high: Dim) -> Dim | None:
    """A Slice's start or end, counted from the front and clamped. None if its sign is unknown."""
    if isinstance(index, int) and not isinstance(size, int) and abs(index) >= dims.LARGEST_SIZE:
        return high if index > 0 else dims.minimum(low, high)
    if dims.at_most(0, index) or _grows_with(index, size):
        return dims.minimum(index, high)
    return dims.minimum(dims.maximum(index + size, low), high) if dims.at_most(index, -1) else None


def _grows_with(index: Dim, size: Dim) -> bool:
    """Whether `index` cannot be negative because `size` cannot, as with n - 1 and 2n - 1."""
    return isinstance(index, dims.Sym) and any(dims.at_most(size, k * index + k - 1) for k in (1, 2))


def slice_span(size: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim] | None:
    """The first index that a Slice takes along an axis, and how many. None if that cannot be told."""
    if step == 0:
        raise ValueError("a step is zero")
    high = size if step > 0 else size - 1
    first = _position(start, size, 0, high)
    stop = _position(end, size, 0 if step > 0 else -1, high)
    if first is None or stop is None:
        return None
    length = stop - first if step > 0 else first - stop
    return first, dims.ceil_div(length if length == size else dims.maximum(length, 0), abs(step))


def slice_cuts(
    rank: int, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Info | None = None
) -> dict[int, tuple[Dim, Dim, Dim]]:
    """The start, end and step for each axis that a Slice names."""
    firsts = _elements(starts)
    chosen = normal_axes(range(len(firsts)) if axes is None else ints(axes), rank)
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"the axes {list(chosen)} repeat")
    strides: Sequence[Dim] = [1] * len(firsts) if steps is None else steps.elements
    return dict(zip(chosen, zip(firsts, _elements(ends), strides, strict=True), strict=True))


def _is_disputed(end: Dim, step: Dim) -> bool:
    """Going backwards to the largest integer gives nothing by the specification, and all in ONNX Runtime."""
    return not isinstance(step, int) or (step < 0 and end in (2**31 - 1, 2**63 - 1))


def _slice_is_agreed(x: Info, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Info | None = None) -> bool:
    return steps is None or not any(map(_is_disputed, _elements(ends), steps.elements))


def _slice_shape(x: Info, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Info | None = None) -> Info:
    cuts = slice_cuts(x.rank, starts, ends, axes, steps)
    shape = list(x.dims)
    value = x.value
    for axis, (start, end, step) in cuts.items():
        span = None
        if isinstance(step, int) and not _is_disputed(end, step):
            span = slice_span(shape[axis], start, end, step)
        shape[axis] = span[1] if span else dims.unknown()
        if value is not None:
            static = span is not None and dims.is_static((start, end))
            value = value[_along(axis, _python_slice(value.shape[axis], start, end, step))] if static else None
    return x.reshaped(shape) if value is None else carrying(x, value)


def _python_slice(size: int, start: Dim, end: Dim, step: Dim) -> slice:
    assert isinstance(step, int)
    first, count = slice_span(size, start, end, step) or (0, 0)
    assert isinstance(first, int) and isinstance(count, int)
    if count <= 1:
        return slice(max(first, 0), max(first, 0) + count)
    stop = first + count * step
    return slice(first, stop if stop >= 0 else None, step)


@operator("Slice", shape=_slice_shape, host=["starts", "ends", "axes", "steps"], foldable=_slice_is_agreed)
def slice_(xp: XP, x: Value, starts: Value, ends: Value, axes: Value = None, steps: Value = None) -> Value:
    rank = len(x.shape)
    chosen = None if axes is None else _list(axes)
    cuts = slice_cuts(rank, _list(starts), _list(ends), chosen, None if steps is None else Info.of(steps))
    index = tuple(_python_slice(x.shape[axis], *cuts[axis]) if axis in cuts else slice(None) for axis in range(rank))
    return x[index] if cuts else x


def _part_sizes(size: Dim, given: Sequence[Dim], parts: int, uneven: bool) -> Sequence[Dim]:
    if given:
        sizes = list(as_sizes(given))
    elif uneven:
        each = dims.ceil_div(size, parts)
        sizes = [dims.minimum(each, dims.maximum(size - each * part, 0)) for part in range(parts)]
    else:
        sizes = [size // parts] * parts
    if len(sizes) != parts or (dims.is_static([size, *sizes]) and sum(sizes) != size):
        raise ValueError(f"cannot split the size {size} into {parts} parts of {sizes}")
    return sizes


def _cut(x: Value, axis: int, sizes: Sequence[Dim]) -> tuple[Value, ...]:
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(x[_along(axis, slice(start, end))] for start, end in edges)


def _split_shape(
    x: Info, split: Ints = (), *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> list[Info]:
    axis = normal_axis(axis, x.rank)
    sizes = _part_sizes(x.dims[axis], _elements(split), outputs, num_outputs is not None)
    if x.value is not None and dims.is_static(sizes):
        return [carrying(x, part) for part in _cut(x.value, axis, sizes)]
    return [x.reshaped((*x.dims[:axis], size, *x.dims[axis + 1 :])) for size in sizes]


@operator("Split", since=2, shape=_split_shape, host=["split"])
def split_(
    xp: XP, x: Value, split: Value = (), *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Value, ...]:
    axis = normal_axis(axis, len(x.shape))
    return _cut(x, axis, _part_sizes(x.shape[axis], _list(split), outputs, num_outputs is not None))


def _common_size(sizes: Sequence[Dim]) -> Dim:
    """The most telling of several sizes that must be equal."""
    known = {size for size in sizes if isinstance(size, int)}
    if len(known) > 1:
        raise ValueError(f"the sizes {sorted(known)} differ")
    return known.pop() if known else min(dict.fromkeys(sizes), key=dims.vagueness)


def _concat_shape(*inputs: Info, axis: int) -> Info:
    shapes = [x.shape for x in inputs if x.shape is not None]
    if not shapes:
        raise NotKnownError
    axis = normal_axis(axis, len(shapes[0]))
    length = sum(dims.unknown() if x.shape is None else x.shape[axis] for x in inputs)
    shape = [length if at == axis else _common_size(sizes) for at, sizes in enumerate(zip(*shapes, strict=True))]
    size = dims.volume(shape)
    if isinstance(size, int) and size <= TRACKED_ELEMENTS and any(x.value is not None for x in inputs):
        parts = [part for x in inputs if (part := tracked(x)) is not None]
        if len(parts) == len(inputs):
            return carrying(inputs[0], np.concatenate(parts, axis))
    return Info(next((x.dtype for x in inputs if x.dtype is not None), None), tuple(shape))


@operator("Concat", since=4, shape=_concat_shape)
def concat(xp: XP, *inputs: Value, axis: int) -> Value:
    return xp.concatenate(inputs, axis=normal_axis(axis, len(inputs[0].shape)))


def pad_widths(rank: int, pads: Sequence[Dim], axes: Sequence[int] | None) -> list[tuple[Dim, Dim]]:
    """What a Pad adds before and after each axis."""
    chosen = normal_axes(range(rank) if axes is None else axes, rank)
    widths = dict(zip(chosen, zip(pads[: len(chosen)], pads[len(chosen) :], strict=True), strict=True))
    return [widths.get(axis, (0, 0)) for axis in range(rank)]


def _pad_shape(x: Info, pads: Ints, constant_value: Info | None = None, axes: Info | None = None, **_: object) -> Info:
    widths = pad_widths(x.rank, _elements(pads), None if axes is None else ints(axes))
    return x.reshaped(as_sizes([size + before + after for size, (before, after) in zip(x.dims, widths, strict=True)]))


def _pad_is_agreed(x: Info, pads: Ints, *_: Info | None, mode: str = "constant", value: float = 0.0) -> bool:
    """Runtimes differ on whether cropping comes before or after padding."""
    return mode == "constant" or all(dims.at_most(0, width) for width in _elements(pads))


@operator("Pad", since=2, shape=_pad_shape, host=["pads", "axes"], foldable=_pad_is_agreed)
def pad(
    xp: XP,
    x: Value,
    pads: Value,
    constant_value: Value = None,
    axes: Value = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Value:
    pairs: Any = pad_widths(len(x.shape), _list(pads), None if axes is None else _list(axes))
    if xp is np and x.size and min(itertools.chain(*pairs), default=-1) >= 0:
        return _pad_on_host(
            x, pairs, mode, value if constant_value is None or not constant_value.size else constant_value
        )
    widths = np.array(pairs, int)
    if not widths.any():
        return x
    if mode == "constant":
        fill = "" if x.dtype == STRING else np.array(value).astype(x.dtype)[()]
        added = np.maximum(widths, 0).tolist()
        given = constant_value is not None and constant_value.size
        if given and isinstance(constant_value, np.ndarray):
            fill = constant_value.ravel()[0]
        elif given:  # only the device knows it
            inside = xp.pad(xp.ones(x.shape, bool), added, constant_values=False)
            return _crop(xp.where(inside, xp.pad(x, added), constant_value.ravel()[0]), widths)
        return _crop(xp.pad(x, added, constant_values=fill), widths)
    x = _crop(x, widths)
    for axis, (before, after) in enumerate(np.maximum(widths, 0).tolist()):
        if before or after:
            x = xp.take(x, xp.asarray(_sources(x.shape[axis], before, after, mode)), axis=axis)
    return x


def _pad_on_host(x: Array, widths: Sequence[Any], mode: str, fill: Value) -> Array:
    """np.pad takes tens of microseconds to begin, which a small model cannot spare."""
    if mode != "constant":
        for axis, (before, after) in enumerate(widths):
            if before or after:
                x = x.take(_remembered_sources(x.shape[axis], before, after, mode), axis=axis)
        return x
    pairs = list(zip(x.shape, widths, strict=True))
    y = np.empty([before + size + after for size, (before, after) in pairs], x.dtype)
    y[...] = "" if x.dtype == STRING and isinstance(fill, float) else np.ravel(fill)[:1].astype(x.dtype)
    y[tuple([slice(before, before + size) for size, (before, _) in pairs])] = x
    return y


def _sources(size: int, before: int, after: int, mode: Any) -> Array:
    """For each place along a padded axis, the place that it copies."""
    if mode not in ("reflect", "edge", "wrap"):
        raise ValueError(f"unknown padding mode {mode!r}")
    return np.pad(np.arange(size), (before, after), mode)


_remembered_sources = functools.lru_cache(maxsize=16)(_sources)


def _crop(x: Value, widths: Value) -> Value:
    cuts = np.maximum(-widths, 0)
    if (cuts.sum(axis=1) > x.shape).any():
        raise ValueError(f"cannot crop {cuts.tolist()} from the shape {x.shape}")
    if not cuts.any():
        return x
    return x[tuple(slice(before, size - after) for size, (before, after) in zip(x.shape, cuts.tolist(), strict=True))]


@operator("Trilu", shape=like_first, host=["k"])
def trilu(xp: XP, x: Value, k: Value = None, *, upper: int = 1) -> Value:
    rows, columns = x.shape[-2:]
    offsets = xp.arange(columns) - xp.arange(rows).reshape((rows, 1))
    diagonal = 0 if k is None else k.item()
    return xp.where(offsets >= diagonal if upper else offsets <= diagonal, x, xp.zeros((), x.dtype))
