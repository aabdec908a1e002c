"""Finds the first pass, and the first tensor, at which a pipeline goes wrong."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from onnx_opt.rewriter import Model, Options, Pass, PassManager, Tensor
from onnx_opt.rewriter.errors import MismatchError, NotVerifiedError, OnnxOptError, UnsupportedError
from onnx_opt.rewriter.manager import PassLike
from onnx_opt.verification.chance import TOLERANCES, coarsest_precision, with_same_seeds
from onnx_opt.verification.difference import difference
from onnx_opt.verification.engines import run_once
from onnx_opt.verification.trial import FeedMismatchError, Trial


def blame(original: Model, passes: Sequence[PassLike], options: Options, found: FeedMismatchError) -> MismatchError:
    """Run the passes again, checking after each with the feed that showed the mismatch."""
    previous = original

    def check(culprit: Pass, model: Model) -> None:
        nonlocal previous
        current = model.copy()
        try:
            with suppress(UnsupportedError, NotVerifiedError):  # a form that only lasts until a later pass
                Trial(original, current, engine=found.engine, tolerance=None).run([found.feed])
        except MismatchError as error:
            tensor = _first_wrong_tensor(previous, current, found)
            where = f", first at {tensor}" if tensor else ""
            raise MismatchError(
                f"the pass {culprit.name!r} went wrong{where}; {error}; correct or skip that pass"
            ) from error
        previous = current

    try:
        PassManager(passes, options=options, after=check).run(original.copy())
    except MismatchError as error:
        return error
    return found


def _first_wrong_tensor(before: Model, after: Model, found: FeedMismatchError) -> str | None:
    """A rewrite gives a tensor's name to what replaces it, so tensors of one name must hold one value."""
    before, after = before.copy(), after.copy()
    old, new = _results_by_name(before), _results_by_name(after)
    shared = [name for name in new if name in old]
    before.graph.outputs, after.graph.outputs = [old[name] for name in shared], [new[name] for name in shared]
    with suppress(OnnxOptError):
        tolerance = TOLERANCES[coarsest_precision(before, after)]
        expected, actual = (run_once(found.engine, model, found.feed) for model in with_same_seeds(before, after))
        for name in shared:
            if difference(actual[name], expected[name]).exceeds(tolerance):
                producer = new[name].producer
                return f"the tensor {name!r}" + (f", written by {producer.op}" if producer else "")
    return None


def _results_by_name(model: Model) -> dict[str, Tensor]:
    """The main graph's tensors in order of execution, but for inputs and those whose name is ambiguous."""
    tensors = dict.fromkeys(tensor for node in model.graph.nodes for tensor in (*node.inputs, *node.outputs))
    counts, inputs = Counter(tensor.name for tensor in tensors), set(model.graph.inputs)
    generated = "opt_"  # each run of the passes numbers its new tensors afresh
    return {
        tensor.name: tensor
        for tensor in tensors
        if tensor.name and counts[tensor.name] == 1 and tensor not in inputs and not tensor.name.startswith(generated)
    }
