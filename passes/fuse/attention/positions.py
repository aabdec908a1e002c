"""Derives the formulas of masks that depend only on positions, for every input size."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from onnx_opt.passes.fuse.attention.formulas import Formula, progression, triangle, unless_empty
from onnx_opt.passes.fuse.views import RESHAPES
from onnx_opt.passes.simplify.forms import producer
from onnx_opt.rewriter import Constant, Node, Rewriter, Tensor
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Shape

_Derivation: TypeAlias = Callable[[Tensor], Formula | None]

_DEEPEST = 32
# The factor and the shift that turn `a - b` into the condition.
_COMPARISONS = {"LessOrEqual": (1, 0), "Less": (1, 1), "GreaterOrEqual": (-1, 0), "Greater": (-1, 1)}


def uniform_value(rw: Rewriter, tensor: Tensor) -> float | None:
    """The number that fills the tensor, if one does."""
    for _ in range(_DEEPEST):
        if isinstance(tensor, Constant):
            values = tensor.values
            is_uniform = values.size and values.dtype != dtypes.STRING and (values == values.flat[0]).all()
            return float(values.flat[0]) if is_uniform else None
        node = producer(rw, tensor, "ConstantOfShape", "Expand", *RESHAPES)
        if node is None:
            break
        if node.op == "ConstantOfShape":
            return float(node.attrs["value"].values.item()) if "value" in node.attrs else 0.0
        tensor = node.inputs[0]
    return None


class Positions:
    """Remembers what it derives. Without queries a mask has no effect, so it assumes that there are some."""

    def __init__(self, rw: Rewriter, queries: Dim) -> None:
        self._rw, self._queries, self._depth = rw, queries, 0
        self._known: dict[tuple[Tensor, str], Formula | None] = {}

    def shape(self, tensor: Tensor) -> Shape:
        return tuple(unless_empty(size, self._queries) for size in tensor.info.dims)

    def value(self, tensor: Tensor) -> Formula | None:
        """The formula that an integer tensor equals."""
        return self._remembered(tensor, self._value) if tensor.dtype in (dtypes.INT64, dtypes.INT32) else None

    def condition(self, tensor: Tensor) -> Formula | None:
        """The condition under which an element is not zero."""
        return None if tensor.dtype == dtypes.STRING else self._remembered(tensor, self._condition)

    def _remembered(self, tensor: Tensor, derive: _Derivation) -> Formula | None:
        key = (tensor, derive.__name__)
        if key not in self._known:
            if tensor.shape is None or self._depth > _DEEPEST:
                return None
            self._depth += 1
            self._known[key] = derive(tensor)
            self._depth -= 1
        return self._known[key]

    def _value(self, tensor: Tensor) -> Formula | None:
        rank = tensor.info.rank
        if isinstance(tensor, Constant):
            return progression(tensor.values)
        if (elements := tensor.info.value) is not None and elements.size == 1:
            return Formula.constant(unless_empty(tensor.info.elements[0], self._queries), rank)
        node = producer(self._rw, tensor, "Range", "Add", "Sub", "Cast", "CumSum", "Concat")
        if node is None:
            return self._moved(tensor, self.value)
        x = node.inputs[0]
        if node.op == "Range":
            start, step = self.value(x), self.value(node.inputs[2])
            return Formula(start.offset, (step.offset,)) if start and step and isinstance(step.offset, int) else None
        if node.op == "Cast" and x.dtype == dtypes.BOOL:
            inner = self.condition(x)
            return Formula.constant(0, rank) if inner and inner.negated().always_holds(self.shape(x)) else None
        if node.op == "Cast":
            return self.value(x)
        if node.op == "CumSum":
            return zero if self.value(x) == (zero := Formula.constant(0, rank)) else None
        return self._joined(node) if node.op == "Concat" else self._sum(node, 1 if node.op == "Add" else -1)

    def _condition(self, tensor: Tensor) -> Formula | None:
        if isinstance(tensor, Constant):
            return triangle(tensor.values != 0)
        if (number := uniform_value(self._rw, tensor)) is not None:
            return Formula.constant(int(not number), tensor.info.rank)
        node = producer(self._rw, tensor, "Not", "Cast", "Equal", "Trilu", *_COMPARISONS)
        if node is None:
            return self._moved(tensor, self.condition)
        x = node.inputs[0]
        if node.op == "Cast":
            return self.condition(x) if dtypes.BOOL in (x.dtype, tensor.dtype) else None
        if node.op == "Trilu":
            return self._trilu(node)
        if node.op == "Not" or (node.op == "Equal" and self._is_zero_test(node)):
            inner = self.condition(x)
            return inner and inner.negated()
        difference = self._sum(node, -1)
        if node.op == "Equal":
            return difference if difference == Formula.constant(0, tensor.info.rank) else None
        return difference and difference.scaled(*_COMPARISONS[node.op])

    def _is_zero_test(self, node: Node) -> bool:
        x, other = node.inputs
        return x.shape == node.outputs[0].shape and uniform_value(self._rw, other) == 0 and not self.value(x)

    def _spread(self, tensor: Tensor, shape: Shape) -> Formula | None:
        own = self.value(tensor)
        return own and own.broadcast(self.shape(tensor), shape)

    def _sum(self, node: Node, sign: int) -> Formula | None:
        left, right = (self._spread(x, self.shape(node.outputs[0])) for x in node.inputs)
        return left + right.scaled(sign) if left and right else None

    def _joined(self, node: Node) -> Formula | None:
        """The last part's formula, if the earlier parts follow it too."""
        axis, last = node.attrs["axis"], self.value(node.inputs[-1])
        if last is None:
            return None
        offset = last.offset
        for part in reversed(node.inputs[:-1]):
            if (own := self.value(part)) is None:
                return None
            shape = self.shape(part)
            offset = offset - last.steps[axis] * shape[axis]
            if own.broadcast(shape, shape) != Formula(offset, last.steps).broadcast(shape, shape):
                return None
        return Formula(offset, last.steps)

    def _trilu(self, node: Node) -> Formula | None:
        x, given = node.inputs[0], node.input(1)
        inner, diagonal = self.condition(x), self.value(given) if given else Formula(0, ())
        if not inner or not diagonal or not inner.always_holds(self.shape(x)):
            return None
        lower = Formula(-diagonal.offset, (0,) * (x.info.rank - 2) + (-1, 1))
        return lower.scaled(-1) if node.attrs.get("upper", 1) else lower

    def _moved(self, tensor: Tensor, derive: _Derivation) -> Formula | None:
        node = producer(self._rw, tensor, "Expand", "Transpose", "Slice", "Gather", "GatherND", *RESHAPES)
        if node is None or (inner := derive(node.inputs[0])) is None:
            return None
        before, after = self.shape(node.inputs[0]), self.shape(tensor)
        if not any(inner.steps):
            return Formula.constant(inner.offset, len(after))
        if node.op == "Expand":
            return inner.broadcast(before, after)
        if node.op == "Transpose":
            order = node.attrs.get("perm") or range(len(after))[::-1]
            return Formula(inner.offset, tuple(inner.steps[axis] for axis in order))
        if node.op == "Slice":
            return self._sliced(inner, node)
        if node.op in ("Gather", "GatherND"):
            return self._gathered(inner, node)
        if [size for size in before if size != 1] != [size for size in after if size != 1]:
            return None
        steps = iter([step for step, size in zip(inner.steps, before, strict=True) if size != 1])
        return Formula(inner.offset, tuple(0 if size == 1 else next(steps) for size in after))

    def _sliced(self, inner: Formula, node: Node) -> Formula | None:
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

    def _gathered(self, inner: Formula, node: Node) -> Formula | None:
        """Elements picked by one index tensor for each axis."""
        indices, shape = node.inputs[1], self.shape(node.outputs[0])
        if node.op == "Gather":
            parts = [indices]
        elif (stack := producer(self._rw, indices, "Concat")) and stack.attrs["axis"] in (-1, len(shape)):
            parts = stack.inputs
        else:
            return None
        if len(parts) != len(inner.steps) or node.attrs.get("batch_dims") or indices.shape is None:
            return None
        result = Formula.constant(inner.offset, len(shape))
        for step, part in zip(inner.steps, parts, strict=True):
            index = self.value(part)
            if index is None or not index.scaled(-1).always_holds(self.shape(part)):
                return None
            if node.op == "GatherND" and self.shape(part)[-1] != 1:
                return None
            result = result + Formula(index.offset, index.steps[: len(shape)]).scaled(step)
        return result
