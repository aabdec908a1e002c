"""Compares a quantized model's outputs with the float model's."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from onnx_opt.passes.quantize.algorithms.influence import downstream_of
from onnx_opt.passes.quantize.calibration.padding import padding_masks, without_padding
from onnx_opt.passes.quantize.layers import Layer
from onnx_opt.passes.quantize.plans import decibels
from onnx_opt.quantization.checking.detections import DenseDetector, Matches, SelectingDetector
from onnx_opt.quantization.checking.outputs import Nature, Output, describe_outputs, is_waveform, log_probabilities
from onnx_opt.quantization.checking.score import AGREEMENT, DETECTIONS, DIVERGENCE, LABELS, Score
from onnx_opt.quantization.data.feeds import NamedFeed
from onnx_opt.quantization.results import TaskMetric
from onnx_opt.quantization.runner import Runner
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import InputError, UnsupportedError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import FLOAT32, Array
from onnx_opt.verification.chance import with_same_seeds
from onnx_opt.verification.feeds import generate_feeds

_FRAME = 512
_ROWS_AT_ONCE = 64
_LARGEST_DIVERGENCE = 100.0


class Judge:
    """Holds the float model's outputs for some feeds. Given none, it tries to make one up."""

    def __init__(self, model: Model, layers: Sequence[Layer], feeds: Sequence[NamedFeed], device: str) -> None:
        self._device = device
        self._graph = model.graph
        self._cases: list[tuple[NamedFeed, list[Any]]] = []
        if feeds:
            run = self._runner(model)
            self._cases = [(feed, _run(run, feed)) for feed in feeds]
        else:
            with contextlib.suppress(UnsupportedError):
                self._add_generated_case(model)
        first = self._cases[0][1] if self._cases else [None] * len(model.graph.outputs)
        self.outputs = describe_outputs(model.graph, layers, first)
        self._detector = SelectingDetector.find(self.outputs, first) or DenseDetector.find(self.outputs, first)
        self._is_real = bool(feeds)

    @property
    def feed(self) -> NamedFeed | None:
        return self._cases[0][0] if self._cases else None

    def score(self, model: Model, quantized: Collection[Layer]) -> Score:
        tally = _Tally(self._detector)
        reached = downstream_of(self._graph, (layer.node for layer in quantized))
        compared = [output for output in self.outputs if output.nature is not Nature.UNCOMPARED]
        if self._cases and compared:
            run = self._runner(model)
            for feed, want in self._cases:
                with np.errstate(all="ignore"):
                    tally.add([each for each in compared if each.tensor in reached], feed, want, _run(run, feed))
        score = tally.score()
        score.untouched += [
            each.name for each in compared if each.tensor not in reached and each.nature is not Nature.LABELS
        ]
        score.secondary = {output.name for output in compared if output.nature is Nature.CACHE}
        score.waveforms = {output.name for output in compared if output.nature is Nature.WAVEFORM}
        if not self._is_real:  # what a model answers to noise says nothing of its task
            score.metrics = []
        return score

    def _runner(self, model: Model) -> Runner:
        return Runner(with_same_seeds(model, model)[0], self._device)

    def _add_generated_case(self, model: Model) -> None:
        run = self._runner(model)
        for arrays in generate_feeds(model):
            with contextlib.suppress(InputError):
                outputs = run(arrays)
                if any(
                    isinstance(y, np.ndarray) and dtypes.is_float(y.dtype) and np.isfinite(y).any() for y in outputs
                ):
                    self._cases.append((NamedFeed(0, "a generated feed", arrays), outputs))
                    return


