import gc
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import onnx_opt
from onnx_opt import OnnxOptError, Session
from tests.rewriter.ops.differential import parse

ADD = "g (float[N,2] image, float[N,2] bias) => (float[N,2] y, float[?,?] z) { y = Add(image, bias) z = Neg(y) }"
X = np.arange(6, dtype=np.float32).reshape(3, 2)


def test_outputs_are_chosen_by_name():
    z, y = Session(parse(ADD)).run(["z", "y"], {"image": X, "bias": X})
    np.testing.assert_array_equal(y, 2 * X, strict=True)
    np.testing.assert_array_equal(z, -2 * X, strict=True)


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {"imgae": X, "bias": X}, "no input 'imgae'; did you mean 'image'"),
        (None, {"q": X}, "its inputs are 'image', 'bias'"),
        (None, {"bias": X}, r"'image' is missing .* float32 of shape \['N', 2\]"),
        (None, {"image": X.T, "bias": X}, r"'image' must be .* has shape \[2, 3\]"),
        (None, {"image": X[0], "bias": X}, r"has shape \[2\]"),
        (None, {"image": X.astype(np.uint8), "bias": X}, "'image' must be float32 .* but is uint8"),
        (None, {"image": X.astype(float) * 1e300, "bias": X}, "which float32 cannot"),
        (None, {"image": [[1, 2], [3]], "bias": X}, "'image' must be"),
        (None, {"image": None, "bias": X}, "'image' must be"),
        (None, {"image": X[:2], "bias": X}, "Add 'y' cannot take its inputs"),
        (None, [X, X], "pass a dict"),
        (["w"], {"image": X, "bias": X}, "no output 'w'"),
        ("y", {"image": X, "bias": X}, "must be a list"),
    ],
)
def test_bad_feeds_are_explained(names, feed, message):
    with pytest.raises(OnnxOptError, match=message):
        Session(parse(ADD)).run(names, feed)


@pytest.mark.parametrize("value", [X.astype(float), X.astype(">f4"), X.astype(np.float16), X.astype(int).tolist()])
def test_safe_float_feeds_are_converted(value):
    y, _ = Session(parse(ADD)).run(None, {"image": value, "bias": X})
    np.testing.assert_array_equal(y, 2 * X, strict=True)


def test_integers_are_converted_only_if_they_fit():
    session = Session(parse("g (int32[1] x) => (int32[1] y) { y = Neg(x) }"))
    np.testing.assert_array_equal(session.run(None, {"x": np.array([5])})[0], np.int32([-5]), strict=True)
    with pytest.raises(OnnxOptError, match="holds 4294967296"):
        session.run(None, {"x": np.array([2**32])})


@pytest.mark.parametrize("options", [{"device": "gpu"}, {"device": "cuda:x"}, {"precision": "half"}])
def test_unknown_options_are_refused(options):
    with pytest.raises(OnnxOptError, match="unknown"):
        Session(parse(ADD), **options)


@pytest.mark.parametrize(("precision", "narrow"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
@pytest.mark.parametrize("keep_io_types", [True, False])
def test_precision_rounds_and_survives_pickling(precision, narrow, keep_io_types):
    model = parse("g (float[1,1] x) => (float[1,1] y) <float[1,1] w = {3}> { y = MatMul(x, w) }")
    session = pickle.loads(pickle.dumps(Session(model, precision=precision, keep_io_types=keep_io_types)))
    x, exchanged = np.float32([[1.0001]]), np.float32 if keep_io_types else narrow
    for value in (x, x.astype(narrow)):
        np.testing.assert_array_equal(session.run(None, {"x": value})[0], np.array([[3]], exchanged), strict=True)
    assert session.get_inputs()[0].type == ("tensor(float)" if keep_io_types else f"tensor({np.dtype(narrow).name})")


def test_every_unsupported_operator_is_listed():
    with pytest.raises(OnnxOptError, match=r"my\.First .* my\.Second"):
        Session(parse("g (float[2] x) => (float[2] y) { t = my.First(x) y = my.Second(t) }"))


def test_the_caller_owns_every_output():
    text = """g (float[3,2] x) => (float[3,2] x, float[2] w, float[3,2] a, float[3,2] b) <float[2] w = {1,2}>
        { a = Neg(x) b = Sum(a) }"""
    session, x = Session(parse(text)), X.copy()
    for _ in range(2):
        for got, want in zip(session.run(None, {"x": x}), (X, [1, 2], -X, -X), strict=True):
            np.testing.assert_array_equal(got, want)
            got[...] = 99
    assert x.flags.writeable


def test_an_initializer_can_be_overridden():
    session = Session(parse("g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1,2}> { y = Mul(x, w) }"))
    assert session.run(None, {"x": X[1]})[0].tolist() == [2, 6]
    assert session.run(None, {"x": X[1], "w": X[2]})[0].tolist() == [8, 15]
    assert [arg.name for arg in session.get_inputs()] == ["x"]
    assert [arg.name for arg in session.get_overridable_initializers()] == ["w"]


def test_inputs_and_outputs_read_as_in_onnxruntime():
    model = parse("g (float[N,?] x, seq(int64[2]) s) => (float[N,?] y, seq(int64[2]) s) { y = Neg(x) }")
    ours, theirs = Session(model), onnxruntime.InferenceSession(model.SerializeToString())
    for method in ("get_inputs", "get_outputs"):
        got, want = ([(arg.name, arg.type, arg.shape) for arg in getattr(s, method)()] for s in (ours, theirs))
        assert got == want


def test_axes_with_one_name_may_differ():
    y, _ = Session(parse(ADD)).run(None, {"image": X[:1], "bias": X})
    np.testing.assert_array_equal(y, X[:1] + X)


def test_bound_buffers_stay_in_place():
    bound = Session(parse(ADD)).bind({"image": X, "bias": X})
    y = bound.outputs["y"]
    bound.inputs["bias"][...] = 1
    bound.run()
    np.testing.assert_array_equal(y, X + 1)
    assert X[0, 0] == 0


def test_a_profile_covers_each_node():
    first, second = Session(parse(ADD)).profile({"image": X, "bias": X})
    assert (first.name, first.nodes, first.bytes, second.name) == ("Add", ("y",), 3 * X.nbytes, "Neg")
    assert second.start_us == first.start_us + first.duration_us > 0


def test_threads_get_the_results_of_one():
    session = Session(parse(ADD))
    feeds = [{"image": X * step, "bias": X[: 1 + step % 2 * 2]} for step in range(64)]
    with ThreadPoolExecutor(8) as pool:
        for feed, (y, _) in zip(feeds, pool.map(lambda feed: session.run(None, feed), feeds), strict=True):
            np.testing.assert_array_equal(y, feed["image"] + feed["bias"])


def test_replaced_weights_leave_memory_and_the_session_still_pickles(tmp_path):
    weight, path = np.arange(2**21, dtype=np.float32), tmp_path / "m.onnx"
    model = parse("g (float[1] x) => (float[?] y) { t = Neg(w) y = Max(x, t) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx_opt.save(model, path)
    tracemalloc.start()
    session = Session(path)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    path.unlink()
    assert held < 1.5 * weight.nbytes
    (y,) = pickle.loads(pickle.dumps(session)).run(None, {"x": np.float32([-1e9])})
    np.testing.assert_array_equal(y, -weight)
