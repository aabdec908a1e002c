import numpy as np

from onnx_opt import Session
from tests.rewriter.ops.differential import agree_on_model, floats, parse


def test_a_function_defined_operator_runs_inside_a_local_function_and_a_branch():
    text = """g (bool c, float[N,3] x, int64[N] t) => (float y) { y = If(c) <
            then_branch = a () => (float r) { r = my.Loss(x, t) },
            else_branch = b () => (float r) { r = NegativeLogLikelihoodLoss<reduction="sum">(x, t) }> }
        <domain: "my", opset_import: ["": 18]> Loss (x, t) => (y) { y = SoftmaxCrossEntropyLoss(x, t) }"""
    for condition in (False, True):
        agree_on_model(parse(text), {"c": np.array(condition), "x": floats(2, 3), "t": np.array([2, 0])})


def test_shapes_are_not_folded_for_a_feed_whose_equally_named_axes_differ():
    text = "g (float[N] a, float[N] b) => (int64[1] y) { p = Shape(a) q = Shape(b) y = Sub(p, q) }"
    session = Session(parse(text))
    assert [session.run(None, {"a": floats(5), "b": floats(size)})[0].item() for size in (5, 2, 5)] == [0, 3, 0]
