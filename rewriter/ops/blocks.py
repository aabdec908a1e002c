"""Formulas of many steps, run on the host a block at a time so that their temporaries stay in cache."""

import math
from collections.abc import Callable

import numpy as np

from onnx_opt.rewriter.ops.registry import XP, Value

_BLOCK = 1 << 16


def blockwise(xp: XP, function: Callable[[Value], Value], x: Value, *, whole: int = 0) -> Value:
    """`function(x)`, which keeps the shape and mixes elements only along the last `whole` axes."""
    if xp is not np or x.size <= _BLOCK or whole >= x.ndim:
        return function(x)
    rows = x.reshape(-1, *x.shape[x.ndim - whole :])
    step = max(1, _BLOCK // math.prod(rows.shape[1:]))
    first = function(rows[:step])
    y = np.empty(rows.shape, first.dtype)
    y[:step] = first
    for start in range(step, len(rows), step):
        y[start : start + step] = function(rows[start : start + step])
    return y.reshape(x.shape)
