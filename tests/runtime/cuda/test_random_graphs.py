"""Random graphs give on the GPU what they give on the CPU.

For a long run, set ONNX_OPT_FUZZED to the number of graphs of each kind, and ONNX_OPT_FIRST_SEED for new ones.
"""

import os

import numpy as np
import pytest

from onnx_opt import OnnxOptError, Session
from tests.passes.simplify.test_random_graphs import random_model
from tests.runtime.cuda.emulator import Emulator
from tests.runtime.cuda.random_layers import random_network

FIRST = int(os.environ.get("ONNX_OPT_FIRST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("ONNX_OPT_FUZZED", "40")))
# Of the largest value. An indexing error is of the order of 1.
TOLERANCES = {"fp32": 2e-4, "fp16": 2e-2}


def compare(model, feeds, gpu, precision, *, bound):
    judge, session = Session(model), Session(model, device=gpu, precision=precision)
    for feed in feeds:
        try:
            expected = judge.run(None, feed)
        except OnnxOptError:  # some graphs cannot take an empty tensor
            continue
        if bound:
            binding = session.bind(feed)
            binding.run()
            binding.run()
            binding.synchronize()
            results = [binding.outputs[output.name].get() for output in session.get_outputs()]
        else:
            results = session.run(None, feed)
        for got, want in zip(results, expected, strict=True):
            largest = np.abs(want[np.isfinite(want)]).max(initial=1) if want.dtype.kind == "f" else 0
            np.testing.assert_allclose(got, want, 0, TOLERANCES[precision] * largest, strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_movement_and_control_flow(seed, gpu):
    compare(*random_model(seed), gpu, "fp32", bound=seed % 3 == 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_layers(seed, gpu, monkeypatch):
    monkeypatch.setattr(Emulator, "prefer", ["own", "library", str(seed)][seed % 3])
    compare(*random_network(seed), gpu, "fp16" if seed % 4 else "fp32", bound=seed % 5 == 0)
