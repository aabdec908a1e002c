"""The programs of one Session, and the arena that they take turns in."""

from __future__ import annotations

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from onnx_opt.rewriter import Tensor
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.driver.collector import collect_now, collector_paused
from onnx_opt.runtime.cuda.driver.device import Device, Memory
from onnx_opt.runtime.cuda.driver.linking import Loader
from onnx_opt.runtime.cuda.execution.executable import Executable, Invocation
from onnx_opt.runtime.cuda.ir.program import Program
from onnx_opt.runtime.cuda.lowering.stages import Mode, Source, Stage, lower
from onnx_opt.runtime.cuda.planning.coverage import Ranges
from onnx_opt.runtime.cuda.planning.planner import plan
from onnx_opt.runtime.cuda.schedule.tuning import Tuner

MOST_INVOCATIONS = 1024
MOST_VARIANTS = 256
"""Of one stage."""
_TUNED_VARIANTS = 4
"""A stage with more than a few has one for each value of something, and would be tuned without end."""
_ARENA_GROWTH = 1.25
_WORTH_BRANCHING = 0.98

Values = Mapping[Tensor, Value]


@dataclass
class _Variants:
    """The programs that begin at one node."""

    executables: list[Executable] = field(default_factory=list)
    """The first whose guards a request passes serves it."""
    reads: dict[tuple[Tensor, ...], None] = field(default_factory=dict)
    compiled: int = 0


