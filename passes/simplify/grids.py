"""Recognizes integer tensors whose elements are a linear function of their position."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnx_opt.passes.simplify import forms
from onnx_opt.rewriter import Constant, Node, Tensor
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.ir.dtypes import INT64, Array

_DEEPEST = 8
_LARGEST_CONSTANT = 1 << 16


@dataclass(frozen=True)
class Grid:
    """The element at (i, j, ...) is offset + i * steps[0] + j * steps[1] + ...; axes of size 1 have step 0."""

    shape: Shape
    offset: Dim
    steps: tuple[Dim, ...]

    @staticmethod
    def of(shape: Shape, offset: Dim, steps: tuple[Dim, ...]) -> Grid:
        return Grid(shape, offset, tuple(0 if size == 1 else step for size, step in zip(shape, steps, strict=True)))

    @property
    def is_uniform(self) -> bool:
        return all(step == 0 for step in self.steps)

    def spread(self, shape: Shape) -> Grid | None:
        """The grid after broadcasting. A size that may be 1 in one run and not in another makes it no grid."""
        lead = len(shape) - len(self.shape)
        if any(step != 0 and a != b for step, a, b in zip(self.steps, self.shape, shape[lead:], strict=True)):
            return None
        return Grid(shape, self.offset, (0,) * lead + self.steps)

    def viewed(self, shape: Shape) -> Grid | None:
        if forms.without_ones(shape) != forms.without_ones(self.shape):
            return None
        steps = (step for step, size in zip(self.steps, self.shape, strict=True) if size != 1)
        return Grid(shape, self.offset, tuple(0 if size == 1 else next(steps) for size in shape))

    def plus(self, other: Grid) -> Grid:
        steps = tuple(a + b for a, b in zip(self.steps, other.steps, strict=True))
        return Grid(self.shape, self.offset + other.offset, steps)

    def times(self, factor: Dim) -> Grid:
        return Grid(self.shape, self.offset * factor, tuple(step * factor for step in self.steps))

    def least(self) -> Dim | None:
        """The smallest element, if there are any."""
        total = self.offset
        for size, step in zip(self.shape, self.steps, strict=True):
            if dims.at_most(step, 0):
                total += step * (size - 1)
            elif not dims.at_most(0, step):
                return None
        return total


def grid_of(tensor: Tensor, depth: int = _DEEPEST) -> Grid | None:
    shape, node = tensor.shape, tensor.producer
    if shape is None or tensor.dtype is None or tensor.dtype != INT64:
        return None
    if isinstance(tensor, Constant):
        return constant_grid(tensor.values)
    if (value := tensor.info.value) is not None and value.size == 1:
        return Grid(shape, value.item(), (0,) * len(shape))
    if node is None or node.domain or node.op not in _READERS or not depth:
        return None
    return _READERS[node.op](node, shape, depth - 1)


def constant_grid(values: Array) -> Grid | None:
    if (
        not 0 < values.size <= _LARGEST_CONSTANT
        or not -dims.LARGEST_SIZE < values.min() <= values.max() < dims.LARGEST_SIZE
    ):
        return None
    steps = [np.diff(values, axis=axis) for axis in range(values.ndim)]
    if any(step.size and step.min() != step.max() for step in steps):
        return None
    return Grid(values.shape, values.item(0), tuple(step.item(0) if step.size else 0 for step in steps))


def _range(node: Node, shape: Shape, depth: int) -> Grid | None:
    start, delta = grid_of(node.inputs[0], depth), grid_of(node.inputs[2], depth)
    return start and delta and Grid.of(shape, start.offset, (delta.offset,))


def _view(node: Node, shape: Shape, depth: int) -> Grid | None:
    grid = grid_of(node.inputs[0], depth)
    return grid and grid.viewed(shape)


def _expand(node: Node, shape: Shape, depth: int) -> Grid | None:
    grid = grid_of(node.inputs[0], depth)
    return grid and grid.spread(shape)


def _arithmetic(node: Node, shape: Shape, depth: int) -> Grid | None:
    operands = []
    for tensor in node.inputs:
        grid = grid_of(tensor, depth)
        if grid is None or (spread := grid.spread(shape)) is None:
            return None
        operands.append(spread)
    a, b = operands
    if node.op != "Mul":
        return a.plus(b if node.op == "Add" else b.times(-1))
    return a.times(b.offset) if b.is_uniform else b.times(a.offset) if a.is_uniform else None


_READERS: dict[str, Callable[[Node, Shape, int], Grid | None]] = {
    "Range": _range,
    "Expand": _expand,
    **dict.fromkeys(forms.VIEWS, _view),
    **dict.fromkeys(("Add", "Sub", "Mul"), _arithmetic),
}
