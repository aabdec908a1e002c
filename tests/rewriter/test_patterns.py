import onnx
import pytest

from onnx_opt import load
from onnx_opt.rewriter import Const, Maybe, OneOf, Op, rule
from onnx_opt.rewriter.patterns import MATCHED_NODES

CAPTURE = "If(c) <then_branch = g () => (float[2] r) {r = Exp(t)}, else_branch = h () => (float[2] s) {s = Exp(a)}>"


def matches(pattern, body):
    """The captures, by name, of each way in which the pattern matches y."""
    text = f"""<ir_version: 10, opset_import: ["": 18, "my": 1]> g (float[2] a, float[2] b, bool c) => (float[2] y)
        <float third = {{0.33333334}}, float[2] pair = {{1, 1}}> {{ {body} }}"""
    graph = load(onnx.parser.parse_model(text)).graph
    (y,) = (tensor for node in graph.walk() for tensor in node.outputs if tensor.name == "y")
    return [{key: x.name for key, x in found.items() if key != MATCHED_NODES} for found in pattern.match(y, {})]


@pytest.mark.parametrize(
    ("pattern", "body", "found"),
    [
        (Op("Add", "p", "q"), "y = Add(a, b)", [{"p": "a", "q": "b"}, {"p": "b", "q": "a"}]),
        (Op("Sub", "p", "q"), "y = Sub(a, b)", [{"p": "a", "q": "b"}]),
        (Op("Sub", "p", Const()), "y = Sub(third, a)", []),
        (Op("Mul", "p", "p"), "y = Mul(a, a)", [{"p": "a"}]),
        (Op("Mul", "p", "p"), "y = Mul(a, b)", []),
        (Op("Mul", "p", Const("k", value=1 / 3)), "y = Mul(third, a)", [{"p": "a", "k": "third"}]),
        (Op("Mul", "p", Const(value=1)), "y = Mul(a, pair)", []),
        (Op("Relu", "p"), "y = my.Relu(a)", []),
        (Op("Relu", "p", domain="my", name="node"), "[mine] y = my.Relu(a)", [{"p": "a", "node": "mine"}]),
        (Op("Clip", "p"), "y = Clip(a, third)", []),
        (Op("Clip", "p", ...), "y = Clip(a, third)", [{"p": "a"}]),
        (Op("Clip", "p", Maybe("low"), "high"), "y = Clip(a, , third)", [{"p": "a", "high": "third"}]),
        (Op("Softmax", "p", attrs={"axis": -1}), "y = Softmax(a)", [{"p": "a"}]),
        (Op("Softmax", "p", attrs={"axis": -1}), "y = Softmax<axis=0>(a)", []),
        (Op("Neg", OneOf(Op("Sin", "p"), "q")), "t = Sin(a)  y = Neg(t)", [{"p": "a"}, {"q": "t"}]),
        (Op("Neg", Op("Split", "p")), "s, t = Split<num_outputs=2>(a)  y = Neg(t)", []),
        (Op("Neg", Op("Sin", "p", single_use=True)), "t = Sin(a)  y = Neg(t)", [{"p": "a"}]),
        (Op("Neg", Op("Sin", "p", single_use=True)), "t = Sin(a)  u = Cos(t)  y = Neg(t)", []),
        (Op("Neg", Op("Sin", "p", single_use=True)), f"t = Sin(a)  u = {CAPTURE}  y = Neg(t)", []),
    ],
)
def test_matching(pattern, body, found):
    assert matches(pattern, body) == found


def test_a_rule_needs_an_operator_at_its_root():
    with pytest.raises(TypeError, match="must be an Op"):
        rule(Const("c"))(lambda rw: None)
