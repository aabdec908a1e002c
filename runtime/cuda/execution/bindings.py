"""Fixed buffers on the device for one feed's shapes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from onnx_opt.rewriter import Graph, Tensor
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.driver.device import Device
from onnx_opt.runtime.cuda.execution import eager
from onnx_opt.runtime.cuda.execution.executable import Invocation


class Owner(Protocol):
    """What a binding needs of its engine."""

    device: Device
    graph: Graph

    def io_dtype(self, dtype: DType) -> DType: ...

    def run(self, inputs: Mapping[Tensor, Value]) -> list[Value]: ...

    def synchronize(self, *, check_indices: bool) -> None: ...


class Replayed:
    """A binding that is one CUDA graph."""

    def __init__(self, engine: Owner, inputs: Mapping[Tensor, Value], invocation: Invocation) -> None:
        self._engine = engine
        self._invocation = invocation
        self.inputs = {
            tensor.name: _copy_in(engine, value, invocation.inputs.get(tensor))
            for tensor, value in inputs.items()
            if tensor in invocation.inputs or not getattr(tensor, "default", None)
        }
        self.outputs = {tensor.name: invocation.results[tensor] for tensor in engine.graph.outputs}
        engine.device.synchronize()  # it may run on any stream
        engine.device.finish(check_indices=False)

    def run(self) -> None:
        self._invocation.replay()

    def synchronize(self) -> None:
        """Wait for the runs so far, and raise if one met an index out of range."""
        self._engine.synchronize(check_indices=self._invocation.executable.checks_indices)


class Staged:
    """A binding whose sizes depend on data. Each run is an ordinary one, whose results are copied in."""

    def __init__(self, engine: Owner, inputs: Mapping[Tensor, Value]) -> None:
        self._engine = engine
        self._values = {
            t: _copy_in(engine, value) if eager.fits_device(value) else value for t, value in inputs.items()
        }
        self.inputs = {tensor.name: value for tensor, value in self._values.items()}
        self.outputs: dict[str, Value] = {}
        self.run()

    def run(self) -> None:
        device = self._engine.device
        results = self._engine.run(self._values)
        with device.working():
            for tensor, value in zip(self._engine.graph.outputs, results, strict=True):
                old: Value = self.outputs.get(tensor.name)
                if device.holds(old) and old.shape == value.shape:
                    device.write(old, value)
                else:
                    self.outputs[tensor.name] = eager.to_device(device, value)

    def synchronize(self) -> None:
        self._engine.synchronize(check_indices=False)


def _copy_in(engine: Owner, value: Value, array: Value = None) -> Value:
    if array is None:
        array = engine.device.xp.empty(value.shape, engine.io_dtype(value.dtype))
    engine.device.write(array, value if value.dtype == array.dtype else value.astype(array.dtype))
    return array
