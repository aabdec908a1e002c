"""How far one result lies from another."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array

# A magnitude this many times the next one is a fill value, such as a mask's, and would hide every error.
_FILL_RATIO = 1000


class Difference(NamedTuple):
    error: float = 0.0
    """For floats, the largest |got - want| / (|want| + the output's magnitude). Otherwise the share that differs."""
    detail: str = ""
    rounded: bool = True
    """Whether these are floats, so that a tolerance applies."""

    def exceeds(self, tolerance: float) -> bool:
        return self.error > (tolerance if self.rounded else 0)


def difference(got: Any, want: Any) -> Difference:
    """Compare tensors, or the sequences, maps and optionals that hold them."""
    if isinstance(want, dict) and isinstance(got, dict) and got.keys() == want.keys():
        got, want = [got[key] for key in want], list(want.values())
    if isinstance(want, list) and isinstance(got, list) and len(got) == len(want):
        parts = map(difference, got, want)
        return max(parts, key=lambda part: (part.exceeds(math.inf), part.error), default=Difference())
    if any(value is None or isinstance(value, list | dict) for value in (got, want)):
        return Difference() if got is want else _unlike(got, want)
    got, want = np.asarray(got), np.asarray(want)
    floats = dtypes.is_float(got.dtype) and dtypes.is_float(want.dtype)
    if got.shape != want.shape or not (floats or got.dtype == want.dtype):
        return _unlike(got, want)
    if not want.size:
        return Difference()
    errors = _relative_errors(got, want) if floats else np.asarray(got != want)
    worst = int(errors.argmax())
    if not errors.flat[worst]:
        return Difference()
    place = [int(index) for index in np.unravel_index(worst, want.shape)]
    example = f"has {got.flat[worst]!s} instead of {want.flat[worst]!s} at {place}"
    if floats:
        return Difference(float(errors.flat[worst]), f"{example} (error {errors.flat[worst]:.2g})")
    return Difference(float(errors.mean()), f"{example} ({errors.sum()} of {want.size} differ)", rounded=False)


def is_all_nan(value: Any) -> bool:
    if not (isinstance(value, np.ndarray) and value.size and dtypes.is_float(value.dtype)):
        return False
    return bool(np.isnan(value).all())


def _relative_errors(got: Array, want: Array) -> Array:
    wide = np.float64 if dtypes.FLOAT64 in (got.dtype, want.dtype) else np.float32
    got, want = got.astype(wide, copy=False), want.astype(wide, copy=False)
    with np.errstate(all="ignore"):
        errors = np.abs(got - want) / np.minimum(np.abs(want) + _magnitude(want), np.finfo(wide).max)
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    return np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))


def _magnitude(values: Array) -> float:
    sizes = np.abs(values[np.isfinite(values)])
    largest = float(sizes.max(initial=0))
    second = float(sizes[sizes < largest].max(initial=0))
    return second if largest > _FILL_RATIO * max(second, 1) and second else largest


def _unlike(got: Any, want: Any) -> Difference:
    return Difference(math.inf, f"is {_kind(got)} instead of {_kind(want)}", rounded=False)


def _kind(value: Any) -> str:
    if isinstance(value, list | dict):
        return f"a {type(value).__name__} of {len(value)}"
    return "absent" if value is None else f"{np.asarray(value).dtype}{list(np.shape(value))}"
