"""A cache is updated in place, and attention reads only what it holds."""

import numpy as np
import pytest

from onnx_opt import Session
from onnx_opt.runtime.cuda.execution.bindings import Stateful
from onnx_opt.sessions.session import bind_state
from tests.runtime.cuda.emulator import Emulator
from tests.runtime.cuda.plans import parse

UPDATES = {"next_x": "x", "next_k": "k", "next_v": "v", "next_n": "n"}
STEP = """g (float[B,HEADS,L,32] x, float[B,2,80,32] k, float[B,2,80,32] v, int64[B] n)
    => (next_x, next_k, next_v, next_n)
    <int64[1] zero = {0}, int64[1] two = {2}, int64[1] one = {1}> {
    rows = Slice(x, zero, two, one) new_k = Sin(rows) new_v = Cos(rows) q = Tanh(x)
    next_k = TensorScatter<axis=2>(k, new_k, n) next_v = TensorScatter<axis=2>(v, new_v, n)
    length = Shape<start=2, end=3>(x) next_n = Add(n, length)
    y = Attention<is_causal=1 WINDOW>(q, next_k, next_v, , , , next_n)
    last = Constant<value_ints=[-1]>() next_x = Gather<axis=2>(y, last) }"""


def step(heads=6, window=""):
    return parse(STEP.replace("HEADS", str(heads)).replace("WINDOW", window), opset=25 if window else 24)


def first_feed(heads=6):
    rng = np.random.default_rng(0)
    shapes = {"x": (3, heads, 1, 32), "k": (3, 2, 80, 32), "v": (3, 2, 80, 32)}
    feed = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return feed | {"n": np.array([0, 15, 66])}


def bound(model, feed, device):
    session = Session(model, device=device, precision="fp16", keep_io_types=False)
    binding, inputs = bind_state(session, feed, UPDATES)
    for name, array in binding.inputs.items():
        assert not array.get().any()
        array.set(feed[name].astype(array.dtype))
    return binding, inputs


@pytest.mark.parametrize(
    ("heads", "window", "capability"), [(6, "", 80), (20, "", 90), (2, ", left_window_size=9", 90)]
)
def test_steps_and_prompts_give_what_the_cpu_does(heads, window, capability, gpu, monkeypatch):
    monkeypatch.setattr(Emulator, "capability", capability)
    monkeypatch.setattr(Emulator, "multiprocessors", 132)
    model = step(heads, window)
    expected = first_feed(heads)
    poisoned = {name: values.copy() for name, values in expected.items()}
    for item, length in enumerate(expected["n"]):
        poisoned["k"][item, :, length:] = poisoned["v"][item, :, length:] = np.nan
    binding, inputs = bound(model, poisoned, gpu)
    reference = Session(model)
    for length in (1, 1, 5, 1):
        if length == 1:
            binding.run()
        else:
            expected["x"] = np.random.default_rng(1).standard_normal((3, heads, length, 32), np.float32)
            binding.run_on({inputs["x"]: expected["x"]})
        expected = dict(zip(UPDATES.values(), reference.run(None, expected), strict=True))
        binding.synchronize()
        np.testing.assert_allclose(binding.inputs["x"].get(), expected["x"], atol=4e-3)
    np.testing.assert_array_equal(binding.inputs["n"].get(), [8, 23, 74])
    for name in "kv":
        for item, length in enumerate(expected["n"]):
            actual = binding.inputs[name].get()[item]
            np.testing.assert_allclose(actual[:, :length], expected[name][item, :, :length], atol=4e-3)
            assert np.isnan(actual[:, length:]).all()


def test_a_write_past_the_capacity_is_an_error(gpu):
    binding, _ = bound(step(), first_feed() | {"n": np.array([0, 80, 3])}, gpu)
    binding.run()
    with pytest.raises(Exception, match="index is out of range"):
        binding.synchronize()


def test_attention_makes_the_writes_before_it(planner):
    binding, _ = bound(step(), first_feed(), "cuda")
    assert isinstance(binding, Stateful)
    program = binding._invocation.executable.program
    attention, *others = program.every_launch()
    assert attention.name == "single_query"
    assert {program.state[buffer].name for buffer in attention.writes if buffer.is_state} == {"k", "v"}
    assert {launch.name for launch in others} == {"pointwise"}
