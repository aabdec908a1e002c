import pytest

from onnx_opt import Session
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda.graphs import build

HALVES = "a, g = Split<axis=-1, num_outputs=2>(t)"


@pytest.mark.parametrize(
    ("nodes", "products"),
    [
        (f"m = MatMul(x, w) t = Add(b, m) {HALVES} s = Gelu(g) y = Mul(s, a)", 2),
        (f"t = MatMul(x, w) {HALVES} s = Sigmoid(a) u = Mul(s, a) y = Mul(u, g)", 2),
        (f"t = MatMul(x, w) {HALVES} s = Softmax(g) y = Mul(s, a)", 1),
        (f"t = MatMul(x, w) {HALVES} y = Sub(g, a)", 1),
        ("t = MatMul(x, w) a, g = Split<axis=1, num_outputs=2>(t) s = Gelu(g) y = Mul(s, a)", 1),
        (f"m = MatMul(x, w) e = Tanh(m) t = Add(e, m) {HALVES} s = Gelu(g) y = Mul(s, a)", 1),
    ],
)
def test_a_product_is_split_only_around_a_gate(nodes, products, gpu):
    model, feed = build(f"float[2,6,16] x | float[16,48] w, float[48] b | {nodes}")
    session = Session(model, device=gpu)
    assert_same(session.run(None, feed), run_onnxruntime(model, feed))
    assert sum(node.op == "MatMul" for node in session._graph.nodes) == products
