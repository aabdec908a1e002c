"""Measures candidates, and widens more layers until one is good enough."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

from onnx_opt.passes.quantize.layers import Layer
from onnx_opt.quantization.budget import fewest_to_keep, steering_layers
from onnx_opt.quantization.candidates import Candidates, Plans
from onnx_opt.quantization.checking.judge import Judge
from onnx_opt.quantization.checking.outputs import Nature
from onnx_opt.quantization.checking.score import Score, Verdict
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import InputError, OnnxOptError

_MEASURED_ALONE = 3
_CLEARLY_WORSE_DB = 1.0
# Past this share of the weights, keeping layers float is no longer what was asked for.
_MOST_FLOAT_WEIGHTS = 0.5


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What the caller demands of the result."""

    min_sqnr: float | None = None
    metric: Callable[[Model], float] | None = None
    max_loss: float | None = None

    def __post_init__(self) -> None:
        if self.min_sqnr is not None and not math.isfinite(self.min_sqnr):
            raise InputError(f"the least SQNR is {self.min_sqnr}; give a number of decibels, such as 25")
        if self.max_loss is not None and not 0 <= self.max_loss < math.inf:
            raise InputError(f"the accepted loss is {self.max_loss}; give a number from 0 up, such as 0.01")
        if self.metric is not None and not callable(self.metric):
            raise InputError(f"the metric is a {type(self.metric).__name__}; pass a function from a model to a number")

    @property
    def is_set(self) -> bool:
        return self.min_sqnr is not None or self.max_loss is not None

    def __str__(self) -> str:
        parts = [f"{self.min_sqnr:g} dB"] if self.min_sqnr is not None else []
        return " and ".join(parts + ([f"a loss of {self.max_loss:g}"] if self.max_loss is not None else []))


