"""Activation functions."""

import math
from collections.abc import Callable

import numpy as np

from onnx_opt.rewriter.ops.blocks import blockwise
from onnx_opt.rewriter.ops.math.special import erf
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import like_first

# From this many elements on, NumPy's `clip` is faster than its `maximum` with a number: threefold on large arrays.
_WORTH_CLIPPING = 4096


def _is_large_on_host(xp: XP, x: Value) -> bool:
    return xp is np and x.size >= _WORTH_CLIPPING and x.dtype.kind == "f"


@operator("Relu", shape=like_first, pointwise=True, widen=True)
def relu(xp: XP, x: Value) -> Value:
    return x.clip(0, np.inf) if _is_large_on_host(xp, x) else xp.maximum(x, 0)


@operator("Clip", shape=like_first, pointwise=True, widen=True)
def clip(xp: XP, x: Value, min: Value = None, max: Value = None) -> Value:
    if min is not None and max is not None and _is_large_on_host(xp, x):
        return x.clip(*(bound if isinstance(bound, float) else bound.reshape(()) for bound in (min, max)))
    for bound, limit in ((min, xp.maximum), (max, xp.minimum)):
        if bound is not None:
            x = limit(x, bound if isinstance(bound, float) else bound.reshape(()))
    return x


@operator("LeakyRelu", shape=like_first, pointwise=True, widen=True)
def leaky_relu(xp: XP, x: Value, *, alpha: float = 0.01) -> Value:
    if xp is np and 0 < alpha <= 1:  # NumPy's `where` is slow on signs that it cannot predict
        return np.maximum(x, x * alpha)
    return xp.where(x < 0, x * alpha, x)


@operator("PRelu", since=7, shape=like_first, pointwise=True, widen=True)
def prelu(xp: XP, x: Value, slope: Value) -> Value:
    return xp.where(x < 0, x * slope, x)


@operator("ThresholdedRelu", shape=like_first, pointwise=True, widen=True)
def thresholded_relu(xp: XP, x: Value, *, alpha: float = 1.0) -> Value:
    return xp.where(x > alpha, x, 0)


@operator("Elu", shape=like_first, pointwise=True, widen=True)
def elu(xp: XP, x: Value, *, alpha: float = 1.0) -> Value:
    return xp.where(x < 0, alpha * xp.expm1(x), x)


@operator("Selu", shape=like_first, pointwise=True, widen=True)
def selu(xp: XP, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return gamma * elu(xp, x, alpha=alpha)


@operator("Celu", shape=like_first, pointwise=True, widen=True)
def celu(xp: XP, x: Value, *, alpha: float = 1.0) -> Value:
    return xp.maximum(x, 0) + xp.minimum(alpha * xp.expm1(x / alpha), 0)


@operator("Sigmoid", shape=like_first, pointwise=True, widen=True)
def sigmoid(xp: XP, x: Value) -> Value:
    return 1 / (1 + xp.exp(-x))


@operator("HardSigmoid", shape=like_first, pointwise=True, widen=True)
def hard_sigmoid(xp: XP, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    if _is_large_on_host(xp, x):
        y = x * alpha
        y += beta
        return y.clip(0, 1, out=y)
    return xp.minimum(xp.maximum(x * alpha + beta, 0), 1)


@operator("HardSwish", shape=like_first, pointwise=True, widen=True)
def hard_swish(xp: XP, x: Value) -> Value:
    gate = hard_sigmoid(xp, x, alpha=1 / 6)
    return np.multiply(gate, x, out=gate) if _is_large_on_host(xp, x) else x * gate


@operator("Swish", shape=like_first, pointwise=True, widen=True)
def swish(xp: XP, x: Value, *, alpha: float = 1.0) -> Value:
    return x * sigmoid(xp, x * alpha)


@operator("Softplus", shape=like_first, pointwise=True, widen=True)
def softplus(xp: XP, x: Value) -> Value:
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x)))


@operator("Softsign", shape=like_first, pointwise=True, widen=True)
def softsign(xp: XP, x: Value) -> Value:
    return x / (1 + xp.abs(x))


@operator("Mish", shape=like_first, pointwise=True, widen=True)
def mish(xp: XP, x: Value) -> Value:
    return x * xp.tanh(softplus(xp, x))


@operator("Gelu", shape=like_first, pointwise=True, widen=True)
def gelu(xp: XP, x: Value, *, approximate: str = "none") -> Value:
    def formula(x: Value) -> Value:
        if approximate == "tanh":
            return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return 0.5 * x * (1 + erf(xp, x * math.sqrt(0.5)))

    if approximate not in ("none", "tanh"):
        raise ValueError(f"the approximation {approximate!r} is unknown")
    return blockwise(xp, formula, x)


@operator("Shrink", shape=like_first, pointwise=True, widen=True)
def shrink(xp: XP, x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return xp.where(x < -lambd, x + bias, xp.where(x > lambd, x - bias, 0)).astype(x.dtype)


def _tanh(xp: XP, x: Value) -> Value:
    return xp.tanh(x)


def _affine(xp: XP, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


def _scaled_tanh(xp: XP, x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return xp.tanh(x * beta) * alpha


def _parametric_softplus(xp: XP, x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return softplus(xp, x * beta) * alpha


NAMED_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    "affine": (_affine, ("alpha", "beta")),
    "elu": (elu, ("alpha",)),
    "hardsigmoid": (hard_sigmoid, ("alpha", "beta")),
    "leakyrelu": (leaky_relu, ("alpha",)),
    "parametricsoftplus": (_parametric_softplus, ("alpha", "beta")),
    "relu": (relu, ()),
    "scaledtanh": (_scaled_tanh, ("alpha", "beta")),
    "sigmoid": (sigmoid, ()),
    "softplus": (softplus, ()),
    "softsign": (softsign, ()),
    "tanh": (_tanh, ()),
    "thresholdedrelu": (thresholded_relu, ("alpha",)),
}
"""The functions that recurrent and fused operators name in an attribute, in lower case, with their parameters."""
