"""Softmax and its relatives."""

import math
from collections.abc import Callable

from onnx_opt.rewriter.ops.blocks import blockwise
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import like_first, normal_axis


def softmax(xp: XP, x: Value, axis: int) -> Value:
    def formula(rows: Value) -> Value:
        along = rows.ndim - whole
        powers = xp.exp(rows - xp.max(rows, axis=along, keepdims=True))
        return powers / xp.sum(powers, axis=along, keepdims=True)

    whole = x.ndim - axis
    return blockwise(xp, formula, x, whole=whole)


def _log_softmax(xp: XP, x: Value, axis: int) -> Value:
    shifted = x - xp.max(x, axis=axis, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=axis, keepdims=True))


def _hardmax(xp: XP, x: Value, axis: int) -> Value:
    positions = xp.arange(x.shape[axis]).reshape(x.shape[axis], *(1,) * (x.ndim - axis - 1))
    return (positions == xp.expand_dims(xp.argmax(x, axis=axis), axis)).astype(x.dtype)


def along_rows(function: Callable[[XP, Value, int], Value], xp: XP, x: Value, axis: int | None, opset: int) -> Value:
    """Apply `function` to what the opset calls a row: before 13, that is `axis` and every later one together."""
    if 0 in x.shape:
        return x
    if axis is None:
        axis = 1 if opset < 13 else -1
    axis = normal_axis(axis, x.ndim)
    if opset >= 13 or axis == x.ndim - 1:
        return function(xp, x, axis)
    return function(xp, x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), axis).reshape(x.shape)


def _define(name: str, function: Callable[[XP, Value, int], Value]) -> None:
    @operator(name, shape=like_first, widen=True)
    def compute(xp: XP, x: Value, *, opset: int, axis: int | None = None) -> Value:
        return along_rows(function, xp, x, axis, opset)


_define("Softmax", softmax)
_define("LogSoftmax", _log_softmax)
_define("Hardmax", _hardmax)
