"""Rotary position embeddings: pairs (a, b) become (a cos - b sin, b cos + a sin).

A pair is an element of each half of a head or, if interleaved, two neighbours.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from onnx_opt.passes.analysis.affine import affine_step
from onnx_opt.passes.fuse.heads import PACKED, PLAIN, Order, cheapest, find_heads, unpack
from onnx_opt.passes.fuse.matching import MismatchError, declining, fused_type, refuse
from onnx_opt.passes.fuse.sizes import OPSET, Sizes
from onnx_opt.passes.fuse.views import RESHAPES, merged, views
from onnx_opt.passes.simplify.forms import producer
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
    parts: tuple[tuple[Tensor, range], ...]
    """Tensors that hold the input, each with its columns there."""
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
    rotation = _read(rw, result) or _read_partial(rw, result)
    if rotation is None:
        return None
    if (
        (user := result.only_user)
        and (larger := _read_partial(rw, user.outputs[0]))
        and _input(rw, larger, user.outputs[0])
    ):
        return None
    x = _input(rw, rotation, result)
    return _write(rw, rotation, x, result.info.dims) if x else None


def _read(rw: Rewriter, result: Tensor) -> _Rotation | None:
    if (size := _head_size(result)) is None:
        return None
    if total := producer(rw, result, "Add"):
        return _read_whole(rw, total, result.info.dims, size)
    pairs = _joined(rw, result)
    return _read_by_halves(rw, pairs, (*result.info.dims[:-1], size // 2)) if pairs else None


def _read_partial(rw: Rewriter, result: Tensor) -> _Rotation | None:
    concat, size = producer(rw, result, "Concat"), _head_size(result)
    if concat is None or size is None or concat.attrs["axis"] not in (-1, result.info.rank - 1):
        return None
    *rotated, rest = concat.inputs
    rotation = _read(rw, rotated[0]) if len(rotated) == 1 else None
    if len(rotated) == 2 and rotated[0].shape and rotated[0].shape == rotated[1].shape:
        rotation = _read_by_halves(rw, _Pairs(rotated[0], rotated[1], False), rotated[0].shape)
    return rotation and replace(rotation, parts=(*rotation.parts, (rest, range(rotation.size, size))))


def _head_size(result: Tensor) -> int | None:
    size = result.shape[-1] if result.shape and len(result.shape) in (3, 4) else None
    return size if isinstance(size, int) and size and size % 2 == 0 else None


def _read_whole(rw: Rewriter, total: Node, shape: Shape, size: int) -> _Rotation | None:
    """x * cos + join(-b, a) * sin."""
    for left, right in itertools.permutations(total.inputs):
        for (x, cos), (turned, sin) in itertools.product(_products(rw, left), _products(rw, right)):
            pairs = _joined(rw, turned) if x.shape == turned.shape == shape else None
            negation = pairs and affine_step(rw, _unshaped(rw, pairs.first))
            if not (pairs and negation) or (negation.scale, negation.shift) != (-1, 0):
                continue
            first, second = _halves(size, pairs.is_interleaved)
            if _holds_columns(rw, pairs.second, x, shape, first) and _holds_columns(rw, negation.x, x, shape, second):
                if not all(_is_paired(rw, table, size, pairs.is_interleaved) for table in (cos, sin)):
                    refuse("the two elements of a pair may have different angles")
                return _Rotation(((x, range(size)),), cos, sin, pairs.is_interleaved, size)
    return None


def _read_by_halves(rw: Rewriter, pairs: _Pairs, half: Shape) -> _Rotation | None:
    """join(a * cos - b * sin, b * cos + a * sin)."""
    real, imaginary = producer(rw, _unshaped(rw, pairs.first), "Sub"), producer(rw, _unshaped(rw, pairs.second), "Add")
    if real is None or imaginary is None or real.outputs[0].shape != half or not isinstance(half[-1], int):
        return None
    terms = [{frozenset(product) for product in _products(rw, term)} for term in imaginary.inputs]
    for (a, cos), (b, sin) in itertools.product(*(_products(rw, term) for term in real.inputs)):
        wanted = [{frozenset((b, cos))}, {frozenset((a, sin))}]
        has_shapes = a.shape == b.shape == half and all((table.shape or ())[-1:] == half[-1:] for table in (cos, sin))
        if has_shapes and terms in (wanted, wanted[::-1]) and _share_a_source(rw, a, b):
            first, second = _halves(2 * half[-1], pairs.is_interleaved)
            return _Rotation(((a, first), (b, second)), cos, sin, pairs.is_interleaved, 2 * half[-1])
    return None


def _share_a_source(rw: Rewriter, a: Tensor, b: Tensor) -> bool:
    return not {view.source for view in views(rw, a)}.isdisjoint(view.source for view in views(rw, b))


def _input(rw: Rewriter, rotation: _Rotation, result: Tensor) -> Tensor | None:
    """A tensor whose elements, in the result's shape, are those that the parts hold."""
    shape = result.info.dims
    for view in reversed(list(views(rw, rotation.parts[0][0]))):
        x = view.source
        fits = dims.volume(x.info.dims) == dims.volume(shape)
        if fits and all(_holds_columns(rw, part, x, shape, columns) for part, columns in rotation.parts):
            return x
    return None


