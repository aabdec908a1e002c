"""A recurrent layer as its kernel sees it, and a block's share of it."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.runtime.cuda.codegen.products import CHUNK_BYTES
from onnx_opt.runtime.cuda.ir.expressions import Buffer, Expr, Load
from onnx_opt.runtime.cuda.ir.sizes import ceil_div, fixed
from onnx_opt.runtime.cuda.ir.target import REGISTERS

_TURN_REGISTERS = 8
_OTHER_REGISTERS = 64
_LEAST_HELD_TURNS = 4
_MOST_REGISTERS = 255
_QUARTERS = 4
"""Of a multiprocessor, each with its own registers and warps."""
NOTICE_BYTES = 16
"""At the end of shared memory, for a crew's notice or a cluster's barriers."""


@dataclass(frozen=True)
class Phase:
    """One product with the recurrence's weights, and what follows it. Expressions are [time, batch, units].

    A step has one phase, or two in a GRU that resets its state before multiplying it.
    """

    gates: tuple[int, ...]
    """Those whose sums come from this product."""
    operand: Expr
    """What the next product multiplies."""
    updates: tuple[tuple[Expr, Load], ...]
    """Of views that do not vary with the time, which the next phase reads."""
    outputs: tuple[tuple[Expr, Load], ...] = ()

    @property
    def writes(self) -> tuple[tuple[Expr, Load], ...]:
        return (*self.outputs, *self.updates)

    @property
    def results(self) -> tuple[Expr, ...]:
        return (self.operand, *(expr for expr, _ in self.writes))


@dataclass(frozen=True)
class Recurrence:
    length: Dim
    weights: Load
    """[directions, gates * units, inner], where the inner axis is the units in whole chunks."""
    operands: Load
    """[2, directions, batch, inner], dense. Both halves start with the first phase's. A crew uses them in turn."""
    sums: Buffer
    """Phases read it as [batch, directions, gates, units]."""
    gates: int
    backwards: tuple[bool, ...]
    phases: tuple[tuple[Phase, ...], ...]
    """For each direction."""

    @property
    def batch(self) -> Dim:
        return self.operands.shape[2]

    @property
    def units(self) -> int:
        return fixed(self.weights.shape[1]) // self.gates

    @property
    def itemsize(self) -> int:
        return self.operands.buffer.dtype.itemsize

    @property
    def chunks(self) -> int:
        return fixed(self.weights.shape[2]) * self.itemsize // CHUNK_BYTES


@dataclass(frozen=True)
class Share:
    """What a block takes, as recurrent.cuh describes."""

    tiles: int
    parts: int
    rows: int
    has_crew: bool
    """Whether blocks meet through counters in memory. Otherwise a cluster takes its rows through all steps."""

    @property
    def threads(self) -> int:
        return 32 * self.tiles * self.parts

    @property
    def places(self) -> int:
        """For the states, in shared memory."""
        return 1 if self.has_crew else 2

    def units(self, layer: Recurrence) -> int:
        """The blocks of a cluster send one another whole chunks."""
        most = 16 * self.tiles // layer.gates
        return most if self.has_crew or most >= layer.units else most - most % (CHUNK_BYTES // layer.itemsize)

    def slices(self, layer: Recurrence) -> int:
        """How many blocks share the units."""
        return ceil_div(layer.units, self.units(layer))

    def turns(self, layer: Recurrence) -> int:
        return ceil_div(layer.chunks, 4 * self.parts)

    def held_turns(self, layer: Recurrence) -> int:
        """Those whose weights stay in registers."""
        warps = _QUARTERS * ceil_div(self.tiles * self.parts, _QUARTERS)
        registers = min(REGISTERS // (32 * warps), _MOST_REGISTERS)
        return min(max((registers - _OTHER_REGISTERS) // _TURN_REGISTERS, _LEAST_HELD_TURNS), self.turns(layer))

    def registers(self, layer: Recurrence) -> int:
        return _OTHER_REGISTERS + _TURN_REGISTERS * self.held_turns(layer)

    def stored_bytes(self, layer: Recurrence) -> int:
        """Of the weights that do not fit the registers."""
        return (self.turns(layer) - self.held_turns(layer)) * 2 * CHUNK_BYTES * self.threads

    def shared_bytes(self, layer: Recurrence) -> int:
        states = self.places * self.rows * (4 * self.parts * self.turns(layer) * CHUNK_BYTES | 64)
        sums = 4 * self.parts * self.rows * (16 * self.tiles + 4)
        return states + sums + self.stored_bytes(layer) + NOTICE_BYTES
