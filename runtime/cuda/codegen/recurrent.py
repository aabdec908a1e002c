"""The kernel that runs all the steps of an RNN, GRU or LSTM."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Dim
from onnx_opt.runtime.cuda.codegen.emitter import Emitter
from onnx_opt.runtime.cuda.codegen.recurrence import NOTICE_BYTES, Phase, Recurrence, Share
from onnx_opt.runtime.cuda.codegen.scalars import register_type, storage_type
from onnx_opt.runtime.cuda.codegen.source import BLOCK, Index, combine
from onnx_opt.runtime.cuda.ir.expressions import Apply, Buffer, Expr, Load
from onnx_opt.runtime.cuda.ir.launches import Kernel, arithmetic_of
from onnx_opt.runtime.cuda.ir.sizes import fixed
from onnx_opt.runtime.cuda.ir.target import Target

COUNTERS = 48
"""The elements that a crew's counters span."""
_TIME = 1 << 0
_Start = tuple[Buffer, Dim]


def kernel(layer: Recurrence, share: Share, counters: Load, target: Target, *, fast_math: bool) -> Kernel:
    """`counters` must be zero, if the share has a crew."""
    code = Emitter(fast_math=fast_math)
    sizes = (layer.gates, share.units(layer), share.tiles, share.parts, share.rows)
    options = (*sizes, share.turns(layer), share.held_turns(layer), share.places)
    code.line(f"using R = Recurrent<{storage_type(layer.operands.buffer.dtype)}, {', '.join(map(str, options))}>;")
    code.line("DYNAMIC_SHARED(shared); R block_state; block_state.shared = shared; follow_previous_kernel();")
    attributes = f"__launch_bounds__({share.threads}, 1)"
    cluster = 1 if share.has_crew else share.slices(layer)
    if cluster > 1:
        attributes += f" __cluster_dims__(1, {cluster}, 1)"
    if share.has_crew:
        blocks = _CrewWriter(code, layer, share).write(counters, target)
    else:
        blocks = _ClusterWriter(code, layer, share).write()
    shared = share.shared_bytes(layer)
    result = code.finish(
        "recurrent", blocks, share.threads, header="recurrent.cuh", attributes=attributes, shared_bytes=shared
    )
    flops = 2 * layer.length * layer.batch * layer.weights.size
    arithmetic = arithmetic_of(layer.operands.buffer.dtype, tf32=False)
    return replace(result, split_k=cluster, flops=flops, arithmetic=arithmetic)


@dataclass(frozen=True)
class _Cell:
    """The names of what a thread computes."""

    top: Index
    """The block's first row."""
    rows: str
    """How many of the block's exist."""
    row: Index
    unit: Index
    exists: str

    def at(self, time: Index) -> list[Index]:
        return [time, self.row, self.unit]


