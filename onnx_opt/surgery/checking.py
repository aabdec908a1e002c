"""Compares an edited model with what the edit should mean."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnx_opt.feeds.files import conform_feeds
from onnx_opt.rewriter import Model, Variable
from onnx_opt.rewriter.errors import MismatchError, NotVerifiedError, OnnxOptError, UnsupportedError
from onnx_opt.verification import verify
from onnx_opt.verification.chance import TOLERANCES, coarsest_precision, has_random_nodes
from onnx_opt.verification.difference import difference, is_all_nan
from onnx_opt.verification.engines import Feed, Runner, choose_engines
from onnx_opt.verification.feeds import generate_feeds, inputs_text

Values: TypeAlias = dict[str, Any]

_GENERATED_FEEDS = 3


@dataclass(frozen=True)
class Edit:
    label: str
    model: Model
    """The edited model."""
    expect: Callable[[Judge, Feed], Values]
    """Its outputs for a feed, from the models that went into it and from NumPy."""
    unfolded: Model | None = None
    """The edited model before anything was folded into its weights, which rounds differently."""


@dataclass(frozen=True)
class Checked:
    edit: str
    engine: str
    feeds: int
    error: float


class Judge:
    """Runs models as they are written, on one engine."""

    def __init__(self, engine: str, edit: Edit) -> None:
        self.engine = engine
        self.largest_error = 0.0
        self._label = edit.label
        self._tolerance = TOLERANCES[coarsest_precision(edit.model)]
        self._runners: dict[Model, Runner] = {}

    def run(self, model: Model, feed: Feed) -> Values:
        """The model takes what it needs of the feed."""
        if model not in self._runners:
            self._runners[model] = Runner(self.engine, model)
        names = {tensor.name for tensor in model.graph.inputs if isinstance(tensor, Variable)}
        return self._runners[model].run({name: value for name, value in feed.items() if name in names})

    def confirm(self, model: Model, feed: Feed, expected: Mapping[str, Any]) -> Values:
        """The outputs of a model that an edit made, if they are the expected ones."""
        try:
            actual = self.run(model, feed)
        except UnsupportedError:
            raise
        except OnnxOptError as error:
            raise self._mismatch(f"the new model fails ({error})", feed) from error
        if actual.keys() != expected.keys():
            raise self._mismatch(f"the outputs are {list(actual)} instead of {list(expected)}", feed)
        for name, want in expected.items():
            found = difference(actual[name], want)
            if found.exceeds(self._tolerance):
                raise self._mismatch(f"output {name!r} {found.detail}", feed)
            self.largest_error = max(self.largest_error, found.error)
        return actual

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()

    def _mismatch(self, problem: str, feed: Feed) -> MismatchError:
        return MismatchError(f"mismatch after {self._label}: {problem}, given {inputs_text(feed)}")


def check(edit: Edit, feeds: Iterable[Feed] | None) -> Checked:
    """Raises MismatchError if the edit means something else, and NotVerifiedError if that cannot be told."""
    given = None if feeds is None else conform_feeds(feeds, edit.model)
    reasons = []
    for engine in choose_engines(None):
        judge = Judge(engine, edit)
        try:
            used = _compare(judge, edit, given)
        except UnsupportedError as error:
            reasons.append(f"{engine}: {error}")
            continue
        except MismatchError as error:
            if has_random_nodes(edit.model):
                raise NotVerifiedError("not verified: the model draws random numbers; give them a seed") from error
            raise
        finally:
            judge.close()
        errors = [judge.largest_error]
        if edit.unfolded is not None:
            errors.append(verify(edit.unfolded, edit.model, feeds=used).largest_error)
        return Checked(edit.label, engine, len(used), max(errors))
    raise NotVerifiedError(f"not verified: {'; '.join(reasons)}")


def _compare(judge: Judge, edit: Edit, given: Sequence[Feed] | None) -> list[Feed]:
    """Returns the feeds that were compared. A generated one that the original refuses is passed over."""
    model = edit.unfolded or edit.model
    used: list[Feed] = []
    reasons = []
    for feed in given or generate_feeds(model):
        try:
            expected = edit.expect(judge, feed)
        except (MismatchError, UnsupportedError):
            raise
        except OnnxOptError as error:
            if given:
                raise UnsupportedError(f"the original does not run on the given inputs ({error})") from error
            reasons.append(f"the original does not run on generated inputs ({error})")
            continue
        if any(map(is_all_nan, expected.values())):
            reasons.append("the original gives an output of only NaN")
            continue
        judge.confirm(model, feed, expected)
        used.append(feed)
        if not given and len(used) == _GENERATED_FEEDS:
            break
    if not used:
        raise UnsupportedError(f"{next(iter(reasons), 'no inputs could be generated')}; give realistic inputs")
    return used
