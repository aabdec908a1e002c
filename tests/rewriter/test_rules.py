import pytest

from onnx_opt.rewriter import Const, Op, rule
from onnx_opt.testing import check


@rule(Op("Mul", Op("MatMul", "x", Const("w"), single_use=True), Const("scale")), exact=False)
def fold_scale(rw, x, w, scale):
    if len(w.shape) != 2 or scale.shape not in ((), (1,), w.shape[1:]):
        return rw.decline("scale is not per column")
    return rw.op("MatMul", x, w.values * scale.values)


MODEL = "g (float[5,2] x) => (float[?,2] y) <float[2,2] w = {1,2,3,4}, %s> { t = MatMul(x, w)  y = Mul(s, t) }"


@pytest.mark.parametrize(
    ("scale", "ops"), [("float[2] s = {2,3}", ["MatMul"]), ("float[5,1] s = {1,2,3,4,5}", ["MatMul", "Mul"])]
)
def test_a_rule_fires_or_declines(scale, ops):
    check(fold_scale, MODEL % scale, ops=ops)


def test_outputs_keep_their_names():
    model = """g (float[N] x) => (float[N] copy, float[N] relu, float[N] echo, float[2] fixed) <float[2] k = {1,-2}>
        { copy = Identity(x)  t = Relu(x)  relu = Identity(t)  echo = Identity(relu)  fixed = Neg(k) }"""
    result = check(["fold-constants", "remove-no-ops"], model, ops=["Identity", "Relu", "Identity", "Identity"])
    assert [tensor.name for tensor in result.graph.outputs] == ["copy", "relu", "echo", "fixed"]