class _Writer:
    """What both ways have in common. A tick is one phase of one step."""

    def __init__(self, code: Emitter, layer: Recurrence, share: Share) -> None:
        self._code = code
        self._layer = layer
        self._share = share
        self._chains = (len(layer.backwards), dims.ceil_div(layer.batch, share.rows))
        """Each direction of each group of rows is independent of the others."""
        self._ticks = code.integer(layer.length * len(layer.phases[0]))
        self._notice = f"shared + {share.shared_bytes(layer) - NOTICE_BYTES}"

    def _cell(self, group: Index, piece: Index) -> _Cell:
        code = self._code
        layer = self._layer
        share = self._share
        top = code.define("idx", code.text(combine([group], [share.rows])))
        rows = code.define("int", f"op::minimum<idx>({code.integer(layer.batch)} - {top}, {share.rows})")
        row = code.define("idx", f"{top} + threadIdx.x / R::UNITS")
        unit = code.define("idx", f"{code.text(combine([piece], [share.units(layer)]))} + threadIdx.x % R::UNITS")
        exists = code.define("bool", f"threadIdx.x < R::UNITS * {rows} && {unit} < {layer.units}")
        return _Cell(Index.of(top), rows, Index.of(row), Index.of(unit), exists)

    def _time(self, direction: int, step: str) -> Index:
        if self._layer.backwards[direction]:
            step = f"{self._code.integer(self._layer.length)} - 1 - ({step})"
        return Index.of(self._code.define("idx", step))

    def _fetch_weights(self, direction: Index, piece: Index) -> None:
        code = self._code
        layer = self._layer
        weights = f"{code.pointer(layer.weights)[0]} + {code.text(combine([direction], layer.weights.strides[:1]))}"
        first = code.text(combine([piece], [self._share.units(layer)]))
        pitch = code.integer(layer.weights.strides[1])
        code.line(f"block_state.fetch({weights}, {first}, {layer.units}, {pitch}, {layer.chunks});")

    def _fetch_states(self, half: Index, direction: Index, cell: _Cell) -> None:
        code = self._code
        operands = self._layer.operands
        first = code.text(combine([half, direction, cell.top], operands.strides[:3]))
        states = f"{code.pointer(operands)[0]} + {first}"
        code.line(f"block_state.fetch_states({states}, {cell.rows}, {self._layer.chunks});")

    def _given(self, phase: Phase) -> list[Expr]:
        """What the phase reads, apart from the sums of its product."""
        return [leaf for leaf in dict.fromkeys(_leaves(phase.results)) if self._gate_of(leaf) not in phase.gates]

    def _compute(self, phase: Phase, cell: _Cell, time: Index) -> dict[Expr, str]:
        """The phase's results, once the block has multiplied."""
        code = self._code
        code.line(f"float sums[{self._layer.gates}]; block_state.add_parts(sums);")
        for leaf in _leaves(phase.results):
            if (gate := self._gate_of(leaf)) in phase.gates:
                code.assume(leaf, cell.at(time), cell.exists, f"sums[{gate}]")
        return {expr: code.value(expr, cell.at(time), cell.exists) for expr in phase.results}

    def _gate_of(self, leaf: Expr) -> int | None:
        layer = self._layer
        if isinstance(leaf, Load) and leaf.buffer is layer.sums:
            return fixed(leaf.offset) // layer.units % layer.gates
        return None


class _CrewWriter(_Writer):
    def write(self, counters: Load, target: Target) -> Dim:
        """Returns the number of blocks. One that has only one task in each step keeps its weights."""
        code = self._code
        shape = (*self._chains, self._share.slices(self._layer))
        tasks = dims.volume(shape)
        count = code.integer(tasks)
        code.line(f"Crew crew = {{{code.pointer(counters, written=True)[0]}}};")
        code.line(f"crew.gather(reinterpret_cast<u32*>({self._notice}));")
        with (
            code.block(f"for (idx tick = 0; tick < {self._ticks} && crew.rank < crew.size; ++tick) {{"),
            code.block(f"for (idx task = crew.rank; task < {count}; task += crew.size) {{"),
        ):
            direction, group, piece = code.split("task", shape)
            with code.block(f"if (tick == 0 || crew.rank + crew.size < {count}) {{"):
                self._fetch_weights(direction, piece)
            cell = self._cell(group, piece)
            for number, phases in enumerate(self._layer.phases):
                for turn, phase in enumerate(phases):  # all the threads of a block take the same branch
                    with code.block(f"if ({code.text(direction)} == {number} && tick % {len(phases)} == {turn}) {{"):
                        self._write_phase(phase, cell, number, count)
            code.line("crew.finish<R::THREADS>();")
        code.line("crew.leave();")
        return min(target.multiprocessors, tasks) if isinstance(tasks, int) else target.multiprocessors

    def _write_phase(self, phase: Phase, cell: _Cell, number: int, tasks: str) -> None:
        code = self._code
        time = self._time(number, f"tick / {len(self._layer.phases[number])}")
        for leaf in self._given(phase):  # no other thread writes these, so they need not wait for the crew
            code.value(leaf, cell.at(time), cell.exists)
        code.line(f"if (task == crew.rank) crew.await(u64(tick) * {tasks});")
        read, written = (Index.of(code.define("idx", half)) for half in ("tick & 1", "~tick & 1"))
        direction = Index(constant=number)
        self._fetch_states(read, direction, cell)
        code.line(f"block_state.multiply(tick, {cell.rows});")
        with code.block(f"if ({cell.exists}) {{"):
            values = self._compute(phase, cell, time)
            code.store(self._layer.operands, [written, direction, cell.row, cell.unit], values[phase.operand])
            for expr, view in phase.writes:
                code.store(view, cell.at(time), values[expr])


