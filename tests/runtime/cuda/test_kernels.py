"""Every way to compute each graph gives ONNX Runtime's result."""

import dataclasses
import functools

import numpy as np
import pytest

from onnx_opt import Session
from onnx_opt.runtime.cuda import engine
from onnx_opt.runtime.cuda.compiler import Compiler
from onnx_opt.runtime.cuda.tuning import Tuner
from tests.judge import assert_same, run_onnxruntime
from tests.runtime.cuda.graphs import OTHERS, PRODUCTS, build

GRAPHS = PRODUCTS | OTHERS
# Relative L2 error: a few roundings to 11 or to 8 bits.
ERRORS = {"fp16": 2e-3, "bf16": 1.6e-2, "tf32": 2e-3}
SETTINGS = [(name, precision) for name in GRAPHS for precision in ("fp32", "fp16")]
SETTINGS += [(name, precision) for name in ("matmul-gelu", "conv", "attention") for precision in ("bf16", "tf32")]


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
            assert np.linalg.norm(got - want) <= ERRORS[precision] * np.linalg.norm(want)
        else:
            np.testing.assert_array_equal(got, want)
    return None


def each_way(monkeypatch):
    """Yields once for each way that some problem has, while the tuner takes that one."""
    state = {"turn": 0, "most": 1, "taken": []}

    def choose(self, problem, ways, last_resort=None):
        usable = [(label, found) for label, way in ways.items() for found in self._candidates(way).values()]
        usable += [
            ("last resort", found) for way in filter(None, [last_resort]) for found in self._candidates(way).values()
        ]
        state["most"] = max(state["most"], len(usable))
        label, launches = usable[state["turn"] % len(usable)]
        state["taken"].append(label)
        return launches

    monkeypatch.setattr(Tuner, "choose", choose)
    while state["turn"] < state["most"]:
        state["taken"] = []
        yield state["taken"]
        state["turn"] += 1


@pytest.mark.parametrize(("name", "precision"), SETTINGS)
def test_every_way_is_right(name, precision, gpu, monkeypatch):
    model, feed, expected = example(name)
    for ways in each_way(monkeypatch):
        results = Session(model, device=gpu, precision=precision).run(None, feed)
        try:
            assert_close(results, expected, precision)
        except AssertionError as error:
            raise AssertionError(f"wrong by {ways}") from error


@pytest.mark.gpu
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_kernels_for_other_gpus_are_right_on_hopper(name, monkeypatch):
    device = engine.open_device(0)
    if device.target.capability != 90:
        pytest.skip("this GPU runs those kernels in every test")
    device.target = dataclasses.replace(device.target, capability=89, shared_bytes=99 << 10)
    device._compiler = Compiler(90, warpgroups=False)
    monkeypatch.setattr(engine, "open_device", lambda index: device)
    monkeypatch.setattr("onnx_opt.runtime.cuda.gpu._functions", {})
    test_every_way_is_right(name, "fp16", "cuda", monkeypatch)
