"""Every scheme, target and opset loads and is right in ONNX Runtime with its default optimizations, in fp16 too."""

import functools

import numpy as np
import onnxruntime
import pytest

import onnx_opt
from onnx_opt.rewriter import Constant
from tests.judge import one_node, run_onnxruntime
from tests.quantizing import build, decibels, mobile_block, nodes, normal_feeds, optimized_sqnr, residual_cnn

LEAST_DB = {"int8": 23, "int8-dynamic": 23, "int4": 13, "fp8": 19}
OPSETS = {"int8": (13, 19, 21, 23), "int8-dynamic": (13, 21), "int4": (21, 23), "fp8": (19, 21)}
LAYOUTS = [
    (scheme, target)
    for scheme in OPSETS
    for target in ("portable", "cuda", "tensorrt")
    if (scheme, target) != ("int8-dynamic", "tensorrt")
]


def products(opset):
    """Biased products of fixed shapes, behind each thing that ONNX Runtime moves a QuantizeLinear through or drops."""
    body = """a = MatMul(x, w) b = Add(a, bias) r = Relu(b) t = Transpose<perm=[1,0,2]>(r) c = MatMul(t, v)
              d = Clip(c, low, high) f = Reshape(d, rows) y = Gemm<transB=1>(f, u, bias)"""
    constants = {"low": np.float32(-0.5), "high": np.float32(1), "rows": np.int64([-1, 64]), "bias": (64,)}
    model = build(
        f"(float[4,16,64] x) => (float[64,64] y) {{ {body} }}", opset, **dict.fromkeys("wvu", (64, 64)), **constants
    )
    return model, normal_feeds(4, 16, 64)


def tied_decoder(opset):
    body = "e = Gather(table, x) a = MatMul(e, w) r = Tanh(a) t = Transpose(table) y = MatMul(r, t)"
    model = build(f"(int64[N,L] x) => (float[N,L,96] y) {{ {body} }}", opset, table=(96, 64), w=(64, 64))
    return model, [{"x": np.random.default_rng(seed).integers(0, 96, (4, 32))} for seed in range(8)]


def branches(opset):
    """One weight is read by the main graph and a branch, and another by both branches."""
    text = """(float[N,64] x, bool c) => (float[N,64] y) { h = MatMul(x, w) y = If(c) <
        then_branch = t () => (float[N,64] a) { p = Tanh(h) q = MatMul(p, w) a = MatMul(q, v) },
        else_branch = e () => (float[N,64] b) { b = MatMul(h, v) }> }"""
    feeds = [feed | {"c": np.array(index % 3 == 0)} for index, feed in enumerate(normal_feeds(64, 64))]
    return build(text, opset, w=(64, 64), v=(64, 64)), feeds


def pooled(opset):
    model = residual_cnn()
    model.opset_import[0].version = opset
    return model, normal_feeds(2, 3, 16, 16)


def gated(opset):
    return mobile_block("hardswish", opset, spread=10), normal_feeds(8, 4, 8, 8)


@functools.cache
def calibrated(make, opset):
    model, feeds = make(opset)
    return model, feeds, onnx_opt.calibrate(model, feeds)


@functools.cache
def onnx_runtime_saturates():
    operands = {"x": np.full((4, 64), 255, np.uint8), "w": np.full((64, 16), 127, np.int8)}
    exact = np.full((4, 16), 255 * 127 * 64, np.int32)
    model, feed = one_node("MatMulInteger", operands, exact)
    return (onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0] != exact).any()


@pytest.mark.filterwarnings("ignore:fp16 converted")
@pytest.mark.parametrize("make", [products, tied_decoder, branches, pooled, gated])
@pytest.mark.parametrize(("scheme", "target"), LAYOUTS)
def test_the_result_is_right_in_onnx_runtime(scheme, target, make):
    if "int8" in scheme and target != "portable" and onnx_runtime_saturates():
        pytest.skip("on this CPU, ONNX Runtime's int8 kernels are right only for the portable target")
    for opset in OPSETS[scheme]:
        model, feeds, calibration = calibrated(make, opset)
        quantized = onnx_opt.quantize(model, scheme=scheme, target=target, calibration=calibration, include=["*"])
        for result in (quantized, onnx_opt.optimize(quantized, precision="fp16")):
            assert min(optimized_sqnr(model, result, feed) for feed in feeds[3:5]) > LEAST_DB[scheme], opset


@pytest.mark.parametrize("make", [products, tied_decoder, branches])
@pytest.mark.parametrize(
    ("scheme", "target"), [("int4", "portable"), ("int4", "cuda"), ("int4", "tensorrt"), ("fp8", "cuda")]
)
def test_the_result_is_right_in_a_session(scheme, target, make, device):
    model, feeds, calibration = calibrated(make, 21)
    quantized = onnx_opt.quantize(model, scheme=scheme, target=target, calibration=calibration)
    (got,) = onnx_opt.Session(quantized, device=device).run(None, feeds[3])
    assert decibels(run_onnxruntime(quantized, feeds[3])[0], got) > 35


@pytest.mark.parametrize("make", [products, tied_decoder, branches, pooled, gated])
@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8"])
def test_tensorrt_gets_symmetric_integers_that_only_dequantize_reads(scheme, make):
    model, _, calibration = calibrated(make, 21)
    quantized = onnx_opt.quantize(model, scheme=scheme, target="tensorrt", calibration=calibration)
    for node in quantized.graph.walk():
        narrow = [tensor for tensor in node.inputs if isinstance(tensor, Constant) and tensor.dtype.itemsize == 1]
        assert not narrow or node.op in ("QuantizeLinear", "DequantizeLinear")
        assert {tensor.dtype.name for tensor in narrow} <= {"int8", "int4", "float8_e4m3fn"}
    for node in nodes(quantized, "DequantizeLinear"):
        assert not any(zero_point.values.astype(np.float32).any() for zero_point in node.inputs[2:])
        assert (node.inputs[1].values > 0).all()
        assert node.attrs.get("block_size") == (64 if node.inputs[0].dtype.name == "int4" else None)


def test_a_weight_of_several_graphs_is_stored_once():
    model, _, calibration = calibrated(branches, 21)
    stored = onnx_opt.quantize(model, scheme="int4", calibration=calibration).report.weight_bytes_after
    assert stored < 2 * 64 * 64 * 0.75
