"""The gradients that rank the layers, against differences of the operators themselves."""

import numpy as np
import pytest

import onnx_opt
from onnx_opt.passes.quantize.algorithms.gradients import Call, gradient_of
from onnx_opt.passes.quantize.workspace import HOST
from onnx_opt.rewriter import Constant
from tests.quantizing import build, normal_feeds, precisions, sqnr

IMAGE, ROWS, HEADS = (2, 4, 6, 6), (2, 5, 8), (2, 4, 5, 8)
ANGLES = np.random.default_rng(0).uniform(0, 6, (2, 5, 4)).astype(np.float32)
CASES = [
    ("y = Div(a, b)", {"a": ROWS, "b": np.float32([2, 3, 4, 5, 6, 7, 8, 9])}),
    ("y = Sub(a, b)", {"a": ROWS, "b": (5, 1)}),
    ("y = Mul(a, b)", {"a": (1, 8), "b": ROWS}),
    ("y = Gelu(a)", {"a": ROWS}),
    ("y = Softmax<axis=1>(a)", {"a": ROWS}),
    ("y = LogSoftmax(a)", {"a": ROWS}),
    ("y = Transpose<perm=[1,2,0]>(a)", {"a": ROWS}),
    ("y = Concat<axis=-1>(a, b)", {"a": ROWS, "b": (2, 5, 3)}),
    ("y, z = Split<axis=2, num_outputs=2>(a)", {"a": ROWS}),
    ("y = Gather<axis=1>(a, i)", {"a": ROWS, "i": np.int64([1, 1, -1])}),
    ("y = Pad(a, i)", {"a": (3, 4), "i": np.int64([1, 0, 0, 2])}),
    ("y = ReduceMean<keepdims=0>(a, i)", {"a": ROWS, "i": np.int64([1])}),
    ("y = ReduceMax(a, i)", {"a": ROWS, "i": np.int64([2])}),
    ("y = MatMul(a, b)", {"a": HEADS, "b": (4, 8, 3)}),
    ("y = Gemm<transA=1, transB=1, alpha=2.0, beta=3.0>(a, b, c)", {"a": (8, 5), "b": (3, 8), "c": (3,)}),
    ("y = Conv<group=2, strides=[2,1], pads=[1,0,2,1], dilations=[1,2]>(a, w)", {"a": IMAGE, "w": (6, 2, 3, 2)}),
    ("y = Conv<group=4>(a, w)", {"a": IMAGE, "w": (4, 1, 3, 3)}),
    ("y = ConvTranspose<group=2, strides=[2,2], pads=[1,1,1,1]>(a, w)", {"a": IMAGE, "w": (4, 3, 4, 4)}),
    ("y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(a)", {"a": IMAGE}),
    ("y = AveragePool<kernel_shape=[2,2]>(a)", {"a": IMAGE}),
    ("y = LayerNormalization(a, w)", {"a": ROWS, "w": (8,)}),
    ("y = RMSNormalization(a, w)", {"a": ROWS, "w": (8,)}),
    ("y = GroupNormalization<num_groups=2>(a, w, v)", {"a": IMAGE, "w": (4,), "v": (4,)}),
    ("y = InstanceNormalization(a, w, v)", {"a": IMAGE, "w": (4,), "v": (4,)}),
    ("y = RotaryEmbedding(a, w, v)", {"a": HEADS, "w": np.cos(ANGLES), "v": np.sin(ANGLES)}),
    ("y = Attention<is_causal=1>(a, b, c)", {"a": HEADS, "b": (2, 2, 5, 8), "c": (2, 2, 5, 8)}),
    ("y = Attention<q_num_heads=2, kv_num_heads=2>(a, b, c)", {"a": ROWS, "b": ROWS, "c": ROWS}),
]


@pytest.mark.parametrize(("text", "operands"), CASES)
def test_a_gradient_predicts_the_effect_of_a_small_change(text, operands):
    rng = np.random.default_rng(1)
    values = {k: rng.standard_normal(v, np.float32) if isinstance(v, tuple) else v for k, v in operands.items()}
    (node,) = onnx_opt.load(build(f"() => (float y) {{ {text} }}", 23, **values)).graph.nodes
    assert all(isinstance(tensor, Constant) for tensor in node.inputs)
    inputs = list(values.values())
    outputs = Call(node, inputs, (), (), HOST).rerun({})
    direction = rng.standard_normal(outputs[0].shape, np.float32)
    call = Call(node, inputs, outputs, [direction, *[None] * (len(outputs) - 1)], HOST)
    for position in [at for at, name in enumerate(values) if name in "abc"]:
        change = rng.standard_normal(inputs[position].shape, np.float32) / 1000
        above, below = (call.rerun({position: inputs[position] + each})[0] for each in (change, -change))
        effect = (direction * (above - below)).sum() / 2
        assert (gradient_of(call, position) * change).sum() == pytest.approx(effect, rel=0.02, abs=1e-5)


