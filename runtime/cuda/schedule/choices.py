"""A result to be written, and the candidates for the launches that write it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import TypeAlias

from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.runtime.cuda.codegen.bundles import Write
from onnx_opt.runtime.cuda.codegen.memo import KernelMemo
from onnx_opt.runtime.cuda.ir.expressions import Buffer, Expr, Load
from onnx_opt.runtime.cuda.ir.launches import Kernel, Launch, LibraryCall
from onnx_opt.runtime.cuda.ir.sizes import Point
from onnx_opt.runtime.cuda.ir.target import Target

Parts: TypeAlias = Sequence[Launch | LibraryCall]
Candidate: TypeAlias = Callable[[], Parts]
"""Generates its launches, of which at most one is a library call. Empty if it turns out not to apply."""


@dataclass(frozen=True)
class Options:
    """What all the code of a stage depends on."""

    target: Target
    fast_math: bool
    """Whether approximations are allowed whose error vanishes in a 16-bit result."""
    memo: KernelMemo = field(default_factory=KernelMemo)


@dataclass(eq=False, kw_only=True)
class Choice:
    problem: str
    """All that the candidates' speeds depend on, but for the sizes' values. Equal problems are timed once."""
    work: Dim
    """Roughly the operations that it takes."""
    candidates: Callable[[Point], Mapping[str, Candidate]]
    """Those worth timing at these sizes, the likely best first. Each is right for all sizes."""
    last_resort: Candidate | None = None
    reads: set[Buffer]
    writes: set[Buffer]
    write: Write | None = None
    """Its one result, if a kernel without a product computes it."""
    by_rows: tuple[tuple[Expr, Load], ...] = ()
    """Its results, if teams compute them from the totals of rows."""
    bundle: tuple[Write, ...] = ()
    """What it writes, if it is pointwise and could share a launch."""
    lengths: set[Buffer] = field(default_factory=set)
    """Buffers of counts that bound its work. A trial must find large ones there."""
    taking_over: Callable[[Sequence[Write], Set[Buffer]], Choice | None] | None = None
    """The same with the writes just before it, if its kernel can make them. It is told all that is written earlier."""
    _generated: dict[str, Parts] = field(default_factory=dict)

    def parts(self, label: str, candidate: Candidate) -> Parts:
        if label not in self._generated:
            self._generated[label] = candidate()
        return self._generated[label]


def only(kernel: Kernel, *, reads: set[Buffer], bundle: tuple[Write, ...] = ()) -> Choice:
    """A choice with nothing to tune."""
    return Choice(
        problem=kernel.name,
        work=kernel.blocks,
        candidates=lambda _: {kernel.name: lambda: [kernel]},
        reads=reads,
        writes=set(kernel.writes),
        bundle=bundle,
    )
