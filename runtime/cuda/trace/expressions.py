"""Expressions: what each element of a tensor is, as a function of its index.

An operator that is traced adds to an expression instead of running. Nothing is computed until an
expression is written to a buffer, and then all of it becomes one kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import ml_dtypes
import numpy as np

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import BFLOAT16, FLOAT16, Array, DType
from onnx_opt.runtime.cuda.trace.sizes import Sizes, Varying

HALVES = (FLOAT16, BFLOAT16)
NIBBLES = (np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4))
FLOAT8S = (np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2))
DEVICE_TYPES = frozenset([*map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()), *HALVES, *FLOAT8S])  # noqa: SIM905
LARGEST_HALF = 65504.0
# One thread sums up to this many gathered elements, or plain ones; longer reductions are shared by a team.
LONGEST_SERIAL, _LONGEST_SERIAL_ROW = 32, 8

_SINGLE_OR_HALF = {dtypes.FLOAT32, *HALVES}
_COSTS = dict.fromkeys(("sin", "cos", "tan", "power", "erf", "tanh", "gelu", "gelu_tanh", "log", "exp"), 8)
_GROWING = frozenset({"exp", "expm1", "power", "sinh", "cosh"})
_SHRINKING = frozenset({"tanh", "log", "log1p", "sqrt", "erf", "sin", "cos", "arctan"})


class UntraceableError(Exception):
    """The operator does something that expressions cannot say, so it runs by itself."""


@dataclass(eq=False)
class Buffer:
    """Memory on the device, each element of which is written once. Its type may be narrower than the tensor's."""

    dtype: DType
    size: int
    contents: Callable[[], Array] | None = None
    """Makes the bytes of a weight."""
    source: Array | None = None
    """A weight on the host, flat, in this buffer's order."""
    product: Any = None
    """The product that this buffer stands for. It is never allocated: the product's kernel computes what follows."""
    wide: bool = False
    owns_gaps: bool = False
    """Nothing else is stored between the rows of its one view, so a kernel may write there."""
    memory: Any = None
    """Where a weight was uploaded."""
    repacked: dict[Hashable, Buffer] = field(default_factory=dict)
    rearranged: dict[Hashable, Load] = field(default_factory=dict)

    @staticmethod
    def of_bytes(size: int) -> Buffer:
        return Buffer(dtypes.UINT8, size)

    @property
    def nbytes(self) -> int:
        return int(self.size + 1) // 2 if self.dtype in NIBBLES else int(self.size) * self.dtype.itemsize


class Expr:
    shape: Sizes
    dtype: DType
    axes: int = 0
    """A bit for each axis along which the value varies."""
    cost: int = 0
    """Roughly the operations that one element takes."""
    depth: int = 0
    half: bool = False
    """It derives from 16-bit activations, so it may be stored as one."""
    wide: bool = False
    """It may exceed the range of float16."""
    heavy: bool = False
    """It holds a product, a window or a long reduction, and so must not be computed twice."""
    pending: Buffer | None = None
    """The one product inside it that has not been computed yet."""
    stored: Load | None = None
    """Where it was written."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def pace(self) -> Sizes:
        """For each axis, how far apart in memory its operands' elements lie. Results are laid out alike."""
        return (0,) * len(self.shape)

    def children(self) -> Sequence[Expr]:
        return ()

    def _inherit(self, children: Sequence[Expr]) -> None:
        cost, depth, half, wide, heavy, pending = self.cost, 0, False, False, False, None
        for child in dict.fromkeys(children):
            cost, depth, pending = cost + child.cost, max(depth, child.depth + 1), pending or child.pending
            half, wide, heavy = half or child.half, wide or child.wide, heavy or child.heavy
        self.cost, self.depth, self.pending = cost, depth, pending
        self.half, self.wide, self.heavy = half, wide, heavy


class Scalar(Expr):
    def __init__(self, value: float, dtype: DType, shape: Sizes = ()) -> None:
        self.value, self.dtype, self.shape = value, dtype, shape
        self.wide = dtypes.is_float(dtype) and LARGEST_HALF < abs(value) < math.inf


