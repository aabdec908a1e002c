"""Text to tokens and back, with a folder's `tokenizer.json` and chat template."""

from __future__ import annotations

import functools
import importlib
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from onnx_opt.generation.export import read_json
from onnx_opt.rewriter.errors import InputError, ModelError, OnnxOptError, UnsupportedError

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class Text:
    """Reads its files on first use, so that token ids work without them and without the libraries."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    @functools.cached_property
    def is_available(self) -> bool:
        try:
            self.require()
        except OnnxOptError:
            return False
        return True

    def require(self) -> None:
        """Raise unless there is a tokenizer."""
        self.decode([])

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"a prompt is not valid text ({error.reason}); convert it to UTF-8") from error
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))

    def stop_tokens(self) -> tuple[int, ...]:
        """The tokenizer's end of text, for a folder whose configuration names none."""
        name = self._special_tokens().get("eos_token") if self.is_available else None
        token = self._tokenizer.token_to_id(name) if name else None
        return () if token is None else (token,)

    def render_chat(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation as the model was trained to read it, up to where its answer begins."""
        self.require()
        source = self._chat_template()
        environment = _sandbox()
        try:
            template = environment.from_string(source)
            return str(template.render(messages=messages, add_generation_prompt=True, **self._special_tokens()))
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template failed ({error}); check the messages and the template") from error

    @functools.cached_property
    def _tokenizer(self) -> Any:
        if self._folder is None or not (path := self._folder / "tokenizer.json").exists():
            raise InputError("text needs a tokenizer.json beside the model; put one there, or pass token ids")
        library = _library("tokenizers")
        # A tokenizer that was saved for training may cut or pad every text.
        content = read_json(path) | {"truncation": None, "padding": None}
        try:
            tokenizer = library.Tokenizer.from_str(json.dumps(content))
            return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # since tokenizers 1.0
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"{str(path)!r} is no tokenizer ({error}); download it again") from error

    def _config(self) -> dict[str, Any]:
        return read_json(self._folder / "tokenizer_config.json") if self._folder else {}

    def _special_tokens(self) -> dict[str, str]:
        config = self._config()
        entries = {name: config.get(name) for name in _SPECIAL_TOKENS}
        texts = {name: entry.get("content") if isinstance(entry, dict) else entry for name, entry in entries.items()}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    def _chat_template(self) -> str:
        if self._folder and (path := self._folder / "chat_template.jinja").exists():
            try:
                return path.read_text("utf-8-sig")
            except (OSError, ValueError) as error:
                raise ModelError(f"cannot read {str(path)!r} ({error}); save it as UTF-8") from error
        template = self._config().get("chat_template")
        if isinstance(template, list):
            named = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
            template = named.get("default")
        if not isinstance(template, str):
            raise InputError("the model has no chat template; add chat_template.jinja beside it, or pass plain text")
        return template


class TextStream:
    """Turns tokens into text as they come. A token's text depends on its neighbours, and may be half a character."""

    def __init__(self, text: Text) -> None:
        self._text = text
        self._tokens: list[int] = []
        self._shown = 0
        """How many of the tokens are only context for the others."""

    def push(self, token: int) -> str:
        self._tokens.append(token)
        piece = self.rest()
        if not piece or piece.endswith(_INCOMPLETE):
            return ""
        self._tokens = self._tokens[self._shown :]
        self._shown = len(self._tokens)
        return piece

    def rest(self) -> str:
        """What is held back."""
        return self._text.decode(self._tokens)[len(self._text.decode(self._tokens[: self._shown])) :]


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        raise UnsupportedError(f"text needs {package}; install onnx-opt[text], or pass token ids") from error


def _sandbox() -> Any:
    """Templates come with downloaded models, so they get no access to Python. The rest is what transformers offers."""
    environment = _library("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _generation_tag()]
    )
    environment.globals.update(raise_exception=_raise, strftime_now=lambda pattern: time.strftime(pattern))
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment


def _generation_tag() -> type:
    """`{% generation %}` marks the model's own words for training, and changes no text."""

    def parse(_: object, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    return type("Generation", (_library("jinja2.ext").Extension,), {"tags": {"generation"}, "parse": parse})


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
