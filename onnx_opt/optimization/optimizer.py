"""`optimize`, and its steps, which the command line also uses."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from onnx_opt.optimization.edits import Edits
from onnx_opt.optimization.plugins import find_passes
from onnx_opt.passes import get, pipeline
from onnx_opt.passes.opset import ConvertOpset
from onnx_opt.rewriter import Model, Node, Options, Pass, PassManager
from onnx_opt.rewriter.errors import InputError, unknown_name
from onnx_opt.rewriter.io.files import ModelSource, load
from onnx_opt.rewriter.manager import PassLike, PassStatistics, as_pass
from onnx_opt.rewriter.options import DEFAULT_FOLD_LIMIT

if TYPE_CHECKING:
    from onnx_opt.verification.trial import Verification

_PIPELINE_NAME = "default"
_LISTED_GAPS = 3


def optimize(
    model: ModelSource,
    *,
    passes: Iterable[str | PassLike] | None = None,
    skip: Iterable[str] = (),
    target: str = "portable",
    opset: int | None = None,
    precision: str | None = None,
    keep_io_types: bool = True,
    input_shapes: Mapping[str, Sequence[int | str]] | None = None,
    dims: Mapping[str, int | str] | None = None,
    cut_inputs: Iterable[str] = (),
    cut_outputs: Iterable[str] = (),
    freeze_initializers: bool = False,
    keep: Iterable[str] = (),
    fold_limit: int = DEFAULT_FOLD_LIMIT,
    feeds: Iterable[Mapping[str, Any]] | None = None,
    verify: bool = False,
    explain: Callable[[str], object] | None = None,
) -> Model:
    """Return an optimized copy of the model.

    passes: run exactly these: rules, GraphSurgeon functions or names, where "default" is the target's pipeline.
    skip: names of passes to leave out.
    target: "portable" for the smallest standard graph, or "cuda" to add the GPU runtime's lowerings.
    opset: convert to this version of the standard operators first.
    precision: "fp16" or "bf16". Inputs and outputs follow only if `keep_io_types` is False.
    input_shapes: shapes by input, in numbers and names.
    dims: a number or a new name for each of these named dimensions.
    cut_inputs, cut_outputs: tensors that become inputs, and tensors that become the only outputs.
    freeze_initializers: treat inputs that have a default as constants.
    keep: names of nodes to leave as they are.
    fold_limit: how many bytes folding one node may add.
    feeds: sample inputs, for `precision` and `verify`. With a cut, they may be those of the whole model.
    verify: compare the result with the original, and raise a MismatchError that names the pass at fault.
        A warning tells what the comparison did not cover.
    explain: called with one line for each rule that matched a remaining node and declined.
    """
    result = load(model)
    edits = Edits(input_shapes or {}, dims or {}, _listed(cut_inputs), _listed(cut_outputs), freeze_initializers)
    edited = edits.apply(result)
    samples = None if feeds is None else edited.feeds(feeds)
    unshaped = edited.cut if verify and input_shapes else None
    del edited  # its copies would keep the weights that passes replace
    chosen = plan(passes, skip, target, opset, precision, keep_io_types=keep_io_types, samples=samples or ())
    outcome = apply(
        result,
        chosen,
        keep=keep,
        fold_limit=fold_limit,
        verify=verify,
        unshaped=unshaped,
        feeds=samples,
        explain=bool(explain),
    )
    outcome.warn_of_gaps()
    edits.finish(result)
    if explain:
        for decline in outcome.declines:
            explain(str(decline))
    return result


class Decline(NamedTuple):
    pass_name: str
    node: str
    reason: str

    def __str__(self) -> str:
        return f"{self.pass_name} left {self.node}: {self.reason}"


@dataclass(frozen=True)
class Outcome:
    statistics: list[PassStatistics]
    declines: list[Decline]
    verification: Verification | None

    def warn_of_gaps(self) -> None:
        if self.verification and self.verification.uncovered:
            warnings.warn(f"verified, but {'; '.join(self.verification.uncovered[:_LISTED_GAPS])}", stacklevel=3)


def plan(
    passes: Iterable[str | PassLike] | None,
    skip: Iterable[str] = (),
    target: str = "portable",
    opset: int | None = None,
    precision: str | None = None,
    *,
    keep_io_types: bool = True,
    samples: Sequence[Mapping[str, Any]] = (),
) -> list[Pass]:
    """The passes that these options stand for, in order."""
    skip = _listed(skip)
    standard, skipped = pipeline(target, skip=skip), {get(name) for name in skip}
    chosen: list[Pass] = [] if opset is None else [ConvertOpset(opset)]
    for each in [_PIPELINE_NAME] if passes is None else _listed(passes):
        if isinstance(each, str):
            chosen += standard if each == _PIPELINE_NAME else find_passes(each)
        else:
            chosen.append(as_pass(each))
    if precision is not None:
        from onnx_opt.passes.precision import ConvertPrecision  # brings in the runtime

        chosen.append(ConvertPrecision(precision, keep_io_types=keep_io_types, samples=samples))
    return [each for each in chosen if each not in skipped]


def apply(
    model: Model,
    passes: Sequence[Pass],
    *,
    keep: Iterable[str] = (),
    fold_limit: int | None = None,
    verify: bool = False,
    unshaped: Model | None = None,
    feeds: Sequence[Mapping[str, Any]] | None = None,
    explain: bool = False,
    step: Callable[[str], None] = lambda _: None,
) -> Outcome:
    """Run the passes on the model, in place. `step` is told what is being done.

    unshaped: the model before its inputs got other shapes, against which `verify` checks that edit.
    """
    fold_limit = DEFAULT_FOLD_LIMIT if fold_limit is None else fold_limit
    options = Options(fold_limit=fold_limit, keep=_node_names(model, _listed(keep)))
    checker = None
    if verify:
        from onnx_opt.optimization.checking import Checker  # brings in the runtime

        checker = Checker(model, passes, options, unshaped)

    def before(each: Pass, current: Model) -> None:
        step(each.name)
        if checker:
            checker.before(each, current)

    declines: dict[tuple[Pass, Node, str], None] = {}
    on_decline = (lambda *decline: declines.setdefault(decline)) if explain else None
    manager = PassManager(
        passes, options=options, before=before, after=checker.after if checker else None, on_decline=on_decline
    )
    statistics = manager.run(model)
    remaining = [Decline(each.name, node.label, reason) for each, node, reason in declines if node.graph is not None]
    if checker is None:
        return Outcome(statistics, remaining, None)
    step("verifying")
    return Outcome(statistics, remaining, checker.verify(model, feeds))


def _node_names(model: Model, names: Sequence[str]) -> frozenset[str]:
    """Nodes go by their name. One without a name goes by that of its output, and takes it."""
    wanted, known = frozenset(names), set()
    for node in model.graph.walk() if wanted else ():
        name = node.name or next((tensor.name for tensor in node.outputs if tensor.name in wanted), "")
        known.add(name or next((tensor.name for tensor in node.outputs), ""))
        node.name = name
    if missing := wanted - known:
        raise unknown_name("node", min(missing), sorted(known))
    return wanted


def _listed(items: Iterable[Any]) -> list[Any]:
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise InputError(f"expected a list, not a single item; pass [{items!r}]")
    return list(items)
