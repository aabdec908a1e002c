"""The `device` fixture, and the skipping of tests that need a GPU."""

import functools

import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _why_no_gpu()):
        pytest.skip(reason)


@functools.cache
def _why_no_gpu():
    try:
        import cupy
    except ImportError:
        return "needs a GPU, and CuPy is not installed"
    return None if cupy.cuda.is_available() else "needs a GPU, and CUDA finds none"
