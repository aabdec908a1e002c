"""Few long reductions are cut into pieces, and stay right at any size."""

import numpy as np
import pytest

from onnx_opt import Session
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda.plans import for_any_size, launches_of, parse, programs_of

GROUP_NORM = """g (float[N,H,W,16] x) => (float[N,H,W,16] y)
    <float[16] g = {1,2,1,2,1,2,1,2,1,2,1,2,1,2,1,2}, float[16] b = {0,0,0,0,0,0,0,0,1,1,1,1,1,1,1,1}> {
    t = Transpose<perm=[0,3,1,2]>(x) n = GroupNormalization<num_groups=4>(t, g, b) y = Transpose<perm=[0,2,3,1]>(n) }"""


def group_norm(x):
    groups = x.astype(np.float64).reshape(len(x), -1, 4, 4)
    normal = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    return normal.reshape(x.shape) * ([1, 2] * 8) + np.repeat([0, 1], 8)


def test_one_program_normalizes_images_of_any_size_around_a_large_mean(gpu):
    """The mean of the squares less the square of the mean would have no right digit here."""
    session = for_any_size(Session(parse(GROUP_NORM), device=gpu))
    rng = np.random.default_rng(0)
    for shape in ((1, 48, 50), (2, 16, 16), (3, 1, 1), (1, 7, 37)):
        x = (1000 + rng.standard_normal((*shape, 16))).astype(np.float32)
        np.testing.assert_allclose(session.run(None, {"x": x})[0], group_norm(x), atol=1e-3)
    assert len(programs_of(session)) == 1


def test_a_large_image_is_read_twice_by_many_blocks(planner):
    session = Session(parse(GROUP_NORM.replace("N,H,W", "1,512,512")), device="cuda")
    session.run(None, {"x": np.zeros((1, 512, 512, 16), np.float32)})
    statistics, joining, scaling = launches_of(session)
    assert (statistics.name, scaling.name) == ("reduce", "pointwise")
    assert min(statistics.blocks, scaling.blocks) >= 128
    assert max(count for count, _ in joining.traffic) == 512 * 16


@pytest.mark.parametrize(("shape", "axes"), [((1, 999_983), [1]), ((3, 100_003, 8), [0, 1]), ((500, 2, 2003), [0, 2])])
def test_long_reductions_of_any_shape_get_many_blocks(shape, axes, planner):
    text = f"g (float{list(shape)} x) => (y) {{ a = Constant<value_ints={axes}>() y = ReduceSum(x, a) }}"
    session = Session(parse(text), device="cuda")
    session.run(None, {"x": np.zeros(shape, np.float32)})
    assert launches_of(session)[0].blocks >= 64


@pytest.mark.parametrize("attributes", ["", "<exclusive=1, reverse=1>"])
def test_one_program_takes_long_running_sums(attributes, gpu):
    model = parse(f"g (int64[2,L,3] x) => (y) <int64 a = {{1}}> {{ y = CumSum{attributes}(x, a) }}")
    session = for_any_size(Session(model, device=gpu))
    rng = np.random.default_rng(0)
    for length in (2049, 4096, 5001):
        feed = {"x": rng.integers(-(2**40), 2**40, (2, length, 3))}
        assert_same(session.run(None, feed), run_onnxruntime(model, feed))
    (program,) = programs_of(session)
    assert program.cut == ""


def test_a_long_running_sum_passes_the_range_of_float16(gpu):
    model = parse("g (float[70001] x) => (y) <int64 a = {0}> { t = Abs(x) s = CumSum(t, a) y = Sqrt(s) }")
    session = Session(model, device=gpu, precision="fp16", keep_io_types=False)
    (y,) = session.run(None, {"x": np.ones(70001, np.float16)})
    np.testing.assert_allclose(y, np.sqrt(np.arange(1, 70002)), rtol=1e-3)


def test_the_largest_of_a_long_row_is_found_again_in_fp16(gpu):
    model = parse("g (float16[1,40001] x) => (y) { w = Cast<to=1>(x) t = Sin(w) y = ArgMax<axis=1>(t) }")
    x = np.random.default_rng(0).uniform(-1, 1, (1, 40001)).astype(np.float16)
    x[0, -1] = 1.3
    assert_same(Session(model, device=gpu, precision="fp16").run(None, {"x": x}), [np.array([[40000]])])
