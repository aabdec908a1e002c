import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnx_opt.runtime.cuda.driver import copying


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(copying, "MOST_THREADS", 4)
    with ThreadPoolExecutor(3) as threads:
        yield threads


@pytest.mark.parametrize("count", [600_001, 5_000_003])
def test_each_part_is_reported_once_it_is_copied(count, pool):
    source = np.arange(1, count + 1, dtype=np.int32)
    target = np.zeros_like(source)
    parts = []

    def then(start, size):
        assert (target.view("uint8") == source.view("uint8"))[start : start + size].all()
        parts.append((start, start + size))

    with copying.copying(pool, target, source, then):
        pass
    ends = sorted({0, source.nbytes, *itertools.chain(*parts)})
    assert sorted(parts) == [*itertools.pairwise(ends)]


def test_only_large_dense_arrays_are_shared_out(pool):
    source = np.empty(16 << 20, np.uint8)
    assert copying.is_shared_out(source)
    assert not copying.is_shared_out(source[::2])
    assert not copying.is_shared_out(source[: 3 << 20])


def test_busy_threads_are_not_waited_for(pool):
    source = np.ones(8 << 20, np.uint8)
    target = np.zeros_like(source)
    done = threading.Event()
    blocked = [pool.submit(done.wait, 60) for _ in range(3)]
    with copying.copying(pool, target, source, lambda start, size: None):
        pass
    done.set()
    assert target.all()
    assert all(each.result() for each in blocked)


def test_a_helpers_failure_reaches_the_caller(pool):
    source = np.ones(8 << 20, np.uint8)
    failed = threading.Event()

    def then(start, size):
        if not failed.is_set():
            failed.set()
            raise MemoryError

    with pytest.raises(MemoryError), copying.copying(pool, source.copy(), source, then):
        failed.wait(60)
