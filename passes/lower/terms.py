"""Arithmetic for building lowerings. It computes at once on arrays, and adds nodes for tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from onnx_opt.rewriter import Constant, Rewriter, Tensor
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import INT32, Array, DType

Term: TypeAlias = Tensor | Array

_UFUNCS = {"Mul": np.multiply, "Sub": np.subtract}
_AXES_AS_INPUT = 13


def term(tensor: Tensor) -> Term:
    """The tensor's elements if they are known, else the tensor."""
    if isinstance(tensor, Constant):
        return tensor.values
    return tensor.info.array if tensor.info.is_constant else tensor


def zero_point(tensor: Tensor | None) -> Term | None:
    """None if the zero point is omitted or known to be zero."""
    value = None if tensor is None else term(tensor)
    return None if isinstance(value, np.ndarray) and not value.any() else value


def is_single(value: Term) -> bool:
    """Whether it is known to have one element."""
    return value.shape is not None and all(dim == 1 for dim in value.shape)


def cast(rw: Rewriter, x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else rw.op("Cast", x, to=dtypes.to_onnx(dtype))


def widen(rw: Rewriter, value: Term) -> Term:
    return cast(rw, value, INT32) if isinstance(value, Tensor) else value.astype(INT32)


def reshape(rw: Rewriter, value: Term, shape: Sequence[int]) -> Term:
    if not isinstance(value, Tensor):
        return value.reshape(shape)
    return value if value.shape == tuple(shape) else rw.op("Reshape", value, shape)


def combine(rw: Rewriter, op: str, a: Term, b: Term) -> Term:
    """Mul or Sub. An outer product of two arrays stays a node, as it would be far larger than both."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.broadcast(a, b).size <= max(a.size, b.size):
        return np.asarray(_UFUNCS[op](a, b))
    return rw.op(op, a, b)


def reduce_sum(rw: Rewriter, x: Tensor, axes: Sequence[int], *, keepdims: bool = False) -> Tensor:
    if rw.opset >= _AXES_AS_INPUT:
        return rw.op("ReduceSum", x, axes, keepdims=int(keepdims))
    return rw.op("ReduceSum", x, axes=list(axes), keepdims=int(keepdims))


def integer_sum(rw: Rewriter, value: Term, axes: Sequence[int], *, keepdims: bool = False) -> Term:
    """The sum in int32."""
    if isinstance(value, Tensor):
        return reduce_sum(rw, cast(rw, value, INT32), axes, keepdims=keepdims)
    return np.asarray(value.sum(tuple(axes), INT32, keepdims=keepdims))


def centred(rw: Rewriter, total: Term, count: int, zero: Term | None) -> Term:
    """The sum of `count` values less their zero point, from the sum of the values."""
    return total if zero is None else combine(rw, "Sub", total, combine(rw, "Mul", zero, np.array(count, INT32)))
