"""Times a quantized model beside the float one, in the runtime that it was laid out for."""

from __future__ import annotations

import importlib.util
import math
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx_opt.passes.quantize.layers import Kind, Layer
from onnx_opt.passes.quantize.targets import CUDA, PORTABLE, Target
from onnx_opt.passes.surgery.interface import cut
from onnx_opt.quantization.results import SpeedReport
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import ModelError, OnnxOptError
from onnx_opt.rewriter.io.files import save
from onnx_opt.sessions.session import Session

# A runtime holds its own copy of the weights, so only the start of a large model is timed.
_TIMED_BYTES = 128 << 20
_MOST_UNCUT_BYTES = 512 << 20
_MOST_ROUNDS = 10
_RUNS_IN_A_ROUND = 2
_ENOUGH_SECONDS = 1.5
_LONGEST_MESSAGE = 200
# Other programs do not disturb a thread's own time, but Windows counts it only in steps of 16 ms.
_CPU_CLOCK = time.perf_counter if sys.platform == "win32" else time.thread_time

Run = Callable[[], object]


def measure_speed(
    original: Model, quantized: Model, layers: Sequence[Layer], feed: Mapping[str, Any], target: Target, device: str
) -> SpeedReport | None:
    """None if the runtime is not at hand or cannot run the float model. An OnnxOptError if it fails on the other."""
    opener: Callable[[Model, Mapping[str, Any]], Run]
    if target is PORTABLE and importlib.util.find_spec("onnxruntime"):
        runtime, opener, clock = "ONNX Runtime on one thread", _in_onnxruntime, _CPU_CLOCK
    elif target is CUDA and (device != "cpu" or importlib.util.find_spec("cupy")):
        runtime, opener, clock = "a Session on the GPU in fp16", _on_gpu(device), time.perf_counter
    else:
        return None
    shortened = _shortened(original, quantized, layers)
    if shortened is None:
        return None
    original, quantized, share = shortened
    feed = {tensor.name: feed[tensor.name] for tensor in original.graph.inputs if tensor.name in feed}
    try:
        float_run = opener(original, feed)
    except OnnxOptError:
        return None
    float_ms, quantized_ms = _least_times([float_run, opener(quantized, feed)], clock)
    return SpeedReport(runtime=runtime, float_ms=float_ms, quantized_ms=quantized_ms, timed_share=share)


def _shortened(original: Model, quantized: Model, layers: Sequence[Layer]) -> tuple[Model, Model, float] | None:
    """Both models up to one tensor, and the share of the multiplied weights that lie before it."""
    sizes = {each.last: each.weight.size * each.weight.dtype.itemsize for each in layers if each.kind is not Kind.TABLE}
    total = sum(sizes.values())
    if total <= _TIMED_BYTES:
        return original, quantized, 1.0
    names = {tensor.name for node in quantized.graph.nodes for tensor in node.outputs if tensor.dtype is not None}
    end, before, passed = None, 0, 0
    for node in original.graph.nodes:
        passed += sizes.get(node, 0)
        if passed > _TIMED_BYTES and end:
            break
        if node in sizes and node.outputs[0].name in names and node.outputs[0].dtype is not None:
            end, before = node.outputs[0].name, passed
    if end is None:
        return (original, quantized, 1.0) if total <= _MOST_UNCUT_BYTES else None
    original, quantized = original.copy(), quantized.copy()
    for model in (original, quantized):
        cut(model, (), [end])
    return original, quantized, before / total


def _in_onnxruntime(model: Model, feed: Mapping[str, Any]) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        save(model, path)
        try:
            session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"], enable_fallback=0)
            session.run(None, dict(feed))
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            message = " ".join(str(error).replace(str(path), "the model").split())
            raise ModelError(f"ONNX Runtime {onnxruntime.__version__}: {message[-_LONGEST_MESSAGE:]}") from error
    return lambda: session.run(None, dict(feed))


def _on_gpu(device: str) -> Callable[[Model, Mapping[str, Any]], Run]:
    def opener(model: Model, feed: Mapping[str, Any]) -> Run:
        binding = Session(model, device="cuda" if device == "cpu" else device, precision="fp16").bind(feed)

        def run() -> None:
            binding.run()
            binding.synchronize()

        run()
        return run

    return opener


def _least_times(runs: Sequence[Run], clock: Callable[[], float]) -> list[float]:
    """In milliseconds. The models take turns, so that a busy moment hits both."""
    least, spent = [math.inf] * len(runs), 0.0
    for _ in range(_MOST_ROUNDS):
        for index, run in enumerate(runs):
            for _ in range(_RUNS_IN_A_ROUND):
                start = clock()
                run()
                seconds = clock() - start
                least[index] = min(least[index], 1000 * seconds)
                spent += seconds
        if spent > _ENOUGH_SECONDS:
            break
    return least
