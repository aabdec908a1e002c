"""Runs a decoder's step, whose cache has a fixed capacity. Prompts and single tokens share one Session's weights."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from onnx_opt.feeds.signature import NodeArg
from onnx_opt.generation.arrays import element_type, padded
from onnx_opt.generation.decoding import MOST_STEPS, Batch, Choices
from onnx_opt.generation.state import BoundState, HostState, State
from onnx_opt.passes.generate.step import Step
from onnx_opt.rewriter.ir.dtypes import FLOAT64, INT64, Array
from onnx_opt.sessions.session import Session

# Longer prompts are read in pieces, which bounds the memory of their activations and masks.
_LONGEST_RUN = 4096
# On the CPU, a step's time follows the capacity, so that stays within a quarter of what is needed.
_HOST_GROWTH, _HOST_UNIT = 1.25, 32
# On the GPU, each capacity needs a binding, so there are few, and a call starts with room for its usual length.
_SMALLEST_BOUND, _MOST_RESERVED = 256, 1024


class FixedCacheDecoder:
    def __init__(self, step: Step, *, device: str, precision: str | None, max_length: int) -> None:
        self.session = Session(step.model, device=device, precision=precision, keep_io_types=False)
        self.max_length = min(max_length, step.most_positions or max_length)
        self.longest_run = _LONGEST_RUN if step.takes_prompts else 1
        self.inputs = {each.name: each for each in self.session.get_inputs()}
        self.caches = [name for name in self.inputs if name.startswith("cache.")]
        self._is_bound = device != "cpu"
        self._spare: collections.deque[BoundState] = collections.deque(maxlen=1)

    @contextmanager
    def begin(self, batch: Batch) -> Iterator[_Decoding]:
        decoding = _Decoding(self, batch)
        try:
            yield decoding
        except GeneratorExit:  # a stream that was left early has done its state no harm
            self._keep(decoding.state)
            raise
        self._keep(decoding.state)

    def capacity_for(self, needed: int, expected: int) -> int:
        if self._is_bound:
            wanted = max(needed, min(expected, needed + _MOST_RESERVED), _SMALLEST_BOUND)
            return min(1 << (wanted - 1).bit_length(), self.max_length)
        return min(-(-int(needed * _HOST_GROWTH) // _HOST_UNIT) * _HOST_UNIT, self.max_length)

    def new_state(self, batch: Batch, capacity: int) -> State:
        """With the batch's options and context, and zeros for all else."""
        given = {name: values for name, values in batch.context.items() if name in self.inputs}
        given = {name: values.astype(element_type(self.inputs[name])) for name, values in given.items()}
        given |= batch.sampling.feed()
        sizes = {"batch": len(batch.prompts), "length": 1, "capacity": capacity, "history": MOST_STEPS}
        shapes = {name: _shape(each, sizes) for name, each in self.inputs.items() if name not in given}
        if not self._is_bound:
            blank = {name: np.zeros(shape, element_type(self.inputs[name])) for name, shape in shapes.items()}
            return HostState(self.session, given | blank)
        if state := self._take_spare(shapes | {name: values.shape for name, values in given.items()}):
            # Hidden slots get a weight of zero, which would not hide an infinity that an earlier text left there.
            state.clear_all()
        else:
            zeros = {name: np.zeros((), element_type(self.inputs[name])) for name in shapes}
            blank = {name: np.broadcast_to(zeros[name], shape) for name, shape in shapes.items()}
            state = BoundState(self.session, given | blank)
        for name, values in given.items():
            state.write(name, values)
        return state

    def _keep(self, state: State) -> None:
        if isinstance(state, BoundState):
            self._spare.append(state)

    def _take_spare(self, shapes: Mapping[str, tuple[int, ...]]) -> BoundState | None:
        """One that does not fit is dropped, so that its memory is free for the new one."""
        try:
            state = self._spare.pop()
        except IndexError:
            return None
        return state if shapes == {name: array.shape for name, array in state.arrays.items()} else None


class _Decoding:
    def __init__(self, decoder: FixedCacheDecoder, batch: Batch) -> None:
        self._decoder = decoder
        self._batch = batch
        self._longest = max(map(len, batch.prompts))
        """The most tokens that a row has cached."""
        self._expected = self._longest + batch.new_tokens
        self._capacity = decoder.capacity_for(self._longest + 1, self._expected)
        self.state = decoder.new_state(batch, self._capacity)

    def prefill(self, uniforms: Array) -> Choices:
        """The prompts are cut from their ends, so that the last run holds the last token of every one."""
        width = self._decoder.longest_run
        self._set_uniforms(uniforms)
        for after in reversed(range(0, self._longest, width)):
            ends = [max(len(prompt) - after, 0) for prompt in self._batch.prompts]
            pieces = [prompt[max(end - width, 0) : end] for prompt, end in zip(self._batch.prompts, ends, strict=True)]
            self.state.write("counts", np.array(list(map(len, pieces)), INT64))
            self.state.clear("slots")
            self.state.run_on(padded(pieces))
        self.state.write("counts", np.ones(len(uniforms), INT64))
        return self._choices(1)

    def step(self, uniforms: Array) -> Choices:
        count = uniforms.shape[1]
        self._longest += count
        if self._longest >= self._capacity and self._capacity < self._decoder.max_length:
            self._grow()
        self._set_uniforms(uniforms)
        self.state.clear("slots")
        for _ in range(count):
            self.state.run()
        return self._choices(count)

    def _grow(self) -> None:
        self._capacity = self._decoder.capacity_for(self._longest + 1, self._expected)
        larger = self._decoder.new_state(self._batch, self._capacity)
        for name in ("tokens", "counts", "lengths", *self._decoder.caches):
            larger.copy(name, self.state.arrays[name])
        self.state = larger

    def _set_uniforms(self, uniforms: Array) -> None:
        if self._batch.sampling.temperature is not None:
            table = np.zeros((len(uniforms), MOST_STEPS), FLOAT64)
            table[:, : uniforms.shape[1]] = uniforms
            self.state.write("uniforms", table)

    def _choices(self, count: int) -> Choices:
        return Choices(self.state.read("chosen")[:, :count], self.state.read("logprobs")[:, :count])


def _shape(described: NodeArg, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else sizes[str(size)] for size in described.shape)
