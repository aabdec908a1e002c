"""Rounds weights so that the layer's output, not the weight, errs least.

Inputs are rounded one at a time, the strongest first, and each one's error is made up for by those still to come.
This is GPTQ (Frantar et al., 2022) in its LDL form (Chee et al., 2023), which needs no matrix inverse.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnx_opt.passes.quantize.algorithms.feedback import Feedback
from onnx_opt.passes.quantize.calibration.statistics import Moments
from onnx_opt.passes.quantize.formats.grids import INT4, UINT4, Demands, Grid
from onnx_opt.passes.quantize.formats.rounded import Rounded
from onnx_opt.passes.quantize.workspace import HOST, Workspace
from onnx_opt.rewriter.ir.dtypes import FLOAT32, INT8, Array, DType
from onnx_opt.rewriter.ops.registry import Value

_BATCH = 64
# How many weights are rounded together. A GPU pays for each row's launches, so it takes the most.
_PLAIN_CHUNK = 1 << 18
_HOST_CHUNK = 1 << 22
_DEVICE_CHUNK = 1 << 27
_MEASURED_OUTPUTS = 128


def round_weight(
    weight: Array,
    kind: type[Grid],
    demands: Demands | None = None,
    *,
    feedback: Feedback | None = None,
    mean: Array | None = None,
    factor: Array | None = None,
    on: Workspace = HOST,
) -> Rounded:
    """If the inputs get multiplied by `factor`, [groups, inputs], the weight is divided by it.

    `mean` describes the inputs after that, and `feedback` before.
    """
    groups, inputs, outputs = weight.shape
    demands = demands or Demands()
    if kind.has_one_scale:
        peaks = np.maximum(weight.max(2), -weight.min(2))
        demands = replace(demands, peak=float((peaks if factor is None else peaks / factor).max()))
    if feedback and kind.block:
        demands = replace(demands, importance=on.put((feedback.residual / feedback.residual.max()).astype(FLOAT32)))
    chunk = (_HOST_CHUNK if feedback else _PLAIN_CHUNK) if on.is_host else _DEVICE_CHUNK
    width = max(chunk // (groups * inputs), 64)
    lower = feedback.lower(factor) if feedback else None
    codes = np.empty(weight.shape, kind.dtype)
    mean_error = np.zeros((groups, outputs), FLOAT32)
    scales, zero_points = [], []
    for start in range(0, outputs, width):
        columns = slice(start, start + width)
        part = weight[..., columns] if factor is None else weight[..., columns] / factor[..., None]
        part = on.put(np.ascontiguousarray(part, FLOAT32))
        least = None if demands.least_scale is None else on.put(demands.least_scale[:, columns])
        grid = kind.fit(part, replace(demands, least_scale=least), on.xp)
        levels = _compensated(part, grid, feedback.order, lower, on) if feedback else grid.round(part / grid.steps())
        if mean is not None:
            lost = on.put(mean.astype(FLOAT32))[:, None] @ (part - levels * grid.steps())
            mean_error[:, columns] = on.get(lost)[:, 0]
        codes[..., columns] = _as_stored(on.get(grid.codes(levels)), kind.dtype)
        scales.append(on.get(grid.scale).astype(demands.scale_type if kind.block else FLOAT32))
        if grid.zero_point is not None:
            zero_points.append(_as_stored(on.get(grid.zero_point), kind.dtype))
    scale = scales[0] if kind.has_one_scale else np.concatenate(scales, 2)
    return Rounded(kind, codes, scale, np.concatenate(zero_points, 2) if zero_points else None, mean_error.ravel())


def measured_outputs(weight: Array) -> slice:
    """Enough of a weight's outputs to estimate an error from."""
    return slice(None, None, -(-weight.shape[2] // _MEASURED_OUTPUTS))


def output_power(weight: Array, moments: Moments | None, on: Workspace = HOST) -> Array:
    """The variance of each output, as [groups, outputs]; without data, as if the inputs were white noise."""
    if moments is None:
        return np.asarray(np.square(weight, dtype=np.float64).sum(1))
    if moments.scatter is None:
        return np.asarray((np.square(weight) * moments.variance[..., None]).sum(1))
    weight = weight.astype(FLOAT32, copy=False)
    return np.asarray(np.maximum((on.matmul(moments.scatter, weight) * weight).sum(1, np.float64), 0) / moments.count)


def _as_stored(numbers: Array, dtype: DType) -> Array:
    if dtype in (INT4, UINT4):  # each takes the low half of a byte; a direct conversion is much slower
        return np.asarray((numbers.astype(INT8) & 15).view(dtype))
    return numbers.astype(dtype)


def _compensated(weight: Value, grid: Grid, order: Array, lower: Value, on: Workspace) -> Value:
    ordered = weight[:, on.put(order)]
    levels = on.xp.zeros_like(weight)
    errors = on.xp.empty_like(weight)
    rows = order.tolist()
    for end in range(len(rows), 0, -_BATCH):
        start = max(end - _BATCH, 0)
        targets = ordered[:, start:end] + lower[:, end:, start:end].swapaxes(1, 2) @ errors[:, end:]
        within = on.xp.ascontiguousarray(lower[:, start:end, start:end].swapaxes(1, 2))
        for row in range(end - 1, start - 1, -1):
            local = row - start
            owed = within[:, local : local + 1, local + 1 :] @ errors[:, row + 1 : end]
            errors[:, row] = ordered[:, row] - grid.round_row(rows[row], targets[:, local] + owed[:, 0], levels)
    return levels
