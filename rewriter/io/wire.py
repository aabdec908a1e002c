"""Moves weights between a model file and arrays without passing them through protobuf.

Protobuf would hold three or four copies of each weight. Only the envelope of the main graph's
initializers is read and written here; protobuf parses all the rest.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnx_opt.rewriter.io.spill import release_pages
from onnx_opt.rewriter.ir.dtypes import Array

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def read_split(file: BinaryIO) -> tuple[onnx.ModelProto, list[Array | None]]:
    """Parse a model. Returns it without its initializers' raw data, and that data as byte arrays."""
    payloads: list[Array | None] = []

    def without_payloads(end: int, path: tuple[int, ...]) -> bytes:
        parts, kept_from = [], file.tell()
        for start, size in _fields(file, end, path[0]):
            body = file.tell()
            file.seek(kept_from)
            parts.append(file.read(start - kept_from))
            file.seek(body)
            if path[0] == _RAW_DATA:
                payloads[-1] = np.fromfile(file, np.uint8, size)
            else:
                if path[0] == _INITIALIZER:
                    payloads.append(None)
                inner = without_payloads(body + size, path[1:])
                parts += [_header(path[0], len(inner)), inner]
            kept_from = body + size
        file.seek(kept_from)
        return b"".join([*parts, file.read(end - kept_from)])

    data = without_payloads(os.fstat(file.fileno()).st_size, (_GRAPH, _INITIALIZER, _RAW_DATA))
    return onnx.ModelProto.FromString(data), payloads


def write_joined(file: BinaryIO, model: onnx.ModelProto, payloads: Sequence[Array | None]) -> None:
    """Write `model`, with each payload as the raw data of the matching initializer."""
    shell, graph = onnx.ModelProto(), onnx.GraphProto()
    shell.CopyFrom(model)
    shell.ClearField("graph")
    graph.CopyFrom(model.graph)
    graph.ClearField("initializer")
    parts: list[bytes | Array] = [graph.SerializeToString()]
    for tensor, payload in zip(model.graph.initializer, payloads, strict=True):
        fields: list[bytes | Array] = [tensor.SerializeToString()]
        if payload is not None:
            fields += [_header(_RAW_DATA, payload.nbytes), payload]
        parts += [_header(_INITIALIZER, _length(fields)), *fields]
    file.write(shell.SerializeToString() + _header(_GRAPH, _length(parts)))
    for part in parts:
        write_bytes(file, part)


def write_bytes(file: BinaryIO, data: bytes | Array) -> None:
    if isinstance(data, bytes):
        file.write(data)
        return
    file.write(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
    release_pages(data)


def _length(parts: Sequence[bytes | Array]) -> int:
    return sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)


def _fields(file: BinaryIO, end: int, number: int) -> Iterator[tuple[int, int]]:
    """Yield the start and body size of each delimited field with this number, leaving `file` at its body."""
    while (start := file.tell()) < end:
        field, kind = divmod(_read_varint(file), 8)
        if field == 0 or kind not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
            raise DecodeError("not a protobuf message")
        value = _FIXED_BYTES.get(kind) or _read_varint(file)
        following = file.tell() + (0 if kind == _VARINT else value)
        if following > end:
            raise DecodeError("a field runs past the end of its message")
        if field == number and kind == _DELIMITED:
            yield start, value
        file.seek(following)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("a number is cut short")


def _header(number: int, size: int) -> bytes:
    encoded = bytearray([number << 3 | _DELIMITED])
    while size >= 0x80:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*encoded, size])