def _products(rw: Rewriter, tensor: Tensor) -> Iterator[tuple[Tensor, ...]]:
    if node := producer(rw, tensor, "Mul"):
        yield from itertools.permutations(node.inputs)


def _unshaped(rw: Rewriter, tensor: Tensor) -> Tensor:
    while node := producer(rw, tensor, *RESHAPES):
        tensor = node.inputs[0]
    return tensor


def _joined(rw: Rewriter, tensor: Tensor) -> _Pairs | None:
    node = producer(rw, _unshaped(rw, tensor), "Concat")
    if node is None or len(node.inputs) != 2 or not tensor.shape:
        return None
    first, second = node.inputs
    if not first.shape or first.shape != second.shape:
        return None
    block = dims.volume(first.shape[node.attrs["axis"] :])
    return _Pairs(first, second, block * 2 != tensor.shape[-1]) if block == 1 or block * 2 == tensor.shape[-1] else None


def _holds_columns(rw: Rewriter, part: Tensor, x: Tensor, shape: Shape, columns: range) -> bool:
    """Whether `part` is these columns of `x`, taken in this shape."""
    found = {(view.source, view.runs, view.offset) for view in views(rw, part)}
    for view in views(rw, x):
        if (axes := view.axes(shape)) and len(axes[-1]) == 1:
            stride = axes[-1][0][1]
            runs = merged([*axes[:-1], [(len(columns), stride * columns.step)]])
            if (view.source, runs, view.offset + stride * columns.start) in found:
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
    node = producer(rw, table, "Cos", "Sin", "Cast", "Expand", "Gather", "Slice", *RESHAPES)
    if node is None or not (shape := node.inputs[0].shape):
        return None
    if node.op == "Gather" and node.attrs.get("axis", 0) in (-1, len(shape) - 1):
        return None
    steps = node.input(4) if node.op == "Slice" else None
    return None if steps and not (isinstance(steps, Constant) and (steps.values > 0).all()) else node.inputs[0]


def _halves(size: int, is_interleaved: bool) -> tuple[range, range]:
    return (range(0, size, 2), range(1, size, 2)) if is_interleaved else (range(size // 2), range(size // 2, size))


def _write(rw: Rewriter, rotation: _Rotation, x: Tensor, result_shape: Shape) -> Tensor:
    fused_type(x)
    if not rw.can_use(OPSET):
        refuse(f"needs opset {OPSET}")
    stored, order = _padded(result_shape), _order(rotation, _padded(result_shape))
    shape = tuple(stored[axis] for axis in order)
    ways = [way for way in find_heads(rw, x, shape, order) if way.shape == shape]
    packed = cheapest(ways, packed=True)
    way = packed or cheapest(ways, packed=False)
    if way is None:
        refuse("the layout of the heads is unknown")
    sizes = Sizes(rw, [way.view.source, x])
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
    return sizes.reshape(result if order == PLAIN else rw.op("Transpose", result, perm=list(order)), result_shape)


def _order(rotation: _Rotation, stored: Shape) -> Order:
    """Heads are on the axis along which the angles stay the same."""
    tables = [_padded(table.info.dims) for table in (rotation.cos, rotation.sin)]
    for order in (PLAIN, PACKED):
        if all(table[order[1]] == 1 for table in tables) and isinstance(stored[order[1]], int):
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
