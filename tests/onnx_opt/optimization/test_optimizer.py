"""The options of `optimize`."""

import numpy as np
import onnx
import pytest

from onnx_opt import OnnxOptError, Session, load, optimize
from onnx_opt.rewriter import Op, rule
from tests.small_models import operators, parse

TWO_INPUTS = """g (float[batch,len] a, float[batch,len] b) => (float[batch,len] y, int64[2] size)
    { sum = Add(a, b)  y = Relu(sum)  size = Shape(y) }"""
OVERRIDABLE = "g (float[2] x, float[2] w = {1,2}) => (float[2] y) { minus = Neg(w)  y = Max(x, minus) }"


def optimized(text, **options):
    proto = optimize(parse(text), **options).to_proto()
    onnx.checker.check_model(proto, full_check=True)
    return proto


def shapes(values):
    return {v.name: [dim.dim_param or dim.dim_value for dim in v.type.tensor_type.shape.dim] for v in values}


def test_the_argument_is_never_changed():
    model = load(parse(TWO_INPUTS))
    before = model.to_proto()
    optimize(model, dims={"batch": 1}, cut_outputs=["sum"], opset=22)
    assert model.to_proto() == before


@pytest.mark.parametrize("options", [{"input_shapes": {"a": [2, 3]}}, {"dims": {"batch": 2, "len": 3}}])
def test_fixed_sizes_reach_every_input_and_output(options):
    proto = optimized(TWO_INPUTS, verify=True, **options)
    assert shapes([*proto.graph.input, *proto.graph.output]) == {"a": [2, 3], "b": [2, 3], "y": [2, 3], "size": [2]}
    assert "Shape" not in operators(proto)


def test_sizes_can_be_renamed_and_freed():
    proto = optimized(TWO_INPUTS, dims={"batch": "len", "len": "N"})
    assert shapes(proto.graph.input)["b"] == shapes(proto.graph.output)["y"] == ["len", "N"]
    static = "g (float[1,3] x) => (float[1,3] y) { y = Relu(x) }"
    assert shapes(optimized(static, input_shapes={"x": ["N", 3]}).graph.output) == {"y": ["N", 3]}
    assert shapes(optimized(TWO_INPUTS, dims={"batch": -1}).graph.input)["a"] == [0, "len"]


def test_cutting():
    head = optimized(TWO_INPUTS, cut_outputs=["sum"])
    assert (operators(head), shapes(head.graph.output)) == (["Add"], {"sum": ["batch", "len"]})
    tail = optimized(TWO_INPUTS, cut_inputs=["sum"], cut_outputs=["y"], input_shapes={"sum": [1, 2]}, verify=True)
    assert (operators(tail), shapes(tail.graph.input)) == (["Relu"], {"sum": [1, 2]})


def test_cutting_at_one_of_a_nodes_outputs_and_at_a_weight():
    text = """g (float[4] x) => (float[2] y) <float[2] w = {1,2}>
        { a, b = Split<num_outputs=2>(x)  t = Sub(a, b)  y = Mul(t, w) }"""
    feed = {"x": np.float32([1, 2, 3, 4]), "a": np.float32([10, 10]), "w": np.float32([2, 3])}
    assert Session(optimized(text, cut_inputs=["a", "w"])).run(None, feed)[0].tolist() == [14, 18]


def test_overridable_initializers_are_reported_and_can_be_frozen():
    with pytest.warns(UserWarning, match="such as 'w'.*--freeze-initializers"):
        assert operators(optimized(OVERRIDABLE)) == ["Neg", "Max"]
    frozen = optimized(OVERRIDABLE, freeze_initializers=True, verify=True)
    assert (operators(frozen), list(shapes(frozen.graph.input))) == (["Max"], ["x"])


def test_keep_skip_and_the_fold_limit():
    assert "Identity" in operators(optimize(parse(), keep=["copy"]).to_proto())
    assert operators(optimize(parse(), passes=["remove-no-ops"], skip=["remove-no-ops"]).to_proto())[1] == "Identity"
    text = "g (float[4] x) => (float[4] y) <float[4] w = {1,2,3,4}> { unnamed = Neg(w)  y = Max(x, unnamed) }"
    assert operators(optimized(text, keep=["unnamed"])) == ["Neg", "Max"]
    tiled = """g (float[2000] x) => (float[2000] y) <float[2] w = {1,2}, int64[1] n = {1000}>
        { t = Tile(w, n)  y = Max(x, t) }"""
    assert operators(optimized(tiled)) == ["Max"]
    assert operators(optimized(tiled, fold_limit=100)) == ["Tile", "Max"]


def test_explain_lists_only_nodes_that_remain():
    @rule(Op(("Identity", "Relu"), "x"))
    def picky(rw, x):
        return rw.decline("not this one")

    lines = []
    optimize(parse(), passes=[picky, picky, "remove-no-ops"], explain=lines.append)
    assert lines == ["picky left Relu 'relu': not this one"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"passes": ["fold-constant"]}, "did you mean 'fold-constants'"),
        ({"skip": ["fold-constant"]}, "did you mean 'fold-constants'"),
        ({"passes": "fold-constants"}, "expected a list"),
        ({"passes": [3]}, "3 is not a pass"),
        ({"target": "tpu"}, "portable or cuda"),
        ({"keep": ["relu_"]}, "did you mean 'relu'"),
        ({"cut_outputs": ["summ"]}, "did you mean 'sum'"),
        ({"cut_inputs": ["same"], "cut_outputs": ["sum"]}, "no output depends on 'same'"),
        ({"input_shapes": {"xx": [1, 2]}}, "did you mean 'x'"),
        ({"input_shapes": {"x": [1]}}, "give it 2 sizes, not 1"),
        ({"input_shapes": {"x": [1, 3]}}, "Add 'add' cannot take these shapes"),
        ({"dims": {"batch": 1}}, "its dimensions are 'N'"),
        ({"dims": {"N": 1.5}}, "1.5 is not a size"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(OnnxOptError, match=message):
        optimize(parse(), **options)
