import numpy as np
import pytest

from onnx_opt import Session, load
from onnx_opt.passes.analysis.storage import float32_tensors
from onnx_opt.passes.prepare.preparation import prepare
from onnx_opt.runtime.cpu.engine import CpuEngine
from onnx_opt.sessions.overflow import OverflowWatch
from tests.small_models import parse

MODEL = """g (float[N,2] x) => (float[N,2] y) <float[2,2] w = {30, 1, 1, 30}, float[2] gain = {1, 1}>
    { hidden = MatMul(x, w)  y = LayerNormalization(hidden, gain) }"""


def runner(text, **options):
    model = load(parse(text))
    prepare(model, "cpu", precision="fp16", **options)
    engine, watch = CpuEngine(model.graph), OverflowWatch(model.graph)

    def run(*values):
        inputs = {model.graph.inputs[0]: np.float32([values])}
        with np.errstate(over="ignore"):
            results = engine.run(inputs)
        watch.check(inputs, results)

    return run


@pytest.mark.parametrize("keep_io_types", [True, False])
@pytest.mark.parametrize(
    ("value", "culprit"), [(5e3, "the tensor 'hidden', written by MatMul"), (1e6, "the input 'x'")]
)
def test_the_tensor_that_overflowed_is_named_once(value, culprit, keep_io_types, recwarn):
    run = runner(MODEL, keep_io_types=keep_io_types)
    run(1, 2)
    assert not recwarn
    run(value, 2)
    run(value, 3)
    (warning,) = recwarn
    assert culprit in str(warning.message) and "--inputs" in str(warning.message)


def test_infinities_that_are_no_overflow_pass_quietly(recwarn):
    runner(MODEL)(np.inf, 1)
    masked = MODEL.replace("gain = {1, 1}", "mask = {0, -inf}").replace(
        "LayerNormalization(hidden, gain)", "Add(hidden, mask)"
    )
    runner(masked)(1, 2)
    assert not recwarn


def test_an_engine_that_narrows_by_itself_is_explained_in_float32():
    model = load(parse(MODEL))
    prepare(model, "cuda")
    watch = OverflowWatch(model.graph, float32_tensors(model.graph, "fp16"))
    with pytest.warns(RuntimeWarning, match="the tensor 'hidden'"):
        watch.check({model.graph.inputs[0]: np.float32([[5e3, 2]])}, [np.float32([[np.nan, np.nan]])])


def test_the_gpu_looks_through_large_results_itself(gpu, monkeypatch, recwarn):
    monkeypatch.setattr("onnx_opt.runtime.cuda.execution.engine._LEAST_SUMMED", 1)
    text = "g (float[N,8] x) => (y) { hidden = MatMul(x, x) y = MatMul(hidden, x) }"
    session = Session(parse(text), device=gpu, precision="fp16")
    x = np.eye(8, dtype=np.float32)
    with monkeypatch.context() as patch:
        patch.delattr("onnx_opt.sessions.overflow._is_finite")
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], x)
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="the tensor 'hidden'"):
        session.run(None, {"x": 1e3 * x})


def test_a_session_names_the_tensor():
    with pytest.warns(RuntimeWarning, match="the tensor 'hidden'"):
        Session(parse(MODEL), precision="fp16").run(None, {"x": np.float32([[5e3, 2]])})
