"""Finds the steps that may run side by side, and spreads them over streams."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from onnx_opt.runtime.cuda.ir.expressions import Buffer
from onnx_opt.runtime.cuda.ir.program import STREAMS, Layout, Step, Turn


def producers(steps: Sequence[Step]) -> list[set[int]]:
    """For each step, the earlier ones whose results it reads."""
    writers: dict[Buffer, list[int]] = defaultdict(list)
    found = []
    for number, step in enumerate(steps):
        found.append({writer for buffer in step.reads for writer in writers[buffer]})
        for buffer in step.writes:
            writers[buffer].append(number)
    return found


def levels(steps: Sequence[Step]) -> list[int]:
    """The earliest time at which each step could run."""
    found: list[int] = []
    for earlier in producers(steps):
        found.append(max((found[number] + 1 for number in earlier), default=0))
    return found


def turns(steps: Sequence[Step], layout: Layout) -> list[Turn]:
    """A step follows its producers, and every user of the memory that it reuses."""
    users: dict[Buffer, list[int]] = defaultdict(list)
    lasts = [-1] * STREAMS
    found: list[Turn] = []
    before: list[int] = []
    for number, (step, needed) in enumerate(zip(steps, producers(steps), strict=True)):
        for buffer in step.writes:
            for other, touching in users.items():
                if other is not buffer and layout.overlap(buffer, other):
                    needed.update(touching)
        ancestors = _closure(needed, before)
        continued = [stream for stream, last in enumerate(lasts) if last >= 0 and ancestors >> last & 1]
        stream = max(continued, key=lasts.__getitem__) if continued else lasts.index(min(lasts))
        done = _closure({lasts[stream]} - {-1}, before)
        waits = []
        for earlier in sorted(needed, reverse=True):
            if not done >> earlier & 1:
                waits.append(earlier)
                done |= _closure({earlier}, before)
        found.append(Turn(stream, tuple(waits)))
        before.append(done)
        lasts[stream] = number
        for buffer in (*step.reads, *step.writes):
            if buffer in layout.spans:
                users[buffer].append(number)
    return found


def _closure(numbers: set[int], before: Sequence[int]) -> int:
    """A bit for each of these steps and for all that they follow."""
    bits = 0
    for number in numbers:
        bits |= before[number] | 1 << number
    return bits
