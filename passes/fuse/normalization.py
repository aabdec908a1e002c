"""Normalizations that exporters spell out. They get unit weights here; `norm_weights` folds the real ones in."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnx_opt.passes.analysis.affine import affine, factors, scalar
from onnx_opt.passes.analysis.producers import is_private
from onnx_opt.passes.fuse.matching import FUSED_TYPES, declining, is_close, literal, reduced_axes, refuse
from onnx_opt.passes.fuse.norm_weights import absorb_casts, absorb_weight, fuse_group_normalization
from onnx_opt.passes.simplify.forms import inverse, producer, transpose
from onnx_opt.rewriter import Node, OneOf, Op, Rewriter, RuleSet, Tensor, rule
from onnx_opt.rewriter.ir import dims

# Unit weights larger than this would cost more bytes than the fusion is worth.
_MOST_WEIGHTS = 1 << 15


@dataclass(frozen=True)
class _Mean:
    """`scale` times the mean of `x` over `axes`, plus `shift`."""

    x: Tensor
    axes: tuple[int, ...]
    scale: float = 1.0
    shift: float = 0.0


@dataclass(frozen=True)
class _Spread:
    """sqrt(scale * (m + epsilon)), where m is the variance of `x` or, if not `is_centered`, its mean square."""

    x: Tensor
    axes: tuple[int, ...]
    is_centered: bool
    epsilon: float
    scale: float


@rule(Op(("Mul", "Div"), ..., name="node"), exact=False)
@declining
def fuse_standardization(rw: Rewriter, node: Node) -> Tensor | None:
    """(x - mean) / sqrt(variance + epsilon), or x / sqrt(mean square + epsilon), among any other factors."""
    if node.outputs[0].dtype not in FUSED_TYPES:
        return None
    if node.op == "Div":
        numerator, root = node.inputs[0], producer(rw, node.inputs[1], "Sqrt")
        spread = _spread(rw, root.inputs[0]) if root and is_private(node.inputs[1]) else None
        if spread is None:
            return None
        is_whole = _deviates(rw, numerator, spread) or not is_private(numerator)
        return _standardized(rw, spread, *((1.0, [numerator]) if is_whole else factors(rw, numerator)))
    coefficient, terms = factors(rw, node.outputs[0])
    for term in terms:
        if is_private(term) and (spread := _inverse_spread(rw, term)):
            terms.remove(term)
            return _standardized(rw, spread, coefficient, terms)
    return None


_SHIFT = Op("Mul", "mean", "gain")


@rule(
    OneOf(
        Op("Add", Op("Mul", "x", "gain"), OneOf(Op("Sub", "bias", _SHIFT), Op("Neg", _SHIFT))),
        Op("Sub", Op("Mul", "x", "gain"), _SHIFT),
    ),
    exact=False,
)
@declining
def fuse_distributed_standardization(
    rw: Rewriter, x: Tensor, gain: Tensor, mean: Tensor, bias: Tensor | None = None
) -> Tensor | None:
    """x * gain + (bias - mean * gain), which is how TensorFlow normalizes."""
    if x.dtype not in FUSED_TYPES or (axes := _mean_axes(rw, mean, x)) is None:
        return None
    coefficient, terms = factors(rw, gain)
    for term in terms:
        spread = _inverse_spread(rw, term)
        if spread and spread.is_centered and spread.x is x and spread.axes == axes:
            terms.remove(term)
            result = _times(rw, _normalize(rw, spread), coefficient / math.sqrt(spread.scale), terms)
            return rw.op("Add", result, bias) if bias else result
    return None


def _standardized(rw: Rewriter, spread: _Spread, coefficient: float, terms: list[Tensor]) -> Tensor | None:
    for term in terms:
        if _deviates(rw, term, spread):
            terms.remove(term)
            return _times(rw, _normalize(rw, spread), coefficient / math.sqrt(spread.scale), terms)
    return None


def _times(rw: Rewriter, x: Tensor, coefficient: float, terms: list[Tensor]) -> Tensor:
    if not math.isclose(coefficient, 1, rel_tol=1e-7):
        x = rw.op("Mul", x, literal(coefficient, x))
    for term in terms:
        x = rw.op("Mul", x, term)
    return x


def _normalize(rw: Rewriter, spread: _Spread) -> Tensor:
    x, axes, shape = spread.x, spread.axes, spread.x.info.dims
    sizes = [size for axis in axes if isinstance(size := shape[axis], int)]
    has_weights = len(sizes) == len(axes) and math.prod(sizes) <= _MOST_WEIGHTS
    is_spatial = spread.is_centered and axes == tuple(range(2, len(shape)))
    if is_spatial and isinstance(channels := shape[1], int) and (len(axes) > 1 or not has_weights):
        ones, zeros = np.ones(channels, x.dtype), np.zeros(channels, x.dtype)
        return rw.op("InstanceNormalization", x, ones, zeros, epsilon=spread.epsilon)
    op, since = ("LayerNormalization", 17) if spread.is_centered else ("RMSNormalization", 23)
    if not rw.can_use(since):
        refuse(f"{op} needs opset {since}")
    if not has_weights:
        refuse("the normalized axes are too large, or of unknown size")
    order = [*(axis for axis in range(len(shape)) if axis not in axes), *axes]
    is_trailing = order == sorted(order)
    x = x if is_trailing else rw.op("Transpose", x, perm=order)
    result = rw.op(op, x, np.ones(sizes, x.dtype), axis=-len(axes), epsilon=spread.epsilon, opset=since)
    return result if is_trailing else transpose(rw, result, inverse(order))


def _inverse_spread(rw: Rewriter, tensor: Tensor) -> _Spread | None:
    node = producer(rw, tensor, "Reciprocal", "Div", "Pow")
    if node is None:
        return None
    if node.op == "Pow":
        return _spread(rw, node.inputs[0]) if scalar(node.inputs[1], node.inputs[0]) == -0.5 else None
    divisor = node.inputs[-1]
    root = producer(rw, divisor, "Sqrt") if node.op == "Reciprocal" or scalar(node.inputs[0], divisor) == 1 else None
    return _spread(rw, root.inputs[0]) if root else None


def _spread(rw: Rewriter, radicand: Tensor) -> _Spread | None:
    if mean := _mean(rw, radicand):
        deviation = _squared(rw, mean.x)
        if deviation is None or mean.scale <= 0 or mean.shift < 0:
            return None
        x = _centered(rw, deviation, mean.axes)
        return _Spread(x or deviation, mean.axes, x is not None, mean.shift / mean.scale, mean.scale)
    outer = affine(rw, radicand)
    found = _variance_from_moments(rw, outer.x) if outer.scale > 0 and outer.shift >= 0 else None
    return _Spread(found.x, found.axes, True, outer.shift / outer.scale, outer.scale) if found else None


def _variance_from_moments(rw: Rewriter, tensor: Tensor) -> _Mean | None:
    """The mean of x, if the tensor is mean(x * x) - mean(x) ** 2, perhaps kept from rounding below zero."""
    if floor := producer(rw, tensor, "Relu"):
        tensor = floor.inputs[0]
    elif (floor := producer(rw, tensor, "Max")) and len(floor.inputs) == 2:
        first, second = floor.inputs
        tensor = first if scalar(second, first) == 0 else second if scalar(first, second) == 0 else tensor
    if (difference := producer(rw, tensor, "Sub")) is None:
        return None
    mean, squares = _squared(rw, difference.inputs[1]), _mean(rw, difference.inputs[0])
    x = squares and _squared(rw, squares.x)
    if not (mean and squares and x) or _mean_axes(rw, difference.inputs[0], squares.x) is None:
        return None
    return _Mean(x, squares.axes) if _mean_axes(rw, mean, x) == squares.axes else None


def _deviates(rw: Rewriter, tensor: Tensor, spread: _Spread) -> bool:
    """Whether the tensor is what the spread measures."""
    return (_centered(rw, tensor, spread.axes) if spread.is_centered else tensor) is spread.x


def _centered(rw: Rewriter, tensor: Tensor, axes: tuple[int, ...]) -> Tensor | None:
    """x, if the tensor is x less its mean over these axes."""
    node = producer(rw, tensor, "Sub")
    return node.inputs[0] if node and _mean_axes(rw, node.inputs[1], node.inputs[0]) == axes else None


def _squared(rw: Rewriter, tensor: Tensor) -> Tensor | None:
    if (node := producer(rw, tensor, "Mul", "Pow")) is None:
        return None
    base, other = node.inputs
    return base if (other is base if node.op == "Mul" else scalar(other, base) == 2) else None


def _mean_axes(rw: Rewriter, tensor: Tensor, x: Tensor) -> tuple[int, ...] | None:
    """The axes over which the tensor is the mean of `x`."""
    mean = _mean(rw, tensor)
    return mean.axes if mean and mean.x is x and not mean.shift and is_close(mean.scale, 1, x) else None


def _mean(rw: Rewriter, tensor: Tensor) -> _Mean | None:
    outer = affine(rw, tensor)
    node = producer(rw, outer.x, "ReduceMean", "ReduceSum", "GlobalAveragePool")
    if node is None or (shape := node.inputs[0].shape) is None:
        return None
    axes = tuple(range(2, len(shape))) if node.op == "GlobalAveragePool" else reduced_axes(node)
    if not axes:
        return None
    count = dims.volume(shape[axis] for axis in axes) if node.op == "ReduceSum" else 1
    return _Mean(node.inputs[0], axes, outer.scale * count, outer.shift) if isinstance(count, int) else None


fuse_normalizations = RuleSet(
    "fuse-normalizations",
    "Fuse layer, RMS, instance and group normalization, with their scale and bias.",
    [absorb_weight, fuse_standardization, fuse_distributed_standardization, fuse_group_normalization, absorb_casts],
)
