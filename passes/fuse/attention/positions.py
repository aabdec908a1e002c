"""Masks that depend only on positions, as formulas in each element's indices, for every input size."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnx_opt.passes.fuse.matching import made_by
from onnx_opt.passes.fuse.views import RESHAPES
from onnx_opt.rewriter import Constant, Node, Rewriter, Tensor
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.ir.dtypes import Array

_DEEPEST = 24
_COMPARISONS = {"LessOrEqual": (1, 0), "Less": (1, 1), "GreaterOrEqual": (-1, 0), "Greater": (-1, 1)}


@dataclass(frozen=True)
class Formula:
    """`offset + sum(step * index)`, with one step for each axis. As a condition, it holds where that is at most 0."""

    offset: Dim
    steps: tuple[int, ...]

    def __add__(self, other: Formula) -> Formula:
        return Formula(self.offset + other.offset, tuple(a + b for a, b in zip(self.steps, other.steps, strict=True)))

    def scaled(self, factor: int, shift: Dim = 0) -> Formula:
        return Formula(self.offset * factor + shift, tuple(step * factor for step in self.steps))

    def negated(self) -> Formula:
        """The opposite condition."""
        return self.scaled(-1, 1)

    def always_holds(self, shape: Shape) -> bool:
        largest = sum(
            (step * (size - 1) for step, size in zip(self.steps, shape, strict=True) if step > 0), self.offset
        )
        return dims.at_most(largest, 0)

    def broadcast(self, shape: Shape, target: Shape) -> Formula | None:
        """The formula after broadcasting, unless an axis that it varies along may be repeated."""
        for step, size, wanted in zip(reversed(self.steps), reversed(shape), reversed(target), strict=False):
            if step and not _spans(size, wanted):
                return None
        return Formula(self.offset, (0,) * (len(target) - len(shape)) + self.steps)


def uniform_value(rw: Rewriter, tensor: Tensor) -> float | None:
    """The number that fills the tensor, if one does."""
    for _ in range(_DEEPEST):
        if isinstance(tensor, Constant):
            values = tensor.values
            return float(values.flat[0]) if values.size and (values == values.flat[0]).all() else None
        node = made_by(rw, tensor, "ConstantOfShape", "Expand", *RESHAPES)
        if node is None:
            break
        if node.op == "ConstantOfShape":
            return float(node.attrs["value"].values.item()) if "value" in node.attrs else 0.0
        tensor = node.inputs[0]
    return None


def triangle(values: Array) -> Formula | None:
    """The condition, if a boolean array is the same everywhere or holds one triangle throughout."""
    if values.all() or not values.any():
        return Formula(int(not values.all()), (0,) * values.ndim)
    if values.ndim < 2:
        return None
    first = values[(0,) * (values.ndim - 2)]
    if not first[0, 0] and first[0, -1]:
        opposite = triangle(~values)
        return opposite and opposite.negated()
    diagonal = int(first[0].sum()) - 1
    rows, columns = first.shape
    if not (values == np.tri(rows, columns, diagonal, bool)).all():
        return None
    return Formula(-diagonal, (0,) * (values.ndim - 2) + (-int(rows > 1), int(columns > 1)))


class Positions:
    """Derives formulas for integer and boolean tensors, and remembers them."""

    def __init__(self, rw: Rewriter) -> None:
        self._rw, self._depth = rw, 0
        self._known: dict[tuple[Tensor, str], Formula | None] = {}

    def value(self, tensor: Tensor) -> Formula | None:
        """The formula that an integer tensor equals."""
        return self._remembered(tensor, self._value) if tensor.dtype in (dtypes.INT64, dtypes.INT32) else None

    def condition(self, tensor: Tensor) -> Formula | None:
        """The condition under which an element is not zero."""
        return self._remembered(tensor, self._condition)

    def _remembered(self, tensor: Tensor, derive: Callable[[Tensor], Formula | None]) -> Formula | None:
        key = (tensor, derive.__name__)
        if key not in self._known:
            if tensor.shape is None or self._depth > _DEEPEST:
                return None
            self._depth += 1
            self._known[key] = derive(tensor)
            self._depth -= 1
        return self._known[key]

    def _value(self, tensor: Tensor) -> Formula | None:
        shape = tensor.info.dims
        if isinstance(tensor, Constant):
            return _progression(tensor.values)
        if (elements := tensor.info.value) is not None and elements.size == 1:
            return Formula(tensor.info.elements[0], (0,) * len(shape))
        node = made_by(self._rw, tensor, "Range", "Add", "Sub", "Cast")
        if node is None:
            return self._moved(tensor, self.value)
        if node.op == "Cast":
            return self.value(node.inputs[0])
        if node.op == "Range":
            start, step = self.value(node.inputs[0]), self.value(node.inputs[2])
            return Formula(start.offset, (step.offset,)) if start and step and isinstance(step.offset, int) else None
        return self._sum(node, 1 if node.op == "Add" else -1)

    def _condition(self, tensor: Tensor) -> Formula | None:
        rw, shape = self._rw, tensor.info.dims
        if isinstance(tensor, Constant):
            return triangle(tensor.values != 0)
        if (number := uniform_value(rw, tensor)) is not None:
            return Formula(int(not number), (0,) * len(shape))
        node = made_by(rw, tensor, "Not", "Cast", "Equal", "Trilu", *_COMPARISONS)
        if node is None:
            return self._moved(tensor, self.condition)
        x = node.inputs[0]
        if node.op in _COMPARISONS:
            difference = self._sum(node, -1)
            return difference and difference.scaled(*_COMPARISONS[node.op])
        if node.op == "Cast":
            return self.condition(x) if dtypes.BOOL in (x.dtype, tensor.dtype) else None
        if node.op == "Trilu":
            return self._trilu(node)
        if node.op == "Equal" and (x.shape != shape or uniform_value(rw, node.inputs[1]) != 0):
            return None
        inner = self.condition(x)
        return inner and inner.negated()

    def _sum(self, node: Node, sign: int) -> Formula | None:
        left, right = (self.value(x) for x in node.inputs)
        shape = node.outputs[0].info.dims
        left = left and left.broadcast(node.inputs[0].info.dims, shape)
        right = right and right.broadcast(node.inputs[1].info.dims, shape)
        return left + right.scaled(sign) if left and right else None

    def _trilu(self, node: Node) -> Formula | None:
        x, given = node.inputs[0], node.input(1)
        inner, diagonal = self.condition(x), self.value(given) if given else Formula(0, ())
        if not inner or not diagonal or not inner.always_holds(x.info.dims):
            return None
        lower = Formula(-diagonal.offset, (0,) * (x.info.rank - 2) + (-1, 1))
        return lower.scaled(-1) if node.attrs.get("upper", 1) else lower

    def _moved(self, tensor: Tensor, derive: Callable[[Tensor], Formula | None]) -> Formula | None:
        node = made_by(self._rw, tensor, "Expand", "Transpose", "Slice", *RESHAPES)
        if node is None or (inner := derive(node.inputs[0])) is None:
            return None
        before, after = node.inputs[0].info.dims, tensor.info.dims
        if node.op == "Expand":
            return inner.broadcast(before, after)
        if node.op == "Transpose":
            return Formula(
                inner.offset, tuple(inner.steps[a] for a in node.attrs.get("perm") or range(len(after))[::-1])
            )
        if node.op == "Slice":
            return _sliced(inner, node)
        if [size for size in before if size != 1] != [size for size in after if size != 1]:
            return None
        steps = iter([step for step, size in zip(inner.steps, before, strict=True) if size != 1])
        return Formula(inner.offset, tuple(0 if size == 1 else next(steps) for size in after))


def _spans(size: Dim, wanted: Dim) -> bool:
    """Whether two sizes are equal in every run in which they broadcast, as n and min(n, 512) are."""
    if size == wanted:
        return True
    atom = None if isinstance(size, int) else size.atom
    return bool(atom and atom.kind == "min" and all(arg == wanted or dims.at_most(2, arg) for arg in atom.args))


def _progression(values: Array) -> Formula | None:
    if not values.size:
        return None
    first = int(values.flat[0])
    steps = [int(values.take(1, axis).flat[0]) - first if size > 1 else 0 for axis, size in enumerate(values.shape)]
    if max(map(abs, (first, *steps))) > math.isqrt(np.iinfo(np.int64).max):
        return None
    indices: tuple[Array, ...] = np.indices(values.shape, sparse=True)
    expected = sum((step * index for step, index in zip(steps, indices, strict=True)), first)
    return Formula(first, tuple(steps)) if (values == expected).all() else None


def _sliced(inner: Formula, node: Node) -> Formula | None:
    starts, axes, steps = node.input(1), node.input(3), node.input(4)
    if starts is None or starts.info.value is None or (axes and not axes.info.is_constant):
        return None
    if steps and not (steps.info.is_constant and (steps.info.array == 1).all()):
        return None
    offset = inner.offset
    for index, start in enumerate(starts.info.elements):
        if not dims.at_most(0, start):
            return None
        offset = offset + start * inner.steps[axes.info.array[index] if axes else index]
    return Formula(offset, inner.steps)
