"""Makes quantized models from one float model: the default mix, and others in which more layers are wider."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnx_opt.passes.quantize.activations import choose_activations
from onnx_opt.passes.quantize.algorithms.bias_correction import bias_corrections
from onnx_opt.passes.quantize.algorithms.influence import Influence, Seeder, measure_influence
from onnx_opt.passes.quantize.algorithms.sweep import Drift, Sweep, can_sweep
from onnx_opt.passes.quantize.calibration.probes import Probes
from onnx_opt.passes.quantize.calibration.statistics import Moments, Statistics
from onnx_opt.passes.quantize.layers import Kind, Layer
from onnx_opt.passes.quantize.mixing import SMALL_LOSS, Estimates, mix_bits
from onnx_opt.passes.quantize.planning import MEMORY_FOR_CODES, Planner, spilled
from onnx_opt.passes.quantize.plans import Choice, Plan
from onnx_opt.passes.quantize.rewriting.apply import quantized_copy
from onnx_opt.passes.quantize.schemes import INT8_WEIGHTS, Mode
from onnx_opt.passes.quantize.settings import Settings
from onnx_opt.passes.quantize.workspace import Workspace
from onnx_opt.quantization.collection import collect
from onnx_opt.quantization.evidence import Evidence
from onnx_opt.quantization.preparation import Prepared
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.io.spill import Spill
from onnx_opt.rewriter.ir.dtypes import Array

Plans = Mapping[Layer, Plan]
"""A layer that has none stays float."""

_MATTERS = "it adds much error for its cost"
_SLOW = "it is slower in integers"


class Candidates:
    """Call `plan` first. `reasons` says why a layer is wider than its scheme."""

    def __init__(
        self,
        prepared: Prepared,
        evidence: Evidence,
        settings: Settings,
        workspace: Workspace,
        device: str,
        progress: Callable[[str], None],
    ) -> None:
        self._prepared = prepared
        self._evidence = evidence
        self._settings = settings
        self._workspace = workspace
        self._device = device
        self._progress = progress
        self._probes = Probes(prepared.layers, prepared.steps)
        self._statistics = evidence.statistics or Statistics()
        self._wider: dict[Layer, Plan] = {}
        self._uncorrected: dict[Plan, Plan] = {}
        self.reasons: dict[Layer, str] = {}
        self.unreached: list[Layer] = []

    def plan(self, layers: Sequence[Layer], seeder: Seeder, *, mix: bool) -> Plans:
        """Rounds all these layers. With `mix`, the few that matter most are wider in the result."""
        prepared, settings = self._prepared, self._settings
        influence = Influence()
        if samples := self._evidence.samples or self._evidence.checks:
            self._progress("ranking the layers")
            feeds = [feed.arrays for feed in samples]
            graph = prepared.model.graph
            influence = measure_influence(graph, prepared.layers, prepared.steps, feeds, seeder, self._workspace)
        choices = {layer: self._choice(layer) for layer in layers}
        if mix:
            mixed = mix_bits(choices, influence)
            self.reasons |= {layer: _MATTERS for layer in layers if mixed[layer] != choices[layer]}
            choices = mixed
        convs = [each for each in layers if each.kind is Kind.CONV and choices[each].precision.mode is Mode.STATIC]
        self._progress("choosing ranges")
        activations = choose_activations(prepared.steps, convs, self._probes, self._statistics, influence, settings)
        self._planner = Planner(self._probes, self._statistics, influence, activations, settings, self._workspace)
        plans = self._round(choices)
        plans |= self._planner.plan_tables([layer for layer in layers if layer.kind is Kind.TABLE], plans)
        self.narrowest: Plans = {layer: plans[layer] for layer in layers}
        size = sum(weight.size for weight in {layer.weight for layer in prepared.layers})
        self._estimates = Estimates(self.narrowest, prepared.steps, activations, influence, settings.target, size)
        self.losses = self._estimates.losses()
        wide = self._estimates.worth_widening() if mix else {}
        self.reasons |= {layer: _SLOW if is_slow else _MATTERS for layer, is_slow in wide.items()}
        return self._with_corrected_biases(self.widened(self.narrowest, wide))

    def ranked(self, plans: Plans) -> list[Layer]:
        """The planned layers, those first that are estimated to add most to the output's error."""
        return sorted(plans, key=lambda layer: -self.loss(layer, plans[layer]))

    def loss(self, layer: Layer, plan: Plan) -> float:
        return self.losses[layer] if plan.pieces is self.narrowest[layer].pieces else plan.weight_loss

    def can_widen(self, layer: Layer, plan: Plan) -> bool:
        return plan.precision != INT8_WEIGHTS or self._estimates.stays_float(layer)

    def widened(self, plans: Plans, layers: Collection[Layer]) -> Plans:
        """These layers get float inputs and eight-bit weights, or stay float if they are small."""
        small = [layer for layer in layers if self._estimates.stays_float(layer)]
        stored = [layer for layer in layers if layer not in small and plans[layer].precision != INT8_WEIGHTS]
        weights = {layer.weight_key for layer in stored if layer not in self._wider}
        missing = {layer: Choice(INT8_WEIGHTS) for layer in self.narrowest if layer.weight_key in weights}
        self._wider |= self._planner.plan(missing, lambda: None)
        result = dict(self.without(plans, small)) | {layer: self._wider[layer] for layer in stored}
        tied = {layer.weight for layer in stored if layer.is_tied}
        return result | self._planner.plan_tables(
            [t for t in result if t.kind is Kind.TABLE and t.weight in tied], result
        )

    def without(self, plans: Plans, layers: Collection[Layer]) -> Plans:
        """These layers stay float. Corrections for the errors of earlier layers then no longer hold, and go."""
        floats = set(layers)
        return {layer: self._uncorrected.get(plan, plan) for layer, plan in plans.items() if layer not in floats}

    def build(self, plans: Plans) -> Model:
        return quantized_copy(self._prepared.model, plans, self._planner.activations, self._settings.target)[0]

    def _choice(self, layer: Layer) -> Choice:
        """A fixed range needs an input that calibration has seen move."""
        precision = self._settings.precision(layer)
        if precision.mode is not Mode.STATIC:
            return Choice(precision)
        moments = self._statistics.moments.get(self._probes.moment_keys[layer])
        if moments is None:
            self.unreached.append(layer)
            self.reasons[layer] = "no feed reached it"
        elif moments.count > 1 and np.array_equal(moments.lows[..., 0], moments.highs[..., 0]):
            self.reasons[layer] = "its input never varied"
        return Choice(INT8_WEIGHTS if layer in self.reasons else precision)

    def _with_corrected_biases(self, plans: Plans) -> Plans:
        model, feeds = self._prepared.model, [(feed.label, feed.arrays) for feed in self._evidence.samples]
        if not feeds or sum(each.loss for each in self._planner.activations.values()) < SMALL_LOSS:
            return plans
        self._progress("correcting biases")
        quantized, convs = quantized_copy(model, plans, self._planner.activations, self._settings.target)
        corrected = dict(plans)
        for layer, correction in bias_corrections(model.graph, quantized.graph, convs, feeds).items():
            plan = plans[layer]
            corrected[layer] = replace(plan, bias=correction if plan.bias is None else plan.bias + correction)
            self._uncorrected[corrected[layer]] = plan
        return corrected

    def _round(self, choices: Mapping[Layer, Choice]) -> dict[Layer, Plan]:
        model, evidence, done = self._prepared.model, self._evidence, itertools.count(1)
        choices = {layer: choice for layer, choice in choices.items() if layer.kind is not Kind.TABLE}

        def advance() -> None:
            self._progress(f"rounding: {next(done)} of {len(choices)} layers")

        groups = self._planner.groups(choices) if evidence.feeds else []
        groups = [group for group in groups if group[0].kind is Kind.PRODUCT and can_sweep(model.graph, group)]
        swept = {layer for group in groups for layer in group}
        others = {layer: choice for layer, choice in choices.items() if layer not in swept}
        watched = [layer.index for layer in others if layer in self._probes.moment_keys]
        if evidence.feeds and evidence.statistics is None and watched:
            gathered = collect(model, iter(evidence.feeds), self._device, None, self._progress, watched)
            self._statistics.moments.update(gathered.moments)
        plans, spill = self._planner.plan(others, advance), Spill(MEMORY_FOR_CODES)

        def round_group(
            group: Sequence[Layer], moments: Moments | None, drifts: Mapping[Layer, Drift]
        ) -> Callable[[Layer], tuple[Array, Array | None]]:
            plans.update(
                spilled(self._planner.plan_group({each: choices[each] for each in group}, moments, drifts), spill)
            )
            for _ in group:
                advance()
            return lambda layer: (
                np.concatenate([each.sample()[0] for each in plans[layer].pieces], 1),
                plans[layer].bias,
            )

        if groups:
            Sweep(model.graph, groups, [(feed.label, feed.arrays) for feed in evidence.feeds], self._workspace).run(
                round_group
            )
        return plans