class _Tally:
    """Sums over the feeds."""

    def __init__(self, detector: SelectingDetector | DenseDetector | None) -> None:
        self._detector = detector
        self._powers: dict[tuple[str, int], Array] = defaultdict(lambda: np.zeros(2))
        self._sums: dict[tuple[str, str], Array] = defaultdict(lambda: np.zeros(2))
        self._reshaped: dict[str, None] = {}

    def add(self, outputs: Sequence[Output], feed: NamedFeed, want: Sequence[Any], got: Sequence[Any]) -> None:
        masks, detector = padding_masks(feed.arrays), self._detector
        if isinstance(detector, SelectingDetector) and detector.boxes in outputs:
            self._add_selected(detector, want, got)
            outputs = [output for output in outputs if not output.is_selected]
        for output in outputs:
            a, b = want[output.position], got[output.position]
            if a.shape != b.shape:
                self._reshaped[output.name] = None
            elif output.nature is Nature.LABELS:
                self._sums[output.name, LABELS] += (a == b).sum(), a.size
            else:
                self._add_values(output, a, b, masks)
        if isinstance(detector, DenseDetector) and detector.boxes[0] in outputs and not self._reshaped:
            self._count(detector.boxes[0], detector.match(want, got))

    def score(self) -> Score:
        score = Score(reshaped=list(self._reshaped))
        names = dict.fromkeys(name for name, _ in self._powers if name not in self._reshaped)
        for name in names:
            parts = [pair for (each, _), pair in self._powers.items() if each == name and pair[1]]
            if parts:
                score.sqnr[name] = min(decibels(*map(float, pair)) for pair in parts)
            else:
                score.untouched.append(name)
        for (output, name), (total, count) in self._sums.items():
            if count and output not in (*self._reshaped, *score.untouched):
                score.metrics.append(
                    TaskMetric(output=output, name=name, value=float(total / count), samples=int(count))
                )
        return score

    def _add_selected(self, detector: SelectingDetector, want: Sequence[Any], got: Sequence[Any]) -> None:
        """The values of the detections that both models found are compared pair by pair."""
        matches = detector.match(want, got)
        self._count(detector.boxes, matches)
        for output in detector.aligned:
            if output.nature is not Nature.LABELS and len(matches.first):
                a, b = detector.rows(output, want)[matches.first], detector.rows(output, got)[matches.second]
                columns = output.cuts if output.axis in (-1, want[output.position].ndim - 1) else ()
                for index, pair in enumerate(zip(np.split(a, columns, -1), np.split(b, columns, -1), strict=True)):
                    self._powers[output.name, index] += _powers(*pair)

    def _count(self, boxes: Output, matches: Matches) -> None:
        self._sums[boxes.name, DETECTIONS] += len(matches.first), matches.wanted

    def _add_values(self, output: Output, want: Array, got: Array, masks: list[Array]) -> None:
        for index, (a, b) in enumerate(zip(output.parts(want), output.parts(got), strict=True)):
            self._powers[output.name, index] += _powers(_features(output, a, masks), _features(output, b, masks))
        if output.nature in (Nature.CLASSES, Nature.TOKENS) and want.size:
            want, got = (_features(output, y, masks).reshape(-1, y.shape[-1]) for y in (want, got))
            normalized = want.min() >= 0 and np.allclose(want.sum(1, dtype=FLOAT32), 1, atol=0.02)
            for start in range(0, len(want), _ROWS_AT_ONCE):
                a, b = (y[start : start + _ROWS_AT_ONCE].astype(FLOAT32) for y in (want, got))
                real = ~np.isnan(a).any(1)
                a, b = (np.log(np.maximum(y[real], 1e-30)) if normalized else y[real] for y in (a, b))
                self._sums[output.name, AGREEMENT] += (a.argmax(1) == b.argmax(1)).sum(), len(a)
                self._sums[output.name, DIVERGENCE] += _divergences(a, b).sum(), len(a)


def _run(run: Runner, feed: NamedFeed) -> list[Any]:
    try:
        return run(feed.arrays)
    except InputError as error:
        raise InputError(f"{feed.label}: {error}") from error


def _features(output: Output, y: Array, masks: list[Array]) -> Array:
    if output.nature is Nature.WAVEFORM and is_waveform(y):
        frames = np.lib.stride_tricks.sliding_window_view(y, _FRAME, -1)[..., :: _FRAME // 2, :]
        return np.abs(np.fft.rfft(frames * np.hanning(_FRAME)))
    return without_padding(y, masks) if y.ndim > 2 else y


def _divergences(want: Array, got: Array) -> Array:
    p, q = log_probabilities(want), log_probabilities(got)
    divergences = np.where(np.isfinite(p), np.exp(p) * (p - q), 0).sum(1, np.float64)
    return np.asarray(np.nan_to_num(divergences, nan=_LARGEST_DIVERGENCE).clip(0, _LARGEST_DIVERGENCE))


def _powers(want: Array, got: Array) -> tuple[float, float]:
    """Of the signal and of the error, where the float model's result is finite."""
    if not (finite := np.isfinite(want)).all():
        want, got = want[finite], got[finite]
    signal, error = want.astype(np.float64).ravel(), got.astype(np.float64).ravel()
    error -= signal
    return float(signal @ signal), float(np.nan_to_num(error @ error, nan=np.inf, posinf=np.inf))
