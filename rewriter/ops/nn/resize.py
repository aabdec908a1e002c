"""Resize and its forerunner Upsample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from onnx_opt.rewriter.errors import UnsupportedError
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.rewriter.ir.dims import Dim, Shape
from onnx_opt.rewriter.ir.dtypes import FLOAT32, FLOAT64, Array, DType
from onnx_opt.rewriter.ir.info import Info, NotKnownError
from onnx_opt.rewriter.ops.nn.resize_tables import CROP, OPSET_10_ROUNDING, WHOLE_AXIS, Sampling, Stretch, Table
from onnx_opt.rewriter.ops.registry import XP, Value, operator
from onnx_opt.rewriter.ops.shape_rules import normal_axes

_POLICIES = {"not_larger": min, "not_smaller": max}
# A scale with a denominator up to this multiplies any usual length without rounding, so runtimes agree on the result.
_EXACT_DENOMINATOR = 256
# Past this length, float32 cannot tell an axis's cells apart.
_LONGEST_AXIS = 1 << 24


@dataclass(frozen=True)
class Resizing:
    """What one Resize or Upsample node does, whichever opset's inputs and attributes say it."""

    x: Info
    sampling: Sampling
    shape: Shape
    """The output's."""
    scales: dict[int, Fraction | None]
    """For each axis that the node names; None where it depends on a size that is not known."""
    roi: Info | None
    rounds_size_differently: bool
    """Whether float32 arithmetic gives another output shape."""

    @staticmethod
    def of(x: Info, *inputs: Info | None, opset: int, **attributes: Any) -> Resizing:
        """Raises NotKnownError if the scales are not known, and ValueError if the inputs do not fit."""
        if opset < 11:
            given = inputs[0] if inputs else Info.of(np.array(attributes.pop("scales"), FLOAT32))
            inputs = (None, given)
            attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": OPSET_10_ROUNDING}
        roi, scales, sizes = (None if i is None or i.shape == (0,) else i for i in (*inputs, None, None, None)[:3])
        axes = normal_axes(attributes.pop("axes", range(x.rank)), x.rank)
        if len(set(axes)) < len(axes):
            raise ValueError("an axis is named twice")
        policy = attributes.pop("keep_aspect_ratio_policy", "stretch")
        old = [x.dims[axis] for axis in axes]
        if scales is not None and sizes is None:
            new, ratios, disputed = _by_scales(old, scales.array)
        elif sizes is not None and (scales is None or not dims.is_static(scales.shape)):
            new, ratios, disputed = _by_sizes(old, sizes.elements, policy)
        elif sizes is not None and not dims.is_static(sizes.shape):
            raise NotKnownError
        else:
            raise ValueError("exactly one of scales and sizes must be given")
        lengths = dict(zip(axes, new, strict=True))
        shape = tuple(lengths.get(axis, dim) for axis, dim in enumerate(x.dims))
        return Resizing(x, Sampling(**attributes), shape, dict(zip(axes, ratios, strict=True)), roi, disputed)

    @property
    def working_type(self) -> DType:
        """The type in which cells are weighted and summed."""
        dtype = self.x.dtype
        if dtype is None:
            raise NotKnownError
        if dtype.kind == "c":
            return dtype
        return FLOAT32 if dtypes.is_float(dtype) and dtype != FLOAT64 else FLOAT64

    def stretches(self) -> list[Stretch]:
        """The axes that may change, in the order that keeps intermediate results smallest and copies longest."""
        found = []
        for (axis, scale), crop in zip(self.scales.items(), self._crops(), strict=True):
            old = self.x.dims[axis]
            new = self.shape[axis]
            if scale == 1 and crop == WHOLE_AXIS:
                continue
            if scale is None or not isinstance(old, int) or not isinstance(new, int):
                raise NotKnownError
            found.append(Stretch(axis, old, new, scale, crop))
        return sorted(found, key=lambda stretch: (stretch.scale, -stretch.axis))

    def tables(self) -> list[Table]:
        tables = (self.sampling.table(stretch, self.x.rank, self.working_type) for stretch in self.stretches())
        return [table for table in tables if table]

    def dispute(self) -> str | None:
        """Why ONNX Runtime's result is not the specification's, or None if they agree."""
        sampling = self.sampling
        stretches = self.stretches()
        if self.rounds_size_differently:
            return "the output's size depends on rounding"
        if stretches and sampling.mode != "nearest" and not dtypes.is_float(self.x.dtype):
            return "interpolated integers may be rounded or truncated"
        for stretch in stretches:
            if max(stretch.old, stretch.new) > _LONGEST_AXIS or sampling.depends_on_rounding(stretch):
                return f"which cells are read along axis {stretch.axis} depends on rounding"
            skipped = stretch.scale == 1 or sampling.antialias or self.shape == self.x.shape
            if stretch.old == stretch.new and skipped and sampling.table(stretch, self.x.rank, FLOAT32):
                return f"axis {stretch.axis} keeps its length but not its values"
        return None

    def _crops(self) -> list[tuple[float, float]]:
        count = len(self.scales)
        if self.sampling.coordinate_transformation_mode != CROP:
            return [WHOLE_AXIS] * count
        if self.roi is None or self.roi.array.shape != (2 * count,):
            raise ValueError(f"{CROP} needs a roi of {2 * count} numbers")
        ends = self.roi.array.astype(FLOAT64).tolist()
        if not all(map(math.isfinite, ends)):
            raise ValueError(f"the roi {ends} is not finite")
        return list(zip(ends[:count], ends[count:], strict=True))


