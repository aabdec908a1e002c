"""Measure what a server meets: NumPy feeds, new shapes, long runs, threads and memory. All in fp16.

    python -m benchmarks.gpu.serving FOLDER [NAME...] [--keep-cache] [--build-only]

lengths:  what a new sequence length costs on BERT-base after the first request, and one that was seen before
memory:   host and GPU memory over many runs of many shapes; nothing else may use the GPU meanwhile
threads:  the results and the speed of several threads on one Session, against those of one thread
overhead: what `Session.run` with NumPy in and out adds to a bound run
arena:    the arena's size, against the most bytes that are live at once

Exits with 1 if a result is wrong or a target is missed.
"""

from __future__ import annotations

import functools
import gc
import mmap
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.building import build_missing, export
from benchmarks.gpu.harness import argument_parser, attempt, empty_caches, isolated, report
from benchmarks.gpu.timing import median_ms
from benchmarks.gpu.workloads import DYNAMIC, STATIC, WORKLOADS, Array, Feed, load_feed, relative_error
from onnx_opt import Session
from onnx_opt.runtime.arena import peak
from onnx_opt.runtime.cuda.ir.sizes import Point
from onnx_opt.runtime.cuda.planning.memory import Lifetimes

MOST_NEW_LENGTH_MS = 5
MOST_HOST_GROWTH_MIB, MOST_GPU_GROWTH_MIB = 16, 2  # allocators take memory in steps
MOST_OVERHEAD_MS = 0.15
MOST_ERROR = 4e-3  # about three times PyTorch's in fp16 on these models
MOST_ARENA = 1.15

BERT = "bert-base-b1"
FIRST_LENGTH = 128
NEW_LENGTHS = range(1, 512, 13)
RUNS = 10_000
SHAPES = [(batch, length) for batch in range(1, 11) for length in range(8, 208)]
THREADS, RUNS_PER_THREAD = 8, 100
MIB = 1 << 20


def lengths(model: Path) -> bool:
    session = _session(model, keep_io_types=True)
    session.run(None, _texts([(1, FIRST_LENGTH)])[0])
    feeds = _texts((1, length) for length in NEW_LENGTHS)
    new, seen = ([_ms(session, feed) for feed in feeds] for _ in range(2))
    worst_ms, worst_length = max(zip(new, NEW_LENGTHS, strict=True))
    error = relative_error(model.parent, session.run(None, load_feed(model.parent, np.float32))[0])
    text = (
        f"{len(new)} new: median {statistics.median(new):.2f} ms, worst {worst_ms:.2f} ms at {worst_length} tokens; "
        f"seen before: median {statistics.median(seen):.2f} ms, worst {max(seen):.2f} ms; error {error:.1e}"
    )
    return report("lengths", text, met=worst_ms <= MOST_NEW_LENGTH_MS and error <= MOST_ERROR)


def memory(model: Path) -> bool:
    session, feeds, rng = _session(model, keep_io_types=True), _texts(SHAPES), np.random.default_rng(0)
    for feed in feeds:
        session.run(None, feed)
    host, gpu = _used_mib()
    for index in rng.integers(len(feeds), size=RUNS):
        session.run(None, feeds[index])
    host_after, gpu_after = _used_mib()
    text = (
        f"{RUNS:,} runs of {len(feeds)} shapes: "
        f"host {host:.0f} to {host_after:.0f} MiB, GPU {gpu:.0f} to {gpu_after:.0f} MiB"
    )
    flat = host_after - host <= MOST_HOST_GROWTH_MIB and gpu_after - gpu <= MOST_GPU_GROWTH_MIB
    return report("memory", text, met=flat)


def threads(model: Path) -> bool:
    session, feeds = _session(model, keep_io_types=True), _texts(SHAPES[::101])
    expected: list[Array] = [session.run(None, feed)[0] for feed in feeds]
    order = np.random.default_rng(0).integers(len(feeds), size=THREADS * RUNS_PER_THREAD)

    def differs(index: int) -> bool:
        return not np.array_equal(session.run(None, feeds[index])[0], expected[index])

    rates, different = [], 0
    for count in (1, THREADS):
        start = time.perf_counter()
        with ThreadPoolExecutor(count) as pool:
            different += sum(pool.map(differs, order))
        rates.append(len(order) / (time.perf_counter() - start))
    text = f"{rates[0]:.0f} runs/s on one, {rates[1]:.0f} on {THREADS}; {different} of {2 * len(order)} results differ"
    return report("threads", text, met=not different)


