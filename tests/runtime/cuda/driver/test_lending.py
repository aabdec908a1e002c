import numpy as np

from onnx_opt.runtime.cuda.driver.lending import Lender

FLOAT = np.dtype("float32")


def test_memory_returns_only_with_its_last_view():
    lender = Lender(np.empty(1024, np.uint8))
    row = lender.lend((16, 16), FLOAT).T[3, ::2]
    assert lender.lend((1,), FLOAT) is None
    del row
    assert lender.lend((16, 16), FLOAT).flags.writeable


def test_arrays_that_are_kept_never_overlap():
    rng = np.random.default_rng(0)
    lender = Lender(np.empty(1 << 14, np.uint8))
    kept = {}
    for number in range(2000):
        if (array := lender.lend((rng.integers(1, 900),), FLOAT)) is not None:
            array[:] = number
            kept[number] = array
        if kept and rng.random() < 0.6:
            del kept[rng.choice(list(kept))]
        assert all((array == key).all() for key, array in kept.items())
    assert max(kept) > 1900
