"""Finds where a [batch, heads, length, size] operand comes from, so that the head split need not be run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx_opt.passes.fuse.sizes import OPSET, Sizes
from onnx_opt.passes.fuse.views import Axes, View, merged, views
from onnx_opt.passes.simplify.forms import inverse, transpose
from onnx_opt.rewriter import Rewriter, Tensor
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Shape

Order = tuple[int, ...]
"""The operand's axes in the order in which they are stored."""

PLAIN: Order = (0, 1, 2, 3)
TRANSPOSED: Order = (0, 1, 3, 2)
PACKED: Order = (0, 2, 1, 3)
_LENGTH_FIRST: Order = (2, 0, 1, 3)


@dataclass(frozen=True)
class Heads:
    """One way to obtain the operand from `view.source`."""

    view: View
    shape: Shape
    order: Order
    width: int = 0
    """Where each position's heads lie side by side, the length of the source's rows that hold them."""

    @property
    def count(self) -> Dim:
        return self.shape[1]

    @property
    def is_whole(self) -> bool:
        return self.width in (0, self.shape[1] * self.shape[3])

    def cost(self, packed: bool) -> int:
        """How many nodes `emit` adds."""
        if packed:
            return (self.view.source.shape != self._rows) + (not self.is_whole) + (self.order != PACKED)
        return (self.view.source.shape != self._stored) + (self.order != PLAIN)

    def emit(self, rw: Rewriter, sizes: Sizes, packed: bool) -> Tensor:
        """The operand without its scale: [batch, length, heads * size] if `packed`, else with four axes."""
        if not packed:
            x = sizes.reshape(self.view.source, self._stored)
            return x if self.order == PLAIN else transpose(rw, x, inverse(self.order))
        x = sizes.reshape(self.view.source, self._rows)
        if not self.is_whole:
            x = self._columns(rw, x)
        return x if self.order == PACKED else rw.op("Transpose", x, perm=[1, 0, 2])

    @property
    def _stored(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    @property
    def _rows(self) -> Shape:
        return (*self._stored[:2], self.width)

    def _columns(self, rw: Rewriter, rows: Tensor) -> Tensor:
        start, count = self.view.offset, self.shape[1] * self.shape[3]
        assert isinstance(start, int) and isinstance(count, int)
        if start % count or self.width % count:
            return rw.op("Slice", rows, [start], [start + count], [2], opset=OPSET)
        parts = self.width // count
        return rw.ops("Split", rows, outputs=parts, axis=2, num_outputs=parts, opset=OPSET)[start // count]


def find_heads(
    rw: Rewriter, tensor: Tensor, shape: Shape, order: Order = PLAIN, *, scaled: bool = False
) -> list[Heads]:
    """Every way to obtain an operand of this shape, which `tensor` stores in `order`; furthest source first.

    Where heads are repeated in groups, ways to obtain only the distinct heads are listed too.
    """
    found: list[Heads] = []
    for view in views(rw, tensor, scaled=scaled):
        if (stored := view.axes([shape[axis] for axis in order])) is None:
            continue
        batch, heads, length, size = (stored[axis] for axis in inverse(order))
        if heads and heads[-1][1] == 0:
            heads = heads[:-1]
        distinct = (shape[0], dims.volume(count for count, _ in heads), *shape[2:])
        found += _layouts(view, distinct, [batch, heads, length, size], order)
    return found


def cheapest(ways: Sequence[Heads], packed: bool) -> Heads | None:
    """The way that adds the fewest nodes for those that it bypasses."""
    usable = [way for way in ways if (way.width if packed else way.is_whole)]
    return min(usable, key=lambda way: (way.cost(packed) - way.view.steps, way.cost(packed)), default=None)


def unpack(rw: Rewriter, packed: Tensor, heads: Dim, size: Dim) -> Tensor:
    """From [batch, length, heads * size] to four axes. The merge that usually follows cancels these nodes."""
    assert isinstance(heads, int) and isinstance(size, int)
    return rw.op("Transpose", rw.op("Reshape", packed, [0, 0, heads, size], opset=OPSET), perm=list(PACKED))


def _layouts(view: View, shape: Shape, axes: Axes, given: Order) -> Iterator[Heads]:
    total, rows, row = dims.volume(view.source.info.dims), shape[0] * shape[2], shape[1] * shape[3]
    width, start = dims.exact_quotient(total, rows), view.offset
    for order in dict.fromkeys((PLAIN, PACKED, _LENGTH_FIRST, given)):
        runs = merged(axes[axis] for axis in order)
        if order in (PACKED, _LENGTH_FIRST) and isinstance(width, int) and isinstance(row, int):
            if isinstance(start, int) and start + row <= width and runs == merged([[(rows, width), (row, 1)]]):
                yield Heads(view, shape, order, width)
        elif total == rows * row and runs == merged([[(total, 1)]]):
            yield Heads(view, shape, order)
