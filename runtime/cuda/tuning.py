"""Chooses among the ways to compute a problem by timing them, and remembers the choice on disk."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping

from onnx_opt.runtime.cuda.cache import DiskCache
from onnx_opt.runtime.cuda.device import Device
from onnx_opt.runtime.cuda.launches import Kernel, Launch, LibraryCall, LibraryLaunch, MatmulCall
from onnx_opt.runtime.cuda.placement import Placement, upload_weights

Way = Callable[[], list[Kernel | LibraryCall]]
"""Builds the launches of one way. At most one is a library call. Empty if this way does not apply."""

_MATMUL_VARIANTS, _CONV_VARIANTS = 8, 3
_REPEATS = 4


class Tuner:
    """While `exploring`, problems without a record are set aside for `run_trials`; the plan is then made again."""

    def __init__(self, device: Device) -> None:
        self.exploring = False
        self._device = device
        self._disk = DiskCache("tuning", device.identity)
        self._choices: dict[str, tuple[str, int]] = {}
        self._trials: dict[str, dict[tuple[str, int], list[Launch]]] = {}

    def choose(self, problem: str, ways: Mapping[str, Way], last_resort: Way | None = None) -> list[Launch]:
        """The launches of the fastest way if that is known, and else of the first that applies."""
        problem += repr(list(ways))  # a record holds only among the ways that were timed
        if problem in self._trials:
            return []
        if choice := self._recorded(problem):
            for launches in self._candidates(ways[choice[0]], start=choice[1]).values():
                return launches
        if self.exploring and not choice:
            trial = {
                (label, variant): launches
                for label, way in ways.items()
                for variant, launches in self._candidates(way, several=True).items()
            }
            if len(trial) > 1:
                self._trials[problem] = trial
                return []
        for way in (*ways.values(), *filter(None, [last_resort])):
            for launches in self._candidates(way).values():
                return launches
        raise AssertionError(f"no way to compute {problem}")

    def run_trials(self) -> bool:
        """Time what was set aside. Returns whether there was anything."""
        trials, self._trials, self.exploring = self._trials, {}, False
        if not trials:
            return False
        device = self._device
        everything = [launch for trial in trials.values() for launches in trial.values() for launch in launches]
        device.load(launch for launch in everything if isinstance(launch, Kernel))
        upload_weights(device, everything)
        placements = {p: {way: Placement(device, each) for way, each in t.items()} for p, t in trials.items()}
        scratch = device.allocate(max(each.size for trial in placements.values() for each in trial.values()))
        with device.ignoring_faults():
            for problem, trial in placements.items():
                replays = {choice: device.capture(each.actions(scratch) * _REPEATS) for choice, each in trial.items()}
                times = dict.fromkeys(replays, math.inf)
                for choice in (*replays, *reversed(replays)):  # there and back, as the GPU's clock drifts
                    times[choice] = min(times[choice], device.microseconds(replays[choice]))
                best = self._choices[problem] = min(times, key=times.__getitem__)
                self._disk.put(problem, json.dumps(best).encode())
        return True

    def stop_exploring(self) -> None:
        self._trials, self.exploring = {}, False

    def _recorded(self, problem: str) -> tuple[str, int] | None:
        if problem not in self._choices and self.exploring and (stored := self._disk.get(problem)):
            label, variant = json.loads(stored)
            self._choices[problem] = label, variant
        return self._choices.get(problem)

    def _candidates(self, way: Way, *, start: int = 0, several: bool = False) -> dict[int, list[Launch]]:
        parts = way()
        call = next((part for part in parts if isinstance(part, LibraryCall)), None)
        if call is None:
            variants = [0] if parts else []
        else:
            count = 1 if not several else _MATMUL_VARIANTS if isinstance(call, MatmulCall) else _CONV_VARIANTS
            variants = self._device.variants(call, count, start)
        return {
            variant: [part if isinstance(part, Kernel) else LibraryLaunch(part, variant) for part in parts]
            for variant in variants
        }
