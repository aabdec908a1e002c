"""Serve requests of random sizes in fp16, with NumPy in and out, and then the same requests again.

    python -m benchmarks.gpu.traffic FOLDER [NAME...] [--build-only]

The first few requests are not timed. Exits with 1 if a result is wrong, if new shapes cost much more than those seen
before, or if a target for an H100 is missed.
"""

from __future__ import annotations

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu.building import build_missing
from benchmarks.gpu.harness import argument_parser, isolated, report
from benchmarks.gpu.workloads import WORKLOADS, Feed, Workload, drafting
from onnx_opt import Session

FILE = "service.onnx"
UNTIMED = 5
TIMED = 200
CHECKED = 5
LARGEST_ERROR = 1e-2
MOST_SLOWDOWN = 1.25
MOST_MEAN_EXTRA_MS = 0.15
MOST_RARE_EXTRA_MS = 5


@dataclass(frozen=True)
class Service:
    workload: Workload
    """Its shape is the example for the export."""
    ranges: dict[int, tuple[int, int]]
    """The least and the greatest size along the axes that change."""
    most_ms: float

    def requests(self, count: int) -> Iterator[Feed]:
        rng = np.random.default_rng(0)
        for _ in range(count):
            shape = list(self.workload.shape)
            for axis, (least, greatest) in self.ranges.items():
                shape[axis] = int(rng.integers(least, greatest + 1))
            feed = self.workload.feed(rng, tuple(shape))
            yield {name: x.astype(np.float16) if x.dtype.kind == "f" else x for name, x in feed.items()}


_TEXT = replace(WORKLOADS["bert-base-b1"], shape=(2, 16))
SERVICES = {
    "minilm": Service(replace(_TEXT, network="minilm-embedder"), {0: (1, 32), 1: (8, 256)}, 0.6),
    "bert-base": Service(replace(_TEXT, network="bert-embedder"), {0: (1, 16), 1: (8, 384)}, 1.4),
    "resnet50": Service(Workload("resnet50", (2, 3, 224, 224)), {0: (1, 32)}, 2.4),
    "lraspp": Service(Workload("lraspp-2", (1, 3, 256, 256)), {2: (200, 800), 3: (200, 800)}, 1.3),
    "wav2vec2": Service(Workload("wav2vec2", (1, 32_000)), {1: (16_000, 240_000)}, 2.7),
}


def export(path: Path) -> None:
    """The model, and beside it PyTorch's fp32 results for the first timed requests."""
    import torch  # it takes seconds to import

    from benchmarks.gpu import networks

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    service = SERVICES[path.parent.name]
    model, inputs = networks.build(service.workload)

    def expected(feed: Feed) -> Any:
        return model(*(torch.from_numpy(feed[name]).to(like.dtype) for name, like in inputs.items())).numpy()

    axes = {axis: f"size{axis}" for axis in service.ranges}
    with drafting(path) as draft:
        np.savez(draft.with_suffix(".npz"), *map(expected, list(service.requests(UNTIMED + CHECKED))[UNTIMED:]))
        torch.onnx.export(
            model,
            tuple(inputs.values()),
            draft,
            input_names=list(inputs),
            dynamic_shapes=(tuple(dict(axes) for _ in inputs),),
            opset_version=18,
            verbose=False,
        )


def serve(path: Path, device: str = "cuda") -> bool:
    service = SERVICES[path.parent.name]
    session = Session(path, device=device, precision="fp16", keep_io_types=False)
    feeds = list(service.requests(UNTIMED + TIMED))
    times = []
    for feed in (*feeds, *feeds[UNTIMED:]):
        start = time.perf_counter()
        session.run(None, feed)
        times.append((time.perf_counter() - start) * 1e3)
    new, seen = np.reshape(times[UNTIMED:], (2, TIMED))
    rare = np.percentile(new - seen, 99)
    pairs = zip(feeds[UNTIMED:], np.load(path.with_suffix(".npz")).values(), strict=False)
    error = max(np.linalg.norm(session.run(None, feed)[0] - want) / np.linalg.norm(want) for feed, want in pairs)
    most_ms = min(service.most_ms, MOST_SLOWDOWN * seen.mean() + MOST_MEAN_EXTRA_MS)
    text = f"{new.mean():.3f} ms (target {most_ms:.2f}), seen before {seen.mean():.3f} ms, "
    text += f"99th percentile of the difference {rare:.2f} ms, error {error:.1e}"
    is_quick = new.mean() <= most_ms and rare <= MOST_RARE_EXTRA_MS
    return report(path.parent.name, text, met=bool(is_quick and error <= LARGEST_ERROR))


def main() -> int:
    args = argument_parser(__doc__, SERVICES).parse_intermixed_args()
    models = [args.folder / name / FILE for name in args.names]
    built = build_missing(dict.fromkeys(models, export))
    if args.build_only or not built:
        return int(not built)
    met = [isolated(model.parent.name, partial(serve, model)) for model in models]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
