"""Time ONNX Runtime on each model before and after `optimize`.

    python benchmarks/onnxruntime_latency.py ZOO [--models NAME ...] [--opset N] [--skip PASS ...]

ZOO holds one folder for each model, with model.onnx and inputs_*.npz. ONNX Runtime runs on one thread with its own
optimizations on. The two models take turns on the largest feed, and the figure is the median ratio of their CPU
times. The run fails if a model became more than 5% slower.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import onnx_opt

MOST_SLOWDOWN = 1.05
LEAST_TURNS = 7


def open_session(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    onnxruntime.set_seed(0)  # a model that draws random numbers may do more or less work
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def seconds(session: Any, feed: dict[str, Any]) -> float:
    start = time.process_time()
    session.run(None, feed)
    return time.process_time() - start


def measure(folder: Path, budget: float, **options: Any) -> list[tuple[float, float]]:
    """CPU seconds of the original and the optimized model, for each turn."""
    feed = dict(np.load(max(folder.glob("inputs_*.npz"), key=lambda path: path.stat().st_size)))
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "model.onnx")
        onnx_opt.save(onnx_opt.optimize(folder / "model.onnx", **options), target)
        before = open_session(folder / "model.onnx")
        after = open_session(target)
    turns: list[tuple[float, float]] = []
    while len(turns) < LEAST_TURNS + 2 or sum(map(sum, turns)) < budget:
        turns.append((seconds(before, feed), seconds(after, feed)))
    return turns[2:]  # the first runs allocate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--opset", type=int)
    parser.add_argument("--skip", nargs="+", default=[])
    parser.add_argument("--seconds", type=float, default=5, help="least CPU time to measure each model for")
    args = parser.parse_args()
    ratios = []
    for name in args.models or sorted(path.parent.name for path in args.zoo.glob("*/model.onnx")):
        turns = measure(args.zoo / name, args.seconds, opset=args.opset, skip=args.skip)
        before, after = (1000 * statistics.median(column) for column in zip(*turns, strict=True))
        ratios.append(statistics.median(new / old for old, new in turns))
        print(f"{name:21} {before:8.1f} ms -> {after:8.1f} ms  ratio {ratios[-1]:.3f}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.3f} (at most {MOST_SLOWDOWN})")
    return int(max(ratios) > MOST_SLOWDOWN)


if __name__ == "__main__":
    sys.exit(main())
