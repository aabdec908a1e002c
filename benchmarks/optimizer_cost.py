"""Count the nodes that onnx-opt and onnxslim leave, and measure what each command costs.

    python benchmarks/optimizer_cost.py ZOO [--models NAME ...]

ZOO holds one folder for each model, with model.onnx. Each tool runs once with its defaults, in its own process.
Constant nodes are not counted. CPU time includes start-up. The run fails if, in the geometric mean, onnx-opt takes
more than a third of onnxslim's CPU time or half of its peak memory.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import onnx_opt
from onnx_opt.rewriter.manager import count_nodes

MOST_TIME = 1 / 3
MOST_MEMORY = 1 / 2


class Result(NamedTuple):
    nodes: int
    seconds: float
    mebibytes: int


def measure(*command: str | Path) -> Result:
    """Run a command whose last argument, added here, is the file to write."""
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "model.onnx")
        with subprocess.Popen([*command, target], stdout=subprocess.DEVNULL) as process:
            _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            sys.exit(f"{command[0]} failed")
        return Result(count_nodes(onnx_opt.load(target).graph), usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--models", nargs="+")
    args = parser.parse_args()
    times = []
    memories = []
    for name in args.models or sorted(path.parent.name for path in args.zoo.glob("*/model.onnx")):
        source = args.zoo / name / "model.onnx"
        ours = measure("onnx-opt", "optimize", source, "-o")
        peer = measure("onnxslim", source)
        converted = measure("onnx-opt", "optimize", source, "--opset", "23", "-o")
        times.append(ours.seconds / peer.seconds)
        memories.append(ours.mebibytes / peer.mebibytes)
        print(
            f"{name:21} nodes {ours.nodes} (opset 23: {converted.nodes}, onnxslim: {peer.nodes}), "
            f"{ours.seconds:.1f} s ({peer.seconds:.1f}), {ours.mebibytes} MiB ({peer.mebibytes})",
            flush=True,
        )
    time = geometric_mean(times)
    memory = geometric_mean(memories)
    print(f"to onnxslim: CPU time {time:.2f} (at most {MOST_TIME:.2f}), memory {memory:.2f} (at most {MOST_MEMORY})")
    return int(time > MOST_TIME or memory > MOST_MEMORY)


if __name__ == "__main__":
    sys.exit(main())
