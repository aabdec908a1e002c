"""On the GPU, a Loop or Scan with known trips is part of one program. Any other has its body planned once."""

import numpy as np
import pytest

from onnx_opt import Session
from onnx_opt.passes.prepare import unrolling
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda.plans import parse, programs_of

FEED = {"x": np.random.default_rng(0).standard_normal((3, 4), np.float32)}


def loop(body, limit="3", condition="on"):
    return parse(f"""g (float[3,4] x) => (float[?,?] y, float[?,?,?] z)
        <int64 n = {{{limit}}}, bool on = {{1}}, bool off = {{0}}, float big = {{5}}> {{
        y, z = Loop<body = b (int64 t, bool c, float[?,4] s) => (bool d, float[?,4] r, float[?,?] o) {{ {body} }}>
            (n, {condition}, x) }}""")


COUNTING = "d = Identity(c) row = Gather(x, t) r = Add(s, row) o = Neg(s)"
FIXED = {
    "loop": loop(COUNTING),
    "growing state": loop("d = Identity(c) r = Concat<axis=0>(s, x) o = Identity(x)"),
    "nested": loop("""d = Identity(c) o = Abs(s)
        r = Loop<body = i (int64 u, bool e, float[?,4] v) => (bool f, float[?,4] w) {
            f = Identity(e) row = Gather(s, t) w = Sub(v, row) }>(n, on, s)"""),
    "scan": parse("""g (float[3,4] x) => (float[3] y, float[3,4] z, float[4,3] q) <float[3] start = {1,2,3}> {
        y, z, q = Scan<num_scan_inputs = 2, scan_input_axes = [1, -1], scan_input_directions = [0, 1],
            scan_output_axes = [-1, 0], scan_output_directions = [1, 0],
            body = b (float[3] s, float[3] a, float[3] e) => (float[3] r, float[3] o, float[3] p) {
                m = Mul(s, a) r = Add(m, e) o = Tanh(r) p = Neg(a) }>(start, x, x) }"""),
}
KEPT = {
    "stops early": loop("r = Add(s, s) m = ReduceMax<keepdims=0>(r) d = Less(m, big) o = Neg(s)", limit="9"),
    "never starts": loop(COUNTING, condition="off"),
    "no trips": loop(COUNTING, limit="0"),
}


@pytest.mark.parametrize("name", FIXED)
def test_known_trips_make_one_program(name, gpu):
    session = Session(FIXED[name], device=gpu)
    assert_same(session.run(None, FEED), run_onnxruntime(FIXED[name], FEED))
    assert [program.cut for program in programs_of(session)] == [""]


@pytest.mark.parametrize("name", KEPT)
def test_other_loops_stay(name, gpu):
    session = Session(KEPT[name], device=gpu)
    assert_same(session.run(None, FEED)[:1], run_onnxruntime(KEPT[name], FEED)[:1])
    assert any(node.op == "Loop" for node in session._graph.nodes)


def test_a_random_body_stays(gpu):
    session = Session(loop("d = Identity(c) r = Neg(s) o = RandomUniformLike<seed=1.0>(x)"), device=gpu)
    assert any(node.op == "Loop" for node in session._graph.nodes)


def test_a_long_loop_plans_its_body_once(gpu, monkeypatch):
    monkeypatch.setattr(unrolling, "MOST_NODES", 8)
    session = Session(FIXED["loop"], device=gpu)
    assert_same(session.run(None, FEED), run_onnxruntime(FIXED["loop"], FEED))
    assert sum(bool(program.steps) for program in programs_of(session)) == 1
