"""Models as text: .onnxtxt, .textproto and .json, through onnx's own parsers."""

from __future__ import annotations

import warnings
from pathlib import Path

import onnx
import onnx.parser
from google.protobuf import json_format, text_format

from onnx_opt.rewriter.errors import ModelError
from onnx_opt.rewriter.io.functions import too_deep

_LONGEST_DETAIL = 160
# onnx's parser reports a number that is out of range with one of the built-in errors.
_SYNTAX_ERRORS = (onnx.parser.ParseError, text_format.Error, json_format.Error, ValueError, IndexError, RuntimeError)


def text_format_of(path: Path) -> str | None:
    name = onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return None if name == "protobuf" else name


def read_text(path: Path, name: str) -> onnx.ModelProto:
    try:
        with warnings.catch_warnings(action="ignore"):
            return onnx.serialization.registry.get(name).deserialize_proto(
                path.read_text("utf-8-sig"), onnx.ModelProto()
            )
    except RecursionError as error:
        raise too_deep() from error
    except UnicodeDecodeError as error:
        raise ModelError("it is not UTF-8 text; save it as UTF-8 or, if it is binary, name it .onnx") from error
    except _SYNTAX_ERRORS as error:
        raise ModelError(f"it is not a model in the {name} format ({_detail(error)}); correct the text") from error


def _detail(error: Exception) -> str:
    """Parsers quote whole lines, and a model may be one line."""
    message = error.args[0] if error.args else ""
    lines = (message.decode(errors="replace") if isinstance(message, bytes) else str(message)).splitlines()
    return " ".join(line.strip()[:_LONGEST_DETAIL] for line in lines[:3] if not line.startswith("Error context"))