def _by_scales(old: Sequence[Dim], scales: Array) -> tuple[list[Dim], Sequence[Fraction | None], bool]:
    if scales.shape != (len(old),) or not (np.isfinite(scales) & (scales > 0)).all():
        raise ValueError(f"expected {len(old)} positive scales, not {scales.tolist()}")
    ratios = [Fraction(scale) for scale in scales.astype(FLOAT64).tolist()]
    new: list[Dim] = []
    disputed = False
    for length, ratio in zip(old, ratios, strict=True):
        exact = isinstance(length, int) or ratio.denominator <= _EXACT_DENOMINATOR
        new.append(length * ratio.numerator // ratio.denominator if exact else dims.unknown())
        disputed |= isinstance(length, int) and ratio != 1 and math.floor(_float32_product(length, ratio)) != new[-1]
    return new, ratios, disputed


def _by_sizes(old: Sequence[Dim], sizes: list[Dim], policy: str) -> tuple[list[Dim], Sequence[Fraction | None], bool]:
    if len(sizes) != len(old) or any(isinstance(size, int) and size < 0 for size in sizes):
        raise ValueError(f"expected {len(old)} sizes that are not negative, not {sizes}")
    ratios = [_ratio(size, length) for size, length in zip(sizes, old, strict=True)]
    if policy == "stretch":
        return sizes, ratios, False
    if policy not in _POLICIES:
        raise UnsupportedError(f"Resize has no aspect ratio policy {policy!r}; export the model with a standard one")
    known = [r for r in ratios if r is not None]
    lengths = [length for length in old if isinstance(length, int)]
    if len(known) < len(old) or len(lengths) < len(old):
        return [dims.unknown() for _ in old], [None] * len(old), False
    ratio = _POLICIES[policy](known)
    new: list[Dim] = [math.floor(length * ratio + Fraction(1, 2)) for length in lengths]
    return new, [ratio] * len(old), new != [math.floor(_float32_product(length, ratio) + 0.5) for length in lengths]


def _ratio(new: Dim, old: Dim) -> Fraction | None:
    if new == old:
        return Fraction(1)
    if old == 0 and isinstance(new, int):
        raise ValueError(f"an empty axis cannot be resized to {new}")
    return Fraction(new, old) if isinstance(new, int) and isinstance(old, int) else None


def _float32_product(length: int, scale: Fraction) -> float:
    return float(np.float32(length) * np.float32(float(scale)))


def _resize_shape(x: Info, *inputs: Info | None, opset: int, **attributes: Any) -> Info:
    try:
        resizing = Resizing.of(x, *inputs, opset=opset, **attributes)
    except NotKnownError:
        return Info.of_rank(x.dtype, x.rank)
    if resizing.rounds_size_differently:  # folding a Shape of it would fix one runtime's answer in the model
        changed = {axis for axis, scale in resizing.scales.items() if scale != 1}
        return x.reshaped([dims.unknown() if axis in changed else dim for axis, dim in enumerate(x.dims)])
    return x.reshaped(resizing.shape)


def _runtimes_agree(x: Info, *inputs: Info | None, opset: int, **attributes: Any) -> bool:
    try:
        return Resizing.of(x, *inputs, opset=opset, **attributes).dispute() is None
    except (ValueError, TypeError, UnsupportedError):
        return False


def _apply(xp: XP, x: Value, parameters: Sequence[Array | None], opset: int, attributes: dict[str, Any]) -> Value:
    infos = (None if parameter is None else Info.of(parameter) for parameter in parameters)
    resizing = Resizing.of(Info(x.dtype, tuple(x.shape)), *infos, opset=opset, **attributes)
    if 0 in resizing.shape:
        return xp.zeros(resizing.shape, x.dtype)
    tables = resizing.tables()
    weighted = any(table.weights is not None for table in tables)
    y = x.astype(resizing.working_type) if weighted and x.dtype != resizing.working_type else x
    for table in tables:
        y = xp.take(y, xp.asarray(table.indices), axis=table.axis)
        if table.weights is not None:
            y = xp.sum(y * xp.asarray(table.weights), axis=table.axis)
    for table in tables:
        if table.outside is not None:
            fill = np.array(resizing.sampling.extrapolation_value).astype(y.dtype)
            y = xp.where(xp.asarray(table.outside), xp.asarray(fill), y)
    if y.dtype == x.dtype:
        return y
    if dtypes.is_integer(x.dtype):
        limits = np.iinfo(x.dtype)
        y = xp.clip(xp.rint(y), float(limits.min), math.nextafter(float(limits.max + 1), 0))
    return y.astype(x.dtype)


@operator("Resize", since=11, shape=_resize_shape, host=("roi", "scales", "sizes"), foldable=_runtimes_agree)
def resize(
    xp: XP,
    x: Value,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    opset: int,
    **attributes: Any,
) -> Value:
    return _apply(xp, x, (roi, scales, sizes), opset, attributes)


@operator("Resize", since=10, shape=_resize_shape, host=("scales",), foldable=_runtimes_agree)
@operator("Upsample", since=7, shape=_resize_shape, host=("scales",), foldable=_runtimes_agree)
def upsample(xp: XP, x: Value, scales: Array | Sequence[float], *, mode: str = "nearest") -> Value:
    return _apply(xp, x, (np.asarray(scales, FLOAT32),), 10, {"mode": mode})
