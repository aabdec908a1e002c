"""Where each target's graph quantizes, and what ONNX Runtime makes of the portable one."""

import numpy as np
import pytest

import onnx_opt
from tests.quantizing import build, kernels, mlp, nodes, normal_feeds, residual_cnn

FLOAT_KERNELS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"}


def cnn(target):
    quantized = onnx_opt.quantize(residual_cnn(), calibration=normal_feeds(2, 3, 16, 16), target=target)
    return quantized, {node.name: node for node in quantized.graph.nodes}


def sources(node):
    return [tensor.producer.op if tensor.producer else "" for tensor in node.inputs]


def test_portable_convolutions_run_on_integer_kernels(tmp_path):
    quantized, named = cnn("portable")
    found = kernels(quantized, tmp_path)
    assert (found.count("QLinearConv"), found.count("QLinearAdd")) == (5, 2)  # the last writes the float output
    assert {node.outputs[0].dtype.name for node in nodes(quantized, "QuantizeLinear")} == {"uint8"}
    assert named["c1"].inputs[2].producer.inputs[0].dtype == np.int32


@pytest.mark.parametrize("shape", ["N,64", "8,64", "N,L,64", "2,8,64"])
@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic", "int4"])
def test_portable_products_run_on_quantized_kernels(shape, scheme, tmp_path):
    model = build(f"(float[{shape}] x) => (float[{shape}] y) {{ p = MatMul(x, w) y = Add(p, b) }}", w=(64, 64), b=(64,))
    feeds = normal_feeds(*(2, 8, 64)[-len(shape.split(",")) :])
    assert not FLOAT_KERNELS & set(kernels(onnx_opt.quantize(model, scheme=scheme, calibration=feeds), tmp_path))


@pytest.mark.parametrize(("make", "shape"), [(mlp, (4, 8, 64)), (residual_cnn, (2, 3, 16, 16))])
def test_portable_weights_cannot_saturate_without_vnni(make, shape):
    quantized = onnx_opt.quantize(make(), calibration=normal_feeds(*shape))
    layers = [node for node in quantized.graph.nodes if node.op in ("Conv", "MatMul") and node.name != "depthwise"]
    assert len(layers) >= 2
    for node in layers:
        weight = node.inputs[1].producer.inputs[0].values.astype(int)
        rows = np.moveaxis(weight, 1, -1).reshape(len(weight), -1).T if node.op == "Conv" else weight
        assert np.abs(rows[: len(rows) // 2 * 2 : 2] + rows[1::2]).max() * 255 < 2**15
        assert np.abs(rows).max() > 100


@pytest.mark.parametrize("target", ["cuda", "tensorrt"])
def test_gpu_layouts_quantize_only_the_skip_input_of_a_residual(target):
    quantized, named = cnn(target)
    assert sources(named["add1"]) == sources(named["add2"]) == ["Conv", "DequantizeLinear"]
    assert named["add1"].inputs[0].producer is named["c2"]
    assert named["add2"].inputs[1] is named["c3"].inputs[0]
    assert named["c1"].inputs[2].dtype == np.float32
    assert not any(node.inputs[2].values.any() for node in nodes(quantized, "DequantizeLinear"))
    after_relu, signed = (tensor.producer.inputs[0] for tensor in (named["c2"].inputs[0], named["add1"].inputs[1]))
    assert (after_relu.dtype, signed.dtype) == (np.uint8 if target == "cuda" else np.int8, np.int8)


def test_cuda_leaves_the_stem_and_depthwise_convolutions_float_and_pools_integers():
    quantized, named = cnn("cuda")
    assert named["stem"].inputs[1].dtype == named["depthwise"].inputs[1].dtype == np.float32
    (pool,) = nodes(quantized, "MaxPool")
    before, after = pool.inputs[0].producer, pool.outputs[0].only_user
    assert (before.op, after.op) == ("DequantizeLinear", "QuantizeLinear")
    assert before.inputs[1].values == after.inputs[1].values


def test_a_cpu_session_dequantizes_weights_once():
    session = onnx_opt.Session(onnx_opt.quantize(mlp(), scheme="int4"))
    assert "DequantizeLinear" not in {record.name for record in session.profile(normal_feeds(1, 2, 64)[0])}


@pytest.mark.parametrize("target", ["portable", "cuda"])
def test_a_session_widens_large_stored_scales_once(target):
    model = build("(float[N,1024] x) => (float[N,2048] y) { y = MatMul(x, w) }", 21, w=(1024, 2048))
    session = onnx_opt.Session(onnx_opt.quantize(model, scheme="int4", target=target))
    assert [record.name for record in session.profile(normal_feeds(1, 1024)[0])] == ["MatMul"]


@pytest.mark.filterwarnings("ignore:fp16 converted")
def test_fp16_conversion_keeps_products_next_to_their_dequantize():
    quantized = onnx_opt.quantize(mlp(), calibration=normal_feeds(4, 8, 64), target="cuda")
    products = nodes(onnx_opt.optimize(quantized, precision="fp16"), "MatMul")
    assert [sources(node) for node in products] == [["DequantizeLinear", "DequantizeLinear"]] * 2