def chain(layers, width, amplified, between="r{i} = Tanh(p{i})"):
    """Residual layers, of which one adds ten times as much to the output as each other."""
    body = "".join(
        f"[layer{i}] p{i} = MatMul(x, w{i}) {between.format(i=i)} s{i} = Mul(r{i}, g{i}) " for i in range(layers)
    )
    total = f"y = Sum({', '.join(f's{i}' for i in range(layers))})"
    weights = {f"w{i}": (width, width) for i in range(layers)}
    gains = {f"g{i}": np.float32(10 if i == amplified else 1) for i in range(layers)}
    return build(f"(float[N,{width}] x) => (float[N,{width}] y) {{ {body} {total} }}", 21, **weights, **gains)


@pytest.mark.parametrize("between", ["r{i} = Tanh(p{i})", "r{i} = LpNormalization(p{i})"])
def test_one_pass_ranks_the_layers_as_one_run_for_each_would(between):
    """LpNormalization has no rule."""
    model, feeds, steps = chain(6, 64, 4, between), normal_feeds(64, 64), []
    report = onnx_opt.quantize(model, calibration=feeds, progress=steps.append).report
    assert report.layers[0].name == "layer4"
    assert sum(step.startswith("checking") for step in steps) == 1
    for layer in report.layers[:2]:
        alone = onnx_opt.quantize(model, calibration=feeds, include=[layer.name]).report.sqnr_db
        assert layer.estimated_sqnr_db == pytest.approx(alone, abs=3)


def test_int4_gives_eight_bits_to_the_layer_that_matters():
    model, feeds = chain(14, 64, 9), normal_feeds(128, 64)
    mixed, narrow = (onnx_opt.quantize(model, scheme="int4", calibration=feeds, include=each) for each in ((), "*"))
    assert {name for name, precision in precisions(mixed).items() if precision != "int4 weights"} == {"layer9"}
    assert sqnr(model, mixed, feeds[3]) > sqnr(model, narrow, feeds[3]) + 6


def test_int4_widens_one_part_of_a_merged_projection():
    body = "p = MatMul(x, w) a, b = Split<axis=1>(p, sizes) t = Tanh(b) y = Tanh(a) z = MatMul(t, v)"
    weights = {"w": (64, 1024), "v": (64, 64), "sizes": np.int64([960, 64])}
    model = build(f"(float[N,64] x) => (float[N,960] y, float[N,64] z) {{ {body} }}", 21, **weights)
    feeds = normal_feeds(128, 64)
    quantized = onnx_opt.quantize(model, scheme="int4", calibration=feeds, exclude=["z"])
    assert precisions(quantized)["p"] == "int4 and int8 weights"
    assert quantized.report.output_sqnr_db["z"] > 35 > quantized.report.output_sqnr_db["y"]
    assert sqnr(model, quantized, feeds[3]) == pytest.approx(quantized.report.sqnr_db, abs=0.1)


def test_int8_keeps_float_inputs_for_the_layer_with_rare_huge_rows():
    layers = "".join(f"[layer{i}] p{i} = MatMul(x, w{i}) " for i in range(12))
    results = ", ".join(f"p{i}" for i in range(12))
    body = f"{layers} c = Pow(x, seven) [spiky] q = MatMul(c, v) t = Tanh(q) y = Sum(t, {results})"
    weights = {f"w{i}": np.random.default_rng(i).standard_normal((128, 128), np.float32) / 40 for i in range(12)}
    model = build(
        f"(float[N,128] x) => (float[N,128] y) {{ {body} }}", **weights, v=weights["w0"] / 8, seven=np.float32(7)
    )
    quantized = onnx_opt.quantize(model, calibration=normal_feeds(128, 128))
    assert {name for name, precision in precisions(quantized).items() if precision != "int8"} == {"spiky"}
    assert precisions(quantized)["spiky"] == "int8 weights"
    assert not quantized.report.notes