class Search:
    """`plans` is the best candidate so far."""

    def __init__(
        self, original: Model, candidates: Candidates, plans: Plans, judge: Judge, progress: Callable[[str], None]
    ) -> None:
        self._original = original
        self._candidates = candidates
        self._judge = judge
        self._progress = progress
        self._scores: dict[frozenset[object], Score] = {}
        self._metrics: dict[frozenset[object], float] = {}
        self.plans = plans
        self.alone: dict[Layer, float | None] = {}
        """The measured SQNR with only that layer quantized."""
        self.notes: list[str] = []

    def score(self, plans: Plans) -> Score:
        key = frozenset(plans.items())
        if key not in self._scores:
            self._progress(f"checking with {len(plans)} layers quantized")
            self._scores[key] = self._judge.score(self._candidates.build(plans), plans)
        return self._scores[key]

    def metric(self, metric: Callable[[Model], float], plans: Plans) -> float:
        key = frozenset(plans.items())
        if key not in self._metrics:
            self._progress(f"measuring your metric with {len(plans)} layers quantized")
            value = metric(self._candidates.build(plans))
            try:
                self._metrics[key] = float(value)
            except (TypeError, ValueError) as error:
                raise InputError(f"the metric returned a {type(value).__name__}; make it return one number") from error
            if not plans and not math.isfinite(self._metrics[key]):
                raise InputError(f"the metric is {value} for the float model; make it return a finite number")
        return self._metrics[key]

    def doubt_corrections(self) -> None:
        """Correcting one layer's bias moves every later one's input, which a few samples may not foresee."""
        plain = self._candidates.without(self.plans, ())
        if plain != self.plans:
            corrected_db, plain_db = (self.score(plans).worst_sqnr for plans in (self.plans, plain))
            if corrected_db is not None and plain_db is not None and corrected_db < plain_db - _CLEARLY_WORSE_DB:
                self.plans = plain

    def keep_shapes(self) -> None:
        """A synthesizer's durations may round alike on a few feeds by luck, so those are not even tried."""
        is_synthesizer = any(output.nature is Nature.WAVEFORM for output in self._judge.outputs)
        at_risk = is_synthesizer or self.score(self.plans).reshaped
        steering = steering_layers(self._original.graph, self.plans) if at_risk else []
        if 0 < len(steering) < len(self.plans):
            self._adopt(
                self._candidates.without(self.plans, steering), steering, "its result decides an output's shape"
            )
            self.notes.append(f"kept {len(steering)} layers float, because their results decide an output's shape")

    def meet(self, budget: Budget) -> None:
        """Keep as few layers float as it takes."""
        score = self.score(self.plans)
        if budget.min_sqnr is not None and score.worst_sqnr is None and not score.reshaped:
            raise InputError("the SQNR cannot be measured, because no output is float and quantized; set no least SQNR")
        if budget.max_loss is not None and not budget.metric and score.task_loss is None:
            raise InputError("the model is no classifier, decoder or detector whose loss is known; pass a metric")
        if self._meets(budget, self.plans):
            return
        ranked = self._candidates.ranked(self.plans)
        self._measure_alone(ranked)
        kept = fewest_to_keep(ranked, lambda kept: self._meets(budget, self._candidates.without(self.plans, kept)))
        if len(kept) == len(ranked):
            best = self.score(self._candidates.without(self.plans, ranked[:-1])).worst_sqnr
            found = "" if best is None else f": the least sensitive alone gives {best:.1f} dB"
            raise OnnxOptError(
                f"no layer can be quantized within {budget}{found}; ask for less, or choose a scheme with more bits"
            )
        self._adopt(self._candidates.without(self.plans, kept), kept, f"it takes that to reach {budget}")
        self.notes.append(f"kept {len(kept)} of {len(ranked)} layers float to reach {budget}")

    def rescue(self) -> None:
        """Widen the most sensitive layers of a poor result until it is good: to eight-bit weights, or else float."""
        score, plans, candidates = self.score(self.plans), self.plans, self._candidates
        if score.verdict > Verdict.POOR:
            return
        ranked = candidates.ranked(plans)
        self._measure_alone(ranked)
        sizes = list(itertools.accumulate(layer.weight.size for layer in ranked))
        affordable = [
            layer for layer, size in zip(ranked, sizes, strict=True) if size <= _MOST_FLOAT_WEIGHTS * sizes[-1]
        ]
        wideable = [layer for layer in ranked if candidates.can_widen(layer, plans[layer])]
        ways: list[tuple[list[Layer], Callable[[Collection[Layer]], Plans]]] = [
            (wideable, lambda layers: candidates.widened(plans, layers)),
            (affordable, lambda layers: candidates.without(plans, layers)),
            (affordable, lambda layers: candidates.without(candidates.widened(plans, wideable), layers)),
        ]
        for goal, (layers, make) in itertools.product((Verdict.GOOD, Verdict.FAIR), ways):
            if layers and make(layers) and self._reaches(goal, make(layers)):
                result = make(fewest_to_keep(layers, lambda kept: self._reaches(goal, make(kept))))  # noqa: B023
                changed = [
                    layer
                    for layer, plan in plans.items()
                    if layer not in result or result[layer].pieces is not plan.pieces
                ]
                self._adopt(result, changed, "the model was poor without that")
                _, output, figure = score.findings()[0]
                self.notes.append(f"kept {len(changed)} more layers wider, because {output!r} had only {figure}")
                return

    def _reaches(self, goal: Verdict, plans: Plans) -> bool:
        score = self.score(plans)
        return score.verdict >= goal and not set(score.reshaped) - set(self.score(self.plans).reshaped)

    def _meets(self, budget: Budget, plans: Plans) -> bool:
        if budget.min_sqnr is not None:
            score = self.score(plans)
            if score.reshaped or (score.worst_sqnr is not None and score.worst_sqnr < budget.min_sqnr):
                return False
        if budget.max_loss is None:
            return True
        if budget.metric:
            loss = self.metric(budget.metric, {}) - self.metric(budget.metric, plans)
        else:
            loss = math.inf if self.score(plans).reshaped else self.score(plans).task_loss or 0
        return loss <= budget.max_loss + 1e-12

    def _measure_alone(self, ranked: list[Layer]) -> None:
        for layer in ranked[:_MEASURED_ALONE]:
            self.alone[layer] = self.score(self._candidates.without(self.plans, set(ranked) - {layer})).worst_sqnr

    def _adopt(self, plans: Plans, changed: Collection[Layer], reason: str) -> None:
        self.plans = plans
        self._candidates.reasons.update(dict.fromkeys(changed, reason))
