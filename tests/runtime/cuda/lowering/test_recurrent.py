"""A recurrent layer is one kernel for any length, and gives ONNX Runtime's result however it is shared out."""

import numpy as np
import pytest

from onnx_opt import Session
from onnx_opt.runtime.cuda.codegen.recurrence import Share
from onnx_opt.runtime.cuda.schedule import recurrent
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda.codegen.test_kernels import assert_close, each_candidate
from tests.runtime.cuda.emulator import Emulator, Planner
from tests.runtime.cuda.graphs import build, random_feed
from tests.runtime.cuda.plans import assert_compiles, for_any_size, launch_names, programs_of

BOTH = 'direction="bidirectional"'
LAYERS = {
    "lstm": "float[4,9,5] x, float[2,9,21] h, float[2,9,21] c | float[2,84,5] w, float[2,84,21] r, float[2,168] b,"
    "int32[9] n = {4,1,2,3,4,4,2,1,3}, float[2,63] p"
    f"| y, yh, yc = LSTM<hidden_size=21, {BOTH}>(x, w, r, b, n, h, c, p)",
    "gru": "float[4,3,8] x | float[1,60,8] w, float[1,60,20] r, float[1,120] b"
    '| y, yh = GRU<hidden_size=20, linear_before_reset=1, direction="reverse">(x, w, r, b)',
    "gru-reset-first": "float[3,9,8] x, float[2,9,13] h | float[2,39,8] w, float[2,39,13] r, float[2,78] b"
    f"| y, yh = GRU<hidden_size=13, clip=0.9, {BOTH}>(x, w, r, b, , h)",
    "one-step": "float[1,1,8] x, float[1,1,64] h, float[1,1,64] c | float[1,256,8] w, float[1,256,64] r"
    "| y, yh, yc = LSTM<hidden_size=64>(x, w, r, , , h, c)",
    "rnn-fed-weights": "float[3,2,8] x, float[2,35,35] r | float[2,35,8] w"
    f'| y, yh = RNN<hidden_size=35, activations=["Softsign", "Relu"], {BOTH}>(x, w, r)',
}
SHARES = {
    "block": Share(6, 2, 8, False),
    "cluster": Share(2, 2, 8, False),
    "cluster-of-few-rows": Share(2, 1, 4, False),
    "cluster-of-many-rows": Share(2, 4, 16, False),
    "queue": Share(1, 4, 8, True),
    "queue-of-few-rows": Share(2, 1, 4, True),
}


def stack(op, length, batch, units, direction=""):
    """Two layers, as PyTorch exports them."""
    directions = 2 if direction else 1
    lines = {"LSTM": 4, "GRU": 3}[op] * units
    attributes = ", ".join(filter(None, [f"hidden_size={units}", direction, "linear_before_reset=1" * (op == "GRU")]))
    model, feed = build(
        f"float[{length},{batch},16] x | float[{directions},{lines},16] w, float[{directions},{lines},{units}] r,"
        f"float[{directions},{lines},{directions * units}] v, int64[3] s = {{0,0,-1}}, float k = {{{units**-0.5}}}"
        f"| q = Mul(r, k) u = Mul(v, k) a = {op}<{attributes}>(x, w, q) t = Transpose<perm=[0,2,1,3]>(a)"
        f"f = Reshape(t, s) y = {op}<{attributes}>(f, u, q)"
    )
    return model, feed


@pytest.mark.parametrize(
    ("name", "share", "precision"),
    [
        *(("lstm", share, precision) for share in SHARES for precision in ("fp32", "fp16")),
        ("gru", "cluster", "bf16"),
        ("gru-reset-first", "cluster", "fp32"),
        ("gru-reset-first", "cluster-of-few-rows", "fp16"),
        ("gru-reset-first", "block", "fp16"),
        ("gru-reset-first", "queue", "fp16"),
        ("rnn-fed-weights", "cluster-of-few-rows", "fp16"),
        ("one-step", "cluster", "fp32"),
        ("rnn-fed-weights", "queue", "fp32"),
    ],
)
def test_each_share_is_right(name, share, precision, gpu, monkeypatch):
    monkeypatch.setattr(Emulator, "capability", 90)
    monkeypatch.setattr(recurrent, "_shares", lambda *_: [SHARES[share]])
    model, feed = build(LAYERS[name])
    session = Session(model, device=gpu, precision=precision)
    for _ in range(2):
        assert_close(session.run(None, feed), run_onnxruntime(model, feed), precision)
    assert launch_names(session).count("recurrent") == 1


