"""Turns what a caller passes into token ids for the decoder, and feeds for the encoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from onnx_opt.generation.encoder import Encoder
from onnx_opt.generation.options import token_ids
from onnx_opt.generation.text import Text
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.ir.dtypes import Array

Prompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]] | Array
"""A text, token ids, or a conversation of messages with a "role" and a "content"."""


class Group(NamedTuple):
    """Prompts that run as one batch."""

    rows: slice
    source: Mapping[str, Array]
    """The encoder's feed, if there is an encoder."""


@dataclass(frozen=True, kw_only=True)
class PromptReader:
    text: Text
    vocabulary: int | None
    max_length: int
    takes_batches: bool
    encoder: Encoder | None
    start_token: int | None

    def read(
        self, prompts: Sequence[Prompt], encoder_inputs: Mapping[str, Any] | None
    ) -> tuple[list[list[int]], list[Group]]:
        """How each of the decoder's texts begins, and which run together."""
        labels = ["the prompt"] if len(prompts) == 1 else [f"prompt {index}" for index in range(len(prompts))]
        labelled = list(zip(labels, prompts, strict=True))
        encoder = self.encoder
        if encoder is None:
            if encoder_inputs is not None:
                raise InputError("the model has no encoder; leave out encoder_inputs")
            texts = [self._checked(label, self._tokens(label, each, self.vocabulary)) for label, each in labelled]
            return texts, [Group(rows, {}) for rows in _slices(len(texts), self.takes_batches)]

        if encoder_inputs is not None:
            feed = encoder.checked(encoder_inputs, len(prompts))
            texts = [
                self._started(label, self._tokens(label, each, self.vocabulary, bare=True)) for label, each in labelled
            ]
            slices = _slices(len(texts), self.takes_batches)
            return texts, [Group(rows, {name: values[rows] for name, values in feed.items()}) for rows in slices]

        if not encoder.reads_text:
            names = ", ".join(map(repr, encoder.input_names))
            raise InputError(f"the encoder reads no text; pass {names} in encoder_inputs")
        sources = [self._checked(label, self._tokens(label, each, encoder.vocabulary)) for label, each in labelled]
        slices = _slices(len(sources), self.takes_batches and encoder.takes_padding)
        return [self._started(label, []) for label in labels], [
            Group(rows, encoder.feed_for(sources[rows])) for rows in slices
        ]

    def _tokens(self, label: str, prompt: Prompt, vocabulary: int | None, *, bare: bool = False) -> list[int]:
        """With `bare`, the tokenizer adds no special tokens. A chat template writes its own."""
        if isinstance(prompt, str):
            tokens: Any = self.text.encode(prompt, add_special_tokens=not bare) if prompt else []
        elif isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            messages: Any = prompt
            if not all(isinstance(message, Mapping) and "role" in message for message in messages):
                raise InputError(f'{label} holds a message without a role; give each a "role" and a "content"')
            tokens = self.text.encode(self.text.render_chat(messages), add_special_tokens=False)
        else:
            tokens = prompt
        return token_ids(label, tokens, vocabulary)

    def _started(self, label: str, tokens: list[int]) -> list[int]:
        """An encoder-decoder's text, with its start token. Whisper's may come after earlier words."""
        if self.start_token is None and not tokens:
            raise InputError(
                "no configuration gives the decoder_start_token_id; add it to config.json, "
                "or pass encoder_inputs and begin each prompt with that token"
            )
        return self._checked(label, tokens if self.start_token in (None, *tokens) else [self.start_token, *tokens])

    def _checked(self, label: str, tokens: list[Any]) -> list[int]:
        if not tokens:
            raise InputError(f"{label} is empty; give it at least one token")
        if len(tokens) > self.max_length:
            raise InputError(
                f"{label} has {len(tokens)} tokens, and max_length is {self.max_length}; "
                "shorten it, or raise max_length if the model has the positions"
            )
        return tokens


def _slices(count: int, together: bool) -> list[slice]:
    return [slice(0, count)] if together and count else [slice(row, row + 1) for row in range(count)]
