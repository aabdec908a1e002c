"""Conversions between element types."""

import ml_dtypes
import numpy as np

from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dtypes import Array, DType
from onnx_opt.rewriter.ir.info import Info, NotKnownError
from onnx_opt.rewriter.ops.registry import XP, Value, operator

_EXPONENT_ONLY = np.dtype(ml_dtypes.float8_e8m0fnu)


def widened(x: Value) -> Value:
    """A float narrower than 32 bits as float32, and anything else as it is."""
    return x.astype(dtypes.FLOAT32) if x.dtype.itemsize < 4 and dtypes.is_float(x.dtype) else x


def as_type(x: Value, dtype: DType) -> Value:
    """`astype` without its copy."""
    return x if x.dtype == dtype else x.astype(dtype)


def to_small_float(xp: XP, x: Value, dtype: DType, *, saturate: int, opset: int) -> Value:
    """Round a wide float to a type of 8 bits or fewer."""
    if not saturate:
        return x.astype(dtype)
    largest = float(dtypes.limits(dtype).max)
    clipped = xp.clip(x, -largest, largest)
    if opset < 24 and dtype.name.endswith("fnuz"):
        clipped = xp.where(xp.isinf(x), np.nan, clipped)
    return clipped.astype(dtype)


def _cast_shape(x: Info, *, to: int, **_: object) -> Info:
    return _converted(x, dtypes.from_onnx(to))


def _cast_like_shape(x: Info, target: Info, **_: object) -> Info:
    return _converted(x, target.dtype)


def _converted(x: Info, dtype: DType | None) -> Info:
    """Symbolic sizes stay known through int32 and int64, in which exporters do their shape arithmetic."""
    if x.value is None or x.is_constant or dtype is None or dtype not in (dtypes.INT32, dtypes.INT64):
        return Info(dtype, x.shape)
    fits = dtype == dtypes.INT64 or all(abs(dims.bounds(element)[0]) < 2**31 for element in x.elements)
    return Info(dtype, x.shape, x.value if fits and dtypes.is_integer(x.dtype) else None)


def _runtimes_agree(source: DType | None, target: DType | None) -> bool:
    """They print floats differently, and some round a float to a packed integer where others truncate."""
    if source is None or target is None:
        raise NotKnownError
    if target == dtypes.STRING:
        return not dtypes.is_float(source)
    packed = dtypes.is_integer(target) and dtypes.bits(target) < 8
    return target != _EXPONENT_ONLY and not (packed and dtypes.is_float(source))


def _cast_foldable(x: Info, *, to: int, **_: object) -> bool:
    return _runtimes_agree(x.dtype, dtypes.from_onnx(to))


def _cast_like_foldable(x: Info, target: Info, **_: object) -> bool:
    return _runtimes_agree(x.dtype, target.dtype)


@operator("Cast", since=6, shape=_cast_shape, pointwise=True, foldable=_cast_foldable)
def cast(xp: XP, x: Value, *, to: int, opset: int, saturate: int = 1, round_mode: str = "up") -> Value:
    dtype = dtypes.from_onnx(to)
    if x.dtype == dtype:
        return x
    if dtype == dtypes.STRING:
        return _printed(x)
    if x.dtype.kind in "OU":
        x = _parsed(x, dtype)
    elif _is_small(x.dtype) or (_is_small(dtype) and x.dtype == dtypes.BFLOAT16):
        x = x.astype(dtypes.FLOAT32 if dtypes.is_float(x.dtype) else dtypes.INT32)  # few of these convert directly
    if dtype == _EXPONENT_ONLY:
        return _power_of_two(x, saturate, round_mode)
    if _is_small(dtype) and dtypes.is_float(dtype):
        wide = widened(x) if dtypes.is_float(x.dtype) else x.astype(dtypes.FLOAT32)
        return to_small_float(xp, wide, dtype, saturate=saturate, opset=opset)
    return x.astype(dtype)


@operator("CastLike", shape=_cast_like_shape, foldable=_cast_like_foldable)
def cast_like(xp: XP, x: Value, target: Value, *, opset: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(xp, x, to=dtypes.to_onnx(target.dtype), opset=opset, saturate=saturate, round_mode=round_mode)


def _is_small(dtype: DType) -> bool:
    """Whether this is one of the types of 8 bits or fewer that ml_dtypes adds."""
    return dtype.itemsize == 1 and dtype not in (dtypes.BOOL, dtypes.INT8, dtypes.UINT8)


def _power_of_two(x: Array, saturate: int, round_mode: str) -> Array:
    thresholds = {"up": np.nextafter(0.5, 1), "nearest": 0.75, "down": 1}
    if round_mode not in thresholds:
        raise ValueError(f"round_mode {round_mode!r} is unknown")
    size = np.abs(x.astype(dtypes.FLOAT64))
    clipped = np.clip(size, 2.0**-127, 2.0**127)
    fraction, exponent = np.frexp(clipped)
    is_number = ~np.isnan(size) if saturate else clipped == size
    codes = np.where(is_number, exponent + 126 + (fraction >= thresholds[round_mode]), 255)
    return np.asarray(codes.astype(dtypes.UINT8).view(_EXPONENT_ONLY))


def _printed(x: Array) -> Array:
    if x.dtype.kind == "U":
        return x.astype(dtypes.STRING)
    if dtypes.is_float(x.dtype):
        special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
        texts = (np.format_float_positional(number, trim="-") for number in widened(x).flat)
        return np.array([special.get(text, text) for text in texts], dtypes.STRING).reshape(x.shape)
    return np.array([str(int(number)) for number in x.flat], dtypes.STRING).reshape(x.shape)


def _parsed(x: Array, dtype: DType) -> Array:
    if not dtypes.is_integer(dtype):
        return np.array([float(text) for text in x.flat], dtypes.FLOAT64).reshape(x.shape)
    whole = [int(text) if text.strip().lstrip("+-").isdigit() else int(float(text)) for text in x.flat]
    return np.array([number % 2**64 for number in whole], np.uint64).view(dtypes.INT64).reshape(x.shape)
