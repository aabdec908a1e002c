import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_opt import load, optimize
from onnx_opt.passes.analysis.products import is_learned
from onnx_opt.passes.analysis.sensitivity import Sensitivity, Use, uses_of
from onnx_opt.rewriter import Constant
from onnx_opt.rewriter.inference import infer_graph
from tests.expressions import Builder, counts
from tests.judge import assert_same, run_onnxruntime
from tests.small_models import parse


def graph_of(formula):
    m = Builder(20)
    graph = load(m.model(formula(m, m.input("x", 1, 2, 2, 2)), feed=m.feed({}))).graph
    infer_graph(graph)
    return graph


def optimized_on(formula, x, tolerance=0):
    m = Builder(20)
    feed = {"x": np.asarray(x, np.float32)}
    model = m.model(formula(m, m.input("x", *feed["x"].shape)), feed=feed)
    result = optimize(model)
    assert_same(run_onnxruntime(result, feed), run_onnxruntime(model, feed), tolerance)
    return result


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda m, x: m.Less(x * 2.0, 0.5), Use.COMPARISON),
        (lambda m, x: m.Equal(x, -np.inf), Use.NONE),
        (lambda m, x: (x + 1.0).transpose(3, 2, 1, 0).cast(np.int64), Use.ROUNDING),
        (lambda m, x: m.ArgMax(m.Softmax(x)), Use.RANKING),
        (lambda m, x: m.GridSample(m.weight(1, 1, 4, 4), x @ m.weight(2, 2)), Use.GRID),
        (lambda m, x: m.GridSample(x, m.weight(1, 3, 3, 2)), Use.NONE),
        (lambda m, x: m.Sin(x * 100.0), Use.ANGLE),
        (lambda m, x: m.Sin(x @ m.weight(2, 4000)), Use.NONE),
        (lambda m, x: m.Log(m.Max(x, 1e-9)), Use.LOGARITHM),
        (lambda m, x: m.Log(m.Sigmoid(x)), Use.NONE),
        (lambda m, x: 1.0 / m.ReduceSum(x), Use.DIVISOR),
        (lambda m, x: (x + 5.0) ** -1.0, Use.DIVISOR),
        (lambda m, x: x / m.Sqrt(m.ReduceMean(x * x)), Use.NONE),
    ],
)
def test_each_kind_of_use_and_where_it_ends(formula, expected):
    graph = graph_of(formula)
    assert uses_of(graph.inputs[0], graph) == Sensitivity(graph).uses(graph.inputs[0]) == expected


def test_uses_are_followed_through_branches_and_loops():
    graph = load(
        parse("""g (float[2] x, float[2] z, bool c, int64 n) => (float[2] y, float[2] w) {
            chosen = If(c) <then_branch = a () => (float[2] t) { t = Neg(x) },
                            else_branch = b () => (float[2] e) { e = Abs(x) }>
            y = Floor(chosen)
            w = Loop(n, c, z) <body = l (int64 i, bool go, float[2] s) => (bool on, float[2] r) {
                on = Identity(go) r = Cos(s) }>
        }""")
    ).graph
    infer_graph(graph)
    for tensor, expected in zip(graph.inputs, (Use.ROUNDING, Use.ANGLE), strict=False):
        assert uses_of(tensor, graph) == Sensitivity(graph).uses(tensor) == expected


STEPS = {
    "scale": lambda m, x: x * 3.0,
    "square": lambda m, x: x * x,
    "squash": lambda m, x: m.Sigmoid(x),
    "mix": lambda m, x: x @ m.weight(2, 2),
    "wave": lambda m, x: m.Cos(x),
    "floor": lambda m, x: m.Floor(x),
    "invert": lambda m, x: x + m.Reciprocal(m.Abs(x) + 1.0),
    "gate": lambda m, x: m.Where(m.Greater(x, 0.0), x, 0.0),
}


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=8))
def test_asking_about_one_tensor_agrees_with_the_whole_analysis(steps):
    def chain(m, x):
        for step in steps:
            x = STEPS[step](m, x)
        return x

    graph = graph_of(chain)
    whole = Sensitivity(graph)
    for tensor in (*graph.inputs, *(node.outputs[0] for node in graph.nodes if node.op != "Greater")):
        assert uses_of(tensor, graph) == whole.uses(tensor)


