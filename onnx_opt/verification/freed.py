"""Dimensions that the original fixes and the new model leaves free. The original cannot run at their other sizes.

Several of the original's feeds are joined along such a dimension. The new model must run on that. For a batch it must
give the original's results, joined; otherwise it must agree with the original's graph, if that takes the size as it is.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnx_opt.passes.analysis.batches import is_batch_axis
from onnx_opt.passes.analysis.samples import make_sample, sample_shapes
from onnx_opt.passes.surgery.interface import forget_sizes, required_inputs
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import MismatchError, OnnxOptError, UnsupportedError
from onnx_opt.rewriter.io.declarations import plain_shape
from onnx_opt.verification.chance import has_random_nodes, with_same_seeds
from onnx_opt.verification.difference import SMALLEST_SCALE, difference
from onnx_opt.verification.engines import Feed, Outputs, Runner, run_once
from onnx_opt.verification.feeds import Case, Explorer, inputs_text
from onnx_opt.verification.saturation import sigmoids

_MULTIPLES = (2, 3)
_MOST_ROWS = 256
# These take their scale from the whole batch, so only equal rows leave one another alone.
_SHARE_A_SCALE = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
# These number their results by row, so a batch's result is not the rows' results joined.
_NUMBER_ROWS = ("NonMaxSuppression", "NonZero", "Unique")


@dataclass
class _Freed:
    label: str
    size: int
    """In the original."""
    multiples: tuple[int, ...]
    """How many of the original's feeds to join."""
    axes: dict[str, int] = field(default_factory=dict)
    """Its axis in each input that has it."""
    is_batch: bool = False


def check_freed(engine: str, original: Model, candidate: Model, template: Model, tolerance: float) -> list[str]:
    """Raises MismatchError if the new model is wrong at other sizes. Returns what could not be shown."""
    uncovered: list[str] = []
    for freed in _freed_dimensions(original, candidate):
        uncovered += _check(engine, *with_same_seeds(original, candidate), template, freed, tolerance)
    return list(dict.fromkeys(uncovered))


def _freed_dimensions(original: Model, candidate: Model) -> list[_Freed]:
    declared = {tensor.name: plain_shape(tensor) or () for tensor in required_inputs(original)}
    found: dict[str, _Freed] = {}
    for tensor in required_inputs(candidate):
        pairs = zip(declared.get(tensor.name, ()), plain_shape(tensor) or (), strict=False)
        for axis, (old, new) in enumerate(pairs):
            if not isinstance(old, int) or not old or old == new:
                continue
            if isinstance(new, str):
                label = f"the freed axis {axis}" if new == "?" else f"the freed dimension {new!r}"
                freed = found.setdefault(label, _Freed(label, old, _MULTIPLES))
            elif axis == 0 and new % old == 0 and 0 < new // old <= _MOST_ROWS:
                freed = found.setdefault("the batch", _Freed("the batch", old, (new // old,)))
            else:
                continue
            freed.axes.setdefault(tensor.name, axis)
            freed.is_batch |= is_batch_axis(axis, str(new))
    return list(found.values())


def _check(
    engine: str, original: Model, candidate: Model, template: Model, freed: _Freed, tolerance: float
) -> Iterator[str]:
    ops = {node.op for node in original.graph.walk()}
    rows = _rows(engine, original, template, freed, alike=bool(ops.intersection(_SHARE_A_SCALE)))
    if len(rows) < max(freed.multiples):
        yield f"{freed.label} was not varied: no generated input fits the original"
        return
    feeds = [_joined_feed(rows[:count], freed) for count in freed.multiples]
    with closing(Runner(engine, candidate)) as runner:
        results = [_run_candidate(runner, feed, freed) for feed in feeds]
    has_rows = freed.is_batch and not ops.intersection(_NUMBER_ROWS) and not has_random_nodes(original)
    floors = dict.fromkeys(sigmoids(original), SMALLEST_SCALE)

    def fault(actual: Outputs, expected: Outputs) -> str | None:
        found = {name: difference(actual[name], expected[name], least_scale=floors.get(name, 0)) for name in expected}
        return next((f"output {name!r} {each.detail}" for name, each in found.items() if each.exceeds(tolerance)), None)

    for count, feed, actual in zip(freed.multiples, feeds, results, strict=True):
        problem = fault(actual, _joined_outputs(rows[:count], actual)) if has_rows else None
        if has_rows and problem is None:
            continue
        # The rows of a larger fixed size may be meant to affect one another.
        if problem is None or freed.size > 1:
            expected = _as_written(engine, original, freed, feed)
            if expected is not None:
                problem = fault(actual, expected)
            elif problem is None:
                yield f"{freed.label} ran at other sizes, but the original gives nothing to compare with there"
        if problem:
            raise MismatchError(f"mismatch: at another size of {freed.label}, {problem}, given {inputs_text(feed)}")


def _rows(engine: str, original: Model, template: Model, freed: _Freed, *, alike: bool) -> list[Case]:
    """Cases that differ only in the inputs that have the dimension."""
    with closing(Runner(engine, original)) as runner:
        explorer = Explorer(template, runner.run)
        with suppress(UnsupportedError):
            explorer.add_ordinary(1, {})
        if not explorer.accepted:
            return []
        style = explorer.accepted[0]
        rows = [explorer.cases[-1]]
        for seed in range(1, max(freed.multiples)):
            other = rows[0].feed if alike else make_sample(sample_shapes(template.graph, style), style, 100 + seed)
            feed = {**rows[0].feed, **{name: other[name] for name in freed.axes}}
            with suppress(OnnxOptError):
                rows.append(Case(feed, runner.run(feed)))
        return rows


def _joined_feed(rows: Sequence[Case], freed: _Freed) -> Feed:
    joined = {name: np.concatenate([row.feed[name] for row in rows], axis) for name, axis in freed.axes.items()}
    return {**rows[0].feed, **joined}


def _joined_outputs(rows: Sequence[Case], actual: Outputs) -> Outputs:
    return {name: _joined([row.expected[name] for row in rows], actual[name]) for name in rows[0].expected}


def _joined(parts: list[Any], like: Any) -> Any:
    """The rows' results, along the axis on which the batch's result grew."""
    first = parts[0]
    if not all(isinstance(each, np.ndarray) for each in (*parts, like)):
        return [item for part in parts for item in part] if isinstance(first, list) else first
    if like.shape == first.shape and all(np.array_equal(first, part) for part in parts):
        return first  # it does not depend on the batch
    if like.ndim == first.ndim + 1:
        return np.stack(parts)  # the original squeezed its batch away
    grown = [axis for axis, (a, b) in enumerate(zip(like.shape, first.shape, strict=False)) if a != b]
    axis = grown[0] if grown else 0
    if first.shape[:1] == (1,) and first.shape[axis] != 1:
        axis = 0  # a result that keeps its batch of 1 and grows elsewhere has the rows run together
    with suppress(ValueError):
        return np.concatenate([np.atleast_1d(part) for part in parts], axis)
    return first


def _run_candidate(runner: Runner, feed: Feed, freed: _Freed) -> Outputs:
    try:
        return runner.run(feed)
    except UnsupportedError:
        raise
    except OnnxOptError as error:
        raise MismatchError(
            f"mismatch: the new model fails at another size of {freed.label} ({error}), given {inputs_text(feed)}"
        ) from error


def _as_written(engine: str, original: Model, freed: _Freed, feed: Feed) -> Outputs | None:
    """What the original's graph gives if its inputs merely stop declaring the size."""
    relaxed = original.copy()
    forget_sizes(relaxed, freed.axes)
    with suppress(OnnxOptError):
        return run_once(engine, relaxed, feed)
    return None
