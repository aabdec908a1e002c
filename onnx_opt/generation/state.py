"""Where the inputs of a step live between its runs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from onnx_opt.passes.generate.step import NEXT
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.sessions.session import Session, bind_state


class State(Protocol):
    """One array for each input of the step. Every run leaves its outputs in the inputs that they are named after."""

    @property
    def arrays(self) -> Mapping[str, Any]: ...

    def write(self, name: str, values: Array) -> None: ...

    def read(self, name: str) -> Array:
        """Waits for the runs so far."""

    def clear(self, name: str) -> None: ...

    def copy(self, name: str, source: Any) -> None:
        """Put an array of another State, which may be shorter, at the start of this one's."""

    def run_on(self, tokens: Array) -> None:
        """One run with these tokens, of any length."""

    def run(self) -> None:
        """One run with the tokens that the last one chose."""


class HostState:
    """NumPy arrays, which each run replaces."""

    def __init__(self, session: Session, feed: Mapping[str, Array]) -> None:
        self._session = session
        self._results = _results(session)
        self.arrays = dict(feed)

    def write(self, name: str, values: Array) -> None:
        self.arrays[name] = values

    def read(self, name: str) -> Array:
        return self.arrays[name]

    def clear(self, name: str) -> None:
        self.arrays[name][...] = 0

    def copy(self, name: str, source: Array) -> None:
        self.arrays[name][tuple(map(slice, source.shape))] = source

    def run_on(self, tokens: Array) -> None:
        self.write("tokens", tokens)
        self.run()

    def run(self) -> None:
        self.arrays.update(zip(self._results, self._session.run(None, self.arrays), strict=True))


class BoundState:
    """Arrays on the GPU, shaped like the feed's and at first of zeros. `run` queues one CUDA graph, without waiting."""

    def __init__(self, session: Session, feed: Mapping[str, Array]) -> None:
        self._binding, inputs = bind_state(session, feed, {NEXT + name: name for name in _results(session)})
        self._tokens = inputs["tokens"]
        self.arrays = self._binding.inputs
        self._device = self.arrays["tokens"].device

    def write(self, name: str, values: Array) -> None:
        with self._device:
            self.arrays[name].set(values.astype(self.arrays[name].dtype, copy=False))

    def read(self, name: str) -> Array:
        self._binding.synchronize()
        with self._device:
            values: Array = self.arrays[name].get()
        return values

    def clear(self, name: str) -> None:
        with self._device:
            self.arrays[name].fill(0)

    def clear_all(self) -> None:
        self._binding.clear()

    def copy(self, name: str, source: Any) -> None:
        with self._device:
            self.arrays[name][tuple(map(slice, source.shape))] = source

    def run_on(self, tokens: Array) -> None:
        self._binding.run_on({self._tokens: tokens})

    def run(self) -> None:
        self._binding.run()


def _results(session: Session) -> list[str]:
    return [output.name.removeprefix(NEXT) for output in session.get_outputs()]
