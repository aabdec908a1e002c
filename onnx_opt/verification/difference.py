"""How far one result lies from another, with each part of it judged on its own scale."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array

# Magnitudes this far above all the others, and above 1, are of another kind: a mask's fill, or pixels beside a score.
_GAP = 64
# A row, a column or a channel is a part of its own if it is this many times smaller than the whole.
_PART_RATIO = 8
# With fewer elements that are not zero, a slice may be small by chance.
_FEWEST_IN_PART = 8
_RUN_LENGTH = 32
SMALLEST_SCALE = 4e-3
"""Beside values of 1, runtimes keep no finer scale: their Sigmoid is right only to a few steps of float32 at 1."""


class Difference(NamedTuple):
    error: float = 0.0
    """For floats, the largest |got - want| / (|want| + its part's scale). Otherwise the share that differs."""
    detail: str = ""
    rounded: bool = True
    """Whether these are floats, so that a tolerance applies."""
    by_level: tuple[float, ...] = ()
    """The error among the parts of the largest scale, among those 8 times smaller, and so on."""

    def exceeds(self, tolerance: float) -> bool:
        return self.error > (tolerance if self.rounded else 0)

    def at_level(self, level: int) -> float:
        levels = self.by_level or (self.error,)
        return levels[level] if level < len(levels) else 0


def difference(got: Any, want: Any, *, least_scale: float = 0) -> Difference:
    """Compare tensors, or the sequences, maps and optionals that hold them."""
    if isinstance(want, dict) and isinstance(got, dict) and got.keys() == want.keys():
        got = [got[key] for key in want]
        want = list(want.values())
    if isinstance(want, list) and isinstance(got, list) and len(got) == len(want):
        parts = map(difference, got, want)
        return max(parts, key=lambda part: (part.exceeds(math.inf), part.error), default=Difference())
    if any(value is None or isinstance(value, list | dict) for value in (got, want)):
        return Difference() if got is want else _unlike(got, want)
    got = np.asarray(got)
    want = np.asarray(want)
    floats = dtypes.is_float(got.dtype) and dtypes.is_float(want.dtype)
    if got.shape != want.shape or not (floats or got.dtype == want.dtype):
        return _unlike(got, want)
    differs = np.asarray(got != want)
    if not differs.any():
        return Difference()
    if floats:
        return _float_difference(got, want, least_scale)
    example = _example(got, want, int(differs.argmax()))
    return Difference(float(differs.mean()), f"{example} ({differs.sum()} of {want.size} differ)", rounded=False)


def is_float_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and dtypes.is_float(value.dtype)


def is_all_nan(value: Any) -> bool:
    return is_float_array(value) and value.size > 0 and bool(np.isnan(value).all())


def _float_difference(got: Array, want: Array, least_scale: float) -> Difference:
    wide = np.float64 if dtypes.FLOAT64 in (got.dtype, want.dtype) else np.float32
    ours = np.atleast_1d(got.astype(wide, copy=False))
    theirs = np.atleast_1d(want.astype(wide, copy=False))
    sizes = np.nan_to_num(np.abs(theirs), copy=False, posinf=0)
    scales = np.maximum(_scales(sizes), wide(least_scale))
    with np.errstate(all="ignore"):
        errors = np.abs(ours - theirs)
        sizes += scales
        errors /= np.minimum(sizes, np.finfo(wide).max, out=sizes)
    errors[np.isnan(errors)] = np.inf
    errors[(ours == theirs) | (np.isnan(ours) & np.isnan(theirs))] = 0
    worst = int(errors.argmax())
    error = float(errors.flat[worst])
    if not error:
        return Difference()
    return Difference(error, f"{_example(got, want, worst)} (error {error:.2g})", True, _by_level(errors, scales))


def _scales(sizes: Array) -> Array:
    """The scale of each element, in an array that broadcasts to them."""
    tops = _cluster_tops(sizes)
    ordinary = sizes if len(tops) == 1 else np.where(sizes <= tops[0], sizes, 0)
    scales = np.full((1,) * sizes.ndim, tops[0], sizes.dtype)
    floor = SMALLEST_SCALE * min(tops[0], 1)
    for peaks, counts in _slices(ordinary):
        is_part = (counts >= _FEWEST_IN_PART) & (peaks < tops[0] / _PART_RATIO)
        if is_part.any():
            scales = np.minimum(scales, np.where(is_part, np.maximum(peaks, floor), tops[0]).astype(sizes.dtype))
    for lower, upper in itertools.pairwise(tops):
        scales = np.where(sizes > lower, sizes.dtype.type(upper), scales)
    return scales


def _cluster_tops(sizes: Array) -> list[float]:
    """The largest magnitude below each wide gap between magnitudes, and then the largest of all."""
    tops = [float(sizes.max())]
    if tops[0] <= _GAP:
        return tops
    exponents = np.unique(np.frexp(sizes[sizes > 0])[1]).tolist()
    for lower, upper in reversed(list(itertools.pairwise(exponents))):
        if 2.0 ** (upper - 1 - max(lower, 0)) >= _GAP:
            tops.insert(0, float(sizes[sizes < 2.0**lower].max()))
    return tops


def _slices(sizes: Array) -> Iterator[tuple[Array, Array]]:
    """Along each axis, the peak of each slice and its number of elements that are not zero. A vector has runs."""
    axes = [axis for axis, length in enumerate(sizes.shape) if length > 1]
    present = sizes > 0
    if len(axes) == 1:
        starts = np.arange(0, sizes.size, _RUN_LENGTH)
        runs = np.maximum.reduceat(sizes.ravel(), starts), np.add.reduceat(present.ravel(), starts, dtype=np.int64)
        peaks, counts = (each.repeat(_RUN_LENGTH)[: sizes.size].reshape(sizes.shape) for each in runs)
        yield peaks, counts
        return
    for axis in axes:
        others = tuple(other for other in range(sizes.ndim) if other != axis)
        yield sizes.max(others, keepdims=True), present.sum(others, keepdims=True)


def _by_level(errors: Array, scales: Array) -> tuple[float, ...]:
    if scales.size == 1:
        return (float(errors.max()),)
    levels = (np.log2(scales.max()) - np.log2(scales)) // math.log2(_PART_RATIO)
    found = [0.0] * (int(levels.max()) + 1)
    for level in np.unique(levels):
        found[int(level)] = float(errors.max(where=levels == level, initial=0))
    return tuple(found)


def _example(got: Array, want: Array, index: int) -> str:
    place = [int(each) for each in np.unravel_index(index, want.shape)]
    return f"has {got.flat[index]!s} instead of {want.flat[index]!s} at {place}"


def _unlike(got: Any, want: Any) -> Difference:
    return Difference(math.inf, f"is {_kind(got)} instead of {_kind(want)}", rounded=False)


def _kind(value: Any) -> str:
    if isinstance(value, list | dict):
        return f"a {type(value).__name__} of {len(value)}"
    return "absent" if value is None else f"{np.asarray(value).dtype}{list(np.shape(value))}"
