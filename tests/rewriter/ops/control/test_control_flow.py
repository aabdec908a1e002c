import numpy as np
import pytest

import onnx_opt
from onnx_opt import OnnxOptError, Session
from onnx_opt.rewriter.inference import infer_graph
from tests.rewriter.ops.differential import agree_on_model, floats, parse

IF = """g (bool c, float[N,3] x) => (float[?,?] y) { y = If(c) <
    then_branch = a () => (float[?,?] r) { r = Neg(x) },
    else_branch = b () => (float[?,?] r) { r = Concat<axis=1>(x, x) }> }"""
LOOP = """g (int64 m, bool go, float[2] x, float limit) => (float[?] grown, float[?,2] rows) {
    grown, rows = Loop(%s, %s, x) <body = b (int64 i, bool c, float[?] v) => (bool more, float[?] w, float[2] row) {
        f = Cast<to=1>(i)  more = Less(f, limit)  row = Mul(x, f)  w = Concat<axis=0>(v, row) }> }"""
COUNTED = """g (float[N,2] x) => (float[?,?] rows) { n = Shape<end=1>(x)
    rows = Loop(n, "") <body = b (int64 i, bool c) => (bool d, float[2] row) {
        d = Identity(c) row = Gather(x, i) }> }"""
SCAN = """g (float[2] s, float[2,T] x, float[T,2] z) => (float[2] last, float[?,?] a, float[?,?] b) {
    last, a, b = Scan(s, x, z) <num_scan_inputs=2, scan_input_axes=[-1,0], scan_input_directions=[1,0],
        scan_output_axes=[0,1], scan_output_directions=[0,1],
        body = f (float[?] h, float[?] p, float[?] q) => (float[?] n, float[?] u, float[?] v) {
            t = Mul(h, p)  n = Add(t, q)  u = Neg(n)  v = Sub(p, q) }> }"""


def inferred_shapes(text):
    graph = onnx_opt.load(parse(text)).graph
    infer_graph(graph)
    return [["?" if "?" in str(dim) else str(dim) for dim in tensor.shape] for tensor in graph.outputs]


@pytest.mark.parametrize("condition", [False, True])
def test_if(condition):
    agree_on_model(parse(IF), {"c": np.array(condition), "x": floats(2, 3)})


@pytest.mark.parametrize("inputs", [("m", "go"), ('""', "go"), ("m", '""')])
@pytest.mark.parametrize(
    ("trips", "go", "limit"), [(3, True, 9), (9, True, 2), (0, True, 2), (-1, True, 2), (3, False, 2)]
)
def test_loop(inputs, trips, go, limit):
    feed = {"m": np.array(trips), "go": np.array(go), "x": floats(2), "limit": np.array(limit, np.float32)}
    agree_on_model(parse(LOOP % inputs), feed)


@pytest.mark.parametrize("batch", [0, 3])
def test_loop_over_the_batch(batch):
    agree_on_model(parse(COUNTED), {"x": floats(batch, 2)})


def test_a_trip_number_declared_as_a_vector_is_one():
    text = """g (int64 m) => (int64[?,1] y) {
        y = Loop(m, "") <body = b (int64[1] i, bool[1] c) => (bool[1] d, int64[1] r)
        { d = Identity(c) r = Neg(i) }> }"""
    agree_on_model(parse(text), {"m": np.array(3)})


def test_scan():
    agree_on_model(parse(SCAN), {"s": floats(2), "x": floats(2, 5), "z": floats(5, 2, seed=1)})


def test_scan_of_nothing_returns_its_states():
    last, a, b = Session(parse(SCAN)).run(None, {"s": floats(2), "x": floats(2, 0), "z": floats(0, 2)})
    assert (last.tolist(), a.shape, b.shape) == (floats(2).tolist(), (0, 2), (2, 0))


def test_scanned_inputs_must_be_equally_long():
    with pytest.raises(OnnxOptError, match=r"lengths \[5, 4\]"):
        Session(parse(SCAN)).run(None, {"s": floats(2), "x": floats(2, 5), "z": floats(4, 2)})


def test_batched_scan_pads_short_sequences():
    text = """g (int64[2] n, float[2,1] s, float[2,3,1] x) => (float[2,1] last, float[2,3,1] y) {
        last, y = Scan(n, s, x) <num_scan_inputs=1, directions=[1],
        body = f (float[1] h, float[1] p) => (float[1] t, float[1] u) { t = Add(h, p) u = Neg(t) }> }"""
    agree_on_model(parse(text, 8), {"n": np.array([3, 2]), "s": floats(2, 1), "x": floats(2, 3, 1)})


@pytest.mark.parametrize(
    ("text", "shapes"), [(IF, [["N", "?"]]), (COUNTED, [["N", "2"]]), (SCAN, [["2"], ["T", "2"], ["2", "T"]])]
)
def test_shapes_are_inferred_through_bodies(text, shapes):
    assert inferred_shapes(text) == shapes


@pytest.mark.parametrize("position", [-3, -1, 0, 2])
def test_sequences(position):
    text = """g (float[5,2] x, int64 p)
        => (seq(float[?,2]) s, float[?,2] at, seq(float[?,2]) fewer, float[?,2] y, int64 n)
        <int64 two = {2}> { s = SplitToSequence(x, two)  at = SequenceAt(s, p)  fewer = SequenceErase(s, p)
        more = SequenceInsert(s, x, p)  y = ConcatFromSequence<axis=0>(more)  n = SequenceLength(more) }"""
    agree_on_model(parse(text), {"x": floats(5, 2), "p": np.array(position)})
    with pytest.raises(OnnxOptError, match="position 4 is out of range"):
        Session(parse(text)).run(None, {"x": floats(5, 2), "p": np.array(4)})


def test_a_loop_carries_a_sequence():
    text = """g (int64 m, float[2] x) => (float[?,2] y) { e = SequenceEmpty()
        s = Loop(m, "", e) <body = b (int64 i, bool c, seq(float[2]) a) => (bool d, seq(float[2]) z) {
            d = Identity(c)  f = Cast<to=1>(i)  t = Add(x, f)  z = SequenceInsert(a, t) }>
        y = ConcatFromSequence<axis=0, new_axis=1>(s) }"""
    agree_on_model(parse(text), {"m": np.array(3), "x": floats(2)})


def test_an_optional_input_can_be_left_out():
    session = Session(parse("g (optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }"))
    assert [session.run(None, feed)[0].item() for feed in ({}, {"x": None}, {"x": floats(2)})] == [False, False, True]
