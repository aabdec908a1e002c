"""Errors that both an `except` clause written for ONNX Runtime and one written for onnx-opt will catch."""

from __future__ import annotations

import functools
import sys
from typing import Any

from onnx_opt.rewriter.errors import OnnxOptError

_NATIVE_MODULE = "onnxruntime.capi.onnxruntime_pybind11_state"
_BUILT_IN = {"RuntimeError": RuntimeError, "TypeError": TypeError, "ValueError": ValueError}


def also(name: str, error: OnnxOptError) -> OnnxOptError:
    """`error`, as an instance of the class that ONNX Runtime raises in its place, such as "InvalidArgument"."""
    other = _BUILT_IN.get(name) or getattr(sys.modules.get(_NATIVE_MODULE), name, None)
    if other is None or isinstance(error, other):
        return error
    own: Any = type(error)
    return _joined(own, other)(*error.args)


@functools.cache
def _joined(own: type[OnnxOptError], other: type[Exception]) -> type[OnnxOptError]:
    def reduce(error: OnnxOptError) -> tuple[object, ...]:
        return also, (other.__name__, own(*error.args))  # a pool of processes pickles its workers' errors

    return type(own.__name__, (own, other), {"__module__": own.__module__, "__reduce__": reduce})
