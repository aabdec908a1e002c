"""Chains of Reshape, Transpose, Slice and Expand as strided views, in which equal layouts compare equal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from onnx_opt.passes.analysis.affine import affine_step
from onnx_opt.passes.simplify.forms import VIEWS, producer
from onnx_opt.rewriter import Constant, Node, Rewriter, Tensor
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim

Run: TypeAlias = "tuple[Dim, Dim]"
"""A number of steps through the source, and their stride."""
Axes: TypeAlias = "list[list[Run]]"

RESHAPES = (*VIEWS, "Identity")
_MOVES = (*RESHAPES, "Transpose", "Expand", "Tile", "Slice", "Split", "Gather")
_LONGEST_CHAIN = 16


@dataclass(frozen=True)
class View:
    """A tensor's elements in row-major order, as `scale` times those that nested `runs` reach in `source`."""

    source: Tensor
    runs: tuple[Run, ...]
    offset: Dim = 0
    scale: float = 1.0
    steps: int = 0
    """How many nodes lie between the source and the tensor."""

    def axes(self, shape: Sequence[Dim]) -> Axes | None:
        """The runs of each axis when the elements have this shape, if the axes do not cut across runs."""
        pending, result = list(reversed(self.runs)), []
        for size in shape:
            axis: list[Run] = []
            while size != 1:
                if not pending:
                    return None
                count, stride = pending.pop()
                if rest := dims.exact_quotient(size, count):
                    axis.append((count, stride))
                    size = rest
                elif rest := dims.exact_quotient(count, size):
                    axis.append((size, stride * rest))
                    pending.append((rest, stride))
                    size = 1
                else:
                    return None
            result.append(axis)
        return None if pending else result


def merged(axes: Iterable[Iterable[Run]]) -> tuple[Run, ...]:
    """The shortest runs that reach the same elements. Equal layouts give equal results."""
    result: list[Run] = []
    for count, stride in (run for axis in axes for run in axis if run[0] != 1):
        if result and result[-1][1] == count * stride:
            count = count * result.pop()[0]
        result.append((count, stride))
    return tuple(result)


def views(rw: Rewriter, tensor: Tensor, *, scaled: bool = False) -> Iterator[View]:
    """The tensor as a view of each tensor that it is moved from, the furthest first and itself last.

    With `scaled`, positive factors are looked through too.
    """
    chain = [(tensor, 1.0)]
    while len(chain) < _LONGEST_CHAIN:
        last, scale = chain[-1]
        if (node := producer(rw, last, *_MOVES)) and node.inputs[0].shape is not None:
            chain.append((node.inputs[0], scale))
        elif scaled and (step := affine_step(rw, last)) and step.scale > 0 and not step.shift:
            chain.append((step.x, scale * step.scale))
        else:
            break
    while chain:
        source, scale = chain.pop()
        if source.shape is None:
            continue
        view: View | None = View(source, merged([[(dims.volume(source.shape), 1)]]), 0, scale, len(chain))
        for result, _ in reversed(chain):
            view = view and _follow(view, result)
        if view:
            yield view


def _selected_ranges(result: Tensor) -> dict[int, range] | None:
    """By axis, what a Slice, Split or Gather takes, if it takes constant, ascending ranges from axes of known size."""
    node = result.producer
    assert node is not None
    shape = node.inputs[0].shape
    if not shape or result.shape is None or (slices := _slices(node, result)) is None:
        return None
    ranges = {}
    for axis, part in slices:
        if not isinstance(size := shape[axis], int) or (part.step or 1) < 0:
            return None
        ranges[axis % len(shape)] = range(size)[part]
    return ranges


def _slices(node: Node, result: Tensor) -> list[tuple[int, slice]] | None:
    axis = node.attrs.get("axis", 0)
    if node.op == "Split":
        sizes = [part.shape[axis] if part.shape else None for part in node.outputs[: node.outputs.index(result) + 1]]
        if not all(isinstance(size, int) for size in sizes):
            return None
        return [(axis, slice(sum(sizes[:-1]), sum(sizes)))]  # type: ignore[arg-type]
    if not all(isinstance(tensor, Constant) or not tensor.name for tensor in node.inputs[1:]):
        return None
    if node.op == "Gather":
        indices = node.inputs[1]
        if indices.size != 1:
            return None
        index = indices.values.item()
        return [(axis, slice(index, index + 1 or None))]
    starts, ends, axes, steps = (
        given.values.tolist() if (given := node.input(index)) else node.attrs.get(name, [])
        for index, name in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    parts = map(slice, starts, ends, steps or [1] * len(starts))
    return list(zip(axes or range(len(starts)), parts, strict=True))


def _follow(view: View, result: Tensor) -> View | None:
    """The view of `result`, given that of its producer's data."""
    node = result.producer
    assert node is not None
    if node.op in RESHAPES or node.op not in _MOVES:
        return view
    shape = node.inputs[0].info.dims
    if result.shape is None or (axes := view.axes(shape)) is None:
        return None
    if node.op == "Transpose":
        return replace(view, runs=merged(axes[axis] for axis in node.attrs.get("perm") or range(len(axes))[::-1]))
    if node.op in ("Expand", "Tile"):
        added = len(result.shape) - len(shape)
        repeated = []
        for axis, before, after in zip([[]] * added + axes, (1,) * added + shape, result.shape, strict=True):
            if not (copies := dims.exact_quotient(after, before)):
                return None
            repeated.append([(copies, 0), *axis])
        return replace(view, runs=merged(repeated))
    if (ranges := _selected_ranges(result)) is None:
        return None
    offset = view.offset
    for index, part in ranges.items():
        if len(part) == shape[index]:
            continue
        if len(axes[index]) != 1 or not part:
            return None
        stride = axes[index][0][1]
        axes[index], offset = [(len(part), stride * part.step)], offset + part.start * stride
    return replace(view, runs=merged(axes), offset=offset)
