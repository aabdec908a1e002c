import numpy as np
import pytest

from onnx_opt import OnnxOptError
from tests.rewriter.ops.differential import agree, assert_same, floats, run, run_as_on_device

REDUCTIONS = ["add", "mul", "max", "min"]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("seed", range(4))
def test_repeated_positions_are_reduced(reduction, dtype, seed):
    rng = np.random.default_rng(seed)
    data, axis, depth = rng.integers(-3, 4, (3, 4, 5)).astype(dtype), seed - 2, 1 + seed % 3
    indices = rng.integers(-3, 3, (2, 4, 3))
    updates = rng.integers(-3, 4, indices.shape).astype(dtype)
    agree("ScatterElements", data, indices, updates, axis=axis, reduction=reduction)
    updates = rng.integers(-3, 4, (2, 4, *data.shape[depth:])).astype(dtype)
    agree("ScatterND", data, indices[..., :depth], updates, reduction=reduction)


def test_updates_replace():
    agree("Scatter", floats(3, 2), np.int32([[2, 0]]), floats(1, 2, seed=1), opset=9)
    agree("ScatterND", floats(3, 2), [[-1], [0]], floats(2, 2, seed=1))
    agree("ScatterND", floats(3, 2), np.zeros((0, 1), np.int64), floats(0, 2))


@pytest.mark.parametrize("runner", [run, run_as_on_device])
def test_an_integer_mean_rounds_down_and_does_not_overflow(runner):
    big = 2**63 - 1
    got = runner("ScatterElements", [big, -1, 5], [0, 0, 1], [big, big - 1, -2], reduction="mean", opset=29)
    assert_same(got, [np.array([big - 1, -2, 5])])


@pytest.mark.parametrize(("op", "indices"), [("ScatterElements", [3]), ("ScatterND", [[-4]]), ("ScatterND", [[2**62]])])
def test_a_position_out_of_range_is_refused(op, indices):
    inputs = np.zeros(3, np.float32), indices, np.float32([1])
    with pytest.raises(OnnxOptError, match="out of range"):
        run(op, *inputs)
    with pytest.raises(IndexError, match="out of range"):
        run_as_on_device(op, *inputs)


@pytest.mark.parametrize(("mode", "starts"), [("linear", None), ("linear", [3, 1]), ("circular", [4, 11])])
@pytest.mark.parametrize("axis", [1, -2])
def test_a_cache_is_written_for_each_sample(mode, starts, axis):
    cache = floats(2, 5, 5, 3)
    agree("TensorScatter", cache, -cache.take([0, 1], axis), starts, axis=axis, mode=mode, opset=24)


def test_a_cache_is_not_overrun():
    with pytest.raises(OnnxOptError, match="out of range"):
        run("TensorScatter", floats(1, 3, 2), floats(1, 2, 2), [2], opset=24)
