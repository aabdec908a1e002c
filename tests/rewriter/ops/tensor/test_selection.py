import numpy as np
import pytest

from onnx_opt import OnnxOptError
from tests.rewriter.ops.differential import agree, assert_same, floats, run, run_as_on_device


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [0, 1, 5, 60])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_top_k_breaks_ties_by_index(largest, k, dtype):
    x = np.random.default_rng(k).integers(-9, 9, (2, 60, 3)).astype(dtype)
    agree("TopK", x, [k], axis=1, largest=largest, outputs=2)


def test_top_k_edges():
    agree("TopK", floats(2, 40), k=3, opset=9, outputs=2)
    assert run("TopK", np.float32([1, np.nan] + [0] * 30), [2], outputs=2)[1].tolist() == [1, 0]
    with pytest.raises(OnnxOptError, match="k is 3"):
        run("TopK", floats(2), [3], outputs=2)


@pytest.mark.parametrize("x", [floats(3, 4) > 0, floats(2, 0), np.zeros(3, np.int64)])
def test_non_zero(x):
    agree("NonZero", x)


@pytest.mark.parametrize("attributes", [{}, {"axis": 0}, {"axis": -1}])
def test_compress(attributes):
    agree("Compress", floats(3, 4), [False, True, True], **attributes)


@pytest.mark.parametrize("attributes", [{}, {"axis": 0}, {"axis": -1}])
@pytest.mark.parametrize("is_sorted", [0, 1])
def test_unique(attributes, is_sorted):
    x = np.random.default_rng(0).integers(0, 2, (9, 3))
    agree("Unique", x, sorted=is_sorted, outputs=4, **attributes)
    agree("Unique", x.astype(str).astype(object), sorted=is_sorted, outputs=4, **attributes)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize(("most", "overlap", "least"), [(5, 0.5, 0.1), (1000, 0.2, None), (150, 0.0, -1), (0, 0.5, 0)])
def test_non_max_suppression(centred, most, overlap, least):
    rng = np.random.default_rng(most)
    corners, sides = rng.uniform(0, 20, (2, 400, 2)), rng.uniform(0 if centred else -4, 4, (2, 400, 2))
    boxes = np.concatenate([corners, sides if centred else corners + sides], -1).astype(np.float32)
    thresholds = [None if x is None else np.float32([x]) for x in (overlap, least)]
    agree("NonMaxSuppression", boxes, floats(2, 3, 400).round(1), [most], *thresholds, center_point_box=centred)


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize("x", [floats(3, 4), np.arange(6, dtype=np.int32).reshape(2, 3), floats(2, 0)])
def test_cum_sum(exclusive, reverse, x):
    agree("CumSum", x, -1, exclusive=exclusive, reverse=reverse)


@pytest.mark.parametrize("runner", [run, run_as_on_device])
def test_log_cum_sum_exp_is_stable(runner):
    got = runner("LogCumSumExp", np.float32([-np.inf, 1000, 1000, 0, np.inf]), opset=29)
    assert_same(got, [np.float32([-np.inf, 1000, 1000 + np.log(2), 1000 + np.log(2), np.inf])])


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot(axis):
    agree("OneHot", [[0, -1], [3, -4]], 3, np.float32([2, 5]), axis=axis)


def test_one_hot_ignores_negative_indices_before_opset_11():
    assert run("OneHot", [-1, 1], 2, [0, 1], opset=9)[0].tolist() == [[0, 0], [0, 1]]


def test_matrices():
    agree("EyeLike", floats(3, 4), k=-1, dtype=7)
    agree("Det", floats(2, 3, 3))
    agree("ReverseSequence", floats(4, 3, 2), [1, 4, 2])
    agree("ReverseSequence", floats(3, 4), [1, 4, 2], batch_axis=0, time_axis=1)
