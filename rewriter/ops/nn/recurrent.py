"""RNN, GRU and LSTM."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

import numpy as np

from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.math.activations import NAMED_ACTIVATIONS
from onnx_opt.rewriter.ops.math.products import matmul
from onnx_opt.rewriter.ops.registry import XP, Value, operator

Function = Callable[[Value], Value]
State = tuple[Value, ...]
LSTM_ACTIVATIONS = ["Sigmoid", "Tanh", "Tanh"]


class RecurrentAttributes(TypedDict, total=False):
    activation_alpha: Sequence[float]
    activation_beta: Sequence[float]
    activations: Sequence[str]
    clip: float
    direction: str
    hidden_size: int
    layout: int


@dataclass(frozen=True)
class Cell:
    """What one direction's step works with."""

    xp: XP
    index: int
    multiply: Callable[[Value, slice], Value]
    """Multiplies a hidden state with the recurrence's weights for these gates."""
    bias: Value
    functions: Sequence[Function]
    clip: float

    def recur(self, hidden: Value, gates: slice = slice(None)) -> Value:
        return self.multiply(hidden, gates) + self.bias[gates]

    def activate(self, function: int, x: Value) -> Value:
        return self.functions[function](x if self.clip == math.inf else self.xp.clip(x, -self.clip, self.clip))


@dataclass(frozen=True)
class Layer:
    """A node's work with the time as its first axis, for an array library that runs all the steps at once."""

    step: Callable[..., State]
    cells: Sequence[Cell]
    backwards: Sequence[bool]
    x: Value
    w: Value
    r: Value
    bias: Value
    lengths: Value
    initial: State


def recurrent_shape(x: Info, w: Info, r: Info, *_: Info | None, layout: int = 0, **__: object) -> tuple[Info, ...]:
    first, second, _inputs = x.dims
    directions, _gates, hidden = r.dims
    state = x.reshaped((first, directions, hidden) if layout else (directions, second, hidden))
    y = x.reshaped((first, second, directions, hidden) if layout else (first, directions, second, hidden))
    return y, state, state


@operator("RNN", since=7, shape=recurrent_shape, widen=True)
def rnn(
    xp: XP,
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Value = None,
    hidden: Value = None,
    **attributes: Unpack[RecurrentAttributes],
) -> State:
    def step(cell: Cell, projected: Value, h: Value) -> State:
        return (cell.activate(0, projected + cell.recur(h)),)

    return run_layer(xp, step, ["Tanh"], (x, w, r, bias, lengths), (hidden,), attributes)


@operator("GRU", since=7, shape=recurrent_shape, widen=True)
def gru(
    xp: XP,
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Value = None,
    hidden: Value = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Unpack[RecurrentAttributes],
) -> State:
    size = r.shape[2]
    gates = slice(2 * size)
    rest = slice(2 * size, None)

    def step(cell: Cell, projected: Value, h: Value) -> State:
        opened = cell.activate(0, projected[..., gates] + cell.recur(h, gates))
        update = opened[..., :size]
        reset = opened[..., size:]
        recalled = reset * cell.recur(h, rest) if linear_before_reset else cell.recur(reset * h, rest)
        return ((1 - update) * cell.activate(1, projected[..., rest] + recalled) + update * h,)

    return run_layer(xp, step, ["Sigmoid", "Tanh"], (x, w, r, bias, lengths), (hidden,), attributes)


@operator("LSTM", since=7, shape=recurrent_shape, widen=True)
def lstm(
    xp: XP,
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Value = None,
    hidden: Value = None,
    memory: Value = None,
    peepholes: Value = None,
    *,
    input_forget: int = 0,
    **attributes: Unpack[RecurrentAttributes],
) -> State:
    step = lstm_step(r.shape[2], peepholes, input_forget)
    return run_layer(xp, step, LSTM_ACTIVATIONS, (x, w, r, bias, lengths), (hidden, memory), attributes)


def lstm_step(size: int, peepholes: Value, input_forget: int) -> Callable[..., State]:
    parts = [slice(index * size, (index + 1) * size) for index in range(4)]

    def step(cell: Cell, projected: Value, h: Value, c: Value) -> State:
        def gate(index: int, seen: Value) -> Value:
            level = levels[..., parts[index]]
            return cell.activate(0, level if peepholes is None else level + peepholes[cell.index, parts[index]] * seen)

        levels = projected + cell.recur(h)
        if cell.xp is np and peepholes is None and not input_forget:  # one call opens all three gates
            opened = cell.activate(0, levels[:, : 3 * size])
            c = opened[:, parts[2]] * c + opened[:, parts[0]] * cell.activate(1, levels[:, parts[3]])
            return opened[:, parts[1]] * cell.functions[2](c), c
        admitted = gate(0, c)
        c = (1 - admitted if input_forget else gate(2, c)) * c + admitted * cell.activate(1, levels[..., parts[3]])
        return gate(1, c) * cell.functions[2](c), c

    return step


