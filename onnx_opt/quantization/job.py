"""One run of the quantizer, from a float model to a checked result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

from onnx_opt.passes.quantize.layers import Layer
from onnx_opt.passes.quantize.plans import decibels
from onnx_opt.passes.quantize.selection import left_float
from onnx_opt.passes.quantize.settings import Settings
from onnx_opt.quantization import metadata, weights
from onnx_opt.quantization.calibration import Calibration
from onnx_opt.quantization.candidates import Candidates
from onnx_opt.quantization.checking.judge import Judge
from onnx_opt.quantization.checking.outputs import Nature, random_directions
from onnx_opt.quantization.checking.score import Score, Verdict
from onnx_opt.quantization.checking.speed import measure_speed
from onnx_opt.quantization.data.feeds import FeedSource
from onnx_opt.quantization.evidence import gather
from onnx_opt.quantization.preparation import prepare
from onnx_opt.quantization.results import LayerReport, QuantizationReport, QuantizedModel, SpeedReport
from onnx_opt.quantization.runner import workspace_on
from onnx_opt.quantization.search import Budget, Search
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import InputError, OnnxOptError

_NOTABLE_METADATA = 100_000
# A slowdown is worth a warning if it exceeds both this share and this many milliseconds.
_NOTABLE_SLOWDOWN = 0.1
_NOTABLE_MILLISECONDS = 0.25
_SUSPECTS = 3


class Job:
    """Takes over `model`. Call `calibrate`, then `finish`."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        *,
        include: Sequence[str],
        exclude: Sequence[str],
        device: str,
        progress: Callable[[str], None],
    ) -> None:
        self._settings = settings
        self._device = device
        self._progress = progress
        self._may_mix = not include
        self._notes: list[str] = []
        self._bytes_before = weights.weight_bytes(model)
        scheme = settings.scheme
        if model.opset < scheme.opset:
            self._notes.append(f"raised the opset from {model.opset} to {scheme.opset}, as {scheme.name} needs")
        progress("optimizing")
        self._prepared = prepared = prepare(model, scheme.opset)
        if prepared.frozen:
            self._notes.append(f"the model listed {prepared.frozen} weights as inputs; they are constants now")
        self._left_float = left_float(prepared.layers, settings.target, prepared.names, include, exclude)
        self._chosen = [layer for layer in prepared.layers if layer not in self._left_float]
        if not self._chosen:
            raise OnnxOptError(f"nothing to quantize: {self._why_nothing(bool(exclude))}")

    def calibrate(self, source: FeedSource | Calibration | None, executor: Executor | None) -> None:
        self._evidence = gather(source, self._prepared, self._settings.scheme, self._device, executor, self._progress)

    def finish(self, budget: Budget, *, strip_metadata: bool) -> QuantizedModel:
        prepared, evidence = self._prepared, self._evidence
        if not evidence.checks and (budget.min_sqnr is not None or (budget.is_set and not budget.metric)):
            raise InputError("a least SQNR or loss can only be met on real feeds; pass calibration data")
        self._judge = Judge(prepared.model, prepared.layers, evidence.checks, self._device)
        with workspace_on(self._device) as workspace:
            self._candidates = Candidates(prepared, evidence, self._settings, workspace, self._device, self._progress)
            seeder = functools.partial(random_directions, self._judge.outputs)
            plans = self._candidates.plan(self._chosen, seeder, mix=self._may_mix)
            self._search = search = Search(prepared.model, self._candidates, plans, self._judge, self._progress)
            search.keep_shapes()
            search.doubt_corrections()
            # Made-up feeds can be far from anything that the model is for, so they never condemn it.
            if budget.is_set:
                search.meet(budget)
            elif evidence.checks and self._may_mix:
                search.rescue()
        score = search.score(search.plans)
        if not budget.is_set and evidence.checks and score.verdict is Verdict.RUINED:
            raise OnnxOptError(self._collapse(score))
        model = self._candidates.build(search.plans)
        self._note_what_was_done(score)
        if strip_metadata:
            metadata.strip_metadata(model)
        elif (size := metadata.metadata_bytes(model)) > _NOTABLE_METADATA:
            self._notes.append(
                f"the exporter's debugging metadata takes {size / 1e6:.1f} MB; --strip-metadata drops it"
            )
        result = QuantizedModel(**vars(model))
        result.report = self._report(model, score, budget)
        return result

    def _note_what_was_done(self, score: Score) -> None:
        notes, judge, evidence = self._notes, self._judge, self._evidence
        if score.worst_sqnr is None and not score.metrics and not score.reshaped:
            reason = "no output that can be compared was changed by a quantized layer"
            reason = reason if judge.feed else "no feed could be made up and run; pass calibration data"
            notes.append(f"the accuracy was not checked: {reason}")
        elif not evidence.checks:
            notes.append("the SQNR is for a made-up feed; pass calibration data to measure it on real ones")
        for output in judge.outputs:
            if output.nature is Nature.WAVEFORM:
                notes.append(f"the output {output.name!r} is a waveform, so its SQNR is that of its spectrogram")
        if count := len(self._candidates.unreached):
            notes.append(f"no feed reached {count} layers, so only their weights are quantized; add such feeds")
        notes += evidence.notes + self._search.notes
        notes += weights.leftover_notes(self._prepared.model, self._prepared.layers)
        if score.reshaped:
            notes.append(f"the shapes of the outputs {score.reshaped} changed, so their accuracy was not checked")
        if score.verdict <= Verdict.POOR:
            _, name, figure = score.findings()[0]
            notes.append(f"{figure} is low for {name!r}; test the model on its task, or set a least SQNR")

    def _speed(self, model: Model) -> SpeedReport | None:
        if (feed := self._judge.feed) is None:
            return None
        self._progress("timing")
        prepared, target = self._prepared, self._settings.target
        try:
            speed = measure_speed(prepared.model, model, prepared.layers, feed.arrays, target, self._device)
        except OnnxOptError as error:
            self._notes.append(f"the result does not run in {target.runtime} here, and the float model does ({error})")
            return None
        if speed and speed.quantized_ms - speed.float_ms > max(
            _NOTABLE_SLOWDOWN * speed.float_ms, _NOTABLE_MILLISECONDS
        ):
            self._notes.append(
                f"the result is {speed.quantized_ms / speed.float_ms:.2f} times slower than the float model in "
                f"{speed.runtime}; if speed matters more than size, try another scheme or keep the float model"
            )
        return speed

    def _report(self, model: Model, score: Score, budget: Budget) -> QuantizationReport:
        prepared, search = self._prepared, self._search
        speed = self._speed(model)
        return QuantizationReport(
            scheme=self._settings.scheme.name,
            target=self._settings.target.name,
            sqnr_db=score.worst_sqnr,
            output_sqnr_db={**score.sqnr, **dict.fromkeys(score.reshaped + score.untouched)},
            calibration_feeds=self._evidence.count,
            check_feeds=len(self._evidence.checks),
            weight_bytes_before=self._bytes_before,
            weight_bytes_after=weights.weight_bytes(model),
            quantized_share=weights.quantized_share(prepared.model, prepared.layers, search.plans),
            layers=tuple(sorted(map(self._layer_report, prepared.layers), key=_sensitivity_rank)),
            notes=tuple(self._notes),
            task_metrics=tuple(score.metrics),
            metric_before=search.metric(budget.metric, {}) if budget.metric else None,
            metric_after=search.metric(budget.metric, search.plans) if budget.metric else None,
            speed=speed,
        )

    def _layer_report(self, layer: Layer) -> LayerReport:
        candidates, plan = self._candidates, self._search.plans.get(layer)
        narrowest, origins = candidates.narrowest.get(layer), self._prepared.names.origins(layer)
        return LayerReport(
            name=self._name(layer),
            op=origins[0].op,
            weights=layer.weight.size,
            precision=plan.label if plan else "float",
            layer_sqnr_db=narrowest.sqnr_db if narrowest else None,
            output_sqnr_db=self._search.alone.get(layer),
            estimated_sqnr_db=decibels(1, candidates.losses[layer]) if narrowest and self._evidence.checks else None,
            reason=self._left_float.get(layer) or candidates.reasons.get(layer),
        )

    def _name(self, layer: Layer) -> str:
        return " + ".join(origin.name for origin in self._prepared.names.origins(layer))

    def _collapse(self, score: Score) -> str:
        _, output, figure = score.findings()[0]
        suspects = self._candidates.ranked(self._search.plans)[:_SUSPECTS]
        names = ", ".join(repr(self._prepared.names.origins(layer)[0].name) for layer in suspects)
        return (
            f"quantization ruined the output {output!r} ({figure}); calibrate on more typical feeds, "
            f"exclude layers such as {names}, or set --min-sqnr 20 to keep the sensitive ones float"
        )

    def _why_nothing(self, excluded: bool) -> str:
        if self._prepared.layers and excluded:
            return "every layer is excluded; exclude fewer"
        if self._prepared.layers:
            return f"no layer gains from {self._settings.scheme.name} on this target; try portable, or include some"
        if any("Quantize" in node.op or node.op.startswith("QLinear") for node in self._prepared.model.graph.walk()):
            return "the model is already quantized; start from the float model"
        return (
            "no product, convolution, recurrent layer or table has a constant float weight; "
            "if the weights are graph inputs, export them as constants"
        )


def _sensitivity_rank(layer: LayerReport) -> list[float]:
    return [math.inf if value is None else value for value in (layer.estimated_sqnr_db, layer.layer_sqnr_db)]
