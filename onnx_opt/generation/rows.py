"""The loop that grows a batch of texts until each has ended."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnx_opt.generation.decoding import Batch, Choices, Decoder
from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.rewriter.ir.dtypes import Array

# Few enough that a product with a sum of weights cannot round up to the whole sum.
_RANDOM_BITS = 32


@dataclass
class Row:
    """The new tokens of one prompt."""

    room: int
    """How many it may get."""
    stop_tokens: frozenset[int]
    random: np.random.Generator
    """Its own, so that neither the other rows nor the device change what it draws."""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def has_stopped(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self.stop_tokens

    @property
    def wanted(self) -> int:
        return 0 if self.has_stopped else self.room - len(self.tokens)


def grow(decoder: Decoder, batch: Batch, rows: Sequence[Row], steps_at_once: int) -> Iterator[None]:
    """Yields whenever the rows have got tokens. What is chosen for a row that has ended is dropped."""
    if not any(row.wanted for row in rows):
        return
    with decoder.begin(batch) as decoding:
        _record(decoding.prefill(_uniforms(rows, 1)), rows)
        yield
        while wanted := max(row.wanted for row in rows):
            _record(decoding.step(_uniforms(rows, min(wanted, steps_at_once))), rows)
            yield


def _uniforms(rows: Sequence[Row], count: int) -> Array:
    numbers = np.stack([row.random.random(count) for row in rows])
    return np.asarray(np.floor(numbers * 2**_RANDOM_BITS) / 2**_RANDOM_BITS)


def _record(choices: Choices, rows: Sequence[Row]) -> None:
    for row, tokens, logprobs in zip(rows, choices.tokens.tolist(), choices.logprobs.tolist(), strict=True):
        for token, logprob in zip(tokens, logprobs, strict=True):
            if not row.wanted:
                break
            if not math.isfinite(logprob):
                raise OnnxOptError("the model's logits are not finite; if it overflows in fp16, use bf16 or fp32")
            row.tokens.append(token)
            row.logprobs.append(logprob)
