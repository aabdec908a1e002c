import pytest

from onnx_opt import Session
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda.graphs import build


@pytest.mark.parametrize(
    ("axis", "first", "second", "fires"),
    [(1, (3, 9), (0, 3), True), (1, (-2, 99), (0, -2), True), (1, (4, 9), (0, 3), False), (2, (3, 9), (0, 3), False)],
)
def test_only_a_roll_of_whole_rows_becomes_a_gather(axis, first, second, fires, gpu):
    bounds = ", ".join(f"int64[1] {name} = {{{at}}}" for name, at in zip("abcde", (*first, *second, axis), strict=True))
    nodes = f"t = Slice(x, a, b, e) h = Slice(x, c, d, e) y = Concat<axis={axis}>(t, h)"
    model, feed = build(f"float[2,9,9] x | {bounds} | {nodes}")
    session = Session(model, device=gpu)
    assert_same(session.run(None, feed), run_onnxruntime(model, feed))
    assert any(node.op == "Gather" for node in session._graph.nodes) == fires
