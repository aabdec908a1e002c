"""Sequences, which are lists that are never changed in place, and optionals, which are None or their value."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.registry import XP, Body, Value, operator
from onnx_opt.rewriter.ops.shape_rules import like_first, normal_axis


def _opaque(*_: Info | None, **__: Any) -> Info:
    """Inference describes only tensors, and does not follow them through a container."""
    return Info()


def _length_shape(_: Info) -> Info:
    return Info(dtypes.INT64, ())


def _presence_shape(_: Info | None = None) -> Info:
    return Info(dtypes.BOOL, ())


@operator("SequenceEmpty", shape=_opaque)
def sequence_empty(xp: XP, *, dtype: int = 1) -> list[Value]:
    return []


@operator("SequenceConstruct", shape=_opaque)
def sequence_construct(xp: XP, *tensors: Value) -> list[Value]:
    return list(tensors)


@operator("SequenceLength", shape=_length_shape)
def sequence_length(xp: XP, sequence: list[Value]) -> Value:
    return xp.asarray(np.array(len(sequence), dtypes.INT64))


@operator("SequenceAt", shape=_opaque, host=["position"])
def sequence_at(xp: XP, sequence: list[Value], position: Value) -> Value:
    return sequence[_position(position, len(sequence), len(sequence) - 1)]


@operator("SequenceInsert", shape=_opaque, host=["position"])
def sequence_insert(xp: XP, sequence: list[Value], tensor: Value, position: Value = None) -> list[Value]:
    index = len(sequence) if position is None else _position(position, len(sequence), len(sequence))
    return [*sequence[:index], tensor, *sequence[index:]]


@operator("SequenceErase", shape=_opaque, host=["position"])
def sequence_erase(xp: XP, sequence: list[Value], position: Value = None) -> list[Value]:
    index = _position(np.array(-1) if position is None else position, len(sequence), len(sequence) - 1)
    return [*sequence[:index], *sequence[index + 1 :]]


@operator("ConcatFromSequence", shape=_opaque)
def concat_from_sequence(xp: XP, sequence: list[Value], *, axis: int, new_axis: int = 0) -> Value:
    return (xp.stack if new_axis else xp.concatenate)(sequence, axis)


@operator("SplitToSequence", shape=_opaque, host=["split"])
def split_to_sequence(xp: XP, x: Value, split: Value = None, *, axis: int = 0, keepdims: int = 1) -> list[Value]:
    axis = normal_axis(axis, x.ndim)
    size = x.shape[axis]
    before = (slice(None),) * axis
    if split is None and not keepdims:
        return [x[(*before, index, ...)] for index in range(size)]
    if split is None or split.ndim == 0:
        if (step := 1 if split is None else int(split)) < 1:
            raise ValueError(f"parts of length {step} are impossible")
        edges = [*range(0, size, step), size]
    elif split.sum() == size and (split >= 0).all():
        edges = [0, *itertools.accumulate(split.tolist())]
    else:
        raise ValueError(f"parts of the lengths {split.tolist()} do not make up {size}")
    return [x[(*before, slice(start, end))] for start, end in itertools.pairwise(edges)]


@operator("SequenceMap")
def sequence_map(xp: XP, *inputs: Value, body: Body) -> tuple[list[Value], ...]:
    if len({len(x) for x in inputs if isinstance(x, list)}) != 1:
        raise ValueError("the sequences differ in length")
    results = [body(*(x[index] if isinstance(x, list) else x for x in inputs)) for index in range(len(inputs[0]))]
    return tuple([each[output] for each in results] for output in range(len(body.graph.outputs)))


@operator("Optional", shape=_opaque)
def optional(xp: XP, value: Value = None, *, type: object = None) -> Value:
    return value


@operator("OptionalHasElement", shape=_presence_shape)
def optional_has_element(xp: XP, value: Value = None) -> Value:
    return xp.asarray(np.array(value is not None))


@operator("OptionalGetElement", shape=like_first)
def optional_get_element(xp: XP, value: Value) -> Value:
    if value is None:
        raise ValueError("the optional is empty")
    return value


def _position(position: Value, length: int, last: int) -> int:
    index = int(position.item())
    if not -length <= index <= last:
        raise IndexError(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index