class Strided(Expr):
    """Depends on `offset + index . strides`."""

    def __init__(self, shape: Sizes, strides: Sequence[int], offset: int) -> None:
        self.shape, self.offset, self.cost = shape, offset, 1
        kept, axes = list(strides), 0
        for axis, size in enumerate(shape):
            if size == 1:
                kept[axis] = 0
            elif kept[axis]:
                axes |= 1 << axis
        self.strides, self.axes = tuple(kept), axes

    def moved(self, shape: Sizes, strides: Sequence[int], offset: int) -> Strided:
        raise NotImplementedError

    def span(self) -> tuple[int, int]:
        """The least and the greatest position."""
        reaches = [stride * (size - 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.offset + sum(min(r, 0) for r in reaches), self.offset + sum(max(r, 0) for r in reaches)


class Iota(Strided):
    """The position itself."""

    dtype = dtypes.INT64

    def moved(self, shape: Sizes, strides: Sequence[int], offset: int) -> Iota:
        return Iota(shape, strides, offset)


class Load(Strided):
    """The buffer's element at that position: a view."""

    def __init__(self, buffer: Buffer, dtype: DType, shape: Sizes, strides: Sequence[int], offset: int = 0) -> None:
        super().__init__(shape, strides, offset)
        self.buffer, self.dtype, self.wide = buffer, dtype, buffer.wide
        self.half = buffer.dtype in HALVES
        if buffer.product is not None:
            self.pending, self.heavy, self.half = buffer, True, self.half or buffer.product.is_quantized

    def moved(self, shape: Sizes, strides: Sequence[int], offset: int) -> Load:
        return Load(self.buffer, self.dtype, shape, strides, offset)

    def pace(self) -> Sizes:
        return tuple(map(abs, self.strides))


class Apply(Expr):
    """A scalar function of operands that all have this shape."""

    def __init__(self, function: str, dtype: DType, *operands: Expr) -> None:
        self.function, self.dtype, self.operands, self.shape = function, dtype, operands, operands[0].shape
        self.cost = _COSTS.get(function, 1)
        self._inherit(operands)
        for operand in operands:
            self.axes |= operand.axes
        self.half |= function == "dequantize"  # quantized values are no more precise than a 16-bit float
        self.wide = dtypes.is_float(dtype) and self._may_be_large()

    def _may_be_large(self) -> bool:
        first, last = self.operands[0], self.operands[-1]
        if self.function == "cast":
            return self.wide or (dtypes.is_integer(first.dtype) and first.dtype.itemsize > 1)
        if self.function == "multiply":  # integer sums times their scale are ordinary activations again
            return first is last or any(each.wide and not _is_cast(each) for each in self.operands)
        if self.function == "divide":
            return first.wide and not last.wide
        return self.function in _GROWING or (self.wide and self.function not in _SHRINKING)

    def pace(self) -> Sizes:
        return max(self.operands, key=_claim_on_layout).pace()

    def children(self) -> Sequence[Expr]:
        return self.operands


class Gather(Expr):
    """`source` at `coordinates`, one integer expression of this shape for each of its axes.

    Coordinates that may be out of range give `fill` if there is one; those of `checked` axes count
    from the end if negative, and raise the fault flag if still out of range.
    """

    def __init__(
        self,
        source: Expr,
        shape: Sizes,
        coordinates: Sequence[Expr],
        fill: Scalar | None = None,
        checked: tuple[int, ...] = (),
    ) -> None:
        self.source, self.shape, self.coordinates = source, shape, tuple(coordinates)
        self.dtype, self.fill, self.checked, self.cost = source.dtype, fill, checked, 1
        self._inherit([source, *(each for each in coordinates if not isinstance(each, Iota))])
        self.half, self.wide = source.half, source.wide or (fill is not None and fill.wide)
        for axis, coordinate in enumerate(coordinates):
            if fill is not None or axis in checked or source.axes >> axis & 1:
                self.axes |= coordinate.axes

    def pace(self) -> Sizes:
        paces = [0] * len(self.shape)
        for coordinate, step in zip(self.coordinates, self.source.pace(), strict=True):
            for axis in range(len(paces)):
                if coordinate.axes >> axis & 1:
                    paces[axis] += step * (abs(coordinate.strides[axis]) if isinstance(coordinate, Iota) else 1)
        return tuple(paces)

    def children(self) -> Sequence[Expr]:
        return (self.source, *self.coordinates)


class Reduce(Expr):
    """`source` combined over its last `count` axes. A `window` is always one thread's work, however long."""

    def __init__(
        self,
        function: Literal["add", "multiply", "maximum", "minimum"],
        source: Expr,
        count: int,
        *,
        window: bool = False,
    ) -> None:
        self.function, self.source, self.dtype, self.window = function, source, source.dtype, window
        self.shape, self.reduced = source.shape[: len(source.shape) - count], source.shape[len(source.shape) - count :]
        self.length = math.prod(self.reduced)
        longest = LONGEST_SERIAL if window or _is_resampling(source) else _LONGEST_SERIAL_ROW
        self.by_team = not window and (isinstance(self.length, Varying) or self.length > longest)
        self.axes = source.axes & ((1 << len(self.shape)) - 1)
        self._inherit([source])
        self.cost = 1 if self.by_team else (source.cost + 1) * min(int(self.length), LONGEST_SERIAL)
        self.heavy |= window or self.by_team
        self.wide |= self.by_team and function in ("add", "multiply")

    def pace(self) -> Sizes:
        return self.source.pace()[: len(self.shape)]

    def children(self) -> Sequence[Expr]:
        return (self.source,)


def walk(root: Expr) -> list[Expr]:
    """Every part that is still to be computed, each once."""
    found, pending = dict[Expr, None](), [root]
    while pending:
        expr = pending.pop()
        if (expr := expr.stored or expr) not in found:
            found[expr] = None
            pending += expr.children()
    return list(found)


def signature(root: Expr) -> str:
    """What the speed of computing an expression depends on."""
    parts = [
        (part.buffer.dtype.char, part.strides)
        if isinstance(part, Load)
        else getattr(part, "strides", None) or getattr(part, "function", "")
        for part in walk(root)
    ]
    return repr((root.shape, parts))


def cast(expr: Expr, dtype: DType) -> Expr:
    if expr.dtype == dtype:
        return expr
    if isinstance(expr, Scalar) and not isinstance(expr.value, Varying):
        return Scalar(np.array(expr.value, expr.dtype).astype(dtype).item(), dtype, expr.shape)
    return Apply("cast", dtype, expr)


def without_float_casts(expr: Expr) -> Expr:
    while (
        isinstance(expr, Apply) and expr.function == "cast" and {expr.dtype, expr.operands[0].dtype} <= _SINGLE_OR_HALF
    ):
        expr = expr.operands[0]
    return expr


def _is_resampling(expr: Expr) -> bool:
    """Whether it weighs gathered elements, as a Resize does."""
    return any(isinstance(part, Gather) and not part.heavy for part in expr.children())


def _is_cast(expr: Expr) -> bool:
    return isinstance(expr, Apply) and expr.function == "cast" and expr.half and not expr.operands[0].wide


def _claim_on_layout(expr: Expr) -> tuple[bool, int, bool]:
    has_layout = not isinstance(expr, Iota) and not (isinstance(expr, Load) and expr.buffer.contents)
    return expr.pending is not None, expr.axes.bit_count(), has_layout
