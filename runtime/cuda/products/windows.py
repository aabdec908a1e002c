"""Convolutions and pools. Channels come last in memory, whatever the order of the axes."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array, DType
from onnx_opt.rewriter.ops.nn.windows import Windows
from onnx_opt.runtime.cuda.codegen.tensor_cores import Operands
from onnx_opt.runtime.cuda.launches import Activation, ConvCall
from onnx_opt.runtime.cuda.products import matmul
from onnx_opt.runtime.cuda.products.product import Product
from onnx_opt.runtime.cuda.trace import movement, operations
from onnx_opt.runtime.cuda.trace.arrays import as_shape
from onnx_opt.runtime.cuda.trace.builder import Builder
from onnx_opt.runtime.cuda.trace.expressions import HALVES, Apply, Expr, Gather, Load, Reduce, Scalar, cast
from onnx_opt.runtime.cuda.trace.sizes import Sizes, ceil_div, dense_strides, divides, round_up
from onnx_opt.runtime.cuda.trace.weights import repacked


@dataclass(frozen=True)
class Geometry:
    """`Windows` for sizes that are known."""

    kernel: Sizes
    strides: Sizes
    dilations: Sizes
    before: Sizes
    output: Sizes

    @staticmethod
    def of(windows: Windows) -> Geometry:
        known: Any = windows
        return Geometry(known.kernel, known.strides, known.dilations, tuple(known.before), as_shape(known.output))

    def after(self, sizes: Sizes) -> Sizes:
        axes = zip(sizes, self.kernel, self.strides, self.dilations, self.before, self.output, strict=True)
        return tuple(
            max(0, (count - 1) * stride + (cells - 1) * gap + 1 - before - size)
            for size, cells, stride, gap, before, count in axes
        )


def channels_last(expr: Expr) -> Expr:
    return movement.transpose(expr, [0, *range(2, len(expr.shape)), 1])


def channels_first(expr: Expr) -> Expr:
    return movement.transpose(expr, [0, len(expr.shape) - 1, *range(1, len(expr.shape) - 1)])


def pool(builder: Builder, x: Expr, geometry: Geometry, function: Any, fill: float) -> Expr:
    shape, rank = (*x.shape[:2], *geometry.output, *geometry.kernel), len(geometry.kernel)
    cost = operations.CHEAP * (4 if geometry.strides == geometry.kernel else 1)
    sources: list[movement.Source] = [(0, 1), (1, 1), *_moves(geometry.strides, 2), *_moves(geometry.dilations, 2)]
    cells = _cells(operations.movable(builder, x, cost), shape, sources, [0, 0, *(-p for p in geometry.before)], fill)
    return Reduce(function, cells, rank, window=True)


def convolve(builder: Builder, x: Expr, w: Expr, groups: int, geometry: Geometry, dtype: DType) -> Expr:
    """Sums of `dtype`, with zeros as padding and no bias."""
    x_type, (filters, channels) = matmul.operand_type(builder, x), w.shape[:2]
    chunk, floats = matmul.chunk_of(x_type), dtypes.is_float(dtype)
    awkward = groups > 1 and not divides(chunk, channels)
    if (groups > 1 and channels == 1) or (awkward and not floats) or math.prod(w.shape[1:]) < matmul.SHORTEST_INNER:
        return _by_reduction(builder, x, w, groups, geometry, dtype)
    x, w = channels_last(x), channels_last(w)
    if groups == 1 and {*geometry.kernel, *geometry.strides} == {1} and x.shape[1:-1] == geometry.output:
        result = matmul.rows_by_matrix(builder, x, operations.reshape(builder, w, (1, filters, channels)), dtype)
    else:
        result = _planned(builder, x, w, groups, geometry, dtype, on_tensor_cores=chunk > 1 and not awkward)
    return channels_first(operations.reshape(builder, result, (x.shape[0], *geometry.output, filters)))


def convolve_transposed(builder: Builder, x: Expr, w: Load, groups: int, undone: Windows) -> Expr:
    """One ordinary convolution gives each phase of the strides as channels of its own, which are then interleaved."""
    strides, rank, filters = undone.strides, len(undone.strides), w.shape[1] * groups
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
    placed: Any = undone
    sizes, before = as_shape(placed.sizes), placed.before
    steps = as_shape(
        [ceil_div(size + cells, stride) for size, cells, stride in zip(sizes, before, strides, strict=True)]
    )
    geometry = Geometry(taps, (1,) * rank, (1,) * rank, tuple(count - 1 for count in taps), steps)
    phases = convolve(builder, x, weights, groups, geometry, x.dtype)
    split = operations.reshape(builder, phases, (x.shape[0], groups, *strides, w.shape[1], *steps))
    interleaved = [axis for each in range(rank) for axis in (3 + rank + each, 2 + each)]
    whole = (x.shape[0], *(count * stride for count, stride in zip(steps, strides, strict=True)), filters)
    y = operations.reshape(builder, movement.transpose(split, [0, *interleaved, 1, 2 + rank]), as_shape(whole))
    y = operations.movable(builder, y)
    return channels_first(
        movement.remap(y, (x.shape[0], *sizes, filters), movement.identity(rank + 2), [0, *before, 0])
    )


def _planned(
    builder: Builder, x: Expr, w: Expr, groups: int, geometry: Geometry, dtype: DType, *, on_tensor_cores: bool
) -> Load:
    x_type, w_type = matmul.operand_type(builder, x), matmul.operand_type(builder, w)
    chunk, filters, channels = matmul.chunk_of(x_type), w.shape[0], w.shape[-1]
    is_weight = isinstance(w, Load) and w.buffer.source is not None
    if is_weight and _pairs_pixels(x, groups, geometry, chunk):
        image, weights, geometry = _paired(builder, x, w, geometry, x_type, w_type)
    else:
        channels = round_up(channels, chunk) if groups == 1 else channels
        if on_tensor_cores or groups == 1:
            image = matmul.aligned(builder, x, x_type)
        else:
            image = x if isinstance(x, Load) and _is_dense(x, x_type) else builder.copy(x, x_type)
        if isinstance(w, Load) and is_weight:
            weights = repacked(w, "filters", w_type, (*w.shape[:-1], channels), lambda values: values)
        else:
            longer = movement.padded_axis(operations.movable(builder, w), len(w.shape) - 1, channels)
            weights = builder.copy(longer, w_type)
    channels, rank, batch = weights.shape[-1], len(geometry.kernel), image.shape[0]
    shape = (groups, batch, *geometry.output, *geometry.kernel, channels)
    sources = [
        (rank + 1, channels),
        (0, 1),
        *_moves(geometry.strides, 1),
        *_moves(geometry.dilations, 1),
        (rank + 1, 1),
    ]
    unfolded = _cells(image, shape, sources, [0, *(-cells for cells in geometry.before), 0], 0)
    matrix = movement.reshape(weights, (groups, filters // groups, math.prod(weights.shape[1:])))
    assert matrix is not None

    def library(
        first: Load, out: Load, bias: Load | None, residual: Load | None, activation: Activation
    ) -> ConvCall | None:
        if not _is_dense(out, x_type):
            return None
        result = (batch, *geometry.output, filters)

        def as_image(view: Load, sizes: Sizes) -> Any:
            return channels_first(view.moved(sizes, dense_strides(sizes), view.offset))

        return ConvCall(
            a=as_image(first, first.shape),
            b=as_image(weights, weights.shape),
            out=as_image(out, result),
            bias=bias and as_image(bias, (*[1] * (rank + 1), filters)),
            residual=residual and as_image(residual, result),
            activation=activation,
            tf32=builder.context.tf32,
            strides=geometry.strides,
            dilations=geometry.dilations,
            before=geometry.before,
            after=geometry.after(first.shape[1:-1]),
        )

    # cuDNN 9.19 takes 16-bit groups of four channels in pairs, and reads past the weights of an odd one.
    overruns = x_type in HALVES and channels == 4 and groups % 2 == 1 and groups > 1
    overlapping = math.prod(geometry.kernel) > math.prod(geometry.strides)
    return Product(
        operands=Operands(unfolded, matrix, rank + 1, x_type, grouped=True, overlapping=overlapping),
        rows=batch * math.prod(geometry.output),
        columns=filters,
        pitch=filters,
        sum_type=x_type if dtypes.is_float(dtype) else dtype,
        on_tensor_cores=on_tensor_cores,
        library=library if x_type in (*HALVES, FLOAT32) and rank <= 3 and not overruns else None,
        first=image if _is_dense(image, x_type) else Apply("cast", image.dtype, image),
        is_quantized=x_type.itemsize == 1,
        library_first=False,
    ).result(dtype)


def _pairs_pixels(x: Expr, groups: int, geometry: Geometry, chunk: int) -> bool:
    """An image's few channels waste most of a chunk. At a stride of two, two pixels can share one."""
    steps = geometry.strides[-1], geometry.dilations[-1]
    return groups == 1 and 2 * x.shape[-1] <= chunk and steps == (2, 1) and divides(2, x.shape[-2])


