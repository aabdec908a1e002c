"""What `quantize` returns."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_opt.rewriter import Model


@dataclass(frozen=True, kw_only=True)
class LayerReport:
    name: str
    op: str
    weights: int
    precision: str
    """Such as "int8", "int8 dynamic", "int4 weights" or "float"."""
    layer_sqnr_db: float | None
    """An estimate for the layer's own output when it is quantized."""
    output_sqnr_db: float | None
    """The model's, with only this layer quantized. Measured only when `min_sqnr` was missed."""


@dataclass(frozen=True, kw_only=True)
class QuantizationReport:
    scheme: str
    target: str
    sqnr_db: float | None
    """That of the worst output; None if none could be compared."""
    output_sqnr_db: dict[str, float | None]
    calibration_feeds: int
    check_feeds: int
    """How many of the user's feeds the SQNR was measured on; 0 if it is for a made-up one."""
    weight_bytes_before: int
    weight_bytes_after: int
    quantized_share: float
    """Of the elements of all float constants with two or more axes."""
    layers: tuple[LayerReport, ...]
    """The most sensitive first."""
    notes: tuple[str, ...]
    """What the user should know, such as a raised opset."""


class QuantizedModel(Model):
    """A model with the report of its quantization. Copies are plain models."""

    report: QuantizationReport

    def copy(self) -> Model:  # type: ignore[override]
        return Model(**{name: value for name, value in vars(self).items() if name != "report"}).copy()
