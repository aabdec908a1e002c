"""A program on the device: its CUDA graphs, one for each combination of ranges, and its runs at concrete sizes."""

from __future__ import annotations

import functools
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnx_opt.rewriter import Tensor
from onnx_opt.rewriter.ir.dims import Dim, Sym
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.driver.device import Action, Memory
from onnx_opt.runtime.cuda.driver.linking import Linker, Loader, SizeTable
from onnx_opt.runtime.cuda.ir.evaluation import evaluator
from onnx_opt.runtime.cuda.ir.launches import FaultFlag, Kernel, Launch, LibraryLaunch, MatmulCall, byte_offset
from onnx_opt.runtime.cuda.ir.program import Program, Scale, SizeArray, Step, Turn
from onnx_opt.runtime.cuda.ir.sizes import fixed

MOST_INSTANCES = 512
_GROWTH = 1.5
_PADDING_STEP = 1.125
"""Past a scale's last limit, a library's rows go up in steps of this factor."""
_MOST_RESERVED_TRANSFER = 64 << 20

Ranges = tuple[int, ...]
"""One range of each scale. A number past the last range counts steps of padding."""


@dataclass(frozen=True, eq=False)
class Invocation:
    """An executable at concrete sizes. Write `inputs`, call `launch`, read `results`."""

    executable: Executable
    numbers: list[int]
    ranges: Ranges
    sizes: Sequence[float]
    """What the table on the device must hold."""
    replay: Action
    inputs: dict[Tensor, Value]
    results: dict[Tensor, Value]
    host_results: dict[Tensor, Value]

    def launch(self) -> None:
        self.executable.table.fill(self.sizes)
        self.replay()


class Executable:
    """`reserve` supplies memory of a size. `arrays` holds the program's state, if it has any."""

    def __init__(
        self,
        loader: Loader,
        program: Program,
        reserve: Callable[[int], Memory],
        arrays: Mapping[Tensor, Value] | None = None,
    ) -> None:
        loader.load(program.every_launch())
        self.program = program
        self.table = SizeTable(loader.device, program.table)
        kernels = (launch for launch in program.every_launch() if isinstance(launch, Kernel))
        self.checks_indices = any(isinstance(each, FaultFlag) for kernel in kernels for each in kernel.arguments)
        self._loader = loader
        self._device = loader.device
        self._reserve = reserve
        self._state = {buffer: (arrays or {})[tensor] for buffer, tensor in program.state.items()}
        self._views = [*program.inputs.values(), *program.results.values()]
        self._host_sizes = {t: x for t, x in program.host_results.items() if isinstance(x, SizeArray)}
        self._padded = [_padded_in_last_range(program, number) for number in range(len(program.scales))]
        self._capacity = dict.fromkeys(program.capacity, 0)
        self._linker: Linker | None = None
        self._actions: dict[tuple[Launch, int | None], Action] = {}
        self._padding = functools.lru_cache(MOST_INSTANCES)(functools.partial(_padding, program))
        self._instances: OrderedDict[Ranges, Action] = OrderedDict()
        groups: list[Sequence[Dim]] = [program.table, list(self._capacity)]
        groups += [scale.measures for scale in program.scales]
        groups += [part for view in self._views for part in (view.shape, view.strides)]
        groups += [_symbols(sizes) for sizes in self._host_sizes.values()]
        self._evaluate = evaluator(program.signature, groups)

    def invocation(self, numbers: list[int]) -> Invocation | None:
        """None if the request fails a guard."""
        try:
            groups = self._evaluate(numbers)
        except (ArithmeticError, ValueError):  # such a request is no valid one, and lowering will say why
            return None
        if groups is None:
            return None
        program = self.program
        values = iter(groups)
        sizes = next(values)
        needed = dict(zip(self._capacity, next(values), strict=True))
        ranges = tuple(self._range(number, next(values)) for number in range(len(program.scales)))
        self._add_padding(needed, ranges)
        linker = self._make_room(needed, _GROWTH)
        replay = self._instance(ranges)
        arrays = [
            self._device.view(
                linker.memory,
                linker.offsets[view.buffer] + byte_offset(view),
                view.buffer.dtype,
                next(values),
                next(values),
            )
            for view in self._views
        ]
        inputs = dict(zip(program.inputs, arrays, strict=False))
        results = dict(zip(program.results, arrays[len(inputs) :], strict=True))
        computed = {tensor: _filled(each, next(values)) for tensor, each in self._host_sizes.items()}
        return Invocation(self, numbers, ranges, sizes, replay, inputs, results, {**program.host_results, **computed})

    def reserve_capacity(self) -> None:
        """Take the memory for every request that the program was tuned for."""
        needed = dict(self.program.capacity)
        for ranges in self.program.likely_ranges:
            self._add_padding(needed, ranges)
        self._make_room(needed, 1)
        exchanged = sum(view.buffer.bytes_of(self._elements(view.buffer.size)) for view in self._views)
        self._device.reserve_transfers(min(exchanged, _MOST_RESERVED_TRANSFER))

    def capture_likely_graphs(self) -> None:
        self._make_room({}, 1)
        for ranges in self.program.likely_ranges:
            self._instance(ranges)

    def forget_memory(self) -> None:
        """Drop all that holds an address in the arena."""
        self._linker = None
        self._actions.clear()
        self._instances.clear()

    def launches(self, ranges: Ranges) -> Iterator[tuple[Step, Launch, Action]]:
        """In the order in which they are queued."""
        for step in self.program.steps:
            for launch in _chosen(step, ranges):
                yield step, launch, self._action(step, launch, ranges)

    def _range(self, number: int, values: Sequence[int]) -> int:
        scale = self.program.scales[number]
        found = scale.range_of(values)
        if found == len(scale.limits) - 1:
            while any(values[at] > _limit(scale, scale.measures[at], found) for at in self._padded[number]):
                found += 1
        return found

    def _add_padding(self, needed: dict[Sym, int], ranges: Ranges) -> None:
        for size, count in self._padding(ranges).items():
            needed[size] = max(needed[size], count)

    def _make_room(self, needed: Mapping[Sym, int], growth: float) -> Linker:
        capacity = self._capacity
        if any(count > capacity[size] for size, count in needed.items()):
            capacity = {size: max(capacity[size], int(growth * count)) for size, count in needed.items()}
        elif self._linker:
            return self._linker
        try:
            return self._link(capacity)
        except MemoryError:
            if not needed or capacity == needed:
                raise
        return self._link(needed)

    def _link(self, capacity: Mapping[Sym, int]) -> Linker:
        self.forget_memory()
        offsets, size = self.program.layout.offsets(lambda size: capacity[size] if isinstance(size, Sym) else size)
        memory = self._reserve(size)
        offsets |= {buffer: _address(array) - memory.ptr for buffer, array in self._state.items()}
        self._linker = Linker(self._loader, memory, offsets, self.table)
        self._capacity = dict(capacity)
        return self._linker

    def _elements(self, size: Dim) -> int:
        return self._capacity[size] if isinstance(size, Sym) else size

    def _instance(self, ranges: Ranges) -> Action:
        if ranges not in self._instances:
            steps = self.program.steps
            counts = [len(_chosen(step, ranges)) for step in steps]
            ends = list(itertools.accumulate(counts))
            turns = []
            for step, count in zip(steps, counts, strict=True):
                turns.append(Turn(step.turn.stream, tuple(ends[earlier] - 1 for earlier in step.turn.waits)))
                turns += [Turn(step.turn.stream)] * (count - 1)
            self._instances[ranges] = self._device.capture([action for _, _, action in self.launches(ranges)], turns)
            if len(self._instances) > MOST_INSTANCES:
                self._instances.popitem(last=False)
        return self._instances[ranges]

    def _action(self, step: Step, launch: Launch, ranges: Ranges) -> Action:
        assert self._linker
        bound = _bound(self.program, step, launch, ranges)
        if (launch, bound) not in self._actions:
            if isinstance(launch, Kernel):
                action = self._linker.kernel(launch, bound)
            else:
                call = launch if bound is None else self._with_rows(launch, bound, fixed(step.workspace.size))
                action = self._linker.library(call, step.workspace)
            self._actions[launch, bound] = action
        return self._actions[launch, bound]

    def _with_rows(self, launch: LibraryLaunch, rows: int, workspace: int) -> LibraryLaunch:
        """Past the sizes that were tuned, the library's algorithms may be others, and want more room."""
        padded = launch.with_rows(rows)
        if self._device.variants(padded.call, 1, padded.variant) and self._device.workspace(padded) <= workspace:
            return padded
        assert isinstance(padded.call, MatmulCall)
        return LibraryLaunch(replace(padded.call, workspace_limit=workspace), 0)


