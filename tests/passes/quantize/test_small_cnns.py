"""Networks of depthwise convolutions, gates and squeeze-and-excite stay accurate, and stay in integers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx_opt
from tests.judge import run_onnxruntime
from tests.quantizing import ACTIVATIONS, build, decibels, kernels, mobile_block, normal_feeds, optimized_sqnr, sqnr

FEEDS = normal_feeds(8, 4, 12, 12)
UNSEEN = normal_feeds(8, 4, 12, 12, count=1, seed=9)[0]


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_unequal_channels_cost_little_and_the_block_runs_on_integers(activation, opset, tmp_path):
    model = mobile_block(activation, opset)
    quantized = onnx_opt.quantize(model, calibration=FEEDS)
    assert {layer.precision for layer in quantized.report.layers} == {"int8"}
    assert min(sqnr(model, quantized, UNSEEN), optimized_sqnr(model, quantized, UNSEEN)) > 24
    found = kernels(quantized, tmp_path)
    # Only the input, the small gate of the excitation and the output are float.
    assert found.count("QuantizeLinear") == 2
    assert not {"HardSwish", "HardSigmoid", "QuickGelu", "Relu", "Clip", "LeakyRelu", "GlobalAveragePool"} & set(found)


@pytest.mark.parametrize("target", ["portable", "cuda", "tensorrt"])
@pytest.mark.parametrize("activation", ["silu", "hardswish"])
def test_a_session_runs_the_block(activation, target, device):
    model = mobile_block(activation, width=16)
    quantized = onnx_opt.quantize(model, calibration=FEEDS, target=target)
    feed = {"x": UNSEEN["x"][:2]}
    (got,) = onnx_opt.Session(quantized, device=device).run(None, feed)
    assert decibels(run_onnxruntime(model, feed)[0], got) > sqnr(model, quantized, feed) - 1 > 22


@pytest.mark.parametrize("excluded", ["stem", "expand", "depthwise", "squeeze", "excite", "project"])
def test_any_layer_can_stay_float_among_scaled_tensors(excluded):
    model = mobile_block("silu")
    quantized = onnx_opt.quantize(model, calibration=FEEDS, exclude=[excluded])
    assert min(sqnr(model, quantized, UNSEEN), optimized_sqnr(model, quantized, UNSEEN)) > 24


def test_onnx_runtime_leaves_a_float_convolution_between_integers_alone(tmp_path):
    body = "a = Conv(x, w) [kept] b = Conv(a, v) c = Conv(b, u) r = Relu(c) y = Conv(r, t)"
    orthogonal = np.linalg.qr(np.random.default_rng(0).standard_normal((4, 4, 4)))[0].astype(np.float32)[
        ..., None, None
    ]
    model = build(
        f"(float[N,4,H,W] x) => (float[N,4,H,W] y) {{ {body} }}", 21, **dict(zip("wvut", orthogonal, strict=True))
    )
    quantized = onnx_opt.quantize(model, calibration=FEEDS, exclude=["kept"])
    assert kernels(quantized, tmp_path).count("QLinearConv") == 2


def test_a_clip_still_clips_scaled_channels():
    sizes = np.geomspace(0.01, 30, 16).astype(np.float32).reshape(-1, 1, 1, 1)
    rng = np.random.default_rng(0)
    first, second = rng.standard_normal((16, 4, 1, 1), np.float32), rng.standard_normal((8, 16, 1, 1), np.float32)
    weights = {
        "w": first * sizes,
        "v": second / np.minimum(sizes, 1).swapaxes(0, 1),
        "low": np.float32(0),
        "high": np.float32(6),
    }
    model = build(
        "(float[N,4,H,W] x) => (float[N,8,H,W] y) { a = Conv(x, w) c = Clip(a, low, high) y = Conv(c, v) }", **weights
    )
    assert optimized_sqnr(model, onnx_opt.quantize(model, calibration=FEEDS), UNSEEN) > 28


def test_a_slow_integer_stem_stays_float():
    body = "[stem] a = Conv(x, w) r = Relu(a) [deep] b = Conv(r, v) s = Relu(b) [last] y = Conv(s, u)"
    model = build(
        f"(float[N,3,H,W] x) => (float[N,8,?,?] y) {{ {body} }}", w=(8, 3, 5, 5), v=(96, 8, 3, 3), u=(8, 96, 1, 1)
    )
    layers = onnx_opt.quantize(model, calibration=normal_feeds(1, 3, 48, 48)).report.layers
    assert {layer.name: layer.reason for layer in layers} == {
        "stem": "it is slower in integers",
        "deep": None,
        "last": None,
    }


STEPS = {
    "conv": "{y} = Conv<pads=[1,1,1,1]>({x}, dense{i})",
    "depthwise": "{y} = Conv<group=8, pads=[1,1,1,1]>({x}, thin{i})",
    "add": "{y} = Add({x}, {other})",
    "double": "{y} = Add({x}, {x})",
    "join": "{y}_both = Concat<axis=1>({x}, {other}) {y} = Conv({y}_both, wide{i})",
    "swap": "{y}_a, {y}_b = Split<axis=1>({x}) {y} = Concat<axis=1>({y}_b, {y}_a)",
    "max": "{y} = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({x})",
    "resize": "{y}_s = AveragePool<kernel_shape=[2,2], strides=[2,2]>({x}) {y} = Resize({y}_s, , twice)",
    "excite": "{y}_m = GlobalAveragePool({other}) {y}_c = Conv({y}_m, point{i}) {y}_g = Sigmoid({y}_c) "
    "{y} = Mul({y}_g, {x})",
    "float": "{y} = Tanh({x})",
    **ACTIVATIONS,
}


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    steps=st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9)), min_size=2, max_size=7),
    target=st.sampled_from(["portable", "portable", "cuda", "tensorrt"]),
    exposed=st.integers(0, 14),
)
def test_any_network_of_such_steps_is_right(steps, target, exposed):
    rng = np.random.default_rng(len(steps))
    sizes = rng.permutation(np.geomspace(0.1, 1, 8)).astype(np.float32).reshape(-1, 1, 1, 1)
    weights = {"first": rng.standard_normal((8, 4, 1, 1), np.float32) * sizes, "twice": np.float32([1, 1, 2, 2])}
    weights |= {"last": rng.standard_normal((8, 8, 1, 1), np.float32) / sizes.swapaxes(0, 1)}
    body = ["t0 = Conv(x, first)"]
    for i, (name, other) in enumerate(steps):
        body.append(STEPS[name].format(x=f"t{i}", y=f"t{i + 1}", other=f"t{other % (i + 1)}", i=i))
        shapes = {"dense": (8, 8, 3, 3), "thin": (8, 1, 3, 3), "wide": (8, 16, 1, 1), "point": (8, 8, 1, 1)}
        weights |= {f"{kind}{i}": shape for kind, shape in shapes.items() if f"{kind}{i}" in body[-1]}
    also = f", float[N,8,?,?] t{exposed}" if exposed <= len(steps) else ""
    text = f"(float[N,4,12,12] x) => (float[N,8,?,?] y{also}) {{ {' '.join(body)} y = Conv(t{len(steps)}, last) }}"
    model = build(text, **weights, zero=np.float32(0), six=np.float32(6))
    quantized = onnx_opt.quantize(model, calibration=FEEDS, target=target, include=["Conv"])
    assert min(sqnr(model, quantized, UNSEEN), optimized_sqnr(model, quantized, UNSEEN)) > 22


def flat_images(count, seed):
    """Most of each is one colour, which rounds alike all over."""
    rng = np.random.default_rng(seed)
    spots = rng.choice(np.float32([-1, 1]), (count, 4, 12, 12)) * (rng.random((count, 1, 12, 12)) < 0.02)
    return {"x": 5 * spots + np.float32([0.31, -0.17, 0.52, 0.09]).reshape(4, 1, 1)}


def test_biases_take_up_the_error_that_all_images_share(monkeypatch):
    body = "a = Conv(x, w) r = Relu(a) b = Conv(r, v) s = Relu(b) y = Conv(s, u)"
    model = build(
        f"(float[N,4,H,W] x) => (float[N,8,H,W] y) {{ {body} }}", w=(8, 4, 1, 1), v=(8, 8, 1, 1), u=(8, 8, 1, 1)
    )
    feeds, unseen = [flat_images(4, seed) for seed in range(8)], flat_images(16, 9)
    corrected = sqnr(model, onnx_opt.quantize(model, calibration=feeds, include=["*"]), unseen)
    monkeypatch.setattr("onnx_opt.quantization.candidates.bias_corrections", lambda *arguments: {})
    assert corrected > sqnr(model, onnx_opt.quantize(model, calibration=feeds, include=["*"]), unseen) + 6
