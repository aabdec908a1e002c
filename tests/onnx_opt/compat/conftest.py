import ctypes

import numpy as np
import onnxruntime
import pytest

from onnx_opt import compat
from onnx_opt.runtime.cuda.driver import arrays


@pytest.fixture(autouse=True)
def _uninstalled():
    yield
    compat.uninstall()


@pytest.fixture(params=["onnxruntime", "installed", "imported"])
def ort(request):
    """ONNX Runtime itself, the same after `install`, and our classes: a test of the contract passes on all three."""
    if request.param == "installed":
        compat.install()
    return compat if request.param == "imported" else onnxruntime


@pytest.fixture
def gpu_memory(gpu, request, monkeypatch):
    """The `gpu` fixture, with device arrays outside a Session."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(arrays, "DeviceArrays", _emulated_arrays())
        monkeypatch.setattr(arrays, "gpu_count", lambda: 1)
    return gpu


def _emulated_arrays():
    from tests.runtime.cuda.emulator.arrays import DeviceArray

    class EmulatedArrays:
        def __init__(self, index):
            assert index == 0

        @staticmethod
        def index_of(array):
            return 0

        def zeros(self, shape, dtype):
            return DeviceArray(np.zeros(shape, dtype))

        def at(self, address, shape, dtype):
            memory = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(address)
            return DeviceArray(np.frombuffer(memory, dtype).reshape(shape))

        def upload(self, array):
            return DeviceArray(array.copy())

        def download(self, array):
            return array.get()

        def copy(self, target, source):
            target[...] = source

        def wait(self, stream=None):
            pass

        wait_for_all_streams = wait

    return EmulatedArrays
