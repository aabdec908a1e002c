"""What a program consists of, described without a GPU: generated kernels and library calls."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim, Shape, Sym
from onnx_opt.rewriter.ir.dtypes import FLOAT32, FLOAT64, DType
from onnx_opt.runtime.cuda.ir.expressions import Buffer, Load
from onnx_opt.runtime.cuda.ir.sizes import Point, fixed
from onnx_opt.runtime.cuda.ir.target import Arithmetic

Activation = Literal["", "relu", "gelu"]
LARGEST_32_BIT_INDEX = 2**31 - 2**24
"""It leaves room for the threads of a grid to step past the end."""
TENSOR_MAP_BYTES = 128
TENSOR_MAP_RANK = 5
_SLOT_BYTES = 8
_NARROW_INDICES = "#define INDEX_BITS 32\n"
_WIDE_INDICES = "#define INDEX_BITS 64\n"


class Pointer(NamedTuple):
    buffer: Buffer
    offset: int
    """In bytes."""


class TensorMap(NamedTuple):
    """Tells Hopper's copy engine how a tensor of bytes lies in memory. It has five axes, the fastest first."""

    buffer: Buffer
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """Of all axes but the first."""
    box: tuple[int, ...]
    """What one copy takes. Its rows, of 32, 64 or 128 bytes, are swizzled."""


class FaultFlag:
    """Stands for the address at which kernels report an index out of range."""


Argument: TypeAlias = Pointer | TensorMap | np.generic | FaultFlag | Sym
"""A symbolic size is passed as the address of its cell in the program's table, on the device."""


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    body: str
    arguments: tuple[Argument, ...]
    blocks: Dim
    """If this is symbolic, the kernel loops over its blocks, and is right with a grid of any size."""
    threads: int
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    shared_bytes: int = 0
    split_k: int = 1
    """The blocks of a cluster, which lie along the grid's second axis."""
    extents: tuple[Sym, ...] | None = ()
    """The symbolic sizes that must fit its 32-bit indices. None if it has 64-bit indices."""
    traffic: tuple[tuple[Dim, Buffer], ...] = ()
    """How many elements it touches in each buffer."""
    flops: Dim = 0
    arithmetic: Arithmetic = "float32"
    direction: int | None = None
    """Which argument, if any, makes it take its blocks from the last to the first."""

    @functools.cached_property
    def source(self) -> str:
        return (_WIDE_INDICES if self.extents is None else _NARROW_INDICES) + self.body

    @property
    def argument_offsets(self) -> list[int]:
        """Where each lies in the bytes that are passed to the device."""
        sizes = (TENSOR_MAP_BYTES if isinstance(each, TensorMap) else _SLOT_BYTES for each in self.arguments)
        return [*itertools.accumulate(sizes, initial=0)][:-1]

    def backwards(self) -> Kernel:
        if self.direction is None:
            return self
        return replace(
            self, arguments=(*self.arguments[: self.direction], np.True_, *self.arguments[self.direction + 1 :])
        )

    def fitted_to(self, point: Point) -> Kernel:
        """With 64-bit indices, if these sizes need them."""
        fits = all(abs(point(extent)) <= LARGEST_32_BIT_INDEX for extent in self.extents or ())
        return self if fits else replace(self, extents=None)


