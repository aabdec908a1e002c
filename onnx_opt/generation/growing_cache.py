"""Runs a decoder as it was exported, for those whose cache is not shown to be only appended to.

It assumes nothing of masks or positions, so each text runs by itself, and its whole cache is copied for every token.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from onnx_opt.generation.arrays import run_by_name, text_feed
from onnx_opt.generation.decoding import Batch, Choices
from onnx_opt.passes.generate.signature import cache_key, read_signature
from onnx_opt.passes.generate.sizes import PAST, cache_shapes, token_shape
from onnx_opt.passes.generate.step import make_chooser
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.ir.dtypes import FLOAT32, FLOAT64, INT64, Array
from onnx_opt.sessions.session import Session


class GrowingCacheDecoder:
    def __init__(
        self, decoder: Model, first: Model | None, *, device: str, precision: str | None, max_length: int
    ) -> None:
        self.max_length = max_length
        self._signature = read_signature(decoder.graph)
        self._takes_prompts = token_shape(decoder.graph, self._signature)[1] != 1
        self._empty = {
            name: np.zeros([size if isinstance(size, int) else int(size != PAST) for size in shape], FLOAT32)
            for name, shape in cache_shapes(decoder.graph, self._signature).items()
        }
        self._session = Session(decoder, device=device, precision=precision)
        self._first = first and (Session(first, device=device, precision=precision), read_signature(first.graph))
        self.chooser = Session(make_chooser("cpu"))

    @contextmanager
    def begin(self, batch: Batch) -> Iterator[_Decoding]:
        yield _Decoding(self, batch)

    def read_prompt(self, prompt: Sequence[int], context: Mapping[str, Array]) -> tuple[Array, dict[str, Array]]:
        """The last position's logits, and the cache."""
        if self._first:
            session, signature = self._first
            results = run_by_name(session, {**context, **text_feed(signature, np.array([prompt]), 0)})
            by_key = {cache_key(name): values for name, values in results.items()}
            return _last(results[signature.logits]), {name: by_key[cache_key(name)] for name in self._empty}
        width = len(prompt) if self._takes_prompts else 1
        cache = self._empty
        for start in range(0, len(prompt), width):
            logits, cache = self.advance(prompt[start : start + width], start, cache, context)
        return logits, cache

    def advance(
        self, tokens: Sequence[int], past: int, cache: Mapping[str, Array], context: Mapping[str, Array]
    ) -> tuple[Array, dict[str, Array]]:
        signature = self._signature
        results = run_by_name(self._session, {**context, **cache, **text_feed(signature, np.array([tokens]), past)})
        return _last(results[signature.logits]), {name: results[present] for name, present in signature.caches.items()}


class _Decoding:
    def __init__(self, decoder: GrowingCacheDecoder, batch: Batch) -> None:
        self._decoder = decoder
        self._options = batch.sampling.feed()
        self._texts = [list(prompt) for prompt in batch.prompts]
        rows = range(len(batch.prompts))
        self._contexts = [{name: values[row : row + 1] for name, values in batch.context.items()} for row in rows]
        self._caches: list[dict[str, Array]] = [{} for _ in rows]

    def prefill(self, uniforms: Array) -> Choices:
        choices = _blank(uniforms)
        for row, text in enumerate(self._texts):
            logits, self._caches[row] = self._decoder.read_prompt(text, self._contexts[row])
            self._choose(logits, uniforms, choices, (row, 0))
        return choices

    def step(self, uniforms: Array) -> Choices:
        choices = _blank(uniforms)
        for row, column in np.ndindex(uniforms.shape):
            text = self._texts[row]
            if len(text) < self._decoder.max_length:
                logits, self._caches[row] = self._decoder.advance(
                    text[-1:], len(text) - 1, self._caches[row], self._contexts[row]
                )
                self._choose(logits, uniforms, choices, (row, column))
        return choices

    def _choose(self, logits: Array, uniforms: Array, choices: Choices, place: tuple[int, int]) -> None:
        feed = {"logits": logits, "uniforms": uniforms[place].reshape(1, 1), **self._options}
        token, logprob = self._decoder.chooser.run(None, feed)
        choices.tokens[place] = token.item()
        choices.logprobs[place] = logprob.item()
        self._texts[place[0]].append(token.item())


def _last(logits: Array) -> Array:
    return logits.reshape(-1, logits.shape[-1])[-1:].astype(FLOAT32)


def _blank(uniforms: Array) -> Choices:
    return Choices(np.zeros(uniforms.shape, INT64), np.zeros(uniforms.shape, FLOAT64))
