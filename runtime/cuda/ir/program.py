"""A compiled stage of a graph, as immutable data. It serves every request whose sizes pass its guards."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx_opt.rewriter import Tensor
from onnx_opt.rewriter.ir import tensors
from onnx_opt.rewriter.ir.dims import Atom, Dim, Sym
from onnx_opt.rewriter.ir.dtypes import Array, DType
from onnx_opt.runtime import arena
from onnx_opt.runtime.cuda.ir.expressions import Buffer, Load
from onnx_opt.runtime.cuda.ir.guards import Guard
from onnx_opt.runtime.cuda.ir.launches import Launch

STREAMS = 4
COUNTS: Tensor = tensors.Variable("counts")
"""Stands for the result that holds the true sizes of those with padding."""


class Variable(NamedTuple):
    """A size that is `numbers[position] // step`."""

    atom: Atom
    position: int
    step: int


@dataclass(frozen=True)
class Signature:
    """The requests that a program serves.

    A request is a form for each tensor that is read, and one list of numbers: each tensor's shape or, for a
    small integer tensor that decides sizes, its elements.
    """

    reads: tuple[Tensor, ...]
    forms: tuple[Hashable, ...]
    variables: tuple[Variable, ...]
    numbers: tuple[Dim, ...]
    guards: tuple[Guard, ...]


@dataclass(frozen=True, eq=False)
class SizeArray:
    """A small tensor on the host, such as a shape, of which some elements are symbolic."""

    elements: Array
    """Of Python's numbers and `Sym`."""
    dtype: DType

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.elements.shape)

    @property
    def size(self) -> int:
        return self.elements.size


class Turn(NamedTuple):
    stream: int = 0
    waits: tuple[int, ...] = ()
    """The earlier steps, on other streams, that must have finished."""


@dataclass(frozen=True)
class Scale:
    """Ranges of sizes, from small to large. A request is in the first whose limits none of its measures exceeds.

    The last range goes on without end.
    """

    measures: tuple[Sym, ...]
    limits: tuple[tuple[int, ...], ...]
    """For each range, one for each measure."""

    def range_of(self, values: Sequence[int]) -> int:
        """Takes the measures' values."""
        first = bisect.bisect_left(self.limits, True, key=lambda limits: all(map(operator.le, values, limits)))
        return min(first, len(self.limits) - 1)

    def limit(self, measure: Sym, number: int) -> int:
        return self.limits[number][self.measures.index(measure)]


@dataclass(frozen=True)
class Step:
    """The launches that write one result."""

    nodes: tuple[str, ...]
    launches: tuple[tuple[Launch, ...], ...]
    """For each range of its scale. A step without a scale has one entry."""
    scale: int | None
    workspace: Buffer
    """For a library."""
    turn: Turn = field(default_factory=Turn)

    def every_launch(self) -> Iterator[Launch]:
        return iter(dict.fromkeys(launch for launches in self.launches for launch in launches))

    @property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for launch in self.every_launch() for buffer in launch.reads))

    @property
    def writes(self) -> list[Buffer]:
        written = (buffer for launch in self.every_launch() for buffer in launch.writes)
        return [*dict.fromkeys(written), self.workspace]


@dataclass(frozen=True)
class Layout:
    """The order of the buffers in the arena, from which their offsets follow for any sizes.

    The arena is cut at numbered marks. Each buffer lies from one mark to a later one, so buffers that are apart for
    one size are apart for all, and the streams' order holds for all too.
    """

    spans: Mapping[Buffer, tuple[int, int]]

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        (a_start, a_end), (b_start, b_end) = self.spans[a], self.spans[b]
        return max(a_start, b_start) < min(a_end, b_end)

    def offsets(self, elements: Callable[[Dim], int]) -> tuple[dict[Buffer, int], int]:
        """Each buffer's offset in bytes, and the arena's size, if buffers of each size have room for `elements`."""
        marks = [0]
        for buffer, (start, end) in sorted(self.spans.items(), key=lambda item: item[1][1]):
            marks += [marks[-1]] * (end + 1 - len(marks))
            marks[end] = max(marks[end], marks[start] + arena.aligned(buffer.bytes_of(elements(buffer.size))))
        return {buffer: marks[start] for buffer, (start, _) in self.spans.items()}, marks[-1]


@dataclass(frozen=True, eq=False)
class Program:
    start: int
    stop: int
    """It computes the graph's nodes from the one position up to the other."""
    cut: str
    """Why it ends before the graph does, if it does."""
    next_runs_alone: bool
    """Whether the node at `stop` cannot begin another program."""
    notes: tuple[tuple[str, str], ...]
    """Nodes that got a slower lowering than their kind has, each with the reason."""
    signature: Signature
    inputs: Mapping[Tensor, Load]
    state: Mapping[Buffer, Tensor]
    """The buffers outside the arena, each with the tensor whose array it is."""
    results: Mapping[Tensor, Load]
    padded: Mapping[Tensor, Mapping[int, int]]
    """The results whose sizes depend on data. For each such axis, the element of `COUNTS` that gives its size."""
    host_results: Mapping[Tensor, Array | SizeArray]
    table: tuple[Sym, ...]
    """The sizes that kernels read, in the order of their cells on the device."""
    scales: tuple[Scale, ...]
    steps: tuple[Step, ...]
    layout: Layout
    capacity: Mapping[Sym, int]
    """For each symbolic size of a buffer, the elements that tuning has covered. The arena starts with room for them."""
    likely_ranges: tuple[tuple[int, ...], ...]
    """Combinations of one range from each scale, whose CUDA graphs are captured before any request needs them."""

    def every_launch(self) -> Iterator[Launch]:
        return (launch for step in self.steps for launch in step.every_launch())
