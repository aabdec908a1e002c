"""Time torchvision's detectors with their NMS, in float32 with NumPy in and out, on a new image in every run.

    python -m benchmarks.gpu.detection FOLDER [NAME...] [--build-only]

A detection counts as found if ONNX Runtime on the CPU has its box, score and label, to 1e-3. Seeded weights give many
near ties, so a few may differ. Exits with 1 if too many do, or if the target for an H100 is missed.
"""

from __future__ import annotations

import statistics
import sys
import time
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.gpu.building import build_missing
from benchmarks.gpu.harness import argument_parser, isolated, report
from benchmarks.gpu.workloads import STATIC, Array, drafting
from onnx_opt import Session

DETECTORS = {
    "ssdlite": ("ssdlite320_mobilenet_v3_large", {}),
    "faster-rcnn": ("fasterrcnn_mobilenet_v3_large_320_fpn", {"box_score_thresh": 0.0}),
}
IMAGE = (1, 3, 320, 320)
UNTIMED_RUNS = 5
RUNS = 25
MOST_MS = 5
LEAST_FOUND = 0.95


def export(path: Path) -> None:
    import torch  # it takes seconds to import
    from torchvision.models import get_model

    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    name, options = DETECTORS[path.parent.name]
    model = get_model(name, weights=None, weights_backbone=None, num_classes=21, **options)
    torch.optim.swa_utils.update_bn([torch.randn(4, *IMAGE[1:])], model.backbone)
    with drafting(path) as draft:
        torch.onnx.export(model.eval(), (torch.rand(IMAGE),), draft, input_names=["x"], opset_version=17, dynamo=False)


def measure(path: Path, device: str = "cuda") -> bool:
    import onnxruntime

    session = Session(path, device=device)
    feeds = [{"x": image} for image in np.random.default_rng(0).random((RUNS, *IMAGE), np.float32)]
    times = []
    results = []
    for feed in feeds:
        start = time.perf_counter()
        results.append(session.run(None, feed))
        times.append((time.perf_counter() - start) * 1e3)
    judge = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    found = statistics.mean(map(_share_found, results, (judge.run(None, feed) for feed in feeds)))
    ms = statistics.mean(times[UNTIMED_RUNS:])
    text = f"{ms:.2f} ms (target {MOST_MS}), {found:.1%} of ONNX Runtime's detections"
    return report(path.parent.name, text, met=ms <= MOST_MS and found >= LEAST_FOUND)


def _share_found(outputs: Sequence[Array], expected: Sequence[Array]) -> float:
    rows = np.column_stack(outputs)
    wanted = np.column_stack(expected)
    found = sum(bool(np.isclose(rows, row, rtol=1e-3, atol=1e-3).all(axis=1).any()) for row in wanted)
    return found / max(len(rows), len(wanted))


def main() -> int:
    args = argument_parser(__doc__, DETECTORS).parse_intermixed_args()
    models = [args.folder / name / STATIC for name in args.names]
    built = build_missing(dict.fromkeys(models, export))
    if args.build_only or not built:
        return int(not built)
    met = [isolated(model.parent.name, partial(measure, model)) for model in models]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