def test_weights_beyond_the_registers_wait_in_shared_memory(gpu, monkeypatch):
    monkeypatch.setattr(recurrent, "_shares", lambda *_: [Share(16, 1, 1, True)])
    model, feed = stack("GRU", 2, 1, 150)
    assert_same(Session(model, device=gpu).run(None, feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("seed", range(8))
def test_random_layers_are_right_in_any_share(seed, gpu, monkeypatch):
    rng = np.random.default_rng(seed)
    shares = recurrent._shares

    def any_share(layer, target):
        small = [share for share in shares(layer, target) if share.threads <= 256 and share.has_crew == (seed == 0)]
        return [small[np.random.default_rng(seed).integers(len(small))]]

    monkeypatch.setattr(Emulator, "capability", 90)
    monkeypatch.setattr(recurrent, "_shares", any_share)
    length, batch, units = rng.integers([1, 1, 3], [6, 12, 70])
    model, feed = stack(rng.choice(["LSTM", "GRU"]), length, batch, units, rng.choice(["", BOTH]))
    precision = ("fp32", "fp16")[seed % 2]
    results = Session(model, device=gpu, precision=precision).run(None, feed)
    assert_close(results, run_onnxruntime(model, feed), precision)


def test_a_cluster_serves_more_rows_than_its_grid_was_made_for(hopper, monkeypatch):
    monkeypatch.setattr(recurrent, "_shares", lambda *_: [SHARES["cluster-of-few-rows"]])
    model, _ = stack("LSTM", "length", "batch", 16)
    session = for_any_size(Session(model, device=hopper))
    for length, batch in [(2, 1), (3, 270)]:
        feed = random_feed(model, {"length": length, "batch": batch}, np.random.default_rng(length))
        assert_same(session.run(None, feed), run_onnxruntime(model, feed))


def test_the_batch_may_come_first(gpu):
    model, feed = build(
        "float[3,4,8] x, float[3,2,6] h | float[2,24,8] w, float[2,24,6] r"
        f"| y, yh, yc = LSTM<hidden_size=6, layout=1, {BOTH}>(x, w, r, , , h)"
    )
    assert_same(Session(model, device=gpu).run(None, feed), Session(model).run(None, feed))


@pytest.mark.parametrize("share", ["cluster", "queue"])
def test_one_program_serves_every_length_and_batch(share, gpu, monkeypatch):
    monkeypatch.setattr(Emulator, "capability", 90)
    monkeypatch.setattr(recurrent, "_shares", lambda *_: [SHARES[share]])
    monkeypatch.setattr("onnx_opt.runtime.cuda.planning.coverage.tuning_points", lambda stage, *_: [stage.env.hint])
    model, _ = stack("LSTM", "length", "batch", 12, BOTH)
    session = for_any_size(Session(model, device=gpu))
    for length, batch in [(3, 2), (1, 1), (7, 3), (2, 17)]:
        feed = random_feed(model, {"length": length, "batch": batch}, np.random.default_rng(length))
        assert_same(session.run(None, feed), run_onnxruntime(model, feed))
    assert [program.cut for program in programs_of(session)] == [""]


def test_float64_runs_step_by_step(gpu):
    model, feed = build("double[3,2,4] x | double[1,5,4] w, double[1,5,5] r | y = RNN<hidden_size=5>(x, w, r)")
    session = Session(model, device=gpu)
    assert_same(session.run(None, feed), Session(model).run(None, feed))
    assert any("several launches a step" in reason for _, reason in programs_of(session)[-1].notes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "batch", "units", "precision"),
    [
        ("LSTM", 33, 256, "fp32"),
        ("LSTM", 5, 512, "fp16"),
        ("LSTM", 700, 100, "fp16"),
        ("GRU", 64, 1000, "fp16"),
        ("GRU", 1, 96, "fp32"),
    ],
)
def test_many_blocks_keep_in_step(op, batch, units, precision, monkeypatch):
    """The emulator runs one cluster at a time, so only a GPU can show this."""
    model, feed = stack(op, 40, batch, units, BOTH)
    expected = run_onnxruntime(model, feed)
    candidates = each_candidate(monkeypatch)
    for _ in zip(range(4), candidates, strict=False):
        session = Session(model, device="cuda", precision=precision)
        first = session.run(None, feed)
        assert_close(first, expected, precision)
        np.testing.assert_array_equal(session.run(None, feed), first)


@pytest.mark.parametrize(("capability", "precision"), [(80, "fp32"), (89, "fp16"), (90, "fp16"), (120, "bf16")])
def test_they_compile_and_fit(capability, precision, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC, from the dev extra")
    planner = Planner(capability)
    monkeypatch.setattr("onnx_opt.runtime.cuda.execution.engine.open_device", lambda index: planner)
    model, feed = stack("LSTM", 20, 4, 512)
    Session(model, device="cuda", precision=precision).bind(feed)
    kernels = [kernel for kernel in planner.kernels.values() if kernel.name == "recurrent"]
    assert all(kernel.shared_bytes <= planner.target.shared_bytes for kernel in kernels)
    assert any(kernel.split_k > 1 for kernel in kernels) == (capability == 90)
    assert_compiles(kernels[:1], capability)