@dataclass(frozen=True, eq=False, kw_only=True)
class LibraryCall:
    """out = activation(product of a and b + bias + residual)"""

    a: Load
    b: Load
    out: Load
    bias: Load | None = None
    residual: Load | None = None
    activation: Activation = ""
    tf32: bool = False

    def views(self) -> list[Load]:
        """The result's is the last."""
        return [view for view in (self.a, self.b, self.bias, self.residual, self.out) if view is not None]

    @functools.cached_property
    def key(self) -> tuple[Any, ...]:
        """Everything but where the operands are."""
        values = (getattr(self, each.name) for each in fields(self))
        return type(self).__name__, *(_layout(value) if isinstance(value, Load) else value for value in values)

    @property
    def is_static(self) -> bool:
        return all(map(_is_static, self.views()))

    @property
    def flops(self) -> Dim:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class MatmulCall(LibraryCall):
    """a is [batch, M, K], b is [batch, N, K], out and residual are [batch, M, N], and bias is [N]."""

    workspace_limit: int = 32 << 20

    @property
    def rows(self) -> Dim:
        return self.out.shape[1]

    @property
    def flops(self) -> Dim:
        return 2 * self.out.size * self.a.shape[-1]

    @property
    def views_by_row(self) -> list[Load]:
        return [view for view in (self.a, self.residual, self.out) if view is not None]

    @property
    def can_pad_rows(self) -> bool:
        """Whether computing more rows than there are harms nothing, once the buffers have room for them."""
        ends_with_buffer = (
            view.buffer.size == self.rows * view.strides[1] and view.buffer.is_in_arena for view in self.views_by_row
        )
        return all(ends_with_buffer) and self.with_rows(2).is_static

    def with_rows(self, rows: int) -> MatmulCall:
        def resized(view: Load) -> Load:
            return view.moved((view.shape[0], rows, view.shape[2]), view.strides, view.offset)

        residual = self.residual and resized(self.residual)
        return replace(self, a=resized(self.a), out=resized(self.out), residual=residual)


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvCall(LibraryCall):
    """Axes are in ONNX's order, with channels last in memory. bias is [1, C, 1, ...]."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    @property
    def flops(self) -> Dim:
        return 2 * self.out.size * dims.volume(self.b.shape[1:])


@dataclass(frozen=True, eq=False)
class LibraryLaunch:
    """Libraries fix their sizes. If the rows are symbolic, it computes as many as its range of sizes allows."""

    call: LibraryCall
    variant: int
    """Which of the library's algorithms, in the order of its heuristics."""

    @property
    def name(self) -> str:
        words = ["cublaslt" if isinstance(self.call, MatmulCall) else "cudnn"]
        words += [name for name in ("bias", "residual") if getattr(self.call, name)]
        return "_".join([*words, self.call.activation] if self.call.activation else words)

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(view.buffer for view in self.call.views()[:-1])

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.call.out.buffer,)

    @property
    def traffic(self) -> tuple[tuple[Dim, Buffer], ...]:
        return tuple((touched_elements(view), view.buffer) for view in self.call.views())

    @property
    def flops(self) -> Dim:
        return self.call.flops

    @property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.call.a.buffer.dtype, tf32=self.call.tf32)

    @property
    def padded_rows(self) -> Sym | None:
        rows = self.call.rows if isinstance(self.call, MatmulCall) else None
        return rows if isinstance(rows, Sym) else None

    def with_rows(self, rows: int) -> LibraryLaunch:
        assert isinstance(self.call, MatmulCall)
        return LibraryLaunch(self.call.with_rows(rows), self.variant)

    def fitted_to(self, point: Point) -> LibraryLaunch:
        return self.with_rows(point(self.padded_rows)) if self.padded_rows else self


Launch: TypeAlias = Kernel | LibraryLaunch


def arithmetic_of(operand: DType, *, tf32: bool) -> Arithmetic:
    if operand == FLOAT64:
        return "float64"
    if operand == FLOAT32:
        return "tf32" if tf32 else "float32"
    return "16-bit" if operand.itemsize == 2 else "8-bit"


def byte_offset(view: Load) -> int:
    return fixed(view.offset) * view.buffer.dtype.itemsize


def alignment(view: Load) -> int:
    """The power of two, up to 256, that divides the view's address."""
    return math.gcd(byte_offset(view), 256)


def touched_elements(view: Load) -> Dim:
    return dims.volume(size for size, stride in zip(view.shape, view.strides, strict=True) if stride)


def touched_bytes(launch: Launch, point: Point) -> int:
    return sum(buffer.bytes_of(min(point(count), point(buffer.size))) for count, buffer in launch.traffic)


def _is_static(view: Load) -> bool:
    return dims.is_static((*view.shape, *view.strides, view.offset))


def _layout(view: Load) -> tuple[DType, Shape, Shape, int]:
    return view.buffer.dtype, view.shape, view.strides, alignment(view)
