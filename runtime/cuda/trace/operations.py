"""Builds expressions, and writes an operand to memory first where fusing it would repeat too much work."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir.dtypes import BOOL, INT64, DType
from onnx_opt.runtime.cuda.trace import movement
from onnx_opt.runtime.cuda.trace.builder import Builder, pending_view
from onnx_opt.runtime.cuda.trace.expressions import (
    DEVICE_TYPES,
    Apply,
    Expr,
    Gather,
    Iota,
    Load,
    Reduce,
    Scalar,
    UntraceableError,
    walk,
)
from onnx_opt.runtime.cuda.trace.sizes import Sizes, Varying, known_step, typical

CHEAP = 6
"""An expression up to this cost is computed again by each reader instead of being stored."""
DEEPEST = 48
_REPEATABLE, _LARGEST = 200, 4000
_MOST_PARTS = 4
# Fewer results than this leave most of the GPU idle, so a longer reduction than this takes two kernels.
_FEW_RESULTS, _LONG = 64, 32768


def is_cheap(expr: Expr) -> bool:
    return not expr.heavy and expr.cost <= CHEAP


def movable(builder: Builder, expr: Expr, cost: int = _REPEATABLE) -> Expr:
    """`expr` in a form whose elements can be read in any order, and more than once."""
    expr = movement.resolved(expr)
    if isinstance(expr, Apply) and pending_view(expr) and _is_magnitude(expr):
        # A normalization reads the operand again, which must not compute the product twice.
        expr = Apply(expr.function, expr.dtype, *map(builder.realize, expr.operands))
    return builder.realize(expr) if expr.heavy or expr.cost > cost else expr


def broadcast(builder: Builder, expr: Expr, shape: Sizes) -> Expr:
    expr = movement.resolved(expr)
    if expr.shape == shape:
        return expr
    if isinstance(expr, Scalar) and not expr.shape:
        return Scalar(expr.value, expr.dtype, shape)
    if (expr.heavy or expr.cost > _REPEATABLE) and math.prod(shape) > expr.size and not _is_row_statistic(expr):
        expr = movable(builder, expr)
    return movement.broadcast(expr, shape)


def reshape(builder: Builder, expr: Expr, shape: Sizes) -> Expr:
    if math.prod(map(int, shape)) != math.prod(map(int, expr.shape)):
        raise ValueError(f"the shape {expr.shape} cannot become {shape}")
    if (direct := movement.reshape(expr, shape)) is not None:
        return direct
    stored = builder.copy(expr, order=movement.order_for_reshape(expr, shape))
    if not isinstance(expr, Load) or expr.pending:
        expr.stored = stored
    result = movement.reshape(stored, shape)
    assert result is not None
    return result


def apply(builder: Builder, function: str, dtype: DType, operands: Sequence[Expr]) -> Expr:
    """`function` of operands that have the types it takes."""
    if dtype not in DEVICE_TYPES:
        raise UntraceableError(f"kernels have no type {dtype}")
    shape = broadcast_shapes([operand.shape for operand in operands])
    operands = [broadcast(builder, operand, shape) for operand in operands]
    if (simpler := _simplified(builder, function, dtype, operands)) is not None:
        return simpler
    # One kernel computes one product, in one order. The latest is the likeliest to be long.
    several = [operand.pending for operand in operands].count(None) < len(operands) - 1
    views = [pending_view(operand) for operand in operands] if several else []
    if several and (kept := max(filter(None, views), key=lambda view: view.buffer.product.serial, default=None)):
        for number, view in enumerate(views):
            if view and (view.buffer, view.strides) != (kept.buffer, kept.strides):
                operands[number] = builder.realize(operands[number])
    result = Apply(function, dtype, *operands)
    return builder.realize(result) if result.cost > _LARGEST or result.depth > DEEPEST else result


def broadcast_shapes(shapes: Sequence[Sizes]) -> Sizes:
    """Keeps the mark of sizes that vary."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, -len(shape)):
            if size != 1 and (result[axis] == 1 or type(size) is Varying):
                result[axis] = size
    return tuple(result)


