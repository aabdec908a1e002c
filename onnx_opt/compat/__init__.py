"""ONNX Runtime's Python interface on onnx-opt: `install` it under other libraries, or import its classes."""

from onnx_opt.compat.binding import IOBinding
from onnx_opt.compat.options import ExecutionMode, GraphOptimizationLevel, RunOptions, SessionOptions
from onnx_opt.compat.patching import install, uninstall
from onnx_opt.compat.providers import get_available_providers
from onnx_opt.compat.recording import record_native_options as _record_native_options
from onnx_opt.compat.session import InferenceSession
from onnx_opt.compat.values import OrtValue

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "install",
    "uninstall",
]

_record_native_options()
