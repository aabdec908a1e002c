"""What a Session needs of a device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

from onnx_opt.rewriter import Graph, Tensor
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.runtime.profile import KernelRecord


class FiniteOutputs(list[Any]):
    """Outputs in which the device has found no NaN and no infinity, so that the host need not look."""


class HalfGraph(NamedTuple):
    """Computes the first half of each output's rows from the first half of a batch, and likewise the second."""

    graph: Graph
    twins: Mapping[Tensor, Tensor]
    """Its tensor for each one of the whole graph."""


Halve: TypeAlias = Callable[[Mapping[Tensor, tuple[int, ...]], int], HalfGraph | None]
"""Takes the shapes of the inputs and the size of the batch. None if the batch's rows may affect one another."""


class Binding(Protocol):
    """Fixed buffers on the device, by name: write `inputs`, call `run`, read `outputs`."""

    @property
    def inputs(self) -> Mapping[str, Any]: ...

    @property
    def outputs(self) -> Mapping[str, Any]: ...

    def run(self) -> object: ...

    def synchronize(self) -> None:
        """Wait until the outputs are written."""


class StateBinding(Protocol):
    """Arrays on the device for all inputs, by name, which each run updates."""

    @property
    def inputs(self) -> Mapping[str, Any]: ...

    def clear(self) -> None:
        """Fill them all with zeros, as they are at first."""

    def run(self) -> None: ...

    def run_on(self, others: Mapping[Tensor, Any]) -> None:
        """One run in which these values, of any sizes, stand in for their inputs."""

    def synchronize(self) -> None: ...


class Engine(Protocol):
    """Runs one prepared graph on checked inputs. Threads can share it."""

    def accept(self, value: Any) -> Any:
        """A value on this device as something with a shape and a dtype; any other value unchanged."""

    def io_dtype(self, dtype: DType) -> DType:
        """The type in which an input or output of this type is exchanged."""

    def run(self, inputs: Mapping[Tensor, Any]) -> list[Any]:
        """Every output, owned by the caller."""

    def bind(self, inputs: Mapping[Tensor, Any]) -> Binding: ...

    def profile(self, inputs: Mapping[Tensor, Any]) -> list[KernelRecord]: ...


@runtime_checkable
class Compiling(Protocol):
    """An engine that compiles programs before it runs them."""

    def warm_up(self, ranges: Mapping[str, tuple[int, int]], run_samples: Callable[[], None]) -> None:
        """Get ready for these sizes of named dimensions. `run_samples` runs feeds from all over them."""

    def bind_state(self, inputs: Mapping[Tensor, Any], updates: Mapping[Tensor, Tensor]) -> StateBinding:
        """`updates` gives, for every output, the input that it is the next value of."""

    def listing(self) -> str:
        """The programs that it has compiled so far, as text."""
