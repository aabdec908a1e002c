"""A model that was exported at one batch size computes each row of a larger batch as it did alone."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_opt import OnnxOptError, optimize
from tests.expressions import Builder
from tests.judge import assert_same, run_onnxruntime


def exported(formula, shape, opset=18):
    m = Builder(opset)
    result = formula(m, m.input("x", *shape))
    return m.model(result, feed=m.feed({"T": 3}))


def assert_frees(formula, shape, *, axis=0, size="N", opset=18):
    model = exported(formula, shape, opset)
    wanted = [size if index == axis else each for index, each in enumerate(shape)]
    rng = np.random.default_rng(0)
    for passes in [], None:
        result = optimize(model, input_shapes={"x": wanted}, passes=passes, verify=passes is None)
        onnx.checker.check_model(result.to_proto(), full_check=True)
        for count in (1, 2, 3) if size == "N" else (size // shape[axis],):
            rows = [rng.normal(size=[5 if n == "T" else n for n in shape]).astype(np.float32) for _ in range(count)]
            expected = np.concatenate([run_onnxruntime(model, {"x": row})[0] for row in rows], axis)
            assert_same(run_onnxruntime(result, {"x": np.concatenate(rows, axis)}), [expected])


def torch_attention(m, x):
    """As nn.MultiheadAttention exports it: the sequence first, and the batch merged with the heads or the rows."""
    heads = x.transpose(1, 0, 2).reshape(5, 2, 4).transpose(1, 0, 2)
    mixed = m.Softmax(heads @ heads.transpose(0, 2, 1)) @ heads
    return m.Gemm(mixed.transpose(1, 0, 2).reshape(5, 8), m.weight(8, 8)).reshape(5, 1, 8).transpose(1, 0, 2)


def recurrent(m, x):
    state = m.weight(1, 1, 2)
    y = m.LSTM(x.transpose(1, 0, 2), m.weight(1, 8, 8), m.weight(1, 8, 2), None, None, state, state, hidden_size=2)
    return m.Squeeze(y, [1]).transpose(1, 0, 2)


CASES = {
    "flatten": (lambda m, x: m.Conv(x, m.weight(2, 3, 1, 1)).reshape(1, 32) @ m.weight(32, 5), (1, 3, 4, 4)),
    "the rest": (lambda m, x: m.Softmax(x.reshape(1, -1)), (1, 3, 4)),
    "rows": (lambda m, x: m.Softmax(x.reshape(-1, 4)).reshape(1, 3, 4), (1, 3, 4)),
    "shuffle": (lambda m, x: x.reshape(1, 2, 3, 4).transpose(0, 2, 1, 3).reshape(1, 6, 2, 2), (1, 6, 2, 2)),
    "windows": (lambda m, x: m.Softmax(x.reshape(4, 2, 3), axis=1).reshape(1, 8, 3), (1, 8, 3)),
    "squeezed": (lambda m, x: (m.Squeeze(x) @ m.weight(4, 2)).unsqueeze(0), (1, 3, 4)),
    "class token": (lambda m, x: m.Concat(m.weight(1, 1, 4), x, axis=1) + m.weight(1, 4, 4), (1, 3, 4)),
    "resize": (lambda m, x: m.Resize(x, None, None, [1, 2, 6, 6]), (1, 2, 3, 3)),
    "slice": (lambda m, x: m.Slice(x, [0, 1], [1, 3]), (1, 4)),
    "grid": (lambda m, x: m.GridSample(x, m.weight(1, 2, 2, 2) * 0.5), (1, 2, 3, 3)),
    "computed": (lambda m, x: m.Reshape(x, m.Concat(x.size(0), [2, 6], axis=0)), (1, 3, 4)),
    "a free length": (lambda m, x: m.Softmax(x.reshape(1, -1, 2, 2), axis=1).reshape(1, -1, 4), (1, "T", 4)),
    "joined states": (lambda m, x: x.transpose(1, 0, 2).reshape(1, 8), (1, 2, 4)),
    "attention": (torch_attention, (1, 5, 8)),
    "recurrent": (recurrent, (1, 5, 8)),
}


@pytest.mark.parametrize("name", CASES)
def test_written_sizes_are_rewritten(name):
    assert_frees(*CASES[name])


def test_other_batches_and_axes():
    assert_frees(*CASES["flatten"], size=4)
    assert_frees(*CASES["flatten"], opset=9)
    assert_frees(lambda m, x: m.Expand(m.Softmax(x.reshape(2, 1, 12)), [2, 3, 12]), (2, 3, 4))
    assert_frees(lambda m, x: m.Softmax(x.reshape(3, 1, 2, 2)), (3, 1, 4), axis=1)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.permutations([1, 2, 3, 4]), min_size=1, max_size=3), st.data())
def test_chains_of_views_are_right_or_refused(shapes, data):
    orders = [data.draw(st.permutations(range(4))) for _ in shapes]

    def chain(m, x):
        for shape, order in zip(shapes, orders, strict=True):
            x = m.Tanh(x.reshape(*shape) + m.weight(*shape)).transpose(*order)
        return x.reshape(1, 24)

    try:
        assert_frees(chain, (1, 24))
    except OnnxOptError as error:
        assert "only suits" in str(error)


@pytest.mark.parametrize(
    ("formula", "op"),
    [
        (lambda m, x: m.Gather(x, 0), "Gather"),
        (lambda m, x: x - m.ReduceMean(x), "ReduceMean"),
        (lambda m, x: m.Softmax(m.Squeeze(x, [0]), axis=0), "Softmax"),
        (lambda m, x: m.Concat(x, x, axis=0), "Concat"),
        (lambda m, x: m.Squeeze(x, [0]) + m.weight(3, 4), "Add"),
        (lambda m, x: m.Compress(x, m.Greater(m.weight(3), -9.0), axis=1).reshape(1, -1), "Reshape"),
    ],
)
def test_a_node_that_needs_the_old_batch_is_named(formula, op):
    with pytest.raises(OnnxOptError, match=f"{op} '{op}.*only suits a batch of 1"):
        optimize(exported(formula, (1, 3, 4)), input_shapes={"x": ["N", 3, 4]})


def test_another_freed_size_is_refused_only_where_it_is_written_in():
    for shape in [1, 3, "H", "W"], ["N", 3, "H", "W"], ["N", 3, 8, 8]:
        with pytest.raises(OnnxOptError, match=r"Reshape .* only suits the sizes"):
            optimize(exported(*CASES["flatten"]), input_shapes={"x": shape})
    pooled = exported(lambda m, x: m.GlobalAveragePool(x).reshape(1, 3), (1, 3, 4, 4))
    result = optimize(pooled, input_shapes={"x": ["N", 3, "H", "W"]}, verify=True)
    assert run_onnxruntime(result, {"x": np.ones((2, 3, 5, 7), np.float32)})[0].shape == (2, 3)
