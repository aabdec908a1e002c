"""Programs as text. After a change that is meant, `ONNX_OPT_REWRITE=1 pytest` on this file writes them again."""

import os
from pathlib import Path

import numpy as np
import pytest

from onnx_opt import Session
from onnx_opt.sessions.session import compiled_programs
from tests.runtime.cuda.emulator import Planner
from tests.runtime.cuda.graphs import build, random_feed
from tests.runtime.cuda.plans import parse

# A graph, as in graphs.py, and the ranges of its sizes.
GRAPHS = {
    "layer": (
        "float[N,256] x | float[256,256] w, float[256] b, float[256] g"
        "| m = MatMul(x, w) t = Add(m, b) r = Relu(t) y = LayerNormalization(r, g)",
        {"N": (64, 4096)},
    ),
    "image": (
        "float[1,3,H,W] x | float[16,3,3,3] w, float[4] s = {1,1,2,2}"
        "| c = Conv<strides=[2,2]>(x, w) y = Resize(c, , s)",
        {"H": (32, 64), "W": (32, 64)},
    ),
    "cuts": (
        "double[L,1,8] x | double[1,8,8] w, int64[1] k = {2}"
        "| t = Tanh(x) h = RNN<hidden_size=8>(t, w, w) n = Neg(h) v, i = TopK(n, k) j = NonZero(v) y = Unique(j)",
        {"L": 2},
    ),
    "slow": ("double[N,2,4,16] q | | y = Attention(q, q, q)", {"N": (1, 2)}),
    "branches": ("float[16,64] x | | a = Softmax(x) b = Softmax<axis=0>(x) c = Exp(a) y = Concat<axis=0>(a, b, c)", {}),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_the_program_is_as_recorded(name, monkeypatch):
    def microseconds(replay):
        """Our kernels win, and so do branches side by side."""
        return 1 + any(action.launch.name.startswith("cu") for action in replay.actions) - 0.5 * replay.is_branched

    planner = Planner()
    monkeypatch.setattr(planner, "microseconds", microseconds)
    monkeypatch.setattr("onnx_opt.runtime.cuda.execution.engine.open_device", lambda index: planner)
    text, ranges = GRAPHS[name]
    session = Session(build(text)[0], device="cuda", precision="fp16", keep_io_types=False)
    session.warm_up(ranges)
    path = Path(__file__).with_name("programs") / f"{name}.txt"
    if os.environ.get("ONNX_OPT_REWRITE"):
        path.write_text(compiled_programs(session) + "\n")
    assert compiled_programs(session) + "\n" == path.read_text()


def test_names_from_the_model_reach_no_code(planner):
    model = parse("g (float[N] x) => (float[?] y) { t = Neg(x) y = Concat<axis=0>(t, x) }")
    name = "__import__('os').abort()\n*/"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    session = Session(model, device="cuda")
    for size in (3, 5):
        assert session.run(None, random_feed(model, {name: size}, np.random.default_rng(0)))[0].shape == (2 * size,)
    assert repr(name) in compiled_programs(session)
    assert not any("import" in source for source in planner.kernels)
