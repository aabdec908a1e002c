import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest

from onnx_opt import OnnxOptError, optimize
from onnx_opt.passes.precision import ConvertPrecision
from onnx_opt.runtime.cpu.interpreter import Interpreter
from tests.expressions import SIZES, Builder, counts, only, ops
from tests.judge import assert_same, run_onnxruntime

LOWEST = float(np.finfo(np.float32).min)


def convert(model, feed, precision="fp16", *, tolerance=5e-3, **options):
    """Values are compared in the built-in interpreter: ONNX Runtime computes most float16 nodes in float32."""
    result = optimize(model, passes=[ConvertPrecision(precision, **options)])
    onnx.checker.check_model(result.to_proto(), full_check=True)
    inputs = {tensor: feed[tensor.name].astype(tensor.dtype) for tensor in result.graph.inputs}
    expected = run_onnxruntime(model, feed)
    actual = [got.astype(want.dtype) for got, want in zip(Interpreter(result.graph).run(inputs), expected, strict=True)]
    assert_same(actual, expected, tolerance)
    assert [tensor.name for tensor in result.graph.outputs] == [output.name for output in model.graph.output]
    for node in result.graph.walk():
        if node.op == "Cast":
            assert node.inputs[0].dtype != node.outputs[0].dtype
            assert sum(other.op == "Cast" and other.attrs == node.attrs for other in node.inputs[0].outputs) == 1
    return result


def built(formula, opset=22, scale=1, **options):
    m = Builder(opset)
    outputs = formula(m, m.input("x", "B", 8))
    feed = m.feed(SIZES[0])
    feed["x"] *= scale
    if options.pop("sampled", False):
        options["samples"] = [feed]
    return convert(m.model(*(outputs if isinstance(outputs, list) else [outputs]), feed=feed), feed, **options)


def wide(model):
    return [node.op for node in model.graph.walk() if node.op != "Cast" and node.outputs[0].dtype == np.float32]


def layer(m, x):
    return m.Relu(x @ m.weight(8, 8) + m.weight(8))


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_casts_stand_only_at_the_interface(precision, dtype):
    model = built(layer, precision=precision, tolerance=3e-2)
    assert ops(model) == ["Cast", "MatMul", "Add", "Relu", "Cast"]
    assert only(model, "MatMul").inputs[1].dtype == dtype
    model = built(layer, precision=precision, tolerance=3e-2, keep_io_types=False)
    assert ops(model) == ["MatMul", "Add", "Relu"]
    assert model.graph.inputs[0].dtype == model.graph.outputs[0].dtype == dtype


def test_a_spelled_out_norm_keeps_its_squares_and_epsilon():
    def norm(m, x):
        x = layer(m, x)
        return layer(m, x * m.Reciprocal(m.Sqrt(m.ReduceMean(x**2.0, [1]) + 1e-12)))

    model = built(norm, scale=300)
    assert wide(model) == ["Pow", "ReduceMean", "Add", "Sqrt", "Reciprocal", "Mul"]
    assert counts(model)["Cast"] == 4


def test_what_follows_from_a_huge_constant_stays_wide():
    model = built(lambda m, x: layer(m, m.Tanh((layer(m, x) * 1e6 + 1.0) * x / 1e6)))
    assert wide(model)[:4] == ["Mul", "Add", "Mul", "Div"]


def test_samples_show_what_overflows():
    def growing(m, x):
        return layer(m, m.Softsign(layer(m, layer(m, x) * 30.0) * 1e-4))

    with pytest.raises(AssertionError):
        built(growing, scale=3000)
    assert 0 < len(wide(built(growing, scale=3000, sampled=True))) < 10


def test_an_output_that_overflows_keeps_its_type():
    model = built(lambda m, x: [layer(m, x), layer(m, x) * 1e6], keep_io_types=False)
    assert [tensor.dtype for tensor in model.graph.outputs] == [np.float16, np.float32]


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "bias",
    [lambda m, mask: (1.0 - mask.cast(np.float32)) * LOWEST, lambda m, mask: m.Where(mask.cast(bool), 0.0, LOWEST)],
)
def test_masks_stay_finite_and_leave_the_softmax_narrow(bias, precision, sampled):
    def attend(m, x):
        return m.Softmax(layer(m, x * 0.3) + bias(m, m.input("mask", "B", 8, dtype=np.int64)))

    assert not {"Add", "Softmax"} & set(wide(built(attend, precision=precision, sampled=sampled, tolerance=3e-2)))


def test_positions_stay_exact():
    def rotate(m, x):
        angles = m.Range(5000, m.Squeeze(x.size(0)) + 5000, 1).cast(np.float32).unsqueeze(1) @ m.weight(1, 8)
        return layer(m, x * m.Cos(angles))

    assert wide(built(rotate)) == ["Unsqueeze", "MatMul", "Cos"]


def test_inputs_with_a_type_of_their_own_stay():
    model = built(lambda m, x: m.Resize(layer(m, x), None, np.array([1, 2.0001])))
    assert [tensor.dtype for tensor in only(model, "Resize").inputs[::2]] == [np.float16, np.float32]


def test_an_operator_without_the_type_stays_wide_with_the_light_nodes_beside_it():
    def convolve(m, x):
        return m.Conv(m.Relu(m.Conv(x.unsqueeze(1), m.weight(2, 1, 3))), m.weight(1, 2, 3))

    with pytest.warns(UserWarning, match="bf16 converted nothing"):
        assert ops(built(convolve, opset=18, precision="bf16")) == ["Unsqueeze", "Conv", "Relu", "Conv"]


def test_existing_casts_are_reused():
    model = built(lambda m, x: layer(m, x + m.input("on", "B", 8, dtype=bool).cast(np.float32)).cast(np.float16))
    assert counts(model)["Cast"] == 2


@pytest.mark.parametrize("keep_io_types", [True, False])
@pytest.mark.parametrize("condition", [True, False])
def test_subgraphs_and_aliased_outputs(condition, keep_io_types):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (float[2,2] x, bool c) => (float[2,2] y, float[2,2] h, float[2,2] z, float[2,2] w, float[2,2] x)
        <float[2,2] w = {0.5, -1, 2, 0.25}, int64 n = {3}> {
            h = MatMul(x, w)
            y = If(c) <then_branch = a () => (float[2,2] t) { t = MatMul(h, w) },
                       else_branch = b () => (float[2,2] e) { e = Identity(x) }>
            z = Loop(n, , y) <body = l (int64 i, bool go, float[2,2] s) => (bool on, float[2,2] r) {
                on = Identity(go) p = MatMul(s, h) r = Tanh(p) }>
        }""")
    feed = {"x": np.array([[0.1, 0.2], [-0.3, 0.4]], np.float32), "c": np.array(condition)}
    assert wide(convert(model, feed, keep_io_types=keep_io_types)) == ["Loop"]


def test_converting_twice_changes_nothing():
    once = built(lambda m, x: layer(m, x / m.Sqrt(m.ReduceSum(x * x, [1]) + 1e-12)))
    with pytest.warns(UserWarning, match="fp16 converted nothing"):
        assert ops(optimize(once, passes=[ConvertPrecision("fp16")])) == ops(once)


def test_bad_requests_are_refused():
    with pytest.raises(OnnxOptError, match="choose fp16 or bf16"):
        ConvertPrecision("fp8")
    with pytest.raises(OnnxOptError, match="bf16 needs opset 13"):
        built(layer, opset=11, precision="bf16")
    with pytest.raises(OnnxOptError, match="no value for the input 'x'"):
        built(layer, samples=[{}])
