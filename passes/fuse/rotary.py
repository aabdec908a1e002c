"""Rotary position embeddings: pairs (a, b) become (a cos - b sin, b cos + a sin).

A pair is an element of each half of a head or, if interleaved, two neighbours.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from onnx_opt.passes.fuse.heads import PACKED, PLAIN, Order, cheapest, find_heads, unpack
from onnx_opt.passes.fuse.matching import MismatchError, affine_step, declining, fused_type, made_by, refuse
from onnx_opt.passes.fuse.sizes import OPSET, Sizes
from onnx_opt.passes.fuse.views import RESHAPES, merged, selected_ranges, views
from onnx_opt.rewriter import Constant, Node, Op, Rewriter, RuleSet, Tensor, rule
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Shape

_LONGEST_CHAIN = 16


@dataclass(frozen=True)
class _Pairs:
    """Two tensors that are joined along the last axis."""

    first: Tensor
    second: Tensor
    is_interleaved: bool


@dataclass(frozen=True)
class _Rotation:
    x: Tensor
    shape: Shape
    """That of the result. `x` has the same elements in the same order."""
    cos: Tensor
    sin: Tensor
    is_interleaved: bool
    size: int
    """How many elements of a head are rotated. The tables hold that many, each twice, or half as many."""


@rule(Op(("Add", "Concat", "Reshape"), ..., name="node"), exact=False)
@declining
def fuse_rotation(rw: Rewriter, node: Node) -> Tensor | None:
    """A rotation of whole heads, or of their first elements with the rest appended."""
    result = node.outputs[0]
    if rotation := _read(rw, result):
        user = result.only_user
        if user and _with_rest(rw, rotation, user):
            return None
    elif node.op == "Concat" and (rotation := _read(rw, node.inputs[0])):
        rotation = _with_rest(rw, rotation, node)
    return _write(rw, rotation) if rotation else None


def _read(rw: Rewriter, result: Tensor) -> _Rotation | None:
    shape = result.shape
    if not shape or len(shape) not in (3, 4) or not isinstance(size := shape[-1], int) or size % 2:
        return None
    if total := made_by(rw, result, "Add"):
        return _read_whole(rw, total, shape, size)
    pairs = _joined(rw, result)
    return _read_by_halves(rw, pairs, shape, size) if pairs else None


def _read_whole(rw: Rewriter, total: Node, shape: Shape, size: int) -> _Rotation | None:
    """x * cos + join(-b, a) * sin."""
    for left, right in itertools.permutations(total.inputs):
        for (x, cos), (turned, sin) in itertools.product(_products(rw, left), _products(rw, right)):
            pairs = _joined(rw, turned) if x.shape == turned.shape == shape else None
            negation = pairs and affine_step(rw, _unshaped(rw, pairs.first))
            if not (pairs and negation) or (negation.scale, negation.shift) != (-1, 0):
                continue
            if _splits_into(rw, x, shape, replace(pairs, first=pairs.second, second=negation.x)):
                if not all(_is_paired(rw, table, size, pairs.is_interleaved) for table in (cos, sin)):
                    refuse("the two elements of a pair may have different angles")
                return _Rotation(x, shape, cos, sin, pairs.is_interleaved, size)
    return None


def _read_by_halves(rw: Rewriter, pairs: _Pairs, shape: Shape, size: int) -> _Rotation | None:
    """join(a * cos - b * sin, b * cos + a * sin)."""
    real, imaginary = made_by(rw, _unshaped(rw, pairs.first), "Sub"), made_by(rw, _unshaped(rw, pairs.second), "Add")
    if real is None or imaginary is None:
        return None
    terms = [{frozenset(product) for product in _products(rw, term)} for term in imaginary.inputs]
    half = (*shape[:-1], size // 2)
    for (a, cos), (b, sin) in itertools.product(*(_products(rw, term) for term in real.inputs)):
        wanted = [{frozenset((b, cos))}, {frozenset((a, sin))}]
        if terms not in (wanted, wanted[::-1]) or not a.shape == b.shape == real.outputs[0].shape == half:
            continue
        if any((table.shape or ())[-1:] != half[-1:] for table in (cos, sin)):
            continue
        for view in views(rw, a):
            x = view.source
            if dims.volume(x.info.dims) == dims.volume(shape) and _splits_into(
                rw, x, shape, replace(pairs, first=a, second=b)
            ):
                return _Rotation(x, shape, cos, sin, pairs.is_interleaved, size)
    return None


def _with_rest(rw: Rewriter, rotation: _Rotation, concat: Node) -> _Rotation | None:
    """The rotation of whole heads, if `concat` appends the elements that were not rotated."""
    shape, last = concat.outputs[0].shape, len(rotation.shape) - 1
    if (
        not made_by(rw, concat.outputs[0], "Concat")
        or len(concat.inputs) != 2
        or concat.attrs["axis"] not in (-1, last)
    ):
        return None
    parts = (rotation.x, concat.inputs[1])
    head, rest = (made_by(rw, part, "Slice", "Split") for part in parts)
    if not (shape and head and rest) or head.inputs[0] is not rest.inputs[0] or head.inputs[0].shape != shape:
        return None
    if not isinstance(size := shape[-1], int) or size % 2:
        return None
    is_cut = [selected_ranges(part) for part in parts] == [
        {last: range(rotation.size)},
        {last: range(rotation.size, size)},
    ]
    return replace(rotation, x=head.inputs[0], shape=shape) if is_cut else None


def _products(rw: Rewriter, tensor: Tensor) -> Iterator[tuple[Tensor, ...]]:
    if node := made_by(rw, tensor, "Mul"):
        yield from itertools.permutations(node.inputs)


def _unshaped(rw: Rewriter, tensor: Tensor) -> Tensor:
    while node := made_by(rw, tensor, *RESHAPES):
        tensor = node.inputs[0]
    return tensor


def _joined(rw: Rewriter, tensor: Tensor) -> _Pairs | None:
    node = made_by(rw, _unshaped(rw, tensor), "Concat")
    if node is None or len(node.inputs) != 2 or not tensor.shape:
        return None
    first, second = node.inputs
    if not first.shape or first.shape != second.shape:
        return None
    block = dims.volume(first.shape[node.attrs["axis"] :])
    return _Pairs(first, second, block * 2 != tensor.shape[-1]) if block == 1 or block * 2 == tensor.shape[-1] else None


def _splits_into(rw: Rewriter, x: Tensor, shape: Shape, pairs: _Pairs) -> bool:
    """Whether joining the pairs gives `x`."""
    found = [
        {(view.source, view.runs, view.offset) for view in views(rw, part)} for part in (pairs.first, pairs.second)
    ]
    for view in views(rw, x):
        axes = view.axes(shape)
        if axes is None or len(axes[-1]) != 1:
            continue
        size, stride = axes[-1][0]
        step, distance = (2 * stride, stride) if pairs.is_interleaved else (stride, size // 2 * stride)
        runs = merged([*axes[:-1], [(size // 2, step)]])
        if (view.source, runs, view.offset) in found[0] and (view.source, runs, view.offset + distance) in found[1]:
            return True
    return False


def _is_paired(rw: Rewriter, table: Tensor, size: int, is_interleaved: bool) -> bool:
    """Whether the table holds the same number for both elements of each pair."""
    for _ in range(_LONGEST_CHAIN):
        if not table.shape or table.shape[-1] != size:
            break
        if isinstance(table, Constant):
            first, second = (table.values[..., part] for part in _halves(size, is_interleaved))
            return bool((first == second).all())
        if pairs := _joined(rw, table):
            return pairs.first is pairs.second and pairs.is_interleaved == is_interleaved
        for view in views(rw, table):
            axes = view.axes((*table.shape[:-1], *((size // 2, 2) if is_interleaved else (2, size // 2))))
            if axes and axes[-1 if is_interleaved else -2] == [(2, 0)]:
                return True
        if (source := _same_columns(rw, table)) is None:
            break
        table = source
    return False


def _same_columns(rw: Rewriter, table: Tensor) -> Tensor | None:
    """The tensor from which each column of the table is computed in the same way, given rows of the same length."""
    if step := affine_step(rw, table):
        return step.x
    node = made_by(rw, table, "Cos", "Sin", "Cast", "Expand", "Gather", "Slice", *RESHAPES)
    if node is None or not (shape := node.inputs[0].shape):
        return None
    if node.op == "Gather" and node.attrs.get("axis", 0) in (-1, len(shape) - 1):
        return None
    steps = node.input(4) if node.op == "Slice" else None
    return None if steps and not (isinstance(steps, Constant) and (steps.values > 0).all()) else node.inputs[0]


def _halves(size: int, is_interleaved: bool) -> tuple[slice, slice]:
    return (
        (slice(0, size, 2), slice(1, size, 2)) if is_interleaved else (slice(0, size // 2, 1), slice(size // 2, size))
    )


def _write(rw: Rewriter, rotation: _Rotation) -> Tensor:
    fused_type(rotation.x)
    if not rw.can_use(OPSET):
        refuse(f"needs opset {OPSET}")
    stored, order = _padded(rotation.shape), _order(rotation)
    shape = tuple(stored[axis] for axis in order)
    ways = [way for way in find_heads(rw, rotation.x, shape, order) if way.shape == shape]
    packed = cheapest(ways, packed=True)
    way = packed or cheapest(ways, packed=False)
    if way is None:
        refuse("the layout of the heads is unknown")
    sizes = Sizes(rw, [way.view.source, rotation.x])
    result = rw.op(
        "RotaryEmbedding",
        way.emit(rw, sizes, packed is not None),
        *(_table(rw, sizes, rotation, table, order, shape) for table in (rotation.cos, rotation.sin)),
        opset=OPSET,
        interleaved=1 if rotation.is_interleaved else None,
        num_heads=shape[1] if packed else None,
        rotary_embedding_dim=None if rotation.size == shape[3] else rotation.size,
    )
    if packed:
        result = unpack(rw, result, shape[1], shape[3])
    return sizes.reshape(result if order == PLAIN else rw.op("Transpose", result, perm=list(order)), rotation.shape)


def _order(rotation: _Rotation) -> Order:
    """Heads are on the axis along which the angles stay the same."""
    tables = [_padded(table.info.dims) for table in (rotation.cos, rotation.sin)]
    for order in (PLAIN, PACKED):
        if all(table[order[1]] == 1 for table in tables) and isinstance(_padded(rotation.shape)[order[1]], int):
            return order
    raise MismatchError("each head has angles of its own, or the number of heads is unknown")


def _table(rw: Rewriter, sizes: Sizes, rotation: _Rotation, table: Tensor, order: Order, shape: Shape) -> Tensor:
    """One entry for each pair, as [batch, length, pairs]. The operator does not broadcast it."""
    stored = _padded(table.info.dims)
    own, wanted = (stored[0], stored[order[2]]), (shape[0], shape[2])
    table = sizes.reshape(table, (*own, stored[3]))
    if stored[3] == rotation.size:
        part, _ = _halves(rotation.size, rotation.is_interleaved)
        table = rw.op("Slice", table, [part.start], [part.stop], [2], [part.step], opset=OPSET)
    if own == wanted:
        return table
    return sizes.expand(table, (*(1 if a == b else b for a, b in zip(own, wanted, strict=True)), 1))


def _padded(shape: Shape) -> Shape:
    return (1,) * (4 - len(shape)) + shape


fuse_rotary = RuleSet(
    "fuse-rotary", "Fuse RotaryEmbedding: by halves or interleaved, whole or partial.", [fuse_rotation]
)
