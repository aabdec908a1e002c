import numpy as np
import pytest

from onnx_opt import Session
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda.graphs import build, random_feed
from tests.runtime.cuda.plans import for_any_size, programs_of


@pytest.mark.parametrize(
    ("other", "weight", "window", "last", "fires"),
    [
        ("2,8,3,4", "16,8,1,1", "", "Relu(s)", True),
        ("2,8,5,8", "16,8,1,1", "<strides=[2,2]>", "Relu(s)", True),
        ("2,8,6,4", "16,8,1,1", '<strides=[2,1], auto_pad="SAME_LOWER">', "Relu(s)", True),
        ("2,8,1,2", "16,8,1,1", "<pads=[1,1,1,1]>", "Relu(s)", False),
        ("2,8,1,1", "16,8,1,1", "", "Relu(s)", False),
        ("2,8,4,4", "16,8,2,1", "", "Relu(s)", False),
        ("2,8,3,4", "16,4,1,1", "<group=2>", "Relu(s)", False),
        ("2,24,3,4", "16,24,1,1", "", "Relu(s)", False),
        ("2,8,3,4", "16,8,1,1", "", "Mul(s, q)", False),
    ],
)
def test_only_widening_pointwise_convolutions_are_merged(other, weight, window, last, fires, gpu):
    weights = f"float[16,8,1,1] w, float[16] b, float[{weight}] v, float[16] c"
    nodes = f"p = Conv(x, w, b) q = Conv{window}(z, v, c) s = Add(p, q) y = {last}"
    model, feed = build(f"float[2,8,3,4] x, float[{other}] z | {weights} | {nodes}")
    session = Session(model, device=gpu)
    assert_same(session.run(None, feed), run_onnxruntime(model, feed))
    assert sum(node.op == "Conv" for node in session._graph.nodes) == (1 if fires else 2)


def test_a_block_with_a_strided_shortcut_takes_images_of_any_size(gpu):
    model, _ = build(
        "float[N,8,H,W] x | float[8,8,3,3] u, float[16,8,1,1] w, float[16,8,1,1] v"
        "| t = Conv<pads=[1,1,1,1], strides=[2,2]>(x, u) r = Relu(t) p = Conv(r, w) q = Conv<strides=[2,2]>(x, v)"
        "y = Add(p, q)"
    )
    session = for_any_size(Session(model, device=gpu))
    for height, width in ((6, 7), (1, 2), (9, 4)):
        feed = random_feed(model, {"N": 2, "H": height, "W": width}, np.random.default_rng(0))
        assert_same(session.run(None, feed), run_onnxruntime(model, feed))
    assert sum(node.op == "Conv" for node in session._graph.nodes) == 2
    assert len(programs_of(session)) == 1
