"""Rounds weights so that the layer's output, not the weight, errs least.

Inputs are rounded one at a time, the strongest first, and each one's error is made up for by those still to come.
This is GPTQ (Frantar et al., 2022) in its LDL form (Chee et al., 2023), which needs no matrix inverse.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnx_opt.passes.quantize.calibration.statistics import Moments
from onnx_opt.passes.quantize.formats.grids import UINT4, Grid, Int4Grid
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array

_BATCH = 64
_CHUNK_ELEMENTS, _PLAIN_CHUNK_ELEMENTS = 1 << 22, 1 << 18
# Correlations are trusted less the fewer rows there were for each input.
_DAMPING, _DAMPING_WHEN_SCARCE = 0.01, 0.3
_MEASURED_OUTPUTS = 128


@dataclass(frozen=True)
class Feedback:
    """The factors of the inputs' covariance L D Lᵀ, with the inputs in `order`."""

    order: Array
    lower: Array
    """L, with a unit diagonal."""
    residual: Array
    """D, in the inputs' own order: how much of each input's rounding error nothing can make up for."""

    @staticmethod
    def of(moments: Moments, strength: Array, *, centred: bool) -> Feedback | None:
        """`centred` says that the bias takes up the mean error. None if there is no covariance."""
        if moments.scatter is None:
            return None
        order = np.argsort(strength.mean(0), kind="stable")
        matrix = moments.scatter.take(order, 1).take(order, 2).astype(np.float64)
        variance = moments.squares[:, order]
        # Inputs that stayed still during calibration may move later, so their weights must not drift.
        floor = np.maximum(np.median(variance, axis=1, keepdims=True), 1e-6 * variance.mean(1, keepdims=True))
        if not centred:
            mean = moments.mean[:, order] * np.sqrt(moments.count)
            matrix += mean[:, :, None] * mean[:, None]
            floor += 1e-6 * (mean**2).mean(1, keepdims=True)
        diagonal = np.arange(len(order))
        damping = _DAMPING + _DAMPING_WHEN_SCARCE * len(order) / moments.count
        matrix[:, diagonal, diagonal] += damping * (variance + floor) + 1e-30
        try:
            lower = np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            return None
        pivots = lower[:, diagonal, diagonal]
        lower /= pivots[:, None]
        return Feedback(order, lower.astype(FLOAT32), pivots[:, np.argsort(order)] ** 2 / moments.count)

    def rescale(self, factor: Array) -> None:
        """Describe the inputs times `factor` instead."""
        ordered = factor[self.order].astype(FLOAT32)
        self.lower[...] *= ordered[:, None]
        self.lower[...] /= ordered


@dataclass(frozen=True, eq=False)
class Rounded:
    """A quantized weight, as [groups, inputs, outputs]."""

    format: str
    codes: Array
    scale: Array
    zero_point: Array | None
    mean_error: Array
    """What each output loses on average, which its bias makes up for."""

    def sample(self, columns: slice) -> Array:
        """Some outputs' weights as real numbers."""
        levels = self.codes[..., columns].astype(FLOAT32)
        scale = self.scale if self.scale.size == 1 else self.scale[..., columns]
        if self.zero_point is not None:
            block = levels.shape[1] // scale.shape[1]
            levels, scale = (
                levels - self.zero_point[..., columns].astype(FLOAT32).repeat(block, 1),
                scale.repeat(block, 1),
            )
        return np.asarray(levels * scale)


def round_weight(
    weight: Array,
    fit: Callable[[Array, slice], Grid],
    *,
    feedback: Feedback | None = None,
    mean: Array | None = None,
    factor: Array | None = None,
) -> Rounded:
    """Round a few outputs at a time, each set on the grid that `fit` gives for it.

    If the inputs get multiplied by `factor`, the weight is divided by it; `feedback` and `mean` describe them after.
    """
    groups, inputs, outputs = weight.shape
    width = max((_CHUNK_ELEMENTS if feedback else _PLAIN_CHUNK_ELEMENTS) // (groups * inputs), 64)
    grids, codes, mean_error = [], [], np.zeros((groups, outputs), FLOAT32)
    for start in range(0, outputs, width):
        columns = slice(start, start + width)
        part = np.ascontiguousarray(weight[..., columns] if factor is None else weight[..., columns] / factor[:, None])
        grid = fit(part, columns)
        levels = _compensated(part, grid, feedback) if feedback else grid.round(part / grid.steps())
        if mean is not None:
            mean_error[:, columns] = (mean.astype(FLOAT32)[:, None] @ (part - levels * grid.steps()))[:, 0]
        grids.append(grid)
        codes.append(grid.codes(levels))
    scale = grids[0].scale if grids[0].name == "fp8" else np.concatenate([grid.scale for grid in grids], 2)
    zero_points = [grid.zero_point.astype(np.uint8) for grid in grids if isinstance(grid, Int4Grid)]
    zero_point = np.concatenate(zero_points, 2).view(UINT4) if zero_points else None
    return Rounded(grids[0].name, np.concatenate(codes, 2), scale, zero_point, mean_error.ravel())


def measured_outputs(weight: Array) -> slice:
    """Enough of a weight's outputs to estimate an error from."""
    return slice(None, None, -(-weight.shape[2] // _MEASURED_OUTPUTS))


def output_power(weight: Array, moments: Moments | None) -> float:
    """The summed variance of the outputs; without data, as if the inputs were white noise."""
    if moments is None:
        return float(np.square(weight, dtype=np.float64).sum())
    if moments.scatter is None:
        return float((np.square(weight) * moments.variance[..., None]).sum())
    return float(((moments.scatter @ weight) * weight).sum(dtype=np.float64) / moments.count)


def _compensated(weight: Array, grid: Grid, feedback: Feedback) -> Array:
    order, lower = feedback.order, feedback.lower
    ordered, levels, errors = weight[:, order], np.zeros_like(weight), np.empty_like(weight)
    for end in range(len(order), 0, -_BATCH):
        start = max(end - _BATCH, 0)
        targets = ordered[:, start:end] + lower[:, end:, start:end].swapaxes(1, 2) @ errors[:, end:]
        within = np.ascontiguousarray(lower[:, start:end, start:end].swapaxes(1, 2))
        for row in range(end - 1, start - 1, -1):
            local = row - start
            owed = within[:, local : local + 1, local + 1 :] @ errors[:, row + 1 : end]
            errors[:, row] = ordered[:, row] - grid.round_row(order[row], targets[:, local] + owed[:, 0], levels)
    return levels
