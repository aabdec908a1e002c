"""The geometry of sliding windows, which convolutions and pools share."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import mul
from typing import Any, TypedDict, cast

import numpy as np

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ops.registry import XP, Value


class WindowAttributes(TypedDict, total=False):
    auto_pad: str
    dilations: Sequence[int]
    kernel_shape: Sequence[int]
    pads: Sequence[int]
    strides: Sequence[int]


@dataclass(frozen=True)
class Windows:
    """Where the windows lie, with one entry for each spatial axis. Plain sizes give plain pads and outputs."""

    sizes: Shape
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape
    """The padding that the node asks for. With `ceil_mode`, the last window can reach further: see `overhang`."""
    output: Shape

    @classmethod
    def of(
        cls,
        sizes: Sequence[Dim],
        kernel: Sequence[int] = (),
        *,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        dilations: Sequence[int] = (),
        kernel_shape: Sequence[int] = (),
        pads: Sequence[int] = (),
        strides: Sequence[int] = (),
        **_: object,
    ) -> "Windows":
        """`Windows.of(x.shape[2:], w.shape[2:], **node.attrs)`. A pool leaves `kernel` out."""
        if kernel and kernel_shape and tuple(kernel) != tuple(kernel_shape):
            raise ValueError(f"kernel_shape is {list(kernel_shape)}, but the weights have {list(kernel)}")
        # A small model asks for the same windows on every run. Symbolic sizes belong to one model or trace.
        place = _remembered_windows if set(map(type, (*sizes, *kernel))) == {int} else _windows
        geometry = tuple(sizes), tuple(kernel or kernel_shape), tuple(strides), tuple(dilations), tuple(pads)
        return place(*geometry, auto_pad, ceil_mode)

    @functools.cached_property
    def spans(self) -> tuple[int, ...]:
        """How far the dilated kernel reaches."""
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True))

    @functools.cached_property
    def overhang(self) -> Shape:
        """The cells past `after` that the last window covers, which only `ceil_mode` brings about."""
        return tuple(
            dims.maximum(
                0, (self.output[i] - 1) * self.strides[i] + span - self.sizes[i] - self.before[i] - self.after[i]
            )
            for i, span in enumerate(self.spans)
        )

    @property
    def pads(self) -> Shape:
        """As ONNX's attribute lists them."""
        return self.before + self.after

    def padded(self, xp: XP, x: Value, fill: float = 0) -> Value:
        """`x`, whose last axes are the spatial ones, with every cell that a window covers."""
        if not self._widths:
            return x
        leading = x.ndim - len(self.kernel)
        if xp is not np:
            return xp.pad(x, [(0, 0)] * leading + self._widths, constant_values=fill)
        sizes, inside = self._padded_layout
        y = np.empty_like(x, shape=x.shape[:leading] + sizes)  # unlike np.pad, this keeps the order in memory
        y.fill(fill)
        y[inside] = x
        return y

    def unfolded(self, padded: Array) -> Array:
        """A view of every window, as [batch, channels, *kernel, *output]."""
        steps = padded.strides[2:]
        strides = (*padded.strides[:2], *map(mul, steps, self.dilations), *map(mul, steps, self.strides))
        shape: Any = (*padded.shape[:2], *self.kernel, *self.output)
        if padded.flags.c_contiguous and padded.size:  # several times quicker than as_strided
            return np.ndarray(shape, padded.dtype, padded, 0, strides)
        return np.lib.stride_tricks.as_strided(padded, shape, strides, writeable=False)

    @functools.cached_property
    def _widths(self) -> list[tuple[Dim, Dim]]:
        """The cells to add before and after each axis. Empty if there are none."""
        ends = [after + overhang for after, overhang in zip(self.after, self.overhang, strict=True)]
        return list(zip(self.before, ends, strict=True)) if any(self.before) or any(ends) else []

    @functools.cached_property
    def _padded_layout(self) -> tuple[Shape, tuple[Any, ...]]:
        """The padded sizes, and the index of the input within them."""
        pairs = list(zip(self.sizes, self._widths, strict=True))
        sizes = tuple(before + size + after for size, (before, after) in pairs)
        return sizes, (..., *(slice(before, before + size) for size, (before, _) in pairs))

    def axis_taps(self, axis: int) -> list[slice]:
        """For each cell of the kernel along one spatial axis, the padded cells that it meets."""
        stride = self.strides[axis]
        dilation = self.dilations[axis]
        reach = cast(int, self.output[axis]) * stride - stride + 1
        return [slice(start, start + max(reach, 0), stride) for start in range(0, self.spans[axis], dilation)]

    def taps(self, padded: Value) -> Iterator[Value]:
        """For each cell of the kernel, in row-major order, a view of what it meets in every window."""
        for slices in itertools.product(*map(self.axis_taps, range(len(self.kernel)))):
            yield padded[(slice(None),) * (padded.ndim - len(slices)) + slices]


def split_padding(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    """An odd cell goes to the end for SAME_UPPER, and else to the start."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def _windows(
    sizes: Shape,
    kernel: tuple[int, ...],
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[int, ...],
    auto_pad: str,
    ceil_mode: int,
) -> Windows:
    rank = len(sizes)
    pads = pads or (0,) * 2 * rank
    strides = strides or (1,) * rank
    dilations = dilations or (1,) * rank
    if not rank or not len(kernel) == len(strides) == len(dilations) == rank == len(pads) / 2:
        raise ValueError(f"the kernel, strides, dilations or pads do not fit {rank} spatial axes")
    if min(kernel + strides + dilations) < 1 or min(pads) < 0:
        raise ValueError("the kernel, strides and dilations must be positive, and pads not negative")
    axes = [
        _place(size, (kernel[i] - 1) * dilations[i] + 1, strides[i], pads[i], pads[rank + i], auto_pad, ceil_mode)
        for i, size in enumerate(sizes)
    ]
    before, after, output = zip(*axes, strict=True)
    return Windows(sizes, kernel, strides, dilations, before, after, output)


_remembered_windows = functools.lru_cache(maxsize=1024)(_windows)


def _place(
    size: Dim, span: int, stride: int, before: int, after: int, auto_pad: str, ceil_mode: int
) -> tuple[Dim, Dim, Dim]:
    """One axis's padding and its number of windows."""
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        count = dims.ceil_div(size, stride)
        return *split_padding(dims.maximum(0, (count - 1) * stride + span - size), auto_pad), count
    if auto_pad == "VALID":
        before = after = 0
    elif auto_pad not in ("NOTSET", ""):
        raise ValueError(f"auto_pad {auto_pad!r} is unknown")
    room = size + before + after - span
    count = (dims.ceil_div(room, stride) if ceil_mode else room // stride) + 1
    if ceil_mode and after + stride > span:  # no window starts in the padding at the end
        count = dims.minimum(count, dims.ceil_div(size + before, stride))
    if isinstance(count, int) and count < (size != 0):
        raise ValueError(f"a window of {span} does not fit a size of {size}")
    return before, after, count
