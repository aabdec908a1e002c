"""Models as text: .onnxtxt, .textproto and .json, through onnx's own parsers and printers."""

from __future__ import annotations

import warnings
from contextlib import suppress
from pathlib import Path

import onnx
import onnx.parser
from google.protobuf import json_format, text_format

from onnx_opt.rewriter.errors import ModelError, UnsupportedError
from onnx_opt.rewriter.io.functions import too_deep
from onnx_opt.rewriter.io.messages import parts_of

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


def to_text(proto: onnx.ModelProto, name: str) -> bytes:
    serializer = onnx.serialization.registry.get(name)
    if name != "onnxtxt":
        return bytes(serializer.serialize_proto(proto))
    # onnx's printer drops or garbles some tensors and attributes without a word.
    with suppress(*_SYNTAX_ERRORS):
        text = bytes(serializer.serialize_proto(proto))
        if _values(onnx.parser.parse_model(text.decode())) == _values(proto):
            return text
    raise UnsupportedError("the onnxtxt format cannot hold this model; name the output .textproto, .json or .onnx")


def _values(proto: onnx.ModelProto) -> list[object]:
    values: list[object] = []
    for part in parts_of(proto):
        if isinstance(part, onnx.TensorProto):
            elements = None if part.external_data else onnx.numpy_helper.to_array(part).tolist()
            values.append((part.data_type, list(part.dims), repr(elements)))
        elif isinstance(part, onnx.AttributeProto):
            values.append(repr((part.name, part.f, part.i, part.s, part.floats, part.ints, part.strings)))
    return values


def _detail(error: Exception) -> str:
    """Parsers quote whole lines, and a model may be one line."""
    message = error.args[0] if error.args else ""
    lines = (message.decode(errors="replace") if isinstance(message, bytes) else str(message)).splitlines()
    return " ".join(line.strip()[:_LONGEST_DETAIL] for line in lines[:3] if not line.startswith("Error context"))
