"""Transposes, slices, broadcasts and reshapes, folded into the indexing of an expression."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from onnx_opt.rewriter.ir.dims import Dim, Shape, volume
from onnx_opt.runtime.cuda.ir.expressions import Apply, Expr, Gather, Iota, Load, Reduce, Scalar, Strided
from onnx_opt.runtime.cuda.ir.sizes import total

E = TypeVar("E", bound=Expr)
Source = tuple[int, Dim] | None
"""The old axis that a new axis advances, and by how much; None for a broadcast."""


class _UnmergeableError(Exception):
    pass


def coordinates(shape: Shape, sources: Sequence[Source], starts: Sequence[Dim]) -> list[Iota]:
    """Each old axis's index, as a function of the new index."""
    return [
        Iota(shape, [source[1] if source and source[0] == axis else 0 for source in sources], start)
        for axis, start in enumerate(starts)
    ]


def identity(rank: int) -> list[Source]:
    return [(axis, 1) for axis in range(rank)]


def remap(expr: Expr, shape: Shape, sources: Sequence[Source], starts: Sequence[Dim] = ()) -> Expr:
    """`expr` in a new shape. `starts` is the old index of the first element."""

    def leaf(part: Expr) -> Expr:
        if isinstance(part, Reduce) and part.window:
            cells = identity(len(part.source.shape))[len(part.shape) :]
            source = remap(
                part.source, (*shape, *part.reduced), [*sources, *cells], [*starts, *[0] * len(cells)] if starts else ()
            )
            return Reduce(part.function, source, len(cells), window=True)
        if not isinstance(part, Strided):
            return Gather(part, shape, coordinates(shape, sources, starts or [0] * len(part.shape)))
        strides = [part.strides[source[0]] * source[1] if source else 0 for source in sources]
        shift = total(stride * start for stride, start in zip(part.strides, starts, strict=False))
        return part.moved(shape, strides, part.offset + shift)

    return _push_down(expr, shape, leaf, {})


def transpose(expr: E, order: Sequence[int]) -> E:
    if all(axis == position for position, axis in enumerate(order)):
        return expr
    return cast(E, remap(expr, tuple(expr.shape[axis] for axis in order), [(axis, 1) for axis in order]))


def broadcast(expr: Expr, shape: Shape) -> Expr:
    if expr.shape == shape:
        return expr
    added = len(shape) - len(expr.shape)
    if added < 0 or any(old not in (1, new) for old, new in zip(expr.shape, shape[added:], strict=True)):
        raise ValueError(f"the shape {expr.shape} does not broadcast to {shape}")
    kept: list[Source] = [None if size == 1 else (axis, 1) for axis, size in enumerate(expr.shape)]
    return remap(expr, shape, [*[None] * added, *kept])


def narrow(expr: E, axis: int, start: Dim, length: Dim) -> E:
    shape = (*expr.shape[:axis], length, *expr.shape[axis + 1 :])
    rank = len(shape)
    return cast(E, remap(expr, shape, identity(rank), [start if each == axis else 0 for each in range(rank)]))


def padded(expr: Expr, before: Sequence[Dim], shape: Shape, fill: float = 0) -> Expr:
    """`expr` placed at `before` in a larger shape."""
    if shape == expr.shape and not any(before):
        return expr
    places = coordinates(shape, identity(len(shape)), [-cells for cells in before])
    return Gather(expr, shape, places, Scalar(fill, expr.dtype))


def padded_axis(expr: Expr, axis: int, size: Dim) -> Expr:
    """`expr` with zeros after the end of one axis."""
    return padded(expr, [0] * len(expr.shape), tuple(size if i == axis else old for i, old in enumerate(expr.shape)))


def reshape(expr: E, shape: Shape) -> E | None:
    """None if axes would merge whose operands do not lie one after another."""
    if shape == expr.shape:
        return cast(E, resolved(expr))
    if 0 in shape:
        return cast(E, remap(expr, shape, [None] * len(shape)))
    groups = matching_groups(expr.shape, shape)
    if any(len(old) != 1 for old, _ in groups):
        merged = merge(expr, [old for old, _ in groups])
        if merged is None:
            return None
        expr = merged
        groups = [([position], new) for position, (_, new) in enumerate(groups)]
    sources: list[Source] = [None] * len(shape)
    for (old,), new in groups:
        for position, axis in enumerate(new):
            sources[axis] = (old, volume(shape[later] for later in new[position + 1 :]))
    return cast(E, remap(expr, shape, sources))


