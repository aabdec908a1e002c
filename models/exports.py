"""Folders as the exporters of language models write them, each with a tokenizer of single bytes."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx

from models.genai import genai
from models.llama import LlamaSize, llama
from models.optimum import VOCABULARY, Decoder, Family, encoder

END = 256
START = 257
"""The special tokens. The ids below them are bytes."""

_SPECIAL = ("<end>", "<start>", "<user>", "<model>")
_SIZE = LlamaSize(vocabulary=VOCABULARY)
_TEMPLATE = (
    "{% for m in messages %}<user>{{ m.content }}{{ eos_token }}{% endfor %}{{ '<model>' * add_generation_prompt }}"
)


def _split(family: Family) -> dict[str, onnx.ModelProto]:
    return {"decoder_model": Decoder(family).first(), "decoder_with_past_model": Decoder(family).with_past()}


EXPORTS: dict[str, Callable[[], dict[str, onnx.ModelProto]]] = {
    "pytorch-llama": lambda: {"model": llama(_SIZE).model},
    "genai-llama": lambda: {"model": genai(_SIZE)},
    "genai-window": lambda: {"model": genai(_SIZE, window=5)},
    "optimum-gpt2": lambda: {"model": Decoder().single()},
    "optimum-window": lambda: {"model": Decoder(window=5).single()},
    "optimum-evicting": lambda: {"model": Decoder(window=5, evicts=True).single()},
    "optimum-merged": lambda: {"decoder_model_merged": Decoder().merged()},
    "optimum-t5": lambda: {"encoder_model": encoder("t5"), "decoder_model_merged": Decoder("t5").merged()},
    "optimum-whisper": lambda: {"encoder_model": encoder("whisper"), **_split("whisper")},
}
"""Each gives its models by the stems of their files."""


def write_export(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for stem, model in EXPORTS[name]().items():
        onnx.save(model, folder / f"{stem}.onnx")
    tokens = {"eos_token_id": END, "decoder_start_token_id": START}
    files: dict[str, dict[str, Any]] = {
        "tokenizer.json": _tokenizer(),
        "tokenizer_config.json": {"eos_token": _SPECIAL[0], "chat_template": _TEMPLATE},
    }
    files.update({"genai_config.json": {"model": tokens}} if name.startswith("genai") else {"config.json": tokens})
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content), "utf-8")


def _tokenizer() -> dict[str, Any]:
    """GPT-2's format, which spells each byte as a printable character."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and not chr(byte).isspace()]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + at): byte for at, byte in enumerate(others)}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": END + at, "content": text, **flags} for at, text in enumerate(_SPECIAL)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
