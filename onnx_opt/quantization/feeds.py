"""Reads and checks calibration feeds, and keeps some of them out for judging the result."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from onnx_opt.feeds.checks import FeedChecker
from onnx_opt.feeds.files import read_feeds
from onnx_opt.quantization.runner import Feed
from onnx_opt.rewriter import Graph, Model
from onnx_opt.rewriter.errors import InputError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.runtime.cpu.engine import CpuEngine

FeedSource: TypeAlias = str | os.PathLike[str] | Feed | Iterable[Feed]

MOST_HELD_OUT = 4
_FIRST_HELD_OUT, _HELD_OUT_EVERY = 3, 8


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
            if isinstance(value, np.ndarray) and dtypes.is_float(value.dtype) and np.isnan(value).any():
                raise InputError(f"{label}: input {name!r} holds NaN; correct or remove this feed")
        # A generator may fill the same arrays again for its next feed.
        yield NamedFeed(position, label, {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in arrays.items()})
    if position < 0:
        raise InputError("the calibration data holds no feeds; pass some, and a generator only once")


def hold_out(feeds: Iterator[NamedFeed], held_out: list[NamedFeed]) -> Iterator[NamedFeed]:
    """The feeds to calibrate on. Every eighth of the first 32, or the last of two or three, goes to `held_out`."""
    first = list(itertools.islice(feeds, _FIRST_HELD_OUT + 1))
    if len(first) > 1:
        held_out.append(first.pop())
    yield from first
    for feed in feeds:
        if feed.position % _HELD_OUT_EVERY == _FIRST_HELD_OUT and len(held_out) < MOST_HELD_OUT:
            held_out.append(feed)
        else:
            yield feed


def _labelled(source: FeedSource, model: Model) -> Iterator[tuple[str, Feed]]:
    if isinstance(source, str | os.PathLike):
        return ((repr(str(path)), feed) for path, feed in read_feeds(source, model))
    if not isinstance(source, Iterable):
        raise InputError(f"the calibration data is a {type(source).__name__}; pass a folder or an iterable of dicts")
    feeds = [source] if isinstance(source, Mapping) else source
    return ((f"feed {position}", feed) for position, feed in enumerate(feeds))
