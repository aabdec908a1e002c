"""`OrtValue`: a value on the host or on a GPU."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import onnx

from onnx_opt.compat.errors import also
from onnx_opt.rewriter.errors import InputError, UnsupportedError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array, DType
from onnx_opt.runtime.cuda.driver import arrays

_DLPACK_CPU = 1


class OrtValue:
    """As in ONNX Runtime. Make one with a class method. Unlike there, `numpy` also reads one that is on a GPU."""

    def __init__(self, content: Any, gpu: int | None = None) -> None:
        self._content = content
        self._gpu = gpu

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """On the host it shares the array's memory."""
        if not isinstance(numpy_obj, np.ndarray):
            raise also("TypeError", InputError(f"got a {type(numpy_obj).__name__}; pass a NumPy array"))
        gpu = gpu_index(device_type, device_id)
        return cls(moved(np.asarray(numpy_obj, order="C"), gpu), gpu)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        """The array's bits, read as another type of the same width."""
        dtype = element_dtype(onnx_element_type)
        if dtype.itemsize != data.dtype.itemsize:
            raise also("RuntimeError", InputError(f"{data.dtype} and {dtype} differ in width; convert the array first"))
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        gpu = gpu_index(device_type, device_id)
        dtype = element_dtype(element_type)
        if gpu is None:
            return cls(np.zeros(shape, dtype))
        return cls(arrays.DeviceArrays(gpu).zeros(shape, dtype), gpu)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """Shares the memory of an array of PyTorch, CuPy or any other library that speaks DLPack."""
        if not hasattr(data, "__dlpack_device__"):
            raise also("TypeError", InputError(f"got a {type(data).__name__}; pass the tensor itself"))
        kind, index = data.__dlpack_device__()
        if kind == _DLPACK_CPU:
            return cls(np.from_dlpack(data))
        return cls(arrays.DeviceArrays(index).from_dlpack(data), index)

    def numpy(self) -> Array:
        array: Array = moved(self._tensor(), None)
        return array

    def update_inplace(self, data: Any) -> None:
        """Copy an array or another value in, keeping this one's address."""
        source = content_of(data)
        target = self._tensor()
        if not is_tensor(source):
            raise also("TypeError", InputError(f"got a {type(data).__name__}; pass a NumPy array or an OrtValue"))
        if source.dtype != target.dtype or source.size != target.size:
            problem = f"cannot copy {source.dtype}{list(source.shape)} into {target.dtype}{list(target.shape)}"
            raise also("RuntimeError", InputError(f"{problem}; give the same type and size"))
        copy_into(target, source.reshape(target.shape), self._gpu)
        if self._gpu is not None:
            arrays.DeviceArrays(self._gpu).wait()

    def data_ptr(self) -> int:
        array = self._tensor()
        interface = array.__array_interface__ if self._gpu is None else array.__cuda_array_interface__
        return int(interface["data"][0])

    def device_name(self) -> str:
        return "cpu" if self._gpu is None else "cuda"

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def data_type(self) -> str:
        return _type_text(self._content)

    def element_type(self) -> int:
        return dtypes.to_onnx(self._tensor().dtype)

    def tensor_size_in_bytes(self) -> int:
        return int(self._tensor().nbytes)

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return is_tensor(self._content)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._content, list) and all(map(is_tensor, self._content))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self._tensor().__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, index = self._tensor().__dlpack_device__()
        return int(kind), index

    def _tensor(self) -> Any:
        if not is_tensor(self._content):
            raise also("RuntimeError", InputError("this OrtValue holds no tensor; use `run` for sequences and maps"))
        return self._content


def is_tensor(content: Any) -> bool:
    return isinstance(content, np.ndarray) or hasattr(content, "__cuda_array_interface__")


def gpu_index(device_type: str, device_id: int) -> int | None:
    """None for the host."""
    if device_type.lower() not in ("cpu", "cuda", "gpu"):
        raise UnsupportedError(f"cannot use the device type {device_type!r}; choose cpu or cuda")
    return None if device_type.lower() == "cpu" else device_id


def element_dtype(element_type: Any) -> DType:
    """Takes a NumPy type or ONNX's number for one."""
    return dtypes.from_onnx(element_type) if isinstance(element_type, int) else np.dtype(element_type)


def content_of(value: Any) -> Any:
    """What one of our values or of ONNX Runtime's holds, without a copy. Anything else is returned as it is."""
    if isinstance(value, OrtValue):
        return value._content
    if not hasattr(value, "is_tensor_sequence"):
        return value
    if not value.is_tensor():
        raise UnsupportedError("cannot read an OrtValue of ONNX Runtime that holds no tensor; pass a list of arrays")
    if value.device_name().lower() != "cpu":
        return arrays.DeviceArrays(value.__dlpack_device__()[1]).from_dlpack(value)
    if value.element_type() == onnx.TensorProto.STRING:
        return value.numpy()
    return array_at(value.data_ptr(), value.shape(), element_dtype(value.element_type()), None, owner=value)


def host_array(value: Any) -> Array:
    return np.asarray(moved(content_of(value), None))


def array_at(address: int, shape: Sequence[int], dtype: DType, gpu: int | None, *, owner: object = None) -> Any:
    """An array over memory that is the caller's. It keeps `owner` alive."""
    shape = tuple(map(int, shape))
    count = math.prod(shape)
    if min(shape, default=0) < 0 or dtype == dtypes.STRING or (count and not address):
        problem = f"no {dtype}{list(shape)} can lie at address {address:#x}"
        raise also("RuntimeError", InputError(f"{problem}; give a numeric type, the real sizes and a buffer"))
    if gpu is not None:
        return arrays.DeviceArrays(gpu).at(address, shape, dtype)
    if not count:
        return np.empty(shape, dtype)
    memory: Any = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    memory.owner = owner
    return np.frombuffer(memory, dtype).reshape(shape)


def gpu_of(content: Any) -> int | None:
    is_on_device = is_tensor(content) and not isinstance(content, np.ndarray)
    return arrays.DeviceArrays.index_of(content) if is_on_device else None


def moved(content: Any, gpu: int | None) -> Any:
    """The content on that GPU or on the host. It is copied only if it is elsewhere."""
    if isinstance(content, list):
        return [moved(item, gpu) for item in content]
    source = gpu_of(content)
    if source == gpu or not is_tensor(content):
        return content
    if source is not None:
        content = arrays.DeviceArrays(source).download(content)
    return content if gpu is None else arrays.DeviceArrays(gpu).upload(content)


def copy_into(target: Any, source: Any, gpu: int | None) -> None:
    if gpu is None:
        target[...] = moved(source, None)
    else:
        arrays.DeviceArrays(gpu).copy(target, moved(source, gpu))


def _type_text(content: Any) -> str:
    if isinstance(content, list):
        return f"seq({_type_text(content[0]) if content else 'tensor(undefined)'})"
    if isinstance(content, dict):
        return f"map({'string' if isinstance(next(iter(content), 0), str) else 'int64'},tensor(float))"
    if content is None:
        return "optional(tensor(undefined))"
    return f"tensor({onnx.TensorProto.DataType.Name(dtypes.to_onnx(content.dtype)).lower()})"
