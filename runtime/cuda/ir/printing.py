"""A program as text."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping

from onnx_opt.rewriter.ir.dims import Dim, Sym
from onnx_opt.runtime.cuda.ir.evaluation import SizeWriter
from onnx_opt.runtime.cuda.ir.expressions import Buffer, Load
from onnx_opt.runtime.cuda.ir.launches import Kernel, Launch
from onnx_opt.runtime.cuda.ir.program import Program, Step

_LISTED_NODES = 4


def printed(program: Program) -> str:
    return "\n".join(_Printer(program).lines())


class _Printer:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._sizes = SizeWriter({variable.atom: variable.atom.text for variable in program.signature.variables})
        self._buffers: dict[Buffer, str] = {}

    def lines(self) -> Iterator[str]:
        program = self._program
        guards = [text for guard in program.signature.guards for text in self._sizes.conditions(guard)]
        inputs = [f"{tensor.name!r} = {self._view(view)}" for tensor, view in program.inputs.items()]
        steps = [line for number, step in enumerate(program.steps) for line in self._step(number, step)]
        results = [
            f"{tensor.name!r} = {self._view(view, program.padded.get(tensor))}"
            for tensor, view in program.results.items()
        ]
        results += [f"{tensor.name!r} on the host" for tensor in program.host_results]
        scales = [line for number in range(len(program.scales)) for line in self._scale(number)]
        buffers = [self._buffer(buffer) for buffer in self._buffers if buffer.is_in_arena]
        state = [f"{self._names([buffer])} = {tensor.name!r}" for buffer, tensor in program.state.items()]
        variables = ", ".join(variable.atom.text for variable in program.signature.variables)
        count = program.stop - program.start
        yield f"program for {count} nodes from node {program.start} ({variables or 'fixed sizes'})"
        yield from _section("sizes", self._sizes.definitions)
        yield from _section("guards", guards)
        yield from _section("inputs", inputs)
        yield from _section("state", state)
        yield from _section("buffers", buffers)
        yield from _section("scales", scales)
        yield from _section("steps", steps)
        yield from _section("results", results)
        yield from _section("slow", [f"{node}: {reason}" for node, reason in program.notes])
        yield from _section("cut", [program.cut] if program.cut else [])

    def _step(self, number: int, step: Step) -> Iterator[str]:
        nodes = ", ".join(map(repr, step.nodes[:_LISTED_NODES]))
        if len(step.nodes) > _LISTED_NODES:
            nodes += f" and {len(step.nodes) - _LISTED_NODES} more"
        heading = f"{number}: {nodes}"
        if step.turn.stream:
            heading += f", on stream {step.turn.stream}"
        if step.turn.waits:
            heading += f", after {', '.join(map(str, step.turn.waits))}"
        yield heading
        texts = [[self._launch(launch) for launch in launches] for launches in step.launches]
        runs = [(lines, len(list(run))) for lines, run in itertools.groupby(texts)]
        first = 0
        for lines, count in runs:
            if len(runs) > 1:
                yield f"  in ranges {first} to {first + count - 1} of scale {step.scale}:"
            yield from (("    " if len(runs) > 1 else "  ") + line for line in lines)
            first += count

    def _launch(self, launch: Launch) -> str:
        reads = self._names(launch.reads)
        call = f"{self._names(launch.writes)} = {launch.name}({reads})"
        if not isinstance(launch, Kernel):
            padding = ", rows padded to the range's limit" if launch.padded_rows else ""
            return f"{call}, algorithm {launch.variant}{padding}"
        cluster = f" x {launch.split_k}" if launch.split_k > 1 else ""
        shared = f", {launch.shared_bytes} shared bytes" if launch.shared_bytes else ""
        return f"{call}, {self._factor(launch.blocks)}{cluster} blocks of {launch.threads}{shared}"

    def _scale(self, number: int) -> Iterator[str]:
        scale = self._program.scales[number]
        yield f"{number}: {len(scale.limits)} ranges"
        for at, measure in enumerate(scale.measures):
            yield f"  {self._sizes.text(measure)} up to {' '.join(str(limits[at]) for limits in scale.limits)}"

    def _buffer(self, buffer: Buffer) -> str:
        start, end = self._program.layout.spans[buffer]
        return f"{self._buffers[buffer]}: {buffer.dtype.name}[{self._sizes.text(buffer.size)}], marks {start} to {end}"

    def _view(self, view: Load, cells: Mapping[int, int] | None = None) -> str:
        sizes = [*map(self._sizes.text, view.shape)]
        for axis, cell in (cells or {}).items():
            sizes[axis] = f"counts[{cell}] of {sizes[axis]}"
        return f"{self._names([view.buffer])} as [{', '.join(sizes)}]"

    def _names(self, buffers: Iterable[Buffer]) -> str:
        listed = list(buffers)
        for buffer in listed:
            self._buffers.setdefault(buffer, f"{'w' if buffer.contents else 'b'}{len(self._buffers)}")
        return ", ".join(self._buffers[buffer] for buffer in listed)

    def _factor(self, size: Dim) -> str:
        text = self._sizes.text(size)
        return f"({text})" if isinstance(size, Sym) and len(size.terms) > 1 else text


def _section(title: str, lines: list[str]) -> Iterator[str]:
    if lines:
        yield f"  {title}"
        yield from (f"    {line}" for line in lines)
