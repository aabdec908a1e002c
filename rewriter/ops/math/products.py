"""Matrix products. NumPy is fast only in float32 and float64, so every other type is widened here."""

import math

import numpy as np

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.ir.dtypes import FLOAT32, FLOAT64, INT32, Array
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.tensor.casts import as_type, widened

# Up to these, every integer is a float32 or a float64.
_EXACT_IN_FLOAT32 = 2**24
_EXACT_IN_FLOAT64 = 2**53


def product_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b:
        raise ValueError("a matrix product cannot take a scalar")
    require_equal(a[-1], b[-2] if len(b) > 1 else b[0], "the inner sizes")
    return (*dims.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def require_equal(a: Dim, b: Dim, what: str) -> None:
    """Fail where two sizes are known to differ."""
    if isinstance(a, int) and isinstance(b, int) and a != b:
        raise ValueError(f"{what} differ: {a} and {b}")


def _matmul_shape(a: Info, b: Info) -> Info:
    return a.reshaped(product_shape(a.dims, b.dims))


@operator("MatMul", shape=_matmul_shape)
def matmul(xp: XP, a: Value, b: Value) -> Value:
    if xp is not np:
        return xp.matmul(a, b)
    if a.dtype is FLOAT32 and b.dtype is FLOAT32:
        return _blas(a, b)
    if dtypes.is_float(a.dtype):
        return as_type(_blas(widened(a), widened(b)), a.dtype)
    if _magnitude(a) * _magnitude(b) * math.prod(a.shape[-1:]) <= _EXACT_IN_FLOAT64:
        return _blas(a.astype(FLOAT64), b.astype(FLOAT64)).astype(dtypes.INT64).astype(a.dtype)
    return np.matmul(a, b)


def _integer_shape(a: Info, b: Info, *_: Info | None) -> Info:
    return Info(INT32, product_shape(a.dims, b.dims))


@operator("MatMulInteger", shape=_integer_shape)
def integer_matmul(xp: XP, a: Value, b: Value, a_zero: Value = None, b_zero: Value = None) -> Value:
    """(a - a_zero) @ (b - b_zero) of 8-bit integers, exactly. Zero points may be per row of a and per column of b."""
    shape = product_shape(a.shape, b.shape)
    a = a.reshape(1, *a.shape) if a.ndim == 1 else a
    b = b.reshape(*b.shape, 1) if b.ndim == 1 else b
    if a_zero is not None and a_zero.ndim == 1:
        a_zero = a_zero.reshape(*a_zero.shape, 1)
    if xp is np:
        return _exact_in_float32(a, b, a_zero, b_zero).reshape(shape)
    result = xp.integer_matmul(a, b)
    if a_zero is not None:
        result = result - a_zero.astype(INT32) * _sum(xp, b, -2)
    if b_zero is not None:
        row_sums = _sum(xp, a, -1) if a_zero is None else _sum(xp, a, -1) - a_zero.astype(INT32) * a.shape[-1]
        result = result - row_sums * b_zero.astype(INT32)
    return result.reshape(shape)


def gemm_shape(a: Info, b: Info, *_: Info | None, transA: int = 0, transB: int = 0, **__: object) -> Info:
    if b.rank != 2:
        raise ValueError(f"the second factor must be a matrix, but has rank {b.rank}")
    left = (*a.dims[:-2], *a.dims[-2:][::-1]) if transA else a.dims
    return a.reshaped(product_shape(left, b.dims[::-1] if transB else b.dims))


@operator("Gemm", since=7, shape=gemm_shape)
def gemm(
    xp: XP, a: Value, b: Value, c: Value = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Value:
    dtype = a.dtype
    is_plain = xp is np and a.ndim == b.ndim == 2  # NumPy checks these itself, and far sooner
    if not is_plain:
        gemm_shape(Info(shape=a.shape), Info(shape=b.shape), transA=transA, transB=transB)
    if xp is np:
        a = widened(a)
        b = widened(b)
    y = matmul(xp, xp.swapaxes(a, -1, -2) if transA and a.ndim > 1 else a, b.transpose(1, 0) if transB else b)
    if alpha != 1:
        y = widened(y) * alpha
    if c is not None and beta != 0:
        shape = tuple(y.shape)
        if not (is_plain and c.shape == shape[1:]) and dims.broadcast_shapes(shape, c.shape) != shape:
            raise ValueError(f"a bias of shape {c.shape} does not broadcast to {shape}")
        y = widened(y) + (widened(c) if beta == 1 else widened(c) * beta)
    return as_type(y, dtype)


def _sum(xp: XP, x: Value, axis: int) -> Value:
    return xp.sum(x.astype(INT32), axis=x.ndim + axis, keepdims=True).astype(INT32)


def _magnitude(x: Array) -> int:
    return max(int(x.max(initial=0)), -int(x.min(initial=0)))


def _blas(a: Array, b: Array) -> Value:
    if a.ndim > 2 and b.ndim == 2:  # one large product beats many small ones
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return np.matmul(rows, b).reshape(*a.shape[:-1], b.shape[1])
    return np.matmul(a, b)


def _exact_in_float32(a: Array, b: Array, a_zero: Array | None, b_zero: Array | None) -> Value:
    """Sum in stretches so short that float32 never rounds."""
    left, left_bound = _centered(a, a_zero)
    right, right_bound = _centered(b, b_zero)
    step = _EXACT_IN_FLOAT32 // (left_bound * right_bound)
    total = _blas(left[..., :step], right[..., :step, :]).astype(INT32)
    for start in range(step, a.shape[-1], step):
        total += _blas(left[..., start : start + step], right[..., start : start + step, :]).astype(INT32)
    return total


def _centered(x: Array, zero: Array | None) -> tuple[Array, int]:
    """`x - zero` as floats, and a bound on its magnitude."""
    limits = np.iinfo(x.dtype)
    centered = x.astype(FLOAT32)
    if zero is None or not zero.any():
        return centered, max(limits.max, -limits.min)
    centered -= zero.astype(FLOAT32)
    return centered, max(limits.max - int(zero.min()), int(zero.max()) - limits.min)
