"""What is installed. It asks the driver and the libraries directly, so it works where CuPy does not."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import metadata

_RELEVANT_PACKAGES = re.compile(
    r"cupy(-cuda\w+)?|cuda-(bindings|pathfinder|toolkit)|nvmath-python|onnx-opt|onnxruntime(-gpu)?|torch"
    r"|nvidia-(cudnn|cublas|cuda-nvrtc|cuda-runtime)(-cu\d+|-frontend)?"
)
_CAPABILITY_MAJOR = 75  # CUdevice_attribute
_CAPABILITY_MINOR = 76
_TEXT_BYTES = 256


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    """90 for compute capability 9.0."""
    memory: int


@dataclass(frozen=True)
class Driver:
    version: str | None
    cuda: tuple[int, int]
    """The newest CUDA that it supports."""
    gpus: list[Gpu]
    error: str | None = None
    """Why it does not start."""


@dataclass(frozen=True)
class Library:
    name: str
    path: str | None = None
    version: tuple[int, ...] = ()
    cuda: int | None = None
    """The major version of CUDA that it was built for."""
    error: str | None = None
    """Why it does not load."""
    capabilities: list[int] = field(default_factory=list)
    """For NVRTC, those that it compiles for."""


@dataclass(frozen=True)
class Survey:
    driver: Driver | None
    packages: dict[str, str]
    """Versions by name."""
    libraries: list[Library]


def survey() -> Survey:
    readers = {"cudart": _cudart, "nvrtc": _nvrtc, "cublasLt": _cublas, "cudnn": _cudnn}
    return Survey(_driver(), _packages(), [_library(name, read) for name, read in readers.items()])


def _packages() -> dict[str, str]:
    found: dict[str, str] = {}
    for distribution in metadata.distributions():
        name = re.sub(r"[-_.]+", "-", distribution.name or "").lower()
        if _RELEVANT_PACKAGES.fullmatch(name):
            found.setdefault(name, distribution.version)
    return dict(sorted(found.items()))


def _driver() -> Driver | None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    newest = _cuda_version(_integer(cuda.cuDriverGetVersion))
    if status := cuda.cuInit(0):
        name = ctypes.c_char_p()
        cuda.cuGetErrorName(status, ctypes.byref(name))
        return Driver(_driver_version(), newest, [], name.value.decode() if name.value else f"error {status}")
    return Driver(_driver_version(), newest, [_gpu(cuda, index) for index in range(_integer(cuda.cuDeviceGetCount))])


def _driver_version() -> str | None:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    text = ctypes.create_string_buffer(_TEXT_BYTES)
    if nvml.nvmlInit_v2() or nvml.nvmlSystemGetDriverVersion(text, _TEXT_BYTES):
        return None
    return text.value.decode()


def _gpu(cuda: ctypes.CDLL, index: int) -> Gpu:
    device = _integer(cuda.cuDeviceGet, index)
    name = ctypes.create_string_buffer(_TEXT_BYTES)
    cuda.cuDeviceGetName(name, _TEXT_BYTES, device)
    memory = ctypes.c_size_t()
    cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    major = _integer(cuda.cuDeviceGetAttribute, _CAPABILITY_MAJOR, device)
    minor = _integer(cuda.cuDeviceGetAttribute, _CAPABILITY_MINOR, device)
    return Gpu(name.value.decode(), 10 * major + minor, memory.value)


def _library(name: str, read: Callable[[ctypes.CDLL, str], Library]) -> Library:
    """It is looked for as the GPU runtime does: in wheels, then in conda, the system's paths and a toolkit."""
    try:
        from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib
    except ImportError:
        return Library(name)
    try:
        path = str(load_nvidia_dynamic_lib(name).abs_path)
        return read(ctypes.CDLL(path), path)
    except DynamicLibNotFoundError:
        return Library(name)
    except (OSError, RuntimeError, AttributeError) as error:
        return Library(name, error=" ".join(str(error).split()))


def _cudart(library: ctypes.CDLL, path: str) -> Library:
    version = _cuda_version(_integer(library.cudaRuntimeGetVersion))
    # Without a driver that is new enough it answers 0, but its file's name still tells.
    named = re.search(r"\.so\.(\d+)", path)
    major = version[0] or (int(named[1]) if named else None)
    return Library("cudart", path, version if version[0] else (), major)


def _nvrtc(library: ctypes.CDLL, path: str) -> Library:
    major = ctypes.c_int()
    minor = ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    capabilities = (ctypes.c_int * _integer(library.nvrtcGetNumSupportedArchs))()
    library.nvrtcGetSupportedArchs(capabilities)
    return Library("nvrtc", path, (major.value, minor.value), major.value, capabilities=list(capabilities))


def _cublas(library: ctypes.CDLL, path: str) -> Library:
    number = _size(library, "cublasLtGetVersion")
    version = number // 10_000, number // 100 % 100, number % 100
    return Library("cublasLt", path, version, _size(library, "cublasLtGetCudartVersion") // 1000)


def _cudnn(library: ctypes.CDLL, path: str) -> Library:
    number = _size(library, "cudnnGetVersion")
    major, rest = divmod(number, 10_000 if number >= 90_000 else 1000)
    return Library("cudnn", path, (major, rest // 100, rest % 100), _size(library, "cudnnGetCudartVersion") // 1000)


def _integer(function: Callable[..., int], *arguments: int) -> int:
    """The result of a function that writes it through its first argument."""
    result = ctypes.c_int()
    function(ctypes.byref(result), *arguments)
    return result.value


def _size(library: ctypes.CDLL, name: str) -> int:
    function = getattr(library, name)
    function.restype = ctypes.c_size_t
    return int(function())


def _cuda_version(number: int) -> tuple[int, int]:
    return number // 1000, number % 1000 // 10
