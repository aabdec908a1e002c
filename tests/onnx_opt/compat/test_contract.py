"""What programs expect of an InferenceSession. The `ort` fixture runs each test on ONNX Runtime too."""

import json
import queue
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidProtobuf, NoSuchFile

from tests.small_models import parse, save_external, weighted

CPU = "CPUExecutionProvider"
TWO_OUTPUTS = parse(
    """g (float[N,2] x, float[2] bias) => (float[N,2] y, int64[N] best) <float[2] w = {1,2}, float[2] bias = {10,20}>
    { scaled = Mul(x, w)  y = Add(scaled, bias)  best = ArgMax<axis=1, keepdims=0>(x) }"""
).SerializeToString()
X = np.float32([[1, 2], [4, 3], [5, 6]])
Y = X * np.float32([1, 2]) + np.float32([10, 20])


def equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("kind", [str, Path, bytes])
def test_takes_a_path_or_bytes(ort, kind, tmp_path):
    path = tmp_path / "model.bin"
    path.write_bytes(TWO_OUTPUTS)
    session = ort.InferenceSession(TWO_OUTPUTS if kind is bytes else kind(path))
    equal(session.run(None, {"x": X})[0], Y)
    assert session._model_path == (None if kind is bytes else str(path))


def test_describes_its_inputs_and_outputs(ort):
    session = ort.InferenceSession(path_or_bytes=TWO_OUTPUTS, sess_options=None, disabled_optimizers=["A"])
    groups = session.get_inputs(), session.get_overridable_initializers(), session.get_outputs()
    assert [[(each.name, each.type, each.shape) for each in group] for group in groups] == [
        [("x", "tensor(float)", ["N", 2])],
        [("bias", "tensor(float)", [2])],
        [("y", "tensor(float)", ["N", 2]), ("best", "tensor(int64)", ["N"])],
    ]


@pytest.mark.parametrize("version", [None, 7])
def test_gives_the_metadata(ort, version):
    model = onnx.load_from_string(TWO_OUTPUTS)
    model.MergeFrom(onnx.ModelProto(producer_name="p", domain="d", doc_string="about", model_version=version))
    model.graph.doc_string = "inner"
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    meta = ort.InferenceSession(model.SerializeToString()).get_modelmeta()
    assert (meta.producer_name, meta.domain, meta.description) == ("p", "d", "about")
    assert (meta.graph_name, meta.graph_description, meta.version) == ("g", "inner", version or 2**63 - 1)
    assert meta.custom_metadata_map == {"character": "a\nb"}


@pytest.mark.parametrize(
    "spelling",
    [
        {},
        {"providers": []},
        {"providers": [CPU]},
        {"providers": (CPU,)},
        {"providers": [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]},
        {"providers": [CPU], "provider_options": [{}]},
        {"providers": ["CUDAExecutionProvider", CPU]},
    ],
)
@pytest.mark.filterwarnings("ignore:.*not.* available")
def test_takes_providers_in_every_spelling(ort, spelling, monkeypatch):
    monkeypatch.setattr("onnx_opt.runtime.cuda.driver.arrays.gpu_count", lambda: 0)
    session = ort.InferenceSession(TWO_OUTPUTS, **spelling)
    assert session.get_providers() == [CPU]
    assert session.get_provider_options() == {CPU: {}}
    session.set_providers([CPU])
    equal(session.run(["y"], {"x": X})[0], Y)


@pytest.mark.parametrize("spelling", [{"providers": [3]}, {"providers": [CPU], "provider_options": []}])
def test_refuses_malformed_providers(ort, spelling):
    with pytest.raises(ValueError, match="provider"):
        ort.InferenceSession(TWO_OUTPUTS, enable_fallback=0, **spelling)


def test_selects_outputs_and_takes_lists_values_and_overrides(ort):
    session = ort.InferenceSession(TWO_OUTPUTS)
    best, y = session.run(output_names=["best", "y"], input_feed={"x": X.tolist()}, run_options=ort.RunOptions())
    equal(best, np.int64([1, 0, 1]))
    equal(y, Y)
    assert len(session.run([], {"x": X})) == 2
    equal(session.run(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(X)})[0], Y)
    equal(session.run(["y"], {"x": X, "bias": np.float32([11, 21])})[0], Y + 1)
    (value,) = session.run_with_ort_values(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(X)})
    assert isinstance(value, ort.OrtValue)
    equal(value.numpy(), Y)


