"""Finds the launches that may run side by side, and spreads them over streams."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx_opt.runtime.cuda.launches import Launch
from onnx_opt.runtime.cuda.trace.expressions import Buffer

STREAMS = 4


class Turn(NamedTuple):
    stream: int
    waits: tuple[int, ...] = ()
    """The earlier launches, on other streams, that must have finished."""


def producers(launches: Sequence[Launch]) -> list[set[int]]:
    """For each launch, the earlier ones whose results it reads."""
    writers: dict[Buffer, list[int]] = defaultdict(list)
    found = []
    for number, launch in enumerate(launches):
        found.append({writer for buffer in launch.reads for writer in writers[buffer]})
        for buffer in launch.writes:
            writers[buffer].append(number)
    return found


def levels(launches: Sequence[Launch]) -> list[int]:
    """The earliest step at which each launch could run."""
    found: list[int] = []
    for earlier in producers(launches):
        found.append(max((found[number] + 1 for number in earlier), default=0))
    return found


def turns(launches: Sequence[Launch], written: Sequence[Sequence[Buffer]], offsets: Mapping[Buffer, int]) -> list[Turn]:
    """`written` includes workspaces. A launch follows its producers, and every user of the memory that it reuses."""
    users: dict[Buffer, list[int]] = defaultdict(list)
    lasts, found, before = [-1] * STREAMS, list[Turn](), list[int]()
    for number, (launch, needed) in enumerate(zip(launches, producers(launches), strict=True)):
        for buffer in written[number]:
            start, end = offsets[buffer], offsets[buffer] + buffer.nbytes
            for other, touching in users.items():
                if other is not buffer and offsets[other] < end and start < offsets[other] + other.nbytes:
                    needed.update(touching)
        ancestors = _closure(needed, before)
        continued = [stream for stream, last in enumerate(lasts) if last >= 0 and ancestors >> last & 1]
        stream = max(continued, key=lasts.__getitem__) if continued else lasts.index(min(lasts))
        done, waits = _closure({lasts[stream]} - {-1}, before), []
        for earlier in sorted(needed, reverse=True):
            if not done >> earlier & 1:
                waits.append(earlier)
                done |= _closure({earlier}, before)
        found.append(Turn(stream, tuple(waits)))
        before.append(done)
        lasts[stream] = number
        for buffer in (*launch.reads, *written[number]):
            if buffer in offsets:
                users[buffer].append(number)
    return found


def _closure(numbers: set[int], before: Sequence[int]) -> int:
    """A bit for each of these launches and for all that they follow."""
    bits = 0
    for number in numbers:
        bits |= before[number] | 1 << number
    return bits
