"""`Generator`."""

from __future__ import annotations

import typing
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx.parser

from onnx_opt.generation import options as checks
from onnx_opt.generation.decoding import MOST_STEPS, Batch, Decoder
from onnx_opt.generation.encoder import Encoder
from onnx_opt.generation.export import Export, open_export
from onnx_opt.generation.fixed_cache import FixedCacheDecoder
from onnx_opt.generation.growing_cache import GrowingCacheDecoder
from onnx_opt.generation.options import Options
from onnx_opt.generation.prompts import Prompt, PromptReader
from onnx_opt.generation.rows import Row, grow
from onnx_opt.generation.text import Text, TextStream
from onnx_opt.passes.generate.expressions import UnprovenError
from onnx_opt.passes.generate.signature import no_decoder, read_signature, vocabulary_size
from onnx_opt.passes.generate.sizes import token_shape
from onnx_opt.passes.generate.step import Step, make_step
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.io.files import ModelSource
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.sessions.session import Session

_DEFAULT_LENGTH = 4096
_WHOLE_TENSOR_SCALES = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul")
# The GPU runs this many steps before the host looks for a stop token or shows text. More would be wasted at the end.
_STEPS_BETWEEN_LOOKS = 8


@dataclass(frozen=True)
class Completion:
    """What was generated after one prompt."""

    tokens: list[int]
    text: str | None
    """Without special tokens. None if there is no tokenizer."""
    logprobs: list[float] | None
    """Of each token in the model's own distribution, before temperature, top-k and top-p. None unless asked for."""
    finish_reason: Literal["stop", "length"]


