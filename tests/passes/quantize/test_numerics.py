"""Statistics, ranges and rounding, each against a direct computation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx_opt
from onnx_opt.passes.quantize.algorithms.ranges import Affine, choose_range
from onnx_opt.passes.quantize.algorithms.rounding import Feedback, round_weight
from onnx_opt.passes.quantize.calibration.probes import Probes
from onnx_opt.passes.quantize.calibration.statistics import Histogram, Moments
from onnx_opt.passes.quantize.formats.grids import Int4Grid, Int8Grid, PairedInt8Grid
from onnx_opt.passes.quantize.layers import find_layers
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
    merged.add(Histogram.of(values[1000:]))
    points, counts = merged.points()
    np.testing.assert_array_equal(counts, whole.points()[1])
    np.testing.assert_allclose(points.repeat(counts.astype(int)), np.sort(values), rtol=0.008)


@pytest.mark.parametrize(
    "attributes", ["pads=[1,0,2,1], dilations=[2,1]", 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER", strides=[2,3]']
)
def test_patches_times_matrices_is_the_convolution(attributes):
    text = f"(float[2,4,7,6] x) => (float[2,6,?,?] y) {{ y = Conv<group=2, {attributes}>(x, w) }}"
    model, x = build(text, w=(6, 2, 2, 2)), np.random.default_rng(1).normal(1, 1, (2, 4, 7, 6)).astype(np.float32)
    (layer,) = find_layers(onnx_opt.load(model).graph)
    (moments,) = Probes([layer]).summarize(layer.x, x, [], np.random.default_rng(0)).moments.values()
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


@pytest.mark.parametrize(
    "fit",
    [
        lambda part, columns: Int8Grid.fit(part),
        lambda part, columns: PairedInt8Grid.fit(part),
        lambda part, columns: Int4Grid.fit(part, np.ones(part.shape[:2]), np.dtype("float32")),
    ],
)
def test_compensated_rounding_lowers_the_error_on_new_data(fit):
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((160, 160)) / np.arange(1, 161)[:, None]
    seen, unseen = (rng.standard_normal((2, 1, 2000, 160)) @ mixing).astype(np.float32)
    weight, moments = rng.standard_normal((1, 160, 48), np.float32), moments_of(seen)
    plain, compensated = (
        np.square(unseen @ (weight - round_weight(weight, fit, feedback=feedback).sample(slice(None)))).sum()
        for feedback in (None, Feedback.of(moments, moments.variance, centred=True))
    )
    assert compensated < plain / 3


def test_the_mean_error_is_what_the_outputs_lose():
    rng = np.random.default_rng(0)
    weight, mean = rng.standard_normal((2, 9, 5), np.float32), rng.standard_normal((2, 9))
    rounded = round_weight(weight, lambda part, columns: Int8Grid.fit(part), mean=mean)
    lost = mean[:, None] @ (weight - rounded.sample(slice(None)))
    np.testing.assert_allclose(rounded.mean_error, lost.ravel(), atol=1e-6)
