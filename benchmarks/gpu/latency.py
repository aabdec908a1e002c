"""Time 19 workloads in fp16 beside PyTorch's fastest way to run each, which is torch.compile in a CUDA graph.

    python -m benchmarks.gpu.latency FOLDER [NAME...] [--peer FILE] [--dynamic] [--keep-cache] [--build-only]

Each workload runs in two fresh processes: with empty caches, and with what the first left in them. The second gives
the time and the error. Exits with 1 if a result is wrong or a target is missed.
"""

from __future__ import annotations

import json
import statistics
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu.building import build_missing, export
from benchmarks.gpu.harness import argument_parser, empty_caches, isolated, report
from benchmarks.gpu.timing import Timing, time_bound
from benchmarks.gpu.workloads import DYNAMIC, STATIC, WORKLOADS

LEAST_SPEEDUP = 1.25
LEAST_MEAN_SPEEDUP = 1.75
MOST_ERROR = 3  # times PyTorch's own error in fp16
MOST_EMPTY_CACHE_S, MOST_FULL_CACHE_S = 15, 3
MOST_DYNAMIC_SLOWDOWN = 1.1


class Table:
    """Prints each row as it is measured, and keeps the score."""

    def __init__(self, peer: dict[str, Any]) -> None:
        self._gpu, self._peer_rows = peer["gpu"], peer["workloads"]
        self._speedups: list[float] = []
        self._misses = 0

    def add(self, folder: Path, *, dynamic: bool, from_empty_cache: bool) -> None:
        name = folder.name
        if name not in self._peer_rows:
            self._report(name, "the peer has no time for it", met=False)
            return
        with empty_caches() if from_empty_cache else nullcontext():
            first = self._time(folder / STATIC)
            static = first and (self._time(folder / STATIC) if from_empty_cache else first)
            if not first or not static:
                return
            self._compare_with_peer(name, static)
            if from_empty_cache:
                empty, full = first.first_result_s, static.first_result_s
                text = f"first result {empty:.1f} s with an empty cache, {full:.1f} s with a full one"
                self._report(name, text, met=empty <= MOST_EMPTY_CACHE_S and full <= MOST_FULL_CACHE_S)
            if dynamic and (timing := self._time(folder / DYNAMIC)):
                slowdown = timing.ms / static.ms
                text = f"{timing.ms:7.3f} ms  dynamic, {slowdown:.2f} of the static time  {self._error(name, timing)}"
                self._report(name, text, met=slowdown <= MOST_DYNAMIC_SLOWDOWN and self._is_right(name, timing))

    def conclude(self, workloads: int) -> bool:
        text, mean = f"{len(self._speedups)}/{workloads} right", 0.0
        if self._speedups:
            mean = statistics.geometric_mean(self._speedups)
            text += f", geometric mean {mean:.2f}x, slowest {min(self._speedups):.2f}x, {self._misses} rows missed"
        return report(self._gpu, text, met=mean >= LEAST_MEAN_SPEEDUP and not self._misses)

    def _time(self, model: Path) -> Timing | None:
        timing = isolated(model.parent.name, partial(time_bound, model))
        if timing and timing.gpu != self._gpu:
            sys.exit(f"the peer was timed on {self._gpu}, and this is {timing.gpu}; leave out --peer")
        self._misses += timing is None
        return timing

    def _compare_with_peer(self, name: str, timing: Timing) -> None:
        peer_ms = min(ms for key, ms in self._peer_rows[name].items() if key.endswith("_ms") and isinstance(ms, float))
        speedup, right = peer_ms / timing.ms, self._is_right(name, timing)
        if right:
            self._speedups.append(speedup)
        text = f"{timing.ms:7.3f} ms  peer {peer_ms:7.3f} ms  {speedup:5.2f}x  {self._error(name, timing)}"
        self._report(name, text, met=right and speedup >= LEAST_SPEEDUP)

    def _is_right(self, name: str, timing: Timing) -> bool:
        return bool(timing.error <= MOST_ERROR * self._peer_rows[name]["fp16_error"])

    def _error(self, name: str, timing: Timing) -> str:
        return f"error {timing.error:.1e}{'' if self._is_right(name, timing) else ' WRONG'}"

    def _report(self, name: str, text: str, *, met: bool) -> None:
        self._misses += not report(name, text, met=met)


def main() -> int:
    parser = argument_parser(__doc__, WORKLOADS)
    parser.add_argument("--peer", type=Path, help="reuse the FOLDER/peer.json of an earlier run, which saves minutes")
    parser.add_argument(
        "--dynamic", action="store_true", help="also time exports of the first nine with a dynamic batch and length"
    )
    parser.add_argument("--keep-cache", action="store_true", help="use the usual cache, and time no first result")
    args = parser.parse_intermixed_args()
    if args.peer and not args.peer.is_file():
        parser.error(f"{args.peer} is not a file; leave out --peer to time PyTorch")
    dynamic = [name for name in args.names if args.dynamic and WORKLOADS[name].has_dynamic_export]
    models = [args.folder / name / STATIC for name in args.names] + [args.folder / name / DYNAMIC for name in dynamic]
    built = build_missing(dict.fromkeys(models, export))
    if args.build_only:
        return int(not built)
    if not args.peer:
        from benchmarks.gpu import peer  # PyTorch takes seconds to import

        args.peer = args.folder / "peer.json"
        peer.save_timings(args.names, args.peer)
    table = Table(json.loads(args.peer.read_text()))
    for name in args.names:
        table.add(args.folder / name, dynamic=name in dynamic, from_empty_cache=not args.keep_cache)
    return int(not table.conclude(len(args.names)))


if __name__ == "__main__":
    sys.exit(main())
