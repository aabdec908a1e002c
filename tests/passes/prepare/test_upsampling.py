import pytest

from onnx_opt import Session
from onnx_opt.passes.prepare import upsampling
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda.graphs import build

FLOOR = 'coordinate_transformation_mode="asymmetric", nearest_mode="floor"'
SAME = "pads=[1,1,1,1]"


@pytest.mark.parametrize("shape", ["2,8,5,4", "N,8,H,W"])
@pytest.mark.parametrize(
    ("scales", "sampling", "window", "after", "fires"),
    [
        ("2,2", FLOOR, SAME, "Identity", True),
        ("2,2", 'mode="nearest"', SAME, "LeakyRelu", True),
        ("2,2", 'nearest_mode="floor"', SAME, "Relu", False),
        ("2,2", 'mode="linear"', SAME, "Relu", False),
        ("2,3", FLOOR, SAME, "Relu", False),
        ("2,2", FLOOR, "group=1", "Relu", False),
        ("2,2", FLOOR, f"{SAME}, strides=[2,1]", "Relu", False),
    ],
)
def test_only_repeated_pixels_are_convolved_first(shape, scales, sampling, window, after, fires, gpu, monkeypatch):
    monkeypatch.setattr(upsampling, "LEAST_CHANNELS", 1)
    monkeypatch.setattr(upsampling, "LEAST_PIXELS", 1)
    weights = f"float[6,8,3,3] w, float[6] b, float[4] s = {{1,1,{scales}}}"
    nodes = f"r = Resize<{sampling}>(x, , s) c = Conv<{window}>(r, w, b) y = {after}(c)"
    model, feed = build(f"float[{shape}] x | {weights} | {nodes}")
    session = Session(model, device=gpu)
    assert_same(session.run(None, feed), run_onnxruntime(model, feed))
    assert sum(node.op == "Conv" for node in session._graph.nodes) == (4 if fires else 1)
