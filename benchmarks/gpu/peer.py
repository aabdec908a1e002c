"""Times PyTorch in fp16 and channels-last: eager, eager in a CUDA graph, and torch.compile in a CUDA graph."""

from __future__ import annotations

import fcntl
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import networks
from benchmarks.gpu.harness import attempt, environment, isolated, report
from benchmarks.gpu.timing import median_ms
from benchmarks.gpu.workloads import WORKLOADS

_MODE = "default"


def save_timings(names: Sequence[str], path: Path) -> None:
    """The workloads compile side by side, one process each, and are then timed one at a time."""
    with (
        environment(TORCHINDUCTOR_FREEZING="1", TORCHINDUCTOR_COMPILE_THREADS="4"),
        tempfile.TemporaryDirectory() as locks,
        ThreadPoolExecutor(len(names)) as pool,
    ):
        jobs = {name: pool.submit(isolated, name, partial(_measure, name, Path(locks))) for name in names}
        rows = {name: row for name, job in jobs.items() if (row := job.result())}
    setting = {"version": 1, "gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "mode": _MODE}
    path.write_text(json.dumps(setting | {"workloads": rows}, indent=1))


def _measure(name: str, locks: Path) -> dict[str, float]:
    torch.set_num_threads(2)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    with _locked(locks / "machine", fcntl.LOCK_SH):
        model, inputs = networks.build(WORKLOADS[name])
        with _locked(locks / "tuning", fcntl.LOCK_EX):  # cuDNN times its algorithms in the first run
            tensors = [tensor.cuda() for tensor in inputs.values()]
            expected = model.cuda()(*tensors)
            model = model.half().to(memory_format=torch.channels_last)
            tensors = [_to_half(tensor) for tensor in tensors]
            row = {"fp16_error": float((model(*tensors).float() - expected).norm() / expected.norm())}
        eager, compiled = partial(model, *tensors), partial(torch.compile(model, mode=_MODE), *tensors)
        start = time.perf_counter()
        compiled()
        row["compile_s"] = round(time.perf_counter() - start)
    with _locked(locks / "machine", fcntl.LOCK_EX):
        row["eager_ms"] = median_ms(eager, torch.cuda.synchronize)
        if ms := attempt(name, partial(replayed_ms, eager)):
            row["eager_graph_ms"] = ms
        row["compiled_graph_ms"] = replayed_ms(compiled)
    report(name, "PyTorch: " + ", ".join(f"{column} {value:.4g}" for column, value in row.items()))
    return row


def replayed_ms(call: Callable[[], object]) -> float:
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return median_ms(graph.replay, torch.cuda.synchronize)


def _to_half(tensor: Any) -> Any:
    if tensor.dim() == 4:
        tensor = tensor.contiguous(memory_format=torch.channels_last)
    return tensor.half() if tensor.is_floating_point() else tensor


@contextmanager
def _locked(path: Path, kind: int) -> Iterator[None]:
    """A file's lock, unlike a barrier, leaves nobody waiting for a process that has crashed."""
    with path.open("a") as file:
        fcntl.flock(file, kind)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough once the compiler's workers have forked
