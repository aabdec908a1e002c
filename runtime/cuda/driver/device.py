"""What programs need of a GPU. `gpu.py` provides it; everything else works without one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.ir.dtypes import Array, DType
from onnx_opt.rewriter.ops.registry import XP, Value
from onnx_opt.runtime.cuda.ir.expressions import DEVICE_TYPES, FLOAT8S, Buffer
from onnx_opt.runtime.cuda.ir.launches import Kernel, LibraryCall, LibraryLaunch, TensorMap
from onnx_opt.runtime.cuda.ir.program import Turn
from onnx_opt.runtime.cuda.ir.target import Target

Action = Callable[[], object]
"""Queues work on the current stream."""
Locate = Callable[[Buffer], int]
ARRAY_TYPES = DEVICE_TYPES - set(FLOAT8S)
"""The types that CuPy's arrays can have."""


def missing_library(name: str) -> UnsupportedError:
    return UnsupportedError(
        f'device cuda needs {name}, which is missing; run `pip install ".[cuda13]"` (or cuda12) in a clone of onnx-opt'
    )


class Memory(Protocol):
    """Freed with its last reference."""

    ptr: int
    size: int


class Device(Protocol):
    target: Target
    identity: str
    """The GPU and the library versions, on which tuning results depend."""
    xp: XP
    """The array library for operators that run by themselves."""
    fault_address: int
    """Where kernels report an index out of range."""

    def working(self) -> AbstractContextManager[object]:
        """Makes this device current, and turns running out of memory into an OnnxOptError."""

    def allocate(self, size: int) -> Memory: ...

    def view(self, memory: Memory, offset: int, dtype: DType, shape: Sequence[int], strides: Sequence[int]) -> Value:
        """An array over part of `memory`; `offset` is in bytes and `strides` in elements."""

    def holds(self, value: Any) -> bool: ...

    def accept(self, value: Any) -> Any:
        """Another library's device array as one of `xp`; anything else unchanged."""

    def write(self, target: Value, source: Value) -> None:
        """Queue a copy from the host or the device into a dense array of the same type."""

    def writing(self, target: Value, source: Array) -> AbstractContextManager[object]:
        """Copies from the host in the background. Only the work that is queued after the block waits for that."""

    def read(self, arrays: Sequence[Value]) -> list[Array]:
        """Copies on the host. Waits for the stream."""

    def reserve_transfers(self, size: int) -> None:
        """Set pinned memory aside for a run's `write` and `read`, since allocating it takes milliseconds."""

    def upload(self, data: Array) -> Memory: ...

    def synchronize(self) -> None: ...

    def finish(self, *, check_indices: bool) -> bool:
        """End a run, so that the next may use any stream. Returns whether a kernel met an index out of range."""

    def ignoring_faults(self) -> AbstractContextManager[object]:
        """For timing kernels on memory that holds arbitrary indices."""

    def clear(self, memory: Memory, size: int) -> None:
        """Zero its first `size` bytes."""

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Compile those that are new, side by side, each as soon as it arrives."""

    def variants(self, call: LibraryCall, count: int, start: int = 0) -> list[int]:
        """Up to `count` algorithms, numbered from `start`, with which the library can make this call."""

    def workspace(self, launch: LibraryLaunch) -> int: ...

    def resident_blocks(self, kernel: Kernel) -> int:
        """How many blocks of a loaded kernel the whole GPU holds at once."""

    def tensor_map(self, described: TensorMap, address: int) -> bytes:
        """The argument for a tensor that starts there."""

    def kernel_action(self, kernel: Kernel, grid: int, arguments: bytes) -> Action:
        """The arguments lie at the kernel's `argument_offsets`."""

    def library_action(self, launch: LibraryLaunch, locate: Locate, workspace: int) -> Action: ...

    def capture(self, actions: Sequence[Action], turns: Sequence[Turn] | None = None) -> Action:
        """One action that replays them all. Without `turns`, each follows the one before."""

    def microseconds(self, action: Action) -> float: ...
