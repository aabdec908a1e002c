"""The `device` and `gpu` fixtures, and the skipping of tests that need a GPU."""

import functools
import gc
import shutil

import pytest

GPUS = ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=["cpu", *GPUS])
def device(request, monkeypatch):
    return _device(request.param, monkeypatch)


@pytest.fixture(params=GPUS)
def gpu(request, monkeypatch):
    return _device(request.param, monkeypatch)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNX_OPT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_collection_finish():
    gc.freeze()  # a Session collects garbage after it compiles, and need not walk the whole suite each time


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _why_no_gpu()):
        pytest.skip(reason)


def _device(kind, monkeypatch):
    if kind != "emulated":
        return kind
    if not shutil.which("g++"):
        pytest.skip("the GPU emulator needs g++")
    from tests.runtime.cuda.emulator import Emulator

    monkeypatch.setattr("onnx_opt.runtime.cuda.execution.engine.open_device", lambda index: Emulator())
    return "cuda"


@functools.cache
def _why_no_gpu():
    try:
        import cupy
    except ImportError:
        return "needs a GPU, and CuPy is not installed"
    return None if cupy.cuda.is_available() else "needs a GPU, and CUDA finds none"
