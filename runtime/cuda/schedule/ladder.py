"""The sizes at which a program is tuned: a ladder of points from small requests to large ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice

from onnx_opt.rewriter.ir.dims import Atom
from onnx_opt.runtime.cuda.ir.sizes import Point

_ATTEMPTS = 5
"""How many round numbers a variable may pass over to find one that the guards allow."""
_MOST_RUNGS = 160


Limits = Mapping[Atom, tuple[float, float]]
MakePoint = Callable[[Mapping[Atom, int]], Point | None]


def ladder(hint: Point, limits: Limits, valid_point: MakePoint, is_affordable: Callable[[Point], bool]) -> list[Point]:
    """Each point is larger than the one before in one variable, by about a fifth.

    It passes through the request at hand, rounded up. `limits` names the variables that move, and how far.
    `valid_point` gives None for sizes that the program does not serve.
    """

    def affordable_point(variables: Mapping[Atom, int]) -> Point | None:
        point = valid_point(variables)
        return point if point and is_affordable(point) else None

    middle = hint
    for atom, (_, high) in limits.items():
        if (rounded := next(_round_numbers_from(hint.variables[atom]))) <= high:
            middle = affordable_point({**middle.variables, atom: rounded}) or middle
    below = _walk(middle, limits, valid_point, upward=False)
    return [*reversed(below), middle, *_walk(middle, limits, affordable_point, upward=True)]


def _walk(start: Point, limits: Limits, make_point: MakePoint, *, upward: bool) -> list[Point]:
    """The variables take turns, so that they keep their proportions as far as they can."""
    points = [start]
    moving = list(limits)
    while moving and len(points) <= _MOST_RUNGS // 2:
        variables = points[-1].variables
        atom = min(moving, key=lambda atom: abs(math.log(variables[atom] / start.variables[atom])))
        numbers = _round_numbers_from(variables[atom] + 1) if upward else _round_numbers_below(variables[atom])
        low, high = limits[atom]
        tried = [{**variables, atom: number} for number in islice(numbers, _ATTEMPTS) if low <= number <= high]
        if found := next(filter(None, map(make_point, tried)), None):
            points.append(found)
        else:
            moving.remove(atom)
    return points[1:]


def _round_numbers_from(least: int) -> Iterator[int]:
    """1 to 8, then 10, 12, 14, 16, 20, 24, 28, 32 and so on. They fill tiles, and most models accept them."""
    yield from range(least, 4)
    power = 1
    while True:
        yield from (factor * power for factor in (4, 5, 6, 7) if factor * power >= least)
        power *= 2


def _round_numbers_below(limit: int) -> Iterator[int]:
    numbers = []
    for number in _round_numbers_from(1):
        if number >= limit:
            break
        numbers.append(number)
    return reversed(numbers)
