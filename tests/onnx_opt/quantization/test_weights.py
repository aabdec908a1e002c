"""Every large weight is quantized, or the report says why not."""

import numpy as np
import pytest

import onnx_opt
from onnx_opt.rewriter import Constant
from tests.judge import run_onnxruntime
from tests.quantizing import build, decibels, normal_feeds, optimized_sqnr, sqnr

ROWS = normal_feeds(32, 64)


def draw(*shape, dtype=np.float32):
    return (np.random.default_rng(shape).standard_normal(shape) / 8).astype(dtype)


def largest_float(model):
    constants = [tensor for node in model.graph.walk() for tensor in node.inputs if isinstance(tensor, Constant)]
    return max(constant.size for constant in constants if constant.dtype.kind == "f")


ON_INTEGER_KERNELS = {
    "behind a cast": ("f = Cast<to=1>(w) y = MatMul(x, f)", 2, draw(64, 1024, dtype=np.float16)),
    "first operand": ("c = Transpose(x) y = MatMul(w, c)", 2, draw(256, 64)),
    "first operand of a batch": ("c = Reshape(x, shape) y = MatMul(w, c)", 3, draw(256, 64)),
    "einsum": ('y = Einsum<equation="nk, ok -> no">(x, w)', 2, draw(256, 64)),
    "einsum, weight first": ('y = Einsum<equation="ko,...k->...o">(w, x)', 2, draw(64, 256)),
}
STORED_AS_INTEGERS = {
    "three axes": ("y = MatMul(x, w)", 3, draw(4, 64, 64)),
    "gemm's first operand": ("y = Gemm<transB=1>(w, x)", 2, draw(256, 64)),
    "einsum with heads": ('y = Einsum<equation="nk,hko->nho">(x, w)', 3, draw(4, 64, 64)),
    "einsum, transposed result": ('y = Einsum<equation="nk,ok->on">(x, w)', 2, draw(256, 64)),
    "lstm": ("s = Reshape(x, steps) y = LSTM<hidden_size=64>(s, w, w)", 4, draw(1, 256, 64)),
    "gru": ('s = Reshape(x, steps) y = GRU<hidden_size=64, direction="bidirectional">(s, w, w)', 4, draw(2, 192, 64)),
}


def model_of(body, rank, weight):
    constants = {"shape": np.int64([2, 64, 16]), "steps": np.int64([8, 4, 64])}
    return build(f"(float[32,64] x) => (float[{','.join('?' * rank)}] y) {{ {body} }}", 21, w=weight, **constants)


@pytest.mark.parametrize(("scheme", "least_db"), [("int8", 32), ("int4", 19), ("int8-dynamic", 32), ("fp8", 24)])
@pytest.mark.parametrize("case", [*ON_INTEGER_KERNELS, *STORED_AS_INTEGERS])
def test_a_weight_in_any_place_is_quantized(case, scheme, least_db):
    body, rank, weight = (ON_INTEGER_KERNELS | STORED_AS_INTEGERS)[case]
    model = model_of(body, rank, weight)
    quantized = onnx_opt.quantize(model, scheme=scheme, calibration=ROWS)
    assert (quantized.report.quantized_share, largest_float(quantized) < weight.size / 8) == (1, True)
    assert min(sqnr(model, quantized, ROWS[3]), optimized_sqnr(model, quantized, ROWS[3])) > least_db
    if scheme == "int8":
        assert {layer.precision for layer in quantized.report.layers} == {
            "int8" if case in ON_INTEGER_KERNELS else "int8 weights"
        }


@pytest.mark.parametrize("target", ["portable", "cuda"])
@pytest.mark.parametrize("case", ["first operand", "three axes", "lstm"])
def test_a_session_runs_such_weights(case, target, device):
    model = model_of(*(ON_INTEGER_KERNELS | STORED_AS_INTEGERS)[case])
    session = onnx_opt.Session(onnx_opt.quantize(model, calibration=ROWS, target=target), device=device)
    assert decibels(run_onnxruntime(model, ROWS[3])[0], session.run(None, ROWS[3])[0]) > 32


@pytest.mark.parametrize("target", ["portable", "tensorrt"])
def test_a_table_that_is_the_transposed_head_is_quantized(target):
    body = "table = Transpose(head) e = Gather(table, x) h = MatMul(e, w) t = Tanh(h) y = MatMul(t, head)"
    model = build(f"(int64[2,16] x) => (float[2,16,512] y) {{ {body} }}", w=(64, 64), head=(64, 512))
    feeds = [{"x": np.random.default_rng(seed).integers(0, 512, (2, 16))} for seed in range(8)]
    quantized = onnx_opt.quantize(model, scheme="int4", calibration=feeds, target=target)
    assert quantized.report.weight_bytes_after < 1.3 * 64 * 512
    assert optimized_sqnr(model, quantized, feeds[3]) > 17


@pytest.mark.parametrize("ir_version", [3, 7])
def test_an_old_model_that_lists_its_weights_as_inputs_is_quantized(ir_version):
    model = build(
        "(float[N,64] x, float[64,64] w, float[64] b) => (float[N,64] y) { y = Gemm(x, w, b) }", 8, w=(64, 64), b=(64,)
    )
    model.ir_version = ir_version
    quantized = onnx_opt.quantize(model, calibration=ROWS)
    assert [tensor.name for tensor in quantized.graph.inputs] == ["x"]
    assert any("constants now" in note for note in quantized.report.notes) == (ir_version > 3)
    assert sqnr(model, quantized, ROWS[3]) > 32


def test_a_weight_that_callers_may_override_is_named():
    text = "(float[N,64] x, float[64,192] v) => (float[N,192] y) { h = MatMul(x, w) t = Tanh(h) y = MatMul(t, v) }"
    report = onnx_opt.quantize(build(text, w=(64, 64), v=(64, 192)), calibration=ROWS).report
    assert report.quantized_share == 0.25
    assert "12,288 weights in 'v' stay float: callers may override them" in report.notes[0]


def test_a_weight_that_no_layer_reads_is_named():
    model = build("(float[32,64] x) => (float[32,64] y) { h = MatMul(x, w) y = PRelu(h, v) }", w=(64, 64), v=(32, 64))
    assert "'v' stay float: PRelu has no quantized form" in onnx_opt.quantize(model, calibration=ROWS).report.notes[0]


def test_each_float_layer_has_a_reason():
    body = "[broken] a = MatMul(x, nan) [left] b = MatMul(x, w) r = Relu(b) [good] y = MatMul(r, v)"
    weights = {"nan": np.full((64, 8), np.nan, np.float32), "w": (64, 64), "v": (64, 64)}
    model = build(f"(float[N,64] x) => (float[N,64] y, float[N,8] a) {{ {body} }}", **weights)
    layers = onnx_opt.quantize(model, calibration=ROWS, exclude=["left"]).report.layers
    assert {layer.name: layer.reason for layer in layers} == {
        "good": None,
        "left": "it is excluded",
        "broken": "its weight is not finite",
    }
