"""What the check measured, and what it makes of that."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum

from onnx_opt.quantization.results import TaskMetric

AGREEMENT = "top-1 agreement"
DIVERGENCE = "KL divergence"
LABELS = "label agreement"
DETECTIONS = "matched detections"


class Verdict(IntEnum):
    RUINED = 0
    POOR = 1
    FAIR = 2
    GOOD = 3


# The least that is poor, fair and good. Language models were useless at 5 dB and clearly worse at 15.
_DECIBELS = (6.0, 15.0, 20.0)
# Logits may be far off in the classes that do not matter, so for them only a collapse counts.
_DECIBELS_OF_LOGITS = (6.0, 6.0, 10.0)
# Noise is heard long before it changes what is said.
_DECIBELS_OF_SOUND = (6.0, 20.0, 25.0)
_LIMITS = {
    DIVERGENCE: (-2.0, -0.25, -0.12),
    DETECTIONS: (0.3, 0.8, 0.9),
    LABELS: (0.0, 0.7, 0.9),
}


@dataclass
class Score:
    sqnr: dict[str, float] = field(default_factory=dict)
    """Of each float output's worst part."""
    metrics: list[TaskMetric] = field(default_factory=list)
    reshaped: list[str] = field(default_factory=list)
    """The outputs whose shapes changed, so that they could not be compared."""
    untouched: list[str] = field(default_factory=list)
    """Those that no quantized layer changed on these feeds, which says nothing of the quantization."""
    waveforms: set[str] = field(default_factory=set)
    secondary: set[str] = field(default_factory=set)
    """Those that other outputs speak for."""

    @property
    def worst_sqnr(self) -> float | None:
        return min(self.sqnr.values(), default=None)

    @property
    def task_loss(self) -> float | None:
        """The largest share of answers or detections that changed."""
        return max((1 - metric.value for metric in self.metrics if metric.name != DIVERGENCE), default=None)

    @property
    def verdict(self) -> Verdict:
        return min((verdict for verdict, _, _ in self.findings()), default=Verdict.GOOD)

    def findings(self) -> list[tuple[Verdict, str, str]]:
        """A verdict, the output and the figure, for each figure that counts. The worst comes first."""
        limits = {metric.output: _DECIBELS_OF_LOGITS for metric in self.metrics if metric.name == DIVERGENCE}
        limits |= dict.fromkeys(self.waveforms, _DECIBELS_OF_SOUND)
        found = [
            (_rated(value, limits.get(name, _DECIBELS)), name, f"{value:.1f} dB")
            for name, value in sorted(self.sqnr.items(), key=lambda item: item[1])
            if name not in self.secondary
        ]
        for metric in self.metrics:
            if metric.name in _LIMITS:
                value = -metric.value if metric.name == DIVERGENCE else metric.value
                found.append(
                    (_rated(value, _LIMITS[metric.name]), metric.output, f"{metric.name} {metric_text(metric)}")
                )
        return sorted(found, key=lambda finding: finding[0])


def metric_text(metric: TaskMetric) -> str:
    return f"{metric.value:.3g}" if metric.name == DIVERGENCE else f"{metric.value:.1%}"


def _rated(value: float, limits: tuple[float, float, float]) -> Verdict:
    return Verdict(sum(value >= limit for limit in limits))
