"""A converted model loads in the runtimes that its opset is chosen for."""

import numpy as np
import onnx
import onnxruntime
import pytest

from onnx_opt import optimize
from tests.judge import assert_same, run_onnxruntime
from tests.small_models import parse

X = {"x": np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)}


def converted(text, source, target, feed=X):
    model = parse(text, opset=source)
    result = optimize(model, opset=target, passes=[]).to_proto()
    assert result.opset_import[0].version == target
    assert_same(run_onnxruntime(result, feed), run_onnxruntime(model, feed))
    return result


@pytest.mark.parametrize(
    "body",
    [
        'y = Pad(x, pads, "", axes)',
        'computed = Abs(pads)  zero = Shape<end = 1>(x)  more = Mul(computed, zero)  y = Pad(x, more, "", axes)',
        'y = Resize<axes = [2, 1]>(x, "", scales)',
        'y = Resize<axes = [2, 1]>(x, "", "", sizes)',
    ],
)
def test_listed_axes_are_spelled_out_for_opset_17(body):
    weights = "<int64[4] pads = {1,2,0,3}, int64[2] axes = {-1,0}, float[2] scales = {2,3}, int64[2] sizes = {5,2}>"
    result = converted(f"g (float[N,3,4] x) => (float[?,?,?] y) {weights} {{ {body} }}", 18, 17)
    onnx.checker.check_model(result, full_check=True)


@pytest.mark.parametrize(("target", "ir_version"), [(11, 6), (13, 7), (17, 8), (19, 9), (23, 11)])
def test_the_ir_version_follows_the_opset(target, ir_version):
    assert converted("g (float[N,3,4] x) => (float[N,3,4] y) { y = Softmax(x) }", 21, target).ir_version == ir_version


@pytest.mark.parametrize(("target", "ir_version"), [(13, 7), (15, 8)])
def test_functions_go_where_the_ir_version_has_none(target, ir_version):
    text = """g (float[N,3,4] x) => (float[N,3,4] y) { y = c.F(x) }
        <domain: "c", opset_import: ["": 21]> F (a) => (b) { b = Neg(a) }"""
    result = converted(text, 21, target)
    assert (result.ir_version, len(result.functions)) == (ir_version, ir_version >= 8)


@pytest.mark.parametrize(
    ("op", "source", "target"),
    [
        ("SimplifiedLayerNormalization", 17, 23),
        ("SimplifiedLayerNormalization", 17, 13),
        ("LayerNormalization", 12, 18),
    ],
)
def test_onnx_runtimes_own_operators_are_passed_over(op, source, target):
    converted(f"g (float[N,3,4] x) => (float[N,3,4] y) <float[4] w = {{1,2,3,4}}> {{ y = {op}(x, w) }}", source, target)


@pytest.mark.parametrize("attributes", ["", "<seed = 3.0>"])
def test_bernoulli_keeps_what_onnx_runtime_gives_and_says_what_that_is(attributes):
    text = f"g (float[4] x) => (float[4] y) {{ y = Bernoulli{attributes}(x) }}"
    with pytest.warns(UserWarning, match="probability 1 - p"):
        onnx.checker.check_model(converted(text, 18, 13, {"x": np.float32([0, 1, 0, 1])}), full_check=True)


@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_quantized_models_go_no_further_than_onnx_runtime_loads_them(kind, recwarn):
    text = f"""g (float[4,8] x) => (float[8,4] y) <float scale = {{0.05}}, {kind} zero = {{0}}> {{
        q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)  r = Transpose(d)  y = Tanh(r) }}"""
    result = optimize(parse(text, opset=17), opset=21)
    onnxruntime.InferenceSession(result.to_proto().SerializeToString())
    assert (result.opset, len(recwarn)) == ((20, 1) if kind == "int8" else (21, 0))
