"""One comparison of two models, on one engine."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx_opt.passes.surgery.interface import required_inputs
from onnx_opt.rewriter import Model, Variable
from onnx_opt.rewriter.errors import MismatchError, NotVerifiedError, OnnxOptError, UnsupportedError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.verification.chance import TOLERANCES, coarsest_precision, rounded_otherwise, with_same_seeds
from onnx_opt.verification.difference import Difference, difference, is_all_nan
from onnx_opt.verification.engines import Feed, Runner, open_runner
from onnx_opt.verification.feeds import feed_shapes

# An error passes as rounding if it is at most this many times what one of a few other roundings causes.
_NOISE_FACTOR, _ROUNDINGS = 4, 3
_LARGEST_NOISE = 0.25


@dataclass(frozen=True)
class FeedResult:
    shapes: dict[str, list[int]]
    """The shape of each input."""
    errors: dict[str, float]
    """The error of each output."""
    informative: bool
    """False if one of the original's outputs was all NaN."""


@dataclass(frozen=True)
class Verification:
    """What `verify` compared. An error above the tolerance lay within the original's own rounding noise."""

    engine: str
    tolerance: float
    feeds: list[FeedResult]


class FeedMismatchError(MismatchError):
    """A mismatch that one feed shows, with what it takes to reproduce it."""

    feed: Feed
    engine: str


