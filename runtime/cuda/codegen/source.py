"""The text of one kernel as it is written: statements in scopes, arguments, and index arithmetic.

No name from a model ever reaches this text.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Sym
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.runtime.cuda.codegen.scalars import register_dtype, storage_type
from onnx_opt.runtime.cuda.ir.expressions import NIBBLES, Buffer, Load
from onnx_opt.runtime.cuda.ir.launches import (
    LARGEST_32_BIT_INDEX,
    TENSOR_MAP_RANK,
    Argument,
    FaultFlag,
    Kernel,
    Pointer,
    TensorMap,
    byte_offset,
    touched_elements,
)
from onnx_opt.runtime.cuda.ir.sizes import Point, degrees, fixed, is_real, known_step, typical

LANE = "lane"
"""A thread handles a few neighbouring elements. A value whose text holds this word differs among them."""
BLOCK = "block"
"""The variable that numbers the block of work."""


class Index(NamedTuple):
    """constant + lane * LANE + the sum of coefficient * variable"""

    terms: tuple[tuple[str, Dim], ...] = ()
    constant: Dim = 0
    lane: Dim = 0

    @staticmethod
    def of(variable: str, coefficient: int = 1) -> Index:
        return Index(((variable, coefficient),))

    @property
    def per_lane(self) -> bool:
        return bool(self.lane) or any(LANE in variable for variable, _ in self.terms)

    def shifted(self, amount: int) -> Index:
        return Index(self.terms, self.constant + amount, self.lane)

    def is_vector(self, alignment: int) -> bool:
        """Whether the lanes are consecutive, from a multiple of `alignment`."""
        if self.lane != 1 or known_step(self.constant) % alignment:
            return False
        return not any(LANE in variable or known_step(step) % alignment for variable, step in self.terms)

    def first_lane(self) -> Index:
        return Index(self.terms, self.constant)


def combine(indices: Sequence[Index], coefficients: Sequence[Dim], constant: Dim = 0) -> Index:
    terms: dict[str, Dim] = {}
    lane: Dim = 0
    for index, factor in zip(indices, coefficients, strict=True):
        if factor:
            constant += index.constant * factor
            lane += index.lane * factor
            for variable, coefficient in index.terms:
                terms[variable] = terms.get(variable, 0) + coefficient * factor
    return Index(tuple(terms.items()), constant, lane)


def can_box(view: Load) -> bool:
    """The copy engine needs sizes that are known, and cannot repeat elements or run backwards."""
    pairs = zip(view.shape, view.strides, strict=True)
    is_static = dims.is_static((*view.shape, *view.strides, view.offset))
    return is_static and all(fixed(stride) > 0 or size == 1 for size, stride in pairs)


class Source:
    def __init__(self) -> None:
        self.width = 1
        """The number of lanes."""
        self.known: dict[Hashable, str] = {}
        """Values in scope, by what they compute."""
        self._enclosing: list[dict[Hashable, str]] = []
        self._blocks: list[list[str]] = [[]]
        self._outermost: set[str] = set()
        self._serial = itertools.count()
        self._parameters: dict[Hashable, str] = {}
        self._pointers: dict[tuple[Load, bool], tuple[str, Dim]] = {}
        self._declarations: list[str] = []
        self._arguments: list[Argument] = []
        self._constants: dict[tuple[str, str], str] = {}
        self._reads: dict[Buffer, Dim] = {}
        self._writes: dict[Buffer, Dim] = {}
        self._direction: int | None = None
        self._largest = 0
        self._extents: dict[Sym, None] = {}

    def line(self, text: str) -> None:
        self._blocks[-1].append(text)

    def reach(self, index: Dim) -> None:
        """Indices are 32 bits wide unless some can be as large as this."""
        if isinstance(index, Sym) and degrees(index):
            self._extents[index] = None
        else:
            self._largest = max(self._largest, abs(Point({})(index)))

    def loop_variable(self) -> str:
        return f"at{next(self._serial)}"

    def name(self) -> str:
        name = f"t{next(self._serial)}"
        if len(self._blocks) == 1:
            self._outermost.add(name)
        return name

    def define(self, ctype: str, value: str) -> str:
        """A name for `value`, which is computed only once in a scope."""
        per_lane = LANE in value
        key = (ctype, value, per_lane and self.width)
        if (known := self.known.get(key)) is None:
            known = self.known[key] = self.variable(ctype, value, per_lane=per_lane)
        return known

    def variable(self, ctype: str, value: str, *, per_lane: bool) -> str:
        name = self.name()
        if not per_lane:
            self.line(f"{ctype} {name} = {value};")
            return name
        self.line(f"{ctype} {name}[{self.width}]; LANES({self.width}) {name}[{LANE}] = {value};")
        return f"{name}[{LANE}]"

    def statement(self, text: str) -> None:
        self.line(f"LANES({self.width}) {text}" if LANE in text else text)

    @contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self._blocks.append([])
        self._enclosing.append(self.known)
        self.known = dict(self.known)
        yield
        self.known = self._enclosing.pop()
        inner = self._blocks.pop()
        self._blocks[-1] += [opening, *(f"  {text}" for text in inner), closing]

    @contextmanager
    def outermost(self) -> Iterator[None]:
        """Write ahead of the blocks that are open."""
        blocks = self._blocks
        width = self.width
        scopes = [*self._enclosing, self.known]
        top, *nested = scopes
        earlier = len(top)
        self._blocks = blocks[:1]
        self._enclosing = []
        self.known = top
        yield
        for scope in nested:
            for key, name in itertools.islice(top.items(), earlier, None):
                scope.setdefault(key, name)
        self._blocks = blocks
        self.width = width
        *self._enclosing, self.known = scopes

    def integer(self, value: Dim) -> str:
        self.reach(value)
        if not isinstance(value, Sym):
            return str(value)
        if not degrees(value):
            return self._parameter(value, "idx", np.int64(Point({})(value)))
        return self._constant("idx", self._cell(value))

    def scalar(self, value: float | Sym, dtype: DType) -> str:
        """Most numbers are arguments, so that layers which differ only in them share a kernel."""
        dtype = register_dtype(dtype)
        ctype = storage_type(dtype)
        if isinstance(value, Sym):
            cell = self._cell(value)
            return self._constant(ctype, f"bit_cast<double>({cell})" if is_real(value) else cell)
        if math.isinf(value):
            return f"{ctype}({'-' * (value < 0)}INFINITE)"
        if value == 1 or (value == 0 and math.copysign(1, value) > 0):
            return f"{ctype}({int(value)})"
        number = dtype.type(value)
        return self._parameter((ctype, number.tobytes()), ctype, number)

    def text(self, index: Index) -> str:
        terms = index.terms
        if len(self._blocks) > 1 and len(hoisted := tuple(t for t in terms if t[0] in self._outermost)) > 1:
            with self.outermost():
                base = self.define("idx", self.text(Index(hoisted)))
            terms = ((base, 1), *(term for term in terms if term not in hoisted))
        if index.lane:
            terms = (*terms, (LANE, index.lane))
        parts = [name if step == 1 else f"{name} * {self.integer(step)}" for name, step in terms]
        if index.constant or not parts:
            parts.append(self.integer(index.constant))
        return " + ".join(parts)

    def split(self, position: str, shape: Sequence[Dim]) -> list[Index]:
        """The index in `shape` of the element at a row-major position."""
        self.reach(dims.volume(shape))
        indices = []
        single = [size == 1 for size in shape]
        for axis in reversed(range(len(shape))):
            if single[axis]:
                indices.append(Index())
            elif all(single[:axis]):
                indices.append(Index.of(position))
            else:
                size = f"uidx({self.integer(shape[axis])})"
                indices.append(Index.of(self.define("idx", f"uidx({position}) % {size}")))
                position = self.define("idx", f"uidx({position}) / {size}")
        return indices[::-1]

    def pointer(self, view: Load, *, written: bool = False) -> tuple[str, Dim]:
        """An argument that points at the view's start, and the elements that remain to be skipped."""
        if (view, written) not in self._pointers:
            self._pointers[view, written] = self._new_pointer(view, written)
        return self._pointers[view, written]

    def _new_pointer(self, view: Load, written: bool) -> tuple[str, Dim]:
        buffer = view.buffer
        self.reach(buffer.size)
        traffic = self._writes if written else self._reads
        traffic[buffer] = max(traffic.get(buffer, 0), touched_elements(view), key=typical)
        # Without __restrict__, no load is moved above the wait for the kernel before.
        ctype = f"{'' if written else 'const '}{storage_type(buffer.dtype)}*"
        if isinstance(view.offset, Sym):
            first = self._parameter((Pointer(buffer, 0), written), ctype, Pointer(buffer, 0))
            if buffer.dtype in NIBBLES:
                return first, view.offset
            return self._constant(ctype, f"{first} + {self.integer(view.offset)}"), 0
        skipped = view.offset % 2 if buffer.dtype in NIBBLES else 0
        start = Pointer(buffer, (view.offset - skipped) * dtypes.bits(buffer.dtype) // 8)
        return self._parameter((start, written), ctype, start), skipped

    def tensor_map(self, view: Load, box: Sequence[int], row_bytes: int) -> str:
        """An argument for copying boxes of a view. `box` has all axes but the last."""
        assert can_box(view)
        itemsize = view.buffer.dtype.itemsize
        spare = [1] * (TENSOR_MAP_RANK - len(view.shape))
        sizes = (fixed(view.shape[-1]) * itemsize, *map(fixed, view.shape[-2::-1]), *spare)
        steps = (fixed(stride) * itemsize for stride in view.strides[-2::-1])
        strides = tuple(step or row_bytes for step in (*steps, *[0] * len(spare)))
        described = TensorMap(view.buffer, byte_offset(view), sizes, strides, (row_bytes, *box[::-1], *spare))
        self._reads[view.buffer] = max(self._reads.get(view.buffer, 0), touched_elements(view), key=typical)
        return self._parameter(described, "const __grid_constant__ TensorMap", described)

    def prefetch_tensor_maps(self) -> None:
        """The first copy would otherwise wait for its map to come from memory."""
        for key, name in self._parameters.items():
            if isinstance(key, TensorMap):
                self.line(f"if (threadIdx.x == 0) prefetch_map({name});")

    def fault_flag(self) -> str:
        return self._parameter(FaultFlag, "int*", FaultFlag())

    def in_either_direction(self, number: str, count: str) -> str:
        """A block's or a tile's number, counted from whichever end the launch is told."""
        if self._direction is None:
            self._direction = len(self._arguments)
        is_backwards = self._parameter("direction", "bool", np.False_)
        return f"{is_backwards} ? {count} - 1 - {number} : {number}"

    def finish(
        self,
        name: str,
        blocks: Dim,
        threads: int,
        *,
        header: str = "common.cuh",
        preamble: str = "",
        attributes: str = "",
        shared_bytes: int = 0,
        is_reversible: bool = False,
    ) -> Kernel:
        statements = self._for_each_block(blocks, reuses_shared=bool(shared_bytes), is_reversible=is_reversible)
        lines = [
            f'#include "{header}"',
            *filter(None, [preamble]),
            f"KERNEL {attributes or f'__launch_bounds__({threads})'} {name}({', '.join(self._declarations)}) {{",
            *(f"  {ctype} const {constant} = {value};" for (ctype, value), constant in self._constants.items()),
            *(f"  {statement}" for statement in statements),
            "}\n",
        ]
        return Kernel(
            name=name,
            body="\n".join(lines),
            arguments=tuple(self._arguments),
            blocks=blocks,
            threads=threads,
            reads=tuple(self._reads),
            writes=tuple(self._writes),
            shared_bytes=shared_bytes,
            extents=tuple(self._extents) if self._largest <= LARGEST_32_BIT_INDEX else None,
            direction=self._direction,
            traffic=tuple((count, buffer) for buffer, count in (*self._reads.items(), *self._writes.items())),
        )

    def _for_each_block(self, blocks: Dim, *, reuses_shared: bool, is_reversible: bool) -> list[str]:
        """A grid is fixed once it is captured. Where the number of blocks is not, each of the grid's takes several."""
        if not isinstance(blocks, Sym):
            number = self.in_either_direction("idx(blockIdx.x)", str(blocks)) if is_reversible else "blockIdx.x"
            return [f"const idx {BLOCK} = {number};", *self._blocks[0]]
        count = self._constant("idx", self._cell(blocks))  # below some index, and so within reach
        number = self.in_either_direction(BLOCK, count) if is_reversible else BLOCK
        turn = f"{{ run({number}); __syncthreads(); }}" if reuses_shared else f"run({number});"
        loop = f"for (idx {BLOCK} = blockIdx.x; {BLOCK} < {count}; {BLOCK} += gridDim.x) {turn}"
        inner = (f"  {statement}" for statement in self._blocks[0])
        return [f"const auto run = [&](idx {BLOCK}) {{", *inner, "};", "#pragma unroll 1", loop]

    def _cell(self, size: Sym) -> str:
        """The host fills the table before a run, so a kernel reads it without waiting for the kernel before."""
        return "*" + self._parameter(("cell", size), "const i64*", size)

    def _constant(self, ctype: str, value: str) -> str:
        return self._constants.setdefault((ctype, value), f"c{len(self._constants)}")

    def _parameter(self, key: Hashable, ctype: str, argument: Argument) -> str:
        if key not in self._parameters:
            name = self._parameters[key] = f"p{len(self._arguments)}"
            self._declarations.append(f"{ctype} {name}")
            self._arguments.append(argument)
        return self._parameters[key]
