"""Products and look-ups with weights of a few bits, quantized in blocks."""

import math
from collections.abc import Callable

import numpy as np

from onnx_opt.rewriter.ir.dtypes import FLOAT32, UINT8
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.math.products import matmul
from onnx_opt.rewriter.ops.microsoft.domain import microsoft, plus, refuse
from onnx_opt.rewriter.ops.quantized.quantization import spread
from onnx_opt.rewriter.ops.registry import XP, Value
from onnx_opt.rewriter.ops.shape_rules import normal_axis
from onnx_opt.rewriter.ops.tensor.casts import as_type, widened

# Weights that the host holds as floats at once.
_DEQUANTIZED = 1 << 18


def _unpacked(xp: XP, packed: Value, bits: int) -> Value:
    """The fields of each byte along the last axis, lowest first."""
    if bits == 8:
        return packed
    if xp is np:  # far quicker than stacking: each byte widens to an integer that has a byte for each field
        wide = packed.astype(f"<u{8 // bits}", order="C")
        spread_out = wide.copy()
        for field in range(1, 8 // bits):
            spread_out |= wide << field * (8 - bits)
        fields = spread_out.view(UINT8)
        fields &= 2**bits - 1
        return fields
    fields = [xp.bitwise_and(xp.right_shift(packed, shift), 2**bits - 1) for shift in range(0, 8, bits)]
    return xp.stack(fields, axis=packed.ndim).reshape(*packed.shape[:-1], packed.shape[-1] * len(fields))


def _matmul_shape(a: Info, *_: Info | None, N: int, **__: object) -> Info:
    return a.reshaped((*a.dims[:-1], N))


@microsoft("MatMulNBits", shape=_matmul_shape)
def matmul_n_bits(
    xp: XP,
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value = None,
    groups: Value = None,
    bias: Value = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` permits a coarser product, and this one is as exact as the input's type."""
    refuse("MatMulNBits", weight_prepacked=bool(weight_prepacked), **{f"{bits} bits": bits not in (2, 4, 8)})
    weights = n_bit_weights(xp, b, scales, zeros, groups, K=K, N=N, block_size=block_size, bits=bits)

    def product(a: Value, columns: slice) -> Value:
        return matmul(xp, a, as_type(weights(columns), a.dtype).transpose(1, 0))

    if xp is not np:
        return plus(product(a, slice(None)), bias)
    wide = widened(a)
    step = max(64, _DEQUANTIZED // K)
    parts = [product(wide, slice(start, start + step)) for start in range(0, N, step)]
    return as_type(plus(np.concatenate(parts, axis=-1), bias), a.dtype)


def n_bit_weights(
    xp: XP,
    b: Value,
    scales: Value,
    zeros: Value,
    groups: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    **_: int,
) -> Callable[[slice], Value]:
    """A function that gives MatMulNBits's weights for some of its N columns, as float32 [columns, K]."""
    blocks = -(-K // block_size)
    b = b.reshape(N, blocks, block_size * bits // 8)
    scales = scales.reshape(N, blocks)
    if zeros is not None:
        zeros = zeros.reshape(N, math.prod(zeros.shape) // N)
        zeros = (_unpacked(xp, zeros, bits) if zeros.dtype == UINT8 else zeros)[:, :blocks]

    def per_weight(values: Value) -> Value:
        values = as_type(values, FLOAT32)
        return xp.expand_dims(values, 2) if groups is None else xp.take(values, groups[:K], axis=1)

    def dequantized(columns: slice) -> Value:
        steps = _unpacked(xp, b[columns], bits).astype(FLOAT32)
        if groups is not None:
            steps = steps.reshape(steps.shape[0], blocks * block_size)[:, :K]
        zero = 2 ** (bits - 1) if zeros is None else per_weight(zeros[columns])
        if xp is np:
            steps -= zero
            steps *= per_weight(scales[columns])
        else:
            steps = (steps - zero) * per_weight(scales[columns])
        return steps.reshape(steps.shape[0], math.prod(steps.shape[1:]))[:, :K]

    return dequantized


def _gather_shape(
    data: Info, indices: Info, scales: Info, *_: Info | None, bits: int = 4, gather_axis: int = 0, **__: object
) -> Info:
    if data.dtype is None:
        return Info(scales.dtype)
    shape = (*data.dims[:-1], data.dims[-1] * (8 // bits if data.dtype == UINT8 else 1))
    axis = normal_axis(gather_axis, data.rank)
    return scales.reshaped((*shape[:axis], *indices.dims, *shape[axis + 1 :]))


@microsoft("GatherBlockQuantized", shape=_gather_shape)
def gather_block_quantized(
    xp: XP,
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only the rows that are looked up are dequantized. An index out of range gives zeros."""
    axis = normal_axis(gather_axis, data.ndim)
    blocked = normal_axis(quantize_axis, data.ndim)
    size = data.shape[axis]
    count = math.prod(indices.shape)
    is_packed = data.dtype == UINT8
    refuse("GatherBlockQuantized", **{"indices along packed bytes": is_packed and axis == data.ndim - 1})
    rows = xp.where(indices < 0, indices + size, indices).reshape(count)
    is_inside = (rows >= 0) & (rows < size)
    rows = xp.clip(rows, 0, size - 1)
    steps = xp.take(data, rows, axis=axis)
    steps = (_unpacked(xp, steps, bits) if is_packed else steps).astype(FLOAT32)
    block_size = block_size or (size if axis == blocked else steps.shape[blocked])

    def per_step(values: Value) -> Value:
        chosen = xp.minimum(rows // block_size if axis == blocked else rows, values.shape[axis] - 1)
        values = as_type(xp.take(values, chosen, axis=axis), FLOAT32)
        if axis == blocked or values.shape[blocked] == 1:
            return values
        return spread(xp, values, steps.shape, blocked, block_size)

    if zeros is not None:
        zeros = _unpacked(xp, zeros, bits) if is_packed else zeros
        steps = steps - per_step(zeros[tuple(slice(extent) for extent in scales.shape)])
    elif is_packed:
        steps = steps - 2 ** (bits - 1)
    y = xp.where(is_inside.reshape(count, *(1,) * (data.ndim - axis - 1)), steps * widened(per_step(scales)), 0)
    return as_type(y, scales.dtype).reshape((*y.shape[:axis], *indices.shape, *y.shape[axis + 1 :]))
