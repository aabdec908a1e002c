"""From a lowered stage to its program."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Sym
from onnx_opt.runtime.cuda.driver.device import Device
from onnx_opt.runtime.cuda.driver.linking import sizes_read
from onnx_opt.runtime.cuda.ir.expressions import Buffer
from onnx_opt.runtime.cuda.ir.guards import ShapeEnv
from onnx_opt.runtime.cuda.ir.launches import LARGEST_32_BIT_INDEX, Kernel, Launch, LibraryLaunch
from onnx_opt.runtime.cuda.ir.program import Layout, Program, Scale, Step
from onnx_opt.runtime.cuda.ir.sizes import Point, known_step, typical
from onnx_opt.runtime.cuda.lowering.stages import Mode, Stage
from onnx_opt.runtime.cuda.planning import coverage, streams
from onnx_opt.runtime.cuda.planning.memory import Lifetimes
from onnx_opt.runtime.cuda.schedule import neighbours
from onnx_opt.runtime.cuda.schedule.ranges import Scheduled, schedule
from onnx_opt.runtime.cuda.schedule.tuning import Tuner

_FAR_LESS = 8
_SMALL_ARENA = 64 << 20
_MOST_BRANCHED_STEPS = 1000


def plan(device: Device, tuner: Tuner, stage: Stage, ranges: coverage.Ranges, *, tunes: bool) -> list[Program]:
    """The program and, where kernels may not fill the GPU, a second whose branches run side by side."""
    hint = stage.env.hint
    covers = tunes and stage.mode is Mode.RANGED and bool(hint.variables)
    points = coverage.tuning_points(stage, device.target, ranges) if covers else [hint]
    nodes = {task.choice: task.nodes for task in stage.tasks}
    results = {view.buffer for view in stage.results.values()}
    fusible = neighbours.find([*nodes], stage.statistics, results) if tunes and not stage.state else []
    scheduled, scales = schedule(tuner, [*nodes], fusible, points, explore=tunes)
    steps = []
    for choice, each in zip(scheduled, _there_and_back(scheduled.values()), strict=True):
        names = dict.fromkeys(name for member in (choice, *each.taken) for name in nodes[member])
        steps.append(_step(device, tuple(names), each, scales, hint))
    launches = [launch for step in steps for launch in step.every_launch()]
    _guard_indices(stage.env, launches)
    signature = stage.request.signature()
    read = {buffer for launch in launches for buffer in launch.reads}
    is_bound = stage.mode is Mode.BOUND
    inputs = {tensor: view for tensor, view in stage.inputs.items() if is_bound or view.buffer in read}
    first = [view.buffer for view in inputs.values()]
    last = [*(view.buffer for view in stage.results.values()), *(first if is_bound else ())]

    def layout_of(timed: Iterable[tuple[int, Step]]) -> Layout:
        return Lifetimes.of(((time, [*step.reads, *step.writes]) for time, step in timed), first, last).layout(
            points[-1]
        )

    layout = layout_of(enumerate(steps))
    serial = Program(
        start=stage.start,
        stop=stage.end.stop,
        cut=stage.end.reason,
        next_runs_alone=stage.end.runs_alone,
        notes=stage.notes,
        signature=signature,
        inputs=inputs,
        state=stage.state,
        results=stage.results,
        padded=stage.padded,
        host_results=stage.host_results,
        table=sizes_read(launches),
        scales=tuple(scales),
        steps=tuple(steps),
        layout=layout,
        capacity=coverage.capacity(layout, points),
        likely_ranges=coverage.likely_ranges(stage, signature, scales, points) if covers else (),
    )
    levels = streams.levels(steps)
    is_small = layout.offsets(hint)[1] <= _SMALL_ARENA and len(steps) <= _MOST_BRANCHED_STEPS
    # Streams order a step after those that write what it reads, but not after those that read what it overwrites.
    if not tunes or stage.state or not is_small or len(set(levels)) == len(steps):
        return [serial]
    timed = sorted(zip(levels, steps, strict=True), key=lambda pair: pair[0])
    ordered = [step for _, step in timed]
    layout = layout_of(timed)
    turns = streams.turns(ordered, layout)
    branched = tuple(replace(step, turn=turn) for step, turn in zip(ordered, turns, strict=True))
    return [serial, replace(serial, steps=branched, layout=layout)]


def _there_and_back(steps: Iterable[Scheduled]) -> Iterator[Scheduled]:
    """Each kernel starts at the end of its tensors where the one before stopped, since that is still in the cache.

    One that touches far less than the one before leaves the cache as it was.
    """
    is_backwards = False
    earlier = 0
    for step in steps:
        kernels = {each for launches in step.launches for each in launches if isinstance(each, Kernel)}
        touched = max((sum(typical(count) for count, _ in kernel.traffic) for kernel in kernels), default=0)
        if not kernels or touched * _FAR_LESS > earlier:
            is_backwards = not is_backwards and any(kernel.direction is not None for kernel in kernels)
        earlier = touched
        if is_backwards:
            turned: dict[Launch, Launch] = {kernel: kernel.backwards() for kernel in kernels}
            step = replace(step, launches=[[turned.get(each, each) for each in launches] for launches in step.launches])
        yield step


def _step(device: Device, nodes: tuple[str, ...], scheduled: Scheduled, scales: Sequence[Scale], hint: Point) -> Step:
    workspace = 0
    for number, launches in enumerate(scheduled.launches):
        for launch in launches:
            if isinstance(launch, LibraryLaunch):
                if launch.padded_rows and scheduled.scale is not None:
                    launch = launch.with_rows(scales[scheduled.scale].limit(launch.padded_rows, number))
                workspace = max(workspace, device.workspace(launch))
    fitted = {
        each: each.fitted_to(hint) for launches in scheduled.launches for each in launches if isinstance(each, Kernel)
    }
    by_range = tuple(
        tuple(fitted[each] if isinstance(each, Kernel) else each for each in launches)
        for launches in scheduled.launches
    )
    return Step(nodes, by_range, scheduled.scale, Buffer.of_bytes(workspace))


def _guard_indices(env: ShapeEnv, launches: Sequence[Launch]) -> None:
    """A request too large for 32-bit indices gets a program of its own."""
    extents = dict.fromkeys(each for launch in launches if isinstance(launch, Kernel) for each in launch.extents or ())
    products = [extent for extent in extents if _is_product(extent)]
    for extent in extents:
        if not _is_product(extent) or not any(_is_below(extent, other) for other in products):
            env.at_most(extent, LARGEST_32_BIT_INDEX)
            env.at_most(-LARGEST_32_BIT_INDEX, extent)


def _is_product(size: Sym) -> bool:
    return len(size.terms) == 1 and dims.bounds(size)[0] >= 0


def _is_below(size: Sym, other: Sym) -> bool:
    quotient = dims.exact_quotient(other * known_step(size), size)
    return size != other and quotient is not None and dims.at_most(known_step(size), quotient)
