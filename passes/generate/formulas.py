"""Derives the formula of each tensor that follows from positions alone: masks, biases and position embeddings.

A formula describes one text without padding. Its attention mask is all ones, and its positions count up from PAST.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from typing import TypeAlias

import numpy as np

from onnx_opt.passes.generate.expressions import (
    FALSE,
    Expr,
    Lookup,
    UnprovenError,
    apply,
    cast,
    number,
    type_of,
    variables_of,
    where,
    working_type,
)
from onnx_opt.passes.generate.signature import Signature
from onnx_opt.passes.generate.sizes import PAST, atom_of
from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Constant, Node, Tensor
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ir.info import NotKnownError

Index: TypeAlias = "tuple[Expr, ...]"

_DEEPEST = 100
_REDUCTIONS = ("ReduceSum", "ReduceMax", "ReduceMin")


class Formulas:
    """The tensors in `varying` change from step to step, so each needs a formula. Any other can be looked up."""

    def __init__(self, signature: Signature, varying: Container[Tensor]) -> None:
        self._signature = signature
        self._varying = varying
        self._known: dict[tuple[Tensor, Index], Expr] = {}
        self._depth = 0

    def element(self, tensor: Tensor, index: Index) -> Expr:
        """The tensor's element at an index that is in range. Raises UnprovenError if it has no formula."""
        if tensor.dtype is None or tensor.shape is None or len(tensor.shape) != len(index):
            raise UnprovenError(f"the shape of {tensor.name!r} is unknown")
        index = tuple(0 if size == 1 else at for at, size in zip(index, tensor.shape, strict=True))
        if (tensor, index) not in self._known:
            try:
                expr = self._derived(tensor, index)
            except UnprovenError:
                if tensor in self._varying:
                    raise
                expr = Lookup(tensor, index, working_type(tensor.dtype))
            self._known[tensor, index] = expr
        return self._known[tensor, index]

    def spread(self, tensor: Tensor, shape: Shape, index: Index) -> Expr:
        """The element at `index` once the tensor is broadcast to `shape`."""
        own = tensor.shape or ()
        skipped = len(shape) - len(own)
        # Of sizes that are not shown to be equal, either may be a 1 that is repeated.
        axes = zip(own, shape[skipped:], index[skipped:], strict=False)
        return self.element(tensor, tuple(at if size == wanted else dims.unknown() for size, wanted, at in axes))

    def _derived(self, tensor: Tensor, index: Index) -> Expr:
        node = tensor.producer
        if isinstance(tensor, Constant):
            return _constant(tensor.values, index)
        if node is None:
            return self._input(tensor, index)
        value = tensor.info.value
        if value is not None and value.dtype == object and all(isinstance(at, int) for at in index):
            size: Dim = value[tuple(np.array(index, int))]
            if all(atom.kind == "named" for atom in variables_of(size)):
                return size
        rule = _RULES.get(node.op) if node.is_op(*_RULES) and node.opset >= 11 and self._depth < _DEEPEST else None
        self._depth += 1
        try:
            expr = rule(self, node, index) if rule else None
        except NotKnownError:
            expr = None
        finally:
            self._depth -= 1
        if expr is None:
            raise UnprovenError(f"{node.label} depends on the cache's length in a way that is not understood")
        return expr

    def _input(self, tensor: Tensor, index: Index) -> Expr:
        assert tensor.dtype is not None
        if tensor.name == self._signature.mask:
            return cast(1, tensor.dtype)
        if tensor.name in (self._signature.positions, self._signature.slots):
            return cast(apply("Add", PAST, index[-1]), tensor.dtype)
        raise UnprovenError(f"a mask or a position depends on the values of {tensor.name!r}")


def flat_index(index: Index, shape: Shape) -> Expr:
    flat: Expr = 0
    for at, size in zip(index, shape, strict=True):
        flat = apply("Add", apply("Mul", flat, size), at)
    return flat


