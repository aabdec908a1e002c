"""The real device: CuPy's memory, streams and graphs, our kernels and the two libraries."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver

from onnx_opt.rewriter.errors import OnnxOptError, UnsupportedError
from onnx_opt.rewriter.ir.dtypes import FLOAT64, INT32, UINT8, Array, DType
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.driver import graphs
from onnx_opt.runtime.cuda.driver.calls import OUT_OF_MEMORY, call
from onnx_opt.runtime.cuda.driver.compiler import Compiler
from onnx_opt.runtime.cuda.driver.cublas import Cublas
from onnx_opt.runtime.cuda.driver.cudnn import Cudnn, installed_version
from onnx_opt.runtime.cuda.driver.device import ARRAY_TYPES, Action, Locate, Memory
from onnx_opt.runtime.cuda.driver.loading import load_library
from onnx_opt.runtime.cuda.driver.staging import Staging, pinned, result_array
from onnx_opt.runtime.cuda.ir.launches import (
    TENSOR_MAP_BYTES,
    Kernel,
    LibraryCall,
    LibraryLaunch,
    MatmulCall,
    TensorMap,
)
from onnx_opt.runtime.cuda.ir.program import STREAMS, Turn
from onnx_opt.runtime.cuda.ir.target import OLDEST_CAPABILITY, Target

_DLPACK_CUDA = 2
_TIMINGS = 3
_INLINE_COPY_BYTES = 64 << 10
"""The driver puts a copy up to this size into the stream itself, so it needs no pinned memory and no wait."""
_functions: dict[tuple[int, str], Any] = {}


class _Namespace:
    """CuPy with the functions that operators expect of a device."""

    def __getattr__(self, name: str) -> Any:
        return getattr(cupy, name)

    @staticmethod
    def erf(x: Value) -> Value:
        from cupyx.scipy.special import erf

        return erf(x)

    @staticmethod
    def integer_matmul(a: Value, b: Value) -> Value:
        return cupy.matmul(a.astype(FLOAT64), b.astype(FLOAT64)).astype(cupy.int64).astype(INT32)


class _Foreign:
    """Device memory of a type that CuPy's arrays cannot have. It is only ever copied."""

    def __init__(self, data: Any, dtype: DType) -> None:
        self.bytes = data
        self.dtype = dtype
        self.shape = data.shape


