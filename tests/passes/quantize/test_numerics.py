"""Statistics, ranges and rounding, each against a direct computation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx_opt
from onnx_opt.passes.quantize.algorithms.feedback import Feedback
from onnx_opt.passes.quantize.algorithms.ranges import choose_range
from onnx_opt.passes.quantize.algorithms.rounding import round_weight
from onnx_opt.passes.quantize.calibration.channels import Channels
from onnx_opt.passes.quantize.calibration.histograms import Histogram
from onnx_opt.passes.quantize.calibration.probes import Probes
from onnx_opt.passes.quantize.calibration.statistics import Moments
from onnx_opt.passes.quantize.formats.affine import Affine
from onnx_opt.passes.quantize.formats.grids import FP8, Fp8Grid, Int4Grid, Int8Grid, PairedInt8Grid, SignedInt4Grid
from onnx_opt.passes.quantize.layers import find_layers
from onnx_opt.passes.quantize.steps import find_steps
from tests.judge import run_onnxruntime
from tests.quantizing import build


def moments_of(*parts):
    total = Moments.of(parts[0], parts[0])
    for part in parts[1:]:
        total.add(Moments.of(part, part))
    total.settle()
    return total


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=2, max_size=6))
def test_merged_moments_are_those_of_all_rows(sizes):
    rng = np.random.default_rng(0)
    parts = [rng.normal(1000 + index, 1, (2, size, 20)).astype(np.float32) for index, size in enumerate(sizes)]
    merged, rows = moments_of(*parts), np.concatenate(parts, 1).astype(np.float64)
    centred = rows - rows.mean(1, keepdims=True)
    np.testing.assert_allclose(merged.mean, rows.mean(1))
    np.testing.assert_allclose(merged.variance, rows.var(1), atol=1e-4)
    np.testing.assert_allclose(merged.scatter, centred.swapaxes(1, 2) @ centred, atol=1e-2)
    np.testing.assert_array_equal(merged.highs[..., 0], rows.max(1))
    np.testing.assert_array_equal(merged.lows[..., 0], rows.min(1))


def test_merged_histograms_are_that_of_all_values():
    values = np.random.default_rng(0).standard_normal(3000, np.float32) * np.float32([1e-9, 1, 1e9]).repeat(1000)
    merged, whole = Histogram.of(values[:1000]), Histogram.of(values)
    merged = merged.merged(Histogram.of(values[1000:]))
    points, counts = merged.points()
    np.testing.assert_array_equal(counts, whole.points()[1])
    np.testing.assert_allclose(points.repeat(counts.astype(int)), np.sort(values), rtol=0.008)


@pytest.mark.parametrize(
    "attributes", ["pads=[1,0,2,1], dilations=[2,1]", 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER", strides=[2,3]']
)
def test_patches_times_matrices_is_the_convolution(attributes):
    text = f"(float[2,4,7,6] x) => (float[2,6,?,?] y) {{ y = Conv<group=2, {attributes}>(x, w) }}"
    model, x = build(text, w=(6, 2, 2, 2)), np.random.default_rng(1).normal(1, 1, (2, 4, 7, 6)).astype(np.float32)
    graph = onnx_opt.load(model).graph
    (layer,) = find_layers(graph)
    (moments,) = Probes([layer], find_steps(graph, [layer])).summarize(layer.x, x, [], 0)[0].moments.values()
    moments.settle()
    (y,), weight = run_onnxruntime(model, {"x": x}), layer.matrices()
    np.testing.assert_allclose((moments.mean[:, None] @ weight).ravel(), y.mean((0, 2, 3)), atol=1e-5)
    np.testing.assert_allclose(
        ((moments.scatter @ weight) * weight).sum(1).ravel() / moments.count, y.var((0, 2, 3)), 1e-4
    )
    np.testing.assert_array_equal(layer.stored(weight), layer.weight.values)


@pytest.mark.parametrize("symmetric", [False, True])
def test_the_range_by_error_errs_least(symmetric):
    values = np.random.default_rng(0).laplace(size=200_000).astype(np.float32)
    values[0] = 25

    def error(method):
        affine = Affine.covering(*choose_range(Histogram.of(values), method, symmetric=symmetric), symmetric=symmetric)
        limits, zero = np.iinfo(affine.zero_point.dtype), int(affine.zero_point)
        return np.square(
            np.rint(values / affine.scale).clip(limits.min - zero, limits.max - zero) * affine.scale - values
        ).sum()

    assert error("error") < min(error("minmax"), 1.1 * error("percentile"), 1.1 * error("entropy"))


@pytest.mark.parametrize(("method", "least", "most"), [("minmax", 50, 50), ("percentile", 4, 5), ("entropy", 3, 8)])
def test_only_minmax_follows_a_lone_outlier(method, least, most):
    values = np.random.default_rng(0).standard_normal(250_000, np.float32)
    values[0] = 50
    assert least <= choose_range(Histogram.of(values), method, symmetric=False)[1] <= most


@pytest.mark.parametrize("grid", [Int8Grid, PairedInt8Grid, Int4Grid, SignedInt4Grid, Fp8Grid])
def test_compensated_rounding_lowers_the_error_on_new_data(grid):
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((320, 320)) / np.arange(1, 321)[:, None]
    seen, unseen = (rng.standard_normal((2, 1, 4000, 320)) @ mixing).astype(np.float32)
    weight, moments = rng.standard_normal((1, 320, 48), np.float32), moments_of(seen)
    plain, compensated = (
        np.square(unseen @ (weight - round_weight(weight, grid, feedback=feedback).sample(slice(None)))).sum()
        for feedback in (None, Feedback.of(moments, centred=True))
    )
    assert compensated < plain / 3


def test_the_mean_error_is_what_the_outputs_lose():
    rng = np.random.default_rng(0)
    weight, mean = rng.standard_normal((2, 9, 5), np.float32), rng.standard_normal((2, 9))
    rounded = round_weight(weight, Int8Grid, mean=mean)
    lost = mean[:, None] @ (weight - rounded.sample(slice(None)))
    np.testing.assert_allclose(rounded.mean_error, lost.ravel(), atol=1e-6)


def test_fp8_is_rounded_as_the_type_rounds():
    values = np.random.default_rng(0).standard_normal(20_000, np.float32) * np.geomspace(1e-4, 100, 20_000, dtype="f")
    values = np.concatenate([values, np.arange(-448, 449, dtype="f") / 16]).clip(-448, 448)
    np.testing.assert_array_equal(Fp8Grid(np.ones(1)).round(values), values.astype(FP8).astype(np.float32))


def test_solving_is_least_squares():
    rng = np.random.default_rng(0)
    rows, weight = rng.standard_normal((1, 6000, 300), np.float32), rng.standard_normal((1, 300, 5), np.float32)
    feedback = Feedback.of(moments_of(rows), centred=False)
    found = feedback.solve(rows.swapaxes(1, 2) @ (rows @ weight))
    np.testing.assert_allclose(found * (1 + 2 * feedback.damping), weight, atol=3 * feedback.damping)


def test_the_damping_follows_how_well_correlations_carry_over_to_other_rows():
    rng = np.random.default_rng(0)
    independent = rng.standard_normal((1, 300, 256), np.float32)
    correlated = independent[..., :8] @ rng.standard_normal((8, 256), np.float32) + independent / 100
    by_chance, real = (Feedback.of(moments_of(rows), centred=True).damping for rows in (independent, correlated))
    assert by_chance >= 3
    assert real <= 0.03


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.floats(-12, 12), min_size=2, max_size=4))
def test_merged_channels_are_those_of_all_images(exponents):
    rng = np.random.default_rng(0)
    parts = [(rng.standard_normal((2, 3, 5, 5)) * 10**exponent).astype(np.float32) for exponent in exponents]
    merged, images = Channels.of(parts[0]), np.concatenate(parts)
    for part in parts[1:]:
        merged = merged.merged(Channels.of(part))
    np.testing.assert_array_equal(merged.counts, Channels.of(images).counts)
    np.testing.assert_array_equal(merged.peaks[:, 0], -np.sort(-images.max((2, 3)), 0)[:2].T)
    values, shares = merged.histogram().points()
    assert shares @ values**2 / 3 == pytest.approx(np.square(images, dtype=np.float64).mean(), rel=0.1)
