"""Runs a small model, in a process of its own, because libraries that do not match can crash one."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from dataclasses import dataclass

_SECONDS = 300
# A convolution, a product and a kernel of our own: cuDNN, cuBLASLt and NVRTC.
_MODEL = """<ir_version: 10, opset_import: ["": 18]>
    trial (float[2,16,16,16] image, float[16,16,3,3] filters, float[4096,32] weights) => (float[2,32] y) {
        features = Conv<pads=[1,1,1,1]>(image, filters)
        active = Tanh(features)
        flat = Flatten(active)
        y = MatMul(flat, weights)
    }"""
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Trial:
    device: str
    seconds: float
    failure: str | None


def try_device(device: str) -> Trial:
    start = time.perf_counter()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-m", __name__, device]
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Trial(device, _SECONDS, f"no result in {_SECONDS} s")
    seconds = time.perf_counter() - start
    if done.returncode < 0:
        return Trial(device, seconds, f"the process crashed with signal {-done.returncode}")
    last_line = done.stderr.strip().rpartition("\n")[2]
    return Trial(device, seconds, (last_line or f"exit code {done.returncode}") if done.returncode else None)


def _run(device: str) -> str | None:
    """Returns what went wrong, if anything."""
    import numpy as np
    import onnx.parser

    from onnx_opt.sessions.session import Session

    rng = np.random.default_rng(0)
    image = rng.standard_normal((2, 16, 16, 16), np.float32)
    filters = rng.standard_normal((16, 16, 3, 3), np.float32) / 12
    weights = rng.standard_normal((4096, 32), np.float32)
    try:
        session = Session(onnx.parser.parse_model(_MODEL), device=device)
        (actual,) = session.run(None, {"image": image, "filters": filters, "weights": weights})
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    expected = np.tanh(np.einsum("ncyxij,mcij->nmyx", windows, filters)).reshape(2, -1) @ weights
    difference = np.abs(actual - expected).max() / np.abs(expected).max()
    return None if difference <= _TOLERANCE else f"its result is wrong by {difference:.1e}"


if __name__ == "__main__":
    sys.exit(_run(sys.argv[1]))
