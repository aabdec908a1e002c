"""The kernel that runs all the steps of an RNN, GRU or LSTM."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.runtime.cuda.codegen.emitter import Emitter, Indices
from onnx_opt.runtime.cuda.codegen.products import CHUNK_BYTES
from onnx_opt.runtime.cuda.codegen.scalars import storage_type
from onnx_opt.runtime.cuda.codegen.source import BLOCK, Index, combine
from onnx_opt.runtime.cuda.ir.expressions import Apply, Buffer, Expr, Load
from onnx_opt.runtime.cuda.ir.launches import Kernel, arithmetic_of
from onnx_opt.runtime.cuda.ir.sizes import ceil_div, fixed
from onnx_opt.runtime.cuda.ir.target import Target

COUNTERS = 48
"""The elements that a crew's counters span."""
_HELD_TURNS = 8
_NOTICE_BYTES = 16


@dataclass(frozen=True)
class Phase:
    """One product with the recurrence's weights, and what follows it. Expressions are [time, batch, units].

    A step has one phase, or two in a GRU that resets its state before multiplying it.
    """

    gates: tuple[int, ...]
    """Those whose sums come from this product."""
    operand: Expr
    """What the next product multiplies."""
    writes: tuple[tuple[Expr, Load], ...]


@dataclass(frozen=True)
class Recurrence:
    length: Dim
    weights: Load
    """[directions, gates * units, inner], where the inner axis is the units in whole chunks."""
    operands: Load
    """[2, directions, batch, inner], dense. Phases read one half and write the other in turn."""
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

    def units(self, layer: Recurrence) -> int:
        return 16 * self.tiles // layer.gates

    def slices(self, layer: Recurrence) -> int:
        """How many blocks share the units."""
        return ceil_div(layer.units, self.units(layer))

    def turns(self, layer: Recurrence) -> int:
        return ceil_div(layer.chunks, 4 * self.parts)

    def stored_bytes(self, layer: Recurrence) -> int:
        """Of the weights that do not fit the registers."""
        return max(self.turns(layer) - _HELD_TURNS, 0) * 2 * CHUNK_BYTES * self.threads

    def shared_bytes(self, layer: Recurrence) -> int:
        states = self.rows * (4 * self.parts * self.turns(layer) * CHUNK_BYTES | 64)
        sums = 4 * self.parts * self.rows * (16 * self.tiles + 4)
        return states + sums + self.stored_bytes(layer) + _NOTICE_BYTES


def kernel(layer: Recurrence, share: Share, counters: Load, target: Target, *, fast_math: bool) -> Kernel:
    """`counters` must be zero, if the share has a crew."""
    result = _Writer(layer, share, fast_math).write(counters, target)
    flops = 2 * layer.length * layer.batch * layer.weights.size
    return replace(result, flops=flops, arithmetic=arithmetic_of(layer.operands.buffer.dtype, tf32=False))


