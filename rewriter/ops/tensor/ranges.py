"""Range."""

import math

import numpy as np

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dtypes import Array, DType
from onnx_opt.rewriter.ir.info import TRACKED_ELEMENTS, Info
from onnx_opt.rewriter.ops.registry import XP, Value, operator

# How far a running sum may drift from start + i * delta, relative to the largest element, and still count as rounding.
_DRIFT = 1e-5
# Past this many elements, float32 cannot even count them.
_LONGEST_FLOAT_RANGE = 1 << 24


def _length(start: Array, limit: Array, delta: Array) -> int:
    first = start.item()
    end = limit.item()
    step = delta.item()
    if step == 0:
        raise ValueError("the step is zero")
    if dtypes.is_integer(start.dtype):
        return max(-((int(first) - int(end)) // int(step)), 0)
    steps = (float(end) - float(first)) / float(step)
    if not math.isfinite(steps):
        raise ValueError(f"there is no finite number of steps of {step} from {first} to {end}")
    return max(math.ceil(steps), 0)


def _working_type(dtype: DType, stash_type: int) -> DType:
    return dtypes.from_onnx(stash_type) if dtypes.is_float(dtype) and dtype.itemsize < 4 else dtype


def _range_shape(start: Info, limit: Info, delta: Info, **_: object) -> Info:
    if start.is_constant and limit.is_constant and delta.is_constant:
        return Info(start.dtype, (_length(start.array, limit.array, delta.array),))
    dtype = start.dtype
    if start.value is None or limit.value is None or not delta.is_constant or not dtypes.is_integer(dtype):
        return Info.of_rank(dtype, 1)
    (first,) = start.elements
    (end,) = limit.elements
    step = int(delta.array.item())
    if step == 0:
        raise ValueError("the step is zero")
    length = dims.maximum(dims.ceil_div(end - first if step > 0 else first - end, abs(step)), 0)
    if dtype is not None and isinstance(length, int) and length <= TRACKED_ELEMENTS:
        return Info.holding([first + index * step for index in range(length)], dtype)
    return Info(dtype, (length,))


def _runtimes_agree(start: Info, limit: Info, delta: Info, *, stash_type: int = 1) -> bool:
    """ONNX Runtime adds the step again and again, so a long float range drifts from the specification's."""
    if not dtypes.is_float(start.dtype):
        return True
    try:
        length = _length(start.array, limit.array, delta.array)
    except ValueError:
        return False
    if length > _LONGEST_FLOAT_RANGE:
        return False
    first, step = (x.array.astype(_working_type(x.array.dtype, stash_type)) for x in (start, delta))
    specified = first.item() + np.arange(length) * step.item()
    addends = np.full(length, step.item(), step.dtype)
    addends[:1] = first.item()
    drift = np.abs(np.cumsum(addends) - specified).max(initial=0)
    return bool(drift <= _DRIFT * np.abs(specified).max(initial=0))


@operator("Range", since=11, shape=_range_shape, host=("start", "limit", "delta"), foldable=_runtimes_agree)
def arithmetic_range(xp: XP, start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Value:
    working = _working_type(start.dtype, stash_type)
    steps = xp.arange(_length(start, limit, delta)).astype(working)
    return (steps * delta.astype(working).item() + start.astype(working).item()).astype(start.dtype)
