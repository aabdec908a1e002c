"""What `onnx-opt bench` measures, as tables, JSON, a Chrome trace or a page."""

from __future__ import annotations

import itertools
import json
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from onnx_opt.cli.terminal import print_json, print_table, say, shapes_text
from onnx_opt.feeds.files import naming_the_file, read_feed
from onnx_opt.reports.page import Report, Span
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.io.atomic import replacing
from onnx_opt.runtime.engine import Binding
from onnx_opt.runtime.profile import KernelRecord
from onnx_opt.sessions.session import Session

_WARM_UP_SECONDS = 0.2
_TIMED_SECONDS = 1.0
_FEWEST_RUNS = 5
_MOST_RUNS = 10_000
_LISTED_NODES = 3
_KERNEL_COLUMNS = ("Kernel", "Time (us)", "Share", "GB/s", "GFLOP/s", "Roofline", "Nodes")


def time_runs(bound: Binding, runs: int | None) -> list[float]:
    """The seconds of each run after a warm-up, each from its launch until the device is done."""

    def timed() -> float:
        start = time.perf_counter()
        bound.run()
        bound.synchronize()
        return time.perf_counter() - start

    warm_until = time.perf_counter() + _WARM_UP_SECONDS
    latest = timed()
    while time.perf_counter() < warm_until:
        latest = timed()
    return [timed() for _ in range(runs or min(max(int(_TIMED_SECONDS / latest), _FEWEST_RUNS), _MOST_RUNS))]


def time_requests(session: Session, model: Model, paths: Sequence[Path], runs: int | None) -> list[float]:
    """The seconds of `Session.run` for each feed in turn, from NumPy to NumPy. Reading its file is not counted."""
    seconds = []
    for path in itertools.islice(itertools.cycle(paths), runs or len(paths)):
        feed = read_feed(path, model)
        with naming_the_file(path):
            start = time.perf_counter()
            session.run(None, feed)
            seconds.append(time.perf_counter() - start)
    return seconds


@dataclass(frozen=True)
class Timings:
    model: str
    device: str
    precision: str | None
    shapes: dict[str, list[int]]
    first_result: float
    """Seconds from opening the file to the first outputs."""
    seconds: list[float]
    kernels: list[KernelRecord]
    programs: str | None = None

    def print(self, *, as_json: bool, trace: Path | None) -> None:
        if as_json:
            facts = {
                "device": self.device,
                "precision": self.precision,
                "inputs": self.shapes,
                "runs": len(self.seconds),
            }
            times = {"first_result_s": self.first_result, "latency_ms": self._latencies()}
            listing = {} if self.programs is None else {"programs": self.programs}
            print_json(facts | times | {"kernels": [asdict(kernel) for kernel in self.kernels]} | listing)
            return
        for line in (self.programs or "").splitlines():
            say(line)
        if trace:
            print_table(_KERNEL_COLUMNS, self._kernel_rows(), right=range(1, 6))
        labels, values = zip(*self._facts(), strict=True)
        print_table(labels, [values])
        if trace:
            say(f"Wrote {trace}; open it in chrome://tracing or Perfetto.")

    def write_trace(self, path: Path) -> None:
        events = [
            {"name": kernel.name, "ph": "X", "ts": kernel.start_us, "dur": kernel.duration_us, "pid": 0, "tid": 0}
            | {
                "args": {
                    "nodes": kernel.nodes,
                    "bytes": kernel.bytes,
                    "flops": kernel.flops,
                    "roofline": kernel.roofline,
                }
            }
            for kernel in self.kernels
        ]
        with replacing(path) as file:
            file.write(json.dumps({"version": 1, "traceEvents": events}).encode())

    def write_report(self, path: Path) -> None:
        totals: dict[str, float] = defaultdict(float)
        for kernel in self.kernels:
            totals[kernel.name] += kernel.duration_us / 1e3
        spans = [
            Span(k.name, k.start_us / 1e3, k.duration_us / 1e3, f"{k.duration_us:.1f} us: {', '.join(k.nodes)}")
            for k in self.kernels
        ]
        page = Report(f"{self.model}, timed")
        page.facts([*self._facts(), ("Inputs", shapes_text(self.shapes))])
        page.timeline("Kernel timeline", spans, unit="ms")
        ranked = sorted(totals, key=totals.__getitem__, reverse=True)
        page.bars("Time by kernel", ("All calls",), [(name, (totals[name],)) for name in ranked], unit="ms")
        page.table("Kernels", _KERNEL_COLUMNS, self._kernel_rows(), right=range(1, 6))
        page.write(path)

    def _latencies(self) -> dict[str, float]:
        milliseconds = np.array(self.seconds) * 1e3
        values = [*np.percentile(milliseconds, [50, 0, 90, 99]).tolist(), float(milliseconds.mean())]
        return dict(zip(("median", "min", "p90", "p99", "mean"), values, strict=True))

    def _facts(self) -> list[tuple[str, object]]:
        return [
            ("Device", f"{self.device}, {self.precision}" if self.precision else self.device),
            *((name.capitalize(), f"{value:.3f} ms") for name, value in self._latencies().items()),
            ("Runs", len(self.seconds)),
            ("First result", f"{self.first_result:.2f} s"),
        ]

    def _kernel_rows(self) -> list[tuple[object, ...]]:
        total = sum(kernel.duration_us for kernel in self.kernels) or 1
        return [
            (
                kernel.name,
                f"{kernel.duration_us:.1f}",
                f"{kernel.duration_us / total:.1%}",
                _billions_a_second(kernel.bytes, kernel.duration_us),
                _billions_a_second(kernel.flops, kernel.duration_us),
                "-" if kernel.roofline is None else f"{kernel.roofline:.0%}",
                _some_of(kernel.nodes),
            )
            for kernel in sorted(self.kernels, key=lambda kernel: -kernel.duration_us)
        ]


def _billions_a_second(count: int, microseconds: float) -> str:
    return f"{count / microseconds / 1e3:,.1f}" if count and microseconds else "-"


def _some_of(names: tuple[str, ...]) -> str:
    others = len(names) - _LISTED_NODES
    return ", ".join(names[:_LISTED_NODES]) + (f" and {others} more" if others > 0 else "")
