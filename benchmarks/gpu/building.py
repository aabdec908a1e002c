"""Builds the models that a folder lacks, each in a process of its own."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.gpu.harness import environment, isolated, report
from benchmarks.gpu.workloads import DYNAMIC, WORKLOADS, drafting

_LEAST_THREADS = 2


def build_missing(builders: Mapping[Path, Callable[[Path], None]]) -> bool:
    """Each builder makes the file that it is given. Returns whether all did."""
    missing = [path for path in builders if not path.exists()]
    if not missing:
        return True

    def build(path: Path) -> None:
        label, start = path.parent.name, time.perf_counter()
        isolated(label, partial(builders[path], path))
        if path.exists():
            report(label, f"built {path.name} in {time.perf_counter() - start:.0f} s")

    cores = len(os.sched_getaffinity(0))
    threads = str(max(_LEAST_THREADS, cores // len(missing)))
    with environment(OMP_NUM_THREADS=threads, OPENBLAS_NUM_THREADS=threads), ThreadPoolExecutor(2 * cores) as pool:
        list(pool.map(build, missing))
    return all(path.exists() for path in missing)


def export(path: Path) -> None:
    """Build FOLDER/NAME/model.onnx or FOLDER/NAME/dynamic.onnx."""
    from benchmarks.gpu import networks  # PyTorch takes seconds to import

    with drafting(path) as draft:
        networks.export(WORKLOADS[path.parent.name], draft, dynamic=path.name == DYNAMIC)
