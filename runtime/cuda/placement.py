"""Gives every buffer of a list of launches an address: weights their own, and the rest a slot in one arena."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.runtime import arena
from onnx_opt.runtime.cuda.device import Action, Device, Memory
from onnx_opt.runtime.cuda.launches import Launch
from onnx_opt.runtime.cuda.trace.expressions import Buffer

_PACKED_AT_ONCE = 32


def upload_weights(device: Device, launches: Iterable[Launch]) -> None:
    read = (buffer for launch in launches for buffer in launch.reads)
    missing = list(dict.fromkeys(buffer for buffer in read if buffer.contents and buffer.memory is None))
    if not missing:
        return
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in range(0, len(missing), _PACKED_AT_ONCE):
            batch = missing[start : start + _PACKED_AT_ONCE]
            for buffer, data in zip(batch, pool.map(_contents, batch), strict=True):
                buffer.memory = device.upload(data)


class Placement:
    """`inputs` are live from the start, and `outputs` to the end."""

    def __init__(
        self, device: Device, launches: Sequence[Launch], inputs: Iterable[Buffer] = (), outputs: Iterable[Buffer] = ()
    ) -> None:
        self._device, self.launches = device, launches
        spans = {buffer: [0, 0] for buffer in inputs}
        self._workspaces = [Buffer.of_bytes(device.workspace(launch)) for launch in launches]
        for step, launch in enumerate(launches):
            for buffer in (*launch.reads, launch.writes, self._workspaces[step]):
                if not buffer.contents:
                    spans.setdefault(buffer, [step, step])[1] = step
        for buffer in outputs:
            spans.setdefault(buffer, [0, 0])[1] = len(launches)
        self.lifetimes = [arena.Lifetime(buffer.nbytes, first, last) for buffer, (first, last) in spans.items()]
        offsets, self.size = arena.lay_out(self.lifetimes)
        self.offsets = dict(zip(spans, offsets, strict=True))

    def actions(self, memory: Memory) -> list[Action]:
        def locate(buffer: Buffer) -> int:
            return int(buffer.memory.ptr) if buffer.contents else memory.ptr + self.offsets[buffer]

        pairs = zip(self.launches, self._workspaces, strict=True)
        return [self._device.action(launch, locate, locate(workspace)) for launch, workspace in pairs]


def _contents(buffer: Buffer) -> Array:
    assert buffer.contents
    return buffer.contents()