def test_raises_what_programs_catch(ort, tmp_path):
    session = ort.InferenceSession(TWO_OUTPUTS)
    stopped = ort.RunOptions()
    stopped.terminate = True
    for error, call in [
        (ValueError, lambda: session.run(None, {})),
        (InvalidArgument, lambda: session.run(None, {"x": X, "z": X})),
        (InvalidArgument, lambda: session.run(["z"], {"x": X})),
        (InvalidArgument, lambda: session.run(None, {"x": X.T})),
        (InvalidArgument, lambda: session.run(None, {"x": X.astype(np.int32)})),
        (Fail, lambda: session.run(None, {"x": X}, stopped)),
        (NoSuchFile, lambda: ort.InferenceSession(tmp_path / "absent.onnx")),
        (InvalidProtobuf, lambda: ort.InferenceSession(b"not a model")),
        (TypeError, lambda: ort.InferenceSession(3)),
        (Fail, lambda: ort.InferenceSession(parse("g (float x) => (float y) { y = c.Own(x) }").SerializeToString())),
    ]:
        with pytest.raises(error):
            call()


def test_can_be_subclassed(ort):
    class Doubling(ort.InferenceSession):
        def __init__(self, model, factor):
            super().__init__(model, providers=[CPU])
            self.factor = factor

        def run(self, names, feed):
            return [y * self.factor for y in super().run(names, feed)]

    session = Doubling(TWO_OUTPUTS, 2)
    assert type(session) is Doubling
    equal(session.run(["y"], {"x": X})[0], 2 * Y)
    equal(ort.InferenceSession.run(session, ["y"], {"x": X})[0], Y)


def test_run_async_calls_back_with_outputs_or_an_error(ort):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(TWO_OUTPUTS, options)
    calls = queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *arguments: calls.put(arguments), "mine")
    outputs, user_data, error = calls.get(timeout=60)
    equal(outputs[0], Y)
    assert (user_data, error) == ("mine", "")
    wrong = np.float32([1, 2, 3])
    session.run_async(["y"], {"x": wrong}, lambda *arguments: calls.put(arguments), None)
    outputs, _, error = calls.get(timeout=60)
    assert outputs == []
    assert "x" in error


