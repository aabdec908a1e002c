"""What the rest of the package needs of CuPy outside a Session: whether there is a GPU, and plain arrays on it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.ir.dtypes import Array, DType


def gpu_count() -> int:
    """0 without CuPy, a driver or a GPU."""
    try:
        import cupy

        return int(cupy.cuda.runtime.getDeviceCount())
    except (ImportError, RuntimeError):
        return 0


class DeviceArrays:
    """Makes and copies CuPy arrays on one GPU. Copies are queued on CuPy's current stream."""

    def __init__(self, index: int) -> None:
        if not 0 <= index < gpu_count():
            raise UnsupportedError(f"cannot reach the memory of GPU {index}; run `onnx-opt doctor` to see why")
        import cupy

        self._cupy = cupy
        self._device = cupy.cuda.Device(index)

    @staticmethod
    def index_of(array: Any) -> int:
        """The GPU that holds an array of CuPy or of another library."""
        import cupy

        return int((array if isinstance(array, cupy.ndarray) else cupy.asarray(array)).device.id)

    def zeros(self, shape: Sequence[int], dtype: DType) -> Any:
        with self._device:
            array = self._cupy.zeros(tuple(shape), dtype)
        self.wait()
        return array

    def at(self, address: int, shape: tuple[int, ...], dtype: DType) -> Any:
        """An array over memory that someone else owns."""
        cuda = self._cupy.cuda
        size = math.prod(shape) * dtype.itemsize
        with self._device:
            if not size:
                return self._cupy.empty(shape, dtype)
            memory = cuda.UnownedMemory(address, size, None, self._device.id)
            return self._cupy.ndarray(shape, dtype, cuda.MemoryPointer(memory, 0))

    def from_dlpack(self, source: Any) -> Any:
        with self._device:
            return self._cupy.from_dlpack(source)

    def upload(self, array: Array) -> Any:
        with self._device:
            return self._cupy.asarray(array, order="C", blocking=True)

    def download(self, array: Any) -> Array:
        with self._device:
            result: Array = self._cupy.asnumpy(array)
        return result

    def copy(self, target: Any, source: Any) -> None:
        """Both have one type and shape."""
        with self._device:
            if target.flags.c_contiguous and source.flags.c_contiguous:
                target.data.copy_from_device_async(source.data, source.nbytes)
            else:
                self._cupy.copyto(target, source)

    def wait(self, stream: int | None = None) -> None:
        """Wait for the stream with this handle, or for the current one."""
        cuda = self._cupy.cuda
        with self._device:
            cuda.runtime.streamSynchronize(cuda.get_current_stream().ptr if stream is None else stream)

    def wait_for_all_streams(self) -> None:
        self._device.synchronize()