class Gpu:
    xp = _Namespace()

    def __init__(self, index: int) -> None:
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except RuntimeError as error:
            raise UnsupportedError(
                f'CUDA finds no GPU ({error}); install NVIDIA\'s driver or use device "cpu"'
            ) from None
        if index >= count:
            raise UnsupportedError(f"there is no GPU {index}; CUDA finds {count}")
        self._index = index
        self._is_the_only_gpu = count == 1
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        name = properties["name"].decode()
        self.target = _target(index, name, properties)
        if self.target.capability < OLDEST_CAPABILITY:
            raise UnsupportedError(f'{name} is older than compute capability 8.0; use device "cpu"')
        self._context = call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, index))
        with self._current():
            self._pool = cupy.cuda.MemoryPool()
            self._streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(STREAMS)]
            self._last_run = cupy.cuda.Event(disable_timing=True)
            self._fault = pinned(INT32.itemsize).view(INT32)
            self._staging = Staging(int(self._context))
        self._fault[0] = 0
        self.fault_address: int = self._fault.ctypes.data
        self._thread = threading.local()
        for library in ("nvrtc", "cublasLt"):
            load_library(library)
        self._compiler = Compiler(self.target.capability)
        self._cublas = Cublas()
        self.identity = repr((name, self._cublas.version, installed_version(), self._compiler.identity))

    @functools.cached_property
    def _cudnn(self) -> Cudnn:
        return Cudnn()

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """`cupy.cuda.Device` would select GPU 0 on its way out, which makes a context there."""
        call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with self._current(), cupy.cuda.using_allocator(self._pool.malloc), _memory_errors():
            cupy.cuda.get_current_stream().wait_event(self._last_run)
            yield

    def allocate(self, size: int) -> Memory:
        try:
            return _allocated(size)
        except MemoryError:
            self._pool.free_all_blocks()
        return _allocated(size)

    def view(self, memory: Memory, offset: int, dtype: DType, shape: Sequence[int], strides: Sequence[int]) -> Value:
        steps = [stride * dtype.itemsize for stride in strides]
        pointer = cupy.cuda.MemoryPointer(memory, offset)
        known = dtype in ARRAY_TYPES
        array = cupy.ndarray(shape, dtype if known else UINT8, pointer)
        if any(size > 1 and step != dense for size, step, dense in zip(shape, steps, array.strides, strict=True)):
            array = cupy.ndarray(shape, array.dtype, pointer, steps)
        return array if known else _Foreign(array, dtype)

    def holds(self, value: Any) -> bool:
        return isinstance(value, cupy.ndarray)

    def accept(self, value: Any) -> Any:
        if not isinstance(value, cupy.ndarray):
            on_gpu = hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _DLPACK_CUDA
            if not on_gpu and not hasattr(value, "__cuda_array_interface__"):
                return value
            with self._current():  # both protocols order the producer's stream before ours
                value = cupy.from_dlpack(value) if on_gpu else cupy.asarray(value)
            self._thread.borrows = True
        if value.device.id != self._index:
            raise OnnxOptError(f"an input is on GPU {value.device.id} and the Session on {self._index}; move it there")
        return value

    def write(self, target: Value, source: Value) -> None:
        stream = cupy.cuda.get_current_stream()
        target = target.bytes if isinstance(target, _Foreign) else target
        if not target.size:
            return
        if not isinstance(source, cupy.ndarray) and source.nbytes <= _INLINE_COPY_BYTES:
            dense = np.array(source, order="C")  # the caller's array might be pinned, and then be read later
            target.data.copy_from_host_async(dense.ctypes.data, dense.nbytes, stream)
        elif not isinstance(source, cupy.ndarray):
            with self.writing(target, source):
                pass
        elif source.flags.c_contiguous:
            target.data.copy_from_device_async(source.data, source.nbytes, stream)
        else:
            target[...] = source

    def writing(self, target: Value, source: Array) -> contextlib.AbstractContextManager[object]:
        return self._staging.sending(target.data.ptr, source)

    def read(self, arrays: Sequence[Value]) -> list[Array]:
        stream = cupy.cuda.get_current_stream()
        lent = [result_array(array.shape, array.dtype) for array in arrays]
        copies = [
            self._staging.take(array.shape, array.dtype) if own is None else own
            for array, own in zip(arrays, lent, strict=True)
        ]
        for array, copy in zip(arrays, copies, strict=True):
            if copy.size:
                dense = array.bytes if isinstance(array, _Foreign) else array
                dense = dense if dense.flags.c_contiguous else dense.copy()
                dense.data.copy_to_host_async(copy.ctypes.data, copy.nbytes, stream)
        self.synchronize()
        return [self._staging.copied(copy) if own is None else own for copy, own in zip(copies, lent, strict=True)]

    def reserve_transfers(self, size: int) -> None:
        self._staging.reserve(size)

    def upload(self, data: Array) -> Memory:
        memory = self.allocate(data.nbytes)
        stream = cupy.cuda.get_current_stream()
        cupy.cuda.MemoryPointer(memory, 0).copy_from_host_async(data.ctypes.data, data.nbytes, stream)
        stream.synchronize()
        return memory

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()
        self._staging.release()

    def finish(self, *, check_indices: bool) -> bool:
        # Another library may reuse its array, on a stream that we do not know, as soon as the run returns.
        if self._thread.__dict__.pop("borrows", False) or check_indices or self._staging.is_in_use:
            self.synchronize()
        self._last_run.record(cupy.cuda.get_current_stream())
        if not check_indices or not self._fault[0]:
            return False
        self._fault[0] = 0
        return True

    @contextlib.contextmanager
    def ignoring_faults(self) -> Iterator[None]:
        self.synchronize()
        earlier = int(self._fault[0])
        yield
        self.synchronize()
        self._fault[0] = earlier

    def clear(self, memory: Memory, size: int) -> None:
        call(driver.cuMemsetD8Async, memory.ptr, 0, size, cupy.cuda.get_current_stream().ptr)

    def load(self, kernels: Iterable[Kernel]) -> None:
        def new() -> Iterator[Kernel]:
            seen = set()
            for kernel in kernels:
                if kernel.source not in seen and (self._index, kernel.source) not in _functions:
                    seen.add(kernel.source)
                    yield kernel

        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        modules = functools.cache(functools.partial(call, driver.cuModuleLoadData))
        for kernel, binary in self._compiler.compile_all(new()).items():
            function = call(driver.cuModuleGetFunction, modules(binary.code), binary.symbol)
            if kernel.shared_bytes:
                call(driver.cuFuncSetAttribute, function, limit, kernel.shared_bytes)
            _functions[self._index, kernel.source] = function

    def variants(self, call: LibraryCall, count: int, start: int = 0) -> list[int]:
        return list(self._library(call).variants(call, count, start))

    def workspace(self, launch: LibraryLaunch) -> int:
        return int(self._library(launch.call).workspace(launch.call, launch.variant))

    def resident_blocks(self, kernel: Kernel) -> int:
        function = _functions[self._index, kernel.source]
        each = call(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, kernel.threads, kernel.shared_bytes)
        return int(each) * self.target.multiprocessors

    def tensor_map(self, described: TensorMap, address: int) -> bytes:
        encoded = call(
            driver.cuTensorMapEncodeTiled,
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            len(described.sizes),
            address,
            [*map(driver.cuuint64_t, described.sizes)],
            [*map(driver.cuuint64_t, described.strides)],
            [*map(driver.cuuint32_t, described.box)],
            [driver.cuuint32_t(1)] * len(described.box),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{described.box[0]}B"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)

    def kernel_action(self, kernel: Kernel, grid: int, arguments: bytes) -> Action:
        slots = np.frombuffer(arguments, np.uint64)
        pointers = slots.ctypes.data + np.array(kernel.argument_offsets, np.uint64)
        address = pointers.ctypes.data
        function = _functions[self._index, kernel.source]
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid, kernel.split_k, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes = kernel.shared_bytes
        if self.target.has_dependent_launch:
            config.attrs = [_dependent_launch()]
            config.numAttrs = 1

        def start(keeps_alive: object = (slots, pointers)) -> None:
            config.hStream = cupy.cuda.get_current_stream().ptr
            call(driver.cuLaunchKernelEx, config, function, address, 0)

        return start

    def library_action(self, launch: LibraryLaunch, locate: Locate, workspace: int) -> Action:
        bound = self._library(launch.call).bind(launch.call, launch.variant, locate, workspace)
        return lambda: bound(cupy.cuda.get_current_stream().ptr)

    def capture(self, actions: Sequence[Action], turns: Sequence[Turn] | None = None) -> Action:
        if not actions:
            return lambda: None
        graph = graphs.record(self._streams, actions, turns or [Turn(0)] * len(actions))

        # A library's action owns kernels that the graph uses.
        def launch(keeps_alive: object = actions) -> None:
            if self._is_the_only_gpu:
                graph.launch()
            else:
                with self._current():
                    graph.launch()

        return launch

    def microseconds(self, action: Action) -> float:
        stream = cupy.cuda.get_current_stream()
        action()
        events = [stream.record()]
        for _ in range(_TIMINGS):
            action()
            events.append(stream.record())
        stream.synchronize()
        return 1000 * float(min(map(cupy.cuda.get_elapsed_time, events, events[1:])))

    def _library(self, call: LibraryCall) -> Any:
        return self._cublas if isinstance(call, MatmulCall) else self._cudnn


def _allocated(size: int) -> Memory:
    with _memory_errors():
        memory: Memory = cupy.cuda.Memory(max(size, 1))
    return memory


@contextlib.contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status != OUT_OF_MEMORY:
            raise
        raise MemoryError(str(error)) from None


def _target(index: int, name: str, properties: dict[str, Any]) -> Target:
    attributes = cupy.cuda.Device(index).attributes
    # The memory moves data twice in each clock, which is given in kHz, over a bus whose width is in bits.
    bandwidth = 2 * attributes["MemoryClockRate"] / 1000 * attributes["GlobalMemoryBusWidth"] / 8
    return Target(
        capability=10 * properties["major"] + properties["minor"],
        multiprocessors=properties["multiProcessorCount"],
        memory_bytes=properties["totalGlobalMem"],
        shared_bytes=properties["sharedMemPerBlockOptin"],
        clock_mhz=attributes["ClockRate"] / 1000,
        bytes_per_microsecond=bandwidth,
        is_geforce="GeForce" in name,
    )


@functools.cache
def _dependent_launch() -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute
