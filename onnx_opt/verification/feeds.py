"""Which feeds are generated: a few ordinary ones, and then those that reach where faults hide."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnx_opt.passes.analysis.batches import is_batch_axis
from onnx_opt.passes.analysis.costs import Cost, cost_of
from onnx_opt.passes.analysis.samples import STYLES, Shapes, Style, make_sample, sample_shapes
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import OnnxOptError
from onnx_opt.rewriter.inference import infer_graph
from onnx_opt.rewriter.ir import dims, dtypes
from onnx_opt.verification.difference import is_all_nan, is_float_array
from onnx_opt.verification.engines import Feed, Outputs

_MOST_ELEMENTS = 2**28
_MOST_FOR_EXPLORING = 2**24
# For a model that gives only NaN between -1 and 1: one span for all its inputs, and then one for each.
_OTHER_SPANS = (
    *((span,) for span in ((1, 10), (0, 1), (-10, -1), (10, 255))),
    *itertools.product(((0, 1), (1, 10)), repeat=3),
)
# Just past, and then at, the usual limits of tables and windows. All suit a network that halves its input five times.
_LONG_SIZES = (4128, 2080, 2048, 1056, 1024, 544, 512, 448, 288, 256, 160)
_LONGEST_SIDE = 544
_LONG_BUDGET = Cost(flops=1.5e11, elements=2**24)
# Even a large model is worth this much to get past 256 positions.
_SHORTEST_LONG = 288
_SHORTEST_LONG_BUDGET = Cost(flops=2e12, elements=2**26)
_LARGE_BATCH_BUDGET = Cost(flops=2e9, elements=2**22)
_EXTRA_BUDGET = Cost(flops=3e11, elements=2**26)


@dataclass(frozen=True)
class Case:
    """A feed, and what the original gives for it."""

    feed: Feed
    expected: Outputs
    optional: bool = False
    """The feed is unusual, so it is dropped if the original itself is unstable on it."""

    @property
    def informative(self) -> bool:
        return not any(map(is_all_nan, self.expected.values()))


def generate_feeds(model: Model, *, batch: int | None = None) -> Iterator[dict[str, Any]]:
    """Seeded feeds of various sizes, or those with this batch. A model may refuse some of them."""
    for seed, style, shapes in _ordinary(model):
        if batch in (None, style.batch):
            yield make_sample(shapes, style, seed)


def feed_shapes(feed: Feed) -> dict[str, list[int]]:
    return {name: list(value.shape) for name, value in feed.items() if isinstance(value, np.ndarray)}


def inputs_text(feed: Feed) -> str:
    return ", ".join(f"{name}{shape}" for name, shape in feed_shapes(feed).items()) or "no inputs"


class Explorer:
    """Collects cases for the inputs of `template`. `run` raises an OnnxOptError for a feed that is refused."""

    def __init__(self, template: Model, run: Callable[[Feed], Outputs]) -> None:
        self.cases: list[Case] = []
        self.refusals: list[OnnxOptError] = []
        self._template = template
        self._run = run
        self.accepted: list[Style] = []
        self._seeds = itertools.count(len(STYLES))

    def add_ordinary(self, count: int, overrides: Feed) -> None:
        """The first feeds for which the original gives numbers. The second also holds `overrides`."""
        for seed, style, shapes in _ordinary(self._template):
            if self.accepted and self.accepted[0].spans != style.spans:
                style = replace(style, spans=self.accepted[0].spans, positive=False)
            extra = overrides if len(self.cases) == 1 else {}
            case = self._attempt({**extra, **make_sample(shapes, style, seed)})
            if case is None:
                continue
            self.cases.append(case)
            if case.informative:
                self.accepted.append(style)
            elif len(self.cases) == 1:
                self._find_span(style)
            if len(self.accepted) == count:
                return

    def add_unusual(self, *, vary_magnitude: bool) -> None:
        """Special tokens, larger and smaller values, sizes of 1, and long sizes."""
        if not self.accepted:
            return
        infer_graph(self._template.graph)
        first = self.accepted[0]
        shapes = sample_shapes(self._template.graph, first)
        if any(not dtypes.is_float(tensor.dtype) for tensor in shapes):
            self._add_values(edges=True)
            self._add_values(counts=10)
        if vary_magnitude and any(dtypes.is_float(tensor.dtype) for tensor in shapes):
            for span in (-8, 8), (0, 255), (-0.02, 0.02):
                self._add_values(spans=(span,), smooth=span[1] > 1)
        free = [(axis, dim) for x in shapes for axis, dim in enumerate(x.shape or ()) if not isinstance(dim, int)]
        if not free:
            return
        if len({dim for _, dim in free}) > 1:
            self._add(replace(first, batch=1, start=1, step=0), _EXTRA_BUDGET)
        longer = sample_shapes(self._template.graph, replace(first, start=first.start + 1))
        if growing := max(sum(a != b for a, b in zip(shapes[x], longer[x], strict=True)) for x in shapes):
            longest = _LONGEST_SIDE if growing > 1 else _LONG_SIZES[0]
            self._add_long(lambda size: replace(first, batch=1, start=size, step=0), _LONG_BUDGET, longest)
        is_time = not is_batch_axis(free[0][0], repr(free[0][1]))
        self._add_long(lambda size: replace(first, batch=size), _LONG_BUDGET if is_time else _LARGE_BATCH_BUDGET)

    def _find_span(self, style: Style) -> None:
        for spans in _OTHER_SPANS:
            other = replace(style, spans=spans, positive=False)
            seed = next(self._seeds)
            case = self._attempt(make_sample(sample_shapes(self._template.graph, other), other, seed))
            if case and case.informative:
                self.cases.append(case)
                self.accepted.append(other)
                return

    def _add_values(self, **changes: Any) -> None:
        """A feed with other values, in the largest of the ordinary shapes that is affordable."""
        for style in sorted(self.accepted, key=lambda each: -each.start):
            if self._add(replace(style, positive=False, **changes), _EXTRA_BUDGET):
                return

    def _add_long(self, style_of: Callable[[int], Style], budget: Cost, longest: int = _LONG_SIZES[0]) -> None:
        for size in _LONG_SIZES[_LONG_SIZES.index(longest) :]:
            is_worth_more = size <= _SHORTEST_LONG and budget is _LONG_BUDGET
            if self._add(style_of(size), _SHORTEST_LONG_BUDGET if is_worth_more else budget):
                return

    def _add(self, style: Style, budget: Cost) -> bool:
        shapes = sample_shapes(self._template.graph, style)
        if not cost_of(self._template.graph, shapes).is_within(budget):
            return False
        case = self._attempt(make_sample(shapes, style, next(self._seeds)))
        if case is None or (_has_nan(case) and not any(map(_has_nan, self.cases))) or not case.informative:
            return False
        self.cases.append(replace(case, optional=True))
        return True

    def _attempt(self, feed: Feed) -> Case | None:
        try:
            return Case(feed, self._run(feed))
        except OnnxOptError as error:
            self.refusals.append(error)
            return None


def _ordinary(model: Model) -> Iterator[tuple[int, Style, Shapes]]:
    for seed, style in enumerate(STYLES):
        shapes = sample_shapes(model.graph, style)
        limit = _MOST_ELEMENTS if seed < 2 or all(dims.is_static(t.shape) for t in shapes) else _MOST_FOR_EXPLORING
        if all(math.prod(shape) <= limit for shape in shapes.values()):
            yield seed, style, shapes


def _has_nan(case: Case) -> bool:
    return any(is_float_array(value) and np.isnan(value).any() for value in case.expected.values())
