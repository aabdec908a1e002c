"""The engine of `device="cuda"`."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from onnx_opt.rewriter import Graph, Tensor
from onnx_opt.rewriter.errors import InputError, OnnxOptError, UnsupportedError
from onnx_opt.rewriter.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda import eager
from onnx_opt.runtime.cuda.device import Device
from onnx_opt.runtime.cuda.plan import Plan
from onnx_opt.runtime.cuda.program import Program, Workshop
from onnx_opt.runtime.cuda.trace.builder import Context
from onnx_opt.runtime.cuda.trace.weights import Weights
from onnx_opt.runtime.cuda.tuning import Tuner
from onnx_opt.runtime.profile import KernelRecord

_NARROW_TYPES = {"fp16": FLOAT16, "bf16": BFLOAT16}
INSTALL = 'install the GPU libraries with `pip install ".[cuda13]"` (or cuda12) in a clone of onnx-opt'


def open_device(index: int) -> Device:
    try:
        from onnx_opt.runtime.cuda.gpu import Gpu

        return Gpu(index)
    except ImportError as error:
        raise UnsupportedError(f"device cuda needs {error.name or error}, which is missing; {INSTALL}") from error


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
            self._finish()
        return results

    def bind(self, inputs: Mapping[Tensor, Value]) -> _Binding:
        with self._turn():
            plan = self._program.fixed_plan(inputs)
            return _Binding(self, inputs, plan)

    def profile(self, inputs: Mapping[Tensor, Value]) -> list[KernelRecord]:
        records: list[KernelRecord] = []

        def observe(plan: Plan) -> None:
            records.extend(plan.profile(records[-1].start_us + records[-1].duration_us if records else 0))

        with self._turn():
            self._workshop.observe = observe
            try:
                if plan := self._program.fixed_plan(inputs):
                    _Binding(self, inputs, plan).run()
                    observe(plan)
                else:
                    self._program.run(inputs)
            finally:
                self._workshop.observe = None
                self.device.finish(check_indices=True)
        return records

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            try:
                with self.device.working():
                    yield
            except MemoryError as error:
                self._workshop.forget_plans()
                raise OnnxOptError(
                    f"the GPU is out of memory ({error}); use a smaller feed or precision fp16"
                ) from None

    def _finish(self) -> None:
        check, self._workshop.check_indices = self._workshop.check_indices, False
        require_valid_indices(self.device, check=check)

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


def require_valid_indices(device: Device, *, check: bool) -> None:
    if device.finish(check_indices=check):
        raise InputError("an index is out of range, such as a token id past the vocabulary; check the feed's values")


class _Binding:
    """One replayed CUDA graph. If sizes depend on data, each run is an ordinary one, whose results are copied in."""

    def __init__(self, engine: CudaEngine, inputs: Mapping[Tensor, Value], plan: Plan | None) -> None:
        self._engine, self._plan, device = engine, plan, engine.device
        self._values: dict[Tensor, Value] = {}
        for tensor, value in inputs.items():
            is_array = hasattr(value, "dtype") and value.dtype in eager.ARRAY_TYPES
            if is_array and not (plan and tensor not in plan.inputs and getattr(tensor, "default", None)):
                dtype = engine.io_dtype(tensor.dtype or value.dtype)
                array = plan.inputs[tensor] if plan and tensor in plan.inputs else device.xp.empty(value.shape, dtype)
                device.write(array, value if value.dtype == dtype else value.astype(dtype))
                self._values[tensor] = array
            elif not plan:
                self._values[tensor] = value
        self.inputs = {tensor.name: value for tensor, value in self._values.items()}
        self.outputs: dict[str, Value] = {}
        if plan:
            self.outputs = {tensor.name: plan.results[tensor] for tensor in engine.graph.outputs}
            self.run = plan.replay  # type: ignore[method-assign]
            device.finish(check_indices=False)
        else:
            self.run()

    def run(self) -> object:
        for tensor, value in zip(self._engine.graph.outputs, self._engine.run(self._values), strict=True):
            old = self.outputs.get(tensor.name)
            if self._engine.device.holds(old) and old.shape == value.shape:  # type: ignore[union-attr]
                self._engine.device.write(old, value)
            else:
                self.outputs[tensor.name] = value
        return None

    def synchronize(self) -> None:
        """Wait for the runs so far, and raise if one met an index out of range."""
        with self._engine.device.working():
            self._engine.device.synchronize()
            require_valid_indices(self._engine.device, check=bool(self._plan and self._plan.checks_indices))
