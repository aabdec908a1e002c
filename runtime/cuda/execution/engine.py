"""The engine of `device="cuda"`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from onnx_opt.rewriter import Constant, Graph, Tensor
from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.driver.device import ARRAY_TYPES, Device, missing_library
from onnx_opt.runtime.cuda.execution import eager, profiling
from onnx_opt.runtime.cuda.execution.bindings import Replayed, Staged, Stateful
from onnx_opt.runtime.cuda.execution.executable import Invocation
from onnx_opt.runtime.cuda.execution.halves import Halves, faster_halves, is_large_batch
from onnx_opt.runtime.cuda.execution.plans import PlanCache
from onnx_opt.runtime.cuda.execution.runner import Runner
from onnx_opt.runtime.cuda.ir.printing import printed
from onnx_opt.runtime.cuda.ir.weights import Weights
from onnx_opt.runtime.cuda.lowering.builder import Context
from onnx_opt.runtime.engine import Binding, FiniteOutputs, Halve
from onnx_opt.runtime.profile import KernelRecord

_LEAST_SUMMED = 1 << 19
_NARROW_TYPES = {"fp16": FLOAT16, "bf16": BFLOAT16}


def open_device(index: int) -> Device:
    try:
        from onnx_opt.runtime.cuda.driver.gpu import Gpu

        return Gpu(index)
    except ImportError as error:
        raise missing_library(str(error.name or error)) from error


class CudaEngine:
    """Runs take turns, because their programs share one arena. Each binding has memory of its own."""

    def __init__(
        self,
        graph: Graph,
        *,
        device_index: int,
        precision: str | None,
        keep_io_types: bool,
        float32_tensors: frozenset[Tensor],
        halve: Halve,
    ) -> None:
        self.device = open_device(device_index)
        self.graph = graph
        narrow = _NARROW_TYPES.get(precision or "")
        self._exchanged = FLOAT32 if keep_io_types or narrow is None else narrow
        self._may_overflow = precision == "fp16"
        precise = [tensor.values for tensor in float32_tensors if isinstance(tensor, Constant)]
        context = Context(self.device.target, Weights(narrow, precise), narrow, precision == "tf32", float32_tensors)
        self._plans = PlanCache(self.device)
        self._runner = Runner(graph, self._plans, context, self.io_dtype)
        self._lock = threading.RLock()
        self._awaits_first_request = True
        self._halve: Halve | None = halve
        """Only the first request is tried in halves."""
        self._halves: Halves | None = None

    def accept(self, value: Any) -> Any:
        return self.device.accept(value)

    def io_dtype(self, dtype: DType) -> DType:
        return self._exchanged if dtype == FLOAT32 else dtype

    def run(self, inputs: Mapping[Tensor, Value]) -> list[Value]:
        """Outputs are on the device if any input is, and else on the host."""
        stay = any(map(self._is_on_device, inputs.values()))
        with self.turn():
            results = self._compute(inputs, for_host=not stay)
            if self._adapt_to(inputs):
                results = self._compute(inputs, for_host=not stay)
            results = [self._exchangeable(value) for value in results]
            results = [self._owned(value, stay) for value in results] if stay else self._on_host(results)
            self._plans.settle()
            self._plans.finish()
        return results

    def _compute(self, inputs: Mapping[Tensor, Value], *, for_host: bool) -> list[Value]:
        if self._halves and self._halves.takes(inputs):
            return self._halves.run(inputs)
        return self._runner.run(inputs, borrow=True, for_host=for_host)

    def _adapt_to(self, inputs: Mapping[Tensor, Value]) -> bool:
        """Many callers never send another shape than the first. Returns whether the request must run again."""
        is_first = self._awaits_first_request
        self._awaits_first_request = False
        is_specialized = is_first and self._runner.specialize(inputs)  # libraries are at their best for known sizes
        halve, self._halve = self._halve, None
        if halve and is_large_batch(inputs):
            self._halves = faster_halves(self.device, self._runner, halve, inputs)
            return True
        return is_specialized

    def warm_up(self, ranges: Mapping[str, tuple[int, int]], run_samples: Callable[[], None]) -> None:
        with self._lock:
            self._awaits_first_request = False
            self._plans.ranges = {**self._plans.ranges, **ranges}
            run_samples()
            with self.turn():
                self._plans.capture_likely_graphs()
                self._plans.finish()

    def listing(self) -> str:
        with self._lock:
            programs = [executable.program for executable in self._plans.executables]
        # A program for the first request's very sizes says less than the one for all sizes.
        general = {program.start for program in programs if program.signature.variables}
        return "\n\n".join(printed(each) for each in programs if each.signature.variables or each.start not in general)

    def bind(self, inputs: Mapping[Tensor, Value]) -> Binding:
        with self.turn():
            invocation = self._runner.bound(inputs)
            return Replayed(self, inputs, invocation) if invocation else Staged(self, inputs)

    def bind_state(self, inputs: Mapping[Tensor, Value], updates: Mapping[Tensor, Tensor]) -> Stateful:
        with self.turn():
            return Stateful(self, self._runner, inputs, updates)

    def profile(self, inputs: Mapping[Tensor, Value]) -> list[KernelRecord]:
        records: list[KernelRecord] = []

        def observe(invocation: Invocation) -> None:
            start = records[-1].start_us + records[-1].duration_us if records else 0
            records.extend(profiling.profile(self.device, invocation, start))

        with self.turn():
            if invocation := self._runner.bound(inputs):
                Replayed(self, inputs, invocation).run()
                observe(invocation)
            else:
                self._plans.observe = observe
                try:
                    self._runner.run(inputs)
                finally:
                    self._plans.observe = None
            self._plans.check_indices = True
            self._plans.finish()
        return records

    def synchronize(self, *, check_indices: bool) -> None:
        with self.turn():
            self.device.synchronize()
            self._plans.check_indices |= check_indices
            self._plans.finish()

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._lock:
            try:
                with self.device.working():
                    try:
                        yield
                    except Exception:
                        self._plans.finish()  # a bad index is the likelier cause, and must not fail the next run
                        raise
            except MemoryError as error:
                self._plans.forget_memory()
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
        return eager.to_device(self.device, value) if on_device and value.dtype in ARRAY_TYPES else value.copy()

    def _on_host(self, results: list[Value]) -> list[Value]:
        held = [value for value in results if self.device.holds(value)]
        sums = self._sums(held) if len(held) == len(results) else []
        copies = iter(self.device.read([*held, *sums]) if held else ())
        outputs = [next(copies) if self.device.holds(value) else self._owned(value, False) for value in results]
        return FiniteOutputs(outputs) if sums and all(map(np.isfinite, copies)) else outputs

    def _sums(self, results: list[Value]) -> list[Value]:
        """Only finite numbers have a finite sum. For large results, the host takes longer to look than the run took."""
        floats = [value for value in results if dtypes.is_float(value.dtype)]
        if not self._may_overflow or any(value.dtype != FLOAT32 for value in floats):
            return []
        return [value.sum() for value in floats] if sum(value.size for value in floats) >= _LEAST_SUMMED else []