def merge(expr: E, groups: Sequence[Sequence[int]]) -> E | None:
    """One axis for each group of axes, or None. Axes of size 1 are left out of the groups."""
    shape = tuple(volume(expr.shape[axis] for axis in group) for group in groups)

    def leaf(part: Expr) -> Expr:
        if not isinstance(part, Strided):
            raise _UnmergeableError
        for group in groups:
            if any(part.strides[a] != part.strides[b] * part.shape[b] for a, b in itertools.pairwise(group)):
                raise _UnmergeableError
        return part.moved(shape, [part.strides[group[-1]] if group else 0 for group in groups], part.offset)

    try:
        return cast(E, _push_down(expr, shape, leaf, {}))
    except _UnmergeableError:
        return None


def resolved(expr: Expr) -> Expr:
    """A plain view, if `expr` or what it moves has been written since it was made."""
    if expr.stored:
        return expr.stored
    if isinstance(expr, Gather) and expr.fill is None and isinstance(view := resolved(expr.source), Load):
        places = [each for each in expr.coordinates if isinstance(each, Iota)]
        if len(places) == len(expr.coordinates) and not expr.checked:
            pairs = list(zip(view.strides, places, strict=True))
            strides = [total(step * place.strides[axis] for step, place in pairs) for axis in range(len(expr.shape))]
            return view.moved(expr.shape, strides, view.offset + total(step * place.offset for step, place in pairs))
    return expr


def memory_order(expr: Expr) -> list[int]:
    """Axes from the slowest to the fastest. One that nothing varies along stays beside the next."""
    paces = list(expr.pace())
    following = 0
    for axis in reversed(range(len(paces))):
        paces[axis] = following = paces[axis] or following
    return sorted(range(len(paces)), key=lambda axis: -paces[axis])


def order_for_reshape(expr: Expr, shape: Shape) -> list[int]:
    """The memory order nearest to that of `expr` in which it can be viewed in `shape`."""
    rank = {axis: position for position, axis in enumerate(memory_order(expr))}
    groups = sorted(
        (old for old, _ in matching_groups(expr.shape, shape) if old), key=lambda old: max(map(rank.__getitem__, old))
    )
    return [axis for axis, size in enumerate(expr.shape) if size == 1] + [axis for group in groups for axis in group]


def _push_down(expr: Expr, shape: Shape, leaf: Callable[[Expr], Expr], done: dict[Expr, Expr]) -> Expr:
    expr = resolved(expr)
    if expr not in done:
        if isinstance(expr, Scalar):
            done[expr] = Scalar(expr.value, expr.dtype, shape)
        elif isinstance(expr, Apply):
            moved = Apply(expr.function, expr.dtype, *(_push_down(each, shape, leaf, done) for each in expr.operands))
            moved.may_overflow_fp16 = expr.may_overflow_fp16
            done[expr] = moved
        elif isinstance(expr, Gather):
            places = [_push_down(each, shape, leaf, done) for each in expr.coordinates]
            done[expr] = Gather(expr.source, shape, places, expr.fill, expr.checked)
        else:
            done[expr] = leaf(expr)
    return done[expr]


def matching_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new axes that hold the same elements for every request.

    Where only a guard makes the two shapes equal in size, one run in the middle takes up the difference.
    """
    old_axes = [axis for axis, size in enumerate(old) if size != 1]
    new_axes = [axis for axis, size in enumerate(new) if size != 1]
    leading = _leading_groups(old, old_axes, new, new_axes)
    old_axes.reverse()
    new_axes.reverse()
    trailing = [(left[::-1], right[::-1]) for left, right in _leading_groups(old, old_axes, new, new_axes)]
    middle = [(old_axes[::-1], new_axes[::-1])] if old_axes or new_axes else []
    return leading + middle + trailing[::-1]


def _leading_groups(
    old: Shape, old_axes: list[int], new: Shape, new_axes: list[int]
) -> list[tuple[list[int], list[int]]]:
    """Takes matching runs off the start of both lists of axes, as long as there are any."""
    groups = []
    while True:
        reached = {volume(new[axis] for axis in new_axes[:count]): count for count in range(1, len(new_axes) + 1)}
        for count in range(1, len(old_axes) + 1):
            if matching := reached.get(volume(old[axis] for axis in old_axes[:count])):
                groups.append((old_axes[:count], new_axes[:matching]))
                del old_axes[:count], new_axes[:matching]
                break
        else:
            return groups
