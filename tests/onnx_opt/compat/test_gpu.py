"""The session, values and bindings on a GPU."""

import numpy as np
import onnxruntime
import pytest

from onnx_opt import OnnxOptError, compat
from onnx_opt.compat.providers import CPU, CUDA, place
from tests.small_models import parse

MODEL = parse().SerializeToString()
X = np.float32([[1, -5], [3, 4]])
Y = [[2, 0], [4, 6]]
TENSORRT = "TensorrtExecutionProvider"


@pytest.mark.parametrize(
    ("asked", "device", "precision", "expected"),
    [
        ({}, None, None, ("cpu", None, [CPU])),
        ({CPU: {}, CUDA: {}}, None, None, ("cpu", None, [CPU])),
        ({CUDA: {"device_id": "1", "use_tf32": "1"}}, None, None, ("cuda:1", "tf32", [CUDA, CPU])),
        ({TENSORRT: {"trt_fp16_enable": "True"}}, None, None, ("cuda:0", "fp16", [TENSORRT, CUDA, CPU])),
        ({CUDA: {"device_id": "1", "use_tf32": "1"}}, "cuda:0", "fp32", ("cuda:0", "fp32", [CUDA, CPU])),
        ({CPU: {}}, "cuda", None, ("cuda:0", None, [CPU, CUDA])),
        ({}, "cuda", None, ("cuda:0", None, [CUDA, CPU])),
        ({CUDA: {"use_tf32": "1"}}, "cpu", None, ("cpu", None, [CPU])),
    ],
)
def test_providers_decide_what_the_caller_leaves_open(asked, device, precision, expected, monkeypatch):
    monkeypatch.setattr("onnx_opt.runtime.cuda.driver.arrays.gpu_count", lambda: 2)
    placement = place(asked, device, precision)
    assert (placement.device, placement.precision, list(placement.providers)) == expected


def test_int8_calibration_is_refused():
    with pytest.raises(OnnxOptError, match="trt_int8_enable"):
        place({TENSORRT: {"trt_int8_enable": "1"}}, "cuda", None)


def test_the_installed_device_wins(gpu_memory):
    compat.install(device=gpu_memory)
    session = onnxruntime.InferenceSession(MODEL, providers=[CPU])
    assert CUDA in session.get_providers()
    assert session.run(None, {"x": X})[0].tolist() == Y
    (y,) = session.run(None, {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X, "cuda", 0)})
    assert isinstance(y, np.ndarray)
    assert y.tolist() == Y


@pytest.mark.parametrize("runs_on", ["cpu", "cuda"])
@pytest.mark.parametrize("input_on", ["cpu", "cuda"])
@pytest.mark.parametrize("output_on", ["cpu", "cuda"])
def test_a_binding_joins_any_devices(gpu_memory, runs_on, input_on, output_on):
    session = compat.InferenceSession(MODEL, device=runs_on)
    x = compat.OrtValue.ortvalue_from_numpy(X.copy(), input_on)
    y = compat.OrtValue.ortvalue_from_shape_and_type([2, 2], np.float32, output_on)
    binding = session.io_binding()
    binding.bind_input("x", input_on, 0, np.float32, x.shape(), x.data_ptr())
    binding.bind_output("y", output_on, 0, np.float32, y.shape(), y.data_ptr())
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    assert y.numpy().tolist() == Y
    x.update_inplace(y)
    binding.bind_output("y", output_on)
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == output_on
    assert binding.copy_outputs_to_cpu()[0].tolist() == [[3, 2], [5, 8]]
    assert y.numpy().tolist() == Y
