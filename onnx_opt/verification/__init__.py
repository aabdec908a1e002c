"""Runs two models on the same feeds and compares their outputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from onnx_opt.feeds.files import conform_feeds
from onnx_opt.passes.surgery.interface import declare_input_shapes, required_inputs
from onnx_opt.rewriter import Model
from onnx_opt.rewriter.errors import InputError, NotVerifiedError, UnsupportedError
from onnx_opt.rewriter.io.declarations import plain_shape
from onnx_opt.rewriter.io.files import ModelSource, load
from onnx_opt.rewriter.io.spill import page_out
from onnx_opt.verification.engines import Feed, choose_engines
from onnx_opt.verification.freed import check_freed
from onnx_opt.verification.trial import Trial, Verification

_GENERATED_FEEDS = 3


def verify(
    original: ModelSource,
    candidate: ModelSource,
    *,
    feeds: Iterable[Feed] | None = None,
    input_shapes: Mapping[str, Sequence[int | str]] | None = None,
    tolerance: float | None = None,
    engine: str | None = None,
) -> Verification:
    """Check that two models give the same outputs. Raises MismatchError if not, and NotVerifiedError if it cannot tell.

    The result's `uncovered` lists what the feeds did not show, such as a branch that never ran.

    feeds: by default they are generated, with short and long sizes wherever `input_shapes` leaves them free.
    tolerance: the largest error, relative to each part of an output. By default it follows the models' precision,
        and is wider where rounding the original's own weights moves its outputs further.
    engine: "onnxruntime" or "builtin". By default the first that is installed and runs both models.
    """
    if tolerance is not None and not tolerance >= 0:
        raise InputError(f"the tolerance cannot be {tolerance}; give a number such as 1e-4")
    engines = choose_engines(engine)
    first = _loaded(original)
    second = _loaded(candidate)
    given = None if feeds is None else conform_feeds(feeds, first)
    template = _template(first, second, input_shapes or {})
    reasons = []
    for name in engines:
        try:
            trial = Trial(first, second, engine=name, tolerance=tolerance)
            result = trial.run(given) if given else trial.explore(template, _GENERATED_FEEDS)
            uncovered = check_freed(name, first, second, template, trial.tolerance)
        except UnsupportedError as error:
            reasons.append(f"{name} {error}")
            continue
        if not any(feed.informative for feed in result.feeds):
            raise NotVerifiedError("not verified: the original gives an output of only NaN; give realistic inputs")
        return replace(result, uncovered=result.uncovered + uncovered)
    raise NotVerifiedError(f"not verified: {'; '.join(reasons)}")


def verify_freed(original: Model, candidate: Model, done: Verification) -> list[str]:
    """Check only the dimensions that the candidate frees, as `done` checked the rest. Returns what was not covered."""
    try:
        return check_freed(done.engine, original, candidate, _template(original, candidate, {}), done.tolerance)
    except UnsupportedError as error:
        return [f"the freed dimensions were not compared with the original: {error}"]


def _loaded(source: ModelSource) -> Model:
    model = load(source)
    if not isinstance(source, Model):  # otherwise the caller holds the weights anyway
        page_out(model.graph)
    return model


def _template(original: Model, candidate: Model, input_shapes: Mapping[str, Sequence[int | str]]) -> Model:
    """The original, with the sizes that the caller or the candidate fixes."""
    fixed = {tensor.name: plain_shape(tensor) for tensor in required_inputs(candidate)}
    shapes: dict[str, Sequence[int | str]] = {}
    for tensor in required_inputs(original):
        own, other = plain_shape(tensor), fixed.get(tensor.name)
        if own and other and own != other and len(own) == len(other):
            shapes[tensor.name] = [
                theirs if isinstance(theirs, int) and not isinstance(ours, int) else ours
                for ours, theirs in zip(own, other, strict=True)
            ]
    template = original.copy()
    declare_input_shapes(template, shapes | dict(input_shapes), {})
    return template
