"""Bad indices, a full GPU and a missing one."""

import sys

import numpy as np
import pytest

from onnx_opt import OnnxOptError, Session
from onnx_opt.rewriter.errors import InputError
from tests.judge import assert_same
from tests.runtime.cuda.plans import parse

# What reads or writes x, which is float[3,4], at the index i, and the least index that is too large.
INDEXED = {
    "gather": ("y = Gather(x, i)", 3),
    "gather-by-a-size": ("s = Squeeze(i) r = Range(s, ten, ten) g = Gather(x, s) y = Expand(g, i)", 3),
    "gather-elements": ("j = Unsqueeze(i, zero) y = GatherElements<axis=1>(x, j)", 4),
    "gather-nd": ("j = Concat<axis=0>(zero, i) y = GatherND(x, j)", 4),
    "gather-alone": ("s = SequenceConstruct(x) t = ConcatFromSequence<axis=0>(s) y = Gather(t, i)", 3),
    "gather-then-a-stage": ("g = Gather(x, i) v, k = TopK(g, one) y = MatMul(v, w)", 3),
    "scatter-nd": ("j = Concat<axis=0>(zero, i) y = ScatterND(x, j, half)", 4),
    "scatter-add": ('j = Concat<axis=0>(zero, i) y = ScatterND<reduction="add">(x, j, half)', 4),
    "scatter-elements": ("j = Unsqueeze(i, zero) u = Cast<to=1>(j) y = ScatterElements(x, j, u)", 3),
    "tensor-scatter": ("c = Unsqueeze(x, zero) u = Slice(c, zero, one, one) y = TensorScatter(c, u, i)", 3),
    "reverse-sequence": ("c = Unsqueeze(x, one) y = ReverseSequence(c, i)", 4),
}
CONSTANTS = "int64[1] zero = {0}, int64[1] one = {1}, int64 ten = {10}, float half = {0.5}, float[1,2] w = {1,2}"


@pytest.mark.parametrize("name", INDEXED)
def test_a_bad_index_is_an_error_and_the_next_run_is_right(name, gpu):
    nodes, limit = INDEXED[name]
    model = parse(f"g (float[3,4] x, int64[1] i) => (y) <{CONSTANTS}> {{ {nodes} }}", opset=24)
    session, x = Session(model, device=gpu), np.arange(12, dtype=np.float32).reshape(3, 4)
    good = {"x": x, "i": np.array([1])}
    for index in (limit, -limit - 1, 2**32 + 1):
        with pytest.raises(InputError, match=r"out of (range|bounds)"):
            session.run(None, {"x": x, "i": np.array([index])})
        assert_same(session.run(None, good), Session(model).run(None, good))


def test_an_index_is_checked_where_gather_runs_by_itself(gpu, monkeypatch):
    monkeypatch.delattr("onnx_opt.runtime.cuda.lowering.namespace.Tracer.take")
    session = Session(parse("g (float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"), device=gpu)
    x = np.arange(3, dtype=np.float32)
    assert session.run(None, {"x": x, "i": np.array([-1])})[0].tolist() == [2]
    with pytest.raises(InputError, match="out of range"):
        session.run(None, {"x": x, "i": np.array([3])})


def test_a_binding_reports_a_bad_index_when_it_is_waited_for(gpu):
    session = Session(parse("g (float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"), device=gpu)
    bound = session.bind({"x": np.ones(3, np.float32), "i": np.array([3])})
    bound.run()
    with pytest.raises(InputError, match="out of range"):
        bound.synchronize()


def test_running_out_of_memory_leaves_the_session_usable(gpu):
    model = parse("g (float[1] x, int64[1] n) => (float[?] y) { t = Expand(x, n) y = Neg(t) }")
    session, x = Session(model, device=gpu), np.ones(1, np.float32)
    for _ in range(2):
        assert session.run(None, {"x": x, "n": np.array([2])})[0].tolist() == [-1, -1]
        with pytest.raises(OnnxOptError, match="out of memory"):
            session.run(None, {"x": x, "n": np.array([2**46])})


def test_without_the_libraries_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "onnx_opt.runtime.cuda.driver.gpu", raising=False)
    with pytest.raises(OnnxOptError, match=r"needs cupy.*pip install"):
        Session(parse("g (float[1] x) => (float[1] y) { y = Neg(x) }"), device="cuda")
