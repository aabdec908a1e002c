"""Normalizations. Statistics are taken in float32 or wider, whatever `stash_type` allows."""

import functools
import math
from collections.abc import Sequence

from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.info import Info
from onnx_opt.rewriter.ops.blocks import blockwise
from onnx_opt.rewriter.ops.nn.convolutions import per_channel
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import like_first, normal_axes, normal_axis
from onnx_opt.rewriter.ops.tensor.casts import as_type, widened


def moments(xp: XP, x: Value, axes: tuple[int, ...]) -> tuple[Value, Value, Value]:
    """`x` less its mean, the mean and the variance."""
    mean = xp.mean(x, axis=axes, keepdims=True)
    centered = x - mean
    return centered, mean, xp.mean(centered * centered, axis=axes, keepdims=True)


def _affine(x: Value, scale: Value, bias: Value) -> Value:
    return x * widened(scale) if bias is None else x * widened(scale) + widened(bias)


def _trailing_axes(x: Value, axis: int) -> tuple[int, ...]:
    return tuple(range(normal_axis(axis, x.ndim), x.ndim))


def _statistic(x: Info, axis: int, stash_type: int) -> Info:
    kept = x.dims[: normal_axis(axis, x.rank)]
    return Info(dtypes.from_onnx(stash_type), (*kept, *(1,) * (x.rank - len(kept))))


def _batch_shape(x: Info, scale: Info, bias: Info, mean: Info, variance: Info, **_: object) -> tuple[Info, ...]:
    return like_first(x), like_first(mean), like_first(variance)


@operator("BatchNormalization", since=7, shape=_batch_shape)
def batch_normalization(
    xp: XP,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    opset: int,
    outputs: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    def spread(values: Value) -> Value:
        return per_channel(widened(values), x.ndim) if spatial else widened(values)

    def running(old: Value, new: Value) -> Value:
        return as_type(widened(old) * momentum + new.reshape(old.shape) * (1 - momentum), old.dtype)

    if opset < 14 and outputs > 1:
        raise UnsupportedError("BatchNormalization cannot train before opset 14; export the model for inference")
    if not training_mode:
        factor = spread(scale) / xp.sqrt(spread(variance) + epsilon)
        return as_type((widened(x) - spread(mean)) * factor + spread(bias), x.dtype)
    centered, batch_mean, batch_variance = moments(xp, widened(x), (0, *range(2, x.ndim)))
    y = centered * (spread(scale) / xp.sqrt(batch_variance + epsilon)) + spread(bias)
    return as_type(y, x.dtype), running(mean, batch_mean), running(variance, batch_variance)


def _layer_shape(x: Info, *_: Info | None, axis: int = -1, stash_type: int = 1, **__: object) -> tuple[Info, ...]:
    if x.shape is None:
        return (like_first(x),)
    return like_first(x), _statistic(x, axis, stash_type), _statistic(x, axis, stash_type)


@operator("LayerNormalization", shape=_layer_shape)
def layer_normalization(
    xp: XP,
    x: Value,
    scale: Value,
    bias: Value = None,
    *,
    outputs: int = 1,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    def formula(rows: Value) -> tuple[Value, Value, Value]:
        centered, mean, variance = moments(xp, widened(rows), _trailing_axes(rows, -whole))
        inverse = 1 / xp.sqrt(variance + epsilon)
        return as_type(_affine(centered * inverse, scale, bias), x.dtype), mean, inverse

    whole = len(_trailing_axes(x, axis))
    stash = dtypes.from_onnx(stash_type)
    if outputs == 1 and all(values is None or values.ndim <= whole for values in (scale, bias)):
        return blockwise(xp, lambda rows: formula(rows)[0], x, whole=whole)
    y, mean, inverse = formula(x)
    return y if outputs == 1 else (y, as_type(mean, stash), as_type(inverse, stash))


def _rms_shape(x: Info, scale: Info, *, axis: int = -1, stash_type: int = 1, **_: object) -> tuple[Info, ...]:
    y = Info(scale.dtype, x.shape)
    return (y,) if x.shape is None else (y, _statistic(x, axis, stash_type))


@operator("SimplifiedLayerNormalization", shape=_rms_shape)
@operator("RMSNormalization", shape=_rms_shape)
def rms_normalization(
    xp: XP, x: Value, scale: Value, *, outputs: int = 1, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    x = widened(x)
    inverse = 1 / xp.sqrt(xp.mean(x * x, axis=_trailing_axes(x, axis), keepdims=True) + epsilon)
    y = as_type(x * inverse * widened(scale), scale.dtype)
    return y if outputs == 1 else (y, as_type(inverse, dtypes.from_onnx(stash_type)))


@operator("InstanceNormalization", since=6, shape=like_first, widen=True)
def instance_normalization(xp: XP, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    centered, _, variance = moments(xp, x, tuple(range(2, x.ndim)))
    return centered * (per_channel(scale, x.ndim) / xp.sqrt(variance + epsilon)) + per_channel(bias, x.ndim)


@operator("GroupNormalization", shape=like_first, widen=True)
def group_normalization(
    xp: XP, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """`scale` and `bias` have one entry for each group before opset 21, and one for each channel since."""
    grouped = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups, math.prod(x.shape[2:]))
    centered, _, variance = moments(xp, grouped, (2, 3))
    scale, bias = (values.reshape(num_groups, values.shape[0] // num_groups, 1) for values in (scale, bias))
    return (centered * (scale / xp.sqrt(variance + epsilon)) + bias).reshape(x.shape)


@operator("MeanVarianceNormalization", shape=like_first, widen=True)
def mean_variance_normalization(xp: XP, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    centered, _, variance = moments(xp, x, normal_axes(axes or range(x.ndim), x.ndim))
    return centered / (xp.sqrt(variance) + epsilon)


@operator("LpNormalization", shape=like_first, widen=True)
def lp_normalization(xp: XP, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}")
    total = xp.sum(xp.abs(x) if p == 1 else x * x, axis=normal_axis(axis, x.ndim), keepdims=True)
    return xp.where(total == 0, 0, x / (total if p == 1 else xp.sqrt(total)))


@operator("LRN", shape=like_first, widen=True)
def local_response_normalization(
    xp: XP, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    squares = xp.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2)] + [(0, 0)] * (x.ndim - 2))
    total = functools.reduce(xp.add, (squares[:, start : start + x.shape[1]] for start in range(size)))
    return x / (bias + alpha / size * total) ** beta
