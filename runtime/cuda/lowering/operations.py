"""Builds expressions, and writes an operand to memory first where fusing it would repeat too much work."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Shape, Sym
from onnx_opt.rewriter.ir.dtypes import BOOL, INT64, DType
from onnx_opt.runtime.cuda.ir import movement
from onnx_opt.runtime.cuda.ir.expressions import (
    DEVICE_TYPES,
    Apply,
    DeclinedError,
    Expr,
    Gather,
    Iota,
    Load,
    Reduce,
    Scalar,
    pending_view,
    pending_views,
    walk,
)
from onnx_opt.runtime.cuda.ir.guards import ShapeEnv
from onnx_opt.runtime.cuda.ir.sizes import magnitude, total, typical
from onnx_opt.runtime.cuda.lowering.builder import Builder
from onnx_opt.runtime.cuda.lowering.sizes import shown

CHEAP = 6
"""An expression up to this cost is computed again by each reader instead of being stored."""
DEEPEST = 48
_REPEATABLE = 200
_LARGEST = 4000
_MOST_PARTS = 4
_LARGEST_POSITION = 2**48


def is_cheap(expr: Expr) -> bool:
    return not expr.heavy and expr.cost <= CHEAP


def movable(builder: Builder, expr: Expr, cost: int = _REPEATABLE) -> Expr:
    """`expr` in a form whose elements can be read in any order, and more than once."""
    expr = movement.resolved(expr)
    if isinstance(expr, Apply) and pending_view(expr) and _is_magnitude(expr):
        # A normalization reads the operand again, which must not compute the product twice.
        expr = Apply(expr.function, expr.dtype, *map(builder.realize, expr.operands))
    return builder.realize(expr) if expr.heavy or expr.cost > cost else expr


def broadcast(builder: Builder, expr: Expr, shape: Shape) -> Expr:
    expr = movement.resolved(expr)
    if expr.shape == shape:
        return expr
    if isinstance(expr, Scalar) and not expr.shape:
        return Scalar(expr.value, expr.dtype, shape)
    added = len(shape) - len(expr.shape)
    own = [_broadcast_size(builder.env, old, new) for old, new in zip(expr.shape, shape[max(added, 0) :], strict=False)]
    if added < 0 or None in own:
        raise ValueError(f"the shape {shown(builder.env, expr.shape)} does not fit {shown(builder.env, shape)}")
    expr = relabelled(builder, expr, tuple(size for size in own if size is not None))
    if (expr.heavy or expr.cost > _REPEATABLE) and dims.volume(shape) != expr.size and not is_row_statistic(expr):
        expr = movable(builder, expr)
    return movement.broadcast(expr, shape)


def _broadcast_size(env: ShapeEnv, old: Dim, new: Dim) -> Dim | None:
    """`new` or 1, whichever `old` is equal to."""
    if old == 1:
        return 1
    if env.hint(old) == env.hint(new) and env.equal(old, new):
        return new
    return 1 if env.equal(old, 1) else None


def relabelled(builder: Builder, expr: Expr, shape: Shape) -> Expr:
    """`expr` with sizes that are written differently, and are equal under the guards."""
    if expr.shape == shape:
        return expr
    if pending_view(expr):  # a product's kernel must recognize its own rows and columns
        expr = builder.realize(expr)
    return movement.remap(expr, shape, movement.identity(len(shape)))


def conformed(builder: Builder, expr: Expr, shape: Shape, what: str) -> Expr:
    """`expr`, which must have this shape."""
    if not all(builder.env.equal(*pair) for pair in zip(expr.shape, shape, strict=True)):
        raise ValueError(f"{what} must have shape {shown(builder.env, shape)}, not {shown(builder.env, expr.shape)}")
    return relabelled(builder, expr, shape)


def simplest(*sizes: Dim) -> Dim:
    """Of sizes that must be equal, the one to go on with."""
    return next((size for size in sizes if not isinstance(size, Sym)), sizes[0])


def reshape(builder: Builder, expr: Expr, shape: Shape) -> Expr:
    if not builder.env.equal(dims.volume(shape), expr.size):
        raise ValueError(f"the shape {shown(builder.env, expr.shape)} cannot become {shown(builder.env, shape)}")
    if dims.volume(shape) != expr.size:
        _equate_middle_axes(builder.env, expr.shape, shape)
        expr = builder.realize(expr) if pending_view(expr) else expr
    if (direct := movement.reshape(expr, shape)) is not None:
        return direct
    stored = builder.copy(expr, order=movement.order_for_reshape(expr, shape))
    if not isinstance(expr, Load) or expr.pending:
        expr.stored = stored
    result = movement.reshape(stored, shape)
    assert result is not None
    return result


def _equate_middle_axes(env: ShapeEnv, old: Shape, new: Shape) -> None:
    """Where the shapes differ only in how one size is written, that teaches more than their volumes do."""
    only_old = list((Counter(old) - Counter(new)).elements())
    only_new = list((Counter(new) - Counter(old)).elements())
    symbolic = [[size for size in sizes if isinstance(size, Sym)] for sizes in (only_old, only_new)]
    rests = [dims.volume(size for size in sizes if not isinstance(size, Sym)) for sizes in (only_old, only_new)]
    if len(symbolic[0]) == len(symbolic[1]) == 1 and rests[0] == rests[1]:
        env.equal(symbolic[0][0], symbolic[1][0])


def apply(builder: Builder, function: str, dtype: DType, operands: Sequence[Expr]) -> Expr:
    """`function` of operands that have the types it takes."""
    if dtype not in DEVICE_TYPES:
        raise DeclinedError(f"kernels have no type {dtype}")
    heaviest_first = sorted(operands, key=lambda operand: not operand.pending)
    shape = broadcast_shapes(builder.env, [operand.shape for operand in heaviest_first])
    operands = [broadcast(builder, operand, shape) for operand in operands]
    if (simpler := _simplified(function, dtype, operands)) is not None:
        return simpler
    if sum(operand.pending is not None for operand in operands) > 1:
        operands = _with_one_product(builder, operands)
    result = Apply(function, dtype, *operands)
    return builder.realize(result) if result.cost > _LARGEST or result.depth > DEEPEST else result


def _with_one_product(builder: Builder, operands: Sequence[Expr]) -> list[Expr]:
    """One kernel computes one product, or two partners, in one order. The latest is the likeliest to be long."""
    reads = [{(view.buffer, view.strides) for view in pending_views(operand)} for operand in operands]
    views = set().union(*reads)
    kinds = {(buffer.product.partners, strides) for buffer, strides in views}
    if len(views) < 2 or (len(views) == 2 and len(kinds) == 1 and next(iter(kinds))[0] is not None):
        return list(operands)
    kept = max(reads, key=lambda read: max((buffer.product.serial for buffer, _ in read), default=-1))
    return [
        operand if read <= kept else builder.realize(operand) for operand, read in zip(operands, reads, strict=True)
    ]


def broadcast_shapes(env: ShapeEnv, shapes: Sequence[Shape]) -> Shape:
    """`broadcast` guards that each shape fits the result."""
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, -len(shape)):
            if env.hint(size) == env.hint(result[axis]) and 1 not in (size, result[axis]):
                result[axis] = simplest(result[axis], size)
            elif size != 1 and env.hint(result[axis]) == 1:
                result[axis] = size
    return tuple(result)


def take(builder: Builder, source: Expr, shape: Shape, coordinates: Sequence[Expr], given: Sequence[int]) -> Expr:
    """Read `source` at coordinates of one shape. Those of the `given` axes come from the model."""
    if not source.size and 0 not in shape:
        raise IndexError("there is no element to take")
    places = list(coordinates)
    checked = []
    for axis in given if 0 not in shape else ():
        size = source.shape[axis]
        if isinstance(place := places[axis], Scalar):
            places[axis] = Iota(shape, [0] * len(shape), from_start(builder.env, _whole(place), size))
        elif not _is_in_range(builder.env, place, size):
            checked.append(axis)
    return movement.resolved(Gather(movable(builder, source), shape, places, None, tuple(checked)))


def from_start(env: ShapeEnv, index: Dim, size: Dim) -> Dim:
    """An index that may count from the end."""
    place = index if env.at_most(0, index) else index + size
    if not env.at_most(0, place) or not env.at_most(place + 1, size):
        raise IndexError(f"the index {env.hint(index)} is out of range for an axis of size {env.hint(size)}")
    return place


def _is_in_range(env: ShapeEnv, index: Expr, size: Dim) -> bool:
    if isinstance(index, Iota):
        low, high = index.span()
        from_start(env, high, size)
        return dims.at_most(0, low)
    if isinstance(index, Load) and (values := index.buffer.source) is not None:
        return values.min() >= 0 and dims.at_most(int(values.max()) + 1, size)
    return False


def concatenate(builder: Builder, parts: Sequence[Expr], axis: int) -> Expr:
    first = parts[0]
    common = [simplest(*sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
    parts = [conformed(builder, p, (*common[:axis], p.shape[axis], *common[axis + 1 :]), "each part") for p in parts]
    parts = [movement.resolved(part) for part in parts if part.shape[axis]] or parts[:1]
    starts: list[Dim] = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    shape = (*common[:axis], starts.pop(), *common[axis + 1 :])
    if whole := parts[0] if len(parts) == 1 else _already_joined(parts, starts, axis, shape):
        return whole
    if len(parts) > _MOST_PARTS or any(part.heavy for part in parts):
        like = Scalar(0, first.dtype, shape)
        like.half = any(part.half for part in parts)
        like.may_overflow_fp16 = any(part.may_overflow_fp16 for part in parts)
        out = builder.allocate(like, order=movement.memory_order(max(parts, key=lambda part: typical(part.size))))
        for part, start in zip(parts, starts, strict=True):
            builder.write(part, movement.narrow(out, axis, start, part.shape[axis]))
        return out
    position = Iota(shape, [int(each == axis) for each in range(len(shape))], 0)
    spread = [
        movement.padded(part, [start if each == axis else 0 for each in range(len(shape))], shape)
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


def is_row_statistic(expr: Expr) -> bool:
    """Whether only long reductions make it heavy. A team of threads can share those."""
    if not expr.heavy:
        return False
    parts = walk(expr)
    windows = (part for part in parts if isinstance(part, Reduce) and part.window)
    return not any(windows) and not any(isinstance(part, Load) and part.pending for part in parts)


def _already_joined(parts: Sequence[Expr], starts: Sequence[Dim], axis: int, shape: Shape) -> Load | None:
    views = [part for part in parts if isinstance(part, Load) and not part.pending]
    widest = max(views, key=lambda view: magnitude(view.shape[axis]), default=None)
    if widest is None or len(views) < len(parts) or not widest.strides[axis]:
        return None
    whole = widest.moved(shape, widest.strides, views[0].offset)
    for view, start in zip(views, starts, strict=True):
        slot = movement.narrow(whole, axis, start, view.shape[axis])
        if (view.buffer, view.strides, view.offset) != (slot.buffer, slot.strides, slot.offset):
            return None
    return whole


def _simplified(function: str, dtype: DType, operands: Sequence[Expr]) -> Expr | None:
    first = operands[0]
    last = operands[-1]
    if dtype == INT64 and (linear := _linear(function, operands)):
        return linear
    if not isinstance(last, Scalar) or isinstance(last.value, Sym) or len(operands) != 2:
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
    shape = operands[0].shape
    forms = []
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
            total(sign * term for sign, term in zip(signs, column, strict=True)) for column in zip(*forms, strict=True)
        ]
    result = Iota(shape, terms[1:], terms[0])
    return result if max(map(typical, result.span())) < _LARGEST_POSITION else None


def _whole(scalar: Scalar) -> Dim:
    return scalar.value if isinstance(scalar.value, Sym) else int(scalar.value)
