"""Chooses among candidates by timing them, and remembers the choice on disk."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnx_opt.runtime import arena
from onnx_opt.runtime.cuda.driver.cache import DiskCache
from onnx_opt.runtime.cuda.driver.device import Action, Memory
from onnx_opt.runtime.cuda.driver.linking import Linker, Loader, SizeTable, sizes_read
from onnx_opt.runtime.cuda.ir.expressions import Buffer
from onnx_opt.runtime.cuda.ir.launches import Kernel, Launch, LibraryCall, LibraryLaunch, MatmulCall
from onnx_opt.runtime.cuda.ir.sizes import Point, degrees
from onnx_opt.runtime.cuda.schedule.choices import Candidate, Choice

_MATMUL_VARIANTS = 8
_PADDED_MATMUL_VARIANTS = 4
_CONV_VARIANTS = 3
_REPEATS = 4
_LARGE_LENGTH = 2**30 - 1
_LAST_RESORT = "last resort"
_PADDING_COST = 1.1
"""A library computes the rows up to its range's limit, where our kernels compute only those that there are."""


class Pick(NamedTuple):
    label: str
    variant: int = 0
    """The library's algorithm."""


@dataclass(frozen=True)
class Question:
    """Which of these candidates of a choice is fastest at these sizes?"""

    choice: Choice
    point: Point
    candidates: Mapping[str, Candidate]

    @property
    def key(self) -> str:
        """A record holds only among the candidates that were timed."""
        sizes = sorted((atom.text, self.point.variables[atom]) for atom in degrees(self.choice.work))
        return repr((self.choice.problem, sizes, list(self.candidates)))


class Tuner:
    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._device = loader.device
        self._disk = DiskCache("tuning", self._device.identity)

    def answer(
        self, questions: Sequence[Question], *, explore: bool, needed_later: Iterable[Launch] = ()
    ) -> list[tuple[Pick, list[Launch]]]:
        """The fastest candidate for each. Unless there is time to `explore`, the first that applies.

        What is `needed_later` is loaded by the cores that the candidates leave idle.
        """
        keys = [question.key for question in questions]
        picks: dict[str, Pick | None] = {}
        trials: dict[str, dict[Pick, _Run]] = {}

        def on_trial() -> Iterator[Launch]:
            for key, question in zip(keys, questions, strict=True) if explore else ():
                if key not in picks:
                    picks[key] = self._recorded(key, question)
                    if picks[key] is None and len(found := dict(self._all_launches(question))) > 1:
                        trials[key] = {pick: _Run(self._loader, each, question) for pick, each in found.items()}
                        yield from (launch for run in trials[key].values() for launch in run.launches)
            if trials:
                yield from needed_later

        self._loader.load(on_trial())
        for key, pick in self._fastest(trials).items():
            picks[key] = pick
            self._disk.put(key, json.dumps(pick).encode())
        return [self._picked(question, picks.get(key)) for key, question in zip(keys, questions, strict=True)]

    def _recorded(self, key: str, question: Question) -> Pick | None:
        if len(question.candidates) == 1 and "library" not in question.candidates:
            return Pick(next(iter(question.candidates)))
        stored = self._disk.get(key)
        return Pick(*json.loads(stored)) if stored else None

    def _picked(self, question: Question, pick: Pick | None) -> tuple[Pick, list[Launch]]:
        candidates = dict(question.candidates)
        if question.choice.last_resort:
            candidates[_LAST_RESORT] = question.choice.last_resort
        for label, start in [*filter(None, [pick]), *map(Pick, candidates)]:
            for found in self._launches(question, label, candidates[label], start=start):
                return found
        raise AssertionError(f"no candidate computes {question.choice.problem}")

    def _all_launches(self, question: Question) -> Iterator[tuple[Pick, list[Launch]]]:
        for label, candidate in question.candidates.items():
            yield from self._launches(question, label, candidate, several=True)

    def _launches(
        self, question: Question, label: str, candidate: Candidate, *, start: int = 0, several: bool = False
    ) -> Iterator[tuple[Pick, list[Launch]]]:
        """Once for each of the library's algorithms, if the candidate has a library call."""
        parts = question.choice.parts(label, candidate)
        call = next((part for part in parts if isinstance(part, LibraryCall)), None)
        variants = [0] if parts else []
        if call:
            fitted = LibraryLaunch(call, 0).fitted_to(question.point).call
            variants = self._device.variants(fitted, _variants_to_try(call) if several else 1, start)
        for variant in variants:
            launches = [LibraryLaunch(part, variant) if isinstance(part, LibraryCall) else part for part in parts]
            yield Pick(label, variant), launches

    def _fastest(self, trials: Mapping[str, Mapping[Pick, _Run]]) -> dict[str, Pick]:
        if not trials:
            return {}
        every_run = [run for trial in trials.values() for run in trial.values()]
        scratch = self._device.allocate(max(run.size for run in every_run))
        table = SizeTable(self._device, sizes_read(launch for run in every_run for launch in run.launches))
        cells: dict[Point, list[int]] = {}
        fastest = {}
        with self._device.ignoring_faults():
            for key, trial in trials.items():
                point = next(iter(trial.values())).point
                if point not in cells:
                    cells[point] = [point(size) for size in table.sizes]
                table.fill(tuple(cells[point]))
                # Leftovers may read as NaN, for which a float32 product takes a slower path.
                self._device.clear(scratch, max(run.size for run in trial.values()))
                replays = {pick: run.captured(scratch, table) for pick, run in trial.items()}
                times = dict.fromkeys(replays, math.inf)
                for pick in (*replays, *reversed(replays)):  # there and back, as the GPU's clock drifts
                    times[pick] = min(times[pick], self._device.microseconds(replays[pick]) * trial[pick].handicap)
                fastest[key] = min(times, key=times.__getitem__)
        return fastest


