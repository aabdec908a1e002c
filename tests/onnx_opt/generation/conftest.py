import contextlib
import functools

import pytest

from models.exports import write_export
from tests.runtime.cuda.emulator.arrays import DeviceArray


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """The folder of one of the seeded exports, which tests must leave as it is."""

    @functools.cache
    def folder(name):
        path = tmp_path_factory.mktemp(name)
        write_export(name, path)
        return path

    return folder


@pytest.fixture(autouse=True)
def _emulated_arrays_as_cupy(monkeypatch):
    """A binding's buffers are written with two members of CuPy's arrays."""

    def upload(target, values):
        assert (target.dtype, target.shape) == (values.dtype, values.shape)
        assert target.flags.c_contiguous
        target.array[...] = values

    monkeypatch.setattr(DeviceArray, "set", upload, raising=False)
    monkeypatch.setattr(DeviceArray, "device", contextlib.nullcontext(), raising=False)
