"""Gives launches the addresses of their weights, buffers and sizes."""

from __future__ import annotations

import os
import struct
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from onnx_opt.rewriter.ir.dims import Sym
from onnx_opt.rewriter.ir.dtypes import INT64, Array
from onnx_opt.runtime.cuda.driver.device import Action, Device, Memory
from onnx_opt.runtime.cuda.ir.expressions import Buffer
from onnx_opt.runtime.cuda.ir.launches import Argument, Kernel, Launch, LibraryLaunch, Pointer, TensorMap
from onnx_opt.runtime.cuda.ir.sizes import is_real

_PACKED_AT_ONCE = 32


class Loader:
    """Puts kernels and weights on the device. A weight stays as long as some program, or the model, has its buffer."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._weights: weakref.WeakKeyDictionary[Buffer, Memory] = weakref.WeakKeyDictionary()

    def load(self, launches: Iterable[Launch]) -> None:
        """Kernels compile while later launches are generated, and while the weights are packed."""

        def kernels() -> Iterator[Kernel]:
            read: dict[Buffer, None] = {}
            for launch in launches:
                read |= dict.fromkeys(launch.reads)
                if isinstance(launch, Kernel):
                    yield launch
            self._upload([buffer for buffer in read if buffer.contents and buffer not in self._weights])

        self.device.load(kernels())

    def _upload(self, missing: Sequence[Buffer]) -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for start in range(0, len(missing), _PACKED_AT_ONCE):
                batch = missing[start : start + _PACKED_AT_ONCE]
                for buffer, data in zip(batch, pool.map(_contents, batch), strict=True):
                    self._weights[buffer] = self.device.upload(data)

    def address(self, weight: Buffer) -> int:
        return self._weights[weight].ptr


class SizeTable:
    """The sizes that kernels read, in memory of their own that outlives a run."""

    def __init__(self, device: Device, sizes: Sequence[Sym]) -> None:
        self.sizes = sizes
        self._device = device
        self._memory = device.allocate(INT64.itemsize * len(sizes)) if sizes else None
        self._cells = self._memory and device.view(self._memory, 0, INT64, (len(sizes),), (1,))
        self._positions = {size: position for position, size in enumerate(sizes)}
        self._format = struct.Struct("".join("d" if is_real(size) else "q" for size in sizes))
        self._values: Sequence[float] = ()

    def address(self, size: Sym) -> int:
        assert self._memory
        return self._memory.ptr + INT64.itemsize * self._positions[size]

    def fill(self, values: Sequence[float]) -> None:
        if values != self._values:
            self._device.write(self._cells, np.frombuffer(self._format.pack(*values), INT64))
            self._values = values


def sizes_read(launches: Iterable[Launch]) -> tuple[Sym, ...]:
    arguments = (argument for launch in launches if isinstance(launch, Kernel) for argument in launch.arguments)
    return tuple(dict.fromkeys(argument for argument in arguments if isinstance(argument, Sym)))


class Linker:
    """For buffers that lie at `offsets` from the start of `memory`. State may lie outside it."""

    def __init__(self, loader: Loader, memory: Memory, offsets: Mapping[Buffer, int], table: SizeTable) -> None:
        self.memory = memory
        self.offsets = offsets
        self._loader = loader
        self._device = loader.device
        self._table = table

    def kernel(self, kernel: Kernel, blocks: int | None) -> Action:
        """`blocks` is how many it is expected to have at most, if that is known."""
        grid = kernel.blocks
        if isinstance(grid, Sym):
            resident = max(self._device.resident_blocks(kernel) // kernel.split_k, 1)
            grid = resident if blocks is None else min(blocks, resident)
        return self._device.kernel_action(kernel, grid, b"".join(map(self._slot, kernel.arguments)))

    def library(self, launch: LibraryLaunch, workspace: Buffer) -> Action:
        return self._device.library_action(launch, self._locate, self._locate(workspace))

    def _locate(self, buffer: Buffer) -> int:
        return self._loader.address(buffer) if buffer.contents else self.memory.ptr + self.offsets[buffer]

    def _slot(self, argument: Argument) -> bytes:
        if isinstance(argument, np.generic):
            return argument.tobytes().ljust(8, b"\0")
        if isinstance(argument, TensorMap):
            return self._device.tensor_map(argument, self._locate(argument.buffer) + argument.offset)
        if isinstance(argument, Pointer):
            address = self._locate(argument.buffer) + argument.offset
        elif isinstance(argument, Sym):
            address = self._table.address(argument)
        else:
            address = self._device.fault_address
        return address.to_bytes(8, "little")


def _contents(buffer: Buffer) -> Array:
    assert buffer.contents
    return buffer.contents()
