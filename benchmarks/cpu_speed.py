"""Time the CPU runtime beside ONNX Runtime, each on one thread and in turns.

    OPENBLAS_NUM_THREADS=1 python benchmarks/cpu_speed.py DIR

DIR holds one folder for each model, with model.onnx and inputs*.npz. ONNX Runtime is timed with its graph
optimizations on, as programs have it, and off.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from onnx_opt import Session

TARGET = 4.0  # most times ONNX Runtime's time, as a geometric mean
TURNS = 5
SHORTEST_TURN = 0.05


def peer(model: Path | bytes, *, optimized: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options)


def seconds(
    sessions: Sequence[Session | onnxruntime.InferenceSession], feeds: list[dict[str, np.ndarray]]
) -> list[float]:
    """For each session, the least CPU time that a run over every feed takes."""
    best = [float("inf")] * len(sessions)
    for _ in range(TURNS):
        for index, session in enumerate(sessions):
            start = time.process_time()
            runs = 0
            while time.process_time() - start < SHORTEST_TURN:
                for feed in feeds:
                    session.run(None, feed)
                runs += 1
            best[index] = min(best[index], (time.process_time() - start) / runs)
    return best


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    print(f"{'':44}{'onnx-opt':>12}{'ONNX Runtime':>20}{'unoptimized':>20}")
    ratios = []
    for path in sorted(folder.glob("*/model.onnx")):
        feeds = [dict(np.load(file)) for file in sorted(path.parent.glob("inputs*.npz"))]
        ours, *theirs = seconds([Session(path), peer(path), peer(path, optimized=False)], feeds)
        ratios.append(ours / theirs[0])
        columns = "".join(f"{each * 1e3:10.2f} ms {ours / each:5.2f}x" for each in theirs)
        print(f"{path.parent.name:44}{ours * 1e3:9.2f} ms{columns}", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(f"{mean:.2f}x ONNX Runtime's time; the target is {TARGET:g}x")
    return int(mean > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
