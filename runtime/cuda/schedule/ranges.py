"""Tunes each choice along a ladder of sizes, and joins the rungs that agree into ranges."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from onnx_opt.rewriter.ir.dims import Sym
from onnx_opt.runtime.cuda.ir.launches import Kernel, Launch
from onnx_opt.runtime.cuda.ir.program import Scale
from onnx_opt.runtime.cuda.ir.sizes import Point, degrees, known_step
from onnx_opt.runtime.cuda.schedule.budget import within_budget
from onnx_opt.runtime.cuda.schedule.choices import Choice
from onnx_opt.runtime.cuda.schedule.neighbours import Neighbours, fuse
from onnx_opt.runtime.cuda.schedule.tuning import Pick, Question, Tuner

_STRIDE = 4
"""Every fourth rung tries all candidates. Those between try only the two that won beside them."""

Answer = tuple[Pick, list[Launch]]


@dataclass(frozen=True)
class Scheduled:
    """A choice's launches for each range of a scale, or just once."""

    launches: list[list[Launch]]
    scale: int | None = None
    taken: tuple[Choice, ...] = ()
    """Other choices whose work they do too."""


def schedule(
    tuner: Tuner, choices: Sequence[Choice], fusible: Sequence[Neighbours], ladder: Sequence[Point], *, explore: bool
) -> tuple[dict[Choice, Scheduled], list[Scale]]:
    """Choices whose work grows alike share a scale, so that a request falls into few combinations of ranges.

    Those that a product has taken over are left out.
    """
    groups: dict[Hashable, list[Choice]] = defaultdict(list)
    for choice in choices:
        groups[frozenset(degrees(choice.work).items())].append(choice)
    rungs: dict[Choice, list[Point]] = {}
    for group in groups.values():
        rungs |= dict.fromkeys(group, _distinct_rungs(group, ladder))
    answers = _tuned(tuner, rungs, explore)
    scheduled: dict[Choice, Scheduled] = {}
    scales: list[Scale] = []
    for group in groups.values():
        points = rungs[group[0]]
        last_rungs = _last_rungs([answers[choice] for choice in group])
        ranges = {choice: [answers[choice][rung][1] for rung in last_rungs] for choice in group}
        launches = [launch for each in ranges.values() for launches in each for launch in launches]
        measures = tuple(dict.fromkeys(size for choice in group for size in _measures(choice, ranges[choice])))
        if not measures or (len(last_rungs) == 1 and not _is_padded(launches)):
            scheduled |= {choice: Scheduled(each[-1:]) for choice, each in ranges.items()}
            continue
        scheduled |= {choice: Scheduled(each, len(scales)) for choice, each in ranges.items()}
        values = ([points[rung](measure) for measure in measures] for rung in last_rungs)
        limits = itertools.accumulate(values, lambda below, above: list(map(max, below, above)))
        scales.append(Scale(measures, tuple(map(tuple, limits))))
    for fused in fuse(tuner, fusible, {choice: each[-1] for choice, each in answers.items()}, ladder[-1]):
        scheduled[fused.product] = Scheduled([fused.launches], taken=fused.taken)
        for choice in fused.taken:
            del scheduled[choice]
    return {choice: scheduled[choice] for choice in choices if choice in scheduled}, scales


def _distinct_rungs(group: Sequence[Choice], ladder: Sequence[Point]) -> list[Point]:
    """Of the points that differ only in variables which the group's work does not depend on, the last."""
    variables = list(degrees(group[0].work))
    return list({tuple(point.variables[atom] for atom in variables): point for point in ladder}.values())


def _tuned(tuner: Tuner, rungs: dict[Choice, list[Point]], explore: bool) -> dict[Choice, list[Answer]]:
    def ask(questions: dict[tuple[Choice, int], Question]) -> None:
        answers.update(zip(questions, tuner.answer(list(questions.values()), explore=explore), strict=True))

    answers: dict[tuple[Choice, int], Answer] = {}
    searched = {
        (choice, rung): Question(choice, point, choice.candidates(point))
        for choice, points in rungs.items()
        for rung, point in enumerate(points)
        if rung % _STRIDE == 0 or rung == len(points) - 1
    }
    if explore and len(searched) == len(rungs):  # along a ladder, the same candidates serve many sizes
        searched = dict(zip(searched, within_budget([*searched.values()]), strict=True))
    ask(searched)
    between = {}
    for choice, points in rungs.items():
        for rung, point in enumerate(points):
            if (choice, rung) not in searched:
                below = rung - rung % _STRIDE
                neighbours = [(choice, below), (choice, min(below + _STRIDE, len(points) - 1))]
                known = {label: each for at in neighbours for label, each in searched[at].candidates.items()}
                winners = {label: known[label] for at in neighbours if (label := answers[at][0].label) in known}
                between[choice, rung] = Question(choice, point, winners)
    ask(between)
    return {choice: [answers[choice, rung] for rung in range(len(points))] for choice, points in rungs.items()}


def _last_rungs(answers: Sequence[Sequence[Answer]]) -> list[int]:
    """Where the ranges end. A library's padding must stay small, so a rung that has one is a range of its own."""
    by_rung = list(zip(*answers, strict=True))
    picks = [[pick for pick, _ in rung] for rung in by_rung]
    return [
        rung
        for rung, following in enumerate([*picks[1:], None])
        if picks[rung] != following or any(_is_padded(launches) for _, launches in by_rung[rung])
    ]


def _is_padded(launches: Sequence[Launch]) -> bool:
    return any(not isinstance(launch, Kernel) and launch.padded_rows for launch in launches)


def _measures(choice: Choice, ranges: Sequence[Sequence[Launch]]) -> list[Sym]:
    """What a range must bound: a library's rows, to be right, and a kernel's blocks, to be quick.

    Blocks that follow only some of the variables would push a lopsided request into a range far too large.
    """
    launches = [launch for launches in ranges for launch in launches]
    variables = degrees(choice.work).keys()
    rows = [launch.padded_rows for launch in launches if not isinstance(launch, Kernel)]
    blocks = [each.blocks for each in launches if isinstance(each, Kernel) and degrees(each.blocks).keys() == variables]
    found = [size for size in (*rows, *blocks) if isinstance(size, Sym)]
    work = choice.work // known_step(choice.work)
    return found or ([work] if isinstance(work, Sym) else [])
