import sys

import numpy as np
import onnx
import pytest

from onnx_opt import MismatchError, NotVerifiedError, OnnxOptError, optimize, verify
from onnx_opt.rewriter import Op, rule
from onnx_opt.testing import check
from onnx_opt.verification.difference import difference
from tests.small_models import parse, weighted

ENGINES = pytest.mark.parametrize("engine", ["onnxruntime", "builtin"])


def of_x(body, x="float[N,4]", y="float[N,4]", weights=""):
    return parse(f"g ({x} x) => ({y} y) {weights} {{ {body} }}")


@rule(Op("Relu", "x"))
def relu_is_abs(rw, x):
    return rw.op("Abs", x)


@pytest.fixture
def without_onnxruntime(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)


@ENGINES
def test_equal_models_are_compared_at_several_shapes(engine):
    result = verify(parse(), optimize(parse()), engine=engine)
    assert result.engine == engine
    assert {feed.shapes["x"][0] for feed in result.feeds} == {1, 2, 5, 4128}
    assert result.uncovered == result.accepted == []


@ENGINES
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Abs(x)", r"output 'y' has .* instead of 0.0 at \[\d, \d\]"),
        ("t = Relu(x)  k = Constant<value_float=1.002>()  y = Mul(t, k)", "error 0.001"),
        ("y = Sqrt(x)", "has nan instead"),
        ("t = Relu(x)  y = Concat<axis=0>(t, t)", r"is float32\[4, 4\] instead of float32\[2, 4\]"),
        ("t = Relu(x)  s = Constant<value_ints=[2,4]>()  y = Reshape(t, s)", "the new model fails"),
    ],
)
def test_wrong_models(engine, body, message):
    with pytest.raises(MismatchError, match=message):
        verify(of_x("y = Relu(x)"), of_x(body), engine=engine)


def test_another_interface_is_a_mismatch():
    with pytest.raises(MismatchError, match=r"outputs are \['z'\] instead of \['y'\]"):
        verify(of_x("y = Relu(x)"), parse("g (float[N,4] x) => (float[N,4] z) { z = Relu(x) }"))


def test_given_feeds_and_tolerance():
    relu, absolute = of_x("y = Relu(x)"), of_x("y = Abs(x)")
    assert verify(relu, absolute, feeds=[{"x": np.ones((3, 4))}]).feeds[0].errors == {"y": 0}
    assert verify(relu, absolute, feeds=[{"x": np.float32([[1, 1, 1, -0.01]])}], tolerance=0.02)
    with pytest.raises(OnnxOptError, match="did you mean 'x'"):
        verify(relu, relu, feeds=[{"xx": np.ones((3, 4))}])
    with pytest.raises(OnnxOptError, match="no feeds"):
        verify(relu, relu, feeds=[])


def test_sizes_that_the_candidate_or_the_caller_fixes_are_used():
    assert verify(parse(), optimize(parse(), dims={"N": 7})).feeds[0].shapes == {"x": [7, 2]}
    assert verify(parse(), parse(), input_shapes={"x": [9, 2]}).feeds[0].shapes == {"x": [9, 2]}


@pytest.mark.parametrize("pair", [("y = c.Plugin(x)", "y = c.Plugin(x)"), ("y = Relu(x)", "y = c.Plugin(x)")])
def test_a_model_that_cannot_run_is_not_verified(pair):
    with pytest.raises(NotVerifiedError, match=r"not verified.*Plugin"):
        verify(*map(of_x, pair))


def test_outputs_of_only_nan_prove_nothing():
    model = of_x("z = Sub(x, x)  y = Div(z, z)")
    with pytest.raises(NotVerifiedError, match="only NaN"):
        verify(model, model)


def test_what_onnxruntime_lacks_runs_in_the_builtin_engine():
    model = of_x("y = Sinh(x)", "bfloat16[N]", "bfloat16[N]")
    model.opset_import[0].version = 22
    assert verify(model, model).engine == "builtin"


@ENGINES
def test_random_operators_draw_alike_but_must_not_be_merged(engine):
    model = of_x("a = RandomNormalLike(x)  b = RandomNormalLike(x)  t = Sub(a, b)  y = Identity(t)")
    assert verify(model, optimize(model), engine=engine)
    with pytest.raises(MismatchError):
        verify(model, of_x("a = RandomNormalLike(x)  y = Sub(a, a)"), engine=engine)


def test_an_overridable_initializer_must_stay_so():
    text = "g (float[2] x, float[2] w = {1,2}) => (float[2] y) <float[2] k = {1,2}> { y = Add(x, %s) }"
    with pytest.raises(MismatchError):
        verify(parse(text % "w"), parse(text % "k"))


