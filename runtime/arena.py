"""Lays out buffers in one block of memory, reusing the space of those that are no longer live."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

ALIGNMENT = 256


class Lifetime(NamedTuple):
    size: int
    first: int
    last: int
    """The first and the last step that touch the buffer."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def lay_out(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Each buffer's offset, and the arena's size. The largest go first, each into the lowest gap that fits."""
    offsets = [0] * len(lifetimes)
    steps = max((lifetime.last for lifetime in lifetimes), default=-1) + 1
    taken: list[list[tuple[int, int]]] = [[] for _ in range(steps)]
    for number in sorted(range(len(lifetimes)), key=lambda number: -lifetimes[number].size):
        size, first, last = lifetimes[number]
        size, offset = aligned(size), 0
        for start, end in sorted({span for spans in taken[first : last + 1] for span in spans}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[number] = offset
        for spans in taken[first : last + 1]:
            _occupy(spans, offset, offset + size)
    return offsets, max((spans[-1][1] for spans in taken if spans), default=0)


def peak(lifetimes: Sequence[Lifetime]) -> int:
    """The most bytes that are live at once, which no layout can go below."""
    changes = sorted(c for size, first, last in lifetimes for c in ((first, size), (last + 1, -size)))
    live = most = 0
    for _, change in changes:
        live += change
        most = max(most, live)
    return most


def _occupy(spans: list[tuple[int, int]], start: int, end: int) -> None:
    """Add a span to a sorted list, and join it with its neighbours."""
    if start == end:
        return
    at = bisect.bisect(spans, (start, end))
    assert (at == 0 or spans[at - 1][1] <= start) and (at == len(spans) or end <= spans[at][0]), "slots overlap"
    if at < len(spans) and spans[at][0] == end:
        end = spans.pop(at)[1]
    if at and spans[at - 1][1] == start:
        at -= 1
        start = spans.pop(at)[0]
    spans.insert(at, (start, end))
