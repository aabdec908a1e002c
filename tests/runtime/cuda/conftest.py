import pytest

from tests.runtime.cuda.emulator import Planner


@pytest.fixture
def planner(monkeypatch):
    """Sessions on "cuda" plan for this device, and run nothing."""
    device = Planner()
    monkeypatch.setattr("onnx_opt.runtime.cuda.execution.engine.open_device", lambda index: device)
    return device
