"""Compares a quantized model's outputs with the float model's."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_opt.passes.quantize.calibration.padding import padding_masks, without_padding
from onnx_opt.passes.quantize.layers import Kind, find_layers
from onnx_opt.passes.quantize.planning import decibels
from onnx_opt.quantization.feeds import NamedFeed
from onnx_opt.quantization.runner import Runner
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import InputError, UnsupportedError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.verification.chance import with_same_seeds
from onnx_opt.verification.feeds import generate_feeds

_SHORTEST_WAVEFORM, _FRAME = 4096, 512


class Judge:
    """Holds the float model's float outputs for some feeds. Given none, it tries to make one up."""

    def __init__(self, model: Model, feeds: Sequence[NamedFeed], device: str) -> None:
        self._device, self._names = device, [tensor.name for tensor in model.graph.outputs]
        self._cases: list[tuple[NamedFeed, dict[int, Array]]] = []
        if feeds:
            run = self._runner(model)
            self._cases = [(feed, _real_outputs(_run(run, feed))) for feed in feeds]
        else:
            with contextlib.suppress(UnsupportedError):
                self._add_generated_case(model)
        layers = find_layers(model.graph)
        is_vocoder = any(layer.kind is Kind.CONV_TRANSPOSE and len(layer.weight.shape) == 3 for layer in layers)
        expected = [item for _, outputs in self._cases for item in outputs.items()]
        self.can_compare = bool(expected)
        self.waveforms = {self._names[position] for position, y in expected if is_vocoder and _is_waveform(y)}
        """The outputs that are compared by their spectrograms, because a shift of phase cannot be heard."""

    def sqnr(self, model: Model, *, feeds: int | None = None) -> dict[str, float | None]:
        """Each output's SQNR in dB over the first `feeds`; None for one whose shape changed."""
        if not self.can_compare:
            return {}
        run, reshaped = self._runner(model), set()
        powers: dict[str, Array] = defaultdict(lambda: np.zeros(2))
        for feed, expected in self._cases[:feeds]:
            outputs, masks = _run(run, feed), padding_masks(feed.arrays)
            for position, want in expected.items():
                name, got = self._names[position], outputs[position]
                if got.shape != want.shape:
                    reshaped.add(name)
                else:
                    powers[name] += _powers(self._features(name, want, masks), self._features(name, got, masks))
        return {name: decibels(*map(float, pair)) for name, pair in powers.items()} | dict.fromkeys(reshaped)

    def _runner(self, model: Model) -> Runner:
        return Runner(with_same_seeds(model, model)[0], self._device)

    def _add_generated_case(self, model: Model) -> None:
        run = self._runner(model)
        for arrays in generate_feeds(model):
            with contextlib.suppress(InputError):
                if outputs := _real_outputs(run(arrays)):
                    self._cases.append((NamedFeed(0, "a generated feed", arrays), outputs))
                    return

    def _features(self, name: str, y: Array, masks: list[Array]) -> Array:
        if name in self.waveforms and _is_waveform(y):
            frames = np.lib.stride_tricks.sliding_window_view(y, _FRAME, -1)[..., :: _FRAME // 2, :]
            return np.abs(np.fft.rfft(frames * np.hanning(_FRAME)))
        return without_padding(y, masks) if y.ndim > 2 else y


def _run(run: Runner, feed: NamedFeed) -> list[Any]:
    try:
        return run(feed.arrays)
    except InputError as error:
        raise InputError(f"{feed.label}: {error}") from error


def _real_outputs(outputs: Sequence[Any]) -> dict[int, Array]:
    return {
        position: y
        for position, y in enumerate(outputs)
        if isinstance(y, np.ndarray) and dtypes.is_float(y.dtype) and np.isfinite(y).any()
    }


def _is_waveform(y: Array) -> bool:
    return y.ndim > 0 and y.shape[-1] >= _SHORTEST_WAVEFORM and all(size == 1 for size in y.shape[1:-1])


def _powers(want: Array, got: Array) -> tuple[float, float]:
    """Of the signal and of the error, where the float model's result is finite."""
    if not (finite := np.isfinite(want)).all():
        want, got = want[finite], got[finite]
    with np.errstate(all="ignore"):
        signal, error = want.astype(np.float64).ravel(), got.astype(np.float64).ravel()
        error -= signal
        return float(signal @ signal), float(np.nan_to_num(error @ error, nan=np.inf, posinf=np.inf))
