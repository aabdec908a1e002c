"""Calls of the CUDA driver."""

from typing import Any

from onnx_opt.rewriter.errors import OnnxOptError

OUT_OF_MEMORY = 2
"""The status in the runtime and in the driver alike."""


def call(function: Any, *arguments: Any) -> Any:
    """The function's first result, if it has one."""
    status, *results = function(*arguments)
    if status == OUT_OF_MEMORY:
        raise MemoryError(function.__name__)
    if status:
        raise OnnxOptError(f"CUDA's {function.__name__} failed with {status.name}; check the driver and the GPU")
    return results[0] if results else None
