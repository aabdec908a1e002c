"""Tells the user which tensor passed float16's range, when a 16-bit run gives NaN or infinity."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from onnx_opt.rewriter import Constant, Graph, Tensor
from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.runtime.cpu.buffers import read_only
from onnx_opt.runtime.cpu.interpreter import Interpreter
from onnx_opt.runtime.engine import FiniteOutputs

_LARGEST = float(np.finfo(np.float16).max)
# A model may return infinities by design, and must not pay for a search on every run.
_MOST_SEARCHES = 3
_EXPONENT_BITS = 0x7C00


class OverflowWatch:
    """Checks the host outputs of a prepared graph. Only a run that is not finite is repeated, on the CPU.

    float32_tensors: given for an engine that stores every other float32 tensor in float16.
    """

    def __init__(self, graph: Graph, float32_tensors: Collection[Tensor] | None = None) -> None:
        self._graph = graph
        self._wide = float32_tensors
        has_halves = any(tensor.dtype == dtypes.FLOAT16 for node in graph.walk() for tensor in node.outputs)
        self._searches_left = _MOST_SEARCHES if has_halves or float32_tensors is not None else 0

    def check(self, inputs: Mapping[Tensor, Any], results: Sequence[Any]) -> None:
        """Warns once. Values on the GPU are not looked at, since that would make the caller wait for them."""
        if self._searches_left <= 0 or isinstance(results, FiniteOutputs) or all(map(_is_finite, results)):
            return
        self._searches_left -= 1
        if culprit := self._first_overflow(inputs):
            self._searches_left = 0
            warnings.warn(
                f"the outputs hold NaN or infinity, because {culprit} passed float16's range; use precision='bf16', or "
                "save this feed and run the result of `onnx-opt optimize --precision fp16 --inputs FEED` on the "
                "float32 model, which keeps that tensor in float32",
                RuntimeWarning,
                stacklevel=3,
            )

    def _first_overflow(self, inputs: Mapping[Tensor, Any]) -> str | None:
        with np.errstate(over="ignore"):
            values = {tensor: _on_host(tensor, value) for tensor, value in inputs.items()}
        for tensor, value in inputs.items():
            if isinstance(value, np.ndarray) and _is_finite(value) and not _is_finite(values[tensor]):
                return f"the input {tensor.name!r}"
        spoiled = {tensor for tensor, value in values.items() if not _is_finite(value)}
        found: list[Tensor] = []

        def observe(tensor: Tensor, value: Any) -> None:
            if not found and self._overflows(tensor, value, spoiled):
                found.append(tensor)
            if not _is_finite(value):
                spoiled.add(tensor)

        with suppress(OnnxOptError, MemoryError):
            Interpreter(self._graph).run(values, observe)
        return _describe(found[0]) if found else None

    def _overflows(self, tensor: Tensor, value: Any, spoiled: set[Tensor]) -> bool:
        if not isinstance(value, np.ndarray):
            return False
        if value.dtype == dtypes.FLOAT32 and self._wide is not None and tensor not in self._wide:
            return bool((np.abs(value[np.isfinite(value)]) > _LARGEST).any())
        node = tensor.inputs[0]
        if value.dtype != dtypes.FLOAT16 or node.is_op("Log", "ConstantOfShape") or not np.isinf(value).any():
            return False
        # A mask of infinities, or an input that holds one, is no overflow.
        return not any(x in spoiled or (isinstance(x, Constant) and not _is_finite(x.values)) for x in node.reads())


def _describe(tensor: Tensor) -> str:
    """A cast that the conversion added has no name that the user knows, but what it reads has."""
    node = tensor.inputs[0]
    if node.is_op("Cast") and not node.name:
        tensor = node.inputs[0]
    return (
        f"the tensor {tensor.name!r}, written by {tensor.producer.op},"
        if tensor.producer
        else f"the input {tensor.name!r}"
    )


def _on_host(tensor: Tensor, value: Any) -> Any:
    value = value.get() if hasattr(value, "__cuda_array_interface__") else value
    if isinstance(value, np.ndarray) and tensor.dtype is not None:
        value = value.astype(tensor.dtype, copy=False)
    return read_only(value)


def _is_finite(value: Any) -> bool:
    if not isinstance(value, np.ndarray) or not dtypes.is_float(value.dtype):
        return True
    if value.dtype == dtypes.FLOAT16:  # NumPy's own test is several times slower for this type
        return int((value.view(np.uint16) & 0x7FFF).max(initial=0)) < _EXPONENT_BITS
    return bool(np.isfinite(value).all())
