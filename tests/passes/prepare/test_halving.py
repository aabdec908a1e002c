import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx_opt
from onnx_opt.passes.prepare.halving import halved
from onnx_opt.passes.prepare.preparation import prepare, prepare_as_written
from onnx_opt.runtime.cpu.interpreter import Interpreter
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda.graphs import build

# All axes have one size, so that shapes alone do not tell the batch from the others.
X = "float[4,4,4,4] x"
WEIGHTS = (
    "float[4,4,1,1] w, float[4] b, float[4,4] m, float[4,4,4,4] full, float[1,4,4,4] row, int64[4] order = {3,2,1,0},"
    "int64[1] zero = {0}, int64[1] one = {1}, int64[1] last = {-1}, int64[1] first = {-4}, int64[1] far = {-9},"
    "int64[4] shape = {4,4,4,4}, int64[2] flat = {16,16}, int64[2] odd = {1,256}, int64[2] shift = {1,-1},"
    "float[4] near = {1.1,1,1,1}, float[4] double = {1,1,2,1}, float[4] scale = {0.1,0.2,0.3,0.4}"
)
# From `x` to `y` of the same shape.
BY_ROWS = [
    "y = Conv(x, w, b)",
    "y = Add(x, row)",
    "y = Mul(x, m)",
    "y = MatMul(x, m)",
    "y = MatMul(x, x)",
    "y = MatMul(row, x)",
    "y = Softmax<axis=1>(x)",
    "y = LayerNormalization<axis=1>(x, row)",
    "y = InstanceNormalization(x, b, b)",
    "y = BatchNormalization(x, b, b, b, scale)",
    "y = Transpose<perm=[0,3,1,2]>(x)",
    "y = Gather<axis=2>(x, order)",
    "y = Slice(x, last, far, one, last)",
    'y = Pad(x, shift, "", one)',
    't = Resize<mode="linear">(x, "", double) y = AveragePool<kernel_shape=[5,1]>(t)',
    "y = Attention(x, x, x, row)",
    "y = Attention(x, x, x, x)",
    "t = Expand(row, shape) y = Add(x, t)",
    't = MaxPool<kernel_shape=[2,2]>(x) y = Resize(t, "", "", shape)',
    "t = ReduceMean(x, one) y = Expand(t, shape)",
    "t = Reshape(x, flat) u = Softmax(t) y = Reshape(u, shape)",
    "t, u = Split<axis=1, num_outputs=2>(x) y = Concat<axis=1>(u, t)",
    "t = QuantizeLinear(x, scale) y = DequantizeLinear(t, scale)",
    "t = Shape<end=1>(x) u = Cast<to=1>(t) y = Div(x, u)",
]
ACROSS_ROWS = [
    "y = Conv<pads=[2,2,1,1]>(x, x)",
    "y = Add(x, full)",
    "y = MatMul(x, full)",
    "y = Softmax<axis=0>(x)",
    "y = Softmax<axis=-4>(x)",
    "y = LayerNormalization<axis=0>(x, b)",
    "y = LayerNormalization(x, full)",
    "y = Transpose<perm=[1,0,2,3]>(x)",
    "y = Gather(x, order)",
    "y = Slice(x, last, far, zero, last)",
    "y = Slice(x, last, far, first, last)",
    'y = Pad(x, shift, "", zero)',
    'y = Resize<mode="linear">(x, "", near)',
    "y = Attention(x, x, x, full)",
    "t, u, v = BatchNormalization<training_mode=1>(x, b, b, b, scale) y = Relu(t)",
    "t = ReduceSum(x, zero) y = Add(x, t)",
    "t = ReduceSum<keepdims=0>(x, zero) u = Unsqueeze(t, one) y = Add(x, u)",
    "t = ReduceSum<keepdims=0>(x, one) y = Add(x, t)",
    "t = Reshape(x, odd) u = Softmax(t) y = Reshape(u, shape)",
    "t = Reshape(x, flat) u = MatMul(t, t) y = Reshape(u, shape)",
    "t = Reshape(x, flat) u = Gemm<transA=1>(t, t) y = Reshape(u, shape)",
    "t, u = Split<num_outputs=2>(x) y = Concat<axis=0>(u, t)",
    "t, u = MaxPool<kernel_shape=[1,1]>(x) y = Cast<to=1>(u)",
    "t = QuantizeLinear<axis=0>(x, scale) y = DequantizeLinear<axis=0>(t, scale)",
    "t = Expand(full, shape) y = Add(x, t)",
    "t = RandomUniform<shape=[4]>() y = Add(x, t)",
    "y = Relu(full)",
]


def in_halves(proto, feed, rows=4, *, optimize=False):
    """The outputs, or None if the graph is not halved."""
    model = onnx_opt.load(proto)
    prepare(model, "cuda") if optimize else prepare_as_written(model)
    before = model.to_proto()
    half = halved(model, {tensor: feed[tensor.name].shape for tensor in model.graph.inputs}, rows)
    assert model.to_proto() == before
    if half is None:
        return None
    halves = [{name: np.split(x, 2)[at] if len(x) == rows else x for name, x in feed.items()} for at in (0, 1)]
    results = [Interpreter(half.graph).run({x: each[x.name] for x in half.graph.inputs}) for each in halves]
    return [np.concatenate(pair) for pair in zip(*results, strict=True)]


@pytest.mark.parametrize("nodes", BY_ROWS)
def test_halves_give_the_whole_batch(nodes):
    model, feed = build(f"{X} | {WEIGHTS} | {nodes}")
    assert_same(in_halves(model, feed), run_onnxruntime(model, feed), 1e-5)


@pytest.mark.parametrize("nodes", ACROSS_ROWS)
def test_rows_that_differ_or_affect_one_another_stay_whole(nodes):
    assert in_halves(*build(f"{X} | {WEIGHTS} | {nodes}")) is None


def test_an_odd_batch_stays_whole():
    assert in_halves(*build("float[3,4] x | | y = Relu(x)"), rows=3) is None


def test_a_batch_may_be_named_and_other_inputs_go_to_both_halves():
    model, feed = build("float[N,8] x, float[8,5] w | int64[2] s = {-1,1} | t = MatMul(x, w) y = Reshape(t, s)")
    feed["x"] = np.random.default_rng(0).random((6, 8), np.float32)
    assert_same(in_halves(model, feed, rows=6), run_onnxruntime(model, feed), 1e-5)


def test_a_class_token_is_halved_too():
    weight = "float[2,1,2] t = {1,2,1,2}"
    model, feed = build(f"float[2,3,2] x | {weight} | y = Concat<axis=1>(t, x)")
    assert_same(in_halves(model, feed, rows=2), run_onnxruntime(model, feed), 0)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(BY_ROWS * 3 + ACROSS_ROWS), min_size=2, max_size=4))
def test_what_is_halved_after_optimizing_is_right(layers):
    nodes = []
    for number, layer in enumerate(layers):
        names = {"x": f"y{number - 1}" if number else "x", **{name: f"{name}{number}" for name in "tuvy"}}
        nodes.append(re.sub(r"\b[xtuvy]\b", lambda found, names=names: names[found[0]], layer))
    model, feed = build(f"{X} | {WEIGHTS} | {' '.join(nodes)}")
    if outputs := in_halves(model, feed, optimize=True):
        assert_same(outputs, onnx_opt.Session(model).run(None, feed), 1e-5)
