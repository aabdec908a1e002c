"""Einsum, as a chain of matrix products."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.math.products import matmul
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.tensor.casts import as_type

# A letter, or for an axis that an ellipsis stands for, its distance from the ellipsis's end.
Labels = list[str | int]


class _Operand(NamedTuple):
    values: Value
    labels: Labels

    def sizes(self, labels: Labels) -> list[int]:
        return [self.values.shape[self.labels.index(label)] for label in labels]

    def grouped(self, *groups: Labels) -> Value:
        """With one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        return self.values.transpose(order).reshape([math.prod(self.sizes(group)) for group in groups])


def _einsum_shape(*inputs: Info, equation: str) -> Info:
    return inputs[0].reshaped(_parse(equation, [x.dims for x in inputs])[2])


@operator("Einsum", shape=_einsum_shape, widen=True)
def einsum(xp: XP, *inputs: Value, equation: str) -> Value:
    terms, output, shape = _parse(equation, [x.shape for x in inputs])
    sizes = _label_sizes(terms, [x.shape for x in inputs])
    waiting = [_plain(xp, x, labels, sizes) for x, labels in zip(inputs, terms, strict=True)]
    result = waiting.pop(0)
    while waiting:
        other = waiting.pop(0)
        result = _contract(xp, result, other, output + [label for rest in waiting for label in rest.labels])
    result = _summed(xp, result, output)
    return result.grouped(*([label] for label in output if label in result.labels)).reshape(shape)


def _parse(equation: str, shapes: Sequence[Shape]) -> tuple[list[Labels], Labels, Shape]:
    """The labels of the inputs and of the output, and the output's shape."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_labels(term, len(shape)) for term, shape in zip(left.split(","), shapes, strict=True)]
    sizes = _label_sizes(terms, shapes)
    if not arrow:
        right = "..." + "".join(
            sorted(letter for letter, uses in Counter(left).items() if uses == 1 and letter.isalpha())
        )
    output = _labels(right, len(right.replace("...", "")) + sum(isinstance(label, int) for label in sizes))
    if len(set(output)) < len(output) or not set(output) <= set(sizes):
        raise ValueError(f"the output of {equation!r} repeats a label, or has one that no input has")
    return terms, output, tuple(sizes[label] for label in output)


def _label_sizes(terms: Sequence[Labels], shapes: Sequence[Shape]) -> dict[str | int, Dim]:
    sizes: dict[str | int, Dim] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for label, size in zip(term, shape, strict=True):
            sizes[label] = dims.broadcast(sizes.get(label, 1), size)
    return sizes


def _labels(term: str, rank: int) -> Labels:
    if not re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", term):
        raise ValueError(f"{term!r} is no term of an equation")
    before, ellipsis, after = term.partition("...")
    return [*before, *range(rank - len(before + after) if ellipsis else 0, 0, -1), *after]


def _plain(xp: XP, x: Value, labels: Labels, sizes: dict[str | int, Dim]) -> _Operand:
    """Without repeated labels, and without the axes that broadcast."""
    kept = [axis for axis, label in enumerate(labels) if x.shape[axis] == sizes[label]]
    labels = [labels[axis] for axis in kept]
    x = x.reshape([x.shape[axis] for axis in kept])
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        x = xp.diagonal(x, 0, first, second)
        labels = [label for axis, label in enumerate(labels) if axis not in (first, second)] + repeated[:1]
    return _Operand(x, labels)


def _summed(xp: XP, x: _Operand, kept: Labels) -> _Operand:
    axes = tuple(axis for axis, label in enumerate(x.labels) if label not in kept)
    if not axes:
        return x
    return _Operand(
        as_type(xp.sum(x.values, axis=axes), x.values.dtype), [label for label in x.labels if label in kept]
    )


def _contract(xp: XP, a: _Operand, b: _Operand, kept: Labels) -> _Operand:
    a, b = _summed(xp, a, kept + b.labels), _summed(xp, b, kept + a.labels)
    batch = [label for label in a.labels if label in b.labels and label in kept]
    inner = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    product = matmul(xp, a.grouped(batch, rows, inner), b.grouped(batch, inner, columns))
    return _Operand(product.reshape(a.sizes(batch + rows) + b.sizes(columns)), batch + rows + columns)