def overhead(model: Path) -> bool:
    verdicts = [_overhead(model, keep_io_types=keep) for keep in (True, False)]
    return all(verdicts)


def _overhead(model: Path, *, keep_io_types: bool) -> bool:
    session = _session(model, keep_io_types=keep_io_types)
    feed = load_feed(model.parent, np.float32 if keep_io_types else np.float16)
    bound, run = session.bind(feed), partial(session.run, None, feed)
    error = relative_error(model.parent, run()[0])
    bound_ms, plain_ms = median_ms(bound.run, bound.synchronize), median_ms(run, bound.synchronize)
    text = (
        f"Session.run adds {plain_ms - bound_ms:.3f} ms to {bound_ms:.3f} ms "
        f"with keep_io_types={keep_io_types}; error {error:.1e}"
    )
    return report(model.parent.name, text, met=plain_ms - bound_ms <= MOST_OVERHEAD_MS and error <= MOST_ERROR)


def arena(model: Path) -> bool:
    bound: Any = _session(model, keep_io_types=False).bind(load_feed(model.parent, np.float16))
    program = bound._invocation.executable.program
    inputs, results = ([view.buffer for view in views.values()] for views in (program.inputs, program.results))
    lifetimes = Lifetimes.of(enumerate([*step.reads, *step.writes] for step in program.steps), inputs, inputs + results)
    size = program.layout.offsets(Point({}))[1]
    live = peak(lifetimes.at(Point({})))
    text = f"arena {size / MIB:.2f} MiB, {size / live:.3f} times the {live / MIB:.2f} MiB that are live at once"
    return report(model.parent.name, text, met=size <= MOST_ARENA * live)


Check = Callable[[Path], bool]
# New lengths come first, before anything else has compiled their kernels.
CHECKS: dict[Path, list[Check]] = {
    Path(BERT, DYNAMIC): [lengths, memory, threads],
    Path(BERT, STATIC): [overhead, arena],
    Path("resnet50-b1", STATIC): [overhead, arena],
}


@functools.cache
def _session(model: Path, *, keep_io_types: bool) -> Session:
    return Session(model, device="cuda", precision="fp16", keep_io_types=keep_io_types)


def _texts(shapes: Iterable[tuple[int, int]]) -> list[Feed]:
    rng = np.random.default_rng(1)
    return [WORKLOADS[BERT].feed(rng, shape) for shape in shapes]


def _ms(session: Session, feed: Feed) -> float:
    start = time.perf_counter()
    session.run(None, feed)
    return (time.perf_counter() - start) * 1e3


def _used_mib() -> tuple[float, float]:
    """This process's resident memory, and the memory that is taken on the GPU."""
    import cupy

    gc.collect()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    free, total = cupy.cuda.runtime.memGetInfo()
    return resident_pages * mmap.PAGESIZE / MIB, (total - free) / MIB


def _count_met(model: Path, checks: Sequence[Check]) -> int:
    return sum(bool(attempt(check.__name__, partial(check, model))) for check in checks)


def main() -> int:
    parser = argument_parser(__doc__, {check.__name__: check for checks in CHECKS.values() for check in checks})
    parser.add_argument("--keep-cache", action="store_true", help="use the usual cache, which can hide compiling")
    args = parser.parse_intermixed_args()
    chosen = {
        args.folder / model: wanted
        for model, checks in CHECKS.items()
        if (wanted := [check for check in checks if check.__name__ in args.names])
    }
    built = build_missing({path: export for model in chosen for path in (model, model.with_name(STATIC))})
    if args.build_only:
        return int(not built)
    with nullcontext() if args.keep_cache else empty_caches():
        met = sum(isolated(model.parent.name, partial(_count_met, model, chosen[model])) or 0 for model in chosen)
    total = sum(map(len, chosen.values()))
    return int(not report("serving", f"{met}/{total} targets met", met=met == total))


if __name__ == "__main__":
    sys.exit(main())
