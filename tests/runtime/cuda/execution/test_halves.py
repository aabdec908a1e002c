import numpy as np
import pytest

from onnx_opt import Session
from onnx_opt.runtime.cuda.execution import halves
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda.graphs import build, random_feed
from tests.runtime.cuda.plans import programs_of

NETWORK = (
    "float[N,8,6,6] x, float[8,1,1] s | float[16,8,3,3] w, float[16,5] v, int64[1] two = {2}"
    "| m = Mul(x, s) c = Conv(m, w) p = GlobalAveragePool(c) f = Flatten(p) t = MatMul(f, v)"
    "y, z = TopK(t, two)"
)


def measure(monkeypatch, *, whole, copy, halved):
    times = iter(([whole, copy], [whole, halved]))

    def seconds(device, works, rounds):
        for work in works:
            work()
        return next(times)

    monkeypatch.setattr(halves, "_LEAST_BYTES", 1000)
    monkeypatch.setattr(halves, "_seconds", seconds)


@pytest.fixture
def runs(monkeypatch):
    """The requests that have run in halves."""
    found, run = [], halves.Halves.run
    monkeypatch.setattr(halves.Halves, "run", lambda self, inputs: found.append(inputs) or run(self, inputs))
    return found


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-5), ("fp16", 1e-2)])
def test_requests_like_the_first_run_in_halves(precision, tolerance, gpu, runs, monkeypatch):
    measure(monkeypatch, whole=4, copy=2, halved=3)
    model, _ = build(NETWORK)
    session = Session(model, device=gpu, precision=precision)
    rng = np.random.default_rng(0)
    for batch, in_halves in (4, 2), (4, 1), (6, 0), (4, 1):
        feed = random_feed(model, {"N": batch}, rng)
        runs.clear()
        outputs = session.run(None, feed)
        assert len(runs) == in_halves
        assert_same(outputs, run_onnxruntime(model, feed), tolerance)


@pytest.mark.parametrize(("copy", "halved", "trials"), [(0.5, 3, 0), (2, 3.9, 1)])
def test_halves_must_promise_a_gain_and_show_it(copy, halved, trials, gpu, runs, monkeypatch):
    measure(monkeypatch, whole=4, copy=copy, halved=halved)
    model, feed = build("float[4,300] x | float[300,8] w | y = MatMul(x, w)")
    session = Session(model, device=gpu)
    for _ in range(2):
        assert_same(session.run(None, feed), run_onnxruntime(model, feed), 1e-5)
    assert len(runs) == trials
    assert len(programs_of(session)) == 1


def test_a_later_request_is_not_kept_waiting_for_a_trial(gpu, runs, monkeypatch):
    measure(monkeypatch, whole=4, copy=2, halved=3)
    model, feed = build("float[N,64] x | | y = Neg(x)")
    session = Session(model, device=gpu)
    session.run(None, feed)
    assert (session.run(None, {"x": np.ones((8, 64), "float32")})[0] == -1).all()
    assert not runs


def test_the_results_are_the_same_whichever_way_is_measured_to_be_faster(gpu, monkeypatch):
    monkeypatch.setattr(halves, "_LEAST_BYTES", 1000)
    monkeypatch.setattr(halves, "_LEAST_COPYING", 0)
    model, feed = build("float[4,300] x | | y = Neg(x)")
    session = Session(model, device=gpu)
    for _ in range(2):
        np.testing.assert_array_equal(session.run(None, feed)[0], -feed["x"])


def test_what_needs_float32_keeps_it_in_halves(gpu, runs, monkeypatch):
    measure(monkeypatch, whole=4, copy=2, halved=3)
    model, feed = build("float[4,300] x | float[300,8] w, float k = {1e6} | t = Mul(x, k) y = MatMul(t, w)")
    (y,) = Session(model, device=gpu, precision="fp16").run(None, feed)
    assert runs
    np.testing.assert_allclose(y / 1e6, run_onnxruntime(model, feed)[0] / 1e6, atol=1e-2)


@pytest.mark.gpu
def test_large_halves_arrive_whole(runs, monkeypatch):
    measure(monkeypatch, whole=4, copy=2, halved=3)
    model, _ = build("float[6,1400001] x, float[6,700001] z | | y = Concat<axis=1>(x, z)")
    session = Session(model, device="cuda")
    rng = np.random.default_rng(0)
    for _ in range(5):
        feed = random_feed(model, {}, rng)
        np.testing.assert_array_equal(session.run(None, feed)[0], np.concatenate([*feed.values()], axis=1))
    assert len(runs) == 6