class _Run:
    """One candidate's launches at one point, on scratch memory."""

    def __init__(self, loader: Loader, launches: Sequence[Launch], question: Question) -> None:
        self._loader = loader
        self.point = point = question.point
        self._lengths = question.choice.lengths
        is_padded = any(isinstance(launch, LibraryLaunch) and launch.padded_rows for launch in launches)
        self.handicap = _PADDING_COST if is_padded else 1
        self.launches = [launch.fitted_to(point) for launch in launches]
        calls = (launch for launch in self.launches if isinstance(launch, LibraryLaunch))
        self._workspace = Buffer.of_bytes(sum(map(loader.device.workspace, calls)))
        touched = [buffer for launch in self.launches for buffer in (*launch.reads, *launch.writes)]
        self._offsets: dict[Buffer, int] = {}
        self.size = 0
        for buffer in dict.fromkeys([*touched, self._workspace]):
            if not buffer.contents:
                self._offsets[buffer] = self.size
                self.size += arena.aligned(buffer.bytes_of(point(buffer.size)))

    def captured(self, scratch: Memory, table: SizeTable) -> Action:
        device = self._loader.device
        for buffer in self._lengths & self._offsets.keys():
            count = self.point(buffer.size)
            array = device.view(scratch, self._offsets[buffer], buffer.dtype, (count,), (1,))
            device.write(array, np.full(count, _LARGE_LENGTH).astype(buffer.dtype))
        linker = Linker(self._loader, scratch, self._offsets, table)
        actions = [
            linker.kernel(launch, self.point(launch.blocks))
            if isinstance(launch, Kernel)
            else linker.library(launch, self._workspace)
            for launch in self.launches
        ]
        return device.capture(actions * _REPEATS)


def _variants_to_try(call: LibraryCall) -> int:
    if not isinstance(call, MatmulCall):
        return _CONV_VARIANTS
    return _MATMUL_VARIANTS if call.is_static else _PADDED_MATMUL_VARIANTS
