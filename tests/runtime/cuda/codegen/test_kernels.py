"""Every candidate for each graph gives ONNX Runtime's result."""

import dataclasses
import functools

import numpy as np
import pytest

from onnx_opt import Session
from onnx_opt.runtime.cuda.codegen.attention import Split
from onnx_opt.runtime.cuda.driver.compiler import Compiler
from onnx_opt.runtime.cuda.execution import engine
from onnx_opt.runtime.cuda.planning import coverage
from onnx_opt.runtime.cuda.schedule import loops
from onnx_opt.runtime.cuda.schedule.tuning import Tuner
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda.emulator import Emulator
from tests.runtime.cuda.graphs import OTHERS, PRODUCTS, build, with_unknown_sizes
from tests.runtime.cuda.plans import for_any_size, launches_of

GRAPHS = PRODUCTS | OTHERS
# Relative L2 error: a few roundings to 11 or to 8 bits.
ERRORS = {"fp16": 2e-3, "bf16": 1.6e-2, "tf32": 2e-3}
SETTINGS = [(name, precision) for name in GRAPHS for precision in ("fp32", "fp16")]
SETTINGS += [(name, precision) for name in ("matmul-gelu", "conv", "attention") for precision in ("bf16", "tf32")]
RANGED = [(name, "fp16") for name in ("matmul-residual", "matmul-batched", "conv-stem", "dense-block", "weights-int4")]
RANGED += [(name, precision) for name in ("matmul-long", "conv") for precision in ("fp32", "tf32")]
RANGED += [("long-rows", "fp32"), ("long-columns", "fp32"), ("instance-norm-large", "fp32")]
ON_HOPPER = ("matmul-long", "matmul-wide", "matmul-integer", "float8", "attention-long", "attention-causal")
ON_HOPPER += ("one-query-long", "one-query-many-heads")


@functools.cache
def example(name):
    model, feed = build(GRAPHS[name])
    return model, feed, run_onnxruntime(model, feed)


def assert_close(actual, expected, precision):
    if precision == "fp32":
        return assert_same(actual, expected)
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind == "f":
            wide = want.astype(np.float64)  # a norm overflows float16
            assert np.linalg.norm(got - wide) <= ERRORS[precision] * np.linalg.norm(wide)
        else:
            np.testing.assert_array_equal(got, want)
    return None


def each_candidate(monkeypatch):
    """Yields once for each candidate that some choice has, while the tuner takes that one."""
    state = {"turn": 0, "most": 1, "taken": []}

    def pick(tuner, question):
        candidates = {**question.candidates, "last resort": question.choice.last_resort}
        usable = [
            found
            for label, candidate in candidates.items()
            for found in (tuner._launches(question, label, candidate) if candidate else ())
        ]
        state["most"] = max(state["most"], len(usable))
        found = usable[state["turn"] % len(usable)]
        state["taken"].append(found[0].label)
        return found

    monkeypatch.setattr(Tuner, "answer", lambda self, questions, **_: [pick(self, each) for each in questions])
    while state["turn"] < state["most"]:
        state["taken"] = []
        yield state["taken"]
        state["turn"] += 1


@pytest.mark.parametrize(("name", "precision"), SETTINGS)
def test_every_candidate_is_right(name, precision, gpu, monkeypatch):
    check_candidates(name, precision, gpu, monkeypatch)


@pytest.mark.parametrize(("name", "precision"), RANGED)
def test_every_candidate_is_right_in_symbolic_sizes(name, precision, gpu, monkeypatch):
    check_candidates(name, precision, gpu, monkeypatch, is_ranged=True)


@pytest.mark.parametrize("is_ranged", [False, True])
@pytest.mark.parametrize("name", ON_HOPPER)
@pytest.mark.parametrize("gpu", ["emulated"], indirect=True)
def test_warpgroups_and_clusters_are_right_in_the_emulator(name, is_ranged, gpu, monkeypatch):
    monkeypatch.setattr(Emulator, "capability", 90)
    monkeypatch.setattr(Emulator, "multiprocessors", 132)
    labels = check_candidates(name, "fp16", gpu, monkeypatch, is_ranged=is_ranged)
    assert "long" not in name or any("split_k=2" in label or "split_k=4" in label for label in labels)


@pytest.mark.parametrize("gpu", ["emulated"], indirect=True)
def test_wide_heads_are_fused_in_99_kilobytes(gpu, monkeypatch):
    monkeypatch.setattr(Emulator, "capability", 89)
    assert repr(Split(4, keys=32)) in check_candidates("attention-wide", "fp16", gpu, monkeypatch)


@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min, -9.0])
@pytest.mark.parametrize("causal", [0, 1])
def test_padded_keys_are_skipped_only_if_they_get_no_weight(masked, causal, gpu, monkeypatch):
    monkeypatch.setattr(Emulator, "capability", 90)
    monkeypatch.setattr(Emulator, "multiprocessors", 132)
    model, feed = build(f"float[5,1,201,16] q, float[5,1,1,201] m | | y = Attention<is_causal={causal}>(q, q, q, m)")
    keys = np.arange(201)
    is_used = np.stack([keys < 1, keys < 65, keys % 200 == 0, keys < 128, keys < (1 if masked == -np.inf else 0)])
    feed["m"] = np.where(is_used, 0, masked).astype(np.float32).reshape(5, 1, 1, 201)
    expected = Session(model).run(None, feed)
    for _ in each_candidate(monkeypatch):
        session = Session(model, device=gpu, precision="fp16")
        assert_close(session.run(None, feed), expected, "fp16")
        assert any(", true, false>{" in launch.source for launch in launches_of(session))


