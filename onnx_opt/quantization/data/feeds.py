"""Reads and checks calibration feeds, in whichever form they come."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnx_opt.feeds.checks import FeedChecker
from onnx_opt.feeds.files import feed_paths, read_feed
from onnx_opt.passes.quantize.calibration.padding import padding_masks, without_padding
from onnx_opt.quantization.data.images import ImageFolder, holds_photos, image_feeds
from onnx_opt.quantization.data.text import TextFile, text_feeds
from onnx_opt.quantization.data.tokens import TokenInputs
from onnx_opt.quantization.runner import Feed
from onnx_opt.rewriter import Graph, Model
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.rewriter.ir.dtypes import Array
from onnx_opt.runtime.cpu.engine import CpuEngine

TokenIds: TypeAlias = Array | Iterable[int] | Iterable[Iterable[int]]
FeedSource: TypeAlias = str | os.PathLike[str] | ImageFolder | TextFile | Feed | Iterable[Feed] | TokenIds

_TEXT_SUFFIXES = (".txt", ".text", ".md")


class NamedFeed(NamedTuple):
    position: int
    label: str
    """How a message refers to it."""
    arrays: dict[str, Any]


def checked_feeds(source: FeedSource, model: Model) -> Iterator[NamedFeed]:
    """Each feed in the types that the model takes, one at a time."""
    check, position = FeedChecker(model.graph, model.graph, CpuEngine(Graph())), -1
    for position, (label, feed) in enumerate(_labelled(source, model)):
        try:
            arrays = {tensor.name: value for tensor, value in check(feed)[0].items() if tensor.name in feed}
        except InputError as error:
            raise InputError(f"{label}: {error}") from error
        for name, value in arrays.items():
            if hasattr(value, "__cuda_array_interface__"):
                raise InputError(f"{label}: input {name!r} is on the GPU; pass NumPy arrays")
            is_float = isinstance(value, np.ndarray) and dtypes.is_float(value.dtype)
            if is_float and np.isnan(without_padding(value, padding_masks(arrays))).any():
                raise InputError(f"{label}: input {name!r} holds NaN; correct or remove this feed")
        # A generator may fill the same arrays again for its next feed.
        yield NamedFeed(position, label, {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in arrays.items()})
    if position < 0:
        raise InputError("the calibration data holds no feeds; pass some, and a generator only once")


def _labelled(source: FeedSource, model: Model) -> Iterator[tuple[str, Feed]]:
    if isinstance(source, str | os.PathLike):
        source = _source_at(Path(source))
    if isinstance(source, ImageFolder):
        yield from image_feeds(source, model)
    elif isinstance(source, TextFile):
        yield from text_feeds(source, model)
    else:
        tokens = TokenInputs.of(model)
        for label, item in _items(source, model, tokens):
            try:
                yield from ((label, feed) for feed in _completed(item, tokens))
            except InputError as error:
                raise InputError(f"{label}: {error}") from error


def _source_at(path: Path) -> Path | ImageFolder | TextFile:
    if not path.is_dir():
        return TextFile(path) if path.suffix.lower() in _TEXT_SUFFIXES else path
    try:
        feed_paths(path)
    except InputError:
        if holds_photos(path):
            return ImageFolder(path)
    return path


def _items(source: Any, model: Model, tokens: TokenInputs | None) -> Iterator[tuple[str, Any]]:
    """Feeds, or arrays of token ids."""
    if isinstance(source, Path):
        for path in feed_paths(source):
            if tokens and path.suffix.lower() == ".npy":
                (ids,) = read_feed(path, replace(model, graph=Graph(inputs=[tokens.ids]))).values()
                yield repr(str(path)), ids if tokens.others or ids.ndim == 1 else {tokens.ids.name: ids}
            else:
                yield repr(str(path)), read_feed(path, model)
    elif not isinstance(source, Iterable):
        raise InputError(f"the calibration data is a {type(source).__name__}; pass a folder or an iterable of dicts")
    elif tokens and (isinstance(source, np.ndarray) or (isinstance(source, list) and _starts_with_an_id(source))):
        yield "the token ids", source
    else:
        items = [source] if isinstance(source, Mapping) else source
        yield from ((f"feed {position}", item) for position, item in enumerate(items))


def _starts_with_an_id(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], int | np.integer)


def _completed(item: Any, tokens: TokenInputs | None) -> Iterator[Feed]:
    if tokens and isinstance(item, np.ndarray | list | tuple):
        try:
            ids = np.asarray(item)
        except ValueError as error:
            raise InputError("its rows of token ids differ in length; pass each as an item of its own") from error
        yield from tokens.windows(ids)
    elif tokens and isinstance(item, Mapping) and tokens.lacks_the_rest(item):
        mask = item.get(tokens.mask.name) if tokens.mask else None
        yield tokens.feed(np.asarray(item[tokens.ids.name]), None if mask is None else np.asarray(mask))
    else:
        yield item
