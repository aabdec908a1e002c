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

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.runtime.cuda.codegen.scalars import register_dtype, storage_type
from onnx_opt.runtime.cuda.launches import FaultFlag, Kernel, Pointer, touched_bytes
from onnx_opt.runtime.cuda.trace.expressions import NIBBLES, Buffer, Load
from onnx_opt.runtime.cuda.trace.sizes import Varying, known_step

LANE = "lane"
"""A thread handles a few neighbouring elements. A value whose text holds this word differs among them."""
_LARGEST_INT32_INDEX = 2**31 - 2**20


class Index(NamedTuple):
    """constant + lane * LANE + the sum of coefficient * variable"""

    terms: tuple[tuple[str, int], ...] = ()
    constant: int = 0
    lane: int = 0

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


def combine(indices: Sequence[Index], coefficients: Sequence[int], constant: int = 0) -> Index:
    terms: dict[str, int] = {}
    lane = 0
    for index, factor in zip(indices, coefficients, strict=True):
        if factor:
            constant, lane = constant + index.constant * factor, lane + index.lane * factor
            for variable, coefficient in index.terms:
                terms[variable] = terms.get(variable, 0) + coefficient * factor
    return Index(tuple(terms.items()), constant, lane)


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
        self._pointers: dict[tuple[Load, bool], tuple[str, int]] = {}
        self._declarations: list[str] = []
        self._arguments: list[Pointer | np.generic | FaultFlag] = []
        self._reads: dict[Buffer, int] = {}
        self._writes: dict[Buffer, int] = {}
        self._largest = 0

    def line(self, text: str) -> None:
        self._blocks[-1].append(text)

    def reach(self, index: int) -> None:
        """Indices are 32 bits wide unless some can be as large as this."""
        self._largest = max(self._largest, index)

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
        self.known, inner = self._enclosing.pop(), self._blocks.pop()
        self._blocks[-1] += [opening, *(f"  {text}" for text in inner), closing]

    @contextmanager
    def outermost(self) -> Iterator[None]:
        """Write ahead of the blocks that are open."""
        blocks, enclosing, known, width = self._blocks, self._enclosing, self.known, self.width
        top, *nested = *enclosing, known
        self._blocks, self._enclosing, self.known, earlier = blocks[:1], [], top, len(top)
        yield
        for scope in nested:
            for key, name in itertools.islice(top.items(), earlier, None):
                scope.setdefault(key, name)
        self._blocks, self._enclosing, self.known, self.width = blocks, enclosing, known, width

    def integer(self, value: int) -> str:
        self.reach(abs(value))
        if isinstance(value, Varying):
            return self._parameter(("size", int(value), value.step), "idx", np.int64(value))
        return str(value)

    def scalar(self, value: float, dtype: DType) -> str:
        """Most numbers are arguments, so that layers which differ only in them share a kernel."""
        dtype = register_dtype(dtype)
        ctype = storage_type(dtype)
        if isinstance(value, Varying):
            return f"{ctype}({self.integer(value)})"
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
        parts = [name if step == 1 and type(step) is int else f"{name} * {self.integer(step)}" for name, step in terms]
        if index.constant or isinstance(index.constant, Varying) or not parts:
            parts.append(self.integer(index.constant))
        return " + ".join(parts)

    def split(self, position: str, shape: Sequence[int]) -> list[Index]:
        """The index in `shape` of the element at a row-major position."""
        self.reach(math.prod(shape))
        indices, single = [], [size == 1 and not isinstance(size, Varying) for size in shape]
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

    def pointer(self, view: Load, *, written: bool = False) -> tuple[str, int]:
        """An argument that points at the view's start, and the elements that remain to be skipped."""
        if (view, written) not in self._pointers:
            self._pointers[view, written] = self._new_pointer(view, written)
        return self._pointers[view, written]

    def _new_pointer(self, view: Load, written: bool) -> tuple[str, int]:
        buffer = view.buffer
        self.reach(buffer.size)
        traffic = self._writes if written else self._reads
        traffic[buffer] = max(traffic.get(buffer, 0), touched_bytes(view))
        skipped = int(view.offset) % 2 if buffer.dtype in NIBBLES else 0
        start = Pointer(buffer, (int(view.offset) - skipped) * dtypes.bits(buffer.dtype) // 8)
        # Without __restrict__, no load is moved above the wait for the kernel before.
        ctype = f"{'' if written else 'const '}{storage_type(buffer.dtype)}*"
        return self._parameter((start, written), ctype, start), skipped

    def fault_flag(self) -> str:
        return self._parameter(FaultFlag, "int*", FaultFlag())

    def finish(
        self,
        name: str,
        grid: tuple[int, int, int],
        threads: int,
        *,
        header: str = "common.cuh",
        preamble: str = "",
        attributes: str = "",
        shared_bytes: int = 0,
    ) -> Kernel:
        bits = 32 if max(self._largest, grid[0] * threads) <= _LARGEST_INT32_INDEX else 64
        text = "\n".join(
            [
                f"#define INDEX_BITS {bits}",
                f'#include "{header}"',
                preamble,
                f"KERNEL {attributes or f'__launch_bounds__({threads})'} {name}({', '.join(self._declarations)}) {{",
                *(f"  {line}" for line in self._blocks[0]),
                "}\n",
            ]
        )
        traffic = sum(self._reads.values()) + sum(self._writes.values())
        blocks = (int(grid[0]), int(grid[1]), int(grid[2]))
        return Kernel(
            name, text, self._arguments, blocks, threads, shared_bytes, list(self._reads), list(self._writes), traffic
        )

    def _parameter(self, key: Hashable, ctype: str, argument: Pointer | np.generic | FaultFlag) -> str:
        if key not in self._parameters:
            name = self._parameters[key] = f"p{len(self._arguments)}"
            self._declarations.append(f"{ctype} {name}")
            self._arguments.append(argument)
        return self._parameters[key]