@pytest.mark.parametrize("is_ranged", [False, True])
@pytest.mark.parametrize(("keys", "is_masked"), [(40, False), (150, False), (201, True)])
@pytest.mark.parametrize("capability", [80, 90])
def test_a_block_that_stays_fetches_its_next_queries(capability, keys, is_masked, is_ranged, gpu, monkeypatch):
    monkeypatch.setattr(Emulator, "capability", capability)
    device = engine.open_device(0)
    device.target = dataclasses.replace(device.target, multiprocessors=1)
    monkeypatch.setattr(engine, "open_device", lambda index: device)
    monkeypatch.setattr(coverage, "tuning_points", lambda stage, *_: [stage.env.hint])
    model, feed = build(
        f"float[5,140,80] q, float[5,{keys},40] k, bool[5,1,1,{keys}] m | float[80] b |"
        f"t = Attention<q_num_heads=2, kv_num_heads=1>(q, k, k{', m' * is_masked}) y = Add(t, b)"
    )
    feed["m"] = np.arange(keys) < np.reshape([1, 64, 65, 129, keys], (5, 1, 1, 1))
    expected = Session(model).run(None, feed)
    if is_ranged:
        for info in (*model.graph.input, *model.graph.output):
            info.type.tensor_type.shape.dim[0].dim_param = "batch"
        del model.graph.value_info[:]
    labels = set()
    for taken in each_candidate(monkeypatch):
        session = for_any_size(Session(model, device=gpu, precision="fp16"))
        assert_close(session.run(None, feed), expected, "fp16")
        labels.update(taken)
    assert {repr(Split(warps, persistent=True)) for warps in (4, 8)} <= labels


@pytest.mark.parametrize("name", ["attention-rotary", "attention-rotary-merged"])
def test_attention_rotates_its_queries_as_it_reads_them(name, gpu):
    model, feed, _ = example(name)
    session = Session(model, device=gpu, precision="fp16")
    session.run(None, feed)
    assert all(launch.writes[0].size != feed["q"].size for launch in launches_of(session)[:2])
    assert launches_of(session)[2].name == "attention"  # after the keys and the values have become 16 bits


@pytest.mark.parametrize("length", [72, 2056])
def test_a_team_can_take_several_rows(length, gpu, monkeypatch):
    monkeypatch.setattr(loops, "_LARGE", 0)
    monkeypatch.setattr(loops, "_MANY_ROWS", 0)
    model, feed = build(
        f"float[3,7,{length}] x | float[{length}] s, float[{length}] b | n = LayerNormalization(x, s, b) y = Mul(n, b)"
    )
    model.graph.output.append(next(info for info in model.graph.value_info if info.name == "n"))
    expected = run_onnxruntime(model, feed)
    labels = []
    for taken in each_candidate(monkeypatch):
        session = Session(model, device=gpu)
        assert_same(session.run(None, feed), expected)
        assert [launch.name for launch in launches_of(session)] == ["normalize"]
        labels += taken
    assert any("rows=4" in label for label in labels)


def test_float8_is_rounded_and_saturated_two_at_a_time(gpu):
    model, _ = build("float[65536] x | float a = {0.5} | y = QuantizeLinear<output_dtype=17>(x, a)")
    feed = {"x": np.arange(65536, dtype=np.uint16).view(np.float16).astype(np.float32)}
    session = Session(model, device=gpu)
    (got,) = session.run(None, feed)
    (want,) = Session(model).run(None, feed)
    np.testing.assert_array_equal(got.astype(np.float32), want.astype(np.float32))
    assert "store_saturated" in launches_of(session)[0].source


def check_candidates(name, precision, gpu, monkeypatch, *, is_ranged=False):
    """Returns their labels."""
    model, feed, expected = example(name)
    if is_ranged:
        model = with_unknown_sizes(model)
        monkeypatch.setattr(coverage, "tuning_points", lambda stage, *_: [stage.env.hint])
    labels = set()
    for taken in each_candidate(monkeypatch):
        results = for_any_size(Session(model, device=gpu, precision=precision)).run(None, feed)
        labels.update(taken)
        try:
            assert_close(results, expected, precision)
        except AssertionError as error:
            raise AssertionError(f"wrong by {taken}") from error
    return labels


@pytest.mark.gpu
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_kernels_for_other_gpus_are_right_on_hopper(name, monkeypatch):
    device = engine.open_device(0)
    if device.target.capability != 90:
        pytest.skip("this GPU runs those kernels in every test")
    device.target = dataclasses.replace(device.target, capability=89, shared_bytes=99 << 10)
    device._compiler = Compiler(90, warpgroups=False)
    monkeypatch.setattr(engine, "open_device", lambda index: device)
    monkeypatch.setattr("onnx_opt.runtime.cuda.driver.gpu._functions", {})
    check_candidates(name, "fp16", "cuda", monkeypatch)
