"""One run of the quantizer, from a float model to a checked result."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor

from onnx_opt.passes import pipeline
from onnx_opt.passes.opset import ConvertOpset
from onnx_opt.passes.quantize.calibration.probes import fingerprint
from onnx_opt.passes.quantize.calibration.statistics import Statistics
from onnx_opt.passes.quantize.layers import Layer, find_layers
from onnx_opt.passes.quantize.names import Names
from onnx_opt.passes.quantize.planning import Plan, Planner
from onnx_opt.passes.quantize.rewriting import ApplyPlans
from onnx_opt.passes.quantize.schemes import Mode
from onnx_opt.passes.quantize.selection import select
from onnx_opt.passes.quantize.settings import Settings
from onnx_opt.quantization.budget import fewest_to_keep, steering_layers
from onnx_opt.quantization.calibration import Calibration
from onnx_opt.quantization.check import Judge
from onnx_opt.quantization.collection import collect
from onnx_opt.quantization.feeds import MOST_HELD_OUT, FeedSource, NamedFeed, checked_feeds
from onnx_opt.quantization.results import LayerReport, QuantizationReport, QuantizedModel
from onnx_opt.rewriter import Constant, Graph, Model, PassManager
from onnx_opt.rewriter.errors import InputError, OnnxOptError
from onnx_opt.rewriter.ir import dtypes

# Language models were useless at 5 dB and clearly worse at 15.
_COLLAPSED_DB, _POOR_DB = 6.0, 15.0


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
        self._settings, self._device, self._progress = settings, device, progress
        self._notes: list[str] = []
        self._bytes_before, self._names = _weight_bytes(model.graph), Names(model)
        progress("optimizing")
        self._model, passes = model, pipeline()
        if model.opset < settings.scheme.opset:
            self._notes.append(
                f"raised the opset from {model.opset} to {settings.scheme.opset}, as {settings.scheme.name} needs"
            )
            passes.append(ConvertOpset(settings.scheme.opset))
        PassManager(passes, after=self._names.follow).run(model)
        self._names.follow(None, model)
        self._layers = find_layers(self._model.graph)
        self._chosen = select(self._layers, settings, self._names, include, exclude)
        if not self._chosen:
            raise OnnxOptError(f"nothing to quantize: {self._why_nothing(bool(exclude))}")
        self._statistics, self._calibration_feeds = Statistics(), 0
        self._checks: list[NamedFeed] = []
        self._alone: dict[int, float] = {}

    def calibrate(self, source: FeedSource | Calibration | None, executor: Executor | None) -> None:
        if source is None:
            if self._settings.scheme.needs_data:
                raise InputError(
                    f"the scheme {self._settings.scheme.name} needs calibration data; pass a few dozen typical feeds, "
                    "or choose int8-dynamic or int4"
                )
            return
        if not isinstance(source, Calibration):
            if not self._settings.scheme.learns_from_data:
                self._checks = list(itertools.islice(checked_feeds(source, self._model), MOST_HELD_OUT))
                return
            source = collect(self._model, source, self._device, executor, self._progress)
        elif source._fingerprint != fingerprint(self._layers):
            raise InputError("the calibration is of another model or another version of onnx-opt; calibrate again")
        self._statistics, self._calibration_feeds = source._statistics, source.feeds
        # A file holds strings and narrow floats in other types, which checking converts back.
        self._checks = [next(checked_feeds(f.arrays, self._model))._replace(label=f.label) for f in source._checks]
        if not source._checks_are_fresh:
            self._notes.append("the only feed was used for both calibration and the check, which flatters the SQNR")

    def finish(self, min_sqnr: float | None) -> QuantizedModel:
        if min_sqnr is not None and not self._checks:
            raise InputError("a least SQNR can only be met on real feeds; pass calibration data")
        self._judge = Judge(self._model, self._checks, self._device)
        if min_sqnr is not None and not self._judge.can_compare:
            raise InputError("the SQNR cannot be measured, because no output is float; set no least SQNR")
        self._note_how_checked()
        self._planner, done = Planner(self._layers, self._statistics, self._settings), itertools.count(1)
        self._plans = self._planner.plan(
            self._chosen, lambda: self._progress(f"rounding: {next(done)} of {len(self._chosen)} layers")
        )
        self._note_unreached()
        kept: set[int] = set()
        model, by_output = self._trial(kept)
        if None in by_output.values() and (steering := self._steering()):
            kept = steering
            self._notes.append(f"kept {len(kept)} layers float, because their results decide an output's shape")
            model, by_output = self._trial(kept)
        if min_sqnr is not None and _worst(by_output) < min_sqnr:
            kept |= self._keep_for(min_sqnr, kept)
            model, by_output = self._trial(kept)
        result = QuantizedModel(**vars(model))
        result.report = self._report(model, kept, by_output)
        # Made-up feeds can be far from anything that the model is for, so they never condemn it.
        if min_sqnr is None and self._checks and (sqnr := result.report.sqnr_db) is not None and sqnr < _COLLAPSED_DB:
            raise OnnxOptError(self._collapse(result.report))
        return result

    def _build(self, kept: Collection[int]) -> Model:
        model = self._model.copy()
        plans = {index: plan for index, plan in self._plans.items() if index not in kept}
        PassManager([ApplyPlans(self._planner, plans)]).run(model)
        return model

    def _trial(self, kept: Collection[int], feeds: int | None = None) -> tuple[Model, dict[str, float | None]]:
        self._progress(f"checking with {len(self._plans) - len(kept)} layers quantized")
        model = self._build(kept)
        return model, self._judge.sqnr(model, feeds=feeds)

    def _steering(self) -> set[int]:
        steering = steering_layers(list(self._model.graph.walk()), self._chosen)
        return steering if len(steering) < len(self._plans) else set()

    def _keep_for(self, min_sqnr: float, kept: set[int]) -> set[int]:
        for index in self._plans.keys() - kept:
            self._alone[index] = _worst(self._trial(self._plans.keys() - {index}, feeds=1)[1])
        more = fewest_to_keep(self._alone, lambda more: _worst(self._trial({*kept, *more})[1]) >= min_sqnr)
        if len(more) == len(self._alone):
            raise OnnxOptError(
                f"no layer can be quantized within {min_sqnr:g} dB: the best alone gives "
                f"{max(self._alone.values()):.1f} dB; ask for less, or choose a scheme with more bits"
            )
        self._notes.append(f"kept {len(more)} of {len(self._alone)} layers float to reach {min_sqnr:g} dB")
        return more

    def _note_how_checked(self) -> None:
        if not self._judge.can_compare:
            reason = "no output is float" if self._checks else "no feed could be made up and run; pass calibration data"
            self._notes.append(f"the accuracy was not checked: {reason}")
        elif not self._checks:
            self._notes.append("the SQNR is for a made-up feed; pass calibration data to measure it on real ones")
        for name in sorted(self._judge.waveforms):
            self._notes.append(f"the output {name!r} is a waveform, so its SQNR is that of its spectrogram")

    def _note_unreached(self) -> None:
        count = sum(self._plans[each.index].mode is not self._settings.precision(each).mode for each in self._chosen)
        if count:
            self._notes.append(f"no feed reached {count} layers, so only their weights are quantized; add such feeds")

    def _report(self, model: Model, kept: set[int], by_output: dict[str, float | None]) -> QuantizationReport:
        sqnr = min((value for value in by_output.values() if value is not None), default=None)
        if reshaped := [name for name, value in by_output.items() if value is None]:
            self._notes.append(f"the shapes of the outputs {reshaped} changed, so their accuracy was not checked")
        if sqnr is not None and sqnr < _POOR_DB:
            self._notes.append(f"{sqnr:.1f} dB is low; test the model on its task, or set a least SQNR")
        layers = [self._layer_report(layer, layer.index in kept) for layer in self._layers]
        weights = [
            c for c in _constants(self._model.graph) if dtypes.is_float(c.dtype) and c.size > max(c.shape or [1])
        ]
        quantized = {layer.weight for layer in self._chosen if layer.index not in kept}
        share = sum(weight.size for weight in quantized) / sum(weight.size for weight in {*weights, *quantized})
        return QuantizationReport(
            scheme=self._settings.scheme.name,
            target=self._settings.target.name,
            sqnr_db=sqnr,
            output_sqnr_db=by_output,
            calibration_feeds=self._calibration_feeds,
            check_feeds=len(self._checks),
            weight_bytes_before=self._bytes_before,
            weight_bytes_after=_weight_bytes(model.graph),
            quantized_share=share,
            layers=tuple(sorted(layers, key=_sensitivity_rank)),
            notes=tuple(self._notes),
        )

    def _layer_report(self, layer: Layer, kept: bool) -> LayerReport:
        plan, origins = self._plans.get(layer.index), self._names.origins(layer)
        return LayerReport(
            name=" + ".join(origin.name for origin in origins),
            op=origins[0].op,
            weights=layer.weight.size,
            precision="float" if plan is None or kept else _precision(plan),
            layer_sqnr_db=plan.sqnr_db if plan else None,
            output_sqnr_db=self._alone.get(layer.index),
        )

    def _collapse(self, report: QuantizationReport) -> str:
        output = next(name for name, value in report.output_sqnr_db.items() if value == report.sqnr_db)
        suspects = ", ".join(repr(layer.name) for layer in report.layers[:3])
        return (
            f"quantization ruined the output {output!r} ({report.sqnr_db:.1f} dB); calibrate on more typical feeds, "
            f"exclude layers such as {suspects}, or set --min-sqnr 20 to keep the sensitive ones float"
        )

    def _why_nothing(self, excluded: bool) -> str:
        if self._layers and excluded:
            return "every layer is excluded; exclude fewer"
        if self._layers:
            return f"no layer gains from {self._settings.scheme.name} on this target; try portable, or include some"
        if any("Quantize" in node.op or node.op.startswith("QLinear") for node in self._model.graph.walk()):
            return "the model is already quantized; start from the float model"
        return (
            "no MatMul, Gemm, Conv or Gather has a constant float weight; "
            "if the weights are graph inputs, export them as constants"
        )


def _precision(plan: Plan) -> str:
    return plan.weight.format + {Mode.STATIC: "", Mode.DYNAMIC: " dynamic", Mode.WEIGHT_ONLY: " weights"}[plan.mode]


def _worst(by_output: dict[str, float | None]) -> float:
    """A changed shape meets no budget."""
    return min((-1000.0 if value is None else value for value in by_output.values()), default=float("inf"))


def _sensitivity_rank(layer: LayerReport) -> list[float]:
    return [float("inf") if value is None else value for value in (layer.output_sqnr_db, layer.layer_sqnr_db)]


def _constants(graph: Graph) -> set[Constant]:
    return {
        tensor
        for node in graph.walk()
        for tensor in (*node.inputs, *node.attrs.values())
        if isinstance(tensor, Constant)
    }


def _weight_bytes(graph: Graph) -> int:
    return sum(constant.size * dtypes.bits(constant.dtype) for constant in _constants(graph)) // 8