def _constant(values: Array, index: Index) -> Expr:
    """A number, a progression or a triangle, which are what exporters fold masks and positions into."""
    if not values.size:
        raise UnprovenError("a constant is empty")
    if all(isinstance(at, int) for at in index):
        return number(values[tuple(np.array(index, int))])
    first = values.flat[0]
    if first == values.flat[-1] == values.flat[values.size // 2] and (values == first).all():
        return number(values[(0,) * values.ndim])
    if values.ndim > 1 and values.size == values.shape[-2] * values.shape[-1]:
        matrix = values.reshape(values.shape[-2:])
        above = matrix[0, -1]
        if matrix[-1, 0] == first and (matrix == np.where(np.tri(*matrix.shape, dtype=np.bool_), first, above)).all():
            return where(apply("LessOrEqual", index[-1], index[-2]), number(first), number(above))
    if values.dtype.kind == "i" and values.size == max(values.shape):
        step = int(values.flat[1]) - int(first)
        if (values.ravel() == int(first) + step * np.arange(values.size)).all():
            return cast(apply("Add", int(first), apply("Mul", step, flat_index(index, values.shape))), values.dtype)
    raise UnprovenError("a constant has no formula")


def _pointwise(formulas: Formulas, node: Node, index: Index) -> Expr:
    shape = node.outputs[0].info.dims
    return apply(node.op, *(formulas.spread(x, shape, index) for x in node.inputs), **node.attrs)


def _expand(formulas: Formulas, node: Node, index: Index) -> Expr:
    return formulas.spread(node.inputs[0], node.outputs[0].info.dims, index)


def _tile(formulas: Formulas, node: Node, index: Index) -> Expr:
    axes = zip(index, node.inputs[0].info.dims, node.outputs[0].info.dims, strict=True)
    return formulas.element(node.inputs[0], tuple(at if a == b else apply("Mod", at, a) for at, a, b in axes))


def _view(formulas: Formulas, node: Node, index: Index) -> Expr:
    before, after = node.inputs[0].info.dims, node.outputs[0].info.dims
    if forms.without_ones(before) == forms.without_ones(after):
        kept = iter([at for at, size in zip(index, after, strict=True) if size != 1])
        return formulas.element(node.inputs[0], tuple(0 if size == 1 else next(kept) for size in before))
    flat = flat_index(index, after)
    source = [apply("Div", flat, dims.volume(before[axis + 1 :])) for axis in range(len(before))]
    source[1:] = [apply("Mod", at, size) for at, size in zip(source[1:], before[1:], strict=True)]
    return formulas.element(node.inputs[0], tuple(source))


def _transpose(formulas: Formulas, node: Node, index: Index) -> Expr | None:
    order = forms.order_of(node)
    return None if order is None else formulas.element(node.inputs[0], tuple(index[at] for at in forms.inverse(order)))


def _slice(formulas: Formulas, node: Node, index: Index) -> Expr | None:
    """The end decides only the shape, and a start past the end leaves no index in range."""
    if (cuts := forms.cuts_of(node)) is None:
        return None
    source = list(index)
    for axis, (start, _, step) in cuts.items():
        if not isinstance(step, int) or step < 1:
            return None
        if dims.at_most(start, -1):
            start = dims.maximum(start + node.inputs[0].info.dims[axis], 0)
        elif not dims.at_most(0, start):
            return None
        source[axis] = apply("Add", start, apply("Mul", index[axis], step))
    return formulas.element(node.inputs[0], tuple(source))


def _concat(formulas: Formulas, node: Node, index: Index) -> Expr:
    axis = node.attrs["axis"] % len(index)
    parts: list[tuple[Expr, Expr]] = []
    start: Dim = 0
    for part in node.inputs:
        size = part.info.dims[axis]
        is_before_end = apply("Less", index[axis], start + size)
        is_reached = apply("And", is_before_end, apply("LessOrEqual", start, index[axis]))
        if size != 0 and is_reached != FALSE:
            at = apply("Sub", index[axis], start)
            if isinstance(size, int):  # every part is computed, so it must be looked up within its range
                at = apply("Min", apply("Max", at, 0), size - 1)
            parts.append((is_before_end, formulas.element(part, (*index[:axis], at, *index[axis + 1 :]))))
        start = start + size
    if not parts:
        raise UnprovenError(f"{node.label} is empty")
    return functools.reduce(lambda later, part: where(part[0], part[1], later), reversed(parts[:-1]), parts[-1][1])


def _gather(formulas: Formulas, node: Node, index: Index) -> Expr:
    table, indices = node.inputs
    axis = node.attrs.get("axis", 0) % table.info.rank
    end = axis + indices.info.rank
    at = _from_start(formulas.element(indices, index[axis:end]), table.info.dims[axis])
    return formulas.element(table, (*index[:axis], at, *index[end:]))


def _gather_elements(formulas: Formulas, node: Node, index: Index) -> Expr:
    table, indices = node.inputs
    axis = node.attrs.get("axis", 0) % table.info.rank
    at = _from_start(formulas.element(indices, index), table.info.dims[axis])
    return formulas.element(table, (*index[:axis], at, *index[axis + 1 :]))


def _gather_nd(formulas: Formulas, node: Node, index: Index) -> Expr | None:
    table, indices = node.inputs
    if node.attrs.get("batch_dims"):
        return None
    leading = index[: indices.info.rank - 1]
    named = _coordinates(formulas, indices, leading, table.info.dims)
    return None if named is None else formulas.element(table, (*named, *index[len(leading) :]))


def _scatter_nd(formulas: Formulas, node: Node, index: Index) -> Expr | None:
    """Only an assignment to the whole tensor, which is what `mask[:, :, :, :length] = ...` becomes."""
    table, indices, updates = node.inputs
    leading = index[: indices.info.rank - 1]
    if node.attrs.get("reduction", "none") != "none" or updates.info.dims != table.info.dims:
        return None
    general = tuple(0 if size == 1 else dims.unknown() for size in table.info.dims[: len(leading)])
    return (
        formulas.element(updates, index)
        if _coordinates(formulas, indices, general, table.info.dims) == general
        else None
    )


def _coordinates(formulas: Formulas, indices: Tensor, leading: Index, shape: Shape) -> Index | None:
    depth = indices.info.dims[-1]
    if not isinstance(depth, int):
        return None
    return tuple(_from_start(formulas.element(indices, (*leading, axis)), shape[axis]) for axis in range(depth))


def _from_start(at: Expr, size: Dim) -> Expr:
    return where(apply("Less", at, 0), apply("Add", at, size), at)


def _range(formulas: Formulas, node: Node, index: Index) -> Expr:
    start, _, step = (formulas.element(x, (0,) * x.info.rank) for x in node.inputs)
    return apply("Add", start, apply("Mul", cast(index[0], type_of(step)), step))


def _filled(formulas: Formulas, node: Node, index: Index) -> Expr:
    return number(node.attrs["value"].values.reshape(()) if "value" in node.attrs else np.float32(0))


def _triangle(formulas: Formulas, node: Node, index: Index) -> Expr:
    given = node.input(1)
    diagonal = formulas.element(given, (0,) * given.info.rank) if given else 0
    ahead = apply("Sub", index[-1], index[-2])
    is_kept = apply("GreaterOrEqual" if node.attrs.get("upper", 1) else "LessOrEqual", ahead, diagonal)
    kept = formulas.element(node.inputs[0], index)
    return where(is_kept, kept, cast(0, type_of(kept)))


def _cumulative_sum(formulas: Formulas, node: Node, index: Index) -> Expr | None:
    axis = int(node.inputs[1].info.array.item()) % len(index)
    term = _uniform_along(formulas, node.inputs[0], index, [axis])
    if term is None or node.attrs.get("reverse"):
        return None
    count = apply("Add", index[axis], 0 if node.attrs.get("exclusive") else 1)
    return apply("Mul", cast(count, type_of(term)), term)


def _reduction(formulas: Formulas, node: Node, index: Index) -> Expr | None:
    shape, given = node.inputs[0].info.dims, node.input(1)
    axes = [axis % len(shape) for axis in (given.info.array.tolist() if given else node.attrs.get("axes", ()))]
    if not axes and node.attrs.get("noop_with_empty_axes"):
        return None
    axes = axes or list(range(len(shape)))
    if not node.attrs.get("keepdims", 1):
        kept = iter(index)
        index = tuple(0 if axis in axes else next(kept) for axis in range(len(shape)))
    term = _uniform_along(formulas, node.inputs[0], index, axes)
    if term is None or node.op != "ReduceSum":
        return term
    return apply("Mul", cast(dims.volume(shape[axis] for axis in axes), type_of(term)), term)


def _uniform_along(formulas: Formulas, tensor: Tensor, index: Index, axes: Sequence[int]) -> Expr | None:
    """The element, if it is the same all along these axes."""
    anywhere = {axis: dims.unknown() for axis in axes}
    term = formulas.element(tensor, tuple(anywhere.get(axis, at) for axis, at in enumerate(index)))
    return term if variables_of(term).isdisjoint(map(atom_of, anywhere.values())) else None


def _outer_product(formulas: Formulas, node: Node, index: Index) -> Expr | None:
    """Frequencies times positions."""
    left, right = node.inputs
    if min(left.info.rank, right.info.rank) < 2 or left.info.dims[-1] != 1:
        return None
    *batch, rows, columns = node.outputs[0].info.dims
    return apply(
        "Mul",
        formulas.spread(left, (*batch, rows, 1), (*index[:-1], 0)),
        formulas.spread(right, (*batch, 1, columns), (*index[:-2], 0, index[-1])),
    )


_RULES: dict[str, Callable[[Formulas, Node, Index], Expr | None]] = {
    **dict.fromkeys(forms.POINTWISE, _pointwise),
    **dict.fromkeys((*forms.VIEWS, "Identity"), _view),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    "Concat": _concat,
    "ConstantOfShape": _filled,
    "CumSum": _cumulative_sum,
    "Expand": _expand,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "MatMul": _outer_product,
    "Range": _range,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _triangle,
}
