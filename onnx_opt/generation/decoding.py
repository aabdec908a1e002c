"""What a Generator needs of a way to run a decoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from onnx_opt.passes.generate.sampling import OPTIONS
from onnx_opt.rewriter.ir.dtypes import FLOAT64, Array

MOST_STEPS = 128
"""The most tokens that one call of `step` can choose for each row."""


@dataclass(frozen=True)
class Sampling:
    """None turns an option off. Without a temperature, the likeliest token is chosen."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    def feed(self) -> dict[str, Array]:
        values = {name: getattr(self, name) for name in OPTIONS}
        return {name: np.array([] if value is None else [value], FLOAT64) for name, value in values.items()}


@dataclass(frozen=True)
class Batch:
    prompts: Sequence[Sequence[int]]
    context: Mapping[str, Array]
    """What an encoder gave, by the decoder's names for it."""
    sampling: Sampling
    new_tokens: int
    """The most that will be asked for."""


class Choices(NamedTuple):
    """Each is [batch, steps]. Once a row has `max_length` tokens, its further entries mean nothing."""

    tokens: Array
    logprobs: Array


class Decoding(Protocol):
    """One batch of texts as they grow. `uniforms` holds one number in [0, 1) for each token to choose."""

    def prefill(self, uniforms: Array) -> Choices:
        """Read the prompts, and choose the first new token."""

    def step(self, uniforms: Array) -> Choices:
        """Choose the next tokens, up to MOST_STEPS for each row. The host waits once, at the end."""


class Decoder(Protocol):
    """Threads can share it, and several decodings can be under way."""

    @property
    def max_length(self) -> int: ...

    def begin(self, batch: Batch) -> AbstractContextManager[Decoding]: ...
