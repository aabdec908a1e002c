"""Functions that NumPy lacks."""

import math

import numpy as np

from onnx_opt.rewriter.ops.registry import XP, Value


def erf(xp: XP, x: Value) -> Value:
    if xp is not np:
        return xp.erf(x)
    return np.vectorize(math.erf, otypes=[np.float64])(x).astype(x.dtype)
