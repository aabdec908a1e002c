"""Which requests a program is tuned for, and has memory and CUDA graphs ready for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dims import Atom, Sym
from onnx_opt.runtime import arena
from onnx_opt.runtime.cuda.ir.evaluation import evaluator
from onnx_opt.runtime.cuda.ir.program import Layout, Scale, Signature
from onnx_opt.runtime.cuda.ir.sizes import Point, degrees, is_variable
from onnx_opt.runtime.cuda.ir.target import Target
from onnx_opt.runtime.cuda.lowering.stages import Stage
from onnx_opt.runtime.cuda.planning.memory import Lifetimes
from onnx_opt.runtime.cuda.schedule.ladder import ladder

Ranges = Mapping[str, tuple[int, int]]
"""The least and the greatest size that the caller expects of named dimensions."""

_SHARE_OF_MEMORY = 256
"""Unless the caller names larger sizes, tuning goes on until a request takes this fraction of the GPU's memory,"""
_MOST_WORK = 2**38
"""or a kernel takes this many operations."""
_MOST_SAMPLES = 4096
_MOST_COMBINATIONS = 256
# A small buffer gets room to spare, so that a request of other proportions does not move the arena.
_SPARE_FACTOR = 8
_SMALL_FRACTION = 16


def tuning_points(stage: Stage, target: Target, ranges: Ranges) -> list[Point]:
    uses = enumerate([*task.choice.reads, *task.choice.writes] for task in stage.tasks)
    ends = [[view.buffer for view in views.values()] for views in (stage.inputs, stage.results)]
    lifetimes = Lifetimes.of(uses, *ends)
    works = {task.choice.work for task in stage.tasks}
    sizes = [*works, *(buffer.size for buffer in lifetimes.times)]
    used = {atom for size in sizes for atom in degrees(size)} - set(stage.env.aliases)
    named = {dims.named(name).atom: span for name, span in ranges.items()}
    limits = {atom: named.get(atom, (1, math.inf)) for atom in stage.env.hint.variables if atom in used}

    def is_affordable(point: Point) -> bool:
        fits = arena.peak(lifetimes.at(point)) <= target.memory_bytes // _SHARE_OF_MEMORY
        return fits and all(point(work) <= _MOST_WORK for work in works)

    return ladder(stage.env.hint, limits, lambda variables: _valid_point(stage, variables), is_affordable)


def capacity(layout: Layout, points: Sequence[Point]) -> dict[Sym, int]:
    """For each symbolic size of a buffer, the elements to have room for."""
    sizes = dict.fromkeys(buffer.size for buffer in layout.spans)
    needed = {size: max(point(size) for point in points) for size in sizes if isinstance(size, Sym)}
    small = max(needed.values(), default=0) // _SMALL_FRACTION
    return {size: max(count, min(count * _SPARE_FACTOR, small)) for size, count in needed.items()}


def likely_ranges(
    stage: Stage, signature: Signature, scales: Sequence[Scale], points: Sequence[Point]
) -> tuple[tuple[int, ...], ...]:
    """The combinations of ranges that the ladder's points fall into, and those of other proportions."""
    if len(scales) < 2:
        return tuple(itertools.product(*(range(len(scale.limits)) for scale in scales)))
    values = {atom: sorted({point.variables[atom] for point in points}) for atom in points[0].variables}
    values |= {atom: values[atom][:1] for atom in values if atom in stage.env.aliases}
    samples = list(points)
    if math.prod(map(len, values.values())) <= _MOST_SAMPLES:
        mixed = (
            _valid_point(stage, dict(zip(values, each, strict=True))) for each in itertools.product(*values.values())
        )
        samples += filter(None, mixed)
    evaluate = evaluator(signature, [scale.measures for scale in scales])
    found: dict[tuple[int, ...], None] = {}
    for point in samples:
        if measures := evaluate([point(number) for number in signature.numbers]):
            found[tuple(map(Scale.range_of, scales, measures))] = None
    return tuple(found)[:_MOST_COMBINATIONS]


def _valid_point(stage: Stage, variables: Mapping[Atom, int]) -> Point | None:
    """The point, with the variables that follow others set by them, if it passes the guards."""
    aliases = {atom: size for atom, size in stage.env.aliases.items() if is_variable(atom)}
    try:
        point = Point(variables)
        for _ in range(min(len(aliases), 2)):  # one alias may be in terms of another
            point = Point({**point.variables, **{atom: point(size) for atom, size in aliases.items()}})
        is_valid = min(point.variables.values()) >= 1 and all(guard.holds(point) for guard in stage.env.guards)
    except (ArithmeticError, ValueError):
        return None
    return point if is_valid else None