def reducible(builder: Builder, expr: Expr) -> Expr:
    return expr if _is_row_statistic(expr) else movable(builder, expr)


def reduce(builder: Builder, function: Any, expr: Expr, axes: Sequence[int]) -> Expr:
    """Combine a `reducible` expression along `axes`, which are dropped."""
    kept = [axis for axis in range(len(expr.shape)) if axis not in axes]
    reduced = [axis for axis in movement.memory_order(expr) if axis in axes and expr.shape[axis] != 1]
    order, shape = kept + reduced, tuple(expr.shape[axis] for axis in kept)
    source = movement.remap(expr, tuple(expr.shape[axis] for axis in order), [(axis, 1) for axis in order])
    if not reduced:
        return source
    length = math.prod(source.shape[len(kept) :])
    source = movement.reshape(source, (*shape, length)) or source
    if typical(math.prod(shape)) < _FEW_RESULTS and typical(length) > _LONG:
        source = _partly_reduced(builder, function, source, len(kept))
    result = Reduce(function, source, len(source.shape) - len(kept))
    return builder.realize(result) if result.size == 1 and result.by_team and len(reduced) > 1 else result


def take(builder: Builder, source: Expr, shape: Sizes, coordinates: Sequence[Expr], given: Sequence[int]) -> Expr:
    """Read `source` at coordinates of one shape. Those of the `given` axes come from the model."""
    if not source.size and 0 not in shape:
        raise IndexError("there is no element to take")
    places, checked = list(coordinates), []
    for axis in given:
        size = source.shape[axis]
        if isinstance(place := places[axis], Scalar):
            if not -size <= place.value < size and 0 not in shape:
                raise IndexError(f"the index {place.value} is out of range for an axis of size {size}")
            index = _whole(place)
            places[axis] = place = Iota(shape, [0] * len(shape), index + size if index < 0 else index)
        if isinstance(place, Iota):
            low, high = place.span()
        elif isinstance(place, Load) and place.buffer.source is not None:
            low, high = place.buffer.source.min(), place.buffer.source.max()
        else:
            low = high = -1
        if low < 0 or high >= size:
            checked.append(axis)
    return movement.resolved(Gather(movable(builder, source), shape, places, None, tuple(checked)))


def concatenate(builder: Builder, parts: Sequence[Expr], axis: int) -> Expr:
    first = parts[0]
    if any((*p.shape[:axis], *p.shape[axis + 1 :]) != (*first.shape[:axis], *first.shape[axis + 1 :]) for p in parts):
        raise ValueError("the parts differ in shape")
    parts = [movement.resolved(part) for part in parts if part.shape[axis]] or [first]
    starts = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    shape = (*first.shape[:axis], starts.pop(), *first.shape[axis + 1 :])
    if whole := parts[0] if len(parts) == 1 else _already_joined(parts, starts, axis, shape):
        return whole
    if len(parts) > _MOST_PARTS or any(part.heavy for part in parts):
        like = Scalar(0, first.dtype, shape)
        like.half, like.wide = any(part.half for part in parts), any(part.wide for part in parts)
        out = builder.allocate(like, order=movement.memory_order(max(parts, key=lambda part: part.size)))
        for part, start in zip(parts, starts, strict=True):
            builder.write(part, movement.narrow(out, axis, start, part.shape[axis]))
        return out
    position = Iota(shape, [int(each == axis) for each in range(len(shape))], 0)
    spread = [
        movement.padded(part, [start * (each == axis) for each in range(len(shape))], shape)
        for part, start in zip(parts, starts, strict=True)
    ]
    result = spread.pop()
    for part, end in zip(reversed(spread), reversed(starts), strict=False):
        before_end = Apply("less", BOOL, position.moved(shape, position.strides, -end), Scalar(0, INT64, shape))
        result = Apply("where", first.dtype, before_end, part, result)
    return result


