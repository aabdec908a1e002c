"""Launches that run side by side never touch the same memory, unless both only read it."""

import itertools
import random

import pytest

from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dtypes import UINT8
from onnx_opt.runtime.cuda.ir.expressions import Buffer
from onnx_opt.runtime.cuda.ir.launches import Kernel
from onnx_opt.runtime.cuda.ir.program import Step
from onnx_opt.runtime.cuda.ir.sizes import Point
from onnx_opt.runtime.cuda.planning import streams
from onnx_opt.runtime.cuda.planning.memory import Lifetimes

N, M = dims.variable("n"), dims.variable("m")


def step(reads, writes):
    return Step((), ((Kernel("k", "", (), 1, 1, tuple(reads), (writes,)),),), None, Buffer.of_bytes(0))


def side_by_side(steps, first, last):
    """The steps in their new order, their layout and their turns."""
    timed = sorted(zip(streams.levels(steps), steps, strict=True), key=lambda pair: pair[0])
    lifetimes = Lifetimes.of(((time, [*each.reads, *each.writes]) for time, each in timed), first, last)
    layout = lifetimes.layout(Point({N.atom: 16, M.atom: 16}))
    ordered = [each for _, each in timed]
    return ordered, layout, streams.turns(ordered, layout)


def ancestors(turns):
    found, last = [], {}
    for number, turn in enumerate(turns):
        direct = {*turn.waits, last.get(turn.stream)} - {None}
        found.append(direct.union(*(found[earlier] for earlier in direct)))
        last[turn.stream] = number
    return found


def test_two_branches_take_two_streams_and_join():
    x, left, right, y = (Buffer.of_bytes(1024) for _ in range(4))
    first, second, join = side_by_side([step([x], left), step([x], right), step([left, right], y)], [x], [y])[2]
    assert first.stream != second.stream
    assert (first.waits, second.waits, len(join.waits)) == ((), (), 1)


@pytest.mark.parametrize("seed", range(40))
def test_conflicting_steps_are_ordered_at_any_sizes(seed):
    rng = random.Random(seed)
    buffers = [Buffer.of_bytes(512)]
    steps = []
    for _ in range(30):
        reads = rng.sample(buffers[-6:], rng.randint(1, min(len(buffers), 2)))
        buffers.append(Buffer(UINT8, rng.choice([700, 4096, 64 * N, 8 * N * M, M * M + 3])))
        steps.append(step(reads, buffers[-1]))
    ordered, layout, turns = side_by_side(steps, buffers[:1], buffers[-1:])
    point = Point({N.atom: rng.randint(1, 200), M.atom: rng.randint(1, 200)})
    offsets, size = layout.offsets(point)
    before = ancestors(turns)
    ends = {buffer: offset + point(buffer.size) for buffer, offset in offsets.items()}

    def overlap(some, others):
        return any(max(offsets[a], offsets[b]) < min(ends[a], ends[b]) for a, b in itertools.product(some, others))

    assert max(ends.values()) <= size
    for (i, early), (j, late) in itertools.combinations(enumerate(ordered), 2):
        if overlap(early.writes, late.reads + late.writes) or overlap(early.reads, late.writes):
            assert i in before[j]
    for number, reader in enumerate(ordered):  # and nothing overwrites a buffer before its last reader
        for buffer in reader.reads:
            written = next((at for at, each in enumerate(ordered) if buffer in each.writes), -1)
            assert not any(overlap([buffer], each.writes) for each in ordered[written + 1 : number + 1])
