"""Hopper's kernel for large products, in each way to share the work out."""

import pytest

from onnx_opt import Session
from onnx_opt.runtime.cuda.codegen.pipeline import Pipelining
from onnx_opt.runtime.cuda.lowering import windows
from onnx_opt.runtime.cuda.planning import coverage
from onnx_opt.runtime.cuda.schedule import pipelinings, products
from onnx_opt.runtime.cuda.schedule.tuning import Pick, Tuner
from tests.judge import run_onnxruntime
from tests.runtime.cuda.codegen.test_kernels import assert_close
from tests.runtime.cuda.graphs import build, with_unknown_sizes
from tests.runtime.cuda.plans import for_any_size, launch_names

GRAPHS = {
    "matmul": "float[650,200] x, float[650,100] r | float[200,100] w, float[100] b | t = Gemm(x, w, b) y = Add(t, r)",
    "wide": "float[20,72] x | float[72,500] w | t = MatMul(x, w) y = Gelu(t)",
    "repeated": "float16[1,72] x, float16[300,64] r | int64[2] s = {300,72}, float16[72,64] w |"
    "e = Expand(x, s) t = MatMul(e, w) y = Add(t, r)",
    "ragged": "float[70,72] x | float[72,1101] w, float[1101] b, float[1101,8] v | t = Gemm(x, w, b) y = MatMul(t, v)",
    "integer": "uint8[2,150,176] x | int8[176,64] w | y = MatMulInteger(x, w)",
    "conv": "float[3,40,13,18] x | float[35,40,3,3] w, float[35] b | t = Conv<pads=[1,1,1,1]>(x, w, b) y = Relu(t)",
    "strided": "float[2,16,25,23] x | float[64,16,3,3] w | y = Conv<pads=[1,0,1,1], strides=[2,2]>(x, w)",
    "dilated": "float[1,8,21,17] x | float[3,8,2,5] w | y = Conv<pads=[0,4,3,1], dilations=[3,2]>(x, w)",
    "stem": "float[3,3,37,42] x | float[24,3,7,6] w | y = Conv<pads=[3,2,3,3], strides=[2,2]>(x, w)",
    "volume": "float[2,8,3,9,10] x | float[32,8,2,3,2] w | y = Conv<pads=[1,1,0,1,1,1], dilations=[2,1,1]>(x, w)",
    "integer-conv": "int8[2,80,9,9] x | int8[32,80,3,3] w | y = ConvInteger<pads=[1,1,1,1]>(x, w)",
}
CASES = [
    ("matmul", Pipelining(1, 32)),
    ("matmul", Pipelining(2, 128)),
    ("matmul", Pipelining(1, 64, cluster=2)),
    ("matmul", Pipelining(2, 64, team=2, teams=1, cluster=2)),
    ("matmul", Pipelining(1, 128, team=2)),
    ("matmul", Pipelining(1, 64, keeps_columns=True)),
    ("conv", Pipelining(1, 32, patches=(1, 1, 1), keeps_columns=True)),
    ("wide", Pipelining(1, 160)),
    ("wide", Pipelining(1, 256, team=2, teams=1)),
    ("repeated", Pipelining(1, 64)),
    ("ragged", Pipelining(1, 192)),
    ("integer", Pipelining(1, 64)),
    ("strided", Pipelining(1, 64)),
    ("conv", Pipelining(1, 32, patches=(1, 1, 1))),
    ("conv", Pipelining(4, 64, patches=(2, 1, 2))),
    ("conv", Pipelining(2, 32, team=2, teams=1, patches=(1, 2, 2))),
    ("conv", Pipelining(1, 64, team=2, patches=(1, 1, 2))),
    ("stem", Pipelining(2, 32, patches=(1, 1, 2))),
    ("dilated", Pipelining(2, 32, patches=(1, 2, 1))),
    ("volume", Pipelining(2, 32, team=2, teams=1, patches=(2, 2, 1))),
    ("integer-conv", Pipelining(2, 32, patches=(1, 1, 2))),
]


def take(monkeypatch, plan):
    """The tuner takes this plan wherever it is possible."""

    def only(operands, epilogue, target, point):
        return [each for each in pipelinings._possible(operands, target) if each == plan]

    def answer(tuner, questions, **_):
        picks = (Pick(repr(plan)) if repr(plan) in each.candidates else None for each in questions)
        return list(map(tuner._picked, questions, picks))

    monkeypatch.setattr(products, "pipelinings", only)
    monkeypatch.setattr(Tuner, "answer", answer)


# Where sizes change, the producer's threads copy. That rules out four consumers, and clusters.
SETTINGS = [(*case, False) for case in CASES]
SETTINGS += [(name, plan, True) for name, plan in CASES if plan.team * plan.teams == 2 and plan.cluster == 1]


@pytest.mark.parametrize(("name", "plan", "is_ranged"), SETTINGS, ids=repr)
def test_each_way_is_right(name, plan, is_ranged, hopper, monkeypatch):
    take(monkeypatch, plan)
    monkeypatch.setattr(windows, "_LEAST_STEM_ELEMENTS", 0)
    model, feed = build(GRAPHS[name])
    expected = run_onnxruntime(model, feed)
    if is_ranged:
        model = with_unknown_sizes(model)
        monkeypatch.setattr(coverage, "tuning_points", lambda stage, *_: [stage.env.hint])
    session = for_any_size(Session(model, device=hopper, precision="fp16"))
    assert_close(session.run(None, feed), expected, "fp16")
    assert "pipeline" in launch_names(session)
