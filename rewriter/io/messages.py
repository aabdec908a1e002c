"""Helpers for protobuf messages. A string field that is not valid UTF-8 reads as bytes, and cannot be written."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Any, TypeVar

from google.protobuf.message import Message

from onnx_opt.rewriter.errors import ModelError

M = TypeVar("M", bound=Message)


def copied(message: M) -> M:
    twin = type(message)()
    twin.CopyFrom(message)
    return twin


def leftovers(message: M, *, drop: Container[str] = (), keep: Container[str] | None = None) -> M | None:
    """A message with only some of these fields, or None if none of them is set."""
    fields = {
        field.name: prose(value)
        for field, value in message.ListFields()
        if field.name not in drop and (keep is None or field.name in keep)
    }
    return type(message)(**fields) if fields else None


def parts_of(message: Message) -> Iterator[Message]:
    """The message and every message inside it."""
    pending = [message]
    while pending:
        yield (part := pending.pop())
        for field, value in part.ListFields():
            if field.message_type:
                pending += [value] if isinstance(value, Message) else value


def prose(value: Any) -> Any:
    """Documentation survives a stray byte."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def require_text(*names: object) -> None:
    """Names must match exactly, so they cannot be repaired."""
    for name in names:
        if isinstance(name, bytes):
            raise ModelError(f"the name {name!r} is not valid UTF-8; download or export the model again")


def text_or_bytes(data: bytes) -> str | bytes:
    """String attributes and elements may hold any bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
