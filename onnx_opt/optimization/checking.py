"""Verifies what a pipeline did. A script may change the interface on purpose, so the comparison restarts after one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnx_opt.feeds.files import conform_feeds
from onnx_opt.passes.surgery.interface import cut, required_inputs
from onnx_opt.rewriter import Model, Options, Pass
from onnx_opt.rewriter.errors import InputError, MismatchError
from onnx_opt.rewriter.inference import infer_graph
from onnx_opt.rewriter.io.spill import page_out
from onnx_opt.rewriter.ir.dtypes import DType
from onnx_opt.rewriter.script_pass import ScriptPass
from onnx_opt.verification import verify, verify_freed
from onnx_opt.verification.blame import blame
from onnx_opt.verification.trial import FeedMismatchError, Verification

Feeds = Sequence[Mapping[str, Any]] | None
Interface = dict[str, DType | None]


@dataclass(frozen=True)
class _Surgery:
    script: Pass
    before: Model
    after: Model


class Checker:
    """Give `before` and `after` to the pass manager, and call `verify` on its result."""

    def __init__(self, model: Model, passes: Sequence[Pass], options: Options, unshaped: Model | None) -> None:
        self._original = self._before_script = model.copy()
        self._unshaped = unshaped
        self._passes = list(passes)
        self._options = options
        self._surgeries: list[_Surgery] = []

    def before(self, each: Pass, model: Model) -> None:
        if self._is_script(each):
            self._before_script = model.copy()

    def after(self, each: Pass, model: Model) -> None:
        if self._is_script(each) and _interface(model) != _interface(self._before_script):
            self._surgeries.append(_Surgery(each, self._before_script, model.copy()))

    def verify(self, result: Model, feeds: Feeds) -> Verification:
        models = [self._original, self._before_script, result, *filter(None, [self._unshaped])]
        page_out(*(model.graph for model in models))
        baseline = self._original
        passes = self._passes
        uncovered: list[str] = []
        for surgery in self._surgeries:
            position = passes.index(surgery.script)
            if position:
                uncovered += self._verify_passes(baseline, surgery.before, passes[:position], feeds).uncovered
            uncovered += _verify_surgery(surgery, feeds)
            baseline = surgery.after
            passes = passes[position + 1 :]
        done = self._verify_passes(baseline, result, passes, feeds)
        if self._unshaped is not None:
            uncovered += verify_freed(self._unshaped, self._original, done)
        return replace(done, uncovered=list(dict.fromkeys([*uncovered, *done.uncovered])))

    def _is_script(self, each: Pass) -> bool:
        return isinstance(each, ScriptPass) and each in self._passes

    def _verify_passes(self, before: Model, after: Model, passes: list[Pass], feeds: Feeds) -> Verification:
        try:
            return verify(before, after, feeds=_if_they_fit(feeds, before))
        except FeedMismatchError as found:
            raise blame(before, passes, self._options, found) from None


def _verify_surgery(surgery: _Surgery, feeds: Feeds) -> list[str]:
    """The outputs that the script left must be as they were. Returns what could not be compared."""
    name = surgery.script.name
    (old_inputs, old_outputs), (new_inputs, new_outputs) = _interface(surgery.before), _interface(surgery.after)
    kept = [output for output, dtype in old_outputs.items() if new_outputs.get(output, "") == dtype]
    if kept:
        before, after = surgery.before.copy(), surgery.after.copy()
        cut(before, (), kept)
        cut(after, (), kept)
        old_inputs, new_inputs = _interface(before)[0], _interface(after)[0]
    if not kept or old_inputs != new_inputs:
        return [f"the pass {name!r} changed the model's interface, so what it did was not compared"]
    try:
        uncovered = verify(before, after, feeds=_if_they_fit(feeds, before)).uncovered
    except MismatchError as error:
        raise MismatchError(f"the pass {name!r} went wrong; {error}; correct or skip that pass") from None
    new = [f"output {each!r} comes from the pass {name!r}, and was compared only from there on" for each in new_outputs]
    return uncovered + [line for line, output in zip(new, new_outputs, strict=True) if output not in kept]


def _interface(model: Model) -> tuple[Interface, Interface]:
    infer_graph(model.graph)
    return {x.name: x.dtype for x in required_inputs(model)}, {y.name: y.dtype for y in model.graph.outputs}


def _if_they_fit(feeds: Feeds, model: Model) -> Feeds:
    """The user's feeds are for the inputs that the model had at first."""
    if feeds is None:
        return None
    names = {tensor.name for tensor in model.graph.inputs}
    try:
        return conform_feeds([{name: feed[name] for name in feed if name in names} for feed in feeds], model)
    except InputError:
        return None