class PlanCache:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.ranges: Ranges = {}
        self.check_indices = False
        """Whether a program that has run since this was cleared can meet an index out of range."""
        self.observe: Callable[[Invocation], None] | None = None
        self._loader = Loader(device)
        self._tuner = Tuner(self._loader)
        self._variants: dict[tuple[Source, int], _Variants] = defaultdict(_Variants)
        self._invocations: OrderedDict[Hashable, Invocation] = OrderedDict()
        self._on_state: dict[Source, list[Program]] = defaultdict(list)
        self._borrowers: weakref.WeakSet[Executable] = weakref.WeakSet()
        """Executables that others keep, and that use the arena."""
        self._arena: Memory | None = None
        self._has_new_programs = False

    @property
    def executables(self) -> list[Executable]:
        return [executable for variants in self._variants.values() for executable in variants.executables]

    def invocation(self, source: Source, start: int, values: Values) -> Invocation:
        """The stage that begins at this node, ready to run on such values."""
        variants = self._variants[source, start]
        describe = source.analysis.describe
        for reads in variants.reads:
            key = id(variants), reads, *(describe(tensor, values[tensor]) for tensor in reads)
            if found := self._invocations.get(key):
                self._invocations.move_to_end(key)
                return found
        matches = (_invocation(source, executable, values) for executable in variants.executables)
        found = next(filter(None, matches), None) or self._compile(source, start, values)
        reads = found.executable.program.signature.reads
        variants.reads[reads] = None
        self._invocations[id(variants), reads, *(describe(tensor, values[tensor]) for tensor in reads)] = found
        if len(self._invocations) > MOST_INVOCATIONS:
            self._invocations.popitem(last=False)
        return found

    def specialize(self, source: Source, values: Values) -> bool:
        """Give these very sizes a program of their own, unless the graph's first stage has no others."""
        variants = self._variants[source, 0]
        if not any(each.program.signature.variables and each.program.steps for each in variants.executables):
            return False
        with collector_paused():
            program = self._fastest(source, lower(source, 0, values, Mode.EXACT), values, tunes=True)
        variants.executables.insert(0, Executable(self._loader, program, self._reserve))
        self._invocations.clear()
        return True

    def bound(self, source: Source, stage: Stage, values: Values) -> Invocation:
        """The stage with memory of its own."""
        program = self._fastest(source, stage, values, tunes=True)
        found = _invocation(source, Executable(self._loader, program, self.device.allocate, values), values)
        assert found
        return found

    def on_state(self, source: Source, values: Values, executables: list[Executable]) -> Invocation | None:
        """The whole graph on the caller's arrays, or None if it is not one program.

        `executables` are those that are linked to these arrays, and the caller keeps them as long as the arrays.
        """
        if found := next(filter(None, (_invocation(source, each, values) for each in executables)), None):
            return found
        programs = self._on_state[source]
        for program in (*programs, None):
            if program is None:
                with collector_paused():
                    stage = lower(source, 0, values, Mode.RANGED)
                    if stage.end.stop < len(source.analysis.calls):
                        return None
                    program = self._fastest(source, stage, values, tunes=len(programs) < _TUNED_VARIANTS)
                programs.append(program)
            executable = Executable(self._loader, program, self._reserve, values)
            self._borrowers.add(executable)
            if found := _invocation(source, executable, values):
                executables.append(executable)
                return found
        raise AssertionError("a program refuses the request that it was compiled for")

    def capture_likely_graphs(self) -> None:
        tuned = [executable for executable in self.executables if executable.program.likely_ranges]
        for executable in tuned:  # first, since graphs are lost when the arena moves
            executable.reserve_capacity()
        for executable in tuned:
            executable.capture_likely_graphs()

    def forget_programs(self, source: Source) -> None:
        for key in [key for key in self._variants if key[0] is source]:
            del self._variants[key]
        self._invocations.clear()

    def forget_memory(self) -> None:
        self._invocations.clear()
        self._arena = None
        for executable in (*self.executables, *self._borrowers):
            executable.forget_memory()

    def finish(self) -> None:
        """Let the next work use any stream, and raise if a program has met an index out of range."""
        check = self.check_indices
        self.check_indices = False
        if self.device.finish(check_indices=check):
            raise InputError(
                "an index is out of range, such as a token id past the vocabulary; check the feed's values"
            )

    def settle(self) -> None:
        """After a run that compiled, get ready for other sizes, so that later requests do not wait."""
        if self._has_new_programs:
            self._has_new_programs = False
            try:
                self.capture_likely_graphs()
            except MemoryError:  # requests then take only what they need
                self.forget_memory()
            collect_now()

    def _compile(self, source: Source, start: int, values: Values) -> Invocation:
        variants = self._variants[source, start]
        with collector_paused():  # collections would age short-lived objects, and bring on a long one
            stage = lower(source, start, values, Mode.RANGED)
            tunes = variants.compiled < (1 if stage.mode is Mode.PINNED else _TUNED_VARIANTS)
            executable = Executable(self._loader, self._fastest(source, stage, values, tunes=tunes), self._reserve)
        found = _invocation(source, executable, values)  # first, since one that runs out of memory is not kept
        assert found, "a program refuses the request that it was compiled for"
        variants.compiled += 1
        variants.executables.append(executable)
        if len(variants.executables) > MOST_VARIANTS:
            del variants.executables[_TUNED_VARIANTS + 1]
        self._has_new_programs |= bool(executable.program.likely_ranges)
        return found

    def _fastest(self, source: Source, stage: Stage, values: Values, *, tunes: bool) -> Program:
        serial, *others = plan(self.device, self._tuner, stage, self.ranges, tunes=tunes)
        if not others:
            return serial

        def microseconds(program: Program) -> float:
            trial = _invocation(source, Executable(self._loader, program, self.device.allocate), values)
            assert trial
            trial.executable.table.fill(trial.sizes)
            with self.device.ignoring_faults():
                return self.device.microseconds(trial.replay)

        return others[0] if microseconds(others[0]) < _WORTH_BRANCHING * microseconds(serial) else serial

    def _reserve(self, size: int) -> Memory:
        if self._arena is None or self._arena.size < size:
            generous = max(size, int(self._arena.size * _ARENA_GROWTH) if self._arena else 0)
            self.forget_memory()
            try:
                self._arena = self.device.allocate(generous)
            except MemoryError:
                self._arena = self.device.allocate(size)
        return self._arena


def _invocation(source: Source, executable: Executable, values: Values) -> Invocation | None:
    analysis = source.analysis
    signature = executable.program.signature
    if tuple(analysis.form(tensor, values[tensor]) for tensor in signature.reads) != signature.forms:
        return None
    return executable.invocation([n for tensor in signature.reads for n in analysis.numbers(tensor, values[tensor])])
