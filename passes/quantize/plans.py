"""What is decided for one layer."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnx_opt.passes.quantize.algorithms.smoothing import Smoothing
from onnx_opt.passes.quantize.formats.rounded import Rounded
from onnx_opt.passes.quantize.schemes import Precision
from onnx_opt.rewriter.ir.dtypes import Array

HIGHEST_SQNR = 200.0


@dataclass(frozen=True)
class Choice:
    """The precision that a layer is to get."""

    precision: Precision
    wide_outputs: tuple[range, ...] = ()
    """Runs of outputs whose weights get eight bits instead, such as the values among merged attention projections."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """Every number of a quantized layer."""

    precision: Precision
    pieces: tuple[Rounded, ...]
    """The weight, or runs of its outputs that differ in their format."""
    sqnr_db: float
    """An estimate for the layer's own output."""
    weight_loss: float
    """The estimated error that the rounded weight adds to the model's output."""
    input_loss: float = 0.0
    """The same for a product's rounded input."""
    bias: Array | None = None
    """The layer's bias, corrected for the rounding and the centring."""
    smoothing: Smoothing | None = None
    factor: Array | None = None
    """For a table: what each column of the dequantized rows is multiplied by."""

    @property
    def weight(self) -> Rounded:
        (weight,) = self.pieces
        return weight

    @property
    def label(self) -> str:
        return "int4 and int8 weights" if len(self.pieces) > 1 else str(self.precision)


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return HIGHEST_SQNR
    ratio = signal / noise
    return min(10 * math.log10(ratio), HIGHEST_SQNR) if ratio > 1e-20 else -HIGHEST_SQNR
