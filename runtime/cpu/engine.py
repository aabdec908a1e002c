"""The engine of `device="cpu"`."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnx_opt.rewriter import Constant, Graph, Node, Tensor
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.runtime.cpu.buffers import owned, read_only
from onnx_opt.runtime.cpu.interpreter import Interpreter
from onnx_opt.runtime.profile import KernelRecord


class CpuEngine:
    """The interpreter behind the `Engine` interface."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._interpreter = Interpreter(graph)

    def accept(self, value: Any) -> Any:
        return value

    def io_dtype(self, dtype: DType) -> DType:
        return dtype  # passes have already given the graph its precision

    def run(self, inputs: Mapping[Tensor, Any]) -> list[Any]:
        results = self._interpreter.run({tensor: self._entering(tensor, value) for tensor, value in inputs.items()})
        taken: set[int] = set()
        return [owned(result, taken) for result in results]

    def bind(self, inputs: Mapping[Tensor, Any]) -> CpuBinding:
        return CpuBinding(self, {tensor: owned(self._entering(tensor, x), set()) for tensor, x in inputs.items()})

    def profile(self, inputs: Mapping[Tensor, Any]) -> list[KernelRecord]:
        """One record for each node of the main graph; a node's time includes its subgraphs."""
        values = {tensor: self._entering(tensor, value) for tensor, value in inputs.items()}
        sizes = {tensor: _size(value) for tensor, value in values.items()}
        ends: dict[Node | None, float] = {}

        def observe(tensor: Tensor, value: Any) -> None:
            ends[tensor.producer] = time.perf_counter()
            sizes[tensor] = _size(value)

        records = []
        start = 0.0
        origin = time.perf_counter()
        self._interpreter.run(values, observe)
        for node in self.graph.nodes:
            end = (ends[node] - origin) * 1e6
            moved = sum(
                tensor.size * tensor.dtype.itemsize if isinstance(tensor, Constant) else sizes.get(tensor, 0)
                for tensor in (*node.reads(), *node.outputs)
            )
            records.append(
                KernelRecord(node.op, (node.name or node.outputs[0].name,), start, end - start, moved, 0, None)
            )
            start = end
        return records

    @staticmethod
    def _entering(tensor: Tensor, value: Any) -> Any:
        if tensor.dtype is not None and isinstance(value, np.ndarray) and value.dtype != tensor.dtype:
            value = value.astype(tensor.dtype)
        return read_only(value)


class CpuBinding:
    """Fixed NumPy buffers. An output whose shape depends on the data gets a new one when that shape changes."""

    def __init__(self, engine: CpuEngine, inputs: Mapping[Tensor, Any]) -> None:
        self._engine = engine
        self._values = inputs
        self.inputs = {tensor.name: value for tensor, value in inputs.items()}
        self.outputs: dict[str, Any] = {}
        self.run()

    def run(self) -> None:
        for tensor, result in zip(self._engine.graph.outputs, self._engine.run(self._values), strict=True):
            buffer = self.outputs.get(tensor.name)
            if isinstance(buffer, np.ndarray) and isinstance(result, np.ndarray) and buffer.shape == result.shape:
                buffer[...] = result
            else:
                self.outputs[tensor.name] = result

    def synchronize(self) -> None:
        """`run` has already finished."""


def _size(value: Any) -> int:
    return sum(map(_size, value)) if isinstance(value, list) else int(getattr(value, "nbytes", 0))