class _Writer:
    def __init__(self, layer: Recurrence, share: Share, fast_math: bool) -> None:
        self._layer = layer
        self._share = share
        self._code = Emitter(fast_math=fast_math)
        self._chains = (len(layer.backwards), dims.ceil_div(layer.batch, share.rows))
        """Each direction of each group of rows is independent of the others."""
        self._ticks = self._code.integer(layer.length * len(layer.phases[0]))

    def write(self, counters: Load, target: Target) -> Kernel:
        code = self._code
        layer = self._layer
        share = self._share
        turns = share.turns(layer)
        options = (layer.gates, share.tiles, share.parts, share.rows, turns, min(turns, _HELD_TURNS))
        code.line(f"using R = Recurrent<{storage_type(layer.operands.buffer.dtype)}, {', '.join(map(str, options))}>;")
        code.line("DYNAMIC_SHARED(shared); R block_state; block_state.shared = shared; follow_previous_kernel();")
        blocks = dims.volume(self._chains)
        cluster = 1
        if share.has_crew:
            tasks = blocks * share.slices(layer)
            self._write_crew(counters, tasks)
            blocks = min(target.multiprocessors, tasks) if isinstance(tasks, int) else target.multiprocessors
        else:
            cluster = share.slices(layer)
            self._write_cluster(cluster)
        attributes = f"__launch_bounds__({share.threads}, 1)"
        result = code.finish(
            "recurrent",
            blocks,
            share.threads,
            header="recurrent.cuh",
            attributes=f"{attributes} __cluster_dims__(1, {cluster}, 1)" if cluster > 1 else attributes,
            shared_bytes=share.shared_bytes(layer),
        )
        return replace(result, split_k=cluster)

    def _write_cluster(self, blocks: int) -> None:
        code = self._code
        direction, group = code.split(BLOCK, self._chains)
        piece = Index.of(code.define("idx", "blockIdx.y"))
        self._write_fetch(direction, piece)
        code.line("#pragma unroll 1")
        with code.block(f"for (idx tick = 0; tick < {self._ticks}; ++tick) {{"):
            self._write_tick(direction, group, piece)
            code.line("sync_cluster();" if blocks > 1 else "__syncthreads();")

    def _write_crew(self, counters: Load, tasks: Dim) -> None:
        """A block that has only one task in each step keeps its weights."""
        code = self._code
        count = code.integer(tasks)
        notice = f"reinterpret_cast<u32*>(shared + {self._share.shared_bytes(self._layer) - _NOTICE_BYTES})"
        code.line(f"Crew crew = {{{code.pointer(counters, written=True)[0]}}}; crew.gather({notice});")
        with (
            code.block(f"for (idx tick = 0; tick < {self._ticks} && crew.rank < crew.size; ++tick) {{"),
            code.block(f"for (idx task = crew.rank; task < {count}; task += crew.size) {{"),
        ):
            direction, group, piece = code.split("task", (*self._chains, self._share.slices(self._layer)))
            with code.block(f"if (tick == 0 || crew.rank + crew.size < {count}) {{"):
                self._write_fetch(direction, piece)
            code.line(f"if (task == crew.rank) crew.await(u64(tick) * {count});")
            self._write_tick(direction, group, piece)
            code.line("crew.finish<R::THREADS>();")
        code.line("crew.leave();")

    def _write_fetch(self, direction: Index, piece: Index) -> None:
        code = self._code
        layer = self._layer
        weights = f"{code.pointer(layer.weights)[0]} + {code.text(combine([direction], layer.weights.strides[:1]))}"
        first = code.text(combine([piece], [self._share.units(layer)]))
        pitch = code.integer(layer.weights.strides[1])
        code.line(f"block_state.fetch({weights}, {first}, {layer.units}, {pitch}, {layer.chunks});")

    def _write_tick(self, direction: Index, group: Index, piece: Index) -> None:
        """All the threads of a block take the same branch."""
        code = self._code
        for number, phases in enumerate(self._layer.phases):
            for turn, phase in enumerate(phases):
                with code.block(f"if ({code.text(direction)} == {number} && tick % {len(phases)} == {turn}) {{"):
                    time = f"tick / {len(phases)}"
                    if self._layer.backwards[number]:
                        time = f"{code.integer(self._layer.length)} - 1 - {time}"
                    self._write_phase(phase, Index.of(code.define("idx", time)), Index(constant=number), group, piece)

    def _write_phase(self, phase: Phase, time: Index, direction: Index, group: Index, piece: Index) -> None:
        code = self._code
        layer = self._layer
        share = self._share
        batch = code.integer(layer.batch)
        top = code.define("idx", code.text(combine([group], [share.rows])))
        row = code.define("idx", f"{top} + threadIdx.x / R::UNITS")
        unit = code.define("idx", f"{code.text(combine([piece], [share.units(layer)]))} + threadIdx.x % R::UNITS")
        exists = code.define(
            "bool", f"threadIdx.x < R::UNITS * {share.rows} && {row} < {batch} && {unit} < {layer.units}"
        )
        point = [time, Index.of(row), Index.of(unit)]
        results = [phase.operand, *(expr for expr, _ in phase.writes)]
        sums = {leaf: gate for leaf in _leaves(results) if (gate := self._gate_of(leaf)) in phase.gates}
        for leaf in _leaves(results):  # their loads are under way during the product
            if leaf not in sums:
                code.value(leaf, point, exists)
        read, written = (Index.of(code.define("idx", half)) for half in ("tick & 1", "~tick & 1"))
        first = code.text(combine([read, direction, Index.of(top)], layer.operands.strides[:3]))
        code.line(f"float sums[{layer.gates}];")
        states = f"{code.pointer(layer.operands)[0]} + {first}"
        code.line(f"block_state.multiply(sums, {states}, {batch} - {top}, {layer.chunks});")
        for leaf, gate in sums.items():
            code.assume(leaf, point, exists, f"sums[{gate}]")
        values = [code.value(expr, point, exists) for expr in results]
        places: list[tuple[Load, Indices]] = [(layer.operands, [written, direction, *point[1:]])]
        places += [(view, point) for _, view in phase.writes]
        for (view, place), value in zip(places, values, strict=True):
            code.store(view, place, value, exists)

    def _gate_of(self, leaf: Expr) -> int | None:
        layer = self._layer
        if isinstance(leaf, Load) and leaf.buffer is layer.sums:
            return fixed(leaf.offset) // layer.units % layer.gates
        return None


def _leaves(exprs: Sequence[Expr]) -> Iterator[Expr]:
    for expr in exprs:
        if isinstance(expr, Apply):
            yield from _leaves(expr.operands)
        else:
            yield expr