def test_designed_weights_are_told_from_learned_ones():
    rng = np.random.default_rng(0)
    bell = np.exp(-(np.arange(-3, 4) ** 2) / 4)
    for designed in np.ones((5, 5)), np.full((3, 3), 1 / 9), np.outer(bell, bell), np.arange(64.0), np.eye(9):
        assert not is_learned(Constant("w", designed))
    assert is_learned(Constant("w", rng.normal(size=(4, 3, 3, 3))))


BOX = np.ones((1, 1, 5, 5))


@pytest.mark.parametrize(
    "erode",
    [
        lambda m, x: m.Equal(m.Conv(x, BOX) / 25.0, 1.0),
        lambda m, x: m.GreaterOrEqual(m.Conv(x / 25.0, BOX) * 1.0, 0.999),
        lambda m, x: m.Floor(m.Relu(m.MaxPool(m.Conv(x, BOX) / 25.0, kernel_shape=[2, 2]))),
        lambda m, x: m.BatchNormalization(m.Conv(x, BOX), [1.0], [0.0], [0.0], [625.0], epsilon=0.0).cast(np.int32),
        lambda m, x: m.Equal(m.Gemm(m.Flatten(x), np.ones((81, 1))) / 81.0, 1.0),
    ],
)
def test_an_exact_sum_keeps_its_division_before_a_step(erode):
    assert counts(optimized_on(erode, np.ones((1, 1, 9, 9)))).keys() & {"Div", "BatchNormalization"}


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x: m.Greater(m.Conv(x, m.weight(2, 1, 3, 3)) / 25.0, 0.0),
        lambda m, x: m.Equal(m.Conv(x, BOX) / 32.0, 25 / 32),
        lambda m, x: m.Tanh(m.Conv(x, BOX) / 25.0),
    ],
    ids=["learned weights", "a power of two", "no step"],
)
def test_other_divisions_are_folded(formula):
    assert "Div" not in counts(optimized_on(formula, np.ones((1, 1, 9, 9)), 1e-6))


@pytest.mark.parametrize("use", [lambda m, x: m.Log(x), lambda m, x: 1.0 / x, lambda m, x: m.Sqrt(x * 2.0)])
@pytest.mark.parametrize(
    "offset",
    [
        lambda m, x: x + 1.0,
        lambda m, x: m.Gemm(x, np.eye(2), np.ones(2)),
        lambda m, x: m.LayerNormalization(x, np.ones(2), np.ones(2), epsilon=0.0),
    ],
)
def test_an_epsilon_survives_the_offset_before_it(offset, use):
    optimized_on(lambda m, x: use(m, offset(m, x) + 1e-8), [[-1, 1]], 1e-6)


def test_offsets_of_one_size_merge_before_a_logarithm():
    assert counts(optimized_on(lambda m, x: m.Log(x + 1.0 + 2.0), [0, 1], 1e-6))["Add"] == 1


@pytest.mark.parametrize("use", [lambda m, p: m.Log(p), lambda m, p: m.Log(1.0 / p), lambda m, p: m.Greater(p, 0.0)])
def test_a_spelled_out_sigmoid_keeps_its_tail(use):
    result = optimized_on(lambda m, x: use(m, 1.0 / (m.Exp(-x) + 1.0)), [-30, -20, -15, 2], 1e-5)
    assert "Sigmoid" not in counts(result)


def test_the_factors_of_an_angle_are_not_merged():
    optimized_on(lambda m, x: m.Sin(x * 0.37 * 6.2831855), np.arange(50_000, 50_100))
