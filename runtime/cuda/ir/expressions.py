"""Expressions: what each element of a tensor is, as a function of its index.

An operator that is traced adds to an expression instead of running. Nothing is computed until an
expression is written to a buffer, and then all of it becomes one kernel.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import ml_dtypes
import numpy as np

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Shape, Sym
from onnx_opt.rewriter.ir.dtypes import BFLOAT16, FLOAT16, Array, DType
from onnx_opt.runtime.cuda.ir.sizes import magnitude, total, typical

HALVES = (FLOAT16, BFLOAT16)
NIBBLES = (np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4))
FLOAT8S = (np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2))
DEVICE_TYPES = frozenset([*map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()), *HALVES, *FLOAT8S])  # noqa: SIM905
LARGEST_HALF = 65504.0
# One thread sums up to this many gathered elements, or plain ones; longer reductions are shared by a team.
LONGEST_SERIAL = 32
_LONGEST_SERIAL_ROW = 8

_SINGLE_OR_HALF = {dtypes.FLOAT32, *HALVES}
_COSTS = dict.fromkeys(("sin", "cos", "tan", "power", "erf", "tanh", "gelu", "gelu_tanh", "log", "exp"), 8)
_GROWING = frozenset({"exp", "expm1", "power", "sinh", "cosh"})
_SHRINKING = frozenset({"tanh", "log", "log1p", "sqrt", "erf", "sin", "cos", "arctan"})


class DeclinedError(Exception):
    """A lowering does not apply, for the reason given. The node then runs by itself."""


@dataclass(eq=False)
class Buffer:
    """Memory on the device, each element of which is written once. Its type may be narrower than the tensor's."""

    dtype: DType
    size: Dim
    contents: Callable[[], Array] | None = None
    """Makes the bytes of a weight."""
    source: Array | None = None
    """A weight on the host, flat, in this buffer's order."""
    product: Any = None
    """The product that this buffer stands for. It is never allocated: the product's kernel computes what follows."""
    may_overflow_fp16: bool = False
    is_state: bool = False
    """It is the caller's array, outside the arena. It outlives a run, which may update it in place."""
    owns_gaps: bool = False
    """Nothing else is stored between the rows of its one view, so a kernel may write there."""
    is_normal: bool | None = None
    """What `weights.is_normal` has found."""
    repacked: dict[Hashable, Buffer] = field(default_factory=dict)
    rearranged: dict[Hashable, Load] = field(default_factory=dict)

    @staticmethod
    def of_bytes(size: int) -> Buffer:
        return Buffer(dtypes.UINT8, size)

    @property
    def is_in_arena(self) -> bool:
        return not self.contents and not self.is_state

    def bytes_of(self, elements: int) -> int:
        return (elements + 1) // 2 if self.dtype in NIBBLES else elements * self.dtype.itemsize


class Expr:
    shape: Shape
    dtype: DType
    axes: int = 0
    """A bit for each axis along which the value varies."""
    cost: int = 0
    """Roughly the operations that one element takes."""
    depth: int = 0
    half: bool = False
    """It derives from 16-bit activations, so it may be stored as one."""
    may_overflow_fp16: bool = False
    heavy: bool = False
    """It holds a product, a window or a long reduction, and so must not be computed twice."""
    pending: Buffer | None = None
    """The one product inside it that has not been computed yet."""
    stored: Load | None = None
    """Where it was written."""

    @property
    def size(self) -> Dim:
        return dims.volume(self.shape)

    def pace(self) -> tuple[int, ...]:
        """For each axis, the `magnitude` of its operands' strides. Results are laid out alike."""
        return (0,) * len(self.shape)

    def children(self) -> Sequence[Expr]:
        return ()

    def _inherit(self, children: Sequence[Expr]) -> None:
        for child in dict.fromkeys(children):
            self.cost += child.cost
            self.depth = max(self.depth, child.depth + 1)
            self.pending = self.pending or child.pending
            self.half |= child.half
            self.may_overflow_fp16 |= child.may_overflow_fp16
            self.heavy |= child.heavy