class Trial:
    """Raises UnsupportedError if the engine cannot compare the models, and MismatchError if they differ."""

    def __init__(self, original: Model, candidate: Model, *, engine: str, tolerance: float | None) -> None:
        self._engine, self._allows_noise = engine, tolerance is None
        self._precision = coarsest_precision(original, candidate)
        self.tolerance = TOLERANCES[self._precision] if tolerance is None else tolerance
        self._original, self._candidate = with_same_seeds(original, candidate)
        self._faulty = _interface_fault(original, candidate)
        with _as_unsupported("cannot run the original"):
            self._run_original = open_runner(engine, self._original)
        self._run_candidate: Runner | None = None

    def run(self, feeds: Iterable[Feed]) -> Verification:
        """Compare on each of these feeds."""
        results = [self._compare(feed, self.expected(feed)) for feed in feeds]
        return Verification(self._engine, self.tolerance, results)

    def run_any(self, feeds: Iterable[Feed], count: int) -> Verification:
        """Compare on the first `count` feeds that the original accepts and gives numbers for."""
        results: list[FeedResult] = []
        refusals = []
        for feed in feeds:
            feed = self._overriding(feed) if len(results) == 1 else feed
            try:
                expected = self.expected(feed)
            except UnsupportedError as error:
                refusals.append(f" ({error.__cause__})")
                continue
            results.append(self._compare(feed, expected))
            if sum(result.informative for result in results) == count:
                break
        if not results:
            cause = "".join(refusals[:1])
            raise UnsupportedError(f"cannot run the original on generated inputs{cause}; give inputs or their shapes")
        return Verification(self._engine, self.tolerance, results)

    def expected(self, feed: Feed) -> dict[str, Any]:
        with _as_unsupported("cannot run the original"):
            return _named(self._original, self._run_original(feed))

    def actual(self, feed: Feed) -> dict[str, Any]:
        try:
            self._run_candidate = self._run_candidate or open_runner(self._engine, self._candidate)
            return _named(self._candidate, self._run_candidate(_fitted(feed, self._candidate)))
        except UnsupportedError as error:
            raise UnsupportedError(f"cannot run the new model ({error})") from error
        except OnnxOptError as error:
            raise self._mismatch(
                f"the original runs in {self._engine}, but the new model fails ({error})", feed
            ) from error

    def _compare(self, feed: Feed, expected: dict[str, Any]) -> FeedResult:
        if self._faulty:
            raise self._mismatch(self._faulty, feed)
        shapes, actual = feed_shapes(feed), self.actual(feed)
        found = {name: difference(actual[name], want) for name, want in expected.items()}
        if wrong := {name: each for name, each in found.items() if each.exceeds(self.tolerance)}:
            self._require_repeatable(feed)
            for name, each in self._beyond_noise(wrong, feed).items():
                inputs = ", ".join(f"{key}{shape}" for key, shape in shapes.items()) or "no inputs"
                raise self._mismatch(f"output {name!r} {each.detail}, given {inputs}", feed)
        informative = not any(map(is_all_nan, expected.values()))
        return FeedResult(shapes, {name: each.error for name, each in found.items()}, informative)

    def _require_repeatable(self, feed: Feed) -> None:
        first, second = (open_runner(self._engine, self._original)(feed) for _ in range(2))
        if difference(first, second).exceeds(self.tolerance):
            raise NotVerifiedError("not verified: two runs of the original differ; give its random operators a seed")

    def _beyond_noise(self, wrong: dict[str, Difference], feed: Feed) -> dict[str, Difference]:
        """Models that quantize at run time, or that subtract near-equal numbers, magnify any rounding."""
        if not self._allows_noise:
            return wrong
        baseline, left = _named(self._original, open_runner(self._engine, self._original)(feed)), dict(wrong)
        is_chaotic = False
        for seed in range(_ROUNDINGS):
            model, moved_feed = rounded_otherwise(self._original, feed, self._precision, seed)
            try:
                moved = _named(model, open_runner(self._engine, model)(moved_feed))
            except OnnxOptError:
                continue
            for name in list(left):
                noise = difference(moved[name], baseline[name]).error
                if left[name].error <= _NOISE_FACTOR * noise:
                    is_chaotic |= left.pop(name).error > _LARGEST_NOISE or math.isinf(noise)
            if not left:
                break
        if is_chaotic and not left:
            raise NotVerifiedError(
                "not verified: the original's own outputs change widely with rounding, so a fault would not show; "
                "give realistic inputs, or cut the model at an earlier tensor"
            )
        return left

    def _overriding(self, feed: Feed) -> Feed:
        """The feed, with other values for the float initializers that both models let callers override."""
        names = {tensor.name for tensor in self._candidate.graph.inputs if isinstance(tensor, Variable)}
        overrides = {
            tensor.name: np.asarray(tensor.default.values * tensor.default.dtype.type(0.75))
            for tensor in self._original.graph.inputs
            if isinstance(tensor, Variable) and tensor.default and tensor.default.dtype.kind == "f"
            if tensor.name in names
        }
        return {**overrides, **feed}

    def _mismatch(self, message: str, feed: Feed) -> FeedMismatchError:
        error = FeedMismatchError(f"mismatch: {message}")
        error.feed, error.engine = feed, self._engine
        return error


def _interface_fault(original: Model, candidate: Model) -> str | None:
    for side, before, after in (
        ("inputs", required_inputs(original), required_inputs(candidate)),
        ("outputs", original.graph.outputs, candidate.graph.outputs),
    ):
        old, new = [tensor.name for tensor in before], [tensor.name for tensor in after]
        if set(old) != set(new):
            return f"the new model's {side} are {new} instead of {old}"
    return None


def _named(model: Model, results: list[Any]) -> dict[str, Any]:
    return dict(zip((tensor.name for tensor in model.graph.outputs), results, strict=True))


def _fitted(feed: Feed, model: Model) -> Feed:
    """The feed for a model that may take its floats in another precision."""
    floats = {tensor.name: tensor.dtype for tensor in model.graph.inputs if dtypes.is_float(tensor.dtype)}
    return {
        name: value.astype(floats[name], copy=False) if name in floats and dtypes.is_float(value.dtype) else value
        for name, value in feed.items()
    }


@contextmanager
def _as_unsupported(problem: str) -> Iterator[None]:
    try:
        yield
    except OnnxOptError as error:
        raise UnsupportedError(f"{problem} ({error})") from error
