"""What a plan consists of, described without a GPU: generated kernels and library calls."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

import numpy as np

from onnx_opt.runtime.cuda.trace.expressions import Buffer, Load
from onnx_opt.runtime.cuda.trace.sizes import Sizes

Activation = Literal["", "relu", "gelu"]


@dataclass(frozen=True)
class Target:
    """The GPU that code is generated for."""

    capability: int
    """Compute capability times ten."""
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that a block can have."""


class Pointer(NamedTuple):
    buffer: Buffer
    offset: int
    """In bytes."""


class FaultFlag:
    """Stands for the address at which kernels report an index out of range."""


@dataclass(eq=False)
class Kernel:
    name: str
    source: str
    arguments: list[Pointer | np.generic | FaultFlag]
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    reads: list[Buffer]
    writes: list[Buffer]
    bytes: int
    flops: int = 0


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
    def flops(self) -> int:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class MatmulCall(LibraryCall):
    """a is [batch, M, K], b is [batch, N, K], out and residual are [batch, M, N], and bias is [N]."""

    @property
    def flops(self) -> int:
        return 2 * self.out.size * self.a.shape[-1]


@dataclass(frozen=True, eq=False, kw_only=True)
class ConvCall(LibraryCall):
    """Axes are in ONNX's order, with channels last in memory. bias is [1, C, 1, ...]."""

    strides: Sizes
    dilations: Sizes
    before: Sizes
    after: Sizes

    @property
    def flops(self) -> int:
        return 2 * self.out.size * math.prod(self.b.shape[1:])


@dataclass(eq=False)
class LibraryLaunch:
    call: LibraryCall
    variant: int
    """Which of the library's algorithms, in the order of its heuristics."""
    prepared: object = None
    """The library's own description of the call. It may own kernels that a captured graph uses."""

    @property
    def name(self) -> str:
        library = "cublaslt" if isinstance(self.call, MatmulCall) else "cudnn"
        parts = (library, "bias" * bool(self.call.bias), "residual" * bool(self.call.residual), self.call.activation)
        return "_".join(filter(None, parts))

    @property
    def reads(self) -> list[Buffer]:
        return [view.buffer for view in self.call.views()[:-1]]

    @property
    def writes(self) -> list[Buffer]:
        return [self.call.out.buffer]

    @property
    def bytes(self) -> int:
        return sum(touched_bytes(view) for view in self.call.views())

    @property
    def flops(self) -> int:
        return self.call.flops


Launch = Kernel | LibraryLaunch


def byte_offset(view: Load) -> int:
    return int(view.offset) * view.buffer.dtype.itemsize


def alignment(view: Load) -> int:
    """The power of two, up to 256, that divides the view's address."""
    return math.gcd(byte_offset(view), 256)


def touched_bytes(view: Load) -> int:
    elements = math.prod(int(size) for size, stride in zip(view.shape, view.strides, strict=True) if stride)
    return view.buffer.nbytes * min(elements, int(view.buffer.size)) // max(int(view.buffer.size), 1)


def _layout(view: Load) -> tuple[Any, ...]:
    return view.buffer.dtype, view.shape, view.strides, alignment(view)
