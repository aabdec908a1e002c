"""A convolution's padding as nodes of its own, so that padded cells can hold a zero point."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast as assume

import numpy as np

from onnx_opt.passes.lower.terms import Term, cast
from onnx_opt.rewriter import Node, Rewriter, Tensor
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dtypes import FLOAT32, INT64
from onnx_opt.rewriter.ops.nn.windows import Windows, split_padding

# From this opset, Pad takes integers and a value that is computed at run time.
_PAD_ANY_TYPE = 11


@dataclass(frozen=True)
class Padding:
    """For each spatial axis, the cells before and after it.

    With `auto_pad`, they depend on the axis's size modulo the stride. Where that size is not known,
    `before` lists them for each remainder, and `after` is the most: less than a stride too many adds no window.
    """

    before: list[list[int]]
    after: list[int]

    @staticmethod
    def of(node: Node, x: Tensor, kernel: Sequence[int]) -> Padding | None:
        """None if no cell is ever added. Raises ValueError if the attributes do not fit, or runtimes disagree."""
        sizes = x.shape[2:] if x.shape else [dims.unknown() for _ in kernel]
        windows, auto_pad = Windows.of(sizes, kernel, **node.attrs), node.attrs.get("auto_pad", "")
        if not auto_pad.startswith("SAME"):
            before, after = assume("tuple[list[int], list[int]]", (list(windows.before), list(windows.after)))
            return Padding([[cells] for cells in before], after) if any(before + after) else None
        if all(span == 1 for span in windows.spans):
            return None
        axes = [_same(*axis, auto_pad) for axis in zip(sizes, windows.spans, windows.strides, strict=True)]
        padding = Padding([before for before, _ in axes], [after for _, after in axes])
        return padding if any(padding.after) or any(map(any, padding.before)) else None

    def apply(self, rw: Rewriter, x: Tensor, value: Term) -> Tensor:
        """`x`, padded with the scalar `value`."""
        padded = _pad(rw, x, [0, 0, *map(max, self.before), 0, 0, *self.after], value)
        varying = {axis: cells for axis, cells in enumerate(self.before, 2) if min(cells) < max(cells)}
        if not varying:
            return padded
        axes, strides = list(varying), [len(cells) for cells in varying.values()]
        surplus = [max(cells) - needed for cells in varying.values() for needed in cells]
        rows = rw.op("Mod", rw.op("Gather", rw.op("Shape", x), axes), strides)
        if len(axes) > 1:
            rows = rw.op("Add", rows, [0, *itertools.accumulate(strides[:-1])])
        return rw.op("Slice", padded, rw.op("Gather", surplus, rows), [int(np.iinfo(INT64).max)] * len(axes), axes)


def _same(size: dims.Dim, span: int, stride: int, auto_pad: str) -> tuple[list[int], int]:
    """One axis's entries of a Padding that gives ceil(size / stride) windows."""
    before, after = [], 0
    for remainder in [size % stride] if isinstance(size, int) else range(stride):
        total = span - (remainder or stride)
        if total < (-1 if auto_pad == "SAME_UPPER" else -2):
            raise ValueError("runtimes disagree on where auto_pad puts windows that are narrower than the stride")
        first, last = assume("tuple[int, int]", split_padding(max(total, 0), auto_pad))
        before.append(first)
        after = max(after, last)
    return before, after


def _pad(rw: Rewriter, x: Tensor, pads: list[int], value: Term) -> Tensor:
    if rw.can_use(_PAD_ANY_TYPE):
        return rw.op("Pad", x, pads, value, opset=_PAD_ANY_TYPE)
    assert x.dtype is not None
    floats = cast(rw, x, FLOAT32)
    if not isinstance(value, Tensor):
        return cast(rw, rw.op("Pad", floats, pads=pads, value=float(value)), x.dtype)
    offset = cast(rw, value, FLOAT32)
    return cast(rw, rw.op("Add", rw.op("Pad", rw.op("Sub", floats, offset), pads=pads), offset), x.dtype)
