"""Which feeds are generated."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnx_opt.passes.analysis.samples import STYLES, Style, make_sample, sample_shapes
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.ir import dims
from onnx_opt.verification.engines import Feed

_MOST_ELEMENTS = 2**28
_MOST_FOR_EXPLORING = 2**24


def generate_feeds(model: Model, *, batch: int | None = None) -> Iterator[dict[str, Any]]:
    """Seeded feeds of various sizes, or those with this batch. A model may refuse some of them."""
    return (feed for _, feed in styled_feeds(model, batch))


def styled_feeds(model: Model, batch: int | None = None) -> Iterator[tuple[Style, dict[str, Any]]]:
    for seed, style in enumerate(STYLES):
        shapes = sample_shapes(model.graph, style)
        limit = _MOST_ELEMENTS if seed < 2 or all(dims.is_static(t.shape) for t in shapes) else _MOST_FOR_EXPLORING
        if batch in (None, style.batch) and all(math.prod(shape) <= limit for shape in shapes.values()):
            yield style, make_sample(shapes, style, seed)


def feed_shapes(feed: Feed) -> dict[str, list[int]]:
    return {name: list(value.shape) for name, value in feed.items() if isinstance(value, np.ndarray)}
