"""Running sums and products."""

from __future__ import annotations

import numpy as np

from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import like_first, normal_axis


def _running(name: str, function: str, neutral: int) -> None:
    @operator(name, shape=like_first, host=["axis"], widen=True)
    def compute(xp: XP, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        along = normal_axis(int(axis.item()), x.ndim)
        before = (slice(None),) * along
        direction = (*before, slice(None, None, -1 if reverse else 1))
        x = x[direction]
        if exclusive and x.size:
            start = xp.full((*x.shape[:along], 1, *x.shape[along + 1 :]), neutral, x.dtype)
            x = xp.concatenate([start, x[(*before, slice(-1))]], along)
        return getattr(xp, function)(x, axis=along, dtype=x.dtype)[direction]


_running("CumSum", "cumsum", 0)
_running("CumProd", "cumprod", 1)


@operator("LogCumSumExp", shape=like_first, widen=True)
def log_cum_sum_exp(xp: XP, x: Value, *, axis: int = 0) -> Value:
    if xp is np:
        return np.logaddexp.accumulate(x.astype(np.float64), axis).astype(x.dtype)
    y = xp.moveaxis(x, axis, 0)
    span = 1
    while span < y.shape[0]:
        y = xp.concatenate([y[:span], xp.logaddexp(y[:-span], y[span:])])
        span = 2 * span
    return xp.moveaxis(y, 0, axis)