def test_a_model_that_magnifies_rounding_gets_as_much_room():
    def rounding(factor):
        weights = f"<float big = {{{factor}}}, float k = {{3e4}}>"
        return of_x("t = Mul(x, big)  u = Add(t, k)  y = Sin(u)", "float[N,64]", "float[N,64]", weights)

    result = verify(rounding(30_000), rounding(30_000.002))
    assert max(feed.errors["y"] for feed in result.feeds) > result.tolerance
    with pytest.raises(MismatchError):
        verify(rounding(30_000), rounding(30_001))
    with pytest.raises(MismatchError):
        verify(rounding(30_000), rounding(30_000.002), tolerance=1e-4)
    with pytest.raises(NotVerifiedError, match="change widely with rounding"):
        verify(rounding(1e9), rounding(1.0000001e9))


def test_a_fill_value_hides_no_error():
    assert difference(np.float32([1, 2.5, -3e38]), np.float32([1, 2, -3e38])).exceeds(1e-2)


def test_integers_and_containers_are_exact():
    assert difference(np.int64([2**60 + 1]), np.int64([2**60])).exceeds(1)
    assert difference([np.int64([1]), np.float32([1.5])], [np.int64([2]), np.float32([1])]).exceeds(0.9)
    assert difference([{"a": 0.5}], [{"a": 0.75}]).exceeds(1e-4)
    assert difference([np.ones(1)], [np.ones(1)] * 2).exceeds(1)
    assert not difference([None, np.array(["a"], object)], [None, np.array(["a"], object)]).exceeds(0)


def test_large_weights_reach_onnxruntime_through_a_file(monkeypatch):
    monkeypatch.setattr("onnx_opt.verification.engines._LARGEST_IN_MEMORY", 0)
    with pytest.raises(MismatchError, match="output 'y'"):
        verify(weighted(1), weighted(2), engine="onnxruntime")


CHAIN = """g (float[N,4] x) => (float[N,4] y)
    { a = Identity(x)  b = Neg(a)  hidden = Relu(b)  c = Tanh(hidden)  y = Sigmoid(c) }"""


def test_the_first_pass_and_tensor_at_fault_are_named():
    @rule(Op("Tanh", "x"))
    def tanh_is_nothing(rw, x):
        return x

    with pytest.raises(MismatchError, match="pass 'relu-is-abs' went wrong, first at the tensor 'hidden'"):
        optimize(parse(CHAIN), passes=["remove-no-ops", relu_is_abs, tanh_is_nothing, "default"], verify=True)
    with pytest.raises(MismatchError, match="pass 'tanh-is-nothing' went wrong, first at the tensor 'y'"):
        optimize(parse(CHAIN), passes=["default", tanh_is_nothing], verify=True)


def test_a_pass_that_breaks_the_model_is_named():
    @rule(Op("Relu", "x"))
    def adds_an_integer(rw, x):
        return rw.op("Add", x, np.int64(0))

    with pytest.raises(MismatchError, match=r"'adds-an-integer' went wrong.*the new model fails"):
        optimize(parse(CHAIN), passes=[adds_an_integer], verify=True)


def test_everything_works_without_onnxruntime(without_onnxruntime):
    assert verify(parse(), parse()).engine == "builtin"
    with pytest.raises(MismatchError, match=r"'relu-is-abs'.*'hidden'"):
        optimize(parse(CHAIN), passes=[relu_is_abs], verify=True)
    check("remove-no-ops", parse(), ops=["Add", "Relu"])
    with pytest.raises(AssertionError, match="output 'y'"):
        check(relu_is_abs, CHAIN)
    with pytest.raises(OnnxOptError, match="pip install onnxruntime"):
        verify(parse(), parse(), engine="onnxruntime")


def test_check_fails_on_values_and_on_structure():
    @rule(Op("Relu", "x"))
    def hesitant(rw, x):
        return rw.decline("not today")

    with pytest.raises(AssertionError, match="output 'y'"):
        check(relu_is_abs, CHAIN)
    with pytest.raises(AssertionError, match="hesitant left Relu 'hidden': not today"):
        check(hesitant, CHAIN, ops=["Neg"])


def test_a_model_that_fails_the_strict_checker_is_still_optimized():
    model = parse()
    model.graph.node.reverse()
    model.graph.output[0].type.tensor_type.ClearField("shape")
    with pytest.raises(onnx.checker.ValidationError):
        onnx.checker.check_model(model, full_check=True)
    assert [node.op for node in optimize(model, verify=True).graph.nodes] == ["Add", "Relu"]