@functools.cache
def numpy_types(function: str, *operands: Any) -> tuple[DType, DType]:
    """The type in which NumPy computes a function, and its result's. Python's numbers are given as their class."""
    samples = [np.ones(1, each) if isinstance(each, np.dtype) else each(1) for each in operands]
    result = getattr(np, function)(*samples).dtype
    return (np.add(samples[0], samples[-1]).dtype if result == BOOL else result), result


def _is_magnitude(expr: Apply) -> bool:
    return expr.function == "absolute" or (expr.function == "multiply" and expr.operands[0] is expr.operands[1])


def _is_row_statistic(expr: Expr) -> bool:
    """Whether only long reductions make it heavy. A team of threads can share those."""
    if not expr.heavy:
        return False
    parts = walk(expr)
    windows = (part for part in parts if isinstance(part, Reduce) and part.window)
    return not any(windows) and not any(isinstance(part, Load) and part.pending for part in parts)


def _partly_reduced(builder: Builder, function: Any, source: Expr, kept: int) -> Expr:
    """Partial results, enough to keep the GPU busy."""
    if len(source.shape) == kept + 1:
        pieces = math.gcd(known_step(source.shape[-1]) // math.gcd(known_step(source.shape[-1]), 8), 2**7 * 3 * 7)
        split = movement.reshape(source, (*source.shape[:-1], pieces, source.shape[-1] // pieces))
        assert split is not None
        source = split
    first = next(axis for axis in range(kept, len(source.shape)) if source.shape[axis] > 1)
    inner = len(source.shape) - first - 1
    return builder.realize(Reduce(function, source, inner)) if inner else source


def _already_joined(parts: Sequence[Expr], starts: Sequence[int], axis: int, shape: Sizes) -> Load | None:
    views = [part for part in parts if isinstance(part, Load) and not part.pending]
    widest = max(views, key=lambda view: view.shape[axis], default=None)
    if widest is None or len(views) < len(parts) or not widest.strides[axis]:
        return None
    whole = widest.moved(shape, widest.strides, views[0].offset)
    for view, start in zip(views, starts, strict=True):
        slot = movement.narrow(whole, axis, start, view.shape[axis])
        if (view.buffer, view.strides, view.offset) != (slot.buffer, slot.strides, slot.offset):
            return None
    return whole


def _simplified(builder: Builder, function: str, dtype: DType, operands: Sequence[Expr]) -> Expr | None:
    first, last = operands[0], operands[-1]
    if dtype == INT64 and (linear := _linear(function, operands)):
        return linear
    if not isinstance(last, Scalar) or isinstance(last.value, Varying) or len(operands) != 2:
        return None
    if (function, last.value) in (("add", 0), ("subtract", 0), ("multiply", 1), ("divide", 1), ("power", 1)):
        return first
    if function == "power" and last.value in (2, 3):
        square = Apply("multiply", dtype, first, first)
        return square if last.value == 2 else Apply("multiply", dtype, square, first)
    return None


def _linear(function: str, operands: Sequence[Expr]) -> Iota | None:
    """Sums and multiples of positions are positions, which cost no memory access."""
    if function not in ("add", "subtract", "multiply", "negative") or not any(isinstance(o, Iota) for o in operands):
        return None
    shape, forms = operands[0].shape, []
    for operand in operands:
        if isinstance(operand, Scalar):
            operand = Iota(shape, [0] * len(shape), _whole(operand))
        if not isinstance(operand, Iota):
            return None
        forms.append((operand.offset, *operand.strides))
    if function == "multiply":
        factor, form = sorted(forms, key=lambda form: any(form[1:]))
        if any(factor[1:]):
            return None
        terms = [factor[0] * term for term in form]
    else:
        signs = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,)}[function]
        terms = [
            sum(sign * term for sign, term in zip(signs, column, strict=True)) for column in zip(*forms, strict=True)
        ]
    result = Iota(shape, terms[1:], terms[0])
    return result if max(map(abs, result.span())) < 2**62 else None


def _whole(scalar: Scalar) -> int:
    return scalar.value if isinstance(scalar.value, Varying) else int(scalar.value)
