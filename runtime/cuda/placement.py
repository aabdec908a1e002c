"""Gives every buffer of a list of launches an address: weights their own, and the rest a slot in one arena."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.runtime import arena
from onnx_opt.runtime.cuda import branches
from onnx_opt.runtime.cuda.device import Action, Device, Memory
from onnx_opt.runtime.cuda.launches import Launch
from onnx_opt.runtime.cuda.trace.expressions import Buffer

_PACKED_AT_ONCE, _PACKED_ALONE = 32, 1 << 20
_SMALL_ARENA, _MOST_BRANCHED_LAUNCHES, _WORTHWHILE = 64 << 20, 1000, 0.98


def upload_weights(device: Device, launches: Iterable[Launch]) -> None:
    read = (buffer for launch in launches for buffer in launch.reads)
    missing = list(dict.fromkeys(buffer for buffer in read if buffer.contents and buffer.memory is None))
    if sum(buffer.nbytes for buffer in missing) <= _PACKED_ALONE:  # as the tables for a new shape are
        for buffer in missing:
            buffer.memory = device.upload(_contents(buffer))
        return
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in range(0, len(missing), _PACKED_AT_ONCE):
            batch = missing[start : start + _PACKED_AT_ONCE]
            for buffer, data in zip(batch, pool.map(_contents, batch), strict=True):
                buffer.memory = device.upload(data)


class Placement:
    """`inputs` are live from the start, and `outputs` to the end. `side_by_side` lets independent launches overlap."""

    def __init__(
        self,
        device: Device,
        launches: Sequence[Launch],
        inputs: Iterable[Buffer] = (),
        outputs: Iterable[Buffer] = (),
        *,
        side_by_side: bool = False,
    ) -> None:
        steps = branches.levels(launches) if side_by_side else list(range(len(launches)))
        order = sorted(range(len(launches)), key=steps.__getitem__)
        self._device, self.launches = device, [launches[number] for number in order]
        self._workspaces = [Buffer.of_bytes(device.workspace(launch)) for launch in self.launches]
        written = [[*launch.writes, space] for launch, space in zip(self.launches, self._workspaces, strict=True)]
        spans = {buffer: [0, 0] for buffer in inputs}
        for step, launch, buffers in zip(sorted(steps), self.launches, written, strict=True):
            for buffer in (*launch.reads, *buffers):
                if not buffer.contents:
                    spans.setdefault(buffer, [step, step])[1] = step
        for buffer in outputs:
            spans.setdefault(buffer, [0, 0])[1] = len(launches)
        self.lifetimes = [arena.Lifetime(buffer.nbytes, first, last) for buffer, (first, last) in spans.items()]
        offsets, self.size = arena.lay_out(self.lifetimes)
        self.offsets = dict(zip(spans, offsets, strict=True))
        self.turns = branches.turns(self.launches, written, self.offsets) if side_by_side else None

    def actions(self, memory: Memory) -> list[Action]:
        def locate(buffer: Buffer) -> int:
            return int(buffer.memory.ptr) if buffer.contents else memory.ptr + self.offsets[buffer]

        pairs = zip(self.launches, self._workspaces, strict=True)
        return [self._device.action(launch, locate, locate(workspace)) for launch, workspace in pairs]

    def capture(self, memory: Memory) -> Action:
        return self._device.capture(self.actions(memory), self.turns)


def place(
    device: Device, launches: Sequence[Launch], inputs: Sequence[Buffer], outputs: Sequence[Buffer], *, timed: bool
) -> Placement:
    """With `timed`, branches run side by side if that proves faster, as it can where kernels do not fill the GPU."""
    serial = Placement(device, launches, inputs, outputs)
    small = serial.size <= _SMALL_ARENA and len(launches) <= _MOST_BRANCHED_LAUNCHES
    if not timed or not small or len(set(branches.levels(launches))) == len(launches):
        return serial
    branched = Placement(device, launches, inputs, outputs, side_by_side=True)
    scratch = device.allocate(max(serial.size, branched.size))
    with device.ignoring_faults():
        one_by_one, together = (device.microseconds(each.capture(scratch)) for each in (serial, branched))
    return branched if together < _WORTHWHILE * one_by_one else serial


def _contents(buffer: Buffer) -> Array:
    assert buffer.contents
    return buffer.contents()
