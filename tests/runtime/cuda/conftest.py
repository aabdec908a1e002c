import dataclasses
import math

import pytest

from onnx_opt.runtime.cuda.execution import engine, halves
from tests.runtime.cuda.emulator import Emulator, Planner


@pytest.fixture(autouse=True)
def _whole_batches(monkeypatch):
    """The host's clock chooses halves, and tests that look at a Session's programs need the same ones every time."""
    monkeypatch.setattr(halves, "_LEAST_BYTES", math.inf)


@pytest.fixture
def planner(monkeypatch):
    """Sessions on "cuda" plan for this device, and run nothing."""
    device = Planner()
    monkeypatch.setattr("onnx_opt.runtime.cuda.execution.engine.open_device", lambda index: device)
    return device


@pytest.fixture
def hopper(gpu, monkeypatch):
    monkeypatch.setattr(Emulator, "capability", 90)
    device = engine.open_device(0)
    if not device.target.has_warpgroups:
        pytest.skip("the kernel is for Hopper")
    device.target = dataclasses.replace(device.target, multiprocessors=2)  # so that a block takes tile after tile
    monkeypatch.setattr(engine, "open_device", lambda index: device)
    return gpu
