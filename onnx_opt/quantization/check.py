"""Compares a quantized model's outputs with the float model's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_opt.passes.quantize.padding import padding_masks, without_padding
from onnx_opt.passes.quantize.planning import decibels
from onnx_opt.quantization.feeds import NamedFeed
from onnx_opt.quantization.runner import Runner
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.rewriter.ops import definition


class Judge:
    """Holds the float model's results. It compares the float outputs that are the same on every run."""

    def __init__(self, model: Model, feeds: Sequence[NamedFeed], device: str) -> None:
        self._feeds, self._device = list(feeds), device
        self._names = [tensor.name for tensor in model.graph.outputs]
        self._expected: list[dict[int, Array]] = []
        run = Runner(model, device) if feeds else None
        random = any((operator := definition(node)) and operator.random for node in model.graph.walk())
        for feed in feeds:
            assert run is not None
            outputs = _run(run, feed)
            again = _run(run, feed) if random else outputs
            self._expected.append(
                {
                    position: y
                    for position, (y, repeat) in enumerate(zip(outputs, again, strict=True))
                    if _is_real(y) and (y is repeat or np.array_equal(y, repeat, equal_nan=True))
                }
            )

    @property
    def can_compare(self) -> bool:
        return any(self._expected)

    def sqnr(self, model: Model, *, feeds: int | None = None) -> dict[str, float | None]:
        """Each output's SQNR in dB over the first `feeds`; None for one whose shape changed."""
        if not self.can_compare:
            return {}
        run, reshaped = Runner(model, self._device), set()
        powers: dict[int, Array] = {}
        for feed, expected in list(zip(self._feeds, self._expected, strict=True))[:feeds]:
            outputs, masks = _run(run, feed), padding_masks(feed.arrays)
            for position, want in expected.items():
                powers.setdefault(position, np.zeros(2))
                if (got := outputs[position]).shape != want.shape:
                    reshaped.add(position)
                elif want.ndim > 2:
                    powers[position] += _powers(without_padding(want, masks), without_padding(got, masks))
                else:
                    powers[position] += _powers(want, got)
        return {self._names[p]: None if p in reshaped else decibels(*map(float, powers[p])) for p in powers}


def _run(run: Runner, feed: NamedFeed) -> list[Any]:
    try:
        return run(feed.arrays)
    except InputError as error:
        raise InputError(f"{feed.label}: {error}") from error


def _is_real(value: Any) -> bool:
    return isinstance(value, np.ndarray) and dtypes.is_float(value.dtype) and bool(np.isfinite(value).any())


def _powers(want: Array, got: Array) -> tuple[float, float]:
    """Of the signal and of the error, where the float model's result is finite."""
    if not (finite := np.isfinite(want)).all():
        want, got = want[finite], got[finite]
    with np.errstate(all="ignore"):
        signal = want.astype(np.float64).ravel()
        error = signal - got.ravel().astype(np.float32, copy=False)
        return float(signal @ signal), float(np.nan_to_num(error @ error, nan=np.inf, posinf=np.inf))