class Scalar(Expr):
    def __init__(self, value: float | Sym, dtype: DType, shape: Shape = ()) -> None:
        self.value = value
        self.dtype = dtype
        self.shape = shape
        if dtypes.is_float(dtype):
            self.may_overflow_fp16 = isinstance(value, Sym) or LARGEST_HALF < abs(value) < math.inf


class Strided(Expr):
    """Depends on `offset + index . strides`."""

    def __init__(self, shape: Shape, strides: Sequence[Dim], offset: Dim) -> None:
        self.shape = shape
        self.offset = offset
        self.cost = 1
        self.strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
        self.axes = sum(1 << axis for axis, stride in enumerate(self.strides) if stride)

    def moved(self, shape: Shape, strides: Sequence[Dim], offset: Dim) -> Strided:
        raise NotImplementedError

    def span(self) -> tuple[Dim, Dim]:
        """The least and the greatest position."""
        pairs = list(zip(self.shape, self.strides, strict=True))
        least = total(dims.minimum(stride, 0) * (size - 1) for size, stride in pairs)
        greatest = total(dims.maximum(stride, 0) * (size - 1) for size, stride in pairs)
        return self.offset + least, self.offset + greatest


class Iota(Strided):
    """The position itself."""

    dtype = dtypes.INT64

    def moved(self, shape: Shape, strides: Sequence[Dim], offset: Dim) -> Iota:
        return Iota(shape, strides, offset)

    def lies_within(self, size: Dim) -> bool:
        """Whether it is an index into an axis of this size, for every request."""
        least, greatest = self.span()
        return dims.at_most(0, least) and dims.at_most(greatest + 1, size)


class Load(Strided):
    """The buffer's element at that position: a view."""

    def __init__(self, buffer: Buffer, dtype: DType, shape: Shape, strides: Sequence[Dim], offset: Dim = 0) -> None:
        super().__init__(shape, strides, offset)
        self.buffer = buffer
        self.dtype = dtype
        self.may_overflow_fp16 = buffer.may_overflow_fp16
        self.half = buffer.dtype in HALVES
        if buffer.product is not None:
            self.pending = buffer
            self.heavy = True
            self.half |= buffer.product.is_half

    def moved(self, shape: Shape, strides: Sequence[Dim], offset: Dim) -> Load:
        return Load(self.buffer, self.dtype, shape, strides, offset)

    def pace(self) -> tuple[int, ...]:
        return tuple(map(magnitude, self.strides))


class Apply(Expr):
    """A scalar function of operands that all have this shape."""

    def __init__(self, function: str, dtype: DType, *operands: Expr) -> None:
        self.function = function
        self.dtype = dtype
        self.operands = operands
        self.shape = operands[0].shape
        self.cost = _COSTS.get(function, 1)
        self._inherit(operands)
        for operand in operands:
            self.axes |= operand.axes
        self.half |= function == "dequantize"  # quantized values are no more precise than a 16-bit float
        self.may_overflow_fp16 = dtypes.is_float(dtype) and self._may_be_large()

    def _may_be_large(self) -> bool:
        first = self.operands[0]
        last = self.operands[-1]
        if self.function == "cast":
            return self.may_overflow_fp16 or (dtypes.is_integer(first.dtype) and first.dtype.itemsize > 1)
        if self.function == "multiply":  # integer sums times their scale are ordinary activations again
            return first is last or any(each.may_overflow_fp16 and not _is_cast(each) for each in self.operands)
        if self.function == "divide":
            return first.may_overflow_fp16 and not last.may_overflow_fp16
        return self.function in _GROWING or (self.may_overflow_fp16 and self.function not in _SHRINKING)

    def pace(self) -> tuple[int, ...]:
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
        shape: Shape,
        coordinates: Sequence[Expr],
        fill: Scalar | None = None,
        checked: tuple[int, ...] = (),
    ) -> None:
        self.source = source
        self.shape = shape
        self.coordinates = tuple(coordinates)
        self.dtype = source.dtype
        self.fill = fill
        self.checked = checked
        self.cost = 1
        self._inherit([source, *(each for each in coordinates if not isinstance(each, Iota))])
        self.half = source.half
        self.may_overflow_fp16 = source.may_overflow_fp16 or (fill is not None and fill.may_overflow_fp16)
        for axis, coordinate in enumerate(coordinates):
            if fill is not None or axis in checked or source.axes >> axis & 1:
                self.axes |= coordinate.axes

    def pace(self) -> tuple[int, ...]:
        paces = [0] * len(self.shape)
        for coordinate, step in zip(self.coordinates, self.source.pace(), strict=True):
            for axis in range(len(paces)):
                if coordinate.axes >> axis & 1:
                    paces[axis] += step * (magnitude(coordinate.strides[axis]) if isinstance(coordinate, Iota) else 1)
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
        self.function = function
        self.source = source
        self.dtype = source.dtype
        self.window = window
        self.shape = source.shape[: len(source.shape) - count]
        self.reduced = source.shape[len(self.shape) :]
        self.length = dims.volume(self.reduced)
        longest = LONGEST_SERIAL if window or _is_resampling(source) else _LONGEST_SERIAL_ROW
        self.by_team = not window and (isinstance(self.length, Sym) or self.length > longest)
        self.axes = source.axes & ((1 << len(self.shape)) - 1)
        self._inherit([source])
        self.cost = 1 if self.by_team else (source.cost + 1) * min(typical(self.length), LONGEST_SERIAL)
        self.heavy |= window or self.by_team
        self.may_overflow_fp16 |= self.by_team and function in ("add", "multiply")

    def pace(self) -> tuple[int, ...]:
        return self.source.pace()[: len(self.shape)]

    def children(self) -> Sequence[Expr]:
        return (self.source,)


