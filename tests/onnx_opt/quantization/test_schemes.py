"""Each scheme gives valid ONNX that is close to the float model, in ONNX Runtime and in a Session."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx_opt
from models import BUILDERS
from onnx_opt.rewriter import Constant
from tests.judge import run_onnxruntime
from tests.quantizing import build, decibels, mlp, nodes, normal_feeds, residual_cnn, sqnr

LEAST_DB = {"int8": 32, "int8-dynamic": 35, "int4": 18, "fp8": 24}
schemes = pytest.mark.parametrize("scheme", LEAST_DB)


def matrices(model):
    constants = {t for node in model.graph.walk() for t in node.inputs if isinstance(t, Constant)}
    return [constant for constant in constants if constant.size >= 1024]


@schemes
@pytest.mark.parametrize("target", ["portable", "cuda"])
@pytest.mark.parametrize(("make", "shape"), [(mlp, (4, 32, 64)), (residual_cnn, (2, 3, 24, 24))])
def test_a_session_agrees_with_onnx_runtime(scheme, target, make, shape):
    model, (feed,) = make(), normal_feeds(*shape, count=1, seed=9)
    quantized = onnx_opt.quantize(model, scheme=scheme, target=target, calibration=normal_feeds(*shape))
    theirs = sqnr(model, quantized, feed)
    ours = decibels(run_onnxruntime(model, feed)[0], onnx_opt.Session(quantized).run(None, feed)[0])
    assert theirs > LEAST_DB[scheme] - 2
    assert ours > theirs - 1
    assert quantized.report.sqnr_db == pytest.approx(theirs, abs=2)
    assert all(weight.dtype.itemsize == 1 for weight in matrices(quantized))


@pytest.mark.parametrize(
    ("scheme", "make", "shape"), [("int8", residual_cnn, (2, 3, 12, 12)), *((s, mlp, (2, 16, 64)) for s in LEAST_DB)]
)
def test_the_gpu_agrees_with_onnx_runtime(scheme, make, shape, gpu):
    model, feeds = make(), normal_feeds(*shape)
    device = gpu if make is residual_cnn else "cpu"  # one model is enough to show that calibration works there
    quantized = onnx_opt.quantize(model, scheme=scheme, target="cuda", calibration=feeds, device=device)
    got = onnx_opt.Session(quantized, device=gpu).run(None, feeds[3])[0]
    theirs = sqnr(model, quantized, feeds[3])
    assert decibels(run_onnxruntime(model, feeds[3])[0], got) > theirs - 1 > LEAST_DB[scheme] - 5


@pytest.mark.parametrize("name", ["inception", "resnext", "dpn", "nasnet", "unet", "yolo", "dlrm", "llama"])
@pytest.mark.parametrize(("scheme", "target"), [("int8", "portable"), ("int8", "cuda"), ("int4", "portable")])
def test_model_families_need_no_edits(name, scheme, target):
    model, feeds = BUILDERS[name]()
    quantized = onnx_opt.quantize(model, scheme=scheme, target=target, calibration=[*feeds, feeds[0]])
    assert sqnr(model, quantized, feeds[0]) > 15


@schemes
@pytest.mark.parametrize(
    ("product", "weight", "addend"),
    [
        ("y = Gemm(x, w, c)", (64, 32), (32,)),
        ("y = Gemm<transB=1, alpha=0.5, beta=-3.0>(x, w, c)", (32, 64), (1, 32)),
        ("y = Gemm<transA=1, beta=2.0>(x, w, c)", (64, 32), (64, 32)),
        ("y = Gemm<beta=0.0>(x, w, c)", (64, 32), (64, 1)),
        ("t = Transpose(w) p = MatMul(x, t) y = Add(c, p)", (32, 64), (32,)),
        ("p = MatMul(x, w) y = Add(p, c)", (64, 32), (64, 1)),
    ],
)
def test_every_form_of_product(scheme, product, weight, addend):
    model = build(f"(float[64,64] x) => (float[64,32] y) {{ {product} }}", w=weight, c=addend)
    quantized = onnx_opt.quantize(model, scheme=scheme, calibration=normal_feeds(64, 64))
    assert sqnr(model, quantized, normal_feeds(64, 64, seed=9)[0]) > LEAST_DB[scheme]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    rank=st.integers(1, 3),
    groups=st.sampled_from([1, 2, 6]),
    kernel=st.integers(1, 3),
    stride=st.integers(1, 2),
    padding=st.sampled_from(["explicit", "VALID", "SAME_UPPER", "SAME_LOWER"]),
    op=st.sampled_from(["Conv", "Conv", "ConvTranspose"]),
    target=st.sampled_from(["portable", "tensorrt"]),
)
def test_every_form_of_convolution(rank, groups, kernel, stride, padding, op, target):
    explicit = padding == "explicit" or op == "ConvTranspose"
    pads = f"pads={[kernel - 1] * rank + [0] * rank}, dilations={[2] * rank}" if explicit else f'auto_pad="{padding}"'
    shape, free = (3, 6, *[7] * rank), ",".join("?" * (rank + 2))
    node = f"y = {op}<group={groups}, strides={[stride] * rank}, {pads}>(x, w, b)"
    text = f"(float[{free}] x) => (float[{free}] y) {{ {node} }}"
    model = build(text, w=(6, 6 // groups, *[kernel] * rank), b=(6,))
    quantized = onnx_opt.quantize(model, calibration=normal_feeds(*shape, count=16), target=target)
    assert sqnr(model, quantized, normal_feeds(*shape)[0]) > 32


@schemes
def test_a_half_precision_model_keeps_its_types(scheme):
    text = (
        "(float16[N,8,8,64] x) => (float16[N,8,8,32] y) { a = Conv(x, k) r = Relu(a) p = MatMul(r, w) y = Add(p, b) }"
    )
    rng = np.random.default_rng(0)
    shapes = {"k": (8, 8, 1, 1), "w": (64, 32), "b": (32,)}
    model = build(text, **{name: (rng.standard_normal(shape) / 4).astype(np.float16) for name, shape in shapes.items()})
    feeds = normal_feeds(2, 8, 8, 64, dtype=np.float16)
    assert sqnr(model, onnx_opt.quantize(model, scheme=scheme, calibration=feeds), feeds[3]) > LEAST_DB[scheme]


@pytest.mark.parametrize(("scheme", "opset"), [("int8", 13), ("int8-dynamic", 13), ("fp8", 19), ("int4", 21)])
def test_the_opset_is_raised_and_the_argument_unchanged(scheme, opset):
    model, feeds = onnx_opt.load(mlp(opset=9)), normal_feeds(4, 32, 64)
    before = model.to_proto()
    quantized = onnx_opt.quantize(model, scheme=scheme, calibration=feeds)
    assert (quantized.opset, model.to_proto()) == (opset, before)
    assert f"from 9 to {opset}" in quantized.report.notes[0]
    assert sqnr(before, quantized, feeds[3]) > LEAST_DB[scheme] - 2


@pytest.mark.parametrize("normalized", [False, True])
def test_outlier_channels_are_smoothed(normalized):
    gain, shift = np.ones(64, np.float32), np.zeros(64, np.float32)
    gain[3], shift[7] = 200, 500
    first = "s = LayerNormalization(x, g, h)" if normalized else "m = Mul(x, g) a = Add(m, h) s = Abs(a)"
    weight = np.random.default_rng(0).standard_normal((64, 32), np.float32) / (gain + shift)[:, None]
    text = f"(float[N,64] x) => (float[N,32] y, float[N,32] z) {{ {first} y = MatMul(s, w) z = MatMul(s, v) }}"
    model, feeds = build(text, g=gain, h=shift, w=weight, v=weight[:, ::-1]), normal_feeds(128, 64)
    quantized = onnx_opt.quantize(model, calibration=feeds)
    assert sqnr(model, quantized, feeds[3]) > 33
    (quantizer,) = nodes(quantized, "QuantizeLinear")
    assert quantizer.inputs[0].producer.op == ("LayerNormalization" if normalized else "Mul")


@pytest.mark.parametrize(("scheme", "copies"), [("int8-dynamic", None), ("int4", 1), ("fp8", 2)])
def test_a_tied_table_is_stored_once_where_it_can_be(scheme, copies):
    body = "e = Gather(table, x) a = MatMul(e, w) r = Relu(a) t = Transpose(table) y = MatMul(r, t)"
    model = build(f"(int64[N,L] x) => (float[N,L,300] y) {{ {body} }}", table=(300, 64), w=(64, 64))
    feeds = [{"x": np.random.default_rng(seed).integers(0, 300, (4, 32))} for seed in range(8)]
    quantized = onnx_opt.quantize(model, scheme=scheme, calibration=feeds)
    tables = [weight for weight in matrices(quantized) if weight.size == 300 * 64]
    assert all(table.dtype.itemsize == 1 for table in tables)
    assert copies in (None, len(tables))
    assert sqnr(model, quantized, feeds[3]) > LEAST_DB[scheme] - 2


@schemes
def test_a_weight_of_several_layers_is_stored_once(scheme):
    body = "a = MatMul(x, w) r = Relu(a) s = Mul(r, r) y = MatMul(s, w)"
    model, feeds = build(f"(float[N,64] x) => (float[N,64] y) {{ {body} }}", w=(64, 64)), normal_feeds(128, 64)
    quantized = onnx_opt.quantize(model, scheme=scheme, calibration=feeds)
    assert len(matrices(quantized)) == 1
    assert sqnr(model, quantized, feeds[0]) > LEAST_DB[scheme] - 7


BRANCHES = """(float[N,64] x, bool c) => (float[N,64] y) { y = If(c) <
    then_branch = t () => (float[N,64] a) { a = MatMul(x, w) },
    else_branch = e () => (float[N,64] b) { r = Relu(x) b = MatMul(r, v) }> }"""


def test_a_branch_that_no_feed_takes_keeps_float_inputs():
    model = build(BRANCHES, w=(64, 64), v=(64, 64))
    feeds = [feed | {"c": np.array(True)} for feed in normal_feeds(64, 64)]
    quantized = onnx_opt.quantize(model, calibration=feeds)
    assert sorted(layer.precision for layer in quantized.report.layers) == ["int8", "int8 weights"]
    assert "no feed reached 1 layers" in quantized.report.notes[0]
    assert all(sqnr(model, quantized, feeds[3] | {"c": np.array(taken)}) > 32 for taken in (True, False))


def test_a_loop_s_carried_value_is_calibrated():
    body = (
        "b (int64 i, bool c, float[N,64] h) => (bool d, float[N,64] n) { d = Identity(c) p = MatMul(h, w) n = Tanh(p) }"
    )
    model = build(f"(float[N,64] x, int64 k) => (float[N,64] y) {{ y = Loop(k, , x) <body = {body}> }}", w=(64, 64))
    feeds = [feed | {"k": np.array(3)} for feed in normal_feeds(64, 64)]
    quantized = onnx_opt.quantize(model, calibration=feeds)
    assert [layer.precision for layer in quantized.report.layers] == ["int8"]
    assert sqnr(model, quantized, feeds[3]) > 24


@schemes
@pytest.mark.parametrize("make", [mlp, residual_cnn])
def test_a_tensor_that_is_always_zero_gets_a_valid_scale(scheme, make):
    model, feed = make(), {"x": np.zeros((1, 3, 8, 64) if make is residual_cnn else (1, 3, 64), np.float32)}
    quantized = onnx_opt.quantize(model, scheme=scheme, calibration=[feed] * 2)
    scales = [node.inputs[1] for node in nodes(quantized, "DequantizeLinear")]
    scales = [(scale.producer.inputs[0] if scale.producer else scale).values for scale in scales]
    assert all((scale > 0).all() and np.isfinite(scale).all() for scale in scales)
    assert sqnr(model, quantized, feed) > LEAST_DB[scheme] - 2


def test_the_bias_of_a_dead_channel_fits_32_bits():
    weight = np.random.default_rng(0).standard_normal((8, 8, 1, 1), np.float32)
    weight[:4] *= 1e-20
    model = build(
        "(float[N,8,4,4] x) => (float[N,8,4,4] y) { y = Conv(x, w, b) }", w=weight, b=np.full(8, 9, "float32")
    )
    feeds = normal_feeds(4, 8, 4, 4)
    assert sqnr(model, onnx_opt.quantize(model, calibration=feeds), feeds[0]) > 40


def test_dynamic_quantization_keeps_rows_apart():
    model, (feed,) = mlp(), normal_feeds(2, 8, 64, count=1)
    feed["x"][0] *= 1000
    feed["x"][1, 0] = 0
    quantized = onnx_opt.quantize(model, scheme="int8-dynamic")
    assert decibels(run_onnxruntime(model, feed)[0][1], run_onnxruntime(quantized, feed)[0][1]) > 33
