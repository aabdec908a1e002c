"""The engine of `device="cuda"`."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from onnx_opt.rewriter import Graph, Tensor
from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.rewriter.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda import eager
from onnx_opt.runtime.cuda.device import Device, missing_library
from onnx_opt.runtime.cuda.plan import Plan
from onnx_opt.runtime.cuda.program import Program, Workshop
from onnx_opt.runtime.cuda.trace.builder import Context
from onnx_opt.runtime.cuda.trace.weights import Weights
from onnx_opt.runtime.cuda.tuning import Tuner
from onnx_opt.runtime.engine import Binding
from onnx_opt.runtime.profile import KernelRecord

_NARROW_TYPES = {"fp16": FLOAT16, "bf16": BFLOAT16}


def open_device(index: int) -> Device:
    try:
        from onnx_opt.runtime.cuda.gpu import Gpu

        return Gpu(index)
    except ImportError as error:
        raise missing_library(str(error.name or error)) from error


class CudaEngine:
    """Runs take turns, because their plans share one arena. Each binding has memory of its own."""

    def __init__(self, graph: Graph, *, device_index: int, precision: str | None, keep_io_types: bool) -> None:
        self.device, self.graph = open_device(device_index), graph
        narrow = _NARROW_TYPES.get(precision or "")
        self._exchanged = FLOAT32 if keep_io_types or narrow is None else narrow
        context = Context(self.device.target, Tuner(self.device), Weights(narrow), narrow, tf32=precision == "tf32")
        self._workshop = Workshop(self.device, context)
        self._program = Program(graph, self._workshop, self.io_dtype)
        self._lock = threading.RLock()

    def accept(self, value: Any) -> Any:
        return self.device.accept(value)

    def io_dtype(self, dtype: DType) -> DType:
        return self._exchanged if dtype == FLOAT32 else dtype

    def run(self, inputs: Mapping[Tensor, Value]) -> list[Value]:
        """Outputs are on the device if any input is, and else on the host."""
        stay = any(map(self._is_on_device, inputs.values()))
        with self._turn():
            results = [self._exchangeable(value) for value in self._program.run(inputs, borrow=True)]
            results = [self._owned(value, stay) for value in results] if stay else self._on_host(results)
            self._workshop.finish()
        return results

    def bind(self, inputs: Mapping[Tensor, Value]) -> Binding:
        with self._turn():
            plan = self._program.fixed_plan(inputs)
            return _Replayed(self, inputs, plan) if plan else _Staged(self, inputs)

    def profile(self, inputs: Mapping[Tensor, Value]) -> list[KernelRecord]:
        records: list[KernelRecord] = []

        def observe(plan: Plan) -> None:
            with self.device.ignoring_faults():  # the arena no longer holds the inputs
                records.extend(plan.profile(records[-1].start_us + records[-1].duration_us if records else 0))

        with self._turn():
            self._workshop.observe = observe
            try:
                if plan := self._program.fixed_plan(inputs):
                    _Replayed(self, inputs, plan).run()
                    observe(plan)
                else:
                    self._program.run(inputs)
            finally:
                self._workshop.observe = None
            self._workshop.check_indices = True
            self._workshop.finish()
        return records

    def synchronize(self, *, check_indices: bool) -> None:
        with self._turn():
            self.device.synchronize()
            self._workshop.check_indices |= check_indices
            self._workshop.finish()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            try:
                with self.device.working():
                    try:
                        yield
                    except Exception:
                        self._workshop.finish()  # a bad index is the likelier cause, and must not fail the next run
                        raise
            except MemoryError as error:
                self._workshop.forget_plans()
                raise OnnxOptError(
                    f"the GPU is out of memory ({error}); use a smaller feed or precision fp16"
                ) from None

    def _is_on_device(self, value: Value) -> bool:
        return any(map(self._is_on_device, value)) if isinstance(value, list) else self.device.holds(value)

    def _exchangeable(self, value: Value) -> Value:
        wanted = self.io_dtype(value.dtype) if hasattr(value, "dtype") else None
        return value if wanted is None or value.dtype == wanted else value.astype(wanted)

    def _owned(self, value: Value, on_device: bool) -> Value:
        if isinstance(value, list):
            return [self._owned(item, on_device) for item in value]
        if self.device.holds(value):
            return value.copy() if on_device else eager.to_host(self.device, value)
        if not isinstance(value, np.ndarray):
            return value
        return eager.to_device(self.device, value) if on_device and value.dtype in eager.ARRAY_TYPES else value.copy()

    def _on_host(self, results: list[Value]) -> list[Value]:
        copies = iter(self.device.read([value for value in results if self.device.holds(value)]))
        return [next(copies) if self.device.holds(value) else self._owned(value, False) for value in results]


class _Replayed:
    """A binding that is one CUDA graph."""

    def __init__(self, engine: CudaEngine, inputs: Mapping[Tensor, Value], plan: Plan) -> None:
        self._engine, self._plan = engine, plan
        self.inputs = {
            tensor.name: _copy_in(engine, value, plan.inputs.get(tensor))
            for tensor, value in inputs.items()
            if tensor in plan.inputs or not getattr(tensor, "default", None)
        }
        self.outputs = {tensor.name: plan.results[tensor] for tensor in engine.graph.outputs}
        engine.device.finish(check_indices=False)

    def run(self) -> None:
        self._plan.replay()

    def synchronize(self) -> None:
        """Wait for the runs so far, and raise if one met an index out of range."""
        self._engine.synchronize(check_indices=self._plan.checks_indices)


class _Staged:
    """A binding whose sizes depend on data. Each run is an ordinary one, whose results are copied in."""

    def __init__(self, engine: CudaEngine, inputs: Mapping[Tensor, Value]) -> None:
        self._engine = engine
        self._values = {
            t: _copy_in(engine, value) if eager.fits_device(value) else value for t, value in inputs.items()
        }
        self.inputs = {tensor.name: value for tensor, value in self._values.items()}
        self.outputs: dict[str, Value] = {}
        self.run()

    def run(self) -> None:
        device, results = self._engine.device, self._engine.run(self._values)
        with device.working():
            for tensor, value in zip(self._engine.graph.outputs, results, strict=True):
                old: Value = self.outputs.get(tensor.name)
                if device.holds(old) and old.shape == value.shape:
                    device.write(old, value)
                else:
                    self.outputs[tensor.name] = eager.to_device(device, value)

    def synchronize(self) -> None:
        self._engine.synchronize(check_indices=False)


def _copy_in(engine: CudaEngine, value: Value, array: Value = None) -> Value:
    if array is None:
        array = engine.device.xp.empty(value.shape, engine.io_dtype(value.dtype))
    engine.device.write(array, value if value.dtype == array.dtype else value.astype(array.dtype))
    return array
