"""Casts and the quantized operators."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from onnx_opt.rewriter.ir import dtypes
from tests.rewriter.ops.single_node import agree, compute, sample

PLAIN = ["bool", "int8", "uint8", "int32", "int64", "float16", "float32", "float64"]
SCALE = np.array(0.02, "f")


@pytest.mark.parametrize("source", PLAIN)
def test_casts_between_plain_types(source):
    x = abs(sample(20) * 30).astype(source) if "float" in source else sample(20, dtype=source)
    for target in PLAIN:
        agree("Cast", x, to=dtypes.to_onnx(np.dtype(target)), tolerance=0)


def test_every_numeric_type_casts_to_every_other():
    types = [dtypes.from_onnx(code) for name, code in TensorProto.DataType.items() if code and "COMPLEX" not in name]
    for source in types:
        x = compute("Cast", np.ones(2, "f"), to=dtypes.to_onnx(source), version=28)[0]
        for target in types:
            (y,) = compute("CastLike", x, np.empty(0, target), version=28)
            assert y.dtype == target and y.astype("f").tolist() == [1, 1]


@pytest.mark.parametrize(
    ("to", "version", "saturate", "want"),
    [
        (TensorProto.FLOAT8E4M3FN, 19, 1, [448, -448, 1.125]),
        (TensorProto.FLOAT8E4M3FN, 19, 0, [np.nan, np.nan, 1.125]),
        (TensorProto.FLOAT8E4M3FNUZ, 19, 1, [240, np.nan, 1.125]),
        (TensorProto.FLOAT8E4M3FNUZ, 24, 1, [240, -240, 1.125]),
        (TensorProto.FLOAT8E5M2, 19, 0, [np.inf, -np.inf, 1]),
    ],
)
def test_float8_overflow(to, version, saturate, want):
    (y,) = compute("Cast", np.float32([1e6, -np.inf, 1.1]), to=to, version=version, saturate=saturate)
    np.testing.assert_array_equal(y.astype("f"), want)


@pytest.mark.parametrize(("mode", "want"), [("up", [2, 4, 4]), ("nearest", [2, 2, 4]), ("down", [2, 2, 2])])
def test_rounding_to_powers_of_two(mode, want):
    (y,) = compute("Cast", np.float32([2, 2.1, 3]), to=TensorProto.FLOAT8E8M0, version=24, round_mode=mode)
    assert y.astype("f").tolist() == want


def test_strings():
    agree("Cast", np.array(["1e-3", "-INF", "NaN", "3.5"], object), to=TensorProto.FLOAT)
    agree("Cast", np.array(["-7", str(2**53 + 1)], object), to=TensorProto.INT64)
    agree("Cast", np.array([-7, 2**53 + 1]), to=TensorProto.STRING)
    agree("Cast", np.float32([0.1, 3, -np.inf, np.nan]), to=TensorProto.STRING)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [((), {}), ((1,), {}), ((7,), {}), ((3,), {"axis": -1}), ((2, 2, 3), {"axis": 1, "block_size": 4})],
)
def test_quantize_and_dequantize(dtype, shape, attributes):
    scale, zero = np.asarray(abs(sample(*shape)) / 50), sample(*shape, dtype=dtype)
    agree("QuantizeLinear", sample(2, 7, 3), scale, zero, **attributes)
    agree("DequantizeLinear", sample(2, 7, 3, dtype=dtype), scale, zero, tolerance=0, **attributes)


def test_quantize_rounds_to_even_and_saturates():
    x, one = np.float32([0.5, 1.5, -2.5, 1e20, -np.inf]), np.array(1, "f")
    agree("QuantizeLinear", x, one, np.array(1, ml_dtypes.int4), want=[np.array([1, 3, -1, 7, -8], ml_dtypes.int4)])


def test_scales_must_match_the_axis():
    with pytest.raises(ValueError, match="must have shape"):
        compute("DequantizeLinear", sample(2, 1, dtype="int8"), sample(2))


@pytest.mark.parametrize("x", [sample(3, 5), abs(sample(9)), -abs(sample(9)), np.zeros(3, "f"), sample(300, 300)])
def test_dynamic_quantize(x):
    agree("DynamicQuantizeLinear", x, outputs=3)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_quantized_products(dtype):
    zero, scales = sample(dtype=dtype), abs(sample(4)) / 300
    x, w, bias = sample(2, 4, 6, 6, dtype=dtype), sample(4, 2, 3, 3, dtype=dtype), sample(4, dtype="int32")
    window = {"group": 2, "pads": [1] * 4}
    agree("QLinearConv", x, SCALE, zero, w, scales, zero, SCALE, zero, bias, tolerance=1, **window)
    b, zeros = sample(6, 4, dtype=dtype), sample(4, dtype=dtype)
    agree("QLinearMatMul", x, SCALE, zero, b, scales, zeros, SCALE, zero, tolerance=1)