class _ClusterWriter(_Writer):
    """A thread keeps its cell, so no step waits for global memory: the states stay in registers, and the inputs are
    loaded a step ahead."""

    def write(self) -> Dim:
        """Returns the number of clusters."""
        code = self._code
        layer = self._layer
        direction, group = code.split(BLOCK, self._chains)
        piece = Index.of(code.define("idx", "blockIdx.y"))
        cell = self._cell(group, piece)
        self._fetch_weights(direction, piece)
        self._fetch_states(Index(), direction, cell)
        fields = f"block_state, {cell.rows}, {layer.chunks}, shared_address({self._notice})"
        code.line(f"const Cluster<R, {self._share.slices(layer)}> cluster = {{{fields}}}; cluster.start();")
        for number in range(len(layer.phases)):
            with code.block(f"if ({code.text(direction)} == {number}) {{"):
                self._write_steps(number, cell)
        code.line(f"cluster.leave({self._ticks});")
        return dims.volume(self._chains)

    def _write_steps(self, direction: int, cell: _Cell) -> None:
        code = self._code
        layer = self._layer
        phases = layer.phases[direction]
        length = code.integer(layer.length)
        anytime = cell.at(Index())
        states = [view for phase in phases for _, view in phase.updates if view.buffer is not layer.sums]
        kept = {_start(view): "0" for phase in phases for _, view in phase.updates}
        kept |= {_start(view): code.value(view, anytime, cell.exists) for view in states}
        kept = {start: code.variable("float", value, per_lane=False) for start, value in kept.items()}
        ahead: dict[Load, str] = {}
        for leaf in dict.fromkeys(leaf for phase in phases for leaf in self._given(phase)):
            if isinstance(leaf, Load) and any(leaf.buffer is buffer for buffer, _ in kept):
                code.assume(leaf, anytime, cell.exists, kept[_start(leaf)])
            elif not leaf.axes & _TIME:
                code.value(leaf, anytime, cell.exists)
            elif isinstance(leaf, Load):
                ahead[leaf] = code.variable(storage_type(leaf.buffer.dtype), "{}", per_lane=False)
        self._load_ahead(ahead, cell, direction, "0")
        code.line("#pragma unroll 1")
        with code.block(f"for (idx step = 0; step < {length}; ++step) {{"):
            time = self._time(direction, "step")
            for leaf, loaded in ahead.items():
                code.assume(leaf, cell.at(time), cell.exists, code.define(register_type(leaf.dtype), loaded))
            self._load_ahead(ahead, cell, direction, "step + 1")
            for turn, phase in enumerate(phases):
                self._write_phase(phase, cell, time, code.define("idx", f"{len(phases)} * step + {turn}"), kept)
        for view in states:
            code.store(view, anytime, kept[_start(view)], cell.exists)

    def _load_ahead(self, variables: Mapping[Load, str], cell: _Cell, direction: int, step: str) -> None:
        """As they are stored, because a conversion would wait for them."""
        code = self._code
        with code.block(f"if ({cell.exists} && {step} < {code.integer(self._layer.length)}) {{"):
            point = cell.at(self._time(direction, step))
            for view, name in variables.items():
                code.line(f"{name} = {code.pointer(view)[0]}[{code.text(combine(point, view.strides))}];")

    def _write_phase(self, phase: Phase, cell: _Cell, time: Index, tick: str, kept: Mapping[_Start, str]) -> None:
        code = self._code
        code.line(f"cluster.await({tick}); block_state.multiply({tick}, {cell.rows});")
        with code.block(f"if (R::warp_has_cells({cell.rows})) {{"):
            values = self._compute(phase, cell, time)
            code.line(f"cluster.pass_on({cell.exists} ? {values[phase.operand]} : 0, {tick} + 1);")
            for expr, view in phase.outputs:
                code.store(view, cell.at(time), values[expr], cell.exists)
            for expr, view in phase.updates:
                code.line(f"{kept[_start(view)]} = {values[expr]};")


def _start(view: Load) -> _Start:
    """It tells a state from the others, whichever copy of its view an expression holds."""
    return view.buffer, view.offset


def _leaves(exprs: Sequence[Expr]) -> Iterator[Expr]:
    for expr in exprs:
        if isinstance(expr, Apply):
            yield from _leaves(expr.operands)
        else:
            yield expr
