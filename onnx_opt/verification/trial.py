"""One comparison of two models, on one engine, which holds one of them at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from onnx_opt.passes.surgery.interface import required_inputs
from onnx_opt.rewriter import Model, Variable
from onnx_opt.rewriter.errors import MismatchError, NotVerifiedError, OnnxOptError, UnsupportedError
from onnx_opt.rewriter.ir import dtypes
from onnx_opt.verification import coverage, noise, order, saturation
from onnx_opt.verification.chance import TOLERANCES, coarsest_precision, with_same_seeds
from onnx_opt.verification.difference import SMALLEST_SCALE, Difference, difference
from onnx_opt.verification.engines import Feed, Outputs, Runner
from onnx_opt.verification.feeds import Case, Explorer, feed_shapes, inputs_text
from onnx_opt.verification.ties import with_same_decisions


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
    uncovered: list[str] = field(default_factory=list)
    """What the feeds did not show, such as a branch that never ran."""
    accepted: list[str] = field(default_factory=list)
    """Differences that are no fault, such as near ties."""

    @property
    def largest_error(self) -> float:
        return max((error for feed in self.feeds for error in feed.errors.values()), default=0.0)


class FeedMismatchError(MismatchError):
    """A mismatch that one feed shows, with what it takes to reproduce it."""

    feed: Feed
    engine: str


@dataclass
class _Comparison:
    case: Case
    errors: dict[str, float]
    wrong: dict[str, Difference]
    actual: Outputs
    """Kept only while something is wrong."""


class Trial:
    """Raises UnsupportedError if the engine cannot compare the models, and MismatchError if they differ.

    strict: excuse no near tie, other order or avoided overflow.
    """

    def __init__(
        self, original: Model, candidate: Model, *, engine: str, tolerance: float | None, strict: bool = False
    ) -> None:
        self._engine = engine
        self._allows_noise = tolerance is None
        self._strict = strict
        self._precision = coarsest_precision(original, candidate)
        self.tolerance = TOLERANCES[self._precision] if tolerance is None else tolerance
        self._faulty = _interface_fault(original, candidate)
        self._names = [tensor.name for tensor in original.graph.outputs]
        added = [tensor.name for tensor in candidate.graph.outputs if tensor.name not in self._names]
        self._uncovered = [f"output {name!r} is new, so there is nothing to compare it with" for name in added]
        self._accepted: list[str] = []
        self._sigmoids = saturation.sigmoids(original).keys()
        self._probed = [name for name in saturation.sigmoids(candidate) if name in self._sigmoids]
        seeded = with_same_seeds(original, candidate)
        self._original, self._candidate = (saturation.with_logits(model, self._probed) for model in seeded)

    def run(self, feeds: Iterable[Feed]) -> Verification:
        """Compare on each of these feeds."""
        with self._running_original() as run, _as_unsupported("cannot run the original"):
            cases = [Case(feed, run(feed)) for feed in feeds]
        return self._judge(cases)

    def explore(self, template: Model, count: int, *, unusual: bool = True) -> Verification:
        """Compare on `count` ordinary feeds for the inputs of `template`, and on unusual ones."""
        with self._running_original() as run:
            explorer = Explorer(template, run)
            explorer.add_ordinary(count, self._overrides())
            if unusual:
                # A model in 16 bits is only meant for the magnitudes that it was converted for.
                explorer.add_unusual(vary_magnitude=self._precision == dtypes.FLOAT32)
        if not explorer.cases:
            cause = "".join(f" ({error})" for error in explorer.refusals[:1])
            raise UnsupportedError(f"cannot run the original on generated inputs{cause}; give inputs or their shapes")
        self._uncovered += coverage.narrow_dimensions(template, explorer.cases)
        return self._judge(explorer.cases)

    @contextmanager
    def _running_original(self) -> Iterator[Callable[[Feed], Outputs]]:
        with self._running(self._original) as runner:
            with _as_unsupported("cannot run the original"):
                runner.open()
            yield lambda feed: self._worth_comparing(runner.run(feed))

    @contextmanager
    def _running(self, model: Model) -> Iterator[Runner]:
        traced = coverage.with_traced_subgraphs(model)
        with closing(Runner(self._engine, traced)) as runner:
            yield runner
        self._uncovered += coverage.idle_subgraphs(model.graph, traced.graph, runner.visited)

    def _worth_comparing(self, outputs: Outputs) -> Outputs:
        """Logits count only where their Sigmoid is too near to 0 or to 1 to show anything."""
        for name in self._probed:
            values = outputs[name].astype(np.float32, copy=False)
            if np.minimum(values, 1 - values).max(initial=0) > SMALLEST_SCALE:
                del outputs[saturation.logits_name(name)]
        return outputs

    def _judge(self, cases: list[Case]) -> Verification:
        if self._faulty:
            raise self._mismatch(self._faulty, cases[0].feed)
        with self._running(self._candidate) as runner:
            comparisons = [self._compare(case, self._actual(runner, case.feed)) for case in cases]
        if suspects := [each for each in comparisons if each.wrong]:
            self._require_repeatable(suspects[0].case.feed)
            # Most mismatches are real, and the first feed then spares the work on the others.
            dropped = [*self._settle(suspects[:1]), *self._settle(suspects[1:])]
            comparisons = [each for each in comparisons if not any(each is other for other in dropped)]
        cases = [each.case for each in comparisons]
        visible = [name for name in self._names if name not in self._probed]
        uncovered = [*self._uncovered, *coverage.idle_outputs(visible, cases)]
        results = [FeedResult(feed_shapes(each.case.feed), each.errors, each.case.informative) for each in comparisons]
        return Verification(self._engine, self.tolerance, results, _unique(uncovered), _unique(self._accepted))

    def _actual(self, runner: Runner, feed: Feed) -> Outputs:
        try:
            return runner.run(feed)
        except UnsupportedError as error:
            raise UnsupportedError(f"cannot run the new model ({error})") from error
        except OnnxOptError as error:
            problem = f"the original runs in {self._engine}, but the new model fails ({error})"
            raise self._mismatch(f"{problem}, given {inputs_text(feed)}", feed) from error

    def _differences(self, actual: Outputs, expected: Outputs) -> dict[str, Difference]:
        return {
            name: difference(actual[name], want, least_scale=SMALLEST_SCALE if name in self._sigmoids else 0)
            for name, want in expected.items()
            # Logits in another layout cannot be compared.
            if name in self._names or actual[name].shape == want.shape
        }

    def _compare(self, case: Case, actual: Outputs) -> _Comparison:
        found = self._differences(actual, case.expected)
        wrong = {name: each for name, each in found.items() if each.exceeds(self.tolerance)}
        errors = {name: found[name].error for name in self._names}
        return _Comparison(case, errors, wrong, actual if wrong else {})

    def _settle(self, suspects: list[_Comparison]) -> list[_Comparison]:
        """Excuse what is no fault, and raise for the rest. Returns the unusual feeds that prove nothing."""
        baselines = [each.case.expected for each in suspects]
        if not self._strict:
            for each in suspects:
                self._excuse(each)
        chaotic = self._excuse_noise(suspects, baselines) if self._allows_noise else []
        for each in suspects:
            for name, found in each.wrong.items():
                feed = each.case.feed
                raise self._mismatch(f"output {name!r} {found.detail}, given {inputs_text(feed)}", feed)
        if not all(each.case.optional for each in chaotic):
            raise NotVerifiedError(
                "not verified: the original's own outputs change widely with rounding, so a fault would not show; "
                "give realistic inputs, or cut the model at an earlier tensor"
            )
        return chaotic

    def _excuse(self, suspect: _Comparison) -> None:
        case, actual = suspect.case, suspect.actual
        if expected := saturation.without_overflows(self._original, case.feed, case.expected, actual):
            self._reconsider(suspect, expected, actual, "the new model is finite where the original overflows")
        if suspect.wrong:
            pinned = with_same_decisions(self._engine, self._original, self._candidate, case.feed, self.tolerance)
            if pinned.fault and not case.optional:
                raise self._mismatch(f"{pinned.fault}, given {inputs_text(case.feed)}", case.feed)
            if pinned.outputs:
                expected = {name: pinned.outputs[name] for name in case.expected}
                self._reconsider(suspect, expected, actual, "a near tie is decided the other way")
        if suspect.wrong:
            names = order.unordered_outputs(self._original)
            for reordered in order.reorderings(actual, suspect.case.expected, names, list(suspect.wrong)):
                if suspect.wrong:
                    self._reconsider(suspect, suspect.case.expected, reordered, "detections come in another order")

    def _reconsider(self, suspect: _Comparison, expected: Outputs, actual: Outputs, reason: str) -> None:
        """Take this view of the outputs if it explains the worst of their differences."""
        again = self._compare(replace(suspect.case, expected=expected), actual)
        before, after = (max((d.error for d in each.wrong.values()), default=0) for each in (suspect, again))
        if again.wrong.keys() < suspect.wrong.keys() or (after < before / 2 and len(again.wrong) <= len(suspect.wrong)):
            suspect.case = replace(again.case, expected=expected)
            suspect.errors, suspect.wrong, suspect.actual = again.errors, again.wrong, actual
            self._accepted.append(reason)

    def _excuse_noise(self, suspects: list[_Comparison], baselines: list[Outputs]) -> list[_Comparison]:
        """Models that quantize at run time, or that subtract near-equal numbers, magnify any rounding."""
        chaotic = []
        noises: list[list[dict[str, Difference]]] = [[] for _ in suspects]
        for seed in range(noise.ROUNDINGS):
            if not any(each.wrong for each in suspects):
                break
            rounding = noise.Rounding(self._original, self._precision, seed)
            with closing(Runner(self._engine, rounding.model)) as runner:
                for each, baseline, seen in zip(suspects, baselines, noises, strict=True):
                    if not each.wrong:
                        continue
                    try:
                        seen.append(self._differences(runner.run(rounding.moved_feed(each.case.feed)), baseline))
                    except OnnxOptError:
                        continue
                    for name, found in list(each.wrong.items()):
                        moves = [one.get(name, Difference()) for one in seen]
                        explanation = noise.explain(found, moves, self.tolerance, unusual=each.case.optional)
                        if explanation is not noise.Explanation.NONE:
                            del each.wrong[name]
                        if explanation is noise.Explanation.CHAOS:
                            chaotic.append(each)
        return chaotic

    def _require_repeatable(self, feed: Feed) -> None:
        with closing(Runner(self._engine, self._original)) as runner:
            first = runner.run(feed)
            if difference(first, runner.run(feed)).exceeds(self.tolerance):
                raise NotVerifiedError(
                    "not verified: two runs of the original differ; give its random operators a seed"
                )

    def _overrides(self) -> Feed:
        """Other values for the float initializers that both models let callers override."""
        names = {tensor.name for tensor in self._candidate.graph.inputs if isinstance(tensor, Variable)}
        return {
            tensor.name: np.asarray(tensor.default.values * tensor.default.dtype.type(0.75))
            for tensor in self._original.graph.inputs
            if isinstance(tensor, Variable) and tensor.default and tensor.default.dtype.kind == "f"
            if tensor.name in names
        }

    def _mismatch(self, message: str, feed: Feed) -> FeedMismatchError:
        error = FeedMismatchError(f"mismatch: {message}")
        error.feed = feed
        error.engine = self._engine
        return error


def _interface_fault(original: Model, candidate: Model) -> str | None:
    """The new model may have more outputs."""
    old, new = ([tensor.name for tensor in required_inputs(model)] for model in (original, candidate))
    if set(old) != set(new):
        return f"the new model's inputs are {new} instead of {old}"
    old, new = ([tensor.name for tensor in model.graph.outputs] for model in (original, candidate))
    return None if set(old) <= set(new) else f"the new model's outputs are {new} instead of {old}"


def _unique(lines: list[str]) -> list[str]:
    return list(dict.fromkeys(lines))


@contextmanager
def _as_unsupported(problem: str) -> Iterator[None]:
    try:
        yield
    except OnnxOptError as error:
        raise UnsupportedError(f"{problem} ({error})") from error
