"""Convolutions and pools. Channels come last in memory, whatever the order of the axes."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array, DType
from onnx_opt.rewriter.ops.nn.windows import Windows
from onnx_opt.runtime.cuda.codegen.products import COLUMN_GROUP, Halo, Operands
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import HALVES, Apply, Expr, Gather, Load, Reduce, Scalar
from onnx_opt.runtime.cuda.ir.guards import ShapeEnv
from onnx_opt.runtime.cuda.ir.launches import Activation, ConvCall
from onnx_opt.runtime.cuda.ir.sizes import ceil_div, dense_strides, divides, fixed, round_up
from onnx_opt.runtime.cuda.ir.weights import is_normal, is_weight, repacked
from onnx_opt.runtime.cuda.lowering import matmul, operations, reductions
from onnx_opt.runtime.cuda.lowering.builder import Builder
from onnx_opt.runtime.cuda.lowering.operands import aligned, operand_type, uses_tf32
from onnx_opt.runtime.cuda.lowering.sizes import as_shape
from onnx_opt.runtime.cuda.schedule.alignment import chunk_of
from onnx_opt.runtime.cuda.schedule.products import Product

_MOST_MERGED_CHANNELS = 128
_LEAST_STEM_SIDE = 5
_LEAST_STEM_ELEMENTS = 2**19
_MOST_POOLED_CELLS = 64
"""One thread takes up to this many."""
_FEW_POOLED_RESULTS = 2**16


@dataclass(frozen=True)
class Geometry:
    """Where windows lie in a tensor whose sizes fit them."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    output: Shape

    @staticmethod
    def of(env: ShapeEnv, windows: Windows) -> Geometry:
        for size, count, span in zip(windows.sizes, windows.output, windows.spans, strict=True):
            if size != 0 and not env.at_most(1, count):
                raise ValueError(f"a window of {span} does not fit a size of {env.hint(size)}")
        output = as_shape(env, windows.output)
        return Geometry(windows.kernel, windows.strides, windows.dilations, windows.before, output)

    def separated(self, axis: int, sizes: Shape) -> tuple[Geometry, Geometry]:
        """The windows along this axis alone, and those along the others in what that leaves."""
        rank = len(sizes)
        single = ((1,) * rank, (1,) * rank, (1,) * rank, (0,) * rank, sizes)

        def mixed(along: tuple[Any, ...], across: tuple[Any, ...]) -> Geometry:
            return Geometry(*((*b[:axis], a[axis], *b[axis + 1 :]) for a, b in zip(along, across, strict=True)))

        own = (self.kernel, self.strides, self.dilations, self.before, self.output)
        return mixed(own, single), replace(mixed(single, own), output=self.output)

    def after(self, sizes: Shape) -> Shape:
        axes = zip(sizes, self.kernel, self.strides, self.dilations, self.before, self.output, strict=True)
        return tuple(
            dims.maximum(0, (count - 1) * stride + (cells - 1) * gap + 1 - before - size)
            for size, cells, stride, gap, before, count in axes
        )


def channels_last(expr: Expr) -> Expr:
    return movement.transpose(expr, [0, *range(2, len(expr.shape)), 1])


def channels_first(expr: Expr) -> Expr:
    return movement.transpose(expr, [0, len(expr.shape) - 1, *range(1, len(expr.shape) - 1)])


def pool(builder: Builder, x: Expr, geometry: Geometry, function: Any, fill: float) -> Expr:
    """A large window is taken one axis at a time, which reads less and gives more threads work."""
    spanned = [axis for axis, cells in enumerate(geometry.kernel) if cells > 1]
    is_large = math.prod(geometry.kernel) > _MOST_POOLED_CELLS
    if is_large and len(spanned) > 1:
        first, geometry = geometry.separated(spanned[0], x.shape[2:])
        lines = pool(builder, x, first, function, fill)
        stored = builder.copy(lines, lines.dtype if function == "add" else None, movement.memory_order(lines))
        result = pool(builder, stored, geometry, function, fill)
        result.half |= x.half
        return result
    shape = (*x.shape[:2], *geometry.output, *geometry.kernel)
    cost = operations.CHEAP * (4 if geometry.strides == geometry.kernel else 1)
    sources: list[movement.Source] = [(0, 1), (1, 1), *_moves(geometry.strides, 2), *_moves(geometry.dilations, 2)]
    cells = _cells(operations.movable(builder, x, cost), shape, sources, [0, 0, *(-p for p in geometry.before)], fill)
    kept = len(shape) - len(geometry.kernel)
    if is_large and builder.env.hint(dims.volume(shape[:kept])) < _FEW_POOLED_RESULTS:
        return reductions.reduce(builder, function, cells, range(kept, len(shape)))
    return Reduce(function, cells, len(geometry.kernel), window=True)


