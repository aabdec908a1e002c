"""Operators that take sizes as operands, which may be symbolic."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Sym
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.rewriter.ops.shape_rules import normal_axes, normal_axis
from onnx_opt.rewriter.ops.tensor import ranges, slicing
from onnx_opt.runtime.cuda.ir.expressions import DeclinedError
from onnx_opt.runtime.cuda.ir.program import SizeArray
from onnx_opt.runtime.cuda.ir.sizes import fixed, is_real, total
from onnx_opt.runtime.cuda.lowering import operations
from onnx_opt.runtime.cuda.lowering.arrays import Traced
from onnx_opt.runtime.cuda.lowering.host import elements_of, holding, pinned
from onnx_opt.runtime.cuda.lowering.namespace import Tracer
from onnx_opt.runtime.cuda.lowering.registry import lowering
from onnx_opt.runtime.cuda.lowering.sizes import as_shape, shown


@lowering("Shape")
def shape_of(xp: Tracer, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return holding(xp.traced(x).dims[start:end])


@lowering("Size")
def size_of(xp: Tracer, x: Value) -> Value:
    return holding(dims.volume(xp.traced(x).dims))


@lowering("Reshape")
def reshape(xp: Tracer, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    x = xp.traced(x)
    wanted = elements_of(shape)
    sizes: list[Dim] = []
    for axis, size in enumerate(wanted):
        if xp.env.at_most(1, size):
            sizes.append(size)
        elif xp.env.equal(size, 0):
            sizes.append(0 if allowzero else x.dims[axis])
        elif xp.env.equal(size, -1) and -1 not in sizes:
            sizes.append(-1)
        else:
            raise ValueError(f"{list(shown(xp.env, wanted))} is not a shape")
    return x.reshape(sizes)


@lowering("Squeeze")
def squeeze(xp: Tracer, x: Value, axes: Value = ()) -> Value:
    x = xp.traced(x)
    named = normal_axes(elements_of(pinned(xp.env, axes)), x.ndim)
    dropped = [axis for axis in named or range(x.ndim) if xp.env.equal(x.dims[axis], 1)]
    if len(dropped) < len(named):
        raise ValueError(f"cannot squeeze axes {list(named)} of shape {x.shape}")
    return x.reshape([size for axis, size in enumerate(x.dims) if axis not in dropped])


@lowering("Expand")
def expand(xp: Tracer, x: Value, shape: Value) -> Value:
    wanted = as_shape(xp.env, elements_of(shape))
    result = operations.broadcast_shapes(xp.env, [xp.traced(x).dims, wanted])
    xp.broadcast_to(xp.zeros(wanted), result)  # the requested shape must fit too
    return xp.broadcast_to(x, result)


@lowering("ConstantOfShape")
def constant_of_shape(xp: Tracer, shape: Value, *, value: Array | None = None) -> Value:
    return xp.full(elements_of(shape), np.zeros((), FLOAT32) if value is None else value.reshape(()))


@lowering("Tile")
def tile(xp: Tracer, x: Value, repeats: Value) -> Value:
    x = xp.traced(x)
    pairs = list(zip(elements_of(repeats), x.dims, strict=True))
    spread = x.reshape([part for _, size in pairs for part in (1, size)])
    repeated = xp.broadcast_to(spread, [part for pair in pairs for part in pair])
    return repeated.reshape([count * size for count, size in pairs])


@lowering("Range")
def arithmetic_range(xp: Tracer, start: Value, limit: Value, delta: Value, **attributes: Any) -> Value:
    bounds = [element for value in (start, limit, delta) for element in elements_of(value)]
    is_whole = all(not is_real(each) if isinstance(each, Sym) else float(each).is_integer() for each in bounds)
    is_symbolic = isinstance(start, SizeArray) or isinstance(limit, SizeArray)
    if not (is_symbolic and is_whole) or bounds[2] == 0:
        return ranges.arithmetic_range(xp, *(pinned(xp.env, value) for value in (start, limit, delta)), **attributes)
    return xp.arange(*(each if isinstance(each, Sym) else int(each) for each in bounds), dtype=start.dtype)


@lowering("Slice")
def slice_(xp: Tracer, x: Value, starts: Value, ends: Value, axes: Value = None, steps: Value = None) -> Value:
    x = xp.traced(x)
    named = None if axes is None else elements_of(pinned(xp.env, axes))
    cuts = slicing.slice_cuts(x.ndim, elements_of(starts), elements_of(ends), named)
    strides = [1] * len(cuts) if steps is None else elements_of(pinned(xp.env, steps))
    index = [slice(None)] * x.ndim
    for (axis, (start, end, _)), step in zip(cuts.items(), strides, strict=True):
        size = x.dims[axis]
        # Going backwards from before the first element, ONNX takes that element and Python takes none.
        if step < 0 and size != 0 and xp.env.at_most(start, -1) and xp.env.at_most(start + size, -1):
            start = 0
        index[axis] = slice(start, end, step)
    return x[tuple(index)]


@lowering("Split")
def split(
    xp: Tracer, x: Value, split: Value = (), *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Value, ...]:
    x = xp.traced(x)
    axis = normal_axis(axis, x.ndim)
    size = x.dims[axis]
    lengths: list[Dim] = elements_of(split)
    if not lengths and num_outputs is None:
        lengths = [size // outputs] * outputs
    elif not lengths:
        each = dims.ceil_div(size, outputs)
        edges = [xp.env.minimum(each * part, size) for part in range(outputs)]
        lengths = [end - start for start, end in itertools.pairwise([*edges, size])]
    lengths = list(as_shape(xp.env, lengths))
    if len(lengths) != outputs or not xp.env.equal(total(lengths), size):
        raise ValueError(f"cannot split the size {x.shape[axis]} into {outputs} parts of {shown(xp.env, lengths)}")
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(x.narrow(axis, start, length) for start, length in zip(starts, lengths, strict=False))


@lowering("Trilu")
def trilu(xp: Tracer, x: Value, k: Value = None, *, upper: int = 1) -> Value:
    rows, columns = x.shape[-2:]
    offsets = xp.arange(columns) - xp.arange(rows).reshape((rows, 1))
    diagonal = 0 if k is None else elements_of(k)[0]
    return xp.where(offsets >= diagonal if upper else offsets <= diagonal, x, xp.zeros((), x.dtype))


@lowering("Pad")
def pad(
    xp: Tracer,
    x: Value,
    pads: Value,
    constant_value: Value = None,
    axes: Value = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Value:
    x = xp.traced(x)
    widths = slicing.pad_widths(x.ndim, elements_of(pads), None if axes is None else elements_of(pinned(xp.env, axes)))
    if all(pair == (0, 0) for pair in widths):
        return x
    if mode == "constant":
        if constant_value is None or not constant_value.size:
            return xp.pad(x, widths, constant_values=np.array(value).astype(x.dtype))
        if isinstance(constant_value, np.ndarray):
            return xp.pad(x, widths, constant_values=constant_value.ravel()[0])
        inside = xp.pad(xp.ones(x.dims, bool), widths, constant_values=False)
        return xp.where(inside, xp.pad(x, widths), constant_value.ravel()[0])
    if mode not in ("reflect", "edge", "wrap"):
        raise ValueError(f"unknown padding mode {mode!r}")
    for axis, (before, after) in enumerate(widths):
        cropped = [xp.env.maximum(-width, 0) for width in (before, after)]
        x = x.narrow(axis, cropped[0], xp.env.extent(x.dims[axis] - total(cropped)))
        added = [before + cropped[0], after + cropped[1]]
        if added != [0, 0]:
            x = _extended(xp, x, axis, added, mode)
    return x


def _extended(xp: Tracer, x: Traced, axis: int, added: list[Dim], mode: Any) -> Traced:
    size = x.dims[axis]
    if size == 0:
        raise DeclinedError("an empty axis has nothing to repeat")
    if dims.is_static((size, *added)):
        return xp.take(x, np.pad(np.arange(fixed(size)), [*map(fixed, added)], mode), axis)
    sources = xp.arange(-added[0], size + added[1])
    if mode == "wrap":
        sources = xp.in_memory(sources % size)
    elif mode == "reflect":
        period = xp.env.maximum(2 * size - 2, 1)
        folded = sources % period
        sources = xp.in_memory(xp.where(folded < size, folded, xp.subtract(period, folded)))
    return xp.take(x, sources, axis, mode="clip")
