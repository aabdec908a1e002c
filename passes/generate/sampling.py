"""The choice of the next token, as nodes.

Nothing is sorted, because a sort would split a step on the GPU. Top-k, top-p and the draw itself each ask for the
least key at which a running sum reaches a target, and find it digit by digit. The sums are of whole numbers in
float64, so they are exact in any order, and no precision setting touches them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnx_opt.passes.generate.builder import Builder
from onnx_opt.rewriter import Tensor
from onnx_opt.rewriter.ir import dims
from onnx_opt.rewriter.ir.dtypes import FLOAT32, FLOAT64, INT64

OPTIONS = ("temperature", "top_k", "top_p")
"""Inputs that hold one number, or none to turn the option off. Their shapes alone decide which nodes run."""

# The likeliest token weighs this much, and one whose weight rounds to zero is never drawn.
_HEAVIEST = 2.0**32
# That happens well before its scaled logit is this far below the best.
_WIDEST_GAP = 32.0
# Logits are ranked to this many bits, which is as many as float32 has.
_RANK_BITS = 24
# A GPU wants few kernels, and the CPU few comparisons.
_BITS_AT_ONCE = {"cpu": 1, "cuda": 4}
_LARGEST_VOCABULARY = 2**20


@dataclass(frozen=True)
class Choice:
    token: Tensor
    """int64 [batch, 1]"""
    logprob: Tensor
    """float64 [batch, 1]: the token's log-probability in the model's own distribution."""


def choose_token(builder: Builder, logits: Tensor, uniforms: Callable[[Builder], Tensor], device: str) -> Choice:
    """Adds the inputs in OPTIONS. `logits` is [batch, vocabulary], and `uniforms` builds [batch, 1] in [0, 1)."""
    options = [builder.input(name, FLOAT64, [dims.named(f"has_{name}")]) for name in OPTIONS]
    op = builder.op
    logits = builder.cast(logits, FLOAT32)
    best = op("ReduceMax", logits, [1])
    sampler = _Sampler(logits, best, options[0], options[1], options[2], _BITS_AT_ONCE[device])
    token = builder.choose(
        _is_given(builder, sampler.temperature),
        lambda inner: sampler.draw(inner, uniforms(inner)),
        lambda inner: inner.op("ArgMax", logits, axis=1),
    )
    total = op("ReduceSum", op("Exp", op("Sub", logits, best)), [1])
    chosen = op("GatherElements", logits, token, axis=1)
    chosen, best, total = (builder.cast(x, FLOAT64) for x in (chosen, best, total))
    return Choice(token, op("Sub", op("Sub", chosen, best), op("Log", total)))


@dataclass(frozen=True)
class _Sampler:
    logits: Tensor
    best: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    bits_at_once: int

    def draw(self, builder: Builder, uniforms: Tensor) -> Tensor:
        """Tokens are laid along [0, 1) in the order of their ids, each as wide as it is likely."""
        op = builder.op
        gaps = op("Sub", builder.cast(self.best, FLOAT64), builder.cast(self.logits, FLOAT64))
        gaps = op("Div", gaps, _scalar(builder, self.temperature))
        weights = op("Round", op("Mul", op("Exp", op("Neg", gaps)), np.float64(_HEAVIEST)))
        ranks = self._ranks(builder, gaps)
        for option, keep in ((self.top_k, self._keep_count), (self.top_p, self._keep_mass)):
            weights = builder.choose(
                _is_given(builder, option),
                functools.partial(keep, weights=weights, ranks=ranks),
                functools.partial(_unchanged, weights=weights),
            )
        target = op("Add", op("Floor", op("Mul", uniforms, op("ReduceSum", weights, [1]))), np.float64(1))
        ids = op("Unsqueeze", builder.cast(builder.count_to(builder.size(weights, 1)), FLOAT64), [0])
        vocabulary = self.logits.info.dims[1]
        bits = ((vocabulary if isinstance(vocabulary, int) else _LARGEST_VOCABULARY) - 1).bit_length()
        return builder.cast(self._search(builder, ids, weights, target, bits), INT64)

    @staticmethod
    def _ranks(builder: Builder, gaps: Tensor) -> Tensor:
        """Whole numbers from 0, for the best token, up. They span only the gaps that occur, however hot the draw."""
        op = builder.op
        gaps = op("Min", gaps, np.float64(_WIDEST_GAP))
        span = op("Max", op("ReduceMax", gaps, [1]), np.float64(np.finfo(FLOAT64).tiny))
        return op("Ceil", op("Mul", op("Div", gaps, span), np.float64(2**_RANK_BITS - 1)))

    def _keep_count(self, builder: Builder, weights: Tensor, ranks: Tensor) -> Tensor:
        last = self._search(builder, ranks, None, _scalar(builder, self.top_k), _RANK_BITS)
        return builder.op("Where", builder.op("LessOrEqual", ranks, last), weights, np.float64(0))

    def _keep_mass(self, builder: Builder, weights: Tensor, ranks: Tensor) -> Tensor:
        target = builder.op("Mul", builder.op("ReduceSum", weights, [1]), _scalar(builder, self.top_p))
        last = self._search(builder, ranks, weights, target, _RANK_BITS)
        return builder.op("Where", builder.op("LessOrEqual", ranks, last), weights, np.float64(0))

    def _search(self, builder: Builder, keys: Tensor, weights: Tensor | None, target: Tensor, bits: int) -> Tensor:
        """For each row, the least key such that it and the smaller ones weigh `target`. Without weights, each is 1."""
        op = builder.op
        keys = op("Unsqueeze", keys, [1])
        each = np.float64(1) if weights is None else op("Unsqueeze", weights, [1])
        found = op("Identity", np.zeros((1, 1)))
        digits = np.arange(1.0, 2**self.bits_at_once)
        for shift in reversed(range(0, max(bits, 1), self.bits_at_once)):
            edges = op("Unsqueeze", op("Add", found, digits * 2**shift), [2])
            below = op("ReduceSum", op("Where", op("Less", keys, edges), each, np.float64(0)), [2], keepdims=0)
            steps = op("Where", op("Less", below, target), np.float64(2**shift), np.float64(0))
            found = op("Add", found, op("ReduceSum", steps, [1]))
        return found


def _unchanged(builder: Builder, weights: Tensor) -> Tensor:
    return weights


def _is_given(builder: Builder, option: Tensor) -> Tensor:
    return builder.op("Greater", builder.size(option, 0), np.int64(0))


def _scalar(builder: Builder, option: Tensor) -> Tensor:
    return builder.op("Reshape", option, [1, 1])
