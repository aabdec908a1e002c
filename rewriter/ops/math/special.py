"""Functions that NumPy lacks."""

import functools
import math

import numpy as np

from onnx_opt.rewriter.ir.dtypes import FLOAT32, FLOAT64, Array
from onnx_opt.rewriter.ops.blocks import blockwise
from onnx_opt.rewriter.ops.registry import XP, Value

# erf(x) = tanh(x * P(x²)) up to 4, where it reaches 1 in float32. A minimax fit; the relative error is under 3e-7.
_ERF_FIT = (5.42157608e-9, 2.75767906e-8, -4.79461232e-6, 8.45966133e-5, -6.14838325e-4, -1.95288085e-4, 0.102769867)
_ERF_SLOPE = 1.12837923
# In float64 it reaches 1 at 6, and is a Taylor series around the nearest multiple of 1/32.
_ERF_END = 6
_ERF_STEPS = 32
_ERF_TERMS = 10


def erf(xp: XP, x: Value) -> Value:
    if xp is not np:
        return xp.erf(x)
    if x.dtype == FLOAT64:
        return blockwise(np, _erf64, x)
    return blockwise(np, _erf32, x.astype(FLOAT32, copy=False)).astype(x.dtype, copy=False)


def _erf32(x: Array) -> Value:
    x = x.clip(-4, 4)
    square = x * x
    total = square * _ERF_FIT[0]
    for coefficient in _ERF_FIT[1:]:
        total += coefficient
        total *= square
    total += _ERF_SLOPE
    total *= x
    return np.tanh(total)


def _erf64(x: Array) -> Value:
    size = np.minimum(np.abs(x), _ERF_END)
    nearest = np.rint(np.fmin(size, _ERF_END) * _ERF_STEPS).astype(np.intp)
    distance = size - nearest / _ERF_STEPS
    total = np.zeros_like(size)
    for coefficients in _erf_series()[::-1]:
        total = total * distance + coefficients[nearest]
    return np.copysign(total, x)


@functools.cache
def _erf_series() -> list[Array]:
    """The Taylor coefficients at every centre. Those of the derivative, a Gaussian, follow a recurrence."""
    centres = np.arange(_ERF_END * _ERF_STEPS + 1) / _ERF_STEPS
    series = [np.array([math.erf(centre) for centre in centres])]
    previous = np.zeros_like(centres)
    current = 2 / math.sqrt(math.pi) * np.exp(-centres * centres)
    for order in range(1, _ERF_TERMS):
        series.append(current / order)
        following = -2 * (centres * current + previous) / order
        previous = current
        current = following
    return series