def _chosen(step: Step, ranges: Ranges) -> tuple[Launch, ...]:
    return step.launches[0 if step.scale is None else min(ranges[step.scale], len(step.launches) - 1)]


def _bound(program: Program, step: Step, launch: Launch, ranges: Ranges) -> int | None:
    """A library's rows, or the most blocks that a kernel can have, in these ranges."""
    measure = launch.blocks if isinstance(launch, Kernel) else launch.padded_rows
    if step.scale is None or not isinstance(measure, Sym) or measure not in program.scales[step.scale].measures:
        return None
    scale = program.scales[step.scale]
    is_endless = isinstance(launch, Kernel) and ranges[step.scale] >= len(scale.limits) - 1
    return None if is_endless else _limit(scale, measure, ranges[step.scale])


def _padding(program: Program, ranges: Ranges) -> dict[Sym, int]:
    """The elements that buffers must have room for, by their sizes, where libraries compute padded rows."""
    found: dict[Sym, int] = {}
    for step in program.steps:
        for launch in _chosen(step, ranges):
            if isinstance(launch, LibraryLaunch) and (rows := _bound(program, step, launch, ranges)):
                assert isinstance(launch.call, MatmulCall)
                for view in launch.call.views_by_row:
                    assert isinstance(view.buffer.size, Sym)
                    found[view.buffer.size] = max(found.get(view.buffer.size, 0), rows * fixed(view.strides[1]))
    return found


def _limit(scale: Scale, measure: Sym, number: int) -> int:
    last = len(scale.limits) - 1
    return math.ceil(scale.limit(measure, min(number, last)) * _PADDING_STEP ** max(number - last, 0))


def _padded_in_last_range(program: Program, number: int) -> list[int]:
    """The positions of the measures that are a library's rows there."""
    launches = (launch for step in program.steps if step.scale == number for launch in step.launches[-1])
    rows = {launch.padded_rows for launch in launches if isinstance(launch, LibraryLaunch)}
    return [position for position, measure in enumerate(program.scales[number].measures) if measure in rows]


def _address(array: Value) -> int:
    return int(array.__cuda_array_interface__["data"][0])


def _symbols(sizes: SizeArray) -> list[Sym]:
    return [each for each in sizes.elements.flat if isinstance(each, Sym)]


def _filled(sizes: SizeArray, values: Sequence[float]) -> Value:
    take = functools.partial(next, iter(values))
    numbers = [take() if isinstance(each, Sym) else each for each in sizes.elements.flat]
    return np.array(numbers, sizes.dtype).reshape(sizes.shape)