def test_gives_strings_sequences_and_maps(ort):
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>
        g (float[N,2] x, string[1] word) => (seq(float[1,2]) rows, seq(map(int64, float)) scores, string[1] same)
        { rows = SplitToSequence(x)  scores = ai.onnx.ml.ZipMap<classlabels_int64s=[3,4]>(x)  same = Identity(word) }"""
    )
    rows, scores, same = ort.InferenceSession(model.SerializeToString()).run(None, {"x": X[:1], "word": ["é"]})
    equal(rows[0], X[:1])
    assert scores == [{3: 1, 4: 2}]
    equal(same, np.array(["é"], object))


@pytest.mark.parametrize("method", ["name", "denotation"])
def test_a_dimension_can_be_overridden(ort, method):
    model = onnx.load_from_string(TWO_OUTPUTS)
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("absent", 5)
    getattr(options, f"add_free_dimension_override_by_{method}")("N" if method == "name" else "data_batch", 3)
    session = ort.InferenceSession(model.SerializeToString(), options)
    assert session.get_inputs()[0].shape == [3, 2]
    equal(session.run(["y"], {"x": X})[0], Y)
    with pytest.raises(InvalidArgument):
        session.run(None, {"x": X[:1]})


def test_an_added_initializer_replaces_the_weight(ort):
    options = ort.SessionOptions()
    weight = ort.OrtValue.ortvalue_from_numpy(np.float32([0, -1]))
    options.add_initializer("w", weight)
    equal(
        ort.InferenceSession(TWO_OUTPUTS, options).run(["y"], {"x": X})[0], np.float32([[10, 18], [10, 17], [10, 14]])
    )


@pytest.mark.parametrize("source", ["values", "files", "folder"])
def test_external_data_can_come_from_the_options(ort, source, tmp_path):
    model = save_external(weighted(1.0), tmp_path / "model.onnx").read_bytes()
    weight = np.full((32, 32), 3, np.float32)
    value = ort.OrtValue.ortvalue_from_numpy(weight)
    data = weight.tobytes()
    options = ort.SessionOptions()
    if source == "values":
        options.add_external_initializers(["w"], [value])
    elif source == "files":
        options.add_external_initializers_from_files_in_memory(["weights.bin"], [data], [len(data)])
    else:
        (tmp_path / "weights.bin").write_bytes(data)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    (y,) = ort.InferenceSession(model, options).run(None, {"x": np.ones((1, 32), np.float32)})
    equal(y, np.full((1, 32), 96, np.float32))


@pytest.mark.filterwarnings("ignore:.*callers may override")
def test_writes_the_optimized_model_and_a_profile(ort, tmp_path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "profile")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(TWO_OUTPUTS, options)
    session.run(None, {"x": X})
    events = json.loads(Path(session.end_profiling()).read_text())
    assert [event["name"] for event in events].count("model_run") == 1
    assert session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
    equal(ort.InferenceSession(tmp_path / "optimized.onnx").run(["y"], {"x": X})[0], Y)


def test_a_value_describes_and_shares_its_array(ort):
    array = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.element_type()) == ([3, 2], "tensor(float)", onnx.TensorProto.FLOAT)
    assert (value.device_name(), value.data_ptr(), value.tensor_size_in_bytes()) == ("cpu", array.ctypes.data, 24)
    assert (value.is_tensor(), value.has_value(), value.is_tensor_sequence()) == (True, True, False)
    value.update_inplace(Y)
    equal(array, Y)
    equal(np.asarray(value), Y)
    equal(ort.OrtValue.from_dlpack(array).numpy(), Y)
    with pytest.raises(RuntimeError):
        value.update_inplace(Y[:1])
    assert ort.OrtValue.ortvalue_from_shape_and_type([2], onnx.TensorProto.INT64).data_type() == "tensor(int64)"
    bits = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint16([1]), onnx.TensorProto.BFLOAT16)
    assert bits.data_type() == "tensor(bfloat16)"


def test_a_binding_reads_and_writes_the_callers_memory_at_each_run(ort):
    session = ort.InferenceSession(TWO_OUTPUTS)
    x = X.copy()
    y = np.zeros_like(X)
    best = ort.OrtValue.ortvalue_from_shape_and_type([3], np.int64)
    binding = ort.IOBinding(session)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    binding.bind_ortvalue_output("best", best)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    equal(y, Y)
    x[...] = 0
    x[:, 0] = 1
    session.run_with_iobinding(binding)
    equal(y, np.float32([[11, 20]] * 3))
    equal(best.numpy(), np.int64([0, 0, 0]))
    assert binding.get_outputs()[0].data_ptr() == y.ctypes.data


def test_a_binding_allocates_outputs_in_the_order_of_binding(ort):
    session = ort.InferenceSession(TWO_OUTPUTS)
    binding = session.io_binding()
    assert isinstance(binding, ort.IOBinding)
    binding.bind_cpu_input("x", X)
    binding.bind_output("best")
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    _, held = binding.get_outputs()
    _, copied = binding.copy_outputs_to_cpu()
    equal(copied, Y)
    # An output can be the next input, once it is bound anew.
    binding.bind_ortvalue_input("x", held)
    binding.clear_binding_outputs()
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    equal(held.numpy(), Y)
    equal(binding.copy_outputs_to_cpu()[0], Y * np.float32([1, 2]) + np.float32([10, 20]))
    # Until then, a run writes where the last one did.
    (last,) = binding.get_outputs()
    binding.bind_cpu_input("x", X)
    session.run_with_iobinding(binding)
    equal(last.numpy(), Y)


def test_a_binding_refuses_what_does_not_fit(ort):
    session = ort.InferenceSession(TWO_OUTPUTS)
    binding = session.io_binding()
    with pytest.raises(RuntimeError):
        binding.bind_cpu_input("z", X)
    with pytest.raises(ValueError, match="element_type"):
        binding.bind_output("y", buffer_ptr=X.ctypes.data)
    binding.bind_cpu_input("x", X)
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    small = np.zeros((2, 2), np.float32)
    binding.bind_output("y", "cpu", 0, np.float32, small.shape, small.ctypes.data)
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    assert not small.any()
