"""What 16 bits must not lose. Results run in a Session, which holds each tensor in its own type."""

import numpy as np
import pytest

from models import BUILDERS
from onnx_opt import Session, optimize
from onnx_opt.rewriter import Constant
from tests.expressions import Builder
from tests.judge import assert_same, run_onnxruntime
from tests.small_models import calls_made_by, parse

RNG = np.random.default_rng(0)


def narrow_share(model):
    weights = {x for node in model.graph.walk() for x in node.inputs if isinstance(x, Constant) and x.dtype.kind == "f"}
    return sum(x.size for x in weights if x.dtype == np.float16) / sum(x.size for x in weights)


def converted(formula, **feed):
    m = Builder(20)
    feed = {name: np.asarray(value, np.float32) for name, value in feed.items()}
    model = m.model(formula(m, *(m.input(name, *value.shape) for name, value in feed.items())), feed=feed)
    result = optimize(model, precision="fp16")
    for session in Session(result), Session(model, precision="fp16"):
        assert_same(session.run(None, feed), run_onnxruntime(model, feed), 1e-2)
    assert narrow_share(result) > 0
    return result


@pytest.mark.parametrize("floor", [lambda m, x: m.Clip(x, 1e-9), lambda m, x: m.Max(x, 1e-9), lambda m, x: x + 1e-9])
def test_the_floor_under_a_masked_mean_survives(floor):
    def pool(m, x, mask):
        return m.ReduceMean(x @ m.weight(4, 4) * mask, [1]) / floor(m, m.ReduceMean(mask, [1]))

    converted(pool, x=RNG.normal(size=(2, 3, 4)), mask=[[[1], [1], [0]], [[0], [0], [0]]])


def test_the_tail_of_a_softmax_reaches_its_logarithm():
    converted(lambda m, x: m.Log(m.Softmax(x @ m.constant(9 * np.eye(2)))), x=[[2, -2]])


def test_a_float_that_becomes_an_index_stays_exact():
    def look_up(m, seconds):
        return m.Gather(m.weight(5000, 2), m.Round(seconds * 100.0).cast(np.int64)) @ m.weight(2, 2)

    converted(look_up, seconds=[20.49, 30.01, 40.95])


def test_a_sampling_grid_stays_exact():
    def warp(m, image, flow):
        base = np.stack([np.linspace(0.5, 0.95, 32), np.zeros(32)], -1)[None, None]
        return m.GridSample(m.Conv(image, [[[[0.5]]]]), (flow + m.constant(base)) @ m.constant(np.eye(2)))

    converted(warp, image=RNG.normal(size=(1, 1, 2, 4096)), flow=RNG.normal(0, 0.001, (1, 1, 32, 2)))


def test_angles_stay_exact():
    converted(lambda m, step: m.Sin(step * np.geomspace(1, 0.1, 8)) @ m.weight(8, 8), step=[[981.3], [750.7]])


def test_a_comparison_sees_float32():
    converted(lambda m, t, x: m.Where(m.Greater(t + 0.25, 3000.5), x @ m.weight(2, 2), 0.0), t=[3000.4], x=[[1, 2]])


def test_what_would_vanish_stays_wide():
    converted(lambda m, x: m.Tanh(m.Relu(m.Relu(x @ m.weight(2, 2) * 3e-4) * 3e-4) * 3e3 * x * 3e3), x=[[1, -2]])


def test_deep_layers_stay_narrow_before_a_threshold():
    def detect(m, x):
        return m.Greater(m.Sigmoid(m.Relu(x @ m.weight(80, 80)) @ m.weight(80, 80)), 2.0)

    assert narrow_share(converted(detect, x=RNG.normal(size=(1, 80)))) > 0.99


def test_only_the_residual_stream_of_t5_stays_wide():
    model, feeds = BUILDERS["t5"]()
    result = optimize(model, precision="fp16")
    assert narrow_share(result) > 0.9
    for feed in feeds:
        assert_same(Session(result).run(None, feed), run_onnxruntime(model, feed), 5e-3)


def test_a_session_holds_the_residual_stream_of_t5(device):
    model, feeds = BUILDERS["t5"]()
    session = Session(model, device=device, precision="fp16")
    for feed in feeds:
        assert_same(session.run(None, feed), run_onnxruntime(model, feed), 5e-3)


@pytest.mark.parametrize("sampled", [False, True])
def test_a_stream_that_a_loop_carries_stays_wide(sampled):
    model = parse("""g (float[3,2] x) => (float[3,2] y) <int64 n = {2}, bool yes = {1}, float[2] gain = {1, 1},
        float[2,2] up = {30, -20, -10, 40}, float[2,2] down = {4000, -3000, 500, 2000}, float[2,2] head = {1,2,3,4}> {
        stream = Loop(n, yes, x) <body = l (int64 i, bool go, float[3,2] h) => (bool on, float[3,2] out) {
            on = Identity(go)  scaled = LayerNormalization(h, gain)  wide = MatMul(scaled, up)  active = Relu(wide)
            update = MatMul(active, down)  out = Add(h, update) }>
        normed = LayerNormalization(stream, gain)
        y = MatMul(normed, head)
    }""")
    feed = {"x": np.float32([[1, 0], [0, 1], [3, -1]])}
    result = optimize(model, precision="fp16", feeds=[feed] if sampled else None)
    assert_same(Session(result).run(None, feed), run_onnxruntime(model, feed), 5e-3)
    assert narrow_share(result) > 0.3


@pytest.mark.parametrize(
    ("stored", "precision", "name"), [("double", "fp16", "float64"), ("float16", "bf16", "float16")]
)
def test_a_conversion_that_converts_nothing_says_so(stored, precision, name):
    model = parse(f"g ({stored}[N,4] x, {stored}[4,4] w) => ({stored}[N,4] y) {{ y = MatMul(x, w) }}")
    with pytest.warns(UserWarning, match=f"{precision} converted nothing.*computes in {name}"):
        optimize(model, precision=precision)


def test_the_work_is_linear_in_the_number_of_ifs():
    def work(count):
        steps = "\n".join(
            f"""h{i + 1} = If(flag) <then_branch = yes () => (float[2,2] a{i}) {{ a{i} = MatMul(h{i}, w) }},
                                     else_branch = no () => (float[2,2] b{i}) {{ b{i} = Relu(h{i}) }}>"""
            for i in range(count)
        )
        model = parse(f"g (float[2,2] h0, bool flag) => (float[2,2] h{count}) <float[2,2] w = {{0,1,1,0}}> {{{steps}}}")
        return calls_made_by(optimize, model, passes=[], precision="fp16")

    work(2)  # imports and caches
    assert work(200) / work(50) < 4.4
