"""Time the CPU runtime beside ONNX Runtime, each on one thread.

    OPENBLAS_NUM_THREADS=1 python benchmarks/cpu_speed.py DIR

DIR holds one folder for each model, with model.onnx and inputs_*.npz. ONNX Runtime's graph optimizations are off.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime

from onnx_opt import Session

TARGET = 4.0  # most times ONNX Runtime's time, as a geometric mean
RUNS = 3


def seconds(session: Session | onnxruntime.InferenceSession, feeds: list[dict[str, np.ndarray]]) -> float:
    """The least CPU time that a run over every feed takes."""
    times = []
    for _ in range(RUNS):
        start = time.process_time()
        for feed in feeds:
            session.run(None, feed)
        times.append(time.process_time() - start)
    return min(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    ratios = []
    for path in sorted(parser.parse_args().folder.glob("*/model.onnx")):
        feeds = [dict(np.load(file)) for file in sorted(path.parent.glob("inputs_*.npz"))]
        ours, theirs = seconds(Session(path), feeds), seconds(onnxruntime.InferenceSession(path, options), feeds)
        ratios.append(ours / theirs)
        print(f"{path.parent.name:22} {ours * 1e3:7.0f} ms {theirs * 1e3:7.0f} ms {ratios[-1]:5.2f}x", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(f"{mean:.2f}x ONNX Runtime's time; the target is {TARGET:g}x")
    return int(mean > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
