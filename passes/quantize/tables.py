"""Plans embedding tables. Each row has its own scale, and the columns are evened out first."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnx_opt.passes.quantize.algorithms.rounding import output_power, round_weight
from onnx_opt.passes.quantize.formats.grids import Int8Grid
from onnx_opt.passes.quantize.formats.rounded import Rounded
from onnx_opt.passes.quantize.layers import Layer
from onnx_opt.passes.quantize.plans import Plan, decibels
from onnx_opt.passes.quantize.schemes import INT8_WEIGHTS
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array

_SAMPLED_ROWS = 4096
_DECIBELS_FOR_A_NODE = 0.5


def plan_table(table: Layer, head: Plan | None, enough_db: float, gain: float) -> Plan:
    """`head` is the plan of a product with the same matrix. Its integers serve both if they reach `enough_db`."""
    weight = table.matrices()
    if head and len(head.pieces) == 1 and issubclass(head.weight.grid, Int8Grid):
        shared = _measured(weight, head.weight, head.smoothing.factor if head.smoothing else None, gain)
        if shared.sqnr_db >= enough_db:
            return shared
    sample = weight[..., :: -(-weight.shape[2] // _SAMPLED_ROWS)]
    shares = np.abs(sample[0]) / np.maximum(np.abs(sample[0]).max(0), 1e-30)
    spread = np.sqrt(np.square(shares).mean(1))
    factor = np.maximum(spread / max(spread.max(), 1e-30), 1 / 16).astype(FLOAT32)
    plans = [_measured(sample, _rounded(sample, each), each, gain) for each in (None, np.sqrt(factor), factor)]
    best = max(plans, key=lambda plan: plan.sqnr_db - _DECIBELS_FOR_A_NODE * (plan.factor is not None))
    return replace(best, pieces=(_rounded(weight, best.factor),))


def _rounded(weight: Array, factor: Array | None) -> Rounded:
    return round_weight(weight, Int8Grid, factor=None if factor is None else factor[None])


def _measured(weight: Array, rounded: Rounded, factor: Array | None, gain: float) -> Plan:
    rows = slice(None, None, -(-weight.shape[2] // _SAMPLED_ROWS))
    error = weight[..., rows] - rounded.sample(rows) * (1 if factor is None else factor[:, None])
    sqnr_db = decibels(float(output_power(weight[..., rows], None).sum()), float(output_power(error, None).sum()))
    loss = gain * 10 ** (-sqnr_db / 10)
    return Plan(precision=INT8_WEIGHTS, pieces=(rounded,), sqnr_db=sqnr_db, weight_loss=loss, factor=factor)
