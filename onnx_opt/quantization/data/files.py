"""Finds the files that are published beside a model."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias, TypeVar

from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import InputError

AnyPath: TypeAlias = str | os.PathLike[str]
_Item = TypeVar("_Item")


def companion(name: str, given: AnyPath | None, model: Model, *folders: Path) -> Path | None:
    """The given file, or the one of this name in the given folder. Without either, the first that can be found."""
    if given is not None:
        return Path(given, name) if Path(given).is_dir() else Path(given)
    if model.path:
        # On the Hugging Face Hub, models lie in a folder onnx/ below their configuration.
        folders += tuple(model.path.absolute().parents[: 2 if model.path.parent.name == "onnx" else 1])
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror or error}; check the path") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{str(path)!r} is not UTF-8 text; save it as UTF-8") from error


def evenly_spread(items: list[_Item], count: int) -> list[_Item]:
    if len(items) <= count:
        return items
    return [items[index * len(items) // count] for index in range(count)]


def in_batches(items: Iterator[_Item], size: int, *, whole: bool) -> Iterator[list[_Item]]:
    """With `whole`, a last batch that is too short is filled with repeats of its own items."""
    batch: list[_Item] = []
    for item in items:
        batch.append(item)
        if len(batch) == size:
            yield batch
            batch = []
    if batch:
        yield (batch * size)[:size] if whole else batch
