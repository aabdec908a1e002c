"""Operators that make a tensor from attributes or shapes, or hand one on."""

import math
from typing import Any

import numpy as np

from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.io.weights import Sparse
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dtypes import BOOL, FLOAT32, INT64, STRING, Array
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import as_sizes

_LITERAL_TYPES = {"value_float": FLOAT32, "value_int": INT64, "value_string": STRING}


def _identity_shape(x: Info) -> Info:
    return x


@operator("Identity", shape=_identity_shape)
def identity(xp: XP, x: Value) -> Value:
    return x


def literal(**attributes: Any) -> Array:
    """The array that a Constant node's one attribute describes."""
    ((kind, value),) = attributes.items()
    if kind == "value":
        return np.asarray(value)
    return Sparse(value).load() if kind == "sparse_value" else np.array(value, _LITERAL_TYPES[kind.removesuffix("s")])


def _constant_shape(**attributes: Any) -> Info:
    return Info.of(literal(**attributes))


@operator("Constant", shape=_constant_shape)
def constant(xp: XP, **attributes: Any) -> Value:
    return xp.asarray(literal(**attributes))


def _shape_shape(x: Info, *, start: int = 0, end: int | None = None) -> Info:
    return Info.of_rank(INT64, 1) if x.shape is None else Info.holding(x.shape[start:end])


@operator("Shape", shape=_shape_shape)
def shape_of(xp: XP, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return np.array(x.shape[start:end], INT64)


def _size_shape(x: Info) -> Info:
    return Info.holding(dims.unknown() if x.shape is None else dims.volume(x.shape))


@operator("Size", shape=_size_shape)
def size_of(xp: XP, x: Value) -> Value:
    return np.array(math.prod(x.shape), INT64)


def _constant_of_shape_shape(shape: Info, *, value: Array | None = None) -> Info:
    return Info(FLOAT32 if value is None else value.dtype, as_sizes(shape.elements))


@operator("ConstantOfShape", shape=_constant_of_shape_shape, host=["shape"])
def constant_of_shape(xp: XP, shape: Value, *, value: Array | None = None) -> Value:
    fill = np.zeros((), FLOAT32) if value is None else value.reshape(())
    return xp.full(tuple(shape.ravel().tolist()), fill[()], fill.dtype)


def _dropout_shape(x: Info, *_: Info | None, opset: int, **__: object) -> list[Info]:
    return [Info(x.dtype, x.shape), Info(BOOL if opset >= 10 else x.dtype, x.shape)]


def _dropout_is_fixed(
    x: Info, _: Info | None = None, /, training_mode: Info | None = None, *, opset: int, outputs: int, **__: object
) -> bool:
    """Before opset 12, runtimes disagree on the mask that inference gives."""
    return not (training_mode and training_mode.array.any()) and (outputs == 1 or opset >= 12)


@operator("Dropout", since=7, shape=_dropout_shape, host=["ratio", "training_mode"], foldable=_dropout_is_fixed)
def dropout(
    xp: XP,
    x: Value,
    ratio: Value = None,
    training_mode: Value = None,
    *,
    seed: int | None = None,
    opset: int,
    outputs: int,
) -> Value:
    rate = 0.5 if ratio is None else float(np.asarray(ratio).item())
    if training_mode is None or not training_mode.any() or rate == 0:
        return x if outputs == 1 else (x, xp.ones(x.shape, BOOL if opset >= 10 else x.dtype))
    if xp is not np:
        raise UnsupportedError("Dropout in training mode runs only on the CPU; export the model for inference")
    mask = np.asarray(np.random.RandomState(None if seed is None else seed % 2**32).uniform(size=x.shape) >= rate)
    return (x * mask / (1 - rate)).astype(x.dtype), mask
