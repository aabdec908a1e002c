"""NVRTC compiles the generated kernels, which needs no GPU."""

import pytest

from onnx_opt import Session
from onnx_opt.runtime.cuda.driver.compiler import Compiler
from tests.runtime.cuda.emulator import Planner
from tests.runtime.cuda.graphs import OTHERS, PRODUCTS, build

pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC, from the dev extra")

GRAPHS = PRODUCTS | OTHERS
ON_OTHER_GPUS = ("conv", "matmul-integer", "attention", "layer-norm")


@pytest.mark.parametrize(
    ("name", "capability"), [*((name, 90) for name in GRAPHS), *((n, c) for n in ON_OTHER_GPUS for c in (80, 89, 120))]
)
def test_every_candidate_compiles(name, capability, monkeypatch):
    planner = Planner(capability)
    monkeypatch.setattr("onnx_opt.runtime.cuda.execution.engine.open_device", lambda index: planner)
    model, feed = build(GRAPHS[name])
    Session(model, device="cuda", precision="fp16").bind(feed)
    machine_code = Compiler(capability).compile_all(planner.kernels)
    assert machine_code
    assert all(code.startswith(b"\x7fELF") for code in machine_code)
