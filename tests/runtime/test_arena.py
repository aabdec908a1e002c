import itertools

import numpy as np
import pytest

from onnx_opt.runtime import arena


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_are_live_together_never_overlap(seed):
    draws = np.random.default_rng(seed).integers(0, [5000, 30, 6], (40, 3)).tolist()
    lifetimes = [arena.Lifetime(size, first, first + steps) for size, first, steps in draws]
    offsets, total = arena.lay_out(lifetimes)
    assert arena.peak(lifetimes) <= total
    assert all(offset % arena.ALIGNMENT == 0 for offset in offsets)
    for (a, at), (b, other) in itertools.permutations(zip(lifetimes, offsets, strict=True), 2):
        assert at + a.size <= total
        if a.size and b.size and a.first <= b.last and b.first <= a.last:
            assert at + a.size <= other or other + b.size <= at


def test_a_chain_needs_room_for_two():
    assert arena.lay_out([arena.Lifetime(1024, step, step + 1) for step in range(9)])[1] == 2048