def run_layer(
    xp: XP,
    step: Callable[..., State],
    usual: list[str],
    inputs: State,
    initial: State,
    attributes: RecurrentAttributes,
    coarsen: Function | None = None,
) -> State:
    """Run `step(cell, projected input, *state)` through the sequence in each direction.

    `coarsen` changes the input and each hidden state on their way into a product.
    """
    x, w, r, bias, lengths = inputs
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}.get(
        attributes.get("direction", "forward"), []
    )
    if len(backwards) != w.shape[0] or attributes.get("hidden_size", r.shape[2]) != r.shape[2]:
        raise ValueError(f"direction or hidden_size does not fit weights of shapes {w.shape} and {r.shape}")
    if attributes.get("layout"):
        x, *swapped = (None if value is None else xp.swapaxes(value, 0, 1) for value in (x, *initial))
        initial = tuple(swapped)
    functions = list(_functions(xp, attributes.get("activations") or usual * len(backwards), attributes))
    gates = w.shape[1]
    if bias is None:
        bias = xp.zeros((len(backwards), 2 * gates), dtype=x.dtype)

    def multiply(index: int, hidden: Value, columns: slice) -> Value:
        return matmul(xp, coarsen(hidden) if coarsen else hidden, r[index, columns].transpose(1, 0))

    clip = attributes.get("clip", math.inf)
    cells = [
        Cell(xp, index, functools.partial(multiply, index), bias[index, gates:], functions[index * len(usual) :], clip)
        for index in range(len(backwards))
    ]
    at_once = None if coarsen or xp is np else getattr(xp, "recurrent_layer", None)
    if at_once and (outputs := at_once(Layer(step, cells, backwards, x, w, r, bias, lengths, initial))):
        if attributes.get("layout"):
            return outputs[0].transpose(2, 0, 1, 3), *(xp.swapaxes(state, 0, 1) for state in outputs[1:])
        return tuple(outputs)
    x = coarsen(x) if coarsen else x
    zeros = xp.zeros((x.shape[1], r.shape[2]), dtype=x.dtype)
    results = []
    for index, (cell, backward) in enumerate(zip(cells, backwards, strict=True)):
        projected = matmul(xp, x, w[index].transpose(1, 0)) + bias[index, :gates]
        state = tuple(zeros if value is None else value[index] for value in initial)
        results.append(_scan(xp, functools.partial(step, cell), projected, state, lengths, backward))
    sequences, *states = zip(*results, strict=True)
    if attributes.get("layout"):
        return xp.stack(sequences, axis=2).transpose(1, 0, 2, 3), *(xp.stack(state, axis=1) for state in states)
    if xp is np and len(results) == 1:  # np.stack takes as long as a step, and a stream has one step in each run
        return sequences[0][:, None], *[state[0][None] for state in states]
    return xp.stack(sequences, axis=1), *(xp.stack(state, axis=0) for state in states)


def _scan(xp: XP, step: Callable[..., State], projected: Value, state: State, lengths: Value, backward: bool) -> State:
    """Every hidden state, then the last state. Past a sequence's length, the state rests and the output is zero."""

    def advance(time: int, state: State) -> tuple[State, Value]:
        following = step(projected[time], *state)
        if lengths is None:
            return following, following[0]
        active = xp.expand_dims(lengths > time, 1)
        rested = tuple(xp.where(active, new, old) for new, old in zip(following, state, strict=True))
        return rested, xp.where(active, following[0], 0)

    if not projected.shape[0]:
        return xp.zeros((0, *state[0].shape), dtype=projected.dtype), *state
    if traced := getattr(xp, "recurrence", None):
        return tuple(traced(advance, projected.shape[0], state, backward=backward))
    times = range(projected.shape[0])
    if backward:
        times = times[::-1]
    outputs: list[Value] = [None for _ in times]
    for time in times:
        state, outputs[time] = advance(time, state)
    return np.array(outputs) if xp is np else xp.stack(outputs, axis=0), *state


def _functions(xp: XP, names: Sequence[str], attributes: RecurrentAttributes) -> Iterator[Function]:
    """Each function that has an alpha or a beta takes the next one that is left."""
    left = {"alpha": list(attributes.get("activation_alpha", ())), "beta": list(attributes.get("activation_beta", ()))}
    for name in names:
        if name.lower() not in NAMED_ACTIVATIONS:
            raise ValueError(f"the activation {name!r} is unknown")
        function, parameters = NAMED_ACTIVATIONS[name.lower()]
        keywords: dict[str, Any] = {key: left[key].pop(0) for key in parameters if left[key]}
        yield functools.partial(function, xp, **keywords)
