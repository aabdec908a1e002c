"""Computes, once for a text, all that an encoder-decoder's steps read of the source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnx_opt.generation.arrays import element_type, padded, run_by_name, text_feed
from onnx_opt.generation.export import Export
from onnx_opt.passes.generate.branches import cross_cache_part
from onnx_opt.passes.generate.signature import (
    ENCODER_MASK,
    ENCODER_STATES,
    Signature,
    cache_key,
    is_cross_cache,
    read_signature,
    vocabulary_size,
)
from onnx_opt.rewriter.errors import InputError, ModelError
from onnx_opt.rewriter.ir.dtypes import INT64, Array
from onnx_opt.sessions.session import Session

_TOKENS, _MASK = "input_ids", "attention_mask"


class Encoder:
    def __init__(self, export: Export, decoder: Signature, *, device: str, precision: str | None) -> None:
        if export.encoder is None:
            raise ModelError(
                f"the decoder reads {decoder.context[0]!r} from an encoder, and none was found; "
                "pass the folder that also holds encoder_model.onnx"
            )
        self._wanted = decoder.context
        self._session = Session(export.encoder, device=device, precision=precision)
        self.input_names = [each.name for each in self._session.get_inputs()]
        self.reads_text = _TOKENS in self.input_names
        self.takes_padding = _MASK in self.input_names
        self.vocabulary = vocabulary_size(export.encoder.graph, _TOKENS)
        self._cross: tuple[Session, Signature] | None = None

        made = [output.name for output in self._session.get_outputs()]
        if export.first and not any(map(is_cross_cache, made)) and any(map(is_cross_cache, self._wanted)):
            session = Session(cross_cache_part(export.first), device=device, precision=precision)
            self._cross = session, read_signature(export.first.graph)
            made += [output.name for output in session.get_outputs()]
        for name in self._wanted:
            if name not in (ENCODER_STATES, ENCODER_MASK) and cache_key(name) not in map(cache_key, made):
                raise ModelError(f"no model in the folder computes {name!r}; put decoder_model.onnx there too")

    def feed_for(self, prompts: Sequence[Sequence[int]]) -> dict[str, Array]:
        feed = {_TOKENS: padded(prompts), _MASK: padded([[1] * len(prompt) for prompt in prompts])}
        types = {each.name: element_type(each) for each in self._session.get_inputs()}
        return {name: values.astype(types[name]) for name, values in feed.items() if name in types}

    def checked(self, inputs: Mapping[str, Any], rows: int) -> dict[str, Array]:
        """The caller's own inputs, each with one row for each prompt."""
        if not isinstance(inputs, Mapping):
            raise InputError(f"encoder_inputs is a {type(inputs).__name__}; pass a dict from input names to arrays")
        feed = {}
        for name, values in inputs.items():
            try:
                feed[name] = np.asarray(values)
            except (TypeError, ValueError) as error:
                raise InputError(f"the encoder's input {name!r} is no host array ({error}); convert it") from error
            if feed[name].shape[:1] != (rows,):
                shape = list(feed[name].shape)
                raise InputError(f"the encoder's input {name!r} has the shape {shape}; give it one row for each prompt")
        if self.takes_padding and _TOKENS in feed and _MASK not in feed:
            feed[_MASK] = np.ones(feed[_TOKENS].shape, INT64)
        return feed

    def encode(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """The decoder's context, by its names."""
        outputs = self._session.run(None, feed)
        results = dict(zip((output.name for output in self._session.get_outputs()), outputs, strict=True))
        states = outputs[0]
        context = {ENCODER_STATES: states, ENCODER_MASK: feed.get(_MASK, np.ones(states.shape[:2], INT64))}
        if self._cross:
            session, signature = self._cross
            # The tokens only tell the batch.
            results |= run_by_name(session, context | text_feed(signature, np.zeros((len(states), 1), INT64), 0))
        by_key = {cache_key(name): values for name, values in results.items()}
        return context | {name: by_key[cache_key(name)] for name in self._wanted if name not in context}
