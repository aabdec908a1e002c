"""Fixed buffers on the device for one feed's shapes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from onnx_opt.rewriter import Graph, Tensor
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.arena import aligned
from onnx_opt.runtime.cuda.driver.device import Device
from onnx_opt.runtime.cuda.execution import eager
from onnx_opt.runtime.cuda.execution.executable import Executable, Invocation
from onnx_opt.runtime.cuda.execution.runner import Runner
from onnx_opt.runtime.cuda.ir.sizes import dense_strides, fixed
from onnx_opt.runtime.cuda.lowering.state import State


class Owner(Protocol):
    """What a binding needs of its engine."""

    device: Device
    graph: Graph

    def io_dtype(self, dtype: DType) -> DType: ...

    def run(self, inputs: Mapping[Tensor, Value]) -> list[Value]: ...

    def synchronize(self, *, check_indices: bool) -> None: ...

    def turn(self) -> AbstractContextManager[None]: ...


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


class Stateful:
    """Arrays like all inputs, at first of zeros. Each run writes every output to the input that `updates` names.

    Where the graph is one program, that happens in place, and `run` is one CUDA graph that never waits for the host.
    """

    def __init__(
        self, engine: Owner, runner: Runner, inputs: Mapping[Tensor, Value], updates: Mapping[Tensor, Tensor]
    ) -> None:
        self._engine = engine
        self._runner = runner
        self._updates = updates
        types = [engine.io_dtype(value.dtype) for value in inputs.values()]
        sizes = (aligned(value.size * dtype.itemsize) for value, dtype in zip(inputs.values(), types, strict=True))
        *offsets, self._size = itertools.accumulate(sizes, initial=0)
        self._memory = engine.device.allocate(self._size)
        self._arrays = {
            tensor: engine.device.view(self._memory, offset, dtype, value.shape, _dense(value.shape))
            for (tensor, value), dtype, offset in zip(inputs.items(), types, offsets, strict=True)
        }
        self.clear()
        self._targets = {output: self._arrays[source] for output, source in updates.items()}
        self._executables: dict[frozenset[Tensor], list[Executable]] = {}
        self._invocation = runner.bound(self._arrays | self._targets, State(frozenset(inputs), updates))
        self.inputs = {tensor.name: array for tensor, array in self._arrays.items()}
        engine.device.synchronize()
        engine.device.finish(check_indices=False)

    def clear(self) -> None:
        with self._engine.turn():
            self._engine.device.clear(self._memory, self._size)

    def run(self) -> None:
        if self._invocation:
            self._invocation.replay()
        else:
            self.run_on({})

    def run_on(self, others: Mapping[Tensor, Value]) -> None:
        """One run in which these values, of any sizes, stand in for their inputs."""
        values = {**self._arrays, **others}
        state = State(frozenset(self._arrays.keys() - others.keys()), self._updates)
        executables = self._executables.setdefault(state.resident, [])
        with self._engine.turn():
            if not self._invocation or not self._runner.run_on_state(values | self._targets, state, executables):
                results = dict(zip(self._engine.graph.outputs, self._engine.run(values), strict=True))
                for output, array in self._targets.items():
                    _copy_in(self._engine, results[output], array)
            self._engine.device.finish(check_indices=False)

    def synchronize(self) -> None:
        """Wait for the runs so far, and raise if one met an index out of range."""
        self._engine.synchronize(check_indices=True)


def _dense(shape: tuple[int, ...]) -> list[int]:
    return [*map(fixed, dense_strides(shape))]


def _copy_in(engine: Owner, value: Value, array: Value = None) -> Value:
    if array is None:
        array = engine.device.xp.empty(value.shape, engine.io_dtype(value.dtype))
    engine.device.write(array, value if value.dtype == array.dtype else value.astype(array.dtype))
    return array
