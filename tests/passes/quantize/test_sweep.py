"""Rounding layer by layer, on the inputs that the quantized layers before produce, and on either device."""

from unittest.mock import Mock

import numpy as np
import pytest

import onnx_opt
from onnx_opt.passes.quantize.algorithms.sweep import _DriftSums
from onnx_opt.quantization.runner import workspace_on
from onnx_opt.rewriter import Constant
from tests.quantizing import build, nodes, normal_feeds, sqnr

FEEDS = normal_feeds(256, 64, count=8)


def residual_mlp(biased=False):
    product = "Gemm({}, {}, b)" if biased else "MatMul({}, {})"
    body = "".join(
        f"u{i} = {product.format(f'x{i}', f'w{i}')} t{i} = Tanh(u{i}) d{i} = {product.format(f't{i}', f'v{i}')} "
        f"x{i + 1} = Add(x{i}, d{i}) "
        for i in range(4)
    )
    weights = {f"{name}{i}": (64, 64) for name in "wv" for i in range(4)}
    return build(f"(float[N,64] x) => (float[N,64] x4) {{ x0 = Neg(x) {body} }}", 21, **weights, b=(64,))


@pytest.mark.parametrize("biased", [False, True])
def test_later_layers_make_up_for_earlier_ones(biased):
    model, (unseen,) = residual_mlp(biased), normal_feeds(512, 64, count=1, seed=9)
    calibration = onnx_opt.calibrate(model, FEEDS)
    calibration._record.samples.pop()  # without all its feeds, it can give only the float model's statistics
    in_order, apart = (onnx_opt.quantize(model, scheme="int4", calibration=each) for each in (FEEDS, calibration))
    assert sqnr(model, in_order, unseen) > sqnr(model, apart, unseen) + 1


def test_one_huge_row_does_not_decide_the_rounding():
    model, (unseen,) = residual_mlp(), normal_feeds(512, 64, count=1, seed=9)
    spiked = [{"x": feed["x"] * np.where(np.arange(256), 1, 1000).astype(np.float32)[:, None]} for feed in FEEDS]
    clean, found = (
        sqnr(model, onnx_opt.quantize(model, scheme="int4", calibration=x), unseen) for x in (FEEDS, spiked)
    )
    assert found > clean - 0.5


@pytest.mark.parametrize(("target", "dtype"), [("portable", "float16"), ("cuda", "float16"), ("tensorrt", "float32")])
def test_the_scales_of_blocks_are_stored_in_16_bits(target, dtype):
    quantized = onnx_opt.quantize(residual_mlp(), scheme="int4", target=target)
    scales = [node.inputs[1] for node in nodes(quantized, "DequantizeLinear")]
    assert {(each if isinstance(each, Constant) else each.producer.inputs[0]).dtype.name for each in scales} == {dtype}


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_scales_that_float16_cannot_hold_stay_wide(size):
    weight = np.random.default_rng(0).standard_normal((64, 64), np.float32) * np.float32(size)
    model = build("(float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", 21, w=weight)
    assert sqnr(model, onnx_opt.quantize(model, scheme="int4", calibration=FEEDS), FEEDS[3]) > 20


def test_long_work_shows_progress():
    steps = []
    onnx_opt.quantize(residual_mlp(), scheme="int4", calibration=FEEDS, progress=steps.append)
    assert [step for step in steps if step.startswith("rounding")] == [
        f"rounding: {i} of 8 layers" for i in range(1, 9)
    ]


@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8"])
def test_the_gpu_rounds_as_well_as_the_cpu(scheme, gpu):
    model, feeds = residual_mlp(biased=True), normal_feeds(64, 64, count=8)
    here, there = (onnx_opt.quantize(model, scheme=scheme, calibration=feeds, device=each) for each in ("cpu", gpu))
    assert sqnr(model, there, feeds[3]) == pytest.approx(sqnr(model, here, feeds[3]), abs=0.5)


@pytest.mark.parametrize("outputs", [3, 40])
def test_the_drift_is_the_same_whenever_the_weights_are_applied(outputs, device):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((2, 1, 8, outputs), np.float32)
    plain, residual = (Mock(matrices=Mock(return_value=weight)) for weight in weights)
    rows, drift = rng.standard_normal((2, 30, 8), np.float32)
    skipped = rng.standard_normal((30, outputs), np.float32)
    with workspace_on(device) as workspace:
        sums = _DriftSums([plain, residual], workspace)
        for part in (slice(0, 11), slice(11, 30)):
            sums.add(rows[part], drift[part], {residual: skipped[part]})
        found = sums.finish(30)
    for layer, errors in ((plain, drift @ weights[0, 0]), (residual, drift @ weights[1, 0] + skipped)):
        np.testing.assert_allclose(found[layer].sums, rows.T @ errors, atol=1e-4)
        np.testing.assert_allclose(found[layer].mean, errors.mean(0), atol=1e-5)
