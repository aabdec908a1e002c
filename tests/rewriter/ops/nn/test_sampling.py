import numpy as np
import pytest

from tests.rewriter.ops.differential import agree, floats, run, run_as_on_device


@pytest.mark.parametrize(("mode", "rank"), [("linear", 2), ("linear", 3), ("nearest", 2), ("nearest", 3), ("cubic", 2)])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [0, 1])
def test_grid_sample(mode, rank, padding, align):
    x, grid = floats(2, 3, *(4, 5, 3)[:rank]), 1.5 * floats(2, *(6, 7, 2)[:rank], rank, seed=1)
    agree("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=align, opset=20)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_never_reads_outside(padding):
    grid = np.float32([[[[np.nan, 0], [np.inf, -1e30], [0, 0]]]])
    (y,) = run_as_on_device("GridSample", np.ones((1, 1, 2, 2), np.float32), grid, padding_mode=padding, opset=20)
    assert y.ravel()[1:].tolist() == [padding != "zeros", 1]


@pytest.mark.parametrize("size", [[2, 1, 3, 4], [2, 1, 3, 2, 4]])
@pytest.mark.parametrize("align", [0, 1])
def test_affine_grid(size, align):
    agree("AffineGrid", floats(2, len(size) - 2, len(size) - 1), size, align_corners=align, opset=20)


def regions(count):
    rng = np.random.default_rng(0)
    corners = rng.uniform(-6, 20, (count, 2))
    return np.concatenate([corners, corners + rng.uniform(0, 18, (count, 2))], 1).astype(np.float32)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("transformation", ["half_pixel", "output_half_pixel"])
def test_roi_align(mode, ratio, transformation):
    attributes = {"mode": mode, "sampling_ratio": ratio, "coordinate_transformation_mode": transformation}
    inputs = floats(2, 3, 10, 12), regions(30), np.arange(30) % 2
    agree("RoiAlign", *inputs, output_height=2, output_width=3, spatial_scale=0.5, **attributes)


def test_roi_align_before_opset_16_does_not_shift():
    agree("RoiAlign", floats(1, 2, 20, 20), regions(4), [0] * 4, output_height=2, opset=10)


def test_max_roi_pool():
    rois = np.concatenate([np.arange(30, dtype=np.float32)[:, None] % 2, regions(30)], 1)
    agree("MaxRoiPool", floats(2, 3, 10, 12), rois, pooled_shape=[2, 3], spatial_scale=0.5)


@pytest.mark.parametrize(("parts", "attributes"), [(1, {}), (2, {}), (1, {"onesided": 1}), (2, {"inverse": 1})])
@pytest.mark.parametrize("length", [None, 4, 9])
def test_dft(parts, attributes, length):
    agree("DFT", floats(2, 6, 5, parts), length, opset=17, tolerance=1e-4, **attributes)
    agree("DFT", floats(2, 6, 5, parts), length, -2, opset=20, tolerance=1e-4, **attributes)


@pytest.mark.parametrize(("window", "length"), [(floats(8), None), (None, 8), (floats(7), 7)])
def test_stft(window, length):
    agree("STFT", floats(2, 30, 1), 3, window, length, tolerance=1e-4)


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(op, periodic):
    agree(op, 9, periodic=periodic)


@pytest.mark.parametrize(("bands", "length"), [(8, 16), (40, 512)])
def test_mel_weight_matrix(bands, length):
    agree("MelWeightMatrix", bands, length, 16000, np.float32(20), np.float32(7600))


def test_random_values_follow_their_distribution():
    (normal,) = run("RandomNormal", shape=[20000], mean=3.0, scale=2.0, seed=1.0)
    assert (normal.dtype, round(normal.mean()), round(normal.std())) == (np.float32, 3, 2)
    (uniform,) = run("RandomUniformLike", np.zeros(20000, np.float16), low=1.0, high=2.0, seed=1.0)
    assert (uniform.dtype, uniform.min(), uniform.max() < 2) == (np.float16, 1, True)
    (heads,) = run("Bernoulli", np.full(20000, 0.2, np.float32), seed=1.0)
    assert heads.mean() == pytest.approx(0.2, abs=0.02)
    (drawn,) = run("Multinomial", np.log(np.float32([[1, 3]])), sample_size=20000, seed=1.0)
    assert (drawn.dtype, drawn.mean()) == (np.int32, pytest.approx(0.75, abs=0.02))


def test_only_a_seed_makes_runs_repeat():
    seeded, free = (
        [run("RandomNormal", shape=[4], **seed)[0].tolist() for _ in range(2)] for seed in ({"seed": 0.5}, {})
    )
    assert seeded[0] == seeded[1] and free[0] != free[1]
