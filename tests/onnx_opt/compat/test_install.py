"""What `install`, `uninstall` and `onnx-opt exec` do to ONNX Runtime, and what the session refuses."""

import gc
import os
import pickle
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from onnxruntime import InferenceSession
from onnxruntime.capi import _pybind_state

import onnx_opt
from onnx_opt import OnnxOptError, compat
from tests.small_models import parse

MODEL = parse().SerializeToString()
FEED = {"x": np.float32([[1, -5]])}
# ONNX Runtime has this operator, and onnx-opt does not.
BEYOND_US = parse("g (float[2,2] x) => (float[2,2] y) { y = com.microsoft.Inverse(x) }")
BEYOND_US.opset_import.add(domain="com.microsoft", version=1)


class Picklable(InferenceSession):
    """Defined before `install`, as a library's subclass is."""

    def __getstate__(self):
        return self._model_bytes

    def __setstate__(self, model):
        self.__init__(model)


def is_native(session):
    return isinstance(getattr(session, "_sess", None), _pybind_state.InferenceSession)


def python(*arguments, cwd):
    command = [sys.executable, *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(cwd), *sys.path])}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def test_each_session_keeps_the_runtime_that_it_was_made_on():
    before = InferenceSession(MODEL)
    compat.install()
    compat.install()
    during = pickle.loads(pickle.dumps(Picklable(MODEL)))
    assert before.run(None, FEED)[0].tolist() == [[2, 0]]
    compat.uninstall()
    after = InferenceSession(MODEL)
    assert list(map(is_native, (before, during, after))) == [True, False, True]
    for session in (before, during, after):
        binding = session.io_binding()
        binding.bind_cpu_input("x", FEED["x"])
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        assert before.run_with_ort_values(None, {"x": binding.get_outputs()[0]})[0].numpy().tolist() == [[3, 2]]


def test_uninstall_restores_everything():
    owners = onnxruntime, InferenceSession, onnxruntime.IOBinding, onnxruntime.OrtValue
    gc.collect()
    compat.uninstall()
    before = [dict(vars(owner)) for owner in owners]
    compat.install(device="cuda")
    assert onnxruntime.get_available_providers()[0] == "CUDAExecutionProvider"
    assert onnxruntime.get_device() == "GPU"
    compat.uninstall()
    assert [dict(vars(owner)) for owner in owners] == before


def test_a_model_that_cannot_run_is_an_error_unless_the_fallback_is_allowed():
    compat.install()
    with pytest.raises(OnnxOptError, match=r"Inverse.*fallback"):
        InferenceSession(BEYOND_US.SerializeToString())
    compat.install(fallback=True)
    with pytest.warns(UserWarning, match="runs on ONNX Runtime.*Inverse"):
        session = InferenceSession(BEYOND_US.SerializeToString())
    assert session.run(None, {"x": 2 * np.eye(2, dtype=np.float32)})[0].tolist() == [[0.5, 0], [0, 0.5]]
    assert not is_native(InferenceSession(MODEL))


@pytest.mark.parametrize("key", ["session.set_denormal_as_zero", "optimization.enable_gelu_approximation"])
def test_an_entry_that_changes_results_is_refused(key):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(key, "1")
    with pytest.raises(OnnxOptError, match=key):
        compat.InferenceSession(MODEL, options)
    options.add_session_config_entry(key, "0")
    assert compat.InferenceSession(MODEL, options).run(None, FEED)[0].tolist() == [[2, 0]]


def test_what_cannot_be_honoured_is_refused(tmp_path):
    options = compat.SessionOptions()
    options.add_initializer("w", compat.OrtValue.ortvalue_from_numpy(np.float32([1, 2, 3])))
    with pytest.raises(OnnxOptError, match=r"'w' is float32\[2\]"):
        compat.InferenceSession(MODEL, options)
    with pytest.raises(OnnxOptError, match=r"\.ort format"):
        compat.InferenceSession(b"\x14\0\0\0ORTM")
    with pytest.raises(OnnxOptError, match="unknown device"):
        compat.install(device="gpu")
    adapter = onnxruntime.AdapterFormat()
    adapter.set_parameters({"w": onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([1, 2]))})
    adapter.export_adapter(str(tmp_path / "lora"))
    lora = onnxruntime.LoraAdapter()
    lora.Load(str(tmp_path / "lora"))
    run_options = onnxruntime.RunOptions()
    run_options.add_active_adapter(lora)
    with pytest.raises(OnnxOptError, match="LoraAdapter"):
        compat.InferenceSession(MODEL).run(None, FEED, run_options)


def test_errors_cross_processes():
    with pytest.raises(OnnxOptError) as raised:
        compat.InferenceSession(MODEL).run(["z"], FEED)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(copy, _pybind_state.InvalidArgument)
    assert str(copy) == str(raised.value)


def test_verify_still_has_onnx_runtime_as_its_judge():
    compat.install(precision="fp16")
    assert onnx_opt.verify(BEYOND_US, BEYOND_US).engine == "onnxruntime"


def test_options_made_before_the_import_are_refused(tmp_path):
    script = "import onnxruntime as o; s = o.SessionOptions(); import onnx_opt.compat as c; c.InferenceSession('m', s)"
    assert "import it first" in python("-c", script, cwd=tmp_path).stderr


def test_the_classes_need_no_onnx_runtime(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    script = """import sys; sys.modules["onnxruntime"] = None
import onnx_opt.compat as ort
print(ort.InferenceSession("model.onnx", ort.SessionOptions()).run(None, {"x": [[1, -5]]})[0])
ort.install()"""
    done = python("-c", script, cwd=tmp_path)
    assert done.stdout == "[[2. 0.]]\n"
    assert "pip install onnxruntime" in done.stderr


def test_exec_runs_a_script_and_its_child_processes(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.CUSTOMIZED = True")
    (tmp_path / "app.py").write_text(
        """import subprocess, sys
assert CUSTOMIZED and "onnxruntime" not in sys.modules
from onnxruntime import InferenceSession
print(sys.argv[1:], InferenceSession("model.onnx").run(None, {"x": [[1e-4, 0]]})[0].tolist(), flush=True)
sys.exit(subprocess.call([sys.executable, "app.py"]) if sys.argv[1:] else 7)"""
    )
    main = "from onnx_opt.cli import main; main()"
    done = python("-c", main, "exec", "--precision", "fp16", "app.py", "--device", "-h", cwd=tmp_path)
    # Only fp16 loses the 1e-4.
    assert (done.stdout, done.returncode) == ("['--device', '-h'] [[1.0, 2.0]]\n[] [[1.0, 2.0]]\n", 7)
    done = python("-c", main, "exec", "absent.py", cwd=tmp_path)
    assert (done.stderr, done.returncode) == ("error: there is no script or command 'absent.py'; check the path\n", 1)
