"""Random operators. A node with a seed gives the same values on every run; they are NumPy's, not another runtime's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import retyped


def _given_shape(*, shape: Sequence[int], dtype: int = 1, **_: Any) -> Info:
    return Info(dtypes.from_onnx(dtype), tuple(shape))


@operator("RandomNormal", shape=_given_shape, random=True, numpy_only=True)
@operator("RandomNormalLike", shape=retyped, random=True, numpy_only=True)
def normal(
    xp: XP,
    like: Value = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Value:
    noise = _generator(seed).standard_normal(tuple(shape) if like is None else like.shape)
    return (noise * scale + mean).astype(_result_type(like, dtype))


@operator("RandomUniform", shape=_given_shape, random=True, numpy_only=True)
@operator("RandomUniformLike", shape=retyped, random=True, numpy_only=True)
def uniform(
    xp: XP,
    like: Value = None,
    *,
    shape: Sequence[int] = (),
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Value:
    noise = _generator(seed).random(tuple(shape) if like is None else like.shape)
    values = (noise * (high - low) + low).astype(_result_type(like, dtype))
    return np.where(values < high, values, np.array(low, values.dtype))  # rounding may have reached the open end


@operator("Bernoulli", shape=retyped, random=True, numpy_only=True)
def bernoulli(xp: XP, chance: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    return (_generator(seed).random(chance.shape) < chance.astype(np.float64)).astype(_result_type(chance, dtype))


def _multinomial_shape(logits: Info, *, dtype: int = 6, sample_size: int = 1, **_: Any) -> Info:
    return Info(dtypes.from_onnx(dtype), (logits.dims[0], sample_size))


@operator("Multinomial", shape=_multinomial_shape, random=True, numpy_only=True)
def multinomial(xp: XP, logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Value:
    generator = _generator(seed)
    wide = logits.astype(np.float64)
    weights = np.exp(wide - wide.max(1, keepdims=True))
    samples = [generator.choice(len(row), sample_size, p=row / row.sum()) for row in weights]
    return np.array(samples, dtypes.from_onnx(dtype)).reshape(len(logits), sample_size)


def _generator(seed: float | None) -> np.random.Generator:
    return np.random.default_rng(None if seed is None else int(np.float32(seed).view(np.uint32)))


def _result_type(like: Value, dtype: int | None) -> DType:
    if dtype:
        return dtypes.from_onnx(dtype)
    return dtypes.FLOAT32 if like is None else like.dtype
