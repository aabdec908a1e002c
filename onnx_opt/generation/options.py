"""Checks what a caller passes."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from onnx_opt.generation.decoding import Sampling
from onnx_opt.rewriter.errors import InputError

_LARGEST_TOKEN = 2**31 - 1
_MOST_KEPT = 2**31


@dataclass(frozen=True)
class Options:
    max_new_tokens: int
    stop_tokens: frozenset[int]
    sampling: Sampling
    seed: int | None
    logprobs: bool


def whole_number(name: str, value: Any, least: int) -> int:
    if not _is_whole(value) or value < least:
        raise InputError(f"{name} is {value!r}; make it a whole number of at least {least}")
    return int(value)


def token_ids(label: str, values: Any, vocabulary: int | None) -> list[int]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise InputError(f"{label} is of type {type(values).__name__}; pass a list of token ids")
    tokens = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(tokens, Iterable):
        raise InputError(f"{label} is a single number; pass a list of token ids")
    tokens = list(tokens)
    largest = _LARGEST_TOKEN if vocabulary is None else vocabulary - 1
    # Long prompts are the usual case, so they are first checked as a whole.
    if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) <= largest:
        return tokens
    for token in tokens:
        if not _is_whole(token):
            raise InputError(f"{label} holds {token!r}, which is no token id; pass whole numbers")
        if not 0 <= token <= largest:
            raise InputError(
                f"{label} holds the token {token}, which is outside the vocabulary of 0 to {largest}; "
                "use the model's own tokenizer"
            )
    return list(map(int, tokens))


def sampling(temperature: Any, top_k: Any, top_p: Any) -> Sampling:
    if not _is_real(temperature) or not 0 <= temperature < math.inf:
        raise InputError(f"temperature is {temperature!r}; make it 0 for the likeliest token, or positive to sample")
    if top_p is not None and not (_is_real(top_p) and 0 < top_p <= 1):
        raise InputError(f"top_p is {top_p!r}; make it above 0 and at most 1")
    kept = None if top_k is None else min(whole_number("top_k", top_k, 1), _MOST_KEPT)
    if temperature == 0 or kept == 1:
        return Sampling()
    return Sampling(float(temperature), kept, None if top_p in (None, 1) else float(top_p))


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
