"""Finds the models and the settings in a folder that an exporter wrote."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_opt.passes.generate.branches import branch_of, is_merged
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import ModelError
from onnx_opt.rewriter.io.files import ModelSource, load

_MERGED, _FIRST, _WITH_PAST = "decoder_model_merged", "decoder_model", "decoder_with_past_model"
_DECODERS = ("model", _MERGED, _WITH_PAST, "decoder")
_LENGTHS = ("max_position_embeddings", "n_positions", "max_target_positions", "context_length")
_LISTED_FILES = 4


@dataclass(frozen=True)
class Settings:
    """What the configuration files say."""

    stop_tokens: tuple[int, ...] = ()
    start_token: int | None = None
    """What an encoder-decoder's text begins with."""
    max_length: int | None = None


@dataclass(frozen=True)
class Export:
    decoder: Model
    """Continues from a cache."""
    first: Model | None
    """Takes the first tokens and no cache, if the export has a graph for that."""
    encoder: Model | None
    folder: Path | None
    """Where the tokenizer and the configuration would be."""
    settings: Settings


def open_export(source: ModelSource) -> Export:
    """From a folder, from the decoder's file in it, or from a model in memory."""
    folder = first = encoder = None
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        source = path = _with_cache(_decoder_in(path) if path.is_dir() else path)
        folder = path.absolute().parent
        # Repositories on the Hugging Face Hub keep the models one level down.
        if folder.name == "onnx" and not (folder / "config.json").exists():
            folder = folder.parent
        first = _sibling(path, {_WITH_PAST: _FIRST})
        encoder = _sibling(path, {_MERGED: "encoder_model", _WITH_PAST: "encoder_model", "decoder": "encoder"})
    decoder = load(source)
    if is_merged(decoder):
        first = branch_of(decoder, with_cache=False)
        decoder = branch_of(decoder, with_cache=True)
    return Export(decoder, first, encoder, folder, _read_settings(folder) if folder else Settings())


def read_json(path: Path) -> dict[str, Any]:
    """An object, which is empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot read {str(path)!r} ({error}); repair it or download it again") from error
    if not isinstance(content, dict):
        raise ModelError(f"{str(path)!r} holds no JSON object; repair it or download it again")
    return content


def _decoder_in(folder: Path) -> Path:
    files = sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx"))
    for stem in _DECODERS:
        for path in files:
            if path.stem == stem:
                return path
    if len(files) == 1:
        return files[0]
    if not files:
        raise ModelError(f"{str(folder)!r} holds no .onnx file; export the model to it first")
    names = ", ".join(repr(path.name) for path in files[:_LISTED_FILES])
    raise ModelError(f"{str(folder)!r} holds several models, such as {names}; name the decoder's file")


def _with_cache(path: Path) -> Path:
    """Of Optimum's two decoders, the one that continues."""
    other = path.with_name(path.name.replace(_FIRST, _WITH_PAST))
    return other if _MERGED not in path.name and other.exists() else path


def _sibling(decoder: Path, stems: dict[str, str]) -> Model | None:
    """The file that is named like the decoder's, but for one part. A suffix such as "_int4" may be on both."""
    for old, new in stems.items():
        if decoder.name.startswith(old):
            for name in (decoder.name.replace(old, new, 1), f"{new}.onnx"):
                if decoder.with_name(name).exists():
                    return load(decoder.with_name(name))
    return None


def _read_settings(folder: Path) -> Settings:
    config = read_json(folder / "config.json")
    genai = read_json(folder / "genai_config.json")
    sections = [read_json(folder / "generation_config.json"), genai.get("model"), config, config.get("text_config")]

    def numbers(*keys: str) -> Iterator[tuple[int, ...]]:
        for section in sections:
            for key in keys:
                value = section.get(key) if isinstance(section, dict) else None
                values = value if isinstance(value, list) else [] if value is None else [value]
                if not all(type(each) is int for each in values):
                    raise ModelError(f"{key} is {value!r} in {str(folder)!r}; make it a whole number")
                if values and min(values) >= 0:
                    yield tuple(values)

    return Settings(
        stop_tokens=next(numbers("eos_token_id"), ()),
        start_token=next(numbers("decoder_start_token_id"), (None,))[0],
        max_length=next(numbers(*_LENGTHS), (None,))[0],
    )