class Generator:
    """A language model, ready to generate. Threads can share it.

    model: a folder that an exporter wrote, the decoder's file in it, or a loaded model.
    device, precision: as for `Session`.
    max_length: the most tokens in a prompt and its completion together. None takes the model's own.
    """

    def __init__(
        self, model: ModelSource, *, device: str = "cpu", precision: str | None = None, max_length: int | None = None
    ) -> None:
        if max_length is not None:
            max_length = checks.whole_number("max_length", max_length, 1)
        _check_device(device, precision)
        export = open_export(model)
        graph = export.decoder.graph
        signature = read_signature(graph)
        if not signature.caches:
            raise no_decoder("it has no cache of keys and values")
        encoder = Encoder(export, signature, device=device, precision=precision) if signature.context else None
        max_length = max_length or export.settings.max_length or _DEFAULT_LENGTH
        self._decoder = _open_decoder(export, device, precision, max_length)
        self._encoder = encoder
        self._stop_tokens = export.settings.stop_tokens
        self._text = Text(export.folder)
        self._reader = PromptReader(
            text=self._text,
            vocabulary=vocabulary_size(graph, signature.tokens),
            max_length=self._decoder.max_length,
            takes_batches=token_shape(graph, signature)[0] != 1 and not _mixes_rows(export),
            encoder=encoder,
            start_token=export.settings.start_token,
        )
        self._runs_ahead = device != "cpu" and isinstance(self._decoder, FixedCacheDecoder)

    def generate(
        self,
        prompts: Sequence[Prompt] | Array,
        *,
        max_new_tokens: int = 64,
        stop_tokens: Iterable[int] | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        logprobs: bool = False,
        encoder_inputs: Mapping[str, Any] | None = None,
    ) -> list[Completion]:
        """One completion for each prompt.

        stop_tokens: None for the model's own, () for none. A stop token is the last of its completion's tokens.
        temperature: 0 takes the likeliest token. Otherwise one is drawn from the `top_k` likeliest, and of those
            from the fewest that have `top_p` of the probability.
        encoder_inputs: the encoder's feed, with a row for each prompt. The prompts then begin the decoder's text.
            Without it, an encoder-decoder's prompts go to its encoder.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise InputError(f"prompts is of type {type(prompts).__name__}; pass a list, even for one prompt")
        options = self._options(max_new_tokens, stop_tokens, temperature, top_k, top_p, seed, logprobs)
        rows, progress = self._start(list(prompts), options, encoder_inputs, watched=bool(options.stop_tokens))
        for _ in progress:
            pass
        return [self._completion(row, options) for row in rows]

    def stream(
        self,
        prompt: Prompt,
        *,
        max_new_tokens: int = 64,
        stop_tokens: Iterable[int] | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        encoder_inputs: Mapping[str, Any] | None = None,
    ) -> typing.Generator[str, None, Completion]:
        """The text for one prompt, in pieces as it comes. The options are as for `generate`.

        The iterator returns the completion, as the value of its `yield from` or StopIteration.
        """
        self._text.require()
        options = self._options(max_new_tokens, stop_tokens, temperature, top_k, top_p, seed, False)
        (row,), progress = self._start([prompt], options, encoder_inputs, watched=True)
        return self._pieces(row, progress, options)

    def _pieces(self, row: Row, progress: Iterator[None], options: Options) -> typing.Generator[str, None, Completion]:
        stream = TextStream(self._text)
        shown = 0
        for _ in progress:
            yield from filter(None, map(stream.push, row.tokens[shown:]))
            shown = len(row.tokens)
        if rest := stream.rest():
            yield rest
        return self._completion(row, options)

    def _options(
        self, max_new_tokens: Any, stop_tokens: Any, temperature: Any, top_k: Any, top_p: Any, seed: Any, logprobs: bool
    ) -> Options:
        if stop_tokens is None:
            stop_tokens = self._stop_tokens or self._text.stop_tokens()
        return Options(
            max_new_tokens=checks.whole_number("max_new_tokens", max_new_tokens, 0),
            stop_tokens=frozenset(checks.token_ids("stop_tokens", stop_tokens, None)),
            sampling=checks.sampling(temperature, top_k, top_p),
            seed=None if seed is None else checks.whole_number("seed", seed, 0),
            logprobs=bool(logprobs),
        )

    def _start(
        self, prompts: list[Prompt], options: Options, encoder_inputs: Mapping[str, Any] | None, *, watched: bool
    ) -> tuple[list[Row], Iterator[None]]:
        """Checks everything now. The work is done as the iterator is consumed."""
        texts, groups = self._reader.read(prompts, encoder_inputs)
        seeds = np.random.SeedSequence(options.seed).spawn(len(texts))
        rooms = [min(options.max_new_tokens, self._decoder.max_length - len(text)) for text in texts]
        rows = [Row(room, options.stop_tokens, np.random.default_rng(s)) for room, s in zip(rooms, seeds, strict=True)]
        steps_at_once = (_STEPS_BETWEEN_LOOKS if watched else MOST_STEPS) if self._runs_ahead else 1

        def progress() -> Iterator[None]:
            for part, source in groups:
                context = self._encoder.encode(source) if self._encoder else {}
                batch = Batch(texts[part], context, options.sampling, max(rooms[part]))
                yield from grow(self._decoder, batch, rows[part], steps_at_once)

        return rows, progress()

    def _completion(self, row: Row, options: Options) -> Completion:
        return Completion(
            tokens=row.tokens,
            text=self._text.decode(row.tokens) if self._text.is_available else None,
            logprobs=row.logprobs if options.logprobs else None,
            finish_reason="stop" if row.has_stopped else "length",
        )


def _check_device(device: str, precision: str | None) -> None:
    """A Session refuses a wrong name or a missing GPU. This one does so before a large model is read."""
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18]> g (float x) => (float y) {y = Neg(x)}')
    Session(model, device=device, precision=precision)


def _mixes_rows(export: Export) -> bool:
    """One scale for a whole tensor would make a text depend on the others of its batch, and on their padding."""
    models = filter(None, (export.decoder, export.encoder))
    return any(node.op in _WHOLE_TENSOR_SCALES for model in models for node in model.graph.walk())


def _open_decoder(export: Export, device: str, precision: str | None, max_length: int) -> Decoder:
    try:
        step = _proven_step(export, "cpu" if device == "cpu" else "cuda")
    except UnprovenError as reason:
        warnings.warn(
            f"generation will be slow, because {reason}: "
            "each prompt runs by itself, and its cache is copied for every token",
            stacklevel=3,
        )
        return GrowingCacheDecoder(
            export.decoder, export.first, device=device, precision=precision, max_length=max_length
        )
    if not step.takes_prompts and not export.encoder:
        warnings.warn("long prompts will be slow, because this export continues by one token at a time", stacklevel=3)
    return FixedCacheDecoder(step, device=device, precision=precision, max_length=max_length)


def _proven_step(export: Export, kind: str) -> Step:
    try:
        return make_step(export.decoder, kind)
    except UnprovenError:
        # A decoder that has another for the prompt was traced with one token, and may be right only for that.
        if export.first is None:
            raise
        return make_step(export.decoder, kind, one_token=True)
