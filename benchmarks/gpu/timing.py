"""How a model is timed. CuPy is imported late, so that building needs none and PyTorch runs without it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.gpu.workloads import load_feed, relative_error
from onnx_opt import Session

_ROUNDS, _CALLS = 15, 20


@dataclass(frozen=True)
class Timing:
    ms: float
    error: float
    first_result_s: float
    gpu: str


def median_ms(call: Callable[[], object], synchronize: Callable[[], object]) -> float:
    """The median over rounds of the mean of back-to-back calls, after one round to warm up."""
    samples = []
    for _ in range(_ROUNDS + 1):
        synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        synchronize()
        samples.append((time.perf_counter() - start) * 1e3 / _CALLS)
    return statistics.median(samples[1:])


def time_bound(model: Path) -> Timing:
    """In fp16, with inputs and outputs on the GPU. The first result counts from opening the file."""
    import cupy

    synchronize = cupy.cuda.Device().synchronize
    feed = load_feed(model.parent, np.float16)
    zeros = {name: cupy.asarray(np.zeros_like(array)) for name, array in feed.items()}
    start = time.perf_counter()
    session = Session(model, device="cuda", precision="fp16", keep_io_types=False)
    bound = session.bind(zeros)
    bound.run()
    synchronize()
    first_result_s = time.perf_counter() - start
    for name, array in feed.items():  # the real inputs arrive after planning, so that no plan can depend on them
        bound.inputs[name][...] = cupy.asarray(array)
    ms = median_ms(bound.run, synchronize)
    bound.synchronize()
    error = relative_error(model.parent, cupy.asnumpy(next(iter(bound.outputs.values()))))
    return Timing(ms, error, first_result_s, cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
