import pytest

from onnx_opt import Session
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda.graphs import build

BLOCKS = "axis=0, block_size=16"


def projections(*weights):
    """Each is the declaration of codes `w` and scales `s`, and the attributes that dequantize them."""
    declared = [text.replace(" w", f" w{at}").replace(" s", f" s{at}") for at, (text, _) in enumerate(weights)]
    nodes = [
        f"d{at} = DequantizeLinear<{attributes}>(w{at}, s{at}) p{at} = MatMul(x, d{at})"
        for at, (_, attributes) in enumerate(weights)
    ]
    return build(f"float[2,32] x | {', '.join(declared)} | {' '.join(nodes)} t = Mul(p1, p2) y = Concat<axis=1>(p0, t)")


INT4 = ("int4[32,8] w, float[2,8] s", BLOCKS)
INT8 = ("int8[32,8] w, float[8] s", "axis=1")
BY_ROWS = ("int8[32,32] w, float[32] s", "axis=0")


@pytest.mark.parametrize(
    ("weights", "products"),
    [
        ((("int4[32,24] w, float[2,24] s", BLOCKS), INT4, INT4), 1),
        ((INT8, INT8, INT8), 1),
        ((INT8, INT4, INT4), 3),
        ((BY_ROWS, BY_ROWS, BY_ROWS), 3),
    ],
)
def test_weights_merge_where_their_columns_can_lie_side_by_side(weights, products, gpu):
    model, feed = projections(*weights)
    session = Session(model, device=gpu)
    assert_same(session.run(None, feed), run_onnxruntime(model, feed))
    assert sum(node.op == "MatMul" for node in session._graph.nodes) == products