def convolve(builder: Builder, x: Expr, w: Expr, groups: int, geometry: Geometry, dtype: DType) -> Expr:
    """Sums of `dtype`, with zeros as padding and no bias."""
    x_type = operand_type(builder, x)
    filters, channels = w.shape[:2]
    rows = x.shape[0] * dims.volume(geometry.output)
    merged = _groups_to_merge(builder, w, groups, x_type)
    has_library = _has_library(x, x_type, groups, channels) and not (builder.sums_may_overflow and x_type in HALVES)
    is_tiled = matmul.has_own_kernel(builder, x_type, rows, w) or (x_type == FLOAT32 and not has_library)
    has_kernel = is_tiled and (groups == 1 or divides(chunk_of(x_type), merged * channels))
    if (groups > 1 and channels == 1) or matmul.is_short(dims.volume(w.shape[1:])):
        return _by_reduction(builder, x, w, groups, geometry, dtype)
    is_pointwise = groups == 1 and {*geometry.kernel, *geometry.strides} == {1} and x.shape[2:] == geometry.output
    if not (is_pointwise or has_kernel or has_library):
        builder.note(f"convolutions of {x_type} with groups of {channels} channels have no tiled kernel here")
        return _by_reduction(builder, x, w, groups, geometry, dtype)
    x = channels_last(x)
    w = channels_last(w)
    if is_pointwise:
        result = matmul.rows_by_matrix(builder, x, operations.reshape(builder, w, (1, filters, channels)), dtype)
    else:
        result = _planned(
            builder, x, w, groups, geometry, dtype, merged=merged, has_kernel=has_kernel, has_library=has_library
        )
    return channels_first(operations.reshape(builder, result, (x.shape[0], *geometry.output, filters)))


def _has_library(x: Expr, dtype: DType, groups: int, channels: Dim) -> bool:
    # cuDNN 9.19 takes 16-bit groups of four channels in pairs, and reads past the weights of an odd one.
    overruns = dtype in HALVES and channels == 4 and groups % 2 == 1 and groups > 1
    return dtype in (*HALVES, FLOAT32) and len(x.shape) <= 5 and dims.is_static(x.shape) and not overruns


def convolve_transposed(builder: Builder, x: Expr, w: Load, groups: int, undone: Windows) -> Expr:
    """One ordinary convolution gives each phase of the strides as channels of its own, which are then interleaved."""
    strides = undone.strides
    rank = len(strides)
    filters = w.shape[1] * groups
    taps = tuple(ceil_div(span, stride) for span, stride in zip(undone.spans, strides, strict=True))

    def by_phase(values: Array) -> Array:
        spread = np.zeros((*values.shape[:2], *(t * s for t, s in zip(taps, strides, strict=True))), values.dtype)
        cells = (slice(0, span, gap) for span, gap in zip(undone.spans, undone.dilations, strict=True))
        spread[(slice(None), slice(None), *cells)] = values
        split = spread.reshape(
            groups, -1, values.shape[1], *(n for pair in zip(taps, strides, strict=True) for n in pair)
        )
        flipped = np.flip(split, tuple(range(3, split.ndim, 2)))
        ordered = flipped.transpose(0, *range(4, split.ndim, 2), 2, 1, *range(3, split.ndim, 2))
        return ordered.reshape(-1, values.shape[0] // groups, *taps)

    weights = builder.context.weights.rearranged(w, ("phases", groups, strides, undone.dilations), by_phase)
    sizes = as_shape(builder.env, undone.sizes)
    before = undone.before
    reaches = (size + cells for size, cells in zip(sizes, before, strict=True))
    steps = as_shape(builder.env, map(dims.ceil_div, reaches, strides))
    geometry = Geometry(taps, (1,) * rank, (1,) * rank, tuple(count - 1 for count in taps), steps)
    phases = convolve(builder, x, weights, groups, geometry, x.dtype)
    split = operations.reshape(builder, phases, (x.shape[0], groups, *strides, w.shape[1], *steps))
    interleaved = [axis for each in range(rank) for axis in (3 + rank + each, 2 + each)]
    whole = (x.shape[0], *(count * stride for count, stride in zip(steps, strides, strict=True)), filters)
    y = operations.reshape(builder, movement.transpose(split, [0, *interleaved, 1, 2 + rank]), whole)
    y = operations.movable(builder, y)
    return channels_first(
        movement.remap(y, (x.shape[0], *sizes, filters), movement.identity(rank + 2), [0, *before, 0])
    )


def _planned(
    builder: Builder,
    x: Expr,
    w: Expr,
    groups: int,
    geometry: Geometry,
    dtype: DType,
    *,
    merged: int,
    has_kernel: bool,
    has_library: bool,
) -> Load:
    x_type = operand_type(builder, x)
    w_type = operand_type(builder, w)
    chunk = chunk_of(x_type)
    filters = w.shape[0]
    tf32 = uses_tf32(builder, w)
    if has_kernel and is_weight(w) and max(blocks := _pixel_blocks(builder, x, groups, geometry, x_type)) > 1:
        image, weights, geometry = _packed(builder, x, w, geometry, blocks, x_type, w_type)
    else:
        if has_kernel:
            image = aligned(builder, x, x_type)
        else:
            image = x if isinstance(x, Load) and _is_dense(x, x_type) else builder.copy(x, x_type)
        padded_channels = round_up(w.shape[-1], chunk) if has_kernel and groups == 1 else w.shape[-1]
        if isinstance(w, Load) and is_weight(w):
            weights = _filters(w, "filters", w_type, (*w.shape[1:-1], padded_channels), lambda values: values)
        else:
            longer = movement.padded_axis(operations.movable(builder, w), len(w.shape) - 1, padded_channels)
            weights = builder.copy(longer, w_type)
    own_weights = _merged(w, groups, merged, w_type) if merged > 1 else weights
    groups //= merged
    channels = own_weights.shape[-1]
    rank = len(geometry.kernel)
    batch = image.shape[0]
    shape = (groups, batch, *geometry.output, *geometry.kernel, channels)
    sources: list[movement.Source] = [
        (rank + 1, channels),
        (0, 1),
        *_moves(geometry.strides, 1),
        *_moves(geometry.dilations, 1),
        (rank + 1, 1),
    ]
    unfolded = _cells(image, shape, sources, [0, *(-cells for cells in geometry.before), 0], 0)
    matrix = movement.reshape(own_weights, (groups, filters // groups, dims.volume(own_weights.shape[1:])))
    assert matrix is not None

    def library(
        first: Load, out: Load, bias: Load | None, residual: Load | None, activation: Activation
    ) -> ConvCall | None:
        if not _is_dense(out, x_type):
            return None
        result = (batch, *geometry.output, filters)

        def as_image(view: Load, sizes: Shape) -> Any:
            return channels_first(view.moved(sizes, dense_strides(sizes), view.offset))

        return ConvCall(
            a=as_image(first, first.shape),
            b=as_image(weights, weights.shape),
            out=as_image(out, result),
            bias=bias and as_image(bias, (*[1] * (rank + 1), filters)),
            residual=residual and as_image(residual, result),
            activation=activation,
            tf32=tf32,
            strides=geometry.strides,
            dilations=geometry.dilations,
            before=tuple(map(fixed, geometry.before)),
            after=tuple(map(fixed, geometry.after(first.shape[1:-1]))),
        )

    overlapping = math.prod(geometry.kernel) > math.prod(geometry.strides)
    operands = Operands(
        unfolded, matrix, rank + 1, x_type, grouped=True, overlapping=overlapping, tf32=tf32, merged=merged
    )
    if x_type == FLOAT32 and has_kernel and not tf32:
        operands = replace(operands, b_is_normal=is_normal(w))
    if rank in (2, 3) and set(geometry.strides) == {1} and math.prod(geometry.kernel[-2:]) > 1 and is_weight(w):
        operands = replace(operands, halo=Halo(image, geometry.kernel, geometry.dilations, geometry.before))
    product = Product(
        operands=operands,
        rows=batch * dims.volume(geometry.output),
        columns=filters,
        pitch=filters,
        sum_type=x_type if dtypes.is_float(dtype) else dtype,
        has_own_kernel=has_kernel,
        library=library if has_library else None,
        first=image if _is_dense(image, x_type) else Apply("cast", image.dtype, image),
        library_first=False,
    )
    return matmul.pending(builder, product, dtype)


def _groups_to_merge(builder: Builder, w: Expr, groups: int, dtype: DType) -> int:
    """Thin groups fill neither a load nor a tile, so several become one, with zeros between their weights.

    An infinity then spoils its neighbours' results too, which only a Session of lower precision accepts.
    """
    if groups == 1 or not is_weight(w) or not (dtypes.is_integer(dtype) or dtype == builder.narrow):
        return 1
    filters = fixed(w.shape[0]) // groups
    channels = fixed(w.shape[1])
    most = max(_MOST_MERGED_CHANNELS // channels, 1)
    counts = [n for n in range(1, most + 1) if groups % n == 0 and divides(chunk_of(dtype), n * channels)]
    return max((count for count in counts if count * filters <= COLUMN_GROUP), default=min(counts, default=1))


def _merged(w: Any, groups: int, count: int, dtype: DType) -> Load:
    """The filters, with channels last, of `count` times fewer groups."""
    channels = fixed(w.shape[-1])

    def pack(values: Array) -> Array:
        by_group = values.reshape(groups // count, count, -1, channels)
        merged = np.zeros((*by_group.shape[:3], count, channels), values.dtype)
        for group in range(count):
            merged[:, group, :, group] = by_group[:, group]
        return merged.reshape(*values.shape[:-1], count * channels)

    return repacked(w, ("merged", groups, count), dtype, (*w.shape[:-1], count * channels), pack)


def _pixel_blocks(builder: Builder, x: Expr, groups: int, geometry: Geometry, dtype: DType) -> tuple[int, ...]:
    """An image's few channels waste most of a chunk. Where windows skip pixels, a block of them can be one pixel."""
    blocks = [1] * len(geometry.kernel)
    if groups != 1 or geometry.dilations[-1] != 1 or not isinstance(geometry.before[-1], int):
        return tuple(blocks)
    room = max(chunk_of(dtype) // fixed(x.shape[-1]), 1)
    blocks[-1] = math.gcd(geometry.strides[-1], 1 << (room.bit_length() - 1))
    # Large windows that then move by one along both axes can share a halo.
    is_stem = blocks == [1, 2] and geometry.strides == (2, 2) and min(geometry.kernel) >= _LEAST_STEM_SIDE
    has_halo = builder.context.target.has_warpgroups and dtype != FLOAT32 and dims.is_static(geometry.before)
    if is_stem and has_halo and geometry.dilations[0] == 1 and builder.env.hint(x.size) >= _LEAST_STEM_ELEMENTS:
        blocks[0] = 2
    return tuple(blocks)


def _packed(
    builder: Builder, x: Expr, w: Any, geometry: Geometry, blocks: tuple[int, ...], x_type: DType, w_type: DType
) -> tuple[Load, Load, Geometry]:
    room = chunk_of(x_type) // blocks[-1]
    rank = len(blocks)
    shifts = [-fixed(before) % block if block > 1 else 0 for before, block in zip(geometry.before, blocks, strict=True)]
    kernel = tuple(map(ceil_div, map(operator.add, geometry.kernel, shifts), blocks))
    sizes = tuple(map(dims.ceil_div, x.shape[1:-1], blocks))
    depth = math.prod(blocks) * room
    order = [0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1]
    whole = (x.shape[0], *map(operator.mul, sizes, blocks), room)
    padded = movement.padded(operations.movable(builder, x), [0] * len(whole), whole)
    sources: list[movement.Source] = [(0, 1), *_moves(blocks, 1), *_moves([1] * (rank + 1), 1)]
    stored = builder.copy(movement.remap(padded, (x.shape[0], *sizes, *blocks, room), sources), x_type)
    shape = (x.shape[0], *sizes, depth)

    def pack(values: Array) -> Array:
        packed = np.zeros((len(values), *map(operator.mul, kernel, blocks), room), values.dtype)
        starts = (0, *shifts, 0)
        packed[tuple(map(slice, starts, map(operator.add, starts, values.shape)))] = values
        split = packed.reshape(len(values), *itertools.chain(*zip(kernel, blocks, strict=True)), room)
        return split.transpose(order).reshape(len(values), *kernel, depth)

    return (
        stored.moved(shape, dense_strides(shape), 0),
        _filters(w, ("packed", blocks, *shifts), w_type, (*kernel, depth), pack),
        replace(
            geometry,
            kernel=kernel,
            strides=tuple(map(operator.floordiv, geometry.strides, blocks)),
            before=tuple(map(operator.floordiv, map(operator.add, geometry.before, shifts), blocks)),
        ),
    )


def _filters(w: Load, name: Hashable, dtype: DType, shape: Shape, pack: Callable[[Array], Array]) -> Load:
    """The filters repacked, each in this shape. Zeros follow, for kernels that take whole groups of them."""
    stored = repacked(w, name, dtype, (round_up(w.shape[0], COLUMN_GROUP), *shape), pack)
    return movement.narrow(stored, 0, 0, w.shape[0])


def _by_reduction(builder: Builder, x: Expr, w: Expr, groups: int, geometry: Geometry, dtype: DType) -> Expr:
    """Each thread sums its own windows, which is the fastest way for a depthwise convolution."""
    x = operations.movable(builder, x, operations.CHEAP)
    rank = len(geometry.kernel)
    channels = w.shape[1]
    each = w.shape[0] // groups
    if isinstance(w, Load) and is_weight(w):
        last = movement.transpose(w, [*range(1, rank + 2), 0])
        stored = repacked(last, "taps", w.dtype, last.shape, lambda values: values)
        w = movement.transpose(stored, [rank + 1, *range(rank + 1)])
    multiplier = [each] if each != 1 else []
    shape = (x.shape[0], groups, *multiplier, *geometry.output, channels, *geometry.kernel)
    sources = [(0, 1), (1, channels), *[None for _ in multiplier], *_moves(geometry.strides, 2), (1, 1)]
    cells = _cells(x, shape, [*sources, *_moves(geometry.dilations, 2)], [0, 0, *(-p for p in geometry.before)], 0)
    taps = [None, (0, each), *[(0, 1) for _ in multiplier], *[None] * rank, *movement.identity(rank + 2)[1:]]
    factors = movement.remap(operations.movable(builder, w, operations.CHEAP), shape, taps)
    result = matmul.summed_by_each_thread(cells, factors, rank + 1, dtype)
    return operations.reshape(builder, result, (x.shape[0], w.shape[0], *geometry.output)) if multiplier else result


def _moves(steps: Sequence[int], first_axis: int) -> list[movement.Source]:
    return list(enumerate(steps, first_axis))


def _cells(x: Expr, shape: Shape, sources: Any, starts: list[Dim], fill: float) -> Gather:
    return Gather(x, shape, movement.coordinates(shape, sources, starts), Scalar(fill, x.dtype))


def _is_dense(view: Load, dtype: DType) -> bool:
    dense = view.moved(view.shape, dense_strides(view.shape), 0)
    return not view.pending and view.buffer.dtype == dtype and view.strides == dense.strides
