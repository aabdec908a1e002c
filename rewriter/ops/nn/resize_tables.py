"""Resizing is separable, so one table of indices and weights for each axis describes all of it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, Array, DType

CROP = "tf_crop_and_resize"
WHOLE_AXIS = (0.0, 1.0)
OPSET_10_ROUNDING = "floor, or ceil when shrinking"

_RADIUS = {"nearest": 0, "linear": 1, "cubic": 2}
_HALF_PIXEL_MODES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn")
_COORDINATE_MODES = (*_HALF_PIXEL_MODES, "align_corners", "asymmetric", CROP)
_ROUNDING_MODES = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", OPSET_10_ROUNDING)
# ONNX Runtime takes a float32 position this close to a half for a half.
_TIE_WIDTH = 1e-6


@dataclass(frozen=True)
class Stretch:
    """What happens to one axis. The scale need not be the ratio of the lengths."""

    axis: int
    old: int
    new: int
    scale: Fraction
    crop: tuple[float, float] = WHOLE_AXIS


@dataclass(frozen=True)
class Table:
    """Output cell i of an axis is the sum over taps t of input[indices[t, i]] * weights[t, i].

    `weights` and `outside` end in axes of length 1, so that they broadcast against the data.
    """

    axis: int
    indices: Array
    """[taps, length], or [length] if each cell is a plain copy."""
    weights: Array | None
    outside: Array | None
    """The cells that take the extrapolation value, if there are any."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The attributes of Resize that say how an axis is sampled."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0
    extrapolation_value: float = 0.0

    def __post_init__(self) -> None:
        for value, known in (
            (self.mode, _RADIUS),
            (self.coordinate_transformation_mode, _COORDINATE_MODES),
            (self.nearest_mode, _ROUNDING_MODES),
        ):
            if value not in known:
                raise UnsupportedError(f"Resize has no mode {value!r}; export the model with a standard one")

    def taps(self, stretch: Stretch) -> int:
        """The most input cells that one output cell reads."""
        return max(2 * math.ceil(_RADIUS[self.mode] / self._narrowing(stretch)), 1)

    def table(self, stretch: Stretch, rank: int, dtype: DType) -> Table | None:
        """The table with weights of `dtype`, or None if the axis stays as it is."""
        exact = self._exact_positions(stretch)
        if self.mode == "nearest" or not stretch.new:
            indices = self._nearest(exact, stretch)
            weights = None
        else:
            # Other runtimes place float32 samples in float32, which shows on axes of a few hundred cells.
            positions = exact if dtype == FLOAT64 else self._float32_positions(stretch)
            if self.antialias:
                positions = (positions + 0.5).astype(FLOAT64) - 0.5  # they round the cell's centre once more
            indices, weights = self._filter(positions.astype(FLOAT64), stretch)
        outside = self._outside(exact, stretch)
        trailing = (1,) * (rank - 1 - stretch.axis)
        if weights is None and not outside.any() and np.array_equal(indices, np.arange(stretch.old)):
            return None
        return Table(
            stretch.axis,
            indices.astype(INT32 if stretch.old <= np.iinfo(INT32).max else INT64),
            None if weights is None else weights.astype(dtype).reshape(*weights.shape, *trailing),
            outside.reshape(-1, *trailing) if outside.any() else None,
        )

    def depends_on_rounding(self, stretch: Stretch) -> bool:
        """Whether positions computed in float32 select other cells than exact ones do."""
        if not stretch.new:
            return False
        exact = self._exact_positions(stretch)
        rounded = self._float32_positions(stretch)
        if not np.array_equal(self._outside(exact, stretch), self._outside(rounded, stretch)):
            return True
        if self.mode != "nearest":
            return False
        if self.nearest_mode.startswith("round"):
            halves = np.floor(rounded) + FLOAT32.type(0.5)
            rounded = np.where(np.abs(rounded - halves) <= _TIE_WIDTH, halves, rounded)
        return not np.array_equal(self._nearest(exact, stretch), self._nearest(rounded.astype(FLOAT64), stretch))

    def _exact_positions(self, stretch: Stretch) -> Array:
        """Where the output cells lie in the input. With a single division, whole and half positions are exact."""
        mode = self.coordinate_transformation_mode
        last = stretch.old - 1
        cells = np.arange(stretch.new, dtype=FLOAT64)
        start, end = stretch.crop
        if stretch.new == 1 and mode in (CROP, "align_corners", "pytorch_half_pixel"):
            return np.array([(start + end) * last / 2 if mode == CROP else 0.0])
        if mode in (CROP, "align_corners"):
            return np.asarray(start * last + cells * (end - start) * last / (stretch.new - 1))
        before, after = {
            "asymmetric": (0, 0),
            "tf_half_pixel_for_nn": (0.5, 0),
            "half_pixel_symmetric": (0.5 - stretch.new / 2, last / 2),
        }.get(mode, (0.5, -0.5))
        positions: Array = (cells + before) * float(stretch.scale.denominator) / float(stretch.scale.numerator) + after
        return positions

    def _float32_positions(self, stretch: Stretch) -> Array:
        """The specification's formulas, step by step in float32."""
        mode = self.coordinate_transformation_mode
        cells = np.arange(stretch.new, dtype=FLOAT32)
        old, new, scale, start, end = np.array([stretch.old, stretch.new, stretch.scale, *stretch.crop], FLOAT32)
        positions: Array
        if stretch.new == 1 and mode in (CROP, "align_corners", "pytorch_half_pixel"):
            positions = cells + ((start + end) * (old - 1) / 2 if mode == CROP else 0)
        elif mode in (CROP, "align_corners"):
            positions = start * (old - 1) + cells * (end - start) * (old - 1) / (new - 1)
        elif mode == "half_pixel_symmetric":
            offset = old / 2 * (1 - new / (scale * old))
            positions = (offset + (cells.astype(FLOAT64) + 0.5) / scale - 0.5).astype(FLOAT32)
        elif mode == "asymmetric":
            positions = cells / scale
        else:
            positions = (cells + 0.5) / scale - (0 if mode == "tf_half_pixel_for_nn" else 0.5)
        return positions

    def _outside(self, positions: Array, stretch: Stretch) -> Array:
        return ((positions < 0) | (positions > stretch.old - 1)) & (self.coordinate_transformation_mode == CROP)

    def _nearest(self, positions: Array, stretch: Stretch) -> Array:
        mode = self.nearest_mode
        if mode == OPSET_10_ROUNDING:
            mode = "ceil" if stretch.scale < 1 else "floor"
        shifted = positions + {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(mode, 0)
        cells: Array = np.ceil(shifted) if mode in ("ceil", "round_prefer_floor") else np.floor(shifted)
        return cells.clip(0, stretch.old - 1)

    def _filter(self, positions: Array, stretch: Stretch) -> tuple[Array, Array | None]:
        taps = self.taps(stretch)
        cells = np.floor(positions) + np.arange(1 - taps // 2, 1 + taps // 2)[:, None]
        weights = self._kernel(np.abs(cells - positions) * self._narrowing(stretch))
        indices = cells.clip(0, stretch.old - 1)
        if self.exclude_outside:
            weights = np.where(indices == cells, weights, 0)
        if self.exclude_outside or self.antialias:
            totals = weights.sum(axis=0)
            weights = weights / np.where(totals == 0, 1, totals)
        used = weights.any(axis=1)
        if used.sum() == 1 and (weights[used] == 1).all():
            return indices[used][0], None
        return (indices[used], weights[used]) if used.any() else (indices, weights)

    def _kernel(self, distances: Array) -> Array:
        if self.mode == "linear":
            return np.where(distances < 1, 1 - distances, 0)
        # Keys' cubic, factored so that it is exactly zero at distances 1 and 2.
        a = self.cubic_coeff_a
        d = np.minimum(distances, 2)
        weights: Array = (d - 1) * np.where(d <= 1, (a + 2) * d * d - d - 1, a * (d - 2) ** 2)
        return weights

    def _narrowing(self, stretch: Stretch) -> float:
        return min(float(stretch.scale), 1.0) if self.antialias and stretch.new else 1.0