def _paired(
    builder: Builder, x: Expr, w: Any, geometry: Geometry, x_type: DType, w_type: DType
) -> tuple[Load, Load, Geometry]:
    chunk, shift = matmul.chunk_of(x_type), geometry.before[-1] % 2
    width = (geometry.kernel[-1] + shift + 1) // 2
    stored = builder.copy(movement.padded_axis(operations.movable(builder, x), len(x.shape) - 1, chunk // 2), x_type)
    shape = (*x.shape[:-2], x.shape[-2] // 2, chunk)

    def pack(values: Array) -> Array:
        paired = np.zeros((*values.shape[:-2], 2 * width, chunk // 2), values.dtype)
        paired[..., shift : shift + values.shape[-2], : values.shape[-1]] = values
        return paired.reshape(*values.shape[:-2], width, chunk)

    return (
        stored.moved(shape, dense_strides(shape), 0),
        repacked(w, ("paired", shift), w_type, (*w.shape[:-2], width, chunk), pack),
        replace(
            geometry,
            kernel=(*geometry.kernel[:-1], width),
            strides=(*geometry.strides[:-1], 1),
            before=(*geometry.before[:-1], (geometry.before[-1] + shift) // 2),
        ),
    )


def _by_reduction(builder: Builder, x: Expr, w: Expr, groups: int, geometry: Geometry, dtype: DType) -> Expr:
    """Each thread sums its own windows, which is the fastest way for a depthwise convolution."""
    x, rank = operations.movable(builder, x, operations.CHEAP), len(geometry.kernel)
    channels, each = w.shape[1], w.shape[0] // groups
    if isinstance(w, Load) and w.buffer.source is not None:
        last = movement.transpose(w, [*range(1, rank + 2), 0])
        stored = repacked(last, "taps", w.dtype, last.shape, lambda values: values)
        w = movement.transpose(stored, [rank + 1, *range(rank + 1)])
    multiplier = [each] if each > 1 else []
    shape = (x.shape[0], groups, *multiplier, *geometry.output, channels, *geometry.kernel)
    sources = [(0, 1), (1, channels), *[None for _ in multiplier], *_moves(geometry.strides, 2), (1, 1)]
    cells = _cells(x, shape, [*sources, *_moves(geometry.dilations, 2)], [0, 0, *(-p for p in geometry.before)], 0)
    taps = [None, (0, each), *[(0, 1) for _ in multiplier], *[None] * rank, *movement.identity(rank + 2)[1:]]
    factors = movement.remap(operations.movable(builder, w, operations.CHEAP), shape, taps)
    wide = FLOAT32 if dtype in HALVES else dtype
    total = Reduce("add", Apply("multiply", wide, cast(cells, wide), cast(factors, wide)), rank + 1, window=True)
    result = cast(total, dtype)
    return operations.reshape(builder, result, (x.shape[0], w.shape[0], *geometry.output)) if multiplier else result


def _moves(steps: Sizes, first_axis: int) -> list[movement.Source]:
    return list(enumerate(steps, first_axis))


def _cells(x: Expr, shape: Sizes, sources: Any, starts: list[int], fill: float) -> Gather:
    return Gather(x, shape, movement.coordinates(shape, sources, starts), Scalar(fill, x.dtype))


def _is_dense(view: Load, dtype: DType) -> bool:
    dense = view.moved(view.shape, dense_strides(view.shape), 0)
    return not view.pending and view.buffer.dtype == dtype and view.strides == dense.strides
