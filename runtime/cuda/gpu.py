"""The real device: CuPy's memory, streams and graphs, our kernels and the two libraries."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver

from onnx_opt.rewriter.errors import OnnxOptError, UnsupportedError
from onnx_opt.rewriter.ir.dtypes import FLOAT64, INT32, UINT8, Array, DType
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.branches import STREAMS, Turn
from onnx_opt.runtime.cuda.collector import collector_paused
from onnx_opt.runtime.cuda.compiler import Compiler
from onnx_opt.runtime.cuda.device import Action, Locate, Memory
from onnx_opt.runtime.cuda.eager import ARRAY_TYPES
from onnx_opt.runtime.cuda.launches import FaultFlag, Kernel, Launch, LibraryCall, MatmulCall, Pointer, Target
from onnx_opt.runtime.cuda.libraries.cublas import Cublas
from onnx_opt.runtime.cuda.libraries.cudnn import Cudnn, installed_version
from onnx_opt.runtime.cuda.libraries.loading import load_library
from onnx_opt.runtime.cuda.trace.sizes import Sizes

_OLDEST_CAPABILITY, _DEPENDENT_LAUNCH = 80, 90
_DLPACK_CUDA = 2
_OUT_OF_MEMORY = 2  # in the runtime and in the driver alike
_CAPTURE_SPOILED, _CAPTURE_ATTEMPTS = 901, 8
_TIMINGS = 3
# Dense 16-bit tensor-core operations per multiprocessor and clock, by NVIDIA's architecture white papers.
_FLOPS_PER_CLOCK = {80: 2048, 86: 512, 89: 512, 90: 4096, 100: 8192}
_functions: dict[tuple[int, str], Any] = {}
_capturing = threading.Lock()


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
        self.bytes, self.dtype, self.shape = data, dtype, data.shape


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
        self._index, self._properties = index, cupy.cuda.runtime.getDeviceProperties(index)
        found = self._properties
        capability = 10 * found["major"] + found["minor"]
        if capability < _OLDEST_CAPABILITY:
            raise UnsupportedError(f'{found["name"].decode()} is older than compute capability 8.0; use device "cpu"')
        self.target = Target(capability, found["multiProcessorCount"], found["sharedMemPerBlockOptin"])
        with cupy.cuda.Device(index):
            cupy.cuda.runtime.free(0)  # makes the context current for the driver's functions
            self._pool = cupy.cuda.MemoryPool()
            self._streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(STREAMS)]
            self._last_run = cupy.cuda.Event(disable_timing=True)
            self._fault = _pinned((1,), INT32)
        self._fault[0] = 0
        self._staged: list[Array] = []
        self._thread = threading.local()
        for name in ("nvrtc", "cublasLt"):
            load_library(name)
        self._compiler, self._cublas = Compiler(capability), Cublas()
        self.identity = repr((found["name"], self._cublas.version, installed_version(), self._compiler.identity))

    @functools.cached_property
    def _cudnn(self) -> Cudnn:
        return Cudnn()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with cupy.cuda.Device(self._index), cupy.cuda.using_allocator(self._pool.malloc):
            cupy.cuda.get_current_stream().wait_event(self._last_run)
            try:
                yield
            except cupy.cuda.runtime.CUDARuntimeError as error:
                if error.status != _OUT_OF_MEMORY:
                    raise
                raise MemoryError(str(error)) from None

    def allocate(self, size: int) -> Memory:
        try:
            memory: Memory = cupy.cuda.Memory(max(size, 1))
        except cupy.cuda.runtime.CUDARuntimeError:
            self._pool.free_all_blocks()
            memory = cupy.cuda.Memory(max(size, 1))
        return memory

    def view(self, memory: Memory, offset: int, dtype: DType, shape: Sizes, strides: Sizes) -> Value:
        steps = [int(stride) * dtype.itemsize for stride in strides]
        pointer, known = cupy.cuda.MemoryPointer(memory, offset), dtype in ARRAY_TYPES
        sizes = tuple(map(int, shape))
        array = cupy.ndarray(sizes, dtype if known else UINT8, pointer)
        if any(size > 1 and step != dense for size, step, dense in zip(sizes, steps, array.strides, strict=True)):
            array = cupy.ndarray(sizes, array.dtype, pointer, steps)
        return array if known else _Foreign(array, dtype)

    def holds(self, value: Any) -> bool:
        return isinstance(value, cupy.ndarray)

    def accept(self, value: Any) -> Any:
        if not isinstance(value, cupy.ndarray):
            on_gpu = hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == _DLPACK_CUDA
            if not on_gpu and not hasattr(value, "__cuda_array_interface__"):
                return value
            with cupy.cuda.Device(self._index):  # both protocols order the producer's stream before ours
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
        if not isinstance(source, cupy.ndarray):
            staged = _pinned(source.shape, source.dtype)
            staged[...] = source
            self._staged.append(staged)
            target.data.copy_from_host_async(staged.ctypes.data, staged.nbytes, stream)
        elif source.flags.c_contiguous:
            target.data.copy_from_device_async(source.data, source.nbytes, stream)
        else:
            target[...] = source

    def read(self, arrays: Sequence[Value]) -> list[Array]:
        stream, copies = cupy.cuda.get_current_stream(), [_pinned(array.shape, array.dtype) for array in arrays]
        for array, copy in zip(arrays, copies, strict=True):
            if copy.size:
                dense = array.bytes if isinstance(array, _Foreign) else array
                dense = dense if dense.flags.c_contiguous else dense.copy()
                dense.data.copy_to_host_async(copy.ctypes.data, copy.nbytes, stream)
        self.synchronize()
        return [copy.copy() for copy in copies]

    def upload(self, data: Array) -> Memory:
        memory, stream = self.allocate(data.nbytes), cupy.cuda.get_current_stream()
        cupy.cuda.MemoryPointer(memory, 0).copy_from_host_async(data.ctypes.data, data.nbytes, stream)
        stream.synchronize()
        return memory

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()
        self._staged.clear()

    def finish(self, *, check_indices: bool) -> bool:
        # Another library may reuse its array, on a stream that we do not know, as soon as the run returns.
        if self._thread.__dict__.pop("borrows", False) or check_indices or self._staged:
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

    def load(self, kernels: Iterable[Kernel]) -> None:
        new = {kernel.source: kernel for kernel in kernels if (self._index, kernel.source) not in _functions}
        if not new:
            return
        cupy.cuda.runtime.free(0)
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for kernel, code in zip(new.values(), self._compiler.compile_all(new), strict=True):
            module = _call(driver.cuModuleLoadData, code)
            function = _call(driver.cuModuleGetFunction, module, kernel.name.encode())
            if kernel.shared_bytes:
                _call(driver.cuFuncSetAttribute, function, limit, int(kernel.shared_bytes))
            _functions[self._index, kernel.source] = function

    def variants(self, call: LibraryCall, count: int, start: int = 0) -> list[int]:
        return list(self._library(call).variants(call, count, start))

    def workspace(self, launch: Launch) -> int:
        return 0 if isinstance(launch, Kernel) else self._library(launch.call).workspace(launch.call, launch.variant)

    def action(self, launch: Launch, locate: Locate, workspace: int) -> Action:
        if not isinstance(launch, Kernel):
            library = self._library(launch.call)
            call = library.bind(launch.call, launch.variant, locate, workspace)
            launch.prepared = library.problem(launch.call)
            return lambda: call(cupy.cuda.get_current_stream().ptr)
        slots = np.frombuffer(b"".join(self._slot(argument, locate) for argument in launch.arguments), np.uint64)
        pointers = slots.ctypes.data + 8 * np.arange(slots.size, dtype=np.uint64)
        function, config = _functions[self._index, launch.source], driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes = int(launch.shared_bytes)
        if self.target.capability >= _DEPENDENT_LAUNCH:
            config.attrs, config.numAttrs = [_dependent_launch()], 1

        def start(keeps_alive: Array = slots) -> None:
            config.hStream = cupy.cuda.get_current_stream().ptr
            _call(driver.cuLaunchKernelEx, config, function, pointers.ctypes.data, 0)

        return start

    def capture(self, actions: Sequence[Action], turns: Sequence[Turn] | None = None) -> Action:
        if not actions:
            return lambda: None
        graph = self._record(actions, turns or [Turn(0)] * len(actions))
        if self._index == 0 and cupy.cuda.runtime.getDeviceCount() == 1:
            launch: Action = graph.launch
            return launch

        def launch_on_its_device() -> None:
            with cupy.cuda.Device(self._index):
                graph.launch()

        return launch_on_its_device

    def microseconds(self, action: Action) -> float:
        stream = cupy.cuda.get_current_stream()
        action()
        events = [stream.record()]
        for _ in range(_TIMINGS):
            action()
            events.append(stream.record())
        stream.synchronize()
        return 1000 * float(min(map(cupy.cuda.get_elapsed_time, events, events[1:])))

    def peaks(self) -> tuple[float, float]:
        attributes = cupy.cuda.Device(self._index).attributes
        per_clock = _FLOPS_PER_CLOCK.get(self.target.capability, _FLOPS_PER_CLOCK[89])
        memory = 2 * attributes["MemoryClockRate"] * attributes["GlobalMemoryBusWidth"] / 8
        return memory / 1000, per_clock * self.target.multiprocessors * attributes["ClockRate"] / 1000

    def _record(self, actions: Sequence[Action], turns: Sequence[Turn]) -> Any:
        """Waiting for the whole device spoils a capture. Finalizers do that, and so may another thread."""
        for _ in range(_CAPTURE_ATTEMPTS):
            with _capturing, collector_paused(), self._streams[0] as stream:
                stream.begin_capture()
                try:
                    try:
                        self._queue(actions, turns)
                    finally:
                        graph = stream.end_capture()
                    return graph
                except cupy.cuda.runtime.CUDARuntimeError as error:
                    if error.status != _CAPTURE_SPOILED:
                        raise
        raise OnnxOptError(
            "other threads keep synchronizing the GPU, so no graph can be captured; warm up without them"
        )

    def _queue(self, actions: Sequence[Action], turns: Sequence[Turn]) -> None:
        main, others = self._streams[0], [self._streams[number] for number in {turn.stream for turn in turns} - {0}]
        awaited, finished = {number for turn in turns for number in turn.waits}, dict[int, Any]()
        for stream in others:
            stream.wait_event(_mark(main))
        for number, (action, turn) in enumerate(zip(actions, turns, strict=True)):
            with self._streams[turn.stream] as stream:
                for earlier in turn.waits:
                    stream.wait_event(finished[earlier])
                action()
                if number in awaited:
                    finished[number] = _mark(stream)
        for stream in others:
            main.wait_event(_mark(stream))

    def _library(self, call: LibraryCall) -> Any:
        return self._cublas if isinstance(call, MatmulCall) else self._cudnn

    def _slot(self, argument: Pointer | np.generic | FaultFlag, locate: Locate) -> bytes:
        if isinstance(argument, np.generic):
            return argument.tobytes().ljust(8, b"\0")
        address = (
            locate(argument.buffer) + argument.offset if isinstance(argument, Pointer) else self._fault.ctypes.data
        )
        return address.to_bytes(8, "little")


def _mark(stream: Any) -> Any:
    return stream.record(cupy.cuda.Event(disable_timing=True))


def _pinned(shape: Sizes, dtype: DType) -> Array:
    count = math.prod(shape)
    if not count:
        return np.empty(shape, dtype)
    return np.frombuffer(_PINNED.malloc(count * dtype.itemsize), dtype, count).reshape(shape)


_PINNED = cupy.cuda.PinnedMemoryPool()


@functools.cache
def _dependent_launch() -> Any:
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status == _OUT_OF_MEMORY:
        raise MemoryError(function.__name__)
    if status:
        raise OnnxOptError(f"CUDA's {function.__name__} failed with {status.name}; check the driver and the GPU")
    return results[0] if results else None
