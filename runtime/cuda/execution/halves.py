"""Runs a large batch from the host in two halves, so that the first is computed while the second is copied."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress

import numpy as np

from onnx_opt.rewriter import Tensor
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ops.registry import Value
from onnx_opt.runtime.cuda.driver.device import ARRAY_TYPES, Device
from onnx_opt.runtime.cuda.execution import eager
from onnx_opt.runtime.cuda.execution.runner import Runner
from onnx_opt.runtime.engine import Halve

_LEAST_BYTES = 16 << 20
_LEAST_COPYING = 0.25
"""The share of a run that must go into the copy, to repay the seconds that a second program takes to compile."""
_WORTH_HALVING = 0.95
_ROUGH_ROUNDS = 3
_ROUNDS = 15


class Halves:
    """For requests of the types and shapes of `inputs`. `twins` gives the runner's tensor for each."""

    def __init__(
        self, device: Device, runner: Runner, twins: Mapping[Tensor, Tensor], inputs: Mapping[Tensor, Array]
    ) -> None:
        self._device = device
        self._runner = runner
        self._twins = {tensor: twins[tensor] for tensor in inputs}
        self._forms = _forms(inputs)

    def takes(self, inputs: Mapping[Tensor, Value]) -> bool:
        return _forms(inputs) == self._forms

    def run(self, inputs: Mapping[Tensor, Array]) -> list[Value]:
        device = self._device
        outputs: list[Value] = []
        with ExitStack() as first, ExitStack() as second:
            feeds = [self._sent(inputs, half, copies) for half, copies in enumerate((first, second))]
            for half, copies in enumerate((first, second)):
                copies.close()
                results = self._runner.run(feeds[half], borrow=True)
                outputs = outputs or [device.xp.empty((2 * y.shape[0], *y.shape[1:]), y.dtype) for y in results]
                for output, result in zip(outputs, results, strict=True):
                    device.write(_half(output, half), result)
        return outputs

    def _sent(self, inputs: Mapping[Tensor, Array], half: int, copies: ExitStack) -> dict[Tensor, Value]:
        """Arrays on the device, which hold this half once `copies` is closed."""
        feed = {}
        for tensor, twin in self._twins.items():
            value = inputs[tensor] if inputs[tensor].shape == twin.shape else _half(inputs[tensor], half)
            feed[twin] = self._device.xp.empty(value.shape, value.dtype)
            copies.enter_context(self._device.writing(feed[twin], value))
        return feed


def is_large_batch(inputs: Mapping[Tensor, Value]) -> bool:
    are_on_host = all(isinstance(value, np.ndarray) and eager.fits_device(value) for value in inputs.values())
    return are_on_host and any(value.nbytes >= _LEAST_BYTES for value in inputs.values())


def faster_halves(device: Device, whole: Runner, halve: Halve, inputs: Mapping[Tensor, Array]) -> Halves | None:
    """None unless they are shown to give the results of the whole batch, and are measured to be faster."""
    largest = max(inputs.values(), key=lambda value: value.nbytes)
    half = halve({tensor: value.shape for tensor, value in inputs.items()}, len(largest))
    if half is None or any(tensor.dtype not in ARRAY_TYPES for tensor in half.graph.outputs):
        return None
    runner = whole.of_twins(half)
    halves = Halves(device, runner, half.twins, inputs)
    run_whole = functools.partial(whole.run, inputs, borrow=True)
    with suppress(MemoryError):  # the whole batch has fitted
        at_once, copying = _seconds(device, [run_whole, lambda: eager.to_device(device, largest)], _ROUGH_ROUNDS)
        if copying >= _LEAST_COPYING * at_once:
            at_once, in_halves = _seconds(device, [run_whole, lambda: halves.run(inputs)], _ROUNDS)
            if in_halves < _WORTH_HALVING * at_once:
                return halves
    runner.forget_programs()
    return None


def _seconds(device: Device, works: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The median of each. They take turns, since the host's speed drifts."""

    def timed(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        device.synchronize()
        return time.perf_counter() - start

    times = [[timed(work) for work in works] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def _forms(inputs: Mapping[Tensor, Value]) -> dict[Tensor, object]:
    return {tensor: isinstance(value, np.ndarray) and (value.dtype, value.shape) for tensor, value in inputs.items()}


def _half(array: Value, half: int) -> Value:
    rows = array.shape[0] // 2
    return array[half * rows : (half + 1) * rows]
