import numpy as np
import onnx.parser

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


def test_an_output_folds_in_a_model_without_the_standard_domain():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["ai.onnx.ml": 1]>
        g () => (float[2] y) <float[2] x = {-3, 3}> { y = ai.onnx.ml.Binarizer(x) }""")
    assert Session(model).run(None, {})[0].tolist() == [0, 1]
