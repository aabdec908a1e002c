"""Launches that run side by side never touch the same memory, unless both only read it."""

import itertools
import random

import pytest

from onnx_opt.runtime.cuda.launches import Kernel
from onnx_opt.runtime.cuda.placement import Placement
from onnx_opt.runtime.cuda.trace.expressions import Buffer
from tests.runtime.cuda.emulator import Planner


def launch(reads, writes):
    return Kernel("k", "", [], (1, 1, 1), 1, 0, reads, [writes], 0)


def ancestors(turns):
    found, last = [], {}
    for number, turn in enumerate(turns):
        direct = {*turn.waits, last.get(turn.stream)} - {None}
        found.append(direct.union(*(found[earlier] for earlier in direct)))
        last[turn.stream] = number
    return found


def test_two_branches_take_two_streams_and_join():
    x, left, right, y = (Buffer.of_bytes(1024) for _ in range(4))
    launches = [launch([x], left), launch([x], right), launch([left, right], y)]
    first, second, join = Placement(Planner(), launches, [x], [y], side_by_side=True).turns
    assert first.stream != second.stream
    assert (first.waits, second.waits, len(join.waits)) == ((), (), 1)


@pytest.mark.parametrize("seed", range(40))
def test_conflicting_launches_are_ordered(seed):
    rng, buffers, launches = random.Random(seed), [Buffer.of_bytes(512)], []
    for _ in range(30):
        reads = rng.sample(buffers[-6:], rng.randint(1, min(len(buffers), 2)))
        buffers.append(Buffer.of_bytes(rng.choice([256, 700, 4096])))
        launches.append(launch(reads, buffers[-1]))
    placement = Placement(Planner(), launches, buffers[:1], buffers[-1:], side_by_side=True)
    offsets, before = placement.offsets, ancestors(placement.turns)

    def overlap(some, others):
        pairs = itertools.product(some, others)
        return any(offsets[a] < offsets[b] + b.nbytes and offsets[b] < offsets[a] + a.nbytes for a, b in pairs)

    for (i, early), (j, late) in itertools.combinations(enumerate(placement.launches), 2):
        if overlap(early.writes, late.reads + late.writes) or overlap(early.reads, late.writes):
            assert i in before[j]
