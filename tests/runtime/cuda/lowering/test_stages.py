"""Operators that are traced into one stage, and values that cross from one stage to the next."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnx_opt import Session
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda.graphs import build
from tests.runtime.cuda.plans import launch_names, parse, programs_of

# The graph, as in graphs.py, and the most launches that it may take.
TRACED = {
    "dropout": ("float[3,5] x | | t = Dropout(x) y = Neg(t)", 1),
    "range": (
        "float[N,8] x | int64 a = {0}, int64 d = {1}, int64[1] one = {1} | s = Shape(x) n = Gather(s, a)"
        "r = Range(a, n, d) f = Cast<to=1>(r) u = Unsqueeze(f, one) y = Add(x, u)",
        1,
    ),
    "resize": ('float[1,3,6,5] x | float[4] s = {1,1,2,1.5} | y = Resize<mode="linear">(x, , s)', 1),
    "running-sum": ("int32[3,70] x | int64 a = {1} | y = CumSum<exclusive=1, reverse=1>(x, a)", 2),
    "one-hot": ("bool[2,3] x | int64 d = {4}, float[2] v = {-1,3} | i = Cast<to=7>(x) y = OneHot(i, d, v)", 1),
    "einsum": ('float[2,4,4] x, float[4,9] k | | y = Einsum<equation="bii,ij->bj">(x, k)', 1),
    "scatter-nd": ("float[5,8] x, float[2,8] u | int64[2,1] i = {-1,2} | y = ScatterND(x, i, u)", 3),
    "scatter-elements": (
        "float[3,4] x, float[3,1] u | | i = ArgMax<axis=1>(x) y = ScatterElements<axis=1>(x, i, u)",
        3,
    ),
    "grid-sample": ("float[1,3,5,6] x, float[1,4,4,2] g | | y = GridSample(x, g)", 5),
    "pad-with-data": ("float[2,3] x, float v | int64[4] p = {1,0,0,2} | y = Pad(x, p, v)", 1),
    "lstm": ("float[9,2,16] x | float[1,64,16] w, float[1,64,16] r | y = LSTM<hidden_size=16>(x, w, r)", 6),
    "gru": ("float[9,2,16] x | float[1,48,16] w, float[1,48,16] r | y = GRU<hidden_size=16>(x, w, r)", 5),
    "if-on-a-size": (
        "float[N,8] x | int64 a = {0}, int64 two = {2} | s = Shape(x) n = Gather(s, a) c = Greater(n, two)"
        "t = If<then_branch = g () => (float[?,8] p) { p = Exp(x) },"
        "else_branch = h () => (float[?,8] q) { q = Abs(x) }>(c)"
        "y = Neg(t)",
        1,
    ),
    "sliced-table": (
        "float[N,64] x | float[512,64] table, int64[1] zero = {0}"
        "| n = Shape<end=1>(x) rows = Slice(table, zero, n) y = Gemm<transB=1>(x, rows)",
        1,
    ),
    "concat-of-a-concat": (
        "float[2,40] x, float[2,40] k | | a = Softmax(x) b = Softmax(k) c = Concat<axis=1>(a, b) d = Exp(c)"
        "e = Concat<axis=1>(a, b, c) m = ReduceMax(d) y = Mul(e, m)",
        6,
    ),
}


@pytest.mark.parametrize("name", TRACED)
def test_it_runs_in_one_stage(name, gpu):
    text, most = TRACED[name]
    model, feed = build(text)
    session = Session(model, device=gpu)
    assert_same(session.run(None, feed), run_onnxruntime(model, feed))
    assert len(launch_names(session)) <= most


def test_each_branch_gets_its_own_plan(gpu):
    model = parse("""g (float[2] x, bool c) => (float[2] y) {
        y = If<then_branch = a () => (float[2] p) { p = Neg(x) },
            else_branch = b () => (float[2] q) { q = Abs(x) }>(c) }""")
    session, x = Session(model, device=gpu), np.array([1, -2], np.float32)
    for taken in (True, False, True):
        assert session.run(None, {"x": x, "c": np.array(taken)})[0].tolist() == ([-1, 2] if taken else [1, 2])
    assert len(programs_of(session)) == 2


def test_outputs_that_repeat_an_input_or_each_other_are_the_callers_own(gpu):
    model = parse("g (float[2] x) => (float[2] x, float[2] a, float[2] b) { a = Neg(x) b = Identity(a) }")
    session, x = Session(model, device=gpu), np.array([1, 2], np.float32)
    results = session.run(None, {"x": x})
    session.run(None, {"x": 2 * x})
    results[0][:], results[1][:] = 0, 0
    assert (x.tolist(), results[2].tolist()) == ([1, 2], [-1, -2])


def test_a_default_can_be_overridden_and_left_out_again(gpu):
    session = Session(
        parse("g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {3,4}> { y = Mul(x, w) }"), device=gpu
    )
    x = np.ones(2, np.float32)
    results = [session.run(None, feed)[0].tolist() for feed in ({"x": x}, {"x": x, "w": 2 * x}, {"x": x})]
    assert results == [[3, 4], [2, 2], [3, 4]]
    assert list(session.bind({"x": x}).inputs) == ["x"]


def test_exchanged_types_reach_subgraphs_and_lone_operators_widened(gpu):
    model = parse("""g (float[4] x, int64 n) => (float[2] y, float[4] z) <int64[1] k = {2}, bool on = {1}> {
        y, i = TopK(x, k)
        z = Loop<body = b (int64 t, bool c, float[4] s) => (bool d, float[4] r) {
            d = Identity(c)  q = SequenceConstruct(x, s)  j = ConcatFromSequence<axis=0>(q)
            m = ReduceMax(j)  r = Add(s, m) }>(n, on, x) }""")
    feed = {"x": np.array([1, 4, 2, 3], np.float16), "n": np.array(2)}
    results = Session(model, device=gpu, precision="fp16", keep_io_types=False).run(None, feed)
    assert_same(results, [np.array([4, 3], np.float16), np.array([13, 16, 14, 15], np.float16)])


def test_rows_of_a_4_bit_table_can_be_an_output(gpu):
    model = parse("g (int64[2] i) => (int4[2,2] y) { y = Gather(t, i) }")
    table = np.array([[1, -2], [3, -8], [7, 0]], ml_dtypes.int4)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "t"))
    (rows,) = Session(model, device=gpu).run(None, {"i": np.array([2, 1])})
    assert (rows.dtype, rows.tolist()) == (table.dtype, [[7, 0], [3, -8]])


def test_a_binding_reads_an_input_of_8_bit_floats(gpu):
    session = Session(parse("g (float8e4m3fn[2] x) => (float[2] y) { y = Cast<to=1>(x) }"), device=gpu)
    bound = session.bind({"x": np.array([1.5, -2], ml_dtypes.float8_e4m3fn)})
    bound.run()
    bound.synchronize()
    assert bound.outputs["y"].tolist() == [1.5, -2]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_masks_and_squares_past_the_range_of_float16_survive(precision, gpu):
    model, feed = build(
        "float[4,64] x, bool[4,64] m | float[64,64] w, float low = {-3e38}, float zero = {0}, float big = {300}"
        "| t = MatMul(x, w) s = Mul(t, big) q = Mul(s, s) v = ReduceMean(q) r = Sqrt(v) n = Div(s, r)"
        "b = Where(m, zero, low) u = Add(n, b) p = Softmax(u) c = Softmax<axis=0>(u) y = Add(p, c)"
    )
    feed["m"][0] = False
    assert_same(Session(model, device=gpu, precision=precision).run(None, feed), run_onnxruntime(model, feed), 2e-2)


def test_a_long_chain_of_operators_that_fuse_is_cut_up(planner):
    nodes = " ".join(f'u{n + 1} = Pad<mode="edge">(u{n}, p)' for n in range(400))
    model = parse(f"g (float[4] u0) => (float[?] u400) <int64[2] p = {{1,0}}> {{ {nodes} }}")
    assert Session(model, device="cuda").run(None, {"u0": np.ones(4, np.float32)})[0].shape == (404,)
