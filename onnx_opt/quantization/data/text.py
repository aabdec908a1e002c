"""`TextFile`."""

from __future__ import annotations

import importlib
import json
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

import numpy as np

from onnx_opt.quantization.data.files import AnyPath, companion, evenly_spread, in_batches, read_text
from onnx_opt.quantization.data.tokens import MOST_WINDOWS, WINDOW, TokenInputs
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import InputError, UnsupportedError
from onnx_opt.rewriter.ir.dtypes import Array

_LINES_IN_A_FEED = 8
_MOST_LINES = 512
# Enough text for the most windows, at any usual number of characters for a token.
_CHARACTERS_FOR_A_TOKEN = 16
_PASSAGE = 8192


@dataclass(frozen=True)
class TextFile:
    """Calibration data from UTF-8 text. A decoder reads it in windows, and an encoder one line at a time.

    tokenizer: a tokenizer.json or its folder. By default, the one beside the text or the model.
    length: the tokens in a window, or the most in a line; 256 unless the model fixes it.
    """

    path: AnyPath
    _: KW_ONLY
    tokenizer: AnyPath | None = None
    length: int | None = None

    def __post_init__(self) -> None:
        if self.length is not None and self.length < 2:
            raise InputError(f"the length is {self.length} tokens; give 2 or more")


def text_feeds(source: TextFile, model: Model) -> Iterator[tuple[str, dict[str, Array]]]:
    path, inputs = Path(source.path), TokenInputs.of(model)
    text = read_text(path)
    if inputs is None:
        raise InputError(f"{str(path)!r} is text, but the model has no single input of token ids; pass feeds instead")
    if not text.strip():
        raise InputError(f"{str(path)!r} holds no text; put some typical text in it")
    tokenizer = _Tokenizer(companion("tokenizer.json", source.tokenizer, model, path.parent))
    length = inputs.length or source.length or WINDOW
    # An encoder's tokenizer puts a marker at the end of each text.
    if inputs.caches or not tokenizer.last:
        feeds = _windows(text, tokenizer, inputs, length)
    else:
        feeds = _lines(text, tokenizer, inputs, length)
    for index, feed in enumerate(feeds):
        yield f"part {index} of {str(path)!r}", feed


class _Tokenizer:
    """`first` and `last` are the markers that it puts around a text, such as Llama's first token."""

    def __init__(self, path: Path | None) -> None:
        if path is None:
            raise InputError("text needs the model's tokenizer; pass --tokenizer with its tokenizer.json")
        try:
            library = importlib.import_module("tokenizers")
        except ImportError as error:
            raise UnsupportedError("calibrating from text needs tokenizers; run `pip install tokenizers`") from error
        definition = read_text(path)
        try:
            # A tokenizer that was saved for training may cut or pad every text.
            tokenizer = library.Tokenizer.from_str(
                json.dumps(json.loads(definition) | {"truncation": None, "padding": None})
            )
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # since 1.0
            plain, marked = self.ids("a"), list(self._tokenizer.encode("a", add_special_tokens=True).ids)
            start = marked.index(plain[0])
        except Exception as error:  # the library raises no narrower type
            raise InputError(f"{str(path)!r} is not a tokenizer ({error}); pass the model's tokenizer.json") from error
        self.first: list[int] = marked[:start]
        self.last: list[int] = marked[start + len(plain) :]
        # Some models count positions by it.
        self.padding: int = self._tokenizer.token_to_id("[PAD]") or self._tokenizer.token_to_id("<pad>") or 0

    def ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


def _windows(text: str, tokenizer: _Tokenizer, inputs: TokenInputs, length: int) -> Iterator[dict[str, Array]]:
    passages = [text[start : start + _PASSAGE] for start in range(0, len(text), _PASSAGE)]
    ids = tokenizer.ids(
        "".join(evenly_spread(passages, -(-MOST_WINDOWS * length * _CHARACTERS_FOR_A_TOKEN // _PASSAGE)))
    )
    body = max(length - len(tokenizer.first), 1)
    if len(ids) < body:
        return inputs.windows(np.array(tokenizer.first + ids, np.int64), length)
    starts = evenly_spread(list(range(0, len(ids) - body + 1, body)), MOST_WINDOWS)
    return inputs.windows(np.array([tokenizer.first + ids[start : start + body] for start in starts], np.int64))


def _lines(text: str, tokenizer: _Tokenizer, inputs: TokenInputs, length: int) -> Iterator[dict[str, Array]]:
    lines = evenly_spread([line for line in text.splitlines() if line.strip()], _MOST_LINES)
    body = max(length - len(tokenizer.first) - len(tokenizer.last), 0)
    rows = ((tokenizer.first + tokenizer.ids(line)[:body] + tokenizer.last)[:length] for line in lines)
    for batch in in_batches(rows, inputs.batch or (_LINES_IN_A_FEED if inputs.mask else 1), whole=bool(inputs.batch)):
        ids = np.full((len(batch), inputs.length or max(map(len, batch))), tokenizer.padding)
        mask = np.zeros_like(ids)
        for row, tokens in enumerate(batch):
            ids[row, : len(tokens)] = tokens
            mask[row, : len(tokens)] = 1
        yield inputs.feed(ids, mask)
