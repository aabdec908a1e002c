"""What `quantize` returns."""

from __future__ import annotations

from dataclasses import dataclass, field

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
    """The model's, with only this layer quantized. Measured for the most sensitive few, if the first result missed."""
    estimated_sqnr_db: float | None = None
    """An estimate of the same, from gradients. For a decoder it is -10 log10 of the KL divergence."""
    reason: str | None = None
    """Why it is float, or wider than the scheme."""


@dataclass(frozen=True, kw_only=True)
class TaskMetric:
    output: str
    name: str
    """One of "top-1 agreement", "label agreement" and "matched detections", which are shares, or "KL divergence"."""
    value: float
    samples: int
    """How many answers, tokens or detections it was measured on."""


@dataclass(frozen=True, kw_only=True)
class SpeedReport:
    runtime: str
    float_ms: float
    quantized_ms: float
    timed_share: float
    """Of the multiplied weights. Below 1, only the start of a large model was timed."""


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
    task_metrics: tuple[TaskMetric, ...] = ()
    metric_before: float | None = None
    metric_after: float | None = None
    """The caller's metric, for the float model and the result."""
    speed: SpeedReport | None = field(default=None, compare=False)


class QuantizedModel(Model):
    """A model with the report of its quantization. Copies are plain models."""

    report: QuantizationReport

    def copy(self) -> Model:  # type: ignore[override]
        return Model(**{name: value for name, value in vars(self).items() if name != "report"}).copy()