def walk(root: Expr) -> list[Expr]:
    """Every part that is still to be computed, each once."""
    found: dict[Expr, None] = {}
    pending = [root]
    while pending:
        expr = pending.pop()
        if (expr := expr.stored or expr) not in found:
            found[expr] = None
            pending += expr.children()
    return list(found)


E = TypeVar("E", bound=Expr)


def snapshot(expr: E, copies: dict[Expr, Any]) -> E:
    """A copy that stays as it is when parts of `expr` are stored later. Calls that share `copies` share parts."""
    current = expr.stored or expr
    if current not in copies:
        twin = copies[current] = copy.copy(current)
        if isinstance(twin, Apply):
            twin.operands = tuple(snapshot(operand, copies) for operand in twin.operands)
        if isinstance(twin, Gather):
            twin.coordinates = tuple(snapshot(coordinate, copies) for coordinate in twin.coordinates)
        if isinstance(twin, Gather | Reduce):
            twin.source = snapshot(twin.source, copies)
    found: E = copies[current]
    return found


def pending_view(expr: Expr) -> Load | None:
    """How `expr` reads the product that is still to be computed, if it does."""
    if not expr.pending:
        return None
    if isinstance(expr, Load):
        return None if expr.stored else expr
    return next(iter(pending_views(expr)), None)


def pending_views(expr: Expr) -> list[Load]:
    """There are several only for products that one kernel computes together."""
    return [part for part in walk(expr) if isinstance(part, Load) and part.pending] if expr.pending else []


def views_in(root: Expr) -> list[Load]:
    """Those in memory that are read at the expression's own index."""
    found = [root.stored or root]
    for expr in found:
        operands = (each.stored or each for each in expr.operands) if isinstance(expr, Apply) else ()
        found += [each for each in dict.fromkeys(operands) if each not in found]
    return [expr for expr in found if isinstance(expr, Load) and not expr.pending]


def buffers_read(*roots: Expr) -> set[Buffer]:
    return {part.buffer for root in roots for part in walk(root) if isinstance(part, Load)}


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
    if isinstance(expr, Scalar) and not isinstance(expr.value, Sym):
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
    return isinstance(expr, Apply) and expr.function == "cast" and expr.half and not expr.operands[0].may_overflow_fp16


def _claim_on_layout(expr: Expr) -> tuple[bool, int, bool]:
    has_layout = not isinstance(expr, Iota) and not (isinstance(expr, Load) and expr.buffer.contents)
    return expr.pending is not None, expr.axes.bit_count(), has_layout
