import numpy as np
import onnx
import onnx.parser
import pytest

from onnx_opt.testing import check

INTEGER_CONV = ["ConvInteger", "Cast", "Mul"]
INTEGER_PRODUCT = ["MatMulInteger", "Cast", "Mul"]


def build(signature, body, opset=21, **constants):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g {signature} {{ {body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    return model


def integers(dtype, *shape):
    """Seven bits, so that ONNX Runtime's own kernels cannot saturate on any CPU."""
    return (np.random.default_rng(0).integers(-60, 60, shape) + 128 * (dtype == "uint8")).astype(dtype)


def scales(*shape):
    return np.random.default_rng(1).uniform(0.01, 0.02, shape).astype("float32")


def conv(weight, zero_point, attributes="", axis=0, bias="b = DequantizeLinear<axis=0>(bq, bs)"):
    count, outputs = len(zero_point), len(weight)
    return build(
        "(uint8[N,4,6,6] x) => (float[N,?,?,?] y)",
        f"d = DequantizeLinear(x, s, z) v = DequantizeLinear<axis={axis}>(w, ws, wz) {bias} "
        f"y = Conv{attributes}(d, v, b)",
        s=scales(),
        z=np.uint8(117),
        w=weight,
        ws=scales(count),
        wz=zero_point,
        bq=50 * np.arange(outputs, dtype="int32"),
        bs=scales(outputs),
        bf=scales(outputs),
    )


@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", 0), ("uint8", 128), ("uint8", 120)])
@pytest.mark.parametrize("attributes", ["", "<pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>"])
def test_a_convolution_runs_on_integers(dtype, zero_point, attributes):
    model = conv(integers(dtype, 4, 4, 3, 3), np.full(4, zero_point, dtype), attributes)
    check("lower-qdq", model, ops=[*INTEGER_CONV, "Add"])


def test_a_computed_bias_is_reshaped():
    model = conv(integers("int8", 4, 2, 1, 1), np.zeros(1, "int8"), "<group=2>", bias="b = Relu(bf)")
    check("lower-qdq", model, ops=["Relu", *INTEGER_CONV, "Reshape", "Add"])


@pytest.mark.parametrize(("channels", "attributes", "axis"), [(1, "<group=4>", 0), (4, "", 1)])
def test_depthwise_and_input_scaled_convolutions_stay(channels, attributes, axis):
    model = conv(integers("int8", 4, channels, 3, 3), np.zeros(4, "int8"), attributes, axis)
    check("lower-qdq", model, ops=[*["DequantizeLinear"] * 3, "Conv"])


@pytest.mark.parametrize(
    ("product", "axis", "ops"),
    [
        ("MatMul(d, v)", 1, INTEGER_PRODUCT),
        ("MatMul(d, v)", -1, INTEGER_PRODUCT),
        ("Gemm<transB=1, alpha=0.5, beta=2.0>(d, v, c)", 0, [*INTEGER_PRODUCT, "Add"]),
        ("Gemm<transA=1>(d, v)", 1, ["Transpose", *INTEGER_PRODUCT]),
        ("MatMul(d, v)", 0, ["DequantizeLinear", "DequantizeLinear", "MatMul"]),  # scaled along the summed axis
        ("Gemm<transB=1>(d, v)", 1, ["DequantizeLinear", "DequantizeLinear", "Gemm"]),
    ],
)
def test_a_product_needs_scales_by_column(product, axis, ops):
    model = build(
        "(int8[5,5] x) => (float[5,5] y)",
        f"d = DequantizeLinear(x, s) v = DequantizeLinear<axis={axis}>(w, ws, wz) y = {product}",
        s=scales(),
        w=integers("int8", 5, 5),
        ws=scales(5),
        wz=integers("int8", 5) // 20,
        c=scales(5),
    )
    check("lower-qdq", model, ops=ops)


def test_two_activations_and_a_tied_weight():
    model = build(
        "(uint8[2,N,4] a, uint8[2,4,4] b) => (float[2,N,4] y, float[2,N,3] z)",
        "p = DequantizeLinear(a, s, k) q = DequantizeLinear(b, s, k) y = MatMul(p, q) "
        "t = Transpose(w) v = DequantizeLinear(t, ws) z = MatMul(p, v)",
        s=scales(),
        k=np.uint8(3),
        w=integers("int8", 3, 4),
        ws=scales(3),
    )
    check("lower-qdq", model, ops=INTEGER_PRODUCT * 2)


def test_a_weight_alone_stays_packed():
    body, weights = "v = DequantizeLinear(w, s) y = MatMul(x, v)", {"w": integers("int8", 4, 3), "s": scales(3)}
    check("lower-qdq", build("(float[N,4] x) => (float[N,3] y)", body, **weights), ops=["DequantizeLinear", "MatMul"])


@pytest.mark.parametrize(
    ("signature", "node", "shape", "ops"),
    [
        (
            "(uint8[N,4,5,5] x) => (uint8[N,3,5,5] y)",
            "QLinearConv<pads=[1,1,1,1]>(x, s, z, w, ws, wz, ys, z, b)",
            (3, 4, 3, 3),
            [*INTEGER_CONV, "Add", "QuantizeLinear"],
        ),
        (
            "(uint8[2,N,4] x) => (uint8[2,N,3] y)",
            "QLinearMatMul(x, s, z, w, ws, wz, ys, z)",
            (4, 3),
            [*INTEGER_PRODUCT, "QuantizeLinear"],
        ),
        (
            "(uint8[N,4] x) => (uint8[N,3] y)",
            "com.microsoft.QGemm<transB=1, alpha=0.5>(x, s, z, w, ws, wz, b, ys, z)",
            (3, 4),
            [*INTEGER_PRODUCT, "Add", "QuantizeLinear"],
        ),
        ("(uint8[N,4] x) => (float[N,3] y)", "com.microsoft.QGemm(x, s, z, w, ws, wz)", (4, 3), INTEGER_PRODUCT),
    ],
)
def test_quantized_operators_are_taken_apart(signature, node, shape, ops):
    powers = {"s": np.float32(2**-5), "ws": np.float32([2**-5, 2**-6, 2**-7]), "ys": np.float32(2**-2)}
    others = {"z": np.uint8(100), "wz": np.zeros(3, "int8"), "b": np.int32([-900, 5, 700])}
    check("lower-qdq", build(signature, f"y = {node}", w=integers("int8", *shape), **powers, **others), ops=ops)
