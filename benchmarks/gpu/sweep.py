"""Profile many architectures and single operators, and rank kernels by the time that they lose against their floor.

    python -m benchmarks.gpu.sweep FOLDER [NAME...] [--precision fp16] [--top 30] [--build-only]

A kernel's floor is the time that its bytes or its operations need at the GPU's peak. A kernel is slow if it takes over
ten times that, unless it is so short that its launch is what counts. Exits with 1 if an architecture fails, or spends
over a fifth of its time in slow kernels. Single operators have no target.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.gpu import architectures, operators
from benchmarks.gpu.architectures import ARCHITECTURES
from benchmarks.gpu.building import build_missing
from benchmarks.gpu.harness import argument_parser, isolated, report
from benchmarks.gpu.operators import OPERATORS
from benchmarks.gpu.workloads import STATIC, load_feed
from onnx_opt import Session
from onnx_opt.runtime.profile import KernelRecord

SLOW_ROOFLINE = 0.1
LAUNCH_BOUND_US = 5
MOST_SLOW_SHARE = 0.2


def profile(model: Path, precision: str) -> list[KernelRecord]:
    session = Session(model, device="cuda", precision=precision)
    feed = load_feed(model.parent, np.float32)
    session.run(None, feed)
    return session.profile(feed)


def lost_us(record: KernelRecord) -> float:
    return record.duration_us * max(1 - (record.roofline or 0), 0)


def is_slow(record: KernelRecord) -> bool:
    return record.duration_us > LAUNCH_BOUND_US and (record.roofline or 0) < SLOW_ROOFLINE


def judge(name: str, records: Sequence[KernelRecord]) -> bool:
    total = sum(record.duration_us for record in records)
    slow = sum(record.duration_us for record in records if is_slow(record)) / (total or 1)
    domain = ARCHITECTURES[name].domain if name in ARCHITECTURES else "operator"
    text = f"{domain:10} {total / 1e3:8.3f} ms in {len(records):4} kernels, {slow:4.0%} of it in slow ones"
    return report(name, text, met=name in OPERATORS or slow <= MOST_SLOW_SHARE)


def ranking(profiles: Mapping[str, Sequence[KernelRecord]], count: int) -> list[str]:
    """Kernels of one model that do the same work, as in equal layers, count together."""
    groups: dict[tuple[str, str, int, int], list[KernelRecord]] = defaultdict(list)
    for name, records in profiles.items():
        for record in records:
            if record.duration_us > LAUNCH_BOUND_US:
                groups[name, record.name, record.bytes, record.flops].append(record)
    ranked = sorted(groups.items(), key=lambda group: -sum(map(lost_us, group[1])))
    return [
        f"{sum(map(lost_us, records)):9.0f} us lost  {len(records):3} x {records[0].duration_us:8.1f} us "
        f"at {records[0].roofline or 0:4.0%}  {name}: {kernel} for {', '.join(records[0].nodes)[:60]!a}"
        for (name, kernel, *_), records in ranked[:count]
    ]


def main() -> int:
    parser = argument_parser(__doc__, [*ARCHITECTURES, *OPERATORS])
    parser.add_argument("--precision", choices=("fp16", "bf16", "tf32", "fp32"), default="fp16")
    parser.add_argument("--top", type=int, default=30, help="how many kernels to rank")
    args = parser.parse_intermixed_args()
    models = {name: args.folder / name / STATIC for name in args.names}
    built = build_missing(
        {path: operators.build if name in OPERATORS else architectures.export for name, path in models.items()}
    )
    if args.build_only:
        return int(not built)
    profiles = {}
    met = 0
    for name, path in models.items():
        if path.exists() and (records := isolated(name, partial(profile, path, args.precision))) is not None:
            profiles[name] = records
            met += judge(name, records)
    print(*ranking(profiles, args.top), sep="\n")
    return int(not report("sweep", f"{met}/{len(models)} met", met=met == len(models)))


if __name__ == "__main__":
    sys.exit(main())
